"""The rest of the batch, for normalisers that span prompts.

A batch holds the group in question and N − 1 others, whose prompts are drawn independently by frequency.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.estimators.batch import Pool
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.group.tables import MAX_CELLS
from rl4llm.exact.group.tabulate import Filled
from rl4llm.exact.results import NoRoute

# Dynamic sampling gives up on a prompt whose groups differ less often than this.
_HOPELESS = 1e-250


class Others(NamedTuple):
    """The possible pools of the other groups, and their chances."""

    chances: Array
    pools: Pool


class Scenario(NamedTuple):
    """With this chance the advantages are these, and the pooled share has this mean and mean square."""

    chance: float
    advantages: Array
    share: Array
    share_squared: Array


@dataclass(frozen=True, eq=False)
class PromptGroups:
    """One prompt's table, with its classes' chances and mean lengths."""

    estimator: Estimator
    filled: Filled
    p: Array
    lengths: Array

    @cached_property
    def keep(self) -> Array:
        """1 for each row that dynamic sampling keeps."""
        rows = len(self.filled.advantages)
        return self.filled.group.informative[:, 0].astype(float) if self.estimator.dynamic else np.ones(rows)

    @cached_property
    def kept(self) -> float:
        chance = float(self.filled.table.chances(self.p) @ self.keep) if self.estimator.dynamic else 1.0
        return chance if chance > _HOPELESS else 0.0

    def _whitened(self) -> tuple[Array, Array]:
        """The values whose statistics the batch takes, and each class's weight in them."""
        whiten = self.estimator.whiten
        if whiten is None:
            return np.zeros(self.filled.advantages.shape), np.zeros_like(self.lengths)
        values = self.filled.group.rewards if whiten.of_rewards else self.filled.advantages
        weights = self.lengths if whiten.per_token else np.ones_like(self.lengths)
        return np.broadcast_to(values, self.filled.advantages.shape), weights

    @cached_property
    def pools(self) -> Pool:
        """Of each row, (row, 1)."""
        table, (values, weights) = self.filled.table, self._whitened()
        tokens = table.counts * self.lengths[table.classes]
        return Pool.of(
            table.counts.astype(float), tokens, values, table.counts * weights[table.classes], (-1,)
        )

    def expected_pool(self) -> Pool:
        """Per response of a kept group."""
        values, weights = self._whitened()

        def expect(of: Array, per_class: Array) -> Array:
            given = self.filled.table.first(self.p, (self.keep[:, None] * of)[..., None])[:, 0]
            return divide(np.array([(self.p * per_class) @ given]), self.kept)

        ones = np.ones(values.shape)
        count = expect(ones, weights)
        mean = divide(expect(values, weights), count)
        responses, tokens = expect(ones, np.ones_like(self.p)), expect(ones, self.lengths)
        return Pool(responses, tokens, count, mean, expect((values - mean) ** 2, weights))

    def scenarios(self, others: Others | None) -> Iterable[Scenario]:
        return self._alone if others is None else self._scenarios(others)

    @cached_property
    def _alone(self) -> list[Scenario]:
        return list(self._scenarios(None))

    def _scenarios(self, others: Others | None) -> Iterator[Scenario]:
        estimator, advantages = self.estimator, self.filled.advantages
        if not estimator.pooled:
            yield Scenario(1.0, advantages, self.keep, self.keep)
            return
        if others is not None and is_constant(estimator):
            share = self.keep * estimator.aggregation.pooled_share(np.ones(1), others.pools)
            yield Scenario(1.0, advantages, share, share**2)
            return
        mean_length = self.pools.tokens / self.filled.table.size
        if others is not None and estimator.whiten is None:
            # Only the number of tokens matters, so the others average out row by row.
            _, distinct, row = np.unique(self.pools.tokens[:, 0], return_index=True, return_inverse=True)
            shares = estimator.aggregation.pooled_share(
                mean_length[distinct], self.pools[distinct] + others.pools
            )
            shares = np.broadcast_to(shares, (len(distinct), len(others.chances)))
            first, second = (self.keep * (shares**power @ others.chances)[row] for power in (1, 2))
            yield Scenario(1.0, advantages, first, second)
            return
        for index, chance in enumerate([1.0] if others is None else others.chances):
            pool = self.pools + (None if others is None else others.pools[index])
            share = self.keep * np.ravel(estimator.aggregation.pooled_share(mean_length, pool))
            yield Scenario(
                chance,
                estimator.whiten(advantages, pool) if estimator.whiten else advantages,
                share,
                share**2,
            )


def is_constant(estimator: Estimator) -> bool:
    """Whether all that the rest of the batch does is to multiply every weight by one number."""
    limit = estimator.groups_per_batch == np.inf
    return limit and estimator.whiten is None and not estimator.aggregation.structure.reads_group


def other_groups(prompts: list[PromptGroups], frequencies: Array) -> Others | None:
    """What the rest of the batch can be; None if there is none, or if it has no effect."""
    estimator = prompts[0].estimator
    weights = frequencies * [prompt.kept > 0 for prompt in prompts]
    if not estimator.spans_batch or estimator.groups_per_batch == 1 or not weights.any():
        return None
    weights = weights / weights.sum()
    if estimator.groups_per_batch == np.inf and not (estimator.whiten or estimator.dynamic):
        length, none = np.array([weights @ [each.p @ each.lengths for each in prompts]]), np.zeros(1)
        return Others(np.ones(1), Pool(np.ones(1), length, none, none, none, limit=True))
    if estimator.groups_per_batch == np.inf:
        expected = _joined([prompt.expected_pool() for prompt in prompts]).total(weights, (0,))
        return Others(np.ones(1), replace(expected, limit=True))
    chances = [
        divide(weight * prompt.keep * prompt.filled.table.chances(prompt.p), prompt.kept)
        for weight, prompt in zip(weights, prompts, strict=True)
    ]
    one = _merged(np.concatenate(chances), _joined([prompt.pools[:, 0] for prompt in prompts]))
    largest = max(prompt.filled.advantages.size * len(prompt.p) for prompt in prompts)
    if estimator.whiten is None:
        return _token_totals(one, int(estimator.groups_per_batch) - 1)
    others, work = one, 0
    for _ in range(int(estimator.groups_per_batch) - 2):
        work += len(others.chances) * len(one.chances)
        if work > MAX_CELLS:
            raise NoRoute("the batch's statistics take too many values")
        others = _merged(np.outer(others.chances, one.chances), others.pools[:, None] + one.pools)
    if len(others.chances) * max(largest, 50_000) > 40 * MAX_CELLS:
        raise NoRoute("the batch's statistics take too many values")
    return others


def pooled_shares(estimator: Estimator, size: int, sizes: Array, chances: Array, frequencies: Array) -> Array:
    """The pooled share's mean and mean square over the rest of the batch, for each total size of a group.

    `sizes` and `chances` are those of every response, (prompt, response). The result is (2, total size).
    """
    totals, zeros = np.arange(size * sizes.max() + 1)[:, None], np.zeros(1)
    pool, odds = Pool(zeros + size, totals, zeros, zeros, zeros), np.ones(1)
    if estimator.spans_batch and estimator.groups_per_batch == np.inf:
        pool = Pool(zeros + 1, zeros + frequencies @ dots(sizes, chances), zeros, zeros, zeros, limit=True)
    elif estimator.spans_batch and estimator.groups_per_batch > 1:
        singles = (
            np.bincount(*pair, sizes.max() + 1) for pair in zip(sizes.astype(int), chances, strict=True)
        )
        group = frequencies @ [reduce(np.convolve, [single] * size) for single in singles]
        odds, rest = _token_totals(
            Others(group, replace(pool, tokens=totals[:, 0])), int(estimator.groups_per_batch) - 1
        )
        pool = pool + rest
    shares = np.broadcast_to(
        estimator.aggregation.pooled_share(totals / size, pool), (len(totals), len(odds))
    )
    return np.array([shares @ odds, shares**2 @ odds])


def _token_totals(one: Others, groups: int) -> Others:
    """The total length of several groups, by repeated convolution."""
    tokens = one.pools.tokens.round().astype(int)
    single = np.bincount(tokens - tokens.min(), one.chances)
    if (groups * len(single)) ** 2 > 1000 * MAX_CELLS:
        raise NoRoute("the batch's length takes too many values")
    chances = np.ones(1)
    for _ in range(groups):
        chances = np.convolve(chances, single)
    totals, zeros = groups * tokens.min() + np.arange(len(chances)), np.zeros(len(chances))
    return Others(chances, Pool(zeros + groups * one.pools.responses[0], totals, zeros, zeros, zeros))


def _joined(pools: list[Pool]) -> Pool:
    responses, tokens, count, mean, squares = map(
        np.concatenate, zip(*(pool.fields for pool in pools), strict=True)
    )
    return Pool(responses, tokens, count, mean, squares)


def _merged(chances: Array, pools: Pool) -> Others:
    """Pools that differ by rounding alone, as one."""
    fields = np.stack([np.broadcast_to(field, chances.shape).ravel() for field in pools.fields])
    keys = np.round(divide(fields - fields[:, :1], np.ptp(fields, axis=1, keepdims=True)), 12)
    order = np.lexsort(keys)
    starts = np.flatnonzero(np.append(True, np.diff(keys[:, order]).any(0)))
    responses, tokens, count, mean, squares = fields[:, order[starts]]
    return Others(
        np.add.reduceat(chances.ravel()[order], starts), Pool(responses, tokens, count, mean, squares)
    )
