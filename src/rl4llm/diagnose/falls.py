"""Stretches in which a curve lies far below the level that it had reached."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.noise import binned, error_of, trend_basis, windowed

FEWEST = 15
_SHORTEST = 4
_MOST = 4
_LONG = 5000
# A fall is a collapse if it loses this share of the level, or half of what the run had gained.
_DEPTH = 0.3
# The chance, for one stretch, that is then divided among all the stretches searched.
_ALPHA = 0.01
# Slow noise makes shallow dips, so a fall that keeps half the level has to be this much less likely.
_SHALLOW = 20
_SLOWEST = 0.95
# A stretch is at the floor if it keeps no more than this share of the level above it.
_LEFT = 0.15


@dataclass(frozen=True)
class Fall:
    """Positions `start` to `stop` (not included) average `low`; `reference` to `start` average `high`."""

    reference: int
    start: int
    stop: int
    high: float
    low: float

    def recovery(self, values: Array) -> float | None:
        """The level that the curve comes back to, if it ever regains half of what it lost."""
        after = values[self.stop :]
        if len(after) < 3:
            return None
        best = float(windowed(after, min(len(after), max((self.stop - self.start) // 2, 3))).max())
        return best if best > (self.high + self.low) / 2 else None


def collapses(values: Array, alpha: float = _ALPHA, *, steady: bool = False) -> list[Fall]:
    """The falls that are both deep and beyond the curve's own noise, in order. Under `FEWEST` values, none.

    Args:
        values: (step,).
        alpha: The chance that noise alone gives one.
        steady: Whether to keep a fall that one falling line describes better.
    """
    if len(values) < FEWEST:
        return []
    outset = values[: max(_SHORTEST, len(values) // 20)].mean()

    def deep(high: Array, low: Array) -> Array:
        drop, gain = high - low, high - outset
        return (drop >= _DEPTH * np.abs(high)) | ((drop >= gain / 2) & (gain >= _DEPTH * np.abs(high)))

    candidates: list[Fall] = []
    filled = values.copy()
    while len(candidates) < _MOST and (fall := _deepest(filled, deep)):
        candidates.append(fall := _widened(filled, fall, 0.5))
        filled[fall.start : fall.stop] += fall.high - fall.low
    # Two collapses would each pass for the other's noise, so the first few are also tried together.
    found: list[Fall] = []
    for count in range(1, len(candidates) + 1):
        together = candidates[:count]
        level = alpha if count == 1 else alpha * _ALPHA
        if all(_chance(values, fall, together) < level for fall in together):
            found = together
    found = [
        fall for fall in _apart([*found, *_floored(values, alpha)]) if steady or not _steady(values, fall)
    ]
    return sorted(found, key=lambda fall: fall.start)


def _floored(values: Array, alpha: float) -> Iterator[Fall]:
    """A stretch that loses nearly everything: it lies at zero, or mostly on a low value that steps repeat.

    No slow noise excuses that, so only its order is tested. With one group a step, single steps are often at
    the floor, and a long slope into such a stretch passes for noise.
    """
    low, counts = np.unique(values[values <= values.min() + _LEFT * np.ptp(values)], return_counts=True)
    floors = {0.0} if values.min() >= 0 else set()
    for floor in floors | ({float(low[counts.argmax()])} if counts.max() >= _SHORTEST else set()):
        fall = _deepest(values, partial(_lost, floor, _LEFT))
        if fall is None:
            continue
        fall = _widened(values, fall, 1 - 1.5 * _LEFT)
        inside, recovers = values[fall.start : fall.stop], fall.recovery(values) is not None
        after = values[fall.stop :][: len(inside) * recovers]
        around = np.concatenate([values[fall.reference : fall.start], after])
        at_floor = floor in floors or (inside <= floor).mean() >= 0.5
        if at_floor and _lost(floor, 1.5 * _LEFT, around.mean(), inside.mean()):
            places = len(values) * np.log(len(values))
            yield from [fall] if places * _chance_of_low_run(inside, around) < alpha else []


def _lost(floor: float, left: float, high: Array, low: Array) -> Array:
    return (low - floor <= left * (high - floor)) & (high - low > _DEPTH * np.abs(high))


def _deepest(values: Array, deep: Callable[[Array, Array], Array]) -> Fall | None:
    """The stretch furthest below the one before it, in units of white noise, among those that are `deep`."""
    count = len(values)
    sums = np.concatenate([[0], np.cumsum(values)])
    best, best_score = None, 0.0
    for width in np.unique(np.geomspace(_SHORTEST, count - _SHORTEST - 1, 4 * int(np.log(count))).round()):
        width = int(width)
        # In a long curve only every few starts are tried, and widening finds the true one.
        starts = np.arange(count - width, _SHORTEST, -(width // 2 if count > _LONG else 1))[::-1]
        at_start = sums[starts]
        low = (sums[starts + width] - at_start) / width
        for reach in (max(width // 3, 8), 2 * width + 8):
            references = np.maximum(starts - reach, 0)
            high = (at_start - sums[references]) / (starts - references)
            scores = np.where(
                deep(high, low), (high - low) / np.sqrt(1 / width + 1 / (starts - references)), 0
            )
            at = int(scores.argmax())
            if scores[at] > best_score:
                best_score = scores[at]
                best = Fall(int(references[at]), int(starts[at]), int(starts[at]) + width, high[at], low[at])
    return best


def _widened(values: Array, fall: Fall, depth: float) -> Fall:
    """The stretch that holds the most below the level that is this share of the way down."""
    below = fall.high - depth * (fall.high - fall.low) - values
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
    return places * max(by_size, _chance_of_low_run(near[inside], around) * _SHORTEST)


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


def _chance_of_low_run(inside: Array, around: Array) -> float:
    """Fisher's one-sided test: the chance that so many of all the low values fall `inside`.

    Low is at most the median of `inside`, or at most its ninth decile: the lesser chance is returned.
    """
    size, total = len(inside), len(inside) + len(around)
    chances = []
    for level in np.quantile(inside, [0.5, 0.9], method="higher"):
        seen = int((inside <= level).sum())
        low = seen + int((around <= level).sum())
        ways = (
            _log_choose(low, k) + _log_choose(total - low, size - k) for k in range(seen, min(low, size) + 1)
        )
        chances.append(sum(math.exp(each - _log_choose(total, size)) for each in ways))
    return min(chances)


def _log_choose(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
