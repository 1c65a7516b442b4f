"""What the checks share.

A check yields what it finds. If it finds nothing and could not have seen its fault, because a figure is
missing, short or too noisy, it raises `CannotCheckError`. So "not found" always means that the fault would
have shown.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.results import Curve, Groups

# Each figure in words, and how to get it logged.
_LOGGED_AS = {
    "reward": ("the reward", "log each step's mean as `reward`"),
    "length": ("the responses' length", "log its mean in tokens as `response_length`"),
    "truncated": ("the share of truncated responses", "log it as `truncated`"),
    "entropy": ("entropy", "log its mean per token as `entropy`, or add the probe"),
    "kl": (
        "the KL to the reference",
        "trainers log it only if it has a weight: beta in TRL, use_kl_loss in verl",
    ),
    "grad_norm": ("the gradient's norm", "log it as `grad_norm`"),
    "no_signal_share": (
        "the share of tied groups",
        "log_completions in TRL or trainer.rollout_data_dir in verl gives it",
    ),
}


class CannotCheckError(Exception):
    """The files cannot show this. The message says why, and what to log."""


@dataclass(frozen=True)
class Logged:
    """What a check can look at.

    Attributes:
        curves: The run's figures by step.
        unknown: For a figure that was logged but cannot be used, why.
        groups: What its logged responses show.
    """

    curves: Mapping[str, Curve]
    unknown: Mapping[str, str] = field(default_factory=dict)
    groups: Groups | None = None

    def need(self, name: str, fewest: int) -> Curve:
        """The finite values of a curve, if there are enough to judge."""
        words, remedy = _LOGGED_AS.get(name, (name, ""))
        if name not in self.curves:
            raise CannotCheckError(self.unknown.get(name) or f"{words} is not logged ({remedy})")
        curve = self.curves[name].finite()
        if len(curve) < fewest:
            raise CannotCheckError(f"needs {fewest} logged steps (log more often, or run longer)")
        return curve

    def need_to_the_end(self, name: str) -> None:
        """A figure that stops early says nothing of the rest of the run."""
        first = min(curve.steps[0] for curve in self.curves.values())
        last = max(curve.steps[-1] for curve in self.curves.values())
        own = self.curves[name].finite().steps
        if last - own[-1] > max((last - first) / 5, 2 * np.diff(own).max(initial=0)):
            raise CannotCheckError(
                f"{name} has no finite value after step {own[-1]} of {last} (log it throughout)"
            )

    def named(self, prefix: str) -> dict[str, Curve]:
        """The finite values of the curves whose names start with `prefix`."""
        return {name: curve.finite() for name, curve in self.curves.items() if name.startswith(prefix)}


class Found(NamedTuple):
    """One finding: its steps, the curve that shows it, and a sentence. It may replace its check's advice."""

    first: int
    last: int
    figure: str
    evidence: str
    advice: str = ""
    causes: tuple[str, ...] = ()


Find = Callable[[Logged], Iterator[Found]]


@dataclass(frozen=True)
class Check:
    """A kind of finding.

    Attributes:
        id: Its name in every report.
        order: Its place in a report.
        description: When it is raised, which is the function's docstring.
        causes: The likely causes.
        advice: What to try next. STEP stands for the finding's first step.
        peaks: Whether its small plot keeps the highest values, and not the means.
        find: The function.
    """

    id: str
    order: int
    description: str
    causes: tuple[str, ...]
    advice: str
    peaks: bool
    find: Find


CHECKS: dict[str, Check] = {}


def check(
    id: str, order: int, *, causes: tuple[str, ...], advice: str, peaks: bool = False
) -> Callable[[Find], Find]:
    """Add a function to `CHECKS`. The arguments are those of `Check`."""

    def register(find: Find) -> Find:
        CHECKS[id] = Check(id, order, inspect.getdoc(find) or "", causes, advice, peaks, find)
        return find

    return register


def too_noisy(words: str, fault: str) -> CannotCheckError:
    return CannotCheckError(
        f"{words} is too noisy for {fault} to show in these steps (run longer, or log means over more "
        "responses)"
    )


def planted(values: Array, factor: float, floor: float = 0.0) -> Array:
    """The curve with a fault planted in its last third, which is times `factor` above `floor`."""
    start = len(values) - len(values) // 3
    early, late = values[:start], values[start:]
    # It is made from the steps just before it, so that what the curve does later cannot cancel it.
    return np.concatenate([early, floor + (early[-len(late) :][::-1] - floor) * factor])


def high_stretch(values: Array, windows: Array, level: float) -> slice:
    """From the first flagged window to the last, less the ends that are below `level` on the whole."""
    flagged = np.flatnonzero(windows)
    width = len(values) - len(windows) + 1
    start, stop = flagged[0], flagged[-1] + width
    start += int(np.cumsum(np.append(0, values[start : start + width - 1] - level)).argmin())
    stop -= int(np.cumsum(np.append(0, values[max(stop - width, start) + 1 : stop][::-1] - level)).argmin())
    return slice(start, stop)


def some(steps: Array, most: int = 4) -> str:
    """Words such as "step 3", or "steps 3, 8 and 2 more"."""
    if len(steps) == 1:
        return f"step {steps[0]}"
    listed = ", ".join(map(str, steps[:most]))
    return f"steps {listed} and {len(steps) - most:,} more" if len(steps) > most else f"steps {listed}"
