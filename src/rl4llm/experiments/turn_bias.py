"""Where each way of giving credit to turns pulls."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from rl4llm import Task, estimator, make_task, true_gradient
from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.engine import expected_update
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.panels import GUIDE, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed
from rl4llm.report.style import colour
from rl4llm.tasks.agents import CALL

METHODS = (
    "rloo", "turn-reward-to-go", "turn-gae", "turn-reward-to-go(gamma=0.8)", "turn-outcome", "grpo", "dapo",
    "turn-sample", "mt-grpo", "gigpo", "gigpo-code", "rows-copy", "rows-stats", "rows-vote", "rows-split",
    "void-filter",
)  # fmt: skip
TASKS = ("guess", "tool")
# Drifts below this are not spoken of.
SLIGHT = 0.1


def _overall(task: Task, gradients: Array) -> Array:
    return task.reference.combine(gradients, task.prompt_weights).ravel()


def count_gradient(task: Task, counted: Array) -> Array:
    """Of the expected number of an episode's edges that are `counted`."""
    nothing = replace(task, outcomes=0 * task.outcomes, edge_rewards=None)
    return _overall(task, true_gradient(nothing.paying(counted * np.ones(task.reference.probs.shape))))


def measure() -> Rows:
    for name in TASKS:
        task = make_task(name)
        assert task.language.turns is not None
        truth, at = _overall(task, true_gradient(task)), Policies.fresh(task.reference, task.reference)
        probes = {"turns": count_gradient(task, task.language.turns.opens[:, None])}
        if name == "tool":
            probes["calls"] = count_gradient(task, np.arange(task.language.vocab) == CALL)
        for method in METHODS:
            update = _overall(task, expected_update(BoundEstimator(estimator(method), task, at), 8))
            extra = update * (truth @ truth) / (update @ truth) - truth
            yield {
                "part": "bias",
                "task": name,
                "method": method,
                "cosine": float(update @ truth / np.linalg.norm(update) / np.linalg.norm(truth)),
                **{key: round(float(probe @ extra / (truth @ truth)), 12) for key, probe in probes.items()},
            }


def _pulls(data: Data, column: str, what: str) -> str:
    amounts = {method: rows.value(column) for method, rows in data.by("method").items()}
    ranked = sorted(amounts, key=lambda name: -abs(amounts[name]))
    more, fewer = (
        listed(f"{name} ({Amount(abs(amounts[name]))})" for name in ranked if sign * amounts[name] > SLIGHT)
        for sign in (1, -1)
    )
    return f"Towards more {what}: {more}. Towards fewer: {fewer}."


def answer(data: Data) -> Iterator[str]:
    aligned = (name for name, rows in data.by("method").items() if abs(rows["cosine"] - 1).max() < 1e-9)
    yield f"On both tasks, the update has the true gradient's direction for {listed(aligned)}."
    for task, rows in data.by("task").items():
        methods, cosines = rows.curve("method", "cosine")
        furthest = f"{methods[cosines.argmin()]} is furthest from it, at a cosine of {Amount(cosines.min())}"
        yield f"On {task}, {furthest}. {_pulls(rows, 'turns', 'turns')}"
    yield _pulls(data.where(task="tool"), "calls", "tool calls")


def draw(data: Data) -> Figure:
    shown = [
        ("guess", "cosine", "Direction on guess", "cosine with the true gradient"),
        ("tool", "cosine", "Direction on tool", "cosine with the true gradient"),
        ("guess", "turns", "Turns on guess", "extra turns per unit of reward"),
        ("tool", "calls", "Tool calls on tool", "extra calls per unit of reward"),
    ]
    with panels(2, 2) as (figure, axes):
        for each, (task, column, title, label) in zip(axes, shown, strict=True):
            methods, values = data.where(task=task).curve("method", column)
            unbiased = float(column == "cosine")
            each.barh(methods, values - unbiased, left=unbiased, color=[colour(name) for name in methods])
            each.axvline(unbiased, **GUIDE)
            each.invert_yaxis()
            each.yaxis.grid(False)
            each.set(title=title, xlabel=label, ylabel="method")
    return figure


EXPERIMENT = Experiment(
    "Which ways of giving credit to an agent's turns are biased, and towards what?",
    "Exact expected updates for groups of 8 at the reference, over all prompts. Each is scaled to gain "
    "reward as fast as the true gradient does. A figure in brackets is how many more or fewer turns, or tool "
    f"calls, it then brings per unit of reward than the true gradient; those under {SLIGHT} are left out.",
    measure,
    answer,
    draw,
)
