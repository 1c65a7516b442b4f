"""What was written against a release, or stored by one, still works."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rl4llm
from rl4llm.files.runs import load_training

HERE = Path(__file__).parent
FORMATS = HERE.parent / "formats"
# The steps of CHANGELOG.md that the first release's program needs to print the same figures.
UPGRADES = {'task, "cispo",': 'task, "cispo(groups_per_batch=1)",'}


def losses(before, now, where=""):
    """Where `now` lacks or changes something of `before`. It may have more keys."""
    if isinstance(before, dict) and isinstance(now, dict):
        return [
            lost
            for key, value in before.items()
            for lost in (
                losses(value, now[key], f"{where}/{key}") if key in now else [f"{where}/{key} is gone"]
            )
        ]
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return [
            lost
            for at, pair in enumerate(zip(before, now, strict=True))
            for lost in losses(*pair, f"{where}/{at}")
        ]
    same = now == pytest.approx(before, rel=1e-6, abs=1e-9) if isinstance(before, float) else now == before
    # None marks a name whose presence is all that was promised.
    return [] if same or before is None else [f"{where} was {before!r}, and is {now!r}"]


def test_a_loss_is_noticed():
    before = {"a": [1.0, {"b": "x"}], "c": None}
    assert losses(before, before | {"d": 1}) == []
    assert len(losses(before, {"a": [1.1, {"b": "y"}]})) == 3


def test_the_first_releases_program_prints_all_that_it_did(tmp_path):
    pytest.importorskip("torch")
    program = (HERE / "program.py").read_text(encoding="utf-8")
    for old, new in UPGRADES.items():
        assert old in program
        program = program.replace(old, new)
    (tmp_path / "program.py").write_text(program, encoding="utf-8")
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before = json.loads((HERE / "printed.json").read_text(encoding="utf-8"))
    # A sampled variance's standard error was too small then.
    assert [lost for lost in losses(before, json.loads(done.stdout)) if "/variance_stderr" not in lost] == []


@pytest.mark.slow
def test_the_second_releases_names_and_flags_are_there():
    pytest.importorskip("trl")
    environment = os.environ | {"COLUMNS": "200"}
    now = subprocess.check_output([sys.executable, HERE / "names.py"], env=environment)
    assert losses(json.loads((HERE / "names.json").read_text(encoding="utf-8")), json.loads(now)) == []


def rows_of(path, cli):
    if path.suffix == ".json":
        stored = json.loads(path.read_text(encoding="utf-8"))
        return stored.get("rows") or stored["runs"]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def swept(path, cli):
    rows = rows_of(path / "sweep.json", cli)
    assert len(rows) == len(rows_of(path / "sweep.csv", cli))
    return rows


# What opens each kind of sample, and gives something that is not empty. tests/sweep and tests/trainers also
# resume the sweeps and the checkpoints. What the library never reads back is for users' own programs.
OPENERS = {
    "run": lambda path, cli: load_training(path).rows() and cli("plot", path, "--out", "run.png").status == 0,
    "audit": lambda path, cli: cli("audit", "--diff", path, path).status == 0,
    "probe": lambda path, cli: cli("diagnose", path, "--json").json["runs"],
    "sweep": swept,
    "pool": lambda path, cli: rl4llm.plan("rloo", rl4llm.load_pool(path)).rows,
    "plan": lambda path, cli: rl4llm.load_plan(path).rows,
    "checkpoint": lambda path, cli: json.loads((path / "rl4llm_control.json").read_text("utf-8"))["table"],
    **dict.fromkeys(("compare", "fixed-point", "experiment", "diagnose"), rows_of),
}


@pytest.mark.parametrize("path", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_every_stored_sample_opens(path, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert OPENERS[re.split(r"-\d", path.stem)[0]](path, cli)
