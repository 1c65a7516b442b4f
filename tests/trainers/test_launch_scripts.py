"""Launch scripts are read as bash would run them, and are never run."""

import codecs
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rl4llm.errors import UsageError
from rl4llm.trainers import command_line
from rl4llm.trainers.command_line import Unresolved
from rl4llm.trainers.shell import state
from tests.trainers.generated_scripts import START, Writer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def file(tmp_path):
    def write(text, name="run.sh"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def ways(path):
    """The arguments on each way through a script, with None for one that only a run would tell."""
    found = command_line.launches(path, "verl", r"main_ppo")
    return [[state.tested(word) for word in way.words[1:] if not vanishes(word)] for way in found]


def ways_unless_refused(path):
    try:
        return ways(path)
    except UsageError as error:
        refusal = str(error)
    assert re.search(r"line \d+: .* is not followed", refusal)
    return [[None]]


def vanishes(word):
    return word.startswith(state.NO_WORD)


def words(path):
    (only,) = ways(path)
    return only


def options(path):
    return command_line.script_options(path, "verl", r"main_ppo")[1]


def from_bash(script, answers=()):
    """`answers` say whether each probe finds a GPU."""
    prelude = (
        "python3() { shift 2; printf '%s\\0' \"$@\"; }\n"
        f"_answers=({' '.join(answers)})\n"
        'probe() { echo "${_answers[$1]}"; }; succeeds() { [ "${_answers[$1]}" = gpu ]; }\n'
    )
    done = subprocess.run(["bash", "-fc", prelude + script], capture_output=True, text=True, timeout=60)
    return done.stdout.split("\0")[:-1]


needs_bash = pytest.mark.skipif(
    not shutil.which("bash") or subprocess.run(["bash", "-c", "((BASH_VERSINFO >= 5))"]).returncode != 0,
    reason="bash 5 is the oracle",
)
SEEDS = [range(150), pytest.param(range(150, 2000), marks=pytest.mark.slow)]


@needs_bash
@pytest.mark.parametrize("seeds", SEEDS)
def test_a_generated_script_is_read_as_bash_runs_it(file, seeds):
    read = 0
    for seed in seeds:
        script = Writer(seed).script()
        found = ways_unless_refused(file(script))
        if len(found) == 1 and None not in found[0]:
            assert found[0] == from_bash(script), script
            read += 1
    assert read >= 0.95 * len(seeds)


@needs_bash
@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 500), marks=pytest.mark.slow)])
def test_whatever_a_run_would_tell_bash_takes_one_of_the_ways_that_are_read(file, seeds):
    several = 0
    for seed in seeds:
        script = Writer(seed, probes=2).script()
        found = ways_unless_refused(file(script))
        several += len({tuple(way) for way in found}) > 1
        for answers in itertools.product(("gpu", "npu"), repeat=2):
            real = from_bash(script, answers)
            # Nothing is claimed of the words from an unknown one on.
            starts = [way[: way.index(None)] for way in found if None in way]
            assert real in found or any(real[: len(start)] == start for start in starts), script
    assert several >= 0.3 * len(seeds)


@needs_bash
@pytest.mark.parametrize(
    "script",
    [
        'A=1\nexport B="x $A"\nSTART a.b=$A \\\n   a.c="$B" a.d=\'$B\' a.e=${A}0 a.f=\\$A "$@" # a.g=1',
        "N=${N_UNSET:-4}; : ${M:=2}; E=\n"
        "START a.b=$((N * (M + 1))) a.c=$(( $N / 3 )) a.d=${E:-x} a.e=${E-x} ${N:+a.f=1}",
        'D=(\n  a.b=1  # it\'s (one)\n  a.c="x y"\n)\nD+=(a.d=2)\nE=()\n'
        'START "${D[@]}" "${E[@]}" a.e=${D[0]} 2>&1 | cat',
        'X="a.b=1 \\\n a.c=2"\nX+=" a.d=3"\nFOO=1 START $X a.e=[\'x\',"y"] a.f="[\'x\']" a.g="" < /dev/null',
        'M=b\nif [ "$M" = a ]; then V=1\nelif [[ $M == b* && -z $NOTHING ]]; then V=2; else V=3; fi\n'
        "START a.b=$V",
        'M=npu\ncase "$M" in\n gpu|cpu) V=1 ;;\n npu)\n V=2\n ;;\n *) exit 1;;\nesac\nSTART a.b=$V',
        'V=1\n[ -n "$NOTHING" ] && V=2\n[ 2 -gt 1 ] || V=3\nif ! false; then W=4; fi\nSTART a.b=$V a.c=$W',
        'V=1\ntrain() {\n  local W=$1\n  START a.b=$V a.c=$W "$@"\n}\nV=2\ntrain a.d=3',
        "V=1\nread -r -d '' C <<EOF\n a.b=$V \\\n a.c=2\nEOF\n"
        'if [[ ${1} != "slurm" ]]; then\n START $C\nfi',
        'V=1\nC="START a.b=$V a.c=\'x y\'"\neval "$C"',
        "for V in 3; do\n START a.b=$V\ndone\nexit 0\nSTART a.b=4",
        'echo "START a.b=0" >/dev/null\n# START a.b=2\nV=1; unset V\nSTART a.b=${V:-5} a.c=x#y',
        "high=0.28; f() { local high=0.5; }; f; START a.b=$high",
        "f() { shift; high=$1; }; f 0.5 0.28; START a.b=$high",
        "high=0.28; ( high=0.5 ); echo | high=0.6; high=0.7 true; high=0.8 & START a.b=$high",
        "n=20; ((n += 8)); high=0.$n; START a.b=$high",
        "W=1.5; for V in 1 2; do :; done; START a.b=${W%.*} a.c=$V a.d=${U:-$((1+2))} a.e=$V/$W/z",
        "declare -A M=([gpu]=1 [npu]=2); D=npu; declare -i N=3; N+=4; START a.b=${M[$D]} a.c=$N",
        'N=1; START ${N:+a.b="x y"} a.c=${U:-"x y"} \\\n `# a comment` \\\n a.d=1',
        "set -- --high 0.3; while [[ $# -gt 0 ]]; do case $1 in --high) H=$2; shift 2;; esac; done\n"
        "START a.b=$H",
        "export -f python3; export A=1; B=2; C=3 bash -c 'START a.b=$A a.c=${B:-0} a.d=$C a.e=$1' _ 4",
        "H=1; while getopts h: flag; do H=$OPTARG; done; START a.b=$H",
        "IFS=$'\\n\\t'; X='a.b=1 2'; START $X",
    ],
)
def test_the_arguments_are_those_that_bash_passes(file, script):
    script = script.replace("START", START)
    assert words(file(script)) == from_bash(script) != []


def test_nothing_is_executed(file, tmp_path):
    mark = tmp_path / "mark"
    path = file(
        f"touch {mark}\nA=$(touch {mark})\n{START} a.b=$A a.c=`touch {mark}` a.d=$((9**9**9)) > {mark}"
    )
    assert all(isinstance(value, Unresolved) for value in options(path).values())
    assert not mark.exists()


@pytest.mark.parametrize(
    "before",
    [
        "",
        "V=$1",
        "V=$(cat file)",
        'set -- 1; eval set -- "$(getopt -o h: -- "$@")"; V=$1',
        "V=1; if [ -d /data ]; then V=2; fi",
        "V=1; nvidia-smi && V=2",
        "V=1; case $(hostname) in a) V=2;; esac",
        "W=$(cat file); V=${W:-1}",
    ],
)
def test_a_value_that_only_a_run_would_tell_is_unresolved(file, before):
    found = options(file(f"{before}\n{START} a.b=$V a.c=1"))
    assert isinstance(found["a.b"], Unresolved)
    assert found["a.c"] == 1


@pytest.mark.parametrize("start", ["START $ALL", 'eval "START $ALL"', 'srun bash -c "START $ALL"'])
def test_an_unknown_inside_a_string_of_options_hides_none_of_the_others(file, start):
    first = "ALL=\"a.b=1 a.c=run-$(date '+%F %T') a.d=$NOT_SET a.e=2\"\n"
    found = options(file(first + start.replace("START", START)))
    assert {name: str(value) for name, value in found.items()} == {
        "a.b": "1",
        "a.c": "run-$(date '+%F %T')",
        "a.d": "$NOT_SET",
        "a.e": "2",
    }


def test_the_environment_and_sourced_files_set_variables(file, monkeypatch):
    monkeypatch.setenv("ADVANTAGE", "rloo")
    file("N=8", "common.sh")
    path = file(f'source "$(dirname "$0")/common.sh"\n{START} a.b=${{ADVANTAGE:-grpo}} a.c=$N')
    assert words(path) == ["a.b=rloo", "a.c=8"]


CLEAN = f"#!/bin/bash\n# café\nN=8\n{START} \\\n  a.b=$N \\\n  a.c=2\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t").rstrip(),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}"),
    ],
)
def test_a_script_as_people_save_it_reads_as_the_clean_one(file, text):
    path = file(text, "launch")
    assert command_line.is_script(path)
    assert words(path) == ["a.b=8", "a.c=2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{START} a.b=1 \\ \n a.c=2", "line 2: a.c=2 is cut off"),
        (f"{START} a.b=1 \\\n # a.d=1 \\\n a.c=2", "line 3: a.c=2 is cut off"),
        (f'\n{START} a.b="1', "line 2: a quote or bracket"),
        ("declare -n V=W", "line 1: declare -n is not followed"),
        ("\ntrap 'V=2' DEBUG", "line 2: a trap that sets a variable"),
        ("if true; then\n:", "line 1: what opens here has no fi"),
        ("ls", "does not start verl"),
        ("f() { f; }; f", "line 1: too tangled"),
        ("ls )", "line 1: unexpected"),
    ],
)
def test_a_script_that_cannot_be_read_gets_one_line(file, text, message):
    with pytest.raises(UsageError, match=message):
        words(file(text))


def test_a_verl_script_is_audited_with_its_options(target):
    loaded = target(
        "verl", EXAMPLES / "verl_grpo.sh", overrides=["actor_rollout_ref.actor.clip_ratio_high=0.3"]
    )
    assert loaded.settings["algorithm.adv_estimator"] == "grpo"
    assert loaded.settings["actor_rollout_ref.actor.clip_ratio_high"] == 0.3
    assert loaded.traits.trained_group_size == 8
    assert "not covered" not in {key.use for key in loaded.description.keys}


def test_what_cannot_be_resolved_is_listed(target, file):
    path = file(
        f"{START} algorithm.lam=$LAM_UNSET data.train_files=$(ls) trainer.nnodes=$N_UNSET $MORE_UNSET"
    )
    keys = target("verl", path).description.keys
    assert [(key.name, key.use, "unresolved" in key.note) for key in keys] == [
        ("algorithm.lam", "not covered", True),
        ("data.train_files", "irrelevant", True),
        ("trainer.nnodes", "scaled down", True),
        ("$MORE_UNSET", "not covered", True),
    ]
    assert target("verl", path, lam=0.5).description.keys[0].use == "used"


HIGH = "actor_rollout_ref.actor.clip_ratio_high"


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("V=$(cat file)", r"line 2: \$\(cat file\) is not followed, and it reaches .*clip_ratio_high"),
        ("read V < file", "line 2: read V"),
        ("printf -v V %.2f 0.5", "line 2: printf -v V"),
        ("source ./missing.sh", "line 2: source ./missing.sh"),
        ('eval "$(./settings)"', "line 2: eval"),
        ("V=0.$RANDOM", r"line 2: \$RANDOM"),
        ("while read -r line; do V=$line; done < file", "line 2"),
        ("n=0; for f in *.txt; do ((n++)); done; V=0.$n", "line 2"),
        ("nvidia-smi && V=0.5", "line 2: only a run would tell .* may be 0.5 or 0.28"),
        ('D=$(hostname)\n\nif [ "$D" = a ]; then V=0.5; fi', r"line 4: .*\$\(hostname\), from line 2"),
        (f"{START} {HIGH}=0.5", "several ways, on line 2 and 3"),
    ],
)
def test_what_is_not_followed_is_refused_with_its_line_if_it_reaches_the_gradient(
    target, file, before, message
):
    path = file(f"V=0.28\n{before}\n{START} {HIGH}=$V")
    with pytest.raises(UsageError, match=message):
        target("verl", path)
    assert target("verl", path, clip_ratio_high=0.3).settings[HIGH] == 0.3


def test_a_word_that_could_be_any_option_is_refused(target, file):
    with pytest.raises(UsageError, match=r"line 1: \$\(cat more\) is not followed, .* could be any option"):
        target("verl", file(f"MORE=($(cat more))\n{START} algorithm.lam=0.5 ${{MORE[@]}}"))


BY_DEVICE = f"""
source ~/miniconda3/bin/activate
[ -n "$1" ] || {{ echo "usage: run.sh MODEL"; exit 1; }}
DEVICE=${{DEVICE:-$(python3 -c 'import npu' 2>/dev/null && echo npu || echo gpu)}}
case $DEVICE in gpu|npu) ;; *) exit 1 ;; esac
RUN=(python3) MORE=() length=2048
case $DEVICE in
  gpu) high=0.28 offload=False RUN=(uv run python3) ;;
  npu) high=0.28 offload=True length=4096
       MORE+=(actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 algorithm.gamma=1.0
              actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=4) ;;
esac
"${{RUN[@]}}" -m verl.trainer.main_ppo {HIGH}=$high algorithm.adv_estimator=grpo critic.enable=False \\
  actor_rollout_ref.model.path=$1 data.max_response_length=$length trainer.experiment_name="a b.c=d" \\
  actor_rollout_ref.actor.fsdp_config.param_offload=$offload "${{MORE[@]}}"
"""


def test_branches_that_differ_in_nothing_of_the_gradient_are_read(target, file):
    loaded = target("verl", file(BY_DEVICE))
    assert (loaded.settings[HIGH], loaded.settings["critic.enable"]) == (0.28, False)
    assert "not covered" not in {key.use for key in loaded.description.keys}
    assert loaded.settings.given()["trainer.experiment_name"] == "a b.c=d"
    assert "micro-batches" in loaded.traits.occurs


def test_many_tests_that_only_a_run_would_settle_leave_the_rest_known(file):
    tests = "".join(f"V{n}=0; [ -d /folder{n} ] && V{n}=1\n" for n in range(40))
    found = options(file(f"W=5\n{tests}{START} a.b=$V0 a.c=$W"))
    assert isinstance(found["a.b"], Unresolved)
    assert found["a.c"] == 5


def test_a_script_that_starts_another_is_followed(file):
    file(f'{START} a.b=${{HIGH:-0}} a.c=${{LOW:-0}} "$@"', "inner.sh")
    path = file('export HIGH=1; LOW=2\nbash "$(dirname "$0")/inner.sh" a.d=3')
    assert words(path) == ["a.b=1", "a.c=0", "a.d=3"]


@pytest.mark.parametrize(
    ("pasted", "expected"),
    [
        ('--a.b="x y"', {"a.b": '"x y"'}),
        ("--a.b=x y", {"a.b": "x y"}),
        ("a.b=it's x.y=1", {"a.b": "it's x.y=1"}),
        ("a.b=think of x.y=1", {"a.b": "think of x.y=1"}),
        ("a.b='x c.d=1'", {"a.b": "'x c.d=1'"}),
        ("a.b='x y' a.c=1", {"a.b": "x y", "a.c": 1}),
    ],
)
def test_a_value_with_a_space_is_one_option(pasted, expected):
    found = command_line.options(command_line.pasted([pasted]))
    assert {name: str(value).strip("'\"") for name, value in found.items()} == {
        name: str(value).strip("'\"") for name, value in expected.items()
    }


def test_another_program_than_verls_own_is_not_covered(target, file):
    loaded = target("verl", file("python -m recipe.dapo.main_dapo algorithm.lam=0.5 algorithm.gamma=0.9"))
    assert (loaded.description.keys[0].value, loaded.description.keys[0].use) == (
        "recipe.dapo.main_dapo",
        "not covered",
    )
    assert loaded.settings["algorithm.lam"] == 0.5


def test_hydras_base_file_and_references_are_followed(target, file, tmp_path):
    file("defaults: [ppo_trainer, _self_]\nalgorithm: {lam: 0.5, gamma: 0.9}", "mine.yaml")
    path = file(f"{START} --config-path={tmp_path} --config-name mine algorithm.gamma='${{algorithm.lam}}'")
    assert target("verl", path).settings["algorithm.gamma"] == 0.5


def test_an_openrlhf_script_is_audited_with_its_options(target, file):
    path = file(
        'LOW=0.1\nray job submit --address="http://127.0.0.1:8265" \\\n'
        ' --runtime-env-json=\'{"working_dir": "."}\' \\\n'
        " -- python3 -m openrlhf.cli.train_ppo_ray \\\n"
        " --algo.advantage.estimator rloo --algo.kl.use_loss \\\n"
        " --actor.eps_clip_low_high $LOW 0.28 --reward.clip_range -5 5 --logger.wandb.key abc \\\n"
        " --ds.packing_samples $MORE_UNSET"
    )
    loaded = target("openrlhf", path, overrides=["--algo.kl.init_coef", "1e-3"])
    assert {key.name: key.value for key in loaded.description.keys} == {
        "algo.advantage.estimator": "rloo",
        "algo.kl.use_loss": "true",
        "actor.eps_clip_low_high": "[0.1, 0.28]",
        "reward.clip_range": "[-5.0, 5.0]",
        "logger.wandb.key": "(hidden)",
        "ds.packing_samples": "true",
        "$MORE_UNSET": "$MORE_UNSET",
        "algo.kl.init_coef": "0.001",
    }


@pytest.mark.parametrize(
    "pasted",
    [
        ["a.b=1", "+a.c=x y"],
        ["a.b=1", "\\", " +a.c=x y"],
        ["a.b=1 \\\n  +a.c='x y'"],
        "a.b=2 a.b=1 +a.c='x y'",
    ],
)
def test_pasted_options_may_keep_their_backslashes_and_quotes(pasted):
    assert command_line.options(command_line.pasted(pasted)) == {"a.b": 1, "+a.c": "x y"}
