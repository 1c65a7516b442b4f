"""The exact engine against Monte Carlo, against listing every group, and against plain NumPy passes."""

import json
import subprocess
import sys
import time
from unittest import mock

import numpy as np

import rl4llm
from benchmarks.baselines import monte_carlo_mean, plain_passes
from benchmarks.harness import Result, best_time
from rl4llm.estimators.catalogue import BASIC
from rl4llm.exact.group.tabulate import tabulate
from rl4llm.exact.quadratic import arrangements
from rl4llm.exact.results import NoRoute

THREE = ("rloo", "grpo", "dr-grpo")
_LONG = """
import json, resource, sys, rl4llm
from benchmarks.harness import best_time
task = rl4llm.make_task("chain-eos", length=int(sys.argv[1]))
seconds = best_time(lambda: rl4llm.compare(sys.argv[2:], task), 3)
unit = 1 if sys.platform == "darwin" else 1024
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit]))
"""


def _compare_time(*arguments: object, repeats: int = 5, **options: object) -> float:
    """Warm, but with no table of groups kept from an earlier call."""

    def work() -> None:
        tabulate.cache_clear()
        arrangements.cache_clear()
        rl4llm.compare(*arguments, **options)

    return best_time(work, repeats)


def _against_monte_carlo() -> Result:
    task, seconds, errors = rl4llm.make_task(), 0.0, []
    for seed, name in enumerate(BASIC):
        exact = rl4llm.moments(task, name)
        for prompt, groups in enumerate(np.ceil(exact.variance / exact.signal / 0.01**2).astype(int)):
            start = time.perf_counter()
            mean = monte_carlo_mean(task, name, prompt, 8, groups, seed)
            seconds += time.perf_counter() - start
            errors.append(((mean - exact.mean[prompt]) ** 2).sum() / exact.signal[prompt])
    ours = _compare_time(BASIC, task, repeats=50)
    return Result(
        "the nine on default, G = 8",
        f"{ours * 1e3:.1f} ms: {seconds / ours:.0f}x",
        f"Monte Carlo to {np.sqrt(np.mean(errors)):.1%} error: {seconds:.1f} s",
        "500x",
        seconds / ours >= 500,
    )


def _headroom(name: str, task: object, target: bool) -> Result:
    """The default `compare` with and without the solve, in turn, so that both meet the same machine."""

    def no_twin(*_: object) -> None:
        raise NoRoute("left out")

    times = []
    for _ in range(10):
        with mock.patch("rl4llm.exact.engine.Twin", no_twin):
            without = _compare_time(BASIC, task)
        times.append((without, _compare_time(BASIC, task)))
    without, with_it = np.min(times, axis=0).tolist()
    added = with_it / without - 1
    measured = f"{(with_it - without) * 1e3:.1f} ms: {added:.0%}", f"without: {without * 1e3:.1f} ms"
    return Result(name, *measured, "under 20%" * target, added < 0.2 if target else None)


def _against_plain_passes() -> Result:
    task, found = rl4llm.make_task("chain-eos", length=4096), {}

    def plain() -> None:
        found.update({(name, x): plain_passes(task, name, x, 8) for name in THREE for x in range(4)})

    seconds, rows = best_time(plain, 2, warm_up=False), rl4llm.compare(THREE, task)
    for (name, prompt), figures in found.items():
        row = rows.row(name, prompt)
        np.testing.assert_allclose(figures, (row.scale, row.cosine, row.variance), rtol=1e-8)
    ours = _compare_time(THREE, task, repeats=15)
    return Result(
        "rloo, grpo, dr-grpo on chain-eos, 4,096 tokens",
        f"{ours * 1e3:.0f} ms: {seconds / ours:.0f}x",
        f"plain NumPy passes: {seconds:.2f} s",
        "40x",
        seconds / ours >= 40,
    )


def _ten_times_longer() -> list[Result]:
    (short, _), (long, peak) = (
        json.loads(subprocess.check_output([sys.executable, "-c", _LONG, str(length), *THREE]))
        for length in (4096, 40_960)
    )
    name = "the same at 40,960 tokens"
    return [
        Result(
            f"{name}: time",
            f"{long:.2f} s: {long / short:.1f} times as long",
            f"4,096 tokens: {short * 1e3:.0f} ms",
            "about 10 (under 15)",
            long / short < 15,
        ),
        Result(f"{name}: peak memory", f"{peak / 1e6:.0f} MB", "", "under 1 GB", peak < 1e9),
    ]


def _three_ways() -> list[Result]:
    """One estimator's bias and variance, on a task small enough that every group can be listed."""
    task, results = rl4llm.make_task("eos", vocab=3, length=3), []
    truth = rl4llm.moments(task, "grpo", group_size=4, route="all-groups")
    ways = {"ours": {}, "all 50,625 groups": {"route": "all-groups"}}
    ways |= {f"Monte Carlo, {n:,} groups": {"route": "sampled", "samples": n} for n in (10_000, 100_000)}
    for way, options in ways.items():
        found = []

        def work(options: dict = options, found: list = found) -> None:
            tabulate.cache_clear()
            found.append(rl4llm.moments(task, "grpo", group_size=4, **options))

        seconds = best_time(work, 3)
        bias = np.sqrt(((found[0].mean - truth.mean) ** 2).sum((1, 2)) / truth.signal).max()
        spread = np.abs(found[0].variance / truth.variance - 1).max()
        measured = f"{seconds * 1e3:.1f} ms; error {bias:.0e} in the mean, {spread:.0e} in the variance"
        results.append(Result(f"grpo on eos (V 3, L 3, G 4): {way}", measured))
    return results


def _within(name: str, seconds: float, target: str = "under 1 s", limit: float = 1.0) -> Result:
    return Result(name, f"{seconds:.3f} s", "", target, seconds < limit)


def _torch_losses() -> list[Result]:
    """Each from its file, so that the trial runs count. Torch is imported by the warm-up."""
    losses = {
        "a declared torch loss": "examples/losses/textbook.py:grpo",
        "the same if torch.vmap cannot run it": "benchmarks/branching_loss.py:grpo",
    }
    return [
        _within(f"{name}, default, G = 8, stale", _compare_time(spec, staleness=8, repeats=3), "under 2 s", 2)
        for name, spec in losses.items()
    ]


def run() -> list[Result]:
    stale = {"group_size": 16, "staleness": 4, "kl": "k3-loss", "beta": 0.04}
    command = [sys.executable, "-m", "rl4llm", "compare"]
    return [
        _against_monte_carlo(),
        _headroom("what headroom adds to rl4llm.compare()", "default", target=True),
        _headroom("the same with the task already built", rl4llm.make_task(), target=False),
        _within("the nine on eos, G = 64", _compare_time(BASIC, rl4llm.make_task("eos"), group_size=64)),
        _against_plain_passes(),
        *_ten_times_longer(),
        _within("grpo with clip and k3-loss, stale, G = 16", _compare_time("grpo", "default", **stale)),
        _within(
            "rl4llm compare, start-up included",
            best_time(lambda: subprocess.run(command, check=True, capture_output=True)),
            "about 1 s",
            1.2,
        ),
        _within(
            "refusing default at --length 40",
            best_time(lambda: subprocess.run([*command, "--length", "40"], capture_output=True)),
        ),
        *_three_ways(),
        *_torch_losses(),
    ]
