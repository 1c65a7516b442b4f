"""Intervals for a weighted sum of a curve's values, when neighbouring steps share their noise.

A curve is averaged into at most `BINS` bins, and modelled as y = Xβ + e: a smooth trend, and noise with

    Cov(e_i, e_j) = σ²·(s·φ^|i − j| + (1 − s)·[i = j]),

a slow part that decays by φ a bin and a white part. For known φ and s, (wᵀy − wᵀE y)/s.e. is nearly
Student's t. They are not known, and an estimate plugged in gives intervals that are too short. So each pair
on a grid is weighted by its restricted likelihood, and the error follows the mixture of those t's.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import orth
from scipy.optimize import brentq
from scipy.special import stdtr

from rl4llm.core.arrays import Array

BINS = 100
# (prior, s, the φ's that share that prior)
_GRID = (
    (0.20, 0.0, (0.0,)),
    (0.06, 0.25, (0.6, 0.9, 0.97)),
    (0.08, 0.55, (0.6, 0.9, 0.97)),
    (0.08, 0.85, (0.6, 0.9, 0.97)),
    (0.20, 1.0, (0.25, 0.5, 0.7, 0.82)),
    (0.38, 1.0, (0.9, 0.95, 0.98, 0.995)),
)


@dataclass(frozen=True)
class Error:
    """The distribution of an estimate's error: Student's t's of these `scales`, mixed by `weights`."""

    scales: Array
    weights: Array
    freedom: int
    fit: float
    """The log-likelihood of the curve, up to a constant, for choosing between two bases."""

    def tail(self, size: float) -> float:
        """The chance of an error above `size`."""
        if not self.scales.any():
            return float(size <= 0)
        return float(self.weights @ stdtr(self.freedom, -size / self.scales))

    def margin(self, level: float = 0.95) -> float:
        """Half the width of the central interval."""
        widest = float(self.scales.max())
        if not widest:
            return 0.0
        return widest * brentq(lambda size: self.tail(size * widest) - (1 - level) / 2, 0, 1e4)


def binned(values: Array, most: int = BINS) -> tuple[Array, Array]:
    """The means of up to `most` runs of values, and their edges as positions in `values`."""
    edges = np.linspace(0, len(values), min(len(values), most) + 1).round().astype(int)
    return np.add.reduceat(values, edges[:-1]) / np.diff(edges), edges


def windowed(values: Array, width: int) -> Array:
    """The mean of each `width` values in a row."""
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[width:] - sums[:-width]) / width


def trend_basis(count: int) -> Array:
    """Shapes that count as trend, (count, shape). A longer curve affords more: bends, and a fast start."""
    time = np.linspace(0, 1, count)
    shapes = [np.ones(count), time]
    if count >= 20:
        shapes.append(np.exp(-time / 0.15))
    if count >= 50:
        shapes += [np.exp(-time / 0.025), time**2]
    return np.stack(shapes, 1)


def error_of(contrast: Array, values: Array, basis: Array, steps: int, slowest: float = 1.0) -> Error:
    """The error of `contrast @ values`, from what `basis` leaves unexplained.

    Args:
        contrast: (bin,) weights.
        values: (bin,).
        basis: (bin, shape). A column that is 1 in one bin keeps that bin from informing the noise.
        steps: how many values the bins hold in all.
        slowest: the largest φ to allow for.
    """
    count = len(values)
    trend = orth(basis)
    freedom = count - trend.shape[1]
    rest = values - values.mean()
    rest -= trend @ (trend.T @ rest)
    unit = np.abs(rest).max()
    if unit <= 1e-12 * np.abs(values).max():
        return Error(np.zeros(1), np.ones(1), freedom, np.inf)
    priors, wandering, correlations, whiteners = _noise_models(count, slowest)
    # Noise that is nearly a random walk over single steps is common. Over bins of many steps it is rare.
    priors = np.where(wandering, priors * (count / steps) ** 2, priors)
    whitened = whiteners @ np.column_stack([trend, rest / unit])
    diagonal = np.diagonal(np.linalg.cholesky(whitened.mT @ whitened), axis1=1, axis2=2)
    squares = diagonal[:, -1] ** 2
    base = np.log(priors) + np.log(np.diagonal(whiteners, axis1=1, axis2=2)).sum(1)
    restricted = base - np.log(diagonal[:, :-1]).sum(1) - freedom / 2 * np.log(squares)
    weights = np.exp(restricted - np.logaddexp.reduce(restricted))
    fit = np.logaddexp.reduce(base - count / 2 * np.log(squares)) - count * np.log(unit)
    variances = squares / freedom * (correlations @ contrast @ contrast)
    return Error(unit * np.sqrt(variances), weights, freedom, float(fit))


@lru_cache(maxsize=8)
def _noise_models(count: int, slowest: float) -> tuple[Array, Array, Array, Array]:
    """For each model on the grid: its prior, whether it wanders, its correlations, and their inverse root."""
    lags = np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
    grid = [(prior / len(decays), share, decay) for prior, share, decays in _GRID for decay in decays]
    grid = [model for model in grid if model[2] <= slowest]
    priors = np.array([prior for prior, _, _ in grid])
    correlations = np.array([share * decay**lags + (1 - share) * np.eye(count) for _, share, decay in grid])
    wandering = np.array([share == 1 and decay >= 0.9 for _, share, decay in grid])
    return priors, wandering, correlations, np.linalg.inv(np.linalg.cholesky(correlations))
