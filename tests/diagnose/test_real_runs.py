"""Everything that a real TRL run leaves behind, with a crash and a resume in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rl4llm.diagnose import diagnose

pytest.importorskip("trl")
pytest.importorskip("tensorboard")

ROOT = Path(__file__).parents[2]


def train(folder, release=None):
    paths = [ROOT / "src"]
    if release:
        subprocess.run([ROOT / "scripts" / "build-trl-envs.sh", sys.executable, release], check=True)
        paths.append(ROOT / ".envs" / f"trl-{release}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    with (folder / "console.log").open("wb") as log:
        command = [sys.executable, Path(__file__).with_name("trl_run.py"), folder / "out"]
        done = subprocess.run(command, stdout=log, stderr=log, env=environment)
    assert not done.returncode, (folder / "console.log").read_text()[-3000:]
    history = json.loads((folder / "out/checkpoint-12/trainer_state.json").read_text())["log_history"]
    return folder, [row for row in history if "reward" in row]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trl"))


def assert_same_run(path, history):
    (found,) = diagnose(path).runs
    assert list(found.curves["reward"].steps) == list(range(1, 13))
    assert found.curves["reward"].values == pytest.approx([row["reward"] for row in history], rel=1e-3)
    return found


@pytest.mark.parametrize(
    "part", ["out", "out/checkpoint-12", "out/runs", "console.log", "out/probe.jsonl", "."]
)
def test_each_file_tells_the_same_run(run, part):
    folder, history = run
    found = assert_same_run(folder / part, history)
    if "probe" not in part:
        assert [each.figure for each in found.findings if each.id == "constant-reward"] == [
            "rewards/well_formed"
        ]
        assert found.curves["truncated"].values == pytest.approx(
            [r["completions/clipped_ratio"] for r in history], rel=1e-3
        )


def test_the_completions_alone_give_the_groups_the_weights_and_the_formula(run):
    folder, history = run
    (found,) = diagnose(folder / "out/completions").runs
    groups = found.groups
    assert (groups.count, groups.group_size) == (48, 4)
    assert groups.no_signal_share == pytest.approx(np.mean([row["frac_reward_zero_std"] for row in history]))
    assert (groups.advantages.formula, groups.advantages.estimator) == (
        "(r − group mean)/(group std + 0.0001)",
        "grpo",
    )
    assert "2·correct + 0.5·short + well_formed" in " ".join(found.notes)
    assert found.curves["reward"].values == pytest.approx([row["reward"] for row in history], rel=1e-3)


@pytest.mark.slow
def test_the_configuration_in_tensorboard_is_audited(run, cli):
    folder, _ = run
    with_events, without = cli("diagnose", folder / "out", folder / "console.log", "--audit", "--json").json[
        "runs"
    ]
    assert with_events["audit"]["report"]["identity"]["matched"]
    keys = {key["name"]: key["value"] for key in with_events["audit"]["report"]["target"]["keys"]}
    assert float(keys["temperature"]) == 0.6
    assert without["audit"]["verdict"] is None
    assert "no configuration" in without["audit"]["summary"][0]


@pytest.mark.slow
def test_an_old_release_with_its_old_names(tmp_path):
    folder, history = train(tmp_path, "0.15.2")
    for part in ("out/checkpoint-12", "out/runs", "console.log"):
        found = assert_same_run(folder / part, history)
        assert {"length", "kl", "rewards/correct"} <= found.curves.keys()
        assert {"entropy-collapse", "truncation"} <= {each.id for each in found.not_checked}
