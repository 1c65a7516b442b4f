"""The probe on two real processes, which meet through a file and talk over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rl4llm.probe.log import read_probe_log

pytest.importorskip("trl")

from tests.probe import scenarios

ROOT = Path(__file__).parents[2]
each_layout = pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
each_loop_layout = pytest.mark.parametrize("layout", ["ddp", "fsdp2", "hybrid"])


def run_on_two_ranks(folder, tier):
    """A tier's scenarios, and each one's result on both ranks. A hang ends in the process group's timeout."""
    processes = []
    shared = {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared["MASTER_ADDR"] = "127.0.0.1"
    try:
        for rank in "01":
            with (folder / f"{rank}.log").open("w") as log:
                environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                command = [sys.executable, "-m", "tests.probe.scenarios", folder, tier]
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
        statuses = [process.wait(900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert statuses == [0, 0], "\n".join((folder / f"{rank}.log").read_text()[-4000:] for rank in "01")
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in "01")
    return {name: (first[name], second[name]) for name in first} | {"folder": folder}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_on_two_ranks(tmp_path_factory.mktemp("quick"), "quick")


@pytest.fixture(scope="module")
def slow_results(tmp_path_factory):
    return run_on_two_ranks(tmp_path_factory.mktemp("slow"), "slow")


def assert_same_figures(ranks, alone):
    assert ranks[0]["notices"] == []
    assert ranks[0]["measurements"] == ranks[1]["measurements"]
    assert len(alone["measurements"]) >= 2
    for together, one in zip(ranks[0]["measurements"], alone["measurements"], strict=True):
        assert one["grad_variance"] > 0
        together, one = ({key: v for key, v in each.items() if v is not None} for each in (together, one))
        assert together == pytest.approx(one, rel=1e-3, abs=1e-6)


def weights(ranks):
    return [rank["weights"] for rank in ranks]


@each_layout
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "dapo")) for name in scenarios.TRAINERS]
)
@pytest.mark.slow
def test_a_trainer_on_two_ranks_gives_one_processs_figures(request, tmp_path, layout, name):
    results = request.getfixturevalue("results" if name == "dapo" else "slow_results")
    ranks = results[f"{layout} {name}"]
    assert ranks[0]["wrapper"].startswith({"ddp": "DistributedDataParallel", "fsdp2": "FSDP"}[layout])
    assert_same_figures(ranks, scenarios.train(tmp_path, **scenarios.TRAINERS[name]))
    log = read_probe_log(results["folder"] / f"{layout} {name}" / "probe.jsonl")
    assert (log.environment["ranks"], len(log.measurements)) == ("2", 2)
    for m, norm in zip(log.measurements, ranks[0]["norms"], strict=True):
        assert m.grad_squared_mean + m.grad_variance / 3 == pytest.approx(norm**2, rel=1e-4)
        assert m.grad_variance_within is not None


@pytest.mark.slow
@each_layout
def test_a_trainers_weights_are_unchanged(slow_results, layout):
    results = slow_results
    assert len(results[f"{layout} with"][0]["measurements"]) == 3
    assert weights(results[f"{layout} with"]) == weights(results[f"{layout} without"])


@pytest.mark.slow
@each_layout
@pytest.mark.parametrize("fault", scenarios.FAULTS)
def test_one_rank_fails_inside_and_both_train_on(slow_results, layout, fault):
    results = slow_results
    ranks = results[f"{layout} fault {fault}"]
    (notice,) = ranks[0]["notices"]
    assert ("on rank 1, ZeroDivisionError" if fault == "keeping" else "on rank 1, OutOfMemoryError") in notice
    assert ranks[1]["notices"] == []
    assert [len(rank["measurements"]) for rank in ranks] == [1, 1]
    assert weights(ranks) == weights(results[f"{layout} without"])


@each_loop_layout
@pytest.mark.parametrize("when", scenarios.LOOPS)
def test_a_loop_on_two_ranks_gives_one_processs_figures_and_its_own_weights(results, layout, when):
    ranks = results[f"loop {layout} {when}"]
    assert_same_figures(ranks, scenarios.loop(None, when=when))
    if when != "spanning":
        assert weights(ranks) == weights(results[f"loop {layout} never"])


@each_loop_layout
@pytest.mark.parametrize(
    ("fault", "cause", "measured"),
    [
        ("loss", "on rank 1, ValueError: planted", 1),
        ("dtensor", "on rank 1, ValueError: planted", 1),
        ("alone", "not every rank", 0),
    ],
)
def test_a_loop_goes_on_when_a_rank_fails_or_has_no_probe(results, layout, fault, cause, measured):
    ranks = results[f"loop {layout} fault {fault}"]
    (notice,) = ranks[0]["notices"]
    # Under DDP the ranks work on their groups at different times, so a loss can hold no collective at all.
    if (layout, fault) == ("ddp", "dtensor"):
        cause, measured = "rank 0 reaches all_gather_into_tensor", 0
    assert cause in notice
    assert [len(rank["measurements"]) for rank in ranks] == [measured] * 2
    assert weights(ranks) == weights(results[f"loop {layout} never"])


def test_ranks_that_do_different_things_get_a_notice(results):
    assert "passes differ" in results["loop fsdp2 fault parts"][0]["notices"][0]
    assert weights(results["loop fsdp2 fault parts"]) == weights(results["loop fsdp2 never"])
    assert "must call the model itself" in results["loop ddp fault static"][0]["notices"][0]
    assert weights(results["loop ddp fault static"]) == weights(results["loop ddp never"])
    assert "different weights" in results["loop ddp fault weights"][0]["notices"][0]
