"""Pieces that real code has and the catalogue lacks. A match that needs one says so in words."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.estimators.advantages.base import Advantage, Structure, by_counts
from rl4llm.estimators.advantages.group import Centred, Standardised
from rl4llm.estimators.batch import Batch, Group
from rl4llm.estimators.kl import KINDS, KL


@dataclass(frozen=True)
class Guarded(Standardised):
    """The two other places where code puts the epsilon that the catalogue adds to σ."""

    form: str = "√(σ² + eps)"

    @property
    def structure(self) -> Structure:
        return super().structure

    def of_group(self, group: Group) -> Array:
        variance = group.sum(group.centred**2) / (group.size - self.ddof)
        guarded = np.maximum(variance, self.eps**2) if self.form == "max(σ, eps)" else variance + self.eps
        return divide(group.centred, np.sqrt(guarded))


@dataclass(frozen=True)
class Rescaled(Centred):
    """r − r̄, times the batch's responses over those with a reward other than 0: verl's `gpg`."""

    @property
    def structure(self) -> Structure:
        """For batches of one group."""
        return by_counts()

    def of_group(self, group: Group) -> Array:
        return group.centred * group.size / np.maximum(group.sum(group.rewards != 0), 1)

    def __call__(self, batch: Batch) -> Array:
        rewarded = (batch.rewards != 0).sum((-2, -1), keepdims=True)
        return (batch.group.centred * np.prod(batch.rewards.shape[-2:]) / np.maximum(rewarded, 1))[..., None]


class AbsoluteKl(KL):
    """β·|ℓ| in each token's loss."""

    def penalties(self, batch: Batch) -> Array:
        return -self.beta * np.sign(batch.log_ratio("current", "reference"))


LATE_FORMULAS: dict[str, Callable[[Array], Array]] = {
    "k1": np.positive,
    "k2": lambda gap: gap**2 / 2,
    "k3": KINDS["k3-reward"].formula,
}


@dataclass(frozen=True)
class LateKl:
    """β·k taken off each token's advantage after the baseline: its own, or summed from it on."""

    beta: float
    to_go: bool
    frozen: bool = False
    formula: str = "k1"

    @property
    def name(self) -> str:
        return self.formula + ("-to-go in the advantage" if self.to_go else " in each token's advantage")


@dataclass(frozen=True)
class Penalised(Advantage):
    inner: Advantage
    kl: LateKl

    def __call__(self, batch: Batch) -> Array:
        cost = LATE_FORMULAS[self.kl.formula](
            batch.log_ratio("old" if self.kl.frozen else "current", "reference")
        )
        if self.kl.to_go:
            cost = cost[..., ::-1].cumsum(-1)[..., ::-1]
        return self.inner(batch) - self.kl.beta * cost
