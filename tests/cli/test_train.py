import csv
import json
import signal
import subprocess
import sys

import pytest

from rl4llm.files.runs import load_training

QUICK = ("--steps", 6, "--seeds", 2, "--records", 2)


def test_the_table_names_the_kl_term(cli):
    result = cli("train", "rloo", "dpo", "--beta", 0.25, "--held-out", 3, *QUICK)
    assert result.status == 0
    for text in (
        "k1-reward",
        "β = 0.25",
        "KL to π*",
        "3 (held out)",
        "variance of dpo is sampled",
        "dpo 256",
    ):
        assert text in result.out


def test_a_run_that_noise_carries_away_says_so(cli):
    flags = ("rloo", "--steps", 30, "--seeds", 1, "--records", 1, "--no-variance")
    assert "rloo ended further from π*" in cli("train", *flags, "--lr", 5).out
    assert "further" not in cli("train", *flags).out


def test_json_and_seeds(cli):
    both = cli("train", "rloo", *QUICK, "--json").json
    second = cli("train", "rloo", "--steps", 6, "--records", 2, "--seed", 1, "--seeds", 1, "--json").json
    assert both["runs"][0]["curves"]["reward"][1] == second["runs"][0]["curves"]["reward"][0]
    assert [row["prompt"] for row in both["rows"]] == [0, 1, 2, 3, "all"]
    assert both["rows"][-1]["stderr"]["reward"] > 0


def test_files_keep_a_users_name_as_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "=$a^$<b>[red].py"
    (tmp_path / name).write_text("def f(rewards):\n    print('hello')\n    return rewards\n")
    result = cli("train", f"{name}:f", "exact", *QUICK, "--no-variance", "--json", "--out", "out")
    assert result.json == json.loads((tmp_path / "out/run.json").read_text())
    page = (tmp_path / "out/run.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;[red]" in page
    assert "<b>" not in page
    with (tmp_path / "out/run.csv").open() as file:
        assert next(csv.DictReader(file))["method"] == f"'{name}:f"
    assert (tmp_path / "out/run.png").read_bytes().startswith(b"\x89PNG")


def test_compare_takes_a_saved_policy(cli, tmp_path):
    trained = cli("train", "exact", "--steps", 30, "--records", 1, "--json", "--out", tmp_path).json["rows"]
    compared = cli("compare", "rloo", "--at", tmp_path, "--json").json["rows"]
    assert [row["pass_rate"] for row in compared] == pytest.approx([row["reward"] for row in trained])


@pytest.mark.parametrize(
    "arguments", [(), ("rloo", "--beta", -1), ("rloo", "--seeds", 0), ("rloo", "--seed", -1)]
)
def test_bad_input_is_one_line(cli, arguments):
    result = cli("train", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


def test_an_error_in_one_method_keeps_the_others(cli, tmp_path):
    (tmp_path / "f.py").write_text("def f(rewards):\n    return 1 / 0\n")
    result = cli("train", "rloo", f"{tmp_path}/f.py:f", *QUICK, "--out", tmp_path)
    assert (result.status, "ZeroDivisionError" in result.err) == (2, True)
    assert [run.method for run in load_training(tmp_path).runs] == ["rloo"]


def test_ctrl_c_before_the_first_update_leaves_the_start(cli, tmp_path):
    (tmp_path / "f.py").write_text("def f(rewards):\n    raise KeyboardInterrupt\n")
    assert cli("train", f"{tmp_path}/f.py:f", *QUICK, "--no-variance", "--out", tmp_path).status == 130
    assert load_training(tmp_path)[0].steps.tolist() == [0]


@pytest.mark.slow
def test_ctrl_c_leaves_a_readable_run(tmp_path):
    (tmp_path / "f.py").write_text(
        "calls = []\n"
        "def f(rewards):\n"
        "    calls.append(1)\n"
        "    if len(calls) == 1000:\n"
        "        print('under way', flush=True)\n"
        "    return rewards\n"
    )
    flags = "--steps 1000000 --seeds 1 --no-variance --out out"
    with subprocess.Popen(
        [sys.executable, "-m", "rl4llm", "train", "f.py:f", *flags.split()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("under way" in line for line in iter(process.stderr.readline, ""))
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert (process.returncode, "cut short" in out, "Traceback" in err) == (130, True, False)
    training = load_training(tmp_path / "out")
    assert not training.complete
    assert 100 <= training[0].steps[-1] < 1_000_000
