"""The route that assumes nothing: every ordered group of a tiny task is weighed."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, dots
from rl4llm.estimators.batch import Batch
from rl4llm.exact.group.weighing import (
    CHUNK,
    MAX_SECONDS,
    Sums,
    Weighing,
    seconds_per_group,
    stacked,
    unstacked,
)
from rl4llm.exact.response.geometry import Weights, group_squares
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import TooMany
from rl4llm.plumbing.progress import working

MAX_LISTED = 40_000_000
_PROBES = 256
# Work of up to this many seconds is all done twice, to see that users' code is not random.
_TWICE = 3.0


class AllGroups(Weighing):
    """Where a normaliser spans a batch of several groups, every such batch is weighed. In a large batch the
    groups are first summed for what they contribute to it.
    """

    name = "all groups"

    def __init__(self, responses: Listed, size: int) -> None:
        super().__init__(responses, size)
        estimator, (prompts, self.cases) = self.estimator, responses.chances.shape
        finite = estimator.spans_batch and estimator.groups_per_batch < math.inf
        others = estimator.groups_per_batch - 1 if finite else estimator.others_shown
        if others and (others > 8 or estimator.dynamic):
            raise TooMany("there are too many batches to list")
        self.others, self.groups = int(others), self.cases ** min(size, 64)
        self.batches = self.groups * (prompts * self.groups) ** self.others
        language, self.weighed = responses.task.language, prompts * self.batches * (1 + self.others)
        self.entries = self.weighed * size * language.length * language.vocab
        if self.entries > MAX_LISTED or self.weighed * seconds_per_group(estimator) > MAX_SECONDS:
            raise TooMany(f"there are too many {'batches' if others else 'groups'} to list")

    def _members(self, groups: Array) -> Array:
        return groups[..., None] // self.cases ** np.arange(self.size) % self.cases

    def _groups(self) -> Iterator[tuple[Batch, Array]]:
        pieces = min(math.ceil(self.entries / CHUNK), self.groups)
        for chunk in np.array_split(np.arange(self.groups), pieces):
            members = self._members(chunk)
            chances = self.responses.chances[:, members].prod(-1)
            yield self.bound.batch(self.responses.every[:, members[:, None]]), chances

    def _outside(self, batches: Array) -> tuple[Any, Array | float]:
        """The rest of each of these batches, and its chance."""
        if not self.others:
            return self._large_batch, 1.0
        responses, choices = self.responses, self.responses.task.n_prompts * self.groups
        picks = batches[:, None] // self.groups // choices ** np.arange(self.others) % choices
        prompts, members = (picks // self.groups)[None, ..., None], self._members(picks % self.groups)[None]
        chances = responses.task.prompt_weights[prompts[..., 0]] * responses.chances[prompts, members].prod(
            -1
        )
        return self.estimator.pool(self.bound.batch(responses.every[prompts, members])), chances.prod(-1)

    def _suspects(self) -> Array:
        """Some batches, and those of one response throughout, where code may break ties by chance."""
        alike = np.arange(min(self.cases, _PROBES)) * ((self.groups - 1) // max(self.cases - 1, 1))
        return np.append(np.random.default_rng(0).integers(self.batches, size=_PROBES), alike)

    def _sum(self, squares: bool) -> Sums:
        seconds = self.weighed * seconds_per_group(self.estimator)
        twice = squares and seconds <= _TWICE
        if self.estimator.structure.code and not twice and self.batches > 4 * _PROBES:
            self._part(self._suspects(), False, twice=True)
        elif not twice:
            twice = True
        count = min(self.batches, max(math.ceil(self.entries / CHUNK), math.ceil(seconds)))
        total = None
        with working("Weighing every group", self.batches) as advance:
            for chunk in np.array_split(np.arange(self.batches), count):
                part = self._part(chunk, squares, twice)
                total = part if total is None else list(map(np.add, total, part))
                advance(len(chunk))
        assert total is not None
        table, *rest = total
        return Sums(unstacked(table[..., :-1]), table[..., -1], *rest)

    def _part(self, batches: Array, squares: bool, twice: bool) -> list[Array]:
        """`Sums` over these batches, with the first two as one table."""
        responses, members = self.responses, self._members(batches % self.groups)
        rollouts, (outside, rest) = responses.every[:, members[:, None]], self._outside(batches)
        batch = self.bound.batch(rollouts, outside)
        found, chances = self._weigh(batch, twice), responses.chances[:, members]
        # Each member's weights count with the chance of the others alone.
        around = _without_each(chances) * np.expand_dims(rest, -1)
        columns = np.concatenate([stacked(found), np.abs(found.tokens)[..., None]], axis=-1)[:, :, 0]
        terms = np.where(around[..., None, None] > 0, around[..., None, None] * columns, 0.0)
        width, cells = math.prod(terms.shape[3:]), np.arange(len(terms))[:, None, None] * self.cases + members
        table = np.bincount(
            (cells[..., None] * width + np.arange(width)).ravel(),
            terms.ravel(),
            chances.shape[0] * self.cases * width,
        )
        mass = chances.prod(-1) * rest
        kept, square = mass * self.estimator.keeps(batch)[..., 0], np.zeros(len(mass))
        if squares:
            drawn = np.where(mass[..., None, None, None] > 0, found.tokens, 0.0)
            square = dots(
                mass, group_squares(self.bound, rollouts, Weights(drawn, found.shares, found.logits))
            )
        clipped = self.estimator.clipped(batch, np.sign(found.advantages)).sum((2, 3, 4))
        return [
            table.reshape(len(terms), self.cases, *terms.shape[3:]),
            square,
            kept.sum(-1),
            dots(kept, clipped),
            dots(kept, batch.lengths.sum((2, 3))),
        ]


def _without_each(factors: Array) -> Array:
    """The product along the last axis with each entry left out in turn. Some may be 0."""
    before, after = np.ones((2, *factors.shape))
    before[..., 1:] = factors[..., :-1].cumprod(-1)
    after[..., :-1] = factors[..., :0:-1].cumprod(-1)[..., ::-1]
    return before * after
