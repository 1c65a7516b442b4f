"""Advantages that set a number of each turn against those of other turns in the group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.core.task import Task
from rl4llm.errors import number, whole
from rl4llm.estimators.advantages.base import Advantage, GroupAdvantage, Structure, by_counts
from rl4llm.estimators.advantages.group import Centred, Standardised
from rl4llm.estimators.batch import Batch, Group, Pool

# Values whose spread is this small beside their mean differ by rounding alone.
_TIED = 1e-14


class Contrast(NamedTuple):
    """weights·N_S(values), where S holds the group's `counted` values that have the same key.

    Each field broadcasts to (..., group, member, turn), and depends on its own episode alone.
    """

    values: Array
    counted: Array
    weights: Array | float | np.bool_ = 1.0
    keys: Array | int = 0


@dataclass(frozen=True)
class Norm:
    """N_S(x) = (x − mean S)/(std S + eps), or x − mean S unless it `divides`; 0 where all of S are equal."""

    divides: bool = True
    ddof: int = 1
    eps: float = 1e-4

    def __post_init__(self) -> None:
        whole("ddof", self.ddof, 0, 1)
        number("eps", self.eps, 0)

    def __call__(self, values: Array, among: Pool) -> Array:
        if not self.divides:
            return values - among.mean
        deviation = np.sqrt(among.variance(self.ddof))
        return divide(values - among.mean, (deviation + self.eps) * (deviation > _TIED * np.abs(among.mean)))

    @property
    def of_totals(self) -> GroupAdvantage:
        """The same for S the group's totals."""
        return Standardised(self.ddof, self.eps) if self.divides else Centred()


@dataclass(frozen=True)
class Contrasted(Advantage, ABC):
    """A sum of contrasts, the same on all of a turn's tokens. A subclass states `structure = declared`.

    The rest of the group then matters only through the count, mean and spread of each set S. The exact engine
    sums over those, and not over groups.
    """

    norm: Norm = field(default=Norm(), kw_only=True)

    @abstractmethod
    def contrasts(self, batch: Batch) -> list[Contrast]: ...

    def simpler(self, task: Task) -> Advantage | None:
        return self.norm.of_totals if task.n_turns == 1 else None

    @property
    def declared(self) -> Structure:
        return Structure(frozenset(), symmetric=True, contrasted=self, simpler=self.simpler)

    @property
    def min_group(self) -> int:
        return 2

    def __call__(self, batch: Batch) -> Array:
        rows = batch.rows
        total = np.zeros(rows.taken.shape)
        for each in self.contrasts(batch):
            values, counted, keys = np.broadcast_arrays(each.values, each.counted, each.keys, total)[:3]
            total += each.weights * self.norm(values, _sets(values, counted, keys))
        return batch.mask * rows.per_token(total)


def _sets(values: Array, counted: Array, keys: Array) -> Pool:
    """The set S of each turn."""
    groups = np.arange(np.prod(values.shape[:-2])).reshape(*values.shape[:-2], 1, 1)
    labels, sets = np.unique(groups * (keys.max() + 1) + keys, return_inverse=True)

    def total(terms: Array | float) -> Array:
        return np.bincount(sets.ravel(), (counted * terms).ravel(), len(labels))[sets]

    # Measured from one of a set's own values, equal ones centre to exactly 0.
    origin = np.zeros(len(labels))
    origin[sets[counted]] = values[counted]
    count = total(1.0)
    mean = origin[sets] + divide(total(values - origin[sets]), count)
    return Pool(count, count, count, mean, total((values - mean) ** 2))


@dataclass(frozen=True)
class Multiplied(GroupAdvantage):
    """A = factor·(a centred or standardised reward)."""

    inner: GroupAdvantage
    factor: float

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        return by_counts(sums=inner.sums, linear=inner.linear and self._linear, shift_free=True)

    def _linear(self, size: int) -> tuple[float, float]:
        return self.factor * (size - 1) / size, self.factor / size

    def of_group(self, group: Group) -> Array:
        return self.factor * self.inner.of_group(group)
