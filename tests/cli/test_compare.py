import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rl4llm.estimators.catalogue import BASIC, CATALOGUE

EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS = {
    "estimator",
    "prompt",
    "group_size",
    "pass_rate",
    "scale",
    "cosine",
    "variance",
    "snr",
    "useful_snr",
    "exact",
    "route",
}


def test_json_has_the_promised_keys_and_nothing_else_is_printed(cli, tmp_path):
    (tmp_path / "loud.py").write_text(
        "print('hello')\ndef f(rewards, k=1):\n    print(k)\n    return k * rewards\n"
    )
    spec = f"{tmp_path}/loud.py:f"
    found = cli("compare", "RLOO", spec, "--group-size", "2,3", "--set", "k=3", "--json").json
    assert (list(found), found["format"]) == (["format", "rows"], 1)
    assert all(row.keys() >= KEYS for row in found["rows"])
    assert [(row["estimator"], row["group_size"], row["prompt"]) for row in found["rows"]] == [
        (name, size, prompt) for name in ("RLOO", spec) for size in (2, 3) for prompt in (0, 1, 2, 3, "all")
    ]
    assert found["rows"][-1]["scale"] == pytest.approx(3)


def test_the_sentences_follow_from_the_figures(cli):
    out = cli("compare").out
    assert all(f"\n{name}: " in out for name in BASIC)
    assert "rloo: unbiased" in out
    assert "group-mean: right direction, 0.875 of the size" in out
    assert "grpo: right direction on each prompt, but weights the hardest prompt 1.30 times the others" in out
    assert "Plain REINFORCE beats" in out
    assert "Plain REINFORCE beats" not in cli("compare", "--reward-offset", 8).out
    assert (
        "lengthens wrong answers, lengthens or shortens right answers"
        in cli("compare", "grpo", "--task", "eos").out
    )


def test_the_output_says_which_batch_was_used(cli):
    for command in (("compare", "dapo"), ("fixed-point", "dapo", "--kl", "k3-loss", "--length", 1)):
        assert "for a large batch" in cli(*command).out
        assert "for a batch of one group" in cli(*command, "--groups-per-batch", 1).out
        assert "for a batch of 4 groups" in cli(*command, "--groups-per-batch", 4).out
        assert cli(*command, "--json").json["rows"][0]["groups_per_batch"] == "inf"
    assert "batch" not in cli("compare", "rloo").out


@pytest.mark.parametrize("command", [("compare", "rloo", "--staleness", "0,2"), ("fixed-point", "rloo")])
def test_the_suffix_of_out_picks_the_format(cli, tmp_path, command):
    for suffix, mark in {"tex": b"\\toprule", "md": b"| rloo", "csv": b"estimator,", "svg": b"<svg"}.items():
        assert cli(*command, "--length", 2, "--out", tmp_path / f"t.{suffix}").status == 0
        assert mark in (tmp_path / f"t.{suffix}").read_bytes()


def test_stale_samples_report_the_share_clipped(cli):
    (row, *_) = cli("compare", "grpo", "--staleness", 8, "--kl", "k3-loss", "--beta", 0.04, "--json").json[
        "rows"
    ]
    assert 0 < row["clipped"] < 1


def test_task_flags_and_a_users_task(cli):
    rows = cli(
        "compare", "rloo", "--task", "steps", "--length", 9, "--vocab", 3, "--targets", "2,0", "--json"
    ).json["rows"]
    assert [row["pass_rate"] for row in rows] == pytest.approx([0.5, 0.25, 0.375])
    out = cli(
        "compare", "gae", "--task", f"{EXAMPLES}/my_task.py:brackets", "--length", 50, "--by-position"
    ).out
    assert "50 tokens" in out
    assert "follow" in out


def test_users_text_stays_text_in_the_page_and_the_spreadsheet(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "=1+<b>$x^$é.py"
    Path(name).write_text("def f(rewards):\n    return rewards\n")
    assert cli("compare", f"{name}:f", "rloo", "--by-position", "--samples", 64, "--out", "out").status == 0
    page = Path("out/compare.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;" in page
    assert "<b>$x" not in page
    assert "<script" not in page
    with open("out/compare.csv", encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["format"], first["estimator"]) == ("1", f"'{name}:f")
    assert json.loads(Path("out/compare.json").read_text())["rows"][0]["estimator"] == f"{name}:f"
    assert Path("out/compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare rlo", "did you mean rloo"),
        ("compare --task eso", "did you mean eos"),
        ("compare rloo --group-size 1", "--group-size 2 or more"),
        ("compare --group-size 0", "from 1 to 4,096"),
        ("compare --group-size -2", "from 1 to 4,096"),
        ("compare --group-size two", "whole number"),
        ("compare --group-size 2,,8", "whole number"),
        ("compare --staleness 2,-1", "--staleness"),
        ("compare --staleness 1..9999", "256 values"),
        ("compare --staleness 2,20000", "from 0 to 10,000"),
        ("compare --draw latice", "did you mean lattice"),
        ("compare rloo --draw lattice --control best", "independent"),
        ("compare --chat", "add --model"),
        ("compare --model m --prompts p.csv --task eos", "leave out --task"),
        ("compare --length 40", "chain"),
        ("compare --vocab 1", "--vocab"),
        ("compare --targets 1,9", "--targets"),
        ("compare --concentration 0", "above 0"),
        ("compare --task-seed -1", "--task-seed"),
        ("compare --reward-offset nan", "finite"),
        ("compare --at optimal:0", "beta"),
        ("compare --at optimal:x", "needs a number"),
        ("compare --at nowhere", "saved run"),
        ("compare --at optimal:1 --task loglinear", "cannot express"),
        ("compare --samples 1", "at least 8"),
        ("compare --samples 1000000000", "limit"),
        ("compare --beta 0.1", "--kl"),
        ("compare --kl k3-loss --beta -1", "at least 0"),
        ("compare --correction truncated", "--temperature"),
        ("compare --top-k 9", "from 1 to 5"),
        ("compare --groups-per-batch 0", "--groups-per-batch"),
        ("compare gae --set lamda=1", "did you mean lam"),
        ("compare missing.py:f", "cannot read"),
        (f"compare {EXAMPLES}/my_advantage.py:advantag", "did you mean advantage"),
        (f"compare {EXAMPLES}/my_advantage.py", "file.py:name"),
        (f"compare --task {EXAMPLES}/my_task.py:sticky", "did not return a task"),
        (f"compare --out {EXAMPLES}/gdpo.py", "it is a file"),
        ("compare --jsno", "--json"),
        ("fixed-point", "at least one estimator"),
        ("fixed-point rloo --beta -1", "at least 0"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, message):
    found = cli(*arguments.split())
    assert (found.status, found.out, found.err.count("\n")) == (2, "", 1)
    assert message in found.err


def test_list_shows_every_formula(cli):
    out = cli("list").out
    assert all(name in out and entry.formula in out for name, entry in CATALOGUE.items())
    assert len(cli("list", "--json").json["rows"]) > len(CATALOGUE)


def test_fixed_point(cli, tmp_path):
    arguments = ("fixed-point", "rloo", "--kl", "k3-loss", "--beta", 0.5)
    row = cli(*arguments, "--json").json["rows"][-1]
    assert row.keys() >= {
        "estimator",
        "prompt",
        "reward",
        "kl_to_ref",
        "kl_to_optimal",
        "residual",
        "converged",
    }
    assert row["kl_to_optimal"] == pytest.approx(0.589990, abs=1e-6)
    assert "rests 0.59 nats from π*" in cli(*arguments, "--out", tmp_path).out
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".csv", ".html", ".json", ".png"]


@pytest.mark.parametrize(
    "command", [("compare", "grpo", "--task", "eos"), ("fixed-point", "rloo", "--kl", "k3-loss")]
)
def test_stored_samples_keep_their_keys_and_values(cli, tmp_path, command):
    cli(*command, "--out", tmp_path)
    stored = Path(__file__).parents[1] / "formats" / f"{command[0]}-1"
    old, new = (json.loads(path.with_suffix(".json").read_text()) for path in (stored, tmp_path / command[0]))
    for before, after in zip(old["rows"], new["rows"], strict=True):
        assert all(after[key] == pytest.approx(value, abs=1e-8) for key, value in before.items())
    old, new = (
        path.with_suffix(".csv").read_text().splitlines()[0] for path in (stored, tmp_path / command[0])
    )
    assert set(old.split(",")) <= set(new.split(","))


def test_the_default_command_imports_nothing_heavy():
    code = (
        "import sys; from rl4llm.cli.main import run; run(['compare']); print(*sys.modules, file=sys.stderr)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stderr.split()
    assert "rl4llm.exact.engine" in loaded
    assert not {"torch", "numba", "matplotlib", "scipy"} & set(loaded)
