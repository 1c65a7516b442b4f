"""Every group that can be made of a few classes of responses, with its advantages.

A table has one row per kind of group. It does not depend on the policy, which only sets the classes'
chances. Given coefficients c[row, entry, k], it averages them over groups:

    first[c, k]        E[c_k(1) | response 1 is of class c]
    own[c, k, l]       E[c_k(1)·c_l(1) | the same]
    pair[c, k, d, l]   E[c_k(1)·c_l(2) | responses 1 and 2 are of classes c and d]
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.estimators.advantages.base import Sums
from rl4llm.exact.results import NoRoute

MAX_CELLS = 4_000_000
# Chances are kept above 0 so that conditioning on a class that never occurs stays defined.
_LEAST = 1e-300


class Table(ABC):
    """`counts[row, entry]` responses of class `classes[row, entry]` make up each group."""

    name: str
    size: int
    counts: Array
    classes: Array

    @abstractmethod
    def chances(self, p: Array) -> Array:
        """Of each row."""

    @abstractmethod
    def first(self, p: Array, coefficients: Array) -> Array: ...

    @abstractmethod
    def pair(self, p: Array, coefficients: Array, weights: Array) -> Array:
        """With each row's product multiplied by `weights`."""

    @abstractmethod
    def against(self, p: Array, coefficients: Array, own: Array, cross: Array) -> Array:
        """E[⟨ĝ, s⟩·1(the row, and response 1 is this entry)], with s that response's score, (row, entry).

        Args:
            p: the classes' chances.
            coefficients: of the channels u_k, (row, entry, k).
            own: E[⟨u_k, s⟩·1(class c)], (c, k).
            cross: ⟨E[u_k·1(class d)], E[s·1(class c)]⟩, (d, k, c).
        """

    def chances_of_each(self, p: Array) -> Array:
        """`chances` for each prompt."""
        return np.array([self.chances(each) for each in p])

    def own(self, p: Array, coefficients: Array, weights: Array) -> Array:
        products = weights[:, None, None, None] * coefficients[..., None] * coefficients[..., None, :]
        channels = coefficients.shape[-1]
        return self.first(p, products.reshape(*products.shape[:2], -1)).reshape(*p.shape, channels, channels)


class Counts(Table):
    """One row for each way to share G among the classes: a multinomial sum.

    In `first`, `own`, `pair` and `against`, `p` may have a leading axis of prompts.
    """

    def __init__(self, n_classes: int, size: int) -> None:
        if self.rows(n_classes, size) * n_classes > MAX_CELLS:
            raise NoRoute("a group has too many possible mixes of rewards and lengths")
        self.name = "binomial" if n_classes <= 2 else "multinomial"
        self.size, self.classes = size, np.arange(n_classes)
        counts = np.zeros((1, 0), dtype=int)
        for _ in range(n_classes - 1):
            room = size - counts.sum(-1) + 1
            taken = np.arange(room.sum()) - (room.cumsum() - room).repeat(room)
            counts = np.column_stack([counts.repeat(room, axis=0), taken])
        self.counts = np.column_stack([counts, size - counts.sum(-1)])
        log_factorial = np.array([math.lgamma(n + 1) for n in range(size + 1)])
        self._log_ways = log_factorial[size] - log_factorial[self.counts].sum(-1)
        self._latest = (b"", np.zeros(0))

    @staticmethod
    def rows(n_classes: int, size: int) -> int:
        return math.comb(size + n_classes - 1, size)

    def chances(self, p: Array) -> Array:
        return np.exp(self._log_ways + self.counts @ np.log(p.clip(_LEAST)))

    def chances_of_each(self, p: Array) -> Array:
        return np.exp(self._log_ways + np.log(np.maximum(p, _LEAST)) @ self.counts.T)

    def given_one(self, p: Array) -> Array:
        key, given = self._latest
        if key != p.tobytes():
            logs = np.log(np.maximum(p, _LEAST))[..., None, :]
            rows = self._log_ways[:, None] + self.counts @ logs.mT
            given = np.exp(rows - logs) * self.counts / self.size
            self._latest = (p.tobytes(), given)
        return given.reshape(*p.shape[:-1], *self.counts.shape)

    def first(self, p: Array, coefficients: Array) -> Array:
        return np.einsum("...nc,nck->...ck", self.given_one(p), coefficients)

    def pair(self, p: Array, coefficients: Array, weights: Array) -> Array:
        left = (self.given_one(p) * weights[:, None])[..., None] * coefficients
        right = self.counts[..., None] * coefficients
        together = left.reshape(*left.shape[:-2], -1).mT @ right.reshape(len(right), -1)
        together = together.reshape(*left.shape[:-3], *left.shape[-2:] * 2)
        together[..., self.classes, :, self.classes, :] = np.einsum(
            "...nck,nc,ncl->c...kl", left, self.counts - 1, coefficients
        )
        return together / (np.maximum(p, _LEAST)[..., None, None, :, None] * max(self.size - 1, 1))

    def against(self, p: Array, coefficients: Array, own: Array, cross: Array) -> Array:
        cross = cross / np.maximum(p, _LEAST)[..., None, None]
        alone = own - cross.diagonal(axis1=-3, axis2=-1).mT
        total = np.einsum("nck,...ck->...nc", coefficients, alone)
        total += np.einsum("ndk,...dkc->...nc", self.counts[..., None] * coefficients, cross)
        return self.given_one(p) * total / self.size


class Lattice(Table):
    """One row for each value of the sums through which the group matters, found by convolution.

    Each row's counts are one group with those sums; any other would give the same advantages.
    """

    name = "convolution"

    def __init__(self, keys: Array, size: int) -> None:
        self.size, self.classes = size, np.arange(len(keys))
        self._keys = keys
        self._width = size * int(self._keys.max()) + 1
        if self._width > MAX_CELLS or self._width * size * len(keys) > 100 * MAX_CELLS:
            raise NoRoute("a group's sums take too many values")
        # last[g, total] is a class that can be the last of g + 1 responses with that total.
        last = np.full((size, self._width), -1, dtype=np.int16)
        totals = np.zeros(1, dtype=int)
        for row in last:
            for index, key in enumerate(self._keys):
                row[totals + key] = index
            totals = np.flatnonzero(row >= 0)
        if len(totals) * len(keys) > MAX_CELLS or len(totals) * len(keys) ** 2 > 25 * MAX_CELLS:
            raise NoRoute("a group's sums take too many values")
        self._totals, self.counts = totals, np.zeros((len(totals), len(keys)), dtype=int)
        for row in last[::-1]:
            self.counts[np.arange(len(totals)), row[totals]] += 1
            totals = totals - self._keys[row[totals]]
        self._latest: tuple[bytes, list[Array]] = (b"", [])

    def _convolved(self, p: Array) -> list[Array]:
        """The distribution of the total of G, G − 1 and G − 2 responses. Negative totals wrap into zeros."""
        key, found = self._latest
        if key == p.tobytes():
            return found
        step = int(self._keys.max())
        found = [np.zeros(self._width + 2 * step) for _ in range(3)]
        found[0][0] = 1.0
        for drawn in range(self.size):
            reached, more = found[0][: drawn * step + 1], np.zeros_like(found[0])
            for shift, chance in zip(self._keys, p, strict=True):
                more[shift : shift + len(reached)] += chance * reached
            found = [more, *found[:2]]
        self._latest = (p.tobytes(), found)
        return found

    @cached_property
    def _without_one(self) -> Array:
        return self._totals[:, None] - self._keys

    def chances(self, p: Array) -> Array:
        return self._convolved(p)[0][self._totals]

    def first(self, p: Array, coefficients: Array) -> Array:
        return np.einsum("nc,nck->ck", self._convolved(p)[1][self._without_one], coefficients)

    def pair(self, p: Array, coefficients: Array, weights: Array) -> Array:
        rest, weighted = self._convolved(p)[2], weights[:, None, None] * coefficients
        return np.array(
            [
                np.tensordot(
                    weighted[:, index], rest[self._without_one - key][..., None] * coefficients, (0, 0)
                )
                for index, key in enumerate(self._keys)
            ]
        )

    def against(self, p: Array, coefficients: Array, own: Array, cross: Array) -> Array:
        _, others, rest = self._convolved(p)
        total = others[self._without_one] * np.vecdot(coefficients, own)
        for index, key in enumerate(self._keys):
            pairs = np.vecdot(rest[self._without_one - key], np.vecdot(coefficients, cross[..., index]))
            total[:, index] += (self.size - 1) * pairs
        return total / self.size


class SparseLattice(Table):
    """A `Lattice` that keeps only the totals that occur: for small groups of many classes."""

    name = "convolution"

    def __init__(self, keys: Array, size: int) -> None:
        self.size, self.classes = size, np.arange(len(keys))
        # steps[n][class, row] is the row that n responses with that row's total reach with one more.
        self._steps: list[Array] = []
        totals, counts, held = np.zeros(1, dtype=int), np.zeros((1, len(keys)), dtype=np.int16), 0
        for drawn in range(size):
            # The totals grow at least in proportion to the responses, which tells a failure early.
            cells = len(totals) * len(keys) * size / max(drawn, 1)
            if (
                max(cells, (held := held + len(totals) * len(keys)) / 2) > 2 * MAX_CELLS
                or cells * len(keys) > 100 * MAX_CELLS
            ):
                raise NoRoute("a group's sums take too many values")
            totals, first, step = np.unique(keys[:, None] + totals, return_index=True, return_inverse=True)
            last, before = np.divmod(first, len(counts))
            counts = counts[before] + (last[:, None] == self.classes)
            self._steps.append(step)
        self.counts = counts
        self._latest: tuple[bytes, list[Array]] = (b"", [])

    def _convolved(self, p: Array) -> list[Array]:
        """The chances of the rows, for no response, for one, and so on."""
        key, found = self._latest
        if key != p.tobytes():
            found = [np.ones(1)]
            for step in self._steps:
                found.append(np.bincount(step.ravel(), np.outer(p, found[-1]).ravel()))
            self._latest = (p.tobytes(), found)
        return found

    def chances(self, p: Array) -> Array:
        return self._convolved(p)[-1]

    def first(self, p: Array, coefficients: Array) -> Array:
        rest = self._convolved(p)[-2]
        return np.array([rest @ coefficients[rows, c] for c, rows in enumerate(self._steps[-1])])

    def pair(self, p: Array, coefficients: Array, weights: Array) -> Array:
        together = np.zeros(coefficients.shape[1:] * 2)
        if self.size == 1:
            return together
        before, last = self._steps[-2:]
        # Each class's coefficients, by the row of the other G − 1.
        own = [coefficients[rows, c] for c, rows in enumerate(last)]
        rest = self._convolved(p)[-3][:, None]
        for c, rows in enumerate(last):
            weighted = weights[rows, None] * own[c]
            for d in range(c + 1):
                block = (rest * weighted.take(before[d], axis=0)).T @ own[d].take(before[c], axis=0)
                together[c, :, d], together[d, :, c] = block, block.T
        return together

    def against(self, p: Array, coefficients: Array, own: Array, cross: Array) -> Array:
        total, chances, last = np.zeros(coefficients.shape[:2]), self._convolved(p), self._steps[-1]
        # Each class's coefficients, by the row of the other G − 1.
        given = [coefficients[rows, c] for c, rows in enumerate(last)]
        for c, rows in enumerate(last):
            found = chances[-2] * (given[c] @ own[c])
            for d, before in enumerate(self._steps[-2] if self.size > 1 else ()):
                pairs = np.dot(given[d].take(self._steps[-2][c], axis=0), (self.size - 1) * cross[d, :, c])
                np.add.at(found, before, chances[-3] * pairs)
            total[rows, c] = found
        return total / self.size


def lattice(rewards: Array, lengths: Array, sums: Sums, size: int) -> Table:
    """The table of the values that these sums take over a group of these classes."""
    return convolved(lattice_keys(rewards, lengths, sums, size), size)


def convolved(keys: Array, size: int) -> Table:
    """The table of the totals of a group's keys, of which each class has one."""
    try:
        return Lattice(keys, size)
    except NoRoute:
        return SparseLattice(keys, size)


def lattice_keys(rewards: Array, lengths: Array, sums: Sums, size: int) -> Array:
    """A whole number per class, such that a group's total of them fixes all of `sums`."""
    above = rewards - rewards.min()
    gap = np.diff(np.unique(above)).min(initial=np.inf)
    for parts in range(1, 11):
        levels = above / gap * parts
        if levels.max() < 1000 and np.abs(levels - levels.round()).max() < 1e-11:
            break
    else:
        raise NoRoute("a group has too many possible mixes of rewards and lengths")
    known, keys, stride = np.ones((1, len(rewards))), np.zeros(len(rewards), dtype=int), 1
    for reward_power, length_power in sorted(sums, key=sum):
        values = levels.round().astype(int) ** reward_power * lengths.astype(int) ** length_power
        wider = np.vstack([known, values])
        # A sum that follows from the others, as Σr² does from Σr on two values, needs no axis.
        if np.linalg.matrix_rank(wider) == len(wider):
            known, keys = wider, keys + stride * (values - values.min())
            stride *= size * int(np.ptp(values)) + 1
        if stride > 2**62:
            raise NoRoute("a group's sums take too many values")
    return keys


class Orders(Table):
    """One row for each sequence of classes: all of them, or those that were `drawn`, with their `weights`."""

    def __init__(
        self, n_classes: int, size: int, drawn: Array | None = None, weights: Array | float = 1.0
    ) -> None:
        self._weights = weights
        self.name = "ordered classes" if drawn is None else "sampled classes"
        self.size, self._n_classes, self._drawn = size, n_classes, drawn is not None
        places = n_classes ** np.arange(size if drawn is None else 0)
        self.classes = np.arange(n_classes**size)[:, None] // places % n_classes if drawn is None else drawn
        self.counts = np.ones(self.classes.shape, dtype=int)

    def _log_chances(self, p: Array) -> Array:
        if self._drawn:
            return np.log(self._weights / np.full(len(self.classes), len(self.classes)))
        return np.log(p.clip(_LEAST))[self.classes].sum(-1)

    def chances(self, p: Array) -> Array:
        return np.exp(self._log_chances(p))

    def _by_class(self, values: Array) -> Array:
        """(row, member, k) summed into (row, class, k)."""
        cells = (np.arange(len(values))[:, None] * self._n_classes + self.classes).ravel()
        columns = [
            np.bincount(cells, column.ravel(), len(values) * self._n_classes)
            for column in np.moveaxis(values, -1, 0)
        ]
        return np.stack(columns, axis=-1).reshape(len(values), self._n_classes, -1)

    def _given(self, p: Array, values: Array) -> Array:
        given = np.exp(self._log_chances(p)[:, None] - np.log(p.clip(_LEAST)))
        return given[..., None] * self._by_class(values) / self.size

    def first(self, p: Array, coefficients: Array) -> Array:
        return self._given(p, coefficients).sum(0)

    def pair(self, p: Array, coefficients: Array, weights: Array) -> Array:
        left = weights[:, None, None] * self._given(p, coefficients)
        together = np.tensordot(left, self._by_class(coefficients), (0, 0))
        every = np.arange(self._n_classes)
        together[every, :, every] -= self.own(p, coefficients, weights)
        return together / (p.clip(_LEAST)[:, None] * max(self.size - 1, 1))

    def against(self, p: Array, coefficients: Array, own: Array, cross: Array) -> Array:
        cross = cross / p.clip(_LEAST)[:, None, None]
        alone = own - cross.diagonal(axis1=0, axis2=2).T
        together = np.take_along_axis(np.tensordot(self._by_class(coefficients), cross), self.classes, -1)
        given = np.exp(self._log_chances(p)[:, None] - np.log(p.clip(_LEAST))[self.classes])
        return given * (np.vecdot(coefficients, alone[self.classes]) + together) / self.size**2
