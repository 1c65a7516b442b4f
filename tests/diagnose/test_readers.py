"""Every reader, found by itself, on files from its writer in writers.py; and files as people save them."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.made_up_runs import history, made_up_run
from rl4llm.diagnose import diagnose
from rl4llm.diagnose.readers import readers
from rl4llm.errors import UsageError
from tests.diagnose import writers

REWARDS = np.round(np.linspace(0.125, 0.875, 24) + np.random.default_rng(0).normal(0, 0.02, 24), 4)
ROWS = {5 * at: {"reward": float(reward)} for at, reward in enumerate(REWARDS, 1)}
each_reader = pytest.mark.parametrize("name", [reader.name for reader in readers()])


def write(name, folder, rows=ROWS):
    folder.mkdir(exist_ok=True)
    return getattr(writers, name.replace("-", "_"))(folder, rows)


def rewards(path):
    curve = diagnose(path).runs[0].curves["reward"]
    return dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


CLEAN = pytest.approx(dict(zip(ROWS, REWARDS, strict=True)), abs=1e-6)


@each_reader
def test_a_folder_of_each_format_is_diagnosed_and_plotted(name, cli, tmp_path):
    write(name, tmp_path)
    (tmp_path / "notes.txt").write_text("reward: high\n")
    (run,) = cli("diagnose", tmp_path, "--json").json["runs"]
    assert (run["formats"], run["verdict"], run["from_step"], run["to_step"]) == ([name], "rising", 5, 120)
    assert rewards(tmp_path) == CLEAN
    assert cli("plot", tmp_path).status == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", [reader.name for reader in readers() if reader.name != "json-table"])
def test_a_file_cut_anywhere_is_read_as_far_as_it_goes(name, tmp_path):
    last = write(name, tmp_path)
    whole = last.read_bytes()
    for cut in range(len(whole) - 1, max(len(whole) - 330, len(whole) // 2), -13):
        last.write_bytes(whole[:cut])
        read = rewards(tmp_path)
        assert len(read) >= 15
        # A step's responses that were cut short have another mean.
        for step in list(read)[: -1 if name == "verl-rollouts" else None]:
            assert read[step] == pytest.approx(ROWS[step]["reward"], abs=1e-6)


@pytest.mark.parametrize(
    "name", ["trainer-state", "console", "metric-lines", "wandb-csv", "probe", "json-table"]
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(name, encoding, tmp_path):
    path = write(name, tmp_path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert rewards(path) == CLEAN


@pytest.mark.parametrize("name", ["tensorboard", "console", "metric-lines", "wandb-csv"])
def test_a_resumed_run_is_one_without_the_abandoned_steps(name, tmp_path):
    abandoned = {step: row if step <= 60 else {"reward": -5.0} for step, row in ROWS.items()} | {
        125: {"reward": -5.0}
    }
    write(name, tmp_path / "b", abandoned)
    write(name, tmp_path / "a", {step: row for step, row in ROWS.items() if step > 60})
    assert rewards(tmp_path) == CLEAN


def test_of_two_runs_in_one_folder_the_later_is_read_and_the_other_named(tmp_path):
    write("trainer-state", tmp_path / "run1", {step: {"reward": -5.0} for step in range(5, 500, 5)})
    write("trainer-state", tmp_path / "run2")
    assert rewards(tmp_path) == CLEAN
    assert "run1" in " ".join(diagnose(tmp_path).runs[0].notes)


def test_standard_input(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(write("console", tmp_path).read_bytes())))
    (run,) = cli("diagnose", "-", "--json").json["runs"]
    assert (run["path"], run["verdict"]) == ("standard input", "rising")


def bar(done, total=1000, name=""):
    return f"\r{name}{100 * done // total:3d}%|██   | {done}/{total} [01:00<09:00,  1.00s/it]"


def printed(reward, epoch=0.5):
    return f"{{'loss': 0.0, 'grad_norm': nan, 'reward': {reward}, 'epoch': {epoch}}}"


@pytest.mark.parametrize(
    "line",
    [
        lambda step, text: f"{bar(step)}\r     \r{text}\n{bar(step)}",
        lambda step, text: f"{bar(step - step % 3)}{text}\n{bar(step)}",
        lambda step, text: f"{bar(step)}{bar(4, 4, 'Map: ')}{bar(8, 8)}\n{text}\n",
        lambda step, text: f"{bar(step)}\n{text[:20]}\n{text[20:]}\n{{'reward': 7}}\n",
    ],
    ids=["saved", "quick steps", "other bars", "wrapped"],
)
def test_trls_steps_come_from_its_progress_bar(line, tmp_path):
    text = "".join(line(400 + step, printed(row["reward"])) for step, row in ROWS.items())
    (tmp_path / "out").write_text(text, encoding="utf-8")
    assert {step - 400: reward for step, reward in rewards(tmp_path / "out").items()} == CLEAN


def test_lines_without_a_bar_are_numbered_and_nothing_is_evaluated(tmp_path):
    lines = [printed(0.1, 0.1), printed(9, 0.2), printed(9, 0.3), printed(0.2, 0.2), printed(0.3, 0.3)]
    lines.append(printed(f"open({str(tmp_path / 'made')!r}, 'w')", 0.4))
    (tmp_path / "pasted.txt").write_text("\n".join(lines))
    assert rewards(tmp_path / "pasted.txt") == {1: 0.1, 2: 0.2, 3: 0.3}
    assert "numbered from 1" in " ".join(diagnose(tmp_path).runs[0].notes)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "text",
    [
        "step,reward,completion_length\n1,0.5,1200\n2,,\n3,0.25,1300.5\n",
        "Step\tTraining Loss\treward\tcompletions / mean_length\n1\t0.0\t0.5\t1200\n3\t0.0\t0.25\t1300.5\n",
        "Step,Reward,Completion Length\n1,9,9\n1,0.5,1200\n3,0.25,1300.5",
        "sep=;\nMy run\n\nStep;Reward;Completion_Length\n1;0,5;1.200\n\n3;0,25;1.300,5\n;;\n",
        'step,reward,completion_length\n3,"0,25","1300,5"\n1,"0,5",1200\n',
        'step\treward\tcompletion_length\n1\t50%\t1,200\n2\tN/A\t\n3\t0.25\t"1,300.5"',
        ",_step,train/global_step,train/reward,train/completion_length\n"
        "0,7,1.0,0.5,1200\n1,8,2.0,NaN,NaN\n2,9,3.0,0.25,1300.5\n",
        "Reward, by step\nstep,reward,completion_length\n1,0.5,1200\n3,0.25,1300.5\nmean,0.375,1250.25\n",
        "| step | reward | completion_length |\n|---|--:|---|\n| 1 | 0.5 | 1200 |\n| 3 | 0.25 | 1300.5 |\n",
        "step  reward  completion_length\n   1    0.50             1200.0\n   3    0.25             1300.5\n",
        "step,Metric,Value\n1,reward,0.5\n1,response_len,1200\n3,reward,0.25\n3,response_len,1300.5\n",
    ],
)
def test_a_csv_as_people_save_it(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    curves = diagnose(tmp_path / "a.csv").runs[0].curves
    assert (list(curves["reward"].steps), list(curves["reward"].values)) == ([1, 3], [0.5, 0.25])
    assert list(curves["length"].values) == [1200, 1300.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('step,reward\n1,"1,234"\n', "'1,234' in line 2 .* decimal comma or a thousands"),
        ("step;reward\n1;0,5\n2;0.5\n", "mixes decimal points and commas"),
        ("step,reward\n1,0,5\n", "line 2 .* 3 cells under 2 titles"),
        ("Relative Time,run - reward\n1.5,0.5\n", "no column of steps"),
        ("Once upon a time\n", "trainer_state.json.*TensorBoard.*verl's rollout dumps"),
    ],
)
def test_an_ambiguous_or_unknown_file_gets_its_cause(text, cause, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        diagnose(tmp_path / "a.csv")


def test_a_csv_of_completions_with_line_breaks_and_a_damaged_cell(tmp_path):
    rows = [f'1,p{at // 2},"a, ""b""\nc",{cell},text' for at, cell in enumerate(["#REF!", 1, 0, 1, 1, 1])]
    (tmp_path / "a.csv").write_text("\n".join(["step,prompt,completion,score,extra", *rows]))
    run = diagnose(tmp_path / "a.csv").runs[0]
    assert (run.groups.count, run.reward.end) == (3, 0.8)
    assert run.notes == ("'#REF!' in line 2 of a.csv is not a number, and is left out.",)


def test_a_chart_of_two_runs_gives_two(tmp_path):
    rows = [f"{step},{row['reward']},{1 - row['reward']}" for step, row in ROWS.items()]
    (tmp_path / "a.csv").write_text(
        "\n".join(["Step,up - critic/score/mean,go - down - critic/score/mean", *rows])
    )
    result = diagnose(tmp_path / "a.csv")
    assert [(run.path.rpartition(": ")[2], run.verdict) for run in result.runs] == [
        ("up", "rising"),
        ("go - down", "falling"),
    ]


def test_a_bare_nan_in_json_is_a_finding_and_null_is_nothing(tmp_path):
    history = [{"step": 1, "loss": float("nan"), "reward": None}, {"step": 2, "loss": 0.5, "reward": 1}]
    (tmp_path / "a.json").write_text(json.dumps(history))
    (finding,) = diagnose(tmp_path / "a.json").runs[0].findings
    assert (finding.id, finding.from_step, finding.to_step) == ("non-finite", 1, 1)


def test_verls_options_come_from_its_command_or_its_print(tmp_path):
    from pprint import pformat

    log = write("console", tmp_path)
    steps = log.read_text()
    whole = {
        "actor_rollout_ref": {"path": "a long path " * 9, "n": None},
        "algorithm": {"adv_estimator": "rloo"},
    }
    printed = "".join(f"\x1b[36m(TaskRunner pid=7)\x1b[0m {line}\n" for line in pformat(whole).splitlines())
    log.write_text(printed + steps)
    assert diagnose(log).runs[0].configuration.settings == whole
    command = "+ python3 -m verl.trainer.main_ppo a.b=1 \\\n 'c=[x, y]' +d=True a.b=2\n"
    log.write_text(command + printed + steps)
    assert diagnose(log).runs[0].configuration.settings == {"a.b": 2, "c": ["x", "y"], "d": True}


WITHOUT_HEAVY_LIBRARIES = """
import sys
class Absent:
    def find_spec(name, *_):
        if name in ("torch", "pandas", "pyarrow", "tensorboard", "transformers"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent)
from rl4llm.cli.main import main
main()
"""


def test_it_needs_no_heavy_library_and_names_the_extra_for_one(tmp_path):
    paths = [
        write(name, tmp_path / name) for name in ("trainer-state", "console", "wandb-csv", "tensorboard")
    ]
    write("verl-rollouts", tmp_path / "dumps")
    writers.dump(
        tmp_path / "groups",
        1,
        [str(at // 4) for at in range(200)],
        np.random.default_rng(0).integers(0, 2, 200),
    )
    paths.append(history(tmp_path / "all.json", **made_up_run(np.random.default_rng(0), 100)))
    command = [
        sys.executable,
        "-c",
        WITHOUT_HEAVY_LIBRARIES,
        "diagnose",
        *paths,
        tmp_path / "dumps",
        tmp_path / "groups",
        "--json",
    ]
    command += ["--out", tmp_path / "page"]
    result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert [run["verdict"] for run in result["runs"]] == ["rising"] * 5 + ["unclear"]
    assert result["runs"][-1]["groups"]["pass_rates"]
    assert 'pip install ".[diagnose]"' in result["unread"][0]
