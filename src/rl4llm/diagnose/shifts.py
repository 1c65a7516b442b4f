"""Where a curve moves to another level, by a given factor and by more than its noise would."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from rl4llm.core.arrays import Array
from rl4llm.diagnose.noise import binned, windowed
from rl4llm.diagnose.trend import ramp

FEWEST = 8
_NARROWEST = 3


@dataclass(frozen=True)
class Shift:
    """A move from `before` to `after`, at positions `first` to `last`. It `returns` if later undone."""

    first: int
    last: int
    before: float
    after: float
    returns: bool


def shift(values: Array, factor: float, offset: float = 0.0, caution: float = 1.0) -> Shift | None:
    """The clearest move by `factor`, up or down, in `FEWEST` or more positive values plus `offset`.

    Every window is tried, of 3 values, 6, 12 and so on, against every earlier one. Each is moved towards the
    other by `caution` times what noise could do to it. Their logarithms must then still differ by 60% of the
    factor's, and by all of it after a quarter of that move. A mere return, from a spike or a dip to where the
    curve had mostly been, is no shift.
    """
    lifted = np.maximum(values + offset, 1e-3 * max(np.abs(values).max(), 1e-300))
    logs, least = np.log(lifted) * np.sign(np.log(factor)), abs(np.log(factor))
    count, errors = len(values), {width: caution * error for width, error in _window_errors(logs).items()}
    # A running median of three, so that one wild step moves no window.
    logs = np.pad(np.median([logs[:-2], logs[1:-1], logs[2:]], 0), 1, "edge")
    # For each position: the lowest window that ends by it, with its margin, and where that window lies.
    ceiling, lowest = np.full(count + 1, np.inf), np.zeros((3, count + 1))
    for width, margin in errors.items():
        means = windowed(logs, width)
        best = np.minimum.accumulate(means)
        starts = np.maximum.accumulate(np.where(means == best, np.arange(len(means)), 0))
        lower = np.flatnonzero(best + margin < ceiling[width:])
        ceiling[lower + width] = best[lower] + margin
        lowest[:, lower + width] = best[lower], starts[lower], starts[lower] + width
    usual, found, most = _usual(logs), None, 0.6 * least
    for width, margin in errors.items():
        means = windowed(logs, width)
        early = slice(len(means))
        seen, sure = means - lowest[0, early], means - margin - ceiling[early]
        far = (0.75 * seen + 0.25 * sure >= least) & (means - usual[early] >= least / 2)
        gaps = np.where(far, sure, -np.inf)
        if gaps[at := int(gaps.argmax())] > most:
            most, found = gaps[at], (slice(*map(int, lowest[1:, at])), slice(at, at + width))
    if found is None:
        return None
    before, after = found
    # A straight line shows the steep part of a move, and one in the logarithms its tail.
    lines = [ramp(each[before.start : after.stop]) for each in (values, logs)]
    late = logs[-max(_NARROWEST, count // 20) :].mean()
    return Shift(
        before.start + min(line.first for line in lines),
        before.start + max(line.last for line in lines),
        float(values[before].mean()),
        float(values[after].mean()),
        bool(late < logs[before].mean() + least / 2),
    )


def _window_errors(logs: Array) -> dict[int, float]:
    """For each width, how far noise could move the mean of some window of that width.

    Noise is measured between neighbouring windows, by the median, so neither a shift nor a trend counts.
    Where too few windows fit, it falls from the last width as it would for mildly correlated steps.
    """

    def spread(width: int) -> float:
        means = windowed(logs, width)
        gaps = means[width:] - means[:-width]
        return float(np.median(np.abs(gaps - np.median(gaps))) / ndtri(0.75) / np.sqrt(2))

    errors, width, error = {}, _NARROWEST, spread(1) / _NARROWEST**0.35
    while width <= max(len(logs) / 3, _NARROWEST):
        error = max(spread(width), error * 0.85) if len(logs) >= 12 * width else error
        errors[width] = error * (np.sqrt(2 * np.log(len(logs) / width)) + 0.5)
        width, error = 2 * width, error / 2**0.35
    return errors


def _usual(logs: Array) -> Array:
    """For each position, the lower of the curve's first level and its median so far."""
    means, edges = binned(logs)
    places = np.arange(len(means))
    earlier = np.sort(np.where(places < np.maximum(places, 1)[:, None], means, np.inf), 1)
    medians = earlier[places, np.maximum(places - 1, 0) // 2]
    return np.minimum(np.repeat(medians, np.diff(edges)), np.median(logs[: max(_NARROWEST, len(logs) // 50)]))
