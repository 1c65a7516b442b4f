"""`rl4llm sweep` on a CPU-bound grid with one worker and with two: the whole command, start-up included."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loky import cpu_count

import rl4llm
from benchmarks.harness import Result, command_time
from benchmarks.loopback import loopback_cluster

CELLS, TARGET = 60, 1.7
GRID = f"""
command = "train"
estimators = ["rloo", "grpo"]
seeds = {CELLS // 2}
steps = 2000
no_variance = true
"""


def _seconds(folder: Path, *flags: str) -> float:
    (folder / "grid.toml").write_text(GRID)
    return command_time("-m", "rl4llm", "sweep", "grid.toml", "--out", "out", *flags, cwd=folder)


def _local(folder: Path, workers: int) -> float:
    return _seconds(folder, "--workers", str(workers))


def _dask(folder: Path, workers: int) -> float:
    with loopback_cluster(folder, workers) as cluster:
        return _seconds(folder, "--scheduler", cluster.address)


def _ceiling() -> Result:
    """What a second core is worth here. Two virtual cores may be halves of one real one."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)]
        # Timed again, right beside the pair: a shared machine's speed drifts within minutes.
        alone = _local(folders[0], 1)
        together = max(pool.map(_local, folders[1:], (1, 1)))
    return Result(
        "two unrelated sweeps at once, one worker each",
        f"{together:.1f} s ({2 * alone / together:.2f} times the work per second)",
        f"one alone: {alone:.1f} s",
    )


def run() -> list[Result]:
    # Compile now, so that the first sweep does not pay for it.
    rl4llm.train("rloo", steps=1, seeds=1, variance=False)
    results = []
    for name, timed in (("local", _local), ("Dask", _dask)):
        with tempfile.TemporaryDirectory() as scratch:
            # In turn and twice each: a shared machine's speed drifts within minutes.
            times = [timed(Path(tempfile.mkdtemp(dir=scratch)), workers) for workers in (1, 2, 1, 2)]
        one, two = min(times[::2]), min(times[1::2])
        results.append(
            Result(
                f"sweep of {CELLS} trainings, two {name} workers",
                f"{two:.1f} s ({one / two:.2f} times as fast)",
                f"one worker: {one:.1f} s, on {cpu_count()} cores",
                f"{TARGET} times as fast",
                one / two >= TARGET,
            )
        )
    return [*results, _ceiling()]
