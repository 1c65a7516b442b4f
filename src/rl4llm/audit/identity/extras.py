"""Pieces that real code has and the catalogue lacks. A match that needs one says so in words."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.advantages.group import Standardised
from rl4llm.estimators.batch import Batch, Group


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
class LateKl:
    """β·k1 taken off each token's advantage after the baseline: its own, or summed from it on."""

    beta: float
    to_go: bool
    frozen: bool = False

    @property
    def name(self) -> str:
        return "k1-to-go in the advantage" if self.to_go else "k1 in each token's advantage"


@dataclass(frozen=True)
class Penalised(Advantage):
    inner: Advantage
    kl: LateKl

    def __call__(self, batch: Batch) -> Array:
        cost = batch.log_ratio("old" if self.kl.frozen else "current", "reference")
        if self.kl.to_go:
            cost = cost[..., ::-1].cumsum(-1)[..., ::-1]
        return self.inner(batch) - self.kl.beta * cost
