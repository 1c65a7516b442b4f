"""What the routes return."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.errors import UsageError
from rl4llm.estimators.estimator import Estimator

# A difference this small beside its terms is rounding.
ROUNDING = 1e-13


class NoRoute(UsageError):
    """This route cannot give an exact answer. The message says why."""


class Unfactored(NoRoute):
    """Passes over the graph cannot give it, though listing the responses might."""


class TooMany(NoRoute):
    """A listing would be too long. Any other reason says more."""


class Random(NoRoute):
    """Users' code is random, so no route can be exact."""

    def __init__(
        self,
        reason: str = "the function draws random numbers or keeps state, so its results vary",
    ) -> None:
        super().__init__(reason)


class OnlyTheMean(NoRoute):
    """The variance has no exact route, though this route gives the mean."""

    def __init__(self, reason: str, route: Any) -> None:
        super().__init__(reason)
        self.route = route


class Multiple(NamedTuple):
    """A mean that is a factor per prompt times a gradient already at hand, so need not be written out."""

    factor: Array
    gradient: Array


def written_out(mean: Array | Multiple) -> Array:
    return mean.factor[:, None, None] * mean.gradient if isinstance(mean, Multiple) else mean


class Estimate(NamedTuple):
    """Per prompt: E ĝ, ‖E ĝ‖² and the trace of ĝ's covariance."""

    mean: Array | Multiple
    signal: Array
    variance: Array


@dataclass(frozen=True, eq=False)
class Draws:
    """Sampled groups, summed in independent blocks: the first axis of each array.

    Attributes:
        sums: Σ ĝ, (block, prompt, row, token).
        squares: Σ ‖ĝ‖², (block, prompt).
        kept: how many groups those sums cover; fewer than were drawn under dynamic sampling.
        clipped: the share of their tokens that were clipped.
        drawn: the groups drawn per prompt, (block,).
    """

    sums: Array
    squares: Array
    kept: Array
    clipped: Array
    drawn: Array
    mean_is_known: ClassVar[bool] = False

    @cached_property
    def _totals(self) -> tuple[Array, Array]:
        return self.sums.sum(0), np.array([dots(block, block) for block in self.sums])

    def estimate(self, without: int | None = None) -> Estimate:
        """From all blocks, or all but one. ‖E ĝ‖² pairs different blocks only, so noise adds nothing."""
        total, own = self._totals
        use = np.arange(len(self.sums)) != without
        if without is not None:
            total = total - self.sums[without]
        count = self.kept[use].sum(0)
        signal = divide(dots(total, total) - own[use].sum(0), count**2 - (self.kept[use] ** 2).sum(0))
        second = divide(self.squares[use].sum(0), count)
        return Estimate(divide(total, count[:, None, None]), signal, resolved(second - signal, second))

    def jackknife(self) -> Iterator[Estimate]:
        return (self.estimate(block) for block in range(len(self.sums)))


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and variance of one group's ĝ, for each prompt.

    A value that float64 cannot hold is NaN or infinite here; `compare` turns it into None with a reason.

    Attributes:
        variance: the trace of ĝ's covariance, (prompt,).
        signal: ‖E ĝ‖², (prompt,); if sampled, an estimate to which noise adds nothing on average.
        route: how they were found.
        draws: the samples behind them, or None if they are exact.
        clipped: the share of tokens on which a ratio rule's bound is in force; None on policy.
        kept: the share of groups that dynamic sampling keeps; None without it.
        why: for a sampled result, why no exact route applied.
        doubt: for a sampled result, why this many samples cannot be trusted, if so.
        rounding: for an exact result, what gives its `Errors`: roughly, or at more cost closely.
        precision: that of the weights.
        estimator: the one that was measured, with its `batch` and the table of its `control` made concrete.
        least: the variance of its quietest twin, for each prompt and then for all; None if it is not known.
        why_no_twin: why that is not known.
    """

    _mean: Array | Multiple
    variance: Array
    signal: Array
    route: str
    draws: Draws | None = None
    clipped: Array | None = None
    kept: Array | None = None
    why: str | None = None
    doubt: str | None = None
    rounding: Callable[[bool], "Errors"] | None = field(default=None, repr=False)
    precision: str = "float64"
    estimator: Estimator | None = field(default=None, repr=False)
    least: Array | None = None
    why_no_twin: str | None = None

    @cached_property
    def mean(self) -> Array:
        """E ĝ in the policy's parameters, (prompt, row, token). A table has one row per state."""
        return written_out(self._mean)

    @property
    def exact(self) -> bool:
        """Whether nothing was sampled."""
        return self.draws is None

    @property
    def exact_mean(self) -> bool:
        """Whether only the variance is sampled."""
        return self.draws is not None and self.draws.mean_is_known

    def estimate(self) -> Estimate:
        return Estimate(self._mean, self.signal, self.variance)


class Errors(NamedTuple):
    """Bounds on the rounding error of ‖E ĝ‖ and of the variance, per prompt."""

    mean: Array
    variance: Array


class Spread(NamedTuple):
    """An exact route's result. The last axis of all but the mean is the position, or has size 1.

    `signal` is ‖E ĝ‖². `single` is E‖w·s‖² for one response, with w its weight before the division by G.
    """

    mean: Array | Multiple
    signal: Array
    variance: Array
    single: Array


def resolved(difference: Array, size: Array) -> Array:
    """A difference of terms of this size, or 0 where it is lost in their rounding."""
    return np.where(np.isfinite(size) & (difference <= ROUNDING * size), 0.0, difference)
