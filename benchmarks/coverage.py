"""How often 1.96 standard errors of a sampled figure cover the exact one, where rare responses carry it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Result
from rl4llm import estimator, make_task, optimal_policy, stale_policies
from rl4llm.exact.engine import measure, setting_at
from rl4llm.exact.figures import HEADLINE, figures
from rl4llm.exact.truth import Truth

SIZE = 8


class Case(NamedTuple):
    estimator: str
    at: Callable[..., Any] = lambda task: None
    task: Callable[[], Any] = make_task
    samples: int = 256


CASES = {
    "sequence ratio, staleness 16": Case(
        "rloo(ratio=sequence)", lambda task: stale_policies(task, updates=16)
    ),
    "the same from 32 groups": Case(
        "rloo(ratio=sequence)", lambda task: stale_policies(task, updates=16), samples=32
    ),
    "token ratio, staleness 32": Case("rloo(ratio=token)", lambda task: stale_policies(task, updates=32)),
    "k3 in the loss, at optimal:0.2": Case(
        "rloo(kl=k3-loss,beta=0.15)", lambda task: optimal_policy(task, 0.2)
    ),
    "grpo at optimal:0.1": Case("grpo", lambda task: optimal_policy(task, 0.1)),
    "pass rates down to 1/4096": Case(
        "maxrl", task=lambda: make_task("steps", length=8, targets=[0] * 12), samples=128
    ),
}


class Coverage(NamedTuple):
    """Over seeds and rows: the share shown, the share of those covered, and their median relative error."""

    shown: float
    covered: float
    error: float


def coverage(name: str, seeds: int) -> dict[str, Coverage]:
    """Of each headline figure."""
    case = CASES[name]
    task, chosen = case.task(), estimator(case.estimator)
    setting = setting_at(task, case.at(task))
    truth = Truth(setting, chosen.beta)
    exact = figures(truth, measure(setting, chosen, SIZE), SIZE).values
    drawn = [
        figures(truth, measure(setting, chosen, SIZE, "sampled", case.samples, seed), SIZE)
        for seed in range(seeds)
    ]
    found = {}
    for key in HEADLINE:
        values, errors = np.array([(each.values[key], each.errors[key]) for each in drawn]).swapaxes(0, 1)
        shown, covered = np.isfinite(values), np.abs(values - exact[key]) <= 1.96 * errors
        found[key] = Coverage(shown.mean(), covered[shown].mean(), np.median(np.abs(errors / values)[shown]))
    return found


def run() -> list[Result]:
    results = []
    for name in CASES:
        found = coverage(name, seeds=100)
        measured = ", ".join(f"{key} {found[key].covered:.0%}" for key in ("scale", "variance", "useful_snr"))
        least = min(each.covered for each in found.values())
        about = f"{found['variance'].shown:.0%} of variances shown, ±{found['variance'].error:.0%}"
        results.append(
            Result(f"coverage: {name}", measured, about, "90% for every figure", bool(least >= 0.9))
        )
    return results
