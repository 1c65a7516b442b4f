"""Rewards that differ by rounding alone, such as 0.1 + 0.2 and 0.3, are equal.

It matters because estimators divide by a group's spread, or ask whether it has any.
"""

import numpy as np

from rl4llm.core.arrays import Array

# The error allowed to a computed reward or a long sum, and to one addition, as shares of their terms.
_COMPUTED, _ADDED = 1e-13, 1e-15


def settled(rewards: Array) -> Array:
    """A user's rewards, with those that tie replaced by the one among them with the fewest digits."""
    levels, places = np.unique(rewards, return_inverse=True)
    sizes = np.abs(levels)
    unit = min(sizes.max(initial=0.0), 1.0)
    # What is left of 0.1 + 0.2 − 0.3 lies far below every real reward, unlike the tail of a likelihood.
    dust = sizes <= _ADDED * unit
    if dust.sum() > 1 and (dust | (sizes > 1e-9 * unit)).all():
        levels[dust] = 0.0
    apart = np.diff(levels) > _COMPUTED * np.minimum(sizes[:-1], sizes[1:])
    bounds = np.flatnonzero(np.concatenate([[True], apart, [True]]))
    for run in np.flatnonzero(np.diff(bounds) > 1):
        same = levels[bounds[run] : bounds[run + 1]]
        same[:] = min(same.tolist(), key=lambda level: len(repr(level)))
    return levels[places].reshape(rewards.shape)


def slack(along: Array, final: Array | float = 0.0) -> Array:
    """How far rounding can move a total, from the summed sizes of its rewards along the way and its last."""
    return _COMPUTED * along + _ADDED * np.abs(final)


def tied_totals(sums: Array, sizes: Array, final: Array) -> Array:
    """sums + final, with totals along the last axis that lie within `slack` of each other made equal."""
    totals = sums + final
    if not totals.ndim:
        return totals
    room, gaps = slack(sizes, final), np.diff(np.sort(totals))
    if not ((gaps > 0) & (gaps <= 2 * room.max(initial=0.0))).any():
        return totals
    order = totals.argsort(-1)
    ranked, room = (np.take_along_axis(each, order, -1) for each in (totals, room))
    first = np.zeros(totals.shape, dtype=np.intp)
    first[..., 1:] = (np.diff(ranked) > room[..., 1:] + room[..., :-1]) * np.arange(1, totals.shape[-1])
    np.put_along_axis(totals, order, np.take_along_axis(ranked, np.maximum.accumulate(first, -1), -1), -1)
    return totals
