"""How far a curve moved between the first and the last fifth of a run, and where it moved."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.noise import Error, binned, error_of, trend_basis

FEWEST = 6
# A jump or a dip counts as trend, and not as noise, if it adds this much log-likelihood. At 10, slow noise
# often passed for jumps, and flat runs for trends.
_SHAPE_PRICE = 16.0


@dataclass(frozen=True)
class Change:
    """The means of a curve's first and last `span` values, and the error of their difference."""

    start: float
    end: float
    span: int
    error: Error

    @property
    def size(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Ramp:
    """A curve as one level, a straight line, and another level: positions `first` to `last` are the line."""

    first: int
    last: int
    before: float
    after: float


def change(values: Array) -> Change:
    """The last fifth against the first, for `FEWEST` values or more."""
    means, edges = binned(values)
    bins = _fifth(len(means))
    early, late = _mean_of(edges, 0, bins), _mean_of(edges, len(means) - bins, len(means))
    return Change(
        float(early @ means), float(late @ means), int(edges[bins]), _error(late - early, means, len(values))
    )


def final_level(values: Array) -> tuple[float, Error]:
    """The mean of the last fifth, and its error."""
    means, edges = binned(values)
    late = _mean_of(edges, len(means) - _fifth(len(means)), len(means))
    return float(late @ means), _error(late, means, len(values))


def ramp(values: Array) -> Ramp:
    """The least-squares ramp. Its levels are those of the values before and after the line."""
    means, edges = binned(values)
    first, last = _best_ramp(means)
    start, end = edges[first + 1], edges[last]
    return Ramp(int(start - 1), int(end), values[:start].mean(), values[end:].mean())


def _fifth(count: int) -> int:
    return max(2, round(count / 5))


def _mean_of(edges: Array, start: int, stop: int) -> Array:
    """The weights that turn bins' means into the mean of all values in bins `start` to `stop`."""
    sizes = np.zeros(len(edges) - 1)
    sizes[start:stop] = np.diff(edges)[start:stop]
    return sizes / sizes.sum()


def _error(contrast: Array, means: Array, steps: int) -> Error:
    """A smooth trend leaves a jump or a fall in the noise, so up to three are added where they are plain."""
    basis = trend_basis(len(means))
    error = error_of(contrast, means, basis, steps)
    shapes = _ramps(len(means))[1]
    lengths = np.einsum("ij,ij->i", shapes, shapes)
    for _ in range(min(3, len(means) // 8)):
        trend = np.linalg.qr(basis).Q
        rest = means - trend @ (trend.T @ means)
        novelty = lengths - ((shapes @ trend) ** 2).sum(1)
        best = np.argmax((shapes @ rest) ** 2 / np.maximum(novelty, 1e-6))
        basis = np.column_stack([basis, shapes[best]])
        richer = error_of(contrast, means, basis, steps)
        if richer.fit > error.fit + _SHAPE_PRICE * (basis.shape[1] - len(means) + error.freedom):
            error = richer
    return error


def _best_ramp(means: Array) -> tuple[int, int]:
    ends, shapes = _ramps(len(means))
    first, last = ends[np.argmax((shapes @ (means - means.mean())) ** 2 / shapes.var(1))]
    return first, last


@lru_cache(maxsize=4)
def _ramps(count: int) -> tuple[Array, Array]:
    """Pairs of bins, sparser when far apart, and the curve that is 0 up to one and 1 from the other."""
    first, last = np.triu_indices(count, 1)
    kept = (last - first <= 8) | (((first + last) % 3 == 0) & (first % 2 == 0))
    first, last = first[kept], last[kept]
    shapes = np.clip((np.arange(count) - first[:, None]) / (last - first)[:, None], 0, 1)
    return np.stack([first, last], 1), shapes
