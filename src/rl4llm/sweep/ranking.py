"""Which value of one axis of a sweep is best, and whether that was judged at equal cost."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from rl4llm.methods.report import EQUAL_COST
from rl4llm.plumbing.spelling import parse_call

HIGHEST, LOWEST, NEAREST_ONE = "highest", "lowest", "nearest to 1"
# The figures that can rank each command's rows, and which value is best.
FIGURES = {
    "compare": {
        "useful_snr": HIGHEST, "snr": HIGHEST, "cosine": HIGHEST, "variance": LOWEST, "scale": NEAREST_ONE,
        "useful_snr_per_rollout": HIGHEST, "efficiency": HIGHEST, "headroom": LOWEST,
    },
    "train": {
        "kl_to_optimal": LOWEST, "reward": HIGHEST, "gold_reward": HIGHEST, "kl_to_ref": LOWEST,
        "entropy": HIGHEST, "length": LOWEST, "variance": LOWEST,
    },
    "fixed-point": {"kl_to_optimal": LOWEST, "reward": HIGHEST, "kl_to_ref": LOWEST, "kl_to_nearest": LOWEST},
}  # fmt: skip
# Figures this close, as a share of their size, differ by rounding or by a solver's tolerance alone.
RELATIVE_TIE = 1e-8
# A KL that should be 0 comes out as anything below this.
KL_TIE = 1e-12
# More rollouts buy nothing in these.
_FREE_OF_COST = ("useful_snr_per_rollout", "efficiency", "headroom", "cosine", "scale")


def label_of(estimator: str) -> str:
    return str(parse_call(estimator)[1].get("label", estimator))


@dataclass(frozen=True)
class Standing:
    """How often one choice is best, over all settings or over those with one value of another axis.

    A *choice* is a value of the ranked axis, and a *setting* is one value of every other axis.

    Attributes:
        estimator: the choice, if it is estimators that are ranked; otherwise None.
        axis, value: None for all settings.
        settings: how many it is ranked in.
        best: in how many of those none is better. `share` is best/settings.
        alone: as `best`, without the ties.
        median: of its figure.
        choice: the value of the ranked axis.
    """

    estimator: str | None
    axis: str | None
    value: Any
    settings: int
    best: int
    alone: int
    median: float | None
    choice: Any

    @property
    def label(self) -> str:
        """The choice as tables and figures show it: an estimator by its `label`, if it was given one."""
        return label_of(self.estimator) if self.estimator else str(self.choice)

    @property
    def share(self) -> float | None:
        return self.best / self.settings if self.settings else None


@dataclass(frozen=True)
class Entry:
    """One choice's figure in one setting, the rollouts that it was allowed for it, and its batch.

    A `batch` is a number of groups or "inf". With None the figure holds for any.
    """

    labels: Mapping[str, Any]
    value: float
    stderr: float
    rollouts: float | None = None
    batch: int | str | None = None
    best: bool = False
    alone: bool = False


def entry(labels: Mapping[str, Any], row: Mapping[str, Any], figure: str) -> Entry | None:
    """From a cell's last row, the one for all prompts. None where the figure is undefined or unreliable."""
    if row.get(figure) is None or not (row.get("converged", True) or row.get("boundary")):
        return None
    stderr = (row.get("stderr") or {}).get(figure) or row.get(f"{figure}_stderr") or 0.0
    # A run that its budget stopped has left less than one step of it unspent.
    budgeted = labels.get("budget") and not labels.get("steps") and row.get("rollouts")
    rollouts = labels["budget"] if budgeted else row.get("rollouts")
    return Entry(labels, row[figure], stderr, rollouts, row.get("groups_per_batch"))


def _settings(entries: Iterable[Entry], rank: str) -> list[list[Entry]]:
    settings = defaultdict(list)
    for each in entries:
        settings[tuple(value for key, value in each.labels.items() if key != rank)].append(each)
    return [own for rivals in settings.values() for own in _by_batch(rivals)]


def _by_batch(rivals: list[Entry]) -> list[list[Entry]]:
    """Each batch is a setting of its own, if it has rivals. A figure that holds for any batch is in each."""
    batches = dict.fromkeys(each.batch for each in rivals if each.batch is not None)
    if len(batches) < 2:
        return [rivals]
    parts = ([each for each in rivals if each.batch in (None, batch)] for batch in batches)
    return [own for own in parts if len(own) > 1]


def unequal_costs(entries: Iterable[Entry], figure: str, rank: str) -> list[tuple[Entry, Entry]]:
    """The cheapest and the dearest choice, in each setting where cost differs and matters."""
    if figure in _FREE_OF_COST:
        return []
    counted = _settings((each for each in entries if each.rollouts is not None), rank)
    ordered = (sorted(rivals, key=lambda each: each.rollouts or 0) for rivals in counted)
    return [
        (own[0], own[-1]) for own in ordered if (own[-1].rollouts or 0) > EQUAL_COST * (own[0].rollouts or 0)
    ]


def ranked(entries: Iterable[Entry], command: str, figure: str, rank: str = "estimator") -> list[Entry]:
    """A choice is best unless another beats it by more than rounding and two standard errors."""
    goal = FIGURES[command][figure]

    def merit(each: Entry) -> float:
        return -abs(each.value - 1) if goal == NEAREST_ONE else each.value if goal == HIGHEST else -each.value

    def beats(one: Entry, other: Entry) -> bool:
        rounding = RELATIVE_TIE * max(abs(one.value), abs(other.value)) + KL_TIE * figure.startswith("kl_")
        return merit(one) - merit(other) > rounding + 2 * math.hypot(one.stderr, other.stderr)

    result = []
    for rivals in _settings(entries, rank):
        best = [not any(beats(other, each) for other in rivals) for each in rivals]
        result += [
            replace(each, best=won, alone=won and sum(best) == 1)
            for each, won in zip(rivals, best, strict=True)
        ]
    return result


def standings(
    entries: Sequence[Entry], axes: Mapping[str, Sequence[Any]], rank: str = "estimator"
) -> tuple[Standing, ...]:
    """Over all settings, then for each value of each other axis that varies, seeds aside."""
    split = [key for key in axes if len(axes[key]) > 1 and key != rank and not key.endswith("seed")]
    groups = defaultdict(list)
    for each in entries:
        for axis in (None, *split):
            groups[axis, axis and each.labels[axis], each.labels[rank]].append(each)
    parts: list[tuple[str | None, Any]] = [
        (None, None),
        *((key, value) for key in split for value in axes[key]),
    ]
    return tuple(
        Standing(
            choice if rank == "estimator" else None,
            axis,
            value,
            len(own := groups[axis, value, choice]),
            sum(each.best for each in own),
            sum(each.alone for each in own),
            median(each.value for each in own) if own else None,
            choice,
        )
        for axis, value in parts
        for choice in axes[rank]
    )
