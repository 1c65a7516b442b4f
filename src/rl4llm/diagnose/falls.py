"""Stretches in which a curve lies far below the level that it had reached."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.noise import binned, error_of, trend_basis
from rl4llm.diagnose.rank_tests import chance_of_low_run

FEWEST = 15
_SHORTEST = 4
_MOST = 4
# A fall is a collapse if it loses this share of the level, or half of what the run had gained.
_DEPTH = 0.3
# The chance, for one stretch, that is then divided among all the stretches searched.
_ALPHA = 0.01
# Slow noise makes shallow dips, so a fall that keeps half the level has to be this much less likely.
_SHALLOW = 20
_SLOWEST = 0.95


@dataclass(frozen=True)
class Fall:
    """Positions `start` to `stop` (not included) average `low`; `reference` to `start` average `high`."""

    reference: int
    start: int
    stop: int
    high: float
    low: float


def collapses(values: Array) -> list[Fall]:
    """The falls that are both deep and beyond the curve's own noise, in order."""
    candidates: list[Fall] = []
    filled = values.copy()
    while len(candidates) < _MOST and (fall := _deepest(filled)):
        candidates.append(fall)
        filled[fall.start : fall.stop] += fall.high - fall.low
    # Two collapses would each pass for the other's noise, so the first few are also tried together.
    found: list[Fall] = []
    for count in range(1, len(candidates) + 1):
        together = candidates[:count]
        level = _ALPHA if count == 1 else _ALPHA**2
        passed = [fall for fall in together if _chance(values, fall, together) < level]
        if len(passed) == count:
            found = passed
    return sorted((fall for fall in _apart(found) if not _steady(values, fall)), key=lambda fall: fall.start)


def _deepest(values: Array) -> Fall | None:
    """The stretch furthest below the one before it, in units of white noise, among those deep enough."""
    count = len(values)
    sums = np.concatenate([[0], np.cumsum(values)])
    outset = values[: max(_SHORTEST, count // 20)].mean()
    best, best_score = None, 0.0
    for width in np.unique(np.geomspace(_SHORTEST, count - _SHORTEST - 1, 4 * int(np.log(count))).round()):
        width = int(width)
        starts = np.arange(_SHORTEST + 1, count - width + 1)
        low = (sums[starts + width] - sums[starts]) / width
        for reach in (max(width // 3, 8), 2 * width + 8):
            references = np.maximum(starts - reach, 0)
            high = (sums[starts] - sums[references]) / (starts - references)
            drop, gain = high - low, high - outset
            deep = (drop >= _DEPTH * np.abs(high)) | ((drop >= gain / 2) & (gain >= _DEPTH * np.abs(high)))
            scores = np.where(deep, drop / np.sqrt(1 / width + 1 / (starts - references)), 0)
            at = int(scores.argmax())
            if scores[at] > best_score:
                best_score = scores[at]
                best = Fall(int(references[at]), int(starts[at]), int(starts[at]) + width, high[at], low[at])
    return best and _widened(values, best)


def _widened(values: Array, fall: Fall) -> Fall:
    """The stretch that holds the most below the level halfway down."""
    below = (fall.high + fall.low) / 2 - values
    middle = (fall.start + fall.stop) // 2
    start = middle - int(np.cumsum(below[fall.reference + _SHORTEST : middle + 1][::-1]).argmax())
    stop = middle + 1 + int(np.cumsum(below[middle:]).argmax())
    return Fall(fall.reference, start, stop, values[fall.reference : start].mean(), values[start:stop].mean())


def _chance(values: Array, fall: Fall, together: list[Fall]) -> float:
    """How likely noise is to make such a fall somewhere in the curve, judged by the values around it."""
    before = fall.start - fall.reference
    width = min(fall.stop - fall.start, 4 * before)
    if width < _SHORTEST:
        return 1.0
    stop = fall.start + width
    reach = max(6 * width, 50)
    first, last = max(fall.start - reach, 0), min(stop + reach, len(values))
    time = np.arange(first, last)
    near = values[first:last]
    means, edges = binned(near)
    inside = (time >= fall.start) & (time < stop)
    contrast = ((time >= fall.reference) & (time < fall.start)) / before - inside / width
    fallen = np.array([(time >= each.start) & (time < each.stop) for each in together])
    shares = np.stack([binned(each * 1.0)[0] for each in fallen], 1)
    # The slopes into and out of a fall are no part of the noise.
    corners = [edge for each in together for edge in (each.start, each.stop) if edge < len(values)]
    slopes = np.abs(time[:, None] + 0.5 - corners).min(1) < width // 8
    skipped = (binned(slopes * 1.0)[0] > 0) | ((shares > 0) & (shares < 1)).any(1)
    decline = binned(np.maximum(time - fall.reference, 0) / len(time) * (time < fall.stop))[0]
    trend = trend_basis(len(means))[:, :3]
    basis = np.column_stack([trend, decline, shares, np.eye(len(means))[:, skipped]])
    if basis.shape[1] > len(means) - 5:
        return 1.0
    error = error_of(np.add.reduceat(contrast, edges[:-1]), means, basis, len(near), _SLOWEST)
    around = near[(time >= fall.reference) & ~fallen.any(0)]
    places = len(values) / min(width, before)
    by_size = error.tail(float(contrast @ near)) * np.log(len(values))
    places *= _SHALLOW if fall.high - fall.low < abs(fall.high) / 2 else 1
    # One group a step is far from normal noise, so the order of the values has to agree.
    return places * max(by_size, chance_of_low_run(near[inside], around) * _SHORTEST)


def _apart(falls: list[Fall]) -> list[Fall]:
    """Without those that overlap a deeper one."""
    return [
        fall
        for index, fall in enumerate(falls)
        if all(fall.stop < other.start or other.stop < fall.start for other in falls[:index])
    ]


def _steady(values: Array, fall: Fall) -> bool:
    """True if one falling line describes the whole curve better than a fall does: that is a trend."""
    time = np.arange(len(values))
    inside = (time >= fall.start) & (time < fall.stop)
    line, step = (np.corrcoef(values, shape)[0, 1] for shape in (time, inside))
    return bool(line < min(step, 0))
