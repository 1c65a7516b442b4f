"""A batch seen turn by turn. Trainers that split an episode make a *row* of each turn."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Rows:
    """Arrays are (..., group, member, turn), and 0 on turns that an episode did not take.

    Attributes:
        numbers: the turn of each token, (..., group, member, token), and 0 on padding.
    """

    numbers: Array
    mask: Array

    @cached_property
    def width(self) -> int:
        return int(self.numbers.max(initial=0)) + 1

    def sums(self, per_token: Array | float) -> Array:
        """Over each turn's tokens."""
        lead, values = self.mask.shape[:-1], np.where(self.mask, per_token, 0.0)
        starts = np.arange(np.prod(lead)).reshape(*lead, 1) * self.width
        sums = np.bincount((starts + self.numbers).ravel(), values.ravel(), starts.size * self.width)
        return sums.reshape(*lead, self.width)

    def per_token(self, per_turn: Array) -> Array:
        """Each turn's value on all of its tokens."""
        return np.take_along_axis(np.broadcast_to(per_turn, self.lengths.shape), self.numbers, -1)

    @cached_property
    def lengths(self) -> Array:
        return self.sums(1.0)

    @cached_property
    def taken(self) -> Array:
        return self.lengths > 0

    @cached_property
    def counts(self) -> Array:
        """Each episode's number of turns, with a last axis of 1."""
        return self.taken.sum(-1, keepdims=True)

    @property
    def opens(self) -> Array:
        """Whether each token is the first of its turn."""
        return self.mask & (np.diff(self.numbers, prepend=-1) != 0)
