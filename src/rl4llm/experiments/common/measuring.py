"""Rows from the library's results, and policies that several experiments use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logit

from rl4llm import Policy, Task, compare, metrics, optimal_policy
from rl4llm.core.arrays import Array
from rl4llm.experiments.common.data import Rows
from rl4llm.methods import Run

NOISE = ("variance", "useful_snr")


def compared(
    methods: Iterable[str], task: Task, figures: Iterable[str] = NOISE, prompt: int | str = "all", **how: Any
) -> Rows:
    """These figures of `compare`, one row per method and group size."""
    for row in compare(methods, task, **how).rows:
        if row.prompt == prompt:
            about = {"method": row.estimator, "group_size": row.group_size, "exact": row.exact}
            yield about | {name: getattr(row, name) for name in figures}


def curves(run: Run, names: Iterable[str], prompt: int | None = None) -> Rows:
    """These curves of a run, one row per seed and record."""
    values = {name: run.curve(name, prompt) for name in names}
    for index, seed in enumerate(run.seeds):
        about = {"method": run.method} | ({"seed": seed} if run.sampled else {})
        for record, step in enumerate(run.steps.tolist()):
            yield about | {"step": step} | {name: curve[index, record] for name, curve in values.items()}


def along(run: Run, figures: Callable[[Policy], Mapping[str, Any]]) -> Rows:
    """Figures of each policy that a run kept, one row per seed and record."""
    for seed in run.seeds:
        for step in run.steps.tolist():
            yield {"method": run.method, "seed": seed, "step": step, **figures(run.policy(seed, step))}


def tagged(rows: Rows, part: str, **columns: Any) -> Rows:
    return ({"part": part, **columns, **row} for row in rows)


def at_pass_rate(task: Task, rate: float) -> Policy:
    """The policy nearest to the reference that has this pass rate on every prompt."""
    lift = logit(rate) - logit(metrics.expected_reward(task))
    return optimal_policy(replace(task, outcomes=task.outcomes * lift[:, None, None]), 1.0)


def expectation(task: Task, policy: Policy | None, at_end: Array) -> Array:
    """Each prompt's mean of a quantity that is given per (prompt, ending) or per ending."""
    outcomes = np.broadcast_to(at_end, task.outcomes.shape[:2])[..., None]
    return metrics.expected_reward(replace(task, outcomes=outcomes, chances=None), policy)


def position(task: Task, policy: Policy | Array | None) -> dict[str, float]:
    """A policy's place in the reward-KL plane, as means over prompts."""
    return {
        "reward": float(task.prompt_weights @ metrics.expected_reward(task, policy)),
        "kl_to_ref": float(task.prompt_weights @ metrics.kl_to_ref(task, policy)),
    }
