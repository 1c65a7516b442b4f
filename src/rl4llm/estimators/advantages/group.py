"""Advantages of a whole response, from its group. Each maps a `Group` to one number per entry."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.ties import tied_totals
from rl4llm.errors import number, whole
from rl4llm.estimators.advantages.base import REWARD_SUMS, Advantage, GroupAdvantage, Structure, by_counts
from rl4llm.estimators.advantages.baselines import SHIFTING, Baseline, greedy_reward
from rl4llm.estimators.batch import Batch, Group

# Responses that are all certain then count equally.
_LEAST_ENERGY = 1e-200


@dataclass(frozen=True)
class Reward(GroupAdvantage):
    """A = r − b, with b one number per prompt, or 0 (Williams 1992)."""

    baseline: Baseline | None = None

    @property
    def structure(self) -> Structure:
        return by_counts(
            group_free=True,
            sums=frozenset(),
            linear=lambda size: (1.0, 0.0),
            shift_free=self.baseline in SHIFTING,
            source=None if self.baseline is None else (self.baseline, None),
        )

    @property
    def extra_rollouts(self) -> int:
        return int(self.baseline is greedy_reward)

    def of_group(self, group: Group) -> Array:
        return group.rewards - group.baseline

    def values(self, task: Task, policy: Policy) -> Array | None:
        if self.baseline is None:
            return None
        return np.broadcast_to(self.baseline(task, policy)[:, None], policy.probs.shape[:2])


@dataclass(frozen=True)
class Centred(GroupAdvantage):
    """A = r − r̄, or r less the mean of the others: (r − r̄)·G/(G − 1) (RLOO, arXiv:2402.14740)."""

    leave_one_out: bool = False

    @property
    def structure(self) -> Structure:
        return by_counts(sums=frozenset({(1, 0)}), linear=self._linear, shift_free=True)

    @property
    def min_group(self) -> int:
        return 1 + self.leave_one_out

    def of_group(self, group: Group) -> Array:
        return group.centred * (group.size / (group.size - self.leave_one_out))

    def _linear(self, size: int) -> tuple[float, float]:
        other = 1 / (size - self.leave_one_out)
        return (size - 1) * other, other


@dataclass(frozen=True)
class Standardised(GroupAdvantage):
    """A = (r − r̄)/(σ + eps), and 0 where all rewards are equal (GRPO, arXiv:2402.03300).

    σ² = Σ (r − r̄)²/(G − ddof).
    """

    ddof: int = 1
    eps: float = 1e-4

    @property
    def structure(self) -> Structure:
        return by_counts(sums=REWARD_SUMS, shift_free=True)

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
    """A = (r − r̄)/(r̄ + eps), and 0 where that divisor is 0 (MaxRL, arXiv:2602.02710)."""

    eps: float = 0.0

    @property
    def structure(self) -> Structure:
        return by_counts(sums=frozenset({(1, 0)}))

    def __post_init__(self) -> None:
        number("eps", self.eps, 0)

    def of_group(self, group: Group) -> Array:
        mean = group.mean(group.rewards) + self.eps
        # Rewards of both signs can cancel to rounding error rather than to 0.
        return divide(group.centred, mean * (np.abs(mean) > 1e-14 * group.mean(np.abs(group.rewards))))


@dataclass(frozen=True)
class LengthWeighted(GroupAdvantage):
    """A = r − Σ len·r/Σ len, over the whole group (OPO, arXiv:2505.23585)."""

    @property
    def structure(self) -> Structure:
        return by_counts("lengths", sums=frozenset({(0, 1), (1, 1)}), shift_free=True)

    def of_group(self, group: Group) -> Array:
        return group.above_lowest - divide(
            group.sum(group.lengths * group.above_lowest), group.sum(group.lengths)
        )


@dataclass(frozen=True)
class BestOfK(GroupAdvantage):
    """A = k·(r − the best of k − 1 others)⁺, averaged over all such subsets (PKPO, arXiv:2505.15201)."""

    k: int = 4

    @property
    def structure(self) -> Structure:
        return by_counts(shift_free=self.k > 1)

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


@dataclass(frozen=True)
class LeaveOneOutStandardised(GroupAdvantage):
    """A = (r − m)/(s + eps), with m and s the mean and deviation of the others: NeMo-RL's default.

    Where the others are all equal, s is 0 and r − m is not divided. NeMo-RL's own float32 arithmetic can
    leave rounding dust in s there and divide by it: seven rewards of 0.3 and one of 1 gave an advantage of
    7,428. This is the formula, without that fault.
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


@dataclass(frozen=True)
class Overlong(GroupAdvantage):
    """`inner`'s advantage of r − penalty·min(1, (len − limit + buffer)⁺/buffer) (DAPO, arXiv:2503.14476).

    `limit` is the task's longest length unless it is given, and `buffer` a fifth of it, as in the paper.
    """

    inner: GroupAdvantage
    buffer: float | None = None
    limit: float | None = None
    penalty: float = 1.0

    def __post_init__(self) -> None:
        for name in ("buffer", "limit"):
            if getattr(self, name) is not None:
                number(name, getattr(self, name), 0, above=True)
        number("penalty", self.penalty, 0)

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        if not inner.counted:
            return Structure()
        return by_counts("lengths", *inner.classes, shift_free=inner.shift_free and inner.source is None)

    @property
    def min_group(self) -> int:
        return self.inner.min_group

    def values(self, task: Task, policy: Policy) -> Array | None:
        return self.inner.values(task, policy)

    def of_group(self, group: Group) -> Array:
        limit = self.limit or group.longest
        costs = self.penalty * np.clip((limit - group.lengths) / (self.buffer or limit / 5) - 1, -1, 0)
        costs, rewards = np.broadcast_arrays(costs, group.rewards)
        return self.inner.of_group(replace(group, rewards=tied_totals(costs, np.abs(costs), rewards)))


@dataclass(frozen=True)
class InverseLength(GroupAdvantage):
    """`inner`'s advantage times len^(−alpha), over the group's mean of that (VL Norm, arXiv:2509.07558)."""

    inner: GroupAdvantage
    alpha: float = 1.0

    def __post_init__(self) -> None:
        number("alpha", self.alpha, 0, 1)

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        if not inner.counted or inner.source is not None:
            return Structure()
        return by_counts("lengths", *inner.classes, shift_free=inner.shift_free)

    @property
    def min_group(self) -> int:
        return self.inner.min_group

    def of_group(self, group: Group) -> Array:
        weights = np.maximum(group.lengths, 1.0) ** -self.alpha
        return self.inner.of_group(group) * weights / group.mean(weights)


@dataclass(frozen=True)
class LeaveOneOutOptimal(Advantage):
    """A = r − Σ r_j·‖s_j‖²/Σ ‖s_j‖² over the other responses j (after Greensmith et al. 2004).

    A response's ‖s‖² is the sum of 1 − 2π + Σπ² over its tokens: its squared score in the logits.
    """

    @property
    def structure(self) -> Structure:
        return Structure(frozenset({"logprobs", "sum_pi_squared"}), symmetric=True, shift_free=True)

    @property
    def min_group(self) -> int:
        return 2

    def __call__(self, batch: Batch) -> Array:
        assert batch.sum_pi_squared is not None
        logprobs = batch.logprobs_of("current")
        # The true value lies between these bounds, which keep their digits at a nearly certain token.
        least = np.expm1(logprobs) ** 2
        squares = np.clip(1 - 2 * np.exp(logprobs) + batch.sum_pi_squared, least, 2 * least)
        energy, above = np.maximum(squares.sum(-1), _LEAST_ENERGY), batch.group.above_lowest
        return (above - over_others(energy * above) / over_others(energy))[..., None]


def over_others(values: Array) -> Array:
    """The sum along the last axis with each entry left out in turn, of which it leaves no rounding."""
    before, after = np.zeros((2, *values.shape))
    before[..., 1:] = values[..., :-1].cumsum(-1)
    after[..., :-1] = values[..., :0:-1].cumsum(-1)[..., ::-1]
    return before + after
