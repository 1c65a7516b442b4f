"""95% intervals for functions of means over prompts and over pairs of prompts.

The prompts are dealt into blocks, which are independent. A jackknife over the blocks gives the direction in
which reweighting them moves a figure most, scaled so that a step of 1 is one standard error. The interval is
the range that the figure takes along that line, out to Student's quantile on each side, and further on the
side to which the blocks are skewed. That is the ABC interval (DiCiccio and Efron, 1996).

Following the line, and not only its slope, matters for a squared norm: near 0 its error is far from normal,
and value ± 2 errors would claim a sign that is not there. In other figures the line's bend can be noise, so
their intervals are widened to hold that plain one too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import stdtrit

from rl4llm.core.arrays import Array

MAX_BLOCKS, MIN_PROMPTS = 64, 4
# Inner products are summed in float32.
_ROUNDING = 1e-5
_NUDGE, _POINTS = 1e-4, 33

# A figure at each of some changes to the blocks' weights, (change, block).
Statistic: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Interval:
    """An estimate, and the range that holds the truth in 95% of pools.

    Attributes:
        value: the estimate.
        low, high: the ends of the range.
    """

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 or −1 if the whole range is on that side of zero, and otherwise 0."""
        return (self.low > 0) - (self.high < 0)

    def within(self, low: float = -np.inf, high: float = np.inf) -> "Interval":
        """With no number outside the bounds that the figure has by its nature."""
        return Interval(*(min(max(each, low), high) for each in (self.value, self.low, self.high)))

    def widened(self, error: float) -> "Interval":
        """With a further, independent standard error."""
        below, above = np.hypot([self.value - self.low, self.high - self.value], 1.96 * error).tolist()
        return Interval(self.value, self.value - below, self.value + above)


class Blocks:
    """Prompt x is in block x mod `count`, so a sorted dataset gives blocks that are alike."""

    def __init__(self, prompts: int) -> None:
        self.count = min(prompts, MAX_BLOCKS)
        self.of = np.arange(prompts) % self.count
        self.sizes = np.bincount(self.of).astype(float)

    def mean(self, values: Array) -> Statistic:
        """The mean of one value for each prompt."""
        value, count = values.mean(), self.count
        slopes = np.bincount(self.of, values - value) / len(values) * np.sqrt(count / max(count - 1, 1))
        return lambda changes: value + changes @ slopes

    def pair_mean(self, products: Array) -> Statistic:
        """The mean of ⟨a_x, b_x′⟩ over prompts of different blocks, from the products of the blocks' sums."""
        count, apart = self.count, 1 - np.eye(self.count)
        if count < MIN_PROMPTS:
            return lambda changes: np.full(len(changes), np.nan)
        pairs = np.outer(self.sizes, self.sizes) * apart
        products = (products + products.T) / 2 * apart
        value = products.sum() / pairs.sum()
        curve = (products - value * pairs) / pairs.sum()
        slopes = 2 * curve.sum(1) * np.sqrt(count * (count - 1)) / (count - 2)
        return lambda changes: value + changes @ slopes + np.vecdot(changes @ curve, changes)

    def factor(self, without: Array) -> Statistic:
        """A factor that is 1 on the whole pool, from its value with each block left out."""
        slopes = (without.mean() - without) * np.sqrt(1 - 1 / self.count)
        return lambda changes: np.exp(changes @ slopes)

    def interval(self, statistic: Statistic, squared: bool = False) -> Interval | None:
        """None where the figure is not finite across its range. `squared`: it is like a squared norm."""
        nudges = _NUDGE * np.eye(self.count)
        with np.errstate(all="ignore"):
            value = statistic(np.zeros((1, self.count)))[0]
            slopes = statistic(nudges) - statistic(-nudges)
            direction = slopes / (np.linalg.norm(slopes) or 1.0)
            skew, quantile = (direction**3).sum() / 6, stdtrit(self.count - 1, 0.975)
            below, above = (quantile / np.clip(1 - side * skew * 1.96, 0.5, 1) ** 2 for side in (-1, 1))
            along = np.append(statistic(np.linspace(-below, above, _POINTS)[:, None] * direction), value)
            error = 0.0 if squared else np.linalg.norm(slopes) / (2 * _NUDGE)
            along = np.append(along, [value - quantile * error, value + quantile * error])
        if not np.isfinite(along).all():
            return None
        rounding = _ROUNDING * abs(value)
        return Interval(float(value), float(along.min() - rounding), float(along.max() + rounding))
