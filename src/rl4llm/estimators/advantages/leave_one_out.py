"""Standardising each reward by the other responses alone."""

from dataclasses import dataclass, replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import number, whole
from rl4llm.estimators.advantages.base import GroupAdvantage, Structure, by_counts
from rl4llm.estimators.batch import Group


@dataclass(frozen=True)
class LeaveOneOutStandardised(GroupAdvantage):
    """A = (r − m)/(s + eps), with m and s the mean and deviation of the others: NeMo-RL's default.

    Where the others are all equal, s is 0 and r − m is not divided.
    """

    ddof: int = 1
    eps: float = 1e-6

    def __post_init__(self) -> None:
        whole("ddof", self.ddof, 0, 1)
        number("eps", self.eps, 0)

    @property
    def structure(self) -> Structure:
        return by_counts(shift_free=True)

    @property
    def min_group(self) -> int:
        return 2

    def of_group(self, group: Group) -> Array:
        apart = group.centred * (group.size / (group.size - 1))
        squares = np.maximum(group.sum(group.centred**2) - apart * group.centred, 0.0)
        # That difference can lose all its digits for the lowest and the highest reward, and for no other.
        for side in (1, -1):
            ranked = np.where(group.counts > 0, side * group.rewards, -np.inf)
            taken = np.arange(ranked.shape[-1]) == ranked.argmax(-1)[..., None]
            rest = replace(group, counts=group.counts - taken, size=group.size - 1)
            squares = np.where(ranked == ranked.max(-1, keepdims=True), rest.sum(rest.centred**2), squares)
        deviation = np.sqrt(squares / max(group.size - 1 - self.ddof, 1))
        return apart / np.where(deviation > 0, deviation + self.eps, 1.0)
