"""Real worker processes, local and Dask's, and what killing them does."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pandas as pd
import psutil
import pytest

from benchmarks.loopback import loopback_cluster
from rl4llm.errors import UsageError
from rl4llm.sweep import cluster as on_cluster
from rl4llm.sweep import run_sweep
from rl4llm.sweep.cell import CRASHED

# In groups of 4, it says which process it is in and then waits until the gate opens.
GATED = """
import os, pathlib, time
HERE = pathlib.Path({here!r})
def f(rewards):
    if len(rewards) == 4 and not (HERE / "gate").exists():
        (HERE / f"{{os.getpid()}}.pid").touch()
        while not (HERE / "gate").exists():
            time.sleep(0.02)
    return rewards - rewards.mean()
"""
GRID = 'estimator = "gated.py:f"\nvocab = 3\nlength = 2\ngroup_sizes = "1..6"'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with loopback_cluster(tmp_path_factory.mktemp("cluster"), workers=2) as started:
        yield started


@pytest.fixture(params=["local", pytest.param("dask", marks=pytest.mark.slow)])
def where(request):
    return (
        ["--workers", "2"]
        if request.param == "local"
        else ["--scheduler", request.getfixturevalue("cluster").address]
    )


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def finished():
    return {path.name: path.stat().st_mtime_ns for path in Path("out/cells").glob("?" * 32 + ".json")}


def listening(*pids):
    family = [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(True))]
    return {link.laddr.ip for each in family for link in each.net_connections() if link.status == "LISTEN"}


@contextmanager
def held_up(where):
    """The command, with some cells finished and one under way; and the process that has that one."""
    Path("gated.py").write_text(GATED.format(here=os.getcwd()))
    Path("grid.toml").write_text(GRID)
    with subprocess.Popen(
        [sys.executable, "-m", "rl4llm", "sweep", "grid.toml", "--out", "out", *where],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            (marker,) = until(lambda: len(finished()) >= 2 and list(Path().glob("*.pid")))
            yield process, psutil.Process(int(marker.stem))
        finally:
            Path("gate").touch()
            process.kill()


def assert_whole(kept):
    table = pd.read_csv("out/sweep.csv")
    assert table.group_size.tolist() == [size for size in range(1, 7) for _ in range(5)]
    assert table.error.isna().all()
    assert kept.items() <= finished().items()


def test_the_cluster_listens_on_loopback_only(cluster):
    assert listening(*(process.pid for process in cluster.processes)) == {"127.0.0.1"}


@pytest.mark.parametrize(
    "command", ["compare", *(pytest.param(name, marks=pytest.mark.slow) for name in ("train", "fixed-point"))]
)
def test_rows_are_identical_locally_and_on_dask(cluster, small, command):
    sources = {
        "mine.py": "from helper import SHARE\ndef f(rewards): return rewards - SHARE * rewards.mean()\n"
        "def broken(rewards): raise KeyError('no')",
        "helper.py": "SHARE = 0.5",
    }

    def without_the_files(total):
        for name in sources:
            Path(name).unlink()
        return nullcontext(lambda: None)

    grid = small | {
        "command": command,
        "estimators": ["grpo", "mine.py:f", "mine.py:broken"],
        "task_seeds": [1, 2],
    }
    grid |= {"kl": "k3-loss"} | ({"steps": 20, "seeds": 2} if command == "train" else {})
    for out, options in {"here": {"workers": 2}, "there": {"scheduler": cluster.address}}.items():
        for name, source in sources.items():
            Path(name).write_text(source)
        sweep = run_sweep(grid, out, progress=without_the_files, **options)
        assert (sweep.computed, sweep.failed) == (sweep.cells * 2 // 3, sweep.cells // 3)
    for name in ("sweep.csv", "summary.csv"):
        assert Path("here", name).read_bytes() == Path("there", name).read_bytes()
    for name, source in sources.items():
        Path(name).write_text(source)
    assert run_sweep(grid, "there", scheduler=cluster.address).reused == sweep.computed


@pytest.mark.slow
def test_killing_a_worker_loses_and_repeats_nothing(where):
    with held_up(where) as (process, worker):
        kept = finished()
        assert not listening(process.pid)
        worker.kill()
        Path("gate").touch()
        out, _ = process.communicate(timeout=120)
    assert (process.returncode, "6 computed" in out) == (0, True)
    assert_whole(kept)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_killing_the_sweep_loses_and_repeats_nothing(cli, where, how):
    with held_up(where) as (process, _):
        process.send_signal(how)
        # The workers share its standard error, so this also waits for every local one to go.
        _, err = process.communicate(timeout=120)
        kept = finished()
    assert "Traceback" not in err
    if how == signal.SIGINT:
        assert (process.returncode, "cells are done and kept" in err) == (130, True)
        assert 10 <= len(pd.read_csv("out/sweep.csv")) < 30
    again = cli("sweep", "grid.toml", "--out", "out", "--json", *where).json
    assert (again["reused"], again["computed"]) == (len(kept), 6 - len(kept))
    assert_whole(kept)


@pytest.mark.slow
def test_a_cell_that_kills_its_worker_fails_alone(where, small):
    Path("mine.py").write_text(
        "import os\ndef f(rewards): return os._exit(3) if len(rewards) == 2 else rewards"
    )
    options = {"workers": 2} if "--workers" in where else {"scheduler": where[1]}
    sweep = run_sweep(small | {"estimator": "mine.py:f", "group_size": "1..5"}, "out", **options)
    assert [(row["group_size"], row["error"]) for row in sweep.rows if row["error"]] == [(2, CRASHED.error)]
    assert sweep.computed == 4


def test_a_scheduler_that_does_not_answer(small, monkeypatch):
    monkeypatch.setattr(on_cluster, "CONNECT_SECONDS", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UsageError, match="cannot reach a Dask scheduler"):
            run_sweep(small, "out", scheduler=address)
        with pytest.raises(UsageError, match="leave one out"):
            run_sweep(small, "out", scheduler=address, workers=2)
        monkeypatch.setattr(on_cluster, "find_spec", lambda name: None)
        with pytest.raises(UsageError, match="pip install"):
            run_sweep(small, "out", scheduler=address)


@pytest.mark.slow
def test_a_cluster_without_workers_says_so_and_losing_it_is_an_error(small, tmp_path):
    said = []
    with loopback_cluster(tmp_path, workers=0) as empty:

        def stop(message):
            said.append(message)
            empty.processes[0].kill()

        with pytest.raises(UsageError, match="lost the Dask scheduler"):
            run_sweep(small, "out", scheduler=empty.address, say=stop)
    assert said == ["the cluster has no worker: waiting for one"]


@pytest.mark.slow
def test_a_users_file_named_like_one_of_pythons_reaches_no_worker():
    Path("random.py").write_text("raise SystemExit('mine')")
    Path("grid.toml").write_text('estimator = "rloo"\nvocab = 3\nlength = 2')
    command = [sys.executable, "-P", "-m", "rl4llm", "sweep", "grid.toml", "--out", "out"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (done.returncode, "mine" in done.stderr) == (0, False)
