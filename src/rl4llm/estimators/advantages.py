"""Advantages of a whole response, from its group.

Each declares the structure that lets the exact engine sum over groups instead of listing them.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import number, whole
from rl4llm.estimators.baselines import Baseline
from rl4llm.estimators.batch import Batch, Group

# Sums Σ_i r_i^a·len_i^b over a group, each given as (a, b).
Sums: TypeAlias = frozenset[tuple[int, int]]
REWARD_SUMS: Sums = frozenset({(1, 0), (2, 0)})


class Advantage(ABC):
    """Maps a batch to one number per token, or to one per response with a last axis of 1."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Array: ...

    @property
    def min_group(self) -> int:
        """The smallest group on which it is defined."""
        return 1

    @property
    def group_free(self) -> bool:
        """Whether a response's advantage is independent of the rest of its group."""
        return False

    def values(self, task: Task, policy: Policy) -> Array | None:
        """The table that fills `Batch.values`: per state or per edge, (prompt, state[, token])."""
        return None


class GroupAdvantage(Advantage):
    """One number per response, from the group's rewards and lengths in any order."""

    # The sums through which the group matters; the advantage is then affine in the response's own reward.
    # None where all of the group can matter.
    sums: ClassVar[Sums | None] = None
    uses_lengths: ClassVar[bool] = False

    @abstractmethod
    def of_group(self, group: Group) -> Array: ...

    def linear(self, size: int) -> tuple[float, float] | None:
        """(own, other) if the advantage is own·r_i − other·Σ_{j≠i} r_j − baseline."""
        return None

    def __call__(self, batch: Batch) -> Array:
        return self.of_group(batch.group)[..., None]


@dataclass(frozen=True)
class Reward(GroupAdvantage):
    """r − b, with b one number per prompt, or 0."""

    baseline: Baseline | None = None
    sums = frozenset()

    @property
    def group_free(self) -> bool:
        return True

    def of_group(self, group: Group) -> Array:
        return group.rewards - group.baseline

    def linear(self, size: int) -> tuple[float, float]:
        return 1.0, 0.0

    def values(self, task: Task, policy: Policy) -> Array | None:
        if self.baseline is None:
            return None
        return np.broadcast_to(self.baseline(task, policy)[:, None], policy.probs.shape[:2])


@dataclass(frozen=True)
class Centred(GroupAdvantage):
    """r less the mean of the group, or of the rest of the group."""

    leave_one_out: bool = False
    sums = frozenset({(1, 0)})

    @property
    def min_group(self) -> int:
        return 1 + self.leave_one_out

    def of_group(self, group: Group) -> Array:
        return group.centred * (group.size / (group.size - self.leave_one_out))

    def linear(self, size: int) -> tuple[float, float]:
        other = 1 / (size - self.leave_one_out)
        return (size - 1) * other, other


@dataclass(frozen=True)
class Standardised(GroupAdvantage):
    """(r − r̄)/(standard deviation + eps), and 0 where all rewards are equal."""

    ddof: int = 1
    eps: float = 1e-4
    sums = REWARD_SUMS

    def __post_init__(self) -> None:
        whole("ddof", self.ddof, 0, 1)
        number("eps", self.eps, 0)

    @property
    def min_group(self) -> int:
        return 1 + self.ddof

    def of_group(self, group: Group) -> Array:
        deviation = np.sqrt(group.sum(group.centred**2) / (group.size - self.ddof))
        return divide(group.centred, deviation + self.eps)


@dataclass(frozen=True)
class MeanNormalised(GroupAdvantage):
    """(r − r̄)/(r̄ + eps), and 0 where that divisor is 0."""

    eps: float = 0.0
    sums = frozenset({(1, 0)})

    def __post_init__(self) -> None:
        number("eps", self.eps, 0)

    def of_group(self, group: Group) -> Array:
        mean = group.mean(group.rewards) + self.eps
        # Rewards of both signs can cancel to rounding error rather than to 0.
        return divide(group.centred, mean * (np.abs(mean) > 1e-14 * group.mean(np.abs(group.rewards))))


@dataclass(frozen=True)
class LengthWeighted(GroupAdvantage):
    """r less the group's length-weighted mean reward."""

    sums = frozenset({(0, 1), (1, 1)})
    uses_lengths = True

    def of_group(self, group: Group) -> Array:
        return group.above_lowest - divide(
            group.sum(group.lengths * group.above_lowest), group.sum(group.lengths)
        )


@dataclass(frozen=True)
class BestOfK(GroupAdvantage):
    """k times what the response adds to the best of k − 1 others, averaged over all such subsets."""

    k: int = 4

    def __post_init__(self) -> None:
        whole("k", self.k, 1)

    @property
    def min_group(self) -> int:
        return self.k

    def of_group(self, group: Group) -> Array:
        rewards, counts = np.broadcast_arrays(group.rewards, group.counts)
        if self.k == 1:
            return rewards
        order = np.argsort(rewards, axis=-1)
        ranked = np.take_along_axis(rewards, order, -1)
        at_or_below = np.take_along_axis(counts, order, -1).cumsum(-1)[..., :-1].astype(int)
        subsets = math.comb(group.size - 1, self.k - 1)
        all_within = np.array(
            [math.comb(min(n, group.size - 1), self.k - 1) / subsets for n in range(group.size + 1)]
        )
        # E[(r − best of the others)⁺] is the integral, up to r, of the chance that all of them lie below.
        gains = np.zeros(ranked.shape)
        gains[..., 1:] = (np.diff(ranked) * all_within[at_or_below]).cumsum(-1)
        return self.k * np.take_along_axis(gains, np.argsort(order, axis=-1), -1)
