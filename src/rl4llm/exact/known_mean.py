"""An exact mean beside a sampled variance."""

from dataclasses import dataclass, fields, replace

import numpy as np

from rl4llm.core.arrays import Array, dots
from rl4llm.exact.results import Draws, Estimate, Moments, resolved

ROUTE = "exact mean, sampled variance"


@dataclass(frozen=True, eq=False)
class AroundMean(Draws):
    """Draws of which only the distance from the exact `mean` is used."""

    mean: Array
    mean_is_known = True

    def estimate(self, without: int | None = None) -> Estimate:
        use, signal = np.arange(len(self.sums)) != without, dots(self.mean, self.mean)
        count = self.kept[use].sum(0)
        second, along = self.squares[use].sum(0) / count, dots(self.sums[use].sum(0), self.mean) / count
        return Estimate(self.mean, signal, resolved(second - 2 * along + signal, second))


def with_known_mean(sampled: Moments, mean: Array) -> Moments:
    assert sampled.draws is not None
    draws = AroundMean(**{each.name: getattr(sampled.draws, each.name) for each in fields(Draws)}, mean=mean)
    _, signal, variance = draws.estimate()
    return replace(sampled, _mean=mean, signal=signal, variance=variance, route=ROUTE, draws=draws)
