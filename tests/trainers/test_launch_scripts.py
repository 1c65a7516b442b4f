"""Launch scripts are read as bash would run them, and are never run."""

import codecs
import shutil
import subprocess
from pathlib import Path

import pytest

from rl4llm.errors import UsageError
from rl4llm.trainers import command_line
from rl4llm.trainers.command_line import Unresolved

EXAMPLES = Path(__file__).parents[2] / "examples"
START = "python3 -m verl.trainer.main_ppo"


@pytest.fixture
def file(tmp_path):
    def write(text, name="run.sh"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def words(path):
    return command_line.launch(path, "verl", r"main_ppo")[1]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the oracle")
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
    ],
)
def test_the_arguments_are_those_that_bash_passes(file, script):
    printer = "python3() { shift 2; printf '%s\\0' \"$@\"; }\n"
    script = script.replace("START", START)
    done = subprocess.run(["bash", "-fc", printer + script], capture_output=True, text=True, check=True)
    assert words(file(script)) == done.stdout.split("\0")[:-1]


def test_nothing_is_executed(file, tmp_path):
    mark = tmp_path / "mark"
    path = file(
        f"touch {mark}\nA=$(touch {mark})\n{START} a.b=$A a.c=`touch {mark}` a.d=$((9**9**9)) > {mark}"
    )
    assert all(isinstance(value, Unresolved) for value in command_line.options(words(path)).values())
    assert not mark.exists()


@pytest.mark.parametrize(
    "before",
    [
        "",
        "V=$1",
        "V=$(cat file)",
        "V=1; if [ -d /data ]; then V=2; fi",
        "V=1; nvidia-smi && V=2",
        "V=1; case $(hostname) in a) V=2;; esac",
        "for V in 1 2; do :; done",
        "W=$(cat file); V=${W:-1}",
        "W=1.5; V=${W%.*}",
    ],
)
def test_a_value_that_only_a_run_would_tell_is_unresolved(file, before):
    found = command_line.options(words(file(f"{before}\n{START} a.b=$V a.c=1")))
    assert isinstance(found["a.b"], Unresolved)
    assert found["a.c"] == 1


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
        (f"{START} a.b=1\n{START} a.b=2", "several ways, on line 1 and 2"),
        ("ls", "does not start verl"),
        ("f() { f; }; f", "too tangled"),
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
