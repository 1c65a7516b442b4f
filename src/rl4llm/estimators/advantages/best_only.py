"""Credit for the best response of a group alone."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.estimators.advantages.base import Structure, by_counts
from rl4llm.estimators.advantages.group import BestOfK, Standardised
from rl4llm.estimators.batch import Group


@dataclass(frozen=True)
class BestOnly(Standardised):
    """A = (r − the best of the others)⁺/(σ + eps): verl's `grpo_passk`, after arXiv:2503.19595."""

    @property
    def structure(self) -> Structure:
        return by_counts(shift_free=True)

    @property
    def min_group(self) -> int:
        return 2

    def of_group(self, group: Group) -> Array:
        lead = BestOfK(group.size).of_group(group) / group.size
        return divide(lead, np.sqrt(group.sum(group.centred**2) / (group.size - self.ddof)) + self.eps)
