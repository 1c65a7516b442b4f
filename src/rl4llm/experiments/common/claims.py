"""The docs' rankings and claims about length. Each is a ratio that is above 1 where the claim holds.

A claim gets `tasks(name, length)`, which gives a built-in task in the parameters that are being tried.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from rl4llm import Task, compare, metrics, optimal_policy

Tasks: TypeAlias = Callable[..., Task]
# The lengths between which a network, which reads every prefix, can be followed.
SHORT, LONG = 2, 5
PER_LENGTH = "rloo(aggregation=response-mean)"


class Unasked(Exception):
    """These parameters have no task on which the claim can be tried."""


def _row(task: Task, method: str, prompt: int | str = "all", **how: Any) -> Any:
    return compare(method, task, **how).row(method, prompt)


def _lead(task: Task, better: str, worse: str, prompt: int | str = "all") -> float:
    return _row(task, better, prompt).useful_snr / _row(task, worse, prompt).useful_snr


def _easiest(task: Task) -> int:
    return int(metrics.expected_reward(task).argmax())


def _larger_groups(task: Task, larger: int, smaller: int) -> float:
    """Per response, on the hardest prompt."""
    hardest = int(metrics.expected_reward(task).argmin())
    large, small = (
        _row(task, "rloo", hardest, group_size=size).useful_snr / size for size in (larger, smaller)
    )
    return large / small


def _error(task: Task, method: str) -> float:
    """The squared error of the mean of 256 groups, over ‖g‖²."""
    row = _row(task, method)
    return (row.scale / row.cosine) ** 2 - 2 * row.scale + 1 + row.scale**2 / abs(row.useful_snr) / 256


def _distillation(task: Task) -> float:
    """Its useful SNR over RLOO's, both on their way to π*."""
    taught = replace(task, reference=optimal_policy(task, 0.5), outcomes=0 * task.outcomes)
    distilled = _row(taught, "reinforce(kl=k2-loss, beta=1)", at=task.reference)
    return distilled.useful_snr / _row(task, "rloo(kl=k1-reward, beta=0.5)").useful_snr


def _stale(task: Task, figure: Callable[[Any], float], more: str, less: str) -> float:
    if task.reference.about and task.reference.about.fit_kl is None:
        raise Unasked  # Sixteen updates of a real model would take longer than all the rest.
    rows = compare([f"rloo(ratio={more})", f"rloo(ratio={less})"], task, staleness=16).rows
    return figure(rows[task.n_prompts]) / figure(rows[-1])


def _lengthening(task: Task) -> float:
    """Those prompts on which GRPO lengthens wrong answers, over all but a half of one."""
    drifts = [row.length_drift_wrong or 0.0 for row in compare("grpo", task).rows[:-1]]
    return np.count_nonzero(np.greater(drifts, 0)) / (len(drifts) - 0.5)


def _pull(task: Task, method: str) -> float:
    return abs(_row(task, method).length_drift_wrong)


def _growth(tasks: Tasks, name: str, figure: Callable[[Task], float]) -> float:
    return figure(tasks(name, LONG)) / figure(tasks(name, SHORT))


def _noise(task: Task) -> float:
    return 1 / _row(task, "rloo").useful_snr


CLAIMS: dict[str, Callable[[Tasks], float]] = {
    "REINFORCE beats RLOO on the easiest prompt": lambda tasks: _lead(
        tasks("default"), "reinforce", "rloo", _easiest(tasks("default"))
    ),
    "On 0/1 rewards the mean baseline adds noise": lambda tasks: _lead(
        tasks("default"), "reinforce", "value-baseline"
    ),
    "On rewards of 8 or 9 RLOO beats REINFORCE": lambda tasks: _lead(
        tasks("default").shifted(8), "rloo", "reinforce"
    ),
    "The optimal baseline beats the mean": lambda tasks: _lead(
        tasks("default"), "optimal-baseline", "value-baseline"
    ),
    "RLOO beats GRPO on default": lambda tasks: _lead(tasks("default"), "rloo", "grpo"),
    "GRPO beats RLOO on eos": lambda tasks: _lead(tasks("eos"), "grpo", "rloo"),
    "Groups of 8 beat groups of 2": lambda tasks: _larger_groups(tasks("default"), 8, 2),
    "Groups of 256 beat groups of 8": lambda tasks: _larger_groups(tasks("default"), 256, 8),
    "Reward-to-go helps if each token is paid": lambda tasks: _lead(
        tasks("steps-dense", LONG), "reward-to-go", "reinforce"
    ),
    "A state's value beats RLOO's baseline": lambda tasks: _lead(
        tasks("chain", LONG), "state-value-baseline", "rloo"
    ),
    "With the true critic λ = 0 beats 0.95": lambda tasks: _lead(tasks("chain", LONG), "gae(lam=0)", "gae"),
    "With a poor critic λ = 0.95 beats 0": lambda tasks: (
        _error(tasks("chain", LONG), "gae(lam=0, noise=0.3)") / _error(tasks("chain", LONG), "gae(noise=0.3)")
    ),
    "Distillation beats RLOO": lambda tasks: _distillation(tasks("chain", LONG)),
    "Stale: token ratios are quieter than sequence": lambda tasks: _stale(
        tasks("default"), lambda row: row.variance, "sequence", "token"
    ),
    "Stale: a clip turns further than token ratios": lambda tasks: _stale(
        tasks("default"), lambda row: 1 - row.cosine, "clip", "token"
    ),
    "GRPO lengthens wrong answers on each prompt": lambda tasks: _lengthening(tasks("eos")),
    # In a large batch DAPO has no pull at all.
    "GRPO pulls on length more than one-group DAPO": lambda tasks: (
        _pull(tasks("eos"), "grpo") / _pull(tasks("eos"), "dapo(groups_per_batch=1)")
    ),
    "The turn from 1/length grows with length": lambda tasks: _growth(
        tasks, "chain-eos", lambda task: 1 - _row(task, PER_LENGTH).cosine
    ),
    "RLOO's SNR falls with length on chain": lambda tasks: _growth(tasks, "chain", _noise),
    "RLOO's SNR falls with length on steps": lambda tasks: _growth(tasks, "steps", _noise),
    "GAE's lead grows with length on chain": lambda tasks: _growth(
        tasks, "chain", lambda task: _lead(task, "gae", "rloo")
    ),
    "REINFORCE's lead grows with length on steps": lambda tasks: _growth(
        tasks, "steps", lambda task: _lead(task, "reinforce", "rloo")
    ),
}
