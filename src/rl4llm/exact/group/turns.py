"""The route for advantages that are sums of contrasts between turns, on episodes that can be listed.

A turn's advantage depends on its own episode and on what the G − 1 others add up to. Turns that agree in all
that it reads of their own episode form an *entry*, so a table of (sum of the others, entry) holds every
advantage. With M[e] = E[the scores of the turns of entry e], the moments are those of `classes`, with entries
for classes and channels.

The mean is a sum over the sets S, so each set gets a small table of its own. The variance, and a clip, need
one table of all sets together, which can be too large where the mean is not.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide, dots
from rl4llm.core.rollouts import FILLER
from rl4llm.estimators.advantages.contrasts import Contrast, Norm
from rl4llm.estimators.batch import Pool
from rl4llm.exact.group.batches import is_constant, pooled_shares
from rl4llm.exact.group.every import AllGroups
from rl4llm.exact.response.base import Responses
from rl4llm.exact.response.geometry import Weights, response_inner
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import NoRoute, OnlyTheMean, Spread, Unfactored, resolved

# Entries of (sum so far, class, set) in one step. All steps together may have a few times as many.
MAX_STEP = 4_000_000


@dataclass(frozen=True, eq=False)
class Others:
    """What the other episodes of a group can add up to. Each different sum is a row.

    An episode brings a `Pool`: its size, and the count, mean and spread of what it adds to each set. Episodes
    that bring the same form a *class*. Pools are added one episode at a time, and equal sums are merged. The
    result does not depend on the policy, which only sets the classes' chances.

    Attributes:
        steps: `steps[n][row, class]` is the row that n episodes with that row's sum reach with one more.
        pools: each sum of all the episodes, (row, set).
        tokens_before: the size of each sum of all but one.
    """

    steps: list[Array]
    pools: Pool
    tokens_before: Array

    @classmethod
    def of(cls, classes: Pool, episodes: int) -> "Others":
        """For classes of shape (class, set)."""
        pools = before = classes.map(lambda field: np.zeros((1, field.shape[1])))
        steps = []
        for done in range(episodes):
            # The number of sums grows at least in proportion to the episodes, which tells a failure early.
            last = len(pools.count) * classes.count.size * (episodes - 1) / max(done, 1)
            if last > MAX_STEP or last * episodes > 8 * MAX_STEP:
                raise NoRoute("the group's turns add up in too many ways")
            before, (pools, step) = pools, _merged(pools[:, None] + classes)
            steps.append(step)
        return cls(steps, pools, before.tokens[:, 0])

    def chances(self, p: Array) -> Iterator[Array]:
        """Of each row, for no episode, for one, and so on up to all."""
        chances: Array = np.ones(1)
        yield chances
        for step in self.steps:
            yield (chances := np.bincount(step.ravel(), np.outer(chances, p).ravel()))

    def expected(self, p: Array, values: Array) -> Array:
        """E[Σ of the episodes' values | row], for one value per class."""
        total: Array = np.zeros(1)
        chances = list(self.chances(p))
        for step, before in zip(self.steps, chances, strict=False):
            total = np.bincount(step.ravel(), (np.outer(total, p) + np.outer(before, p * values)).ravel())
        return divide(total, chances[-1])


def _merged(sums: Pool) -> tuple[Pool, Array]:
    """Sums of shape (row, class, set) without repeats, and the place of each among those."""
    flat = sums.map(lambda field: field.reshape(-1, field.shape[-1]))
    # Sorting by a projection brings equal sums together. Only those that agree in every field are merged.
    rng, fields = np.random.default_rng(0), flat.fields[1:]
    order = np.argsort(
        sum(each @ divide(rng.uniform(1, 2, each.shape[1]), np.abs(each).max(0)) for each in fields)
    )
    tokens, count, mean, squares = (each[order] for each in fields)
    rooms = (0.0, 0.0, 4e-16 * np.abs(mean[1:]) + 1e-13 * np.sqrt(squares[1:]), 1e-13 * squares[1:])
    new = np.zeros(len(order), dtype=bool)
    for each, room in zip((tokens, count, mean, squares), rooms, strict=True):
        new[1:] |= (np.abs(np.diff(each, axis=0)) > room).any(-1)
    new[0] = True
    places = np.empty(len(order), dtype=np.int32)
    places[order] = new.cumsum() - 1
    return flat[order[new]], places.reshape(sums.count.shape[:2])


# Of a table of advantages; of those kept for the next policy; and of the entries' gradients.
MAX_CELLS, MAX_KEPT, MAX_BASIS = 16_000_000, 24_000_000, 30_000_000
MAX_ENTRIES = 2000
# The index of a contrast, and one of its keys.
Set = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Table:
    """One prompt's episodes, as some of the sets see them.

    Attributes:
        classes: of each episode.
        entries: of each (episode, turn); −1 for a turn that is not taken.
        members: the class of each entry.
        own: the pool of each entry's episode, (entry, set).
        values, weights: (entry, set). A turn has weight 0 in a set that is not its own.
        totals: each episode's sum of values, if the table is `linear`.
        advantages: (sum of the others, entry); None if the table is linear.

    A *linear* table is of one set whose norm does not divide. Only the mean of the others' values then
    matters to the mean of ĝ, so its classes ignore the values, which may be any.
    """

    others: Others
    classes: Array
    entries: Array
    members: Array
    own: Pool
    values: Array
    weights: Array
    totals: Array
    advantages: Array | None

    @property
    def sizes(self) -> Array:
        """The whole group's, (sum of the others, entry)."""
        return (self.others.pools.tokens + self.own.tokens.T).astype(np.intp)

    def at(self, norm: Norm, chances: Array) -> tuple[Array, Array]:
        """The classes' chances from the episodes', and the advantages."""
        p = np.bincount(self.classes, chances)
        if self.advantages is not None:
            return p, self.advantages
        pools, means = self.others.pools, divide(np.bincount(self.classes, chances * self.totals), p)
        pools = replace(pools, mean=divide(self.others.expected(p, means)[:, None], pools.count))
        return p, _advantages(norm, pools, self.own, self.values, self.weights)


def _advantages(norm: Norm, others: Pool, own: Pool, values: Array, weights: Array) -> Array:
    table = np.zeros((len(values), len(others.count)))
    for entry, place in zip(*np.nonzero(weights), strict=True):
        among = _set(own, entry, place) + _set(others, slice(None), place)
        table[entry] += weights[entry, place] * norm(values[entry, place], among)
    return table.T


def _set(pools: Pool, rows: Any, place: int) -> Pool:
    nothing = np.zeros(1)
    return Pool(nothing, nothing, *(field[rows, place] for field in pools.fields[2:]))


_kept: dict[tuple[Any, ...], Table | NoRoute] = {}


def _table(norm: Norm, size: int, linear: bool, *arrays: Array) -> Table:
    """Tables are kept for the next prompt or policy, and so is the news that one is too large."""
    key = (norm, size, linear, *((each.shape, each.tobytes()) for each in arrays))
    if (found := _kept.pop(key, None)) is None:
        try:
            found = _tabulate(norm, size, linear, *arrays)
        except NoRoute as reason:
            found = reason
    _kept[key] = found
    while len(_kept) > 256 or (len(_kept) > 1 and sum(map(_cells, _kept.items())) > MAX_KEPT):
        del _kept[next(iter(_kept))]
    if isinstance(found, NoRoute):
        raise NoRoute(str(found))
    return found


def _cells(item: tuple[tuple[Any, ...], Table | NoRoute]) -> int:
    key, table = item
    held = sum(len(each[1]) // 8 for each in key[3:])
    return held if isinstance(table, NoRoute) else held + len(table.others.pools.count) * len(table.members)


def _tabulate(
    norm: Norm,
    size: int,
    linear: bool,
    sizes: Array,
    taken: Array,
    values: Array,
    counted: Array,
    weights: Array,
) -> Table:
    """`sizes` is (episode, 1), `taken` is (episode, turn), and the others are (episode, set, turn)."""
    pools = Pool.of(sizes, sizes, values, counted, (-1,))
    own = Pool(np.ones(sizes.shape), sizes, pools.count[..., 0], pools.mean[..., 0], pools.squares[..., 0])
    seen = replace(own, mean=0 * own.mean, squares=0 * own.mean) if linear else own
    _, first, classes = np.unique(np.hstack(seen.fields), axis=0, return_index=True, return_inverse=True)
    episodes, turns = np.nonzero(taken)
    values, weights = np.where(weights != 0, values, 0.0)[episodes, :, turns], weights[episodes, :, turns]
    described = np.hstack([*own[episodes].fields, values, weights])
    _, shown, places = np.unique(described, axis=0, return_index=True, return_inverse=True)
    if len(shown) > MAX_ENTRIES and not linear:
        raise NoRoute("the turns' rewards take too many values")
    others = Others.of(seen[first], size - 1)
    if len(others.pools.count) * len(shown) > MAX_CELLS:
        raise NoRoute("the group's turns add up in too many ways")
    entries = np.full(taken.shape, -1)
    entries[episodes, turns] = places
    totals, owners = (own.count * own.mean)[:, 0], episodes[shown]
    read = (own[owners], values[shown], weights[shown])
    advantages = None if linear else _advantages(norm, others.pools, *read)
    return Table(others, classes, entries, classes[owners], *read, totals, advantages)


class TurnSums:
    name = "turn sums"
    kept = None

    def __init__(self, responses: Responses[Any], size: int) -> None:
        estimator = responses.estimator
        advantage = estimator.advantage.structure.contrasted
        assert advantage is not None
        if estimator.whiten or estimator.dynamic:
            raise NoRoute("whitening or dynamic sampling ties each turn's weight to the whole group")
        if not isinstance(responses, Listed):
            raise Unfactored(
                "there are too many episodes to list, and a turn's weight depends on all of its own"
            )
        self.responses, self.size, self.norm, batch = responses, size, advantage.norm, responses.batch
        self.rows, self.real = batch.rows, responses.every.outcomes != FILLER
        self.contrasts = [
            Contrast(*np.broadcast_arrays(*each, self.rows.taken)[:-1]) for each in advantage.contrasts(batch)
        ]
        self.sizes = estimator.aggregation.sizes(batch).astype(np.intp) * estimator.pooled
        frequencies = responses.task.prompt_weights
        self.shares = pooled_shares(estimator, size, self.sizes[..., 0], responses.chances, frequencies)
        if is_constant(estimator):
            self.sizes = 0 * self.sizes
        self.weights, self.sizes_of_weights, self.share = self._expected()

    def _sets(self, prompt: int) -> list[Set]:
        taken = self.rows.taken[prompt] & self.real[prompt, :, None]
        return [
            (index, key)
            for index, each in enumerate(self.contrasts)
            for key in np.unique(np.asarray(each.keys)[prompt][taken]).tolist()
        ]

    def _table(self, prompt: int, sets: Iterable[Set], linear: bool = False) -> Table:
        real, fields = self.real[prompt], []
        taken = self.rows.taken[prompt, real]
        for index, key in sets:
            values, counted, weights, keys = (
                np.asarray(each)[prompt, real] for each in self.contrasts[index]
            )
            own = taken & (keys == key)
            fields.append([values * own, counted & own, weights * own])
        values, counted, weights = np.array(fields, dtype=float).transpose(1, 2, 0, 3)
        return _table(
            self.norm, self.size, linear, 1.0 * self.sizes[prompt, real], taken, values, counted, weights
        )

    def _chances(self, prompt: int) -> Array:
        return self.responses.chances[prompt, self.real[prompt]]

    def _split(self, advantages: Array) -> list[Array]:
        return [advantages.clip(min=0), advantages.clip(max=0)] if self.responses.signed else [advantages]

    def _per_turn(self, prompt: int, table: Table, per_entry: Array) -> Array:
        result = np.zeros(self.rows.taken.shape[1:])
        result[self.real[prompt]] = np.append(per_entry, 0.0)[table.entries]
        return result

    def _expected(self) -> tuple[Array, Array, Array]:
        """Given the episode, per turn: the pooled share times each sign's advantage; its size; the share."""
        signed, share = self.responses.signed, np.zeros(self.rows.taken.shape)
        weights, absolute = np.zeros((2, 1 + signed, *share.shape))
        for prompt in range(len(share)):
            sets = self._sets(prompt)
            for part in [sets] if signed else [[each] for each in sets]:
                table = self._table(prompt, part, linear=not (signed or self.norm.divides))
                p, advantages = table.at(self.norm, self._chances(prompt))
                *_, chances = table.others.chances(p)
                pooled = self.shares[0][table.sizes] if self.responses.estimator.pooled else None
                for k, each in enumerate(self._split(advantages if pooled is None else pooled * advantages)):
                    weights[k, prompt] += self._per_turn(prompt, table, chances @ each)
                absolute[:, prompt] += self._per_turn(prompt, table, np.abs(advantages[chances.argmax()]))
            per_entry = np.ones(len(table.members)) if pooled is None else chances @ pooled
            share[prompt] = self._per_turn(prompt, table, per_entry)
        return weights, np.abs(weights) + absolute * share, share

    @cached_property
    def channels(self) -> list[Weights]:
        """What multiplies each sign's advantage, and then anything that no advantage multiplies."""
        responses, free = self.responses, self.responses.free()
        return [responses.unit(sign) for sign in (1, -1)[: len(self.weights)]] + ([free] if free else [])

    def _combined(self, per_turn: Iterable[Array]) -> Weights:
        """The channels' sum, with these coefficients for each."""
        pairs = [
            (self.rows.per_token(each), channel)
            for each, channel in zip(per_turn, self.channels, strict=False)
        ]
        return Weights(
            np.sum([amount * channel.tokens for amount, channel in pairs], axis=0),
            np.sum([amount * channel.states for amount, channel in pairs], axis=0),
        )

    def expected_channels(self) -> list[tuple[Weights, Array | None]]:
        return [(self._combined([*self.weights, self.share]), None)]

    def mean(self) -> Array:
        return self.responses.mean(*self.expected_channels()[0])

    def magnitude(self) -> Array:
        """About E‖w·s‖, to which the mean's rounding error is in proportion."""
        responses, sizes = self.responses, self._combined([*self.sizes_of_weights, self.share])
        terms = response_inner(responses.bound, responses.every, sizes, sizes)
        return dots(responses.chances, np.sqrt(np.abs(terms.sum(-1))))

    def token_means(self) -> tuple[PerEdge, PerEdge]:
        responses = self.responses
        return responses.token_means(*self.expected_channels()[0]), responses.shares(self.share[..., 0])

    def clipped(self) -> Array:
        responses = self.responses
        tokens = responses.chances @ responses.lengths
        if not responses.signed:
            return responses.clipped(1) / tokens
        chances = np.zeros((3, *self.share.shape))
        for prompt, table in enumerate(self._joint):
            p, advantages = table.at(self.norm, self._chances(prompt))
            *_, others = table.others.chances(p)
            signs = np.sign(advantages) * (np.abs(advantages) > 1e-13 * np.abs(advantages).max())
            chances[:, prompt] = [
                self._per_turn(prompt, table, others @ (signs == sign)) for sign in (1, 0, -1)
            ]
        clipped = sum(
            self.rows.per_token(chance) * responses.estimator.clipped(responses.batch, sign)
            for chance, sign in zip(chances, (1, 0, -1), strict=True)
        )
        return (responses.chances[..., None] * clipped).sum((1, 2)) / tokens

    @cached_property
    def _joint(self) -> list[Table]:
        return [self._table(prompt, self._sets(prompt)) for prompt in range(len(self.share))]

    def _products(self, prompt: int, table: Table) -> Array:
        """Mean products of coefficients, (channel, entry, channel, entry): within an episode, and across."""
        p, advantages = table.at(self.norm, self._chances(prompt))
        *_, fewer, chances = table.others.chances(p)
        channels = [*self._split(advantages), np.broadcast_to(1.0, advantages.shape)][: len(self.channels)]
        entries = [np.flatnonzero(table.members == each) for each in range(len(p))]
        blocks = [np.hstack([channel[:, own] for channel in channels]).copy() for own in entries]
        places = [(np.arange(len(channels))[:, None] * len(table.members) + own).ravel() for own in entries]
        sizes = [int(table.own.tokens[own[0], 0]) for own in entries]
        products, step = np.zeros((2, *[len(channels) * len(table.members)] * 2)), table.others.steps[-1]
        tokens, before = (
            table.others.pools.tokens[:, 0].astype(np.intp),
            table.others.tokens_before.astype(np.intp),
        )
        for c, d in combinations_with_replacement(range(len(p)), 2):
            if c == d:
                mass = chances * self.shares[1][tokens + sizes[c]]
                products[0][np.ix_(places[c], places[c])] = blocks[c].T @ (mass[:, None] * blocks[c])
            mass = fewer * self.shares[1][before + sizes[c] + sizes[d]]
            pair = blocks[c].take(step[:, d], axis=0).T @ (mass[:, None] * blocks[d].take(step[:, c], axis=0))
            products[1][np.ix_(places[c], places[d])], products[1][np.ix_(places[d], places[c])] = (
                pair,
                pair.T,
            )
        return products.reshape(2, *[len(channels), len(table.members)] * 2)

    def spread(self) -> Spread:
        try:
            return self._spread()
        except NoRoute as reason:
            if not self.responses.by_position:
                with suppress(NoRoute):
                    every = AllGroups(self.responses, self.size)
                    self.responses.setting.afford(every.entries)
                    self.name = every.name
                    return every.spread()
            raise OnlyTheMean(f"{reason} for an exact variance", self) from None

    def _spread(self) -> Spread:
        responses, tables, count = self.responses, self._joint, len(self.channels)
        width = max(len(table.members) for table in tables) + 1
        if (
            count * width * max(responses.policies.current.probs.size, 8 * count * width * len(tables))
            > MAX_BASIS
        ):
            raise NoRoute("there are too many kinds of turn")
        responses.setting.afford(sum(len(each.others.pools.count) for each in tables) * (count * width) ** 2)
        # The last entry stands for a turn that is not taken, and has no weight.
        own, pair = products = np.zeros((2, len(tables), count, width, count, width))
        entries = np.full(self.rows.taken.shape, -1)
        for prompt, table in enumerate(tables):
            known = slice(len(table.members))
            products[:, prompt, :, known, :, known] = self._products(prompt, table)
            entries[prompt, self.real[prompt]] = table.entries
        prompts, alone = np.arange(len(tables))[:, None, None], np.eye(count)[..., None, None, None]
        single = np.sum(
            [
                responses.inner(
                    self._combined(own[prompts, j, entries, k, entries[..., [turn]]] for j in range(count)),
                    self._combined(alone[k] * (np.arange(self.rows.width) == turn)),
                )
                for turn in range(self.rows.width)
                for k in range(count)
            ],
            axis=0,
        )
        basis = np.array(
            [
                responses.mean(self._combined(alone[k] * (entries == e)))
                for k in range(count)
                for e in range(width)
            ]
        )
        amounts = pair.reshape(len(pair), len(basis), len(basis))
        partners = (amounts @ basis.reshape(*basis.shape[:2], -1).swapaxes(0, 1)).swapaxes(0, 1)
        crossed = sum(map(responses.dot, basis, partners.reshape(basis.shape)))
        mean = self.mean()
        signal = responses.dot(mean, mean)
        second = (single + (self.size - 1) * crossed) / self.size
        return Spread(mean, signal, resolved(second - signal, single), single)
