"""The route that weighs every group which a stratified or lattice draw can give."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.draws import LATTICE
from rl4llm.estimators.batch import Batch
from rl4llm.exact.draws import intervals
from rl4llm.exact.group.classes import Sorted
from rl4llm.exact.group.tabulate import tabulate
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
from rl4llm.exact.results import NoRoute, Random, TooMany
from rl4llm.plumbing.progress import working

# Of (group, member, position, token), over all prompts.
MAX_ENTRIES = 100_000_000
# Weights that differ by less than this share of the largest are the same.
_SAME = {"float64": 1e-9, "float32": 1e-4}


class Dependent(Weighing):
    """What the routes for dependent draws share: the rest of the batch, and a limit on the work."""

    def __init__(self, responses: Listed, size: int) -> None:
        super().__init__(responses, size)
        self.draw, estimator = responses.policies.draw, self.estimator
        if estimator.others_shown or (estimator.spans_batch and 1 < estimator.groups_per_batch < math.inf):
            raise NoRoute(f"a batch of several {self.draw} groups has too many cases to list")
        self.prompts = np.arange(responses.task.n_prompts)

    def _afford(self, groups: float) -> None:
        """Refuse to weigh this many groups if that would take too long."""
        language = self.responses.task.language
        if groups * self.size * language.length * language.vocab > MAX_ENTRIES:
            raise TooMany(f"there are too many {self.draw} groups to list")
        if groups * seconds_per_group(self.estimator) > MAX_SECONDS:
            raise TooMany(f"it would be run on {groups:,.0f} {self.draw} groups, which takes too long")
        self.weighed = int(groups)

    def _batch(self, members: Array, outside: Any = None) -> Batch:
        """Of these cases, (prompt, group, member)."""
        every = self.responses.every
        return self.bound.batch(every[self.prompts[:, None, None, None], members[:, :, None]], outside)

    def _chunks(self, groups: int) -> list[Array]:
        language = self.responses.task.language
        entries = len(self.prompts) * groups * self.size * language.length * language.vocab
        seconds = len(self.prompts) * groups * seconds_per_group(self.estimator)
        return np.array_split(np.arange(groups), min(groups, math.ceil(max(entries / CHUNK, seconds))))

    def _batches(self, members: Array, chances: Array) -> Iterator[tuple[Batch, Array]]:
        """As `_groups` gives them."""
        return ((self._batch(members[:, part]), chances[:, part]) for part in self._chunks(len(chances[0])))

    def _alike(self, left: Array, right: Array) -> bool:
        """Whether two arrays of `stacked` weights differ by rounding alone."""
        finite = np.isfinite(left) & np.isfinite(right)
        largest = np.abs(left).max((-3, -2, -1), keepdims=True, where=finite, initial=0.0)
        return not (
            finite & (np.abs(left - right) > _SAME[self.estimator.structure.precision] * largest)
        ).any()


def by_classes(responses: Listed, size: int) -> bool:
    """Whether a response's weights depend on the others only through their rewards and lengths, in any order.

    A function of those alone that does not say so is tried on every order of every mix.
    """
    estimator = responses.estimator
    if estimator.structure.entangled is None:
        return True
    if estimator.without_control.structure.opaque:
        return False
    try:
        tables = [tabulate(estimator.advantage, each, None, size) for each in Sorted(responses).classes]
    except Random:
        raise
    except NoRoute:
        return False
    for filled in () if estimator.advantage.structure.symmetric else tables:
        classes, advantages = filled.table.classes, filled.advantages
        mixes = np.unique(np.sort(classes), axis=0, return_inverse=True)[1].reshape(-1, 1)
        alike = np.zeros((mixes.max() + 1, classes.max() + 1))
        alike[mixes, classes] = advantages
        if np.abs(alike[mixes, classes] - advantages).max() > 1e-12 * np.abs(advantages).max():
            return False
    return True


class DrawnGroups(Dependent):
    """Users' code that may depend on the members' order is shown every order."""

    def __init__(self, responses: Listed, size: int) -> None:
        super().__init__(responses, size)
        self.name, structure = f"{self.draw} groups", self.estimator.structure
        if self.draw == LATTICE:
            self._afford(np.count_nonzero(responses.chances) / responses.task.outcomes.shape[-1])
        seated = intervals.lattice if self.draw == LATTICE else intervals.stratified
        self.seats = [seated(responses, prompt, size) for prompt in self.prompts.tolist()]
        groups = len(self.prompts) * max(self._choices(each).prod(0, float).sum() for each in self.seats)
        self._afford(groups)
        bare = replace(self.estimator, control=None, mask_truncated=False)
        unknown = bare.structure.opaque or (structure.code and not bare.advantage.structure.symmetric)
        self.orders = np.arange(size)[None]
        if unknown and not by_classes(responses, size):
            try:
                self._afford(groups * math.factorial(min(size, 20)))
            except TooMany:
                of_classes = self.estimator.advantage.structure.classes and not self.estimator.whole_loss
                mark = "symmetric" if of_classes else "separable"
                raise NoRoute(
                    "it may depend on the order of a group's responses, and there are too many orders to list"
                    + f"; if it does not, mark it with @rl4llm.{mark}" * bool(structure.code)
                ) from None
            self.orders = np.array(list(permutations(range(size))))

    def _choices(self, seats: intervals.Seats) -> Array:
        """How many cases can fill each seat, (member, cell)."""
        return np.bincount(seats.seats, minlength=self.size * len(seats.cells)).reshape(self.size, -1)

    def _listed(self, seats: intervals.Seats) -> tuple[Array, Array]:
        """One prompt's groups, (group, member), and their chances."""
        counts = self._choices(seats)
        firsts, cells = counts.cumsum().reshape(counts.shape) - counts, np.arange(len(seats.cells))
        members, chances = np.zeros((len(cells), 0), dtype=int), seats.cells
        for first, count in zip(firsts, counts, strict=True):
            parents, picks = intervals.runs(first[cells], count[cells])
            cells, chances = cells[parents], chances[parents] * seats.chances[picks]
            members = np.column_stack([members[parents], seats.cases[picks]])
        orders = len(self.orders)
        return members[:, self.orders].reshape(-1, self.size), chances.repeat(orders) / orders

    @cached_property
    def _every(self) -> tuple[Array, Array]:
        """`_listed` for all prompts. One with fewer groups repeats them, at no chance."""
        each = [self._listed(seats) for seats in self.seats]
        most = max(len(chances) for _, chances in each)
        return (
            np.array([np.resize(members, (most, self.size)) for members, _ in each]),
            np.array([np.pad(chances, (0, most - len(chances))) for _, chances in each]),
        )

    def _groups(self) -> Iterator[tuple[Batch, Array]]:
        return self._batches(*self._every)

    def _sum(self, squares: bool) -> Sums:
        (members, chances), total = self._every, None
        with working(f"Weighing every {self.draw} group", chances.shape[1]) as advance:
            for chunk in self._chunks(chances.shape[1]):
                part = self._part(members[:, chunk], chances[:, chunk], squares)
                total = part if total is None else list(map(np.add, total, part))
                advance(len(chunk))
        assert total is not None
        table, *rest = total
        return Sums(unstacked(table[..., :-1]), table[..., -1], *rest)

    def _part(self, members: Array, chances: Array, squares: bool) -> list[Any]:
        """`Sums` over these groups, with the first two as one table."""
        responses, prompts = self.responses, self.prompts[:, None, None]
        batch = self._batch(members, self._large_batch)
        found = self._weigh(batch, twice=False)
        columns = stacked(found)[:, :, 0]
        self._check_order(members[:, ::8], columns[:, ::8])
        columns = np.concatenate([columns, np.abs(columns[..., :1])], axis=-1)
        given = divide(chances[..., None], responses.chances[prompts, members])[..., None, None]
        table = np.zeros((*responses.chances.shape, *columns.shape[3:]))
        np.add.at(table, (prompts, members), np.where(given > 0, given * columns, 0.0))
        kept, square = chances * self.estimator.keeps(batch)[..., 0], np.zeros(len(chances))
        if squares:
            tokens = np.where(chances[..., None, None, None] > 0, found.tokens, 0.0)
            rollouts = responses.every[prompts[..., None], members[:, :, None]]
            square = dots(
                chances, group_squares(self.bound, rollouts, Weights(tokens, found.shares, found.logits))
            )
        clipped = self.estimator.clipped(batch, np.sign(found.advantages)).sum((2, 3, 4))
        return [table, square, kept.sum(-1), dots(kept, clipped), dots(kept, batch.lengths.sum((2, 3)))]

    def _check_order(self, members: Array, columns: Array) -> None:
        """Weigh some groups again, shuffled unless every order is listed anyway."""
        order = np.broadcast_to(np.arange(self.size), members.shape)
        if len(self.orders) == 1:
            order = np.random.default_rng(0).permuted(order, axis=-1)
        again = self._weigh(
            self._batch(np.take_along_axis(members, order, -1), self._large_batch), twice=True
        )
        if not self._alike(np.take_along_axis(columns, order[..., None, None], 2), stacked(again)[:, :, 0]):
            raise NoRoute("its weights depend on the order of a group's responses")
