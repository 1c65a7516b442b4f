"""The route for any advantage of a few classes of responses: groups are summed, not listed.

Responses of one class (reward, and length where it matters) share their coefficients. With
M[c, k] = E[u_k·1(class c)], and `first`, `own` and `pair` from a table of groups:

    E ĝ    = Σ first[c, k]·M[c, k]
    E‖ĝ‖² = (1/G)·Σ own[c, k, l]·E[⟨u_k, u_l⟩·1(class c)] + (1 − 1/G)·Σ pair[c, k, d, l]·⟨M[c, k], M[d, l]⟩
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide, dots
from rl4llm.estimators.advantages.base import REWARD_SUMS, Sums
from rl4llm.estimators.aggregations import BY_ROWS
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.group.batches import PromptGroups, Scenario, is_constant, other_groups
from rl4llm.exact.group.tables import Counts, Orders
from rl4llm.exact.group.tabulate import Classes, Filled, tabulate
from rl4llm.exact.response.base import Responses
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import NoRoute, Spread, resolved

MAX_CLASSES = 700
MAX_BASIS = 30_000_000
_SMALL_TABLE = 100_000


class Sorted:
    """Each prompt's cases sorted into classes, and the channels that their coefficients multiply."""

    def __init__(self, responses: Responses[Any], lengths: bool = False) -> None:
        """With `lengths`, classes tell lengths apart even if the estimator does not."""
        self.responses, estimator = responses, responses.estimator
        self.by_length = lengths or _needs_lengths(estimator)
        if not estimator.advantage.structure.classes:
            raise NoRoute("the advantage differs from token to token and depends on the group")
        if estimator.aggregation.structure.by_rows:
            raise NoRoute(BY_ROWS)
        if estimator.dynamic and responses.bound.penalised is not responses.task:
            raise NoRoute("dynamic sampling looks at the rewards before the KL term")
        free = responses.free()
        self.signs, self.has_free = (1, -1) if responses.signed else (1,), free is not None
        self.channels = [responses.unit(sign) for sign in self.signs] + ([] if free is None else [free])
        values, longest = responses.bound.values, responses.task.language.length
        rows, self.labels, self.chances = sort_cases(responses, self.by_length)
        self.classes = [
            Classes(own, longest, 0.0 if values is None else float(values[prompt, 0]))
            for prompt, own in enumerate(rows)
        ]
        self.count = max(len(classes.rows) for classes in self.classes)
        directions = self.count * len(self.channels)
        if directions > 6 and directions * responses.policies.current.probs.size > MAX_BASIS:
            raise NoRoute("there are too many pairs of reward and length to keep a gradient for each")

    def groups(self, prompt: int, filled: Filled) -> PromptGroups:
        responses, p = self.responses, self.chances[prompt]
        lengths = np.array(self.classes[prompt].rows)[:, 1]
        if responses.estimator.spans_batch and not self.by_length:
            lengths = divide(
                np.bincount(self.labels[prompt], responses.chances[prompt] * responses.lengths), p
            )
        return PromptGroups(responses.estimator, filled, p, lengths)

    def per_case(self, per_class: Array) -> Array:
        result = np.empty(self.labels.shape)
        for values, labels, row in zip(per_class, self.labels, result, strict=True):
            values.take(labels, out=row, mode="clip")
        return result

    @cached_property
    def basis(self) -> list[Array]:
        """M[c, k], flattened."""
        return [
            self.responses.mean(channel, self.labels == label)
            for label in range(self.count)
            for channel in self.channels
        ]

    @cached_property
    def gram(self) -> Array:
        """⟨M_i, M_j⟩ as (prompt, i, j)."""
        if len(self.basis) <= 6:
            gram = np.empty((len(self.labels), len(self.basis), len(self.basis)))
            for (i, left), (j, right) in combinations_with_replacement(enumerate(self.basis), 2):
                gram[:, i, j] = gram[:, j, i] = dots(left, right)
            return gram
        stacked = np.stack([each.reshape(len(each), -1) for each in self.basis], axis=1)
        return stacked @ stacked.swapaxes(1, 2)


class ClassSums:
    def __init__(
        self, responses: Responses[Any], size: int, given: tuple[Sorted, list[Filled]] | None = None
    ) -> None:
        """`given` replaces the tables of every group with others."""
        self.responses, self.size, estimator = responses, size, responses.estimator
        self.sorted = given[0] if given else Sorted(responses)
        sums = _sums(estimator)
        tables = (
            given[1]
            if given
            else [tabulate(estimator.advantage, each, sums, size) for each in self.sorted.classes]
        )
        self.prompts = [self.sorted.groups(prompt, filled) for prompt, filled in enumerate(tables)]
        self.others = other_groups(self.prompts, responses.task.prompt_weights)
        self.name = max(tables, key=lambda filled: filled.advantages.size).table.name
        self.kept = np.array([prompt.kept for prompt in self.prompts]) if estimator.dynamic else None

    def telling(self, sums: Sums | None, lengths: bool) -> "ClassSums":
        """The same route with tables whose rows also fix these sums, or the whole mix for None."""
        estimator, own = self.responses.estimator, _sums(self.responses.estimator)
        whole = all(isinstance(each.filled.table, Counts | Orders) for each in self.prompts)
        fixed = whole or (sums is not None and own is not None and sums <= own)
        if fixed and self.sorted.by_length >= lengths:
            return self
        kinds = self.sorted if self.sorted.by_length >= lengths else Sorted(self.responses, lengths)
        both = None if sums is None or own is None else sums | own
        tables = [tabulate(estimator.advantage, each, both, self.size) for each in kinds.classes]
        return ClassSums(self.responses, self.size, (kinds, tables))

    def coefficients(self, advantages: Array) -> Array:
        """Of each channel, on a further axis."""
        split = [advantages.clip(min=0), advantages.clip(max=0)] if self.responses.signed else [advantages]
        if self.sorted.has_free:
            split.append(np.ones(advantages.shape))
        return np.stack(split, axis=-1) if len(split) > 1 else advantages[..., None]

    @cached_property
    def together(self) -> PromptGroups | None:
        """All prompts as one, where they share a small table and differ only in their classes' chances."""
        first, estimator = self.prompts[0], self.responses.estimator
        table = first.filled.table
        constant = self.others is not None and is_constant(estimator)
        if (self.others is not None and not constant) or estimator.dynamic or not isinstance(table, Counts):
            return None
        if table.counts.size * len(self.prompts) > _SMALL_TABLE:
            return None
        if any(
            each.filled is not first.filled
            or (not constant and each.lengths.tolist() != first.lengths.tolist())
            for each in self.prompts
        ):
            return None
        return replace(first, p=np.array([each.p for each in self.prompts]))

    def _average(
        self, of: Callable[[PromptGroups, Scenario], Array], class_axes: tuple[int, ...] = (0,)
    ) -> Array:
        """Over the rest of the batch, given that the group is kept, with class axes padded to one size."""
        if (together := self.together) is not None:
            return of(together, *together.scenarios(self.others))
        results = []
        for prompt in self.prompts:
            total = reduce(np.add, (each.chance * of(prompt, each) for each in prompt.scenarios(self.others)))
            if missing := self.sorted.count - len(prompt.p):
                total = np.pad(total, [(0, missing * (axis in class_axes)) for axis in range(total.ndim)])
            results.append(total / prompt.kept if prompt.kept else np.zeros_like(total))
        return np.array(results)

    def _first(self, of: Callable[[PromptGroups, Scenario], Array]) -> Array:
        return self._average(lambda prompt, each: prompt.filled.table.first(prompt.p, of(prompt, each)))

    @cached_property
    def first(self) -> Array:
        return self._first(lambda _, each: self.coefficients(each.advantages) * each.share[:, None, None])

    def expected_channels(self) -> list[tuple[Any, Array | None]]:
        return [
            (channel, self.sorted.per_case(self.first[..., k]))
            for k, channel in enumerate(self.sorted.channels)
        ]

    def mean(self) -> Array:
        return reduce(np.add, (self.responses.mean(*weighted) for weighted in self.expected_channels()))

    def token_means(self) -> tuple[PerEdge, PerEdge]:
        shares = self._first(lambda _, each: each.share[:, None, None] * np.ones((*each.advantages.shape, 1)))
        weights = np.sum(
            [self.responses.token_means(*weighted) for weighted in self.expected_channels()], axis=0
        )
        return weights, self.responses.shares(self.sorted.per_case(shares[..., 0]))

    def magnitude(self) -> Array:
        """About E‖w·s‖, to which the mean's rounding error is in proportion."""
        responses, total = self.responses, np.zeros(len(self.prompts))
        sizes = self._first(
            lambda _, each: np.abs(self.coefficients(each.advantages)) * each.share[:, None, None]
        )
        for k, channel in enumerate(self.sorted.channels):
            weights = self.sorted.per_case(sizes[..., k])
            if k == 0 and not responses.drifts and responses.task.chances is None:
                # The usual class's mean score is found as minus the others', so its error is theirs.
                labels, usual = self.sorted.labels, responses.chances.argmax(-1)[:, None]
                rare = labels != np.take_along_axis(labels, usual, -1)
                weights = rare * (weights + np.take_along_axis(weights, usual, -1))
            energy = np.abs(responses.inner(channel, channel, weights).sum(-1))
            total += np.sqrt(dots(responses.chances, weights)) * np.sqrt(energy)
        return total

    def clipped(self) -> Array:
        responses, signs = self.responses, np.array([1, 0, -1])
        chance = self._first(
            lambda prompt, each: prompt.keep[:, None, None] * (np.sign(each.advantages)[..., None] == signs)
        )
        clipped = sum(
            responses.clipped(sign, self.sorted.per_case(chance[..., k])) for k, sign in enumerate(signs)
        )
        return divide(clipped, (responses.chances * self.sorted.per_case(chance.sum(-1))) @ responses.lengths)

    def _second_moments(self) -> tuple[Array, Array]:
        """E‖w·s‖² for one response, and E⟨w·s, w′·s′⟩ for two of the same group."""
        responses, channels = self.responses, list(enumerate(self.sorted.channels))

        def arguments(prompt: PromptGroups, each: Scenario) -> tuple[Array, Array, Array]:
            return prompt.p, self.coefficients(each.advantages), each.share_squared

        own = self._average(lambda prompt, each: prompt.filled.table.own(*arguments(prompt, each)))
        pair = self._average(lambda prompt, each: prompt.filled.table.pair(*arguments(prompt, each)), (0, 2))
        pair = pair.reshape(len(pair), len(self.sorted.basis), -1)
        single = np.sum(
            [
                (1 + (j < k)) * responses.inner(left, right, self.sorted.per_case(own[..., j, k]))
                for j, left in channels
                for k, right in channels[j:]
            ],
            axis=0,
        )
        if not responses.by_position:
            return single, dots(pair, self.sorted.gram)[:, None]
        crossed = [
            responses.dot(each, self._combined(pair[:, j])) for j, each in enumerate(self.sorted.basis)
        ]
        return single, np.sum(crossed, axis=0)

    def _combined(self, amounts: Array, use_up: bool = False) -> Array:
        """With `use_up` the sum overwrites the basis, which on a long task saves a gradient's memory."""
        first, *others = self.sorted.basis
        total = np.multiply(amounts[:, 0, None, None], first, out=first if use_up else None)
        if use_up:
            del self.sorted.basis
        for index, direction in enumerate(others, 1):
            total += np.multiply(amounts[:, index, None, None], direction, out=direction if use_up else None)
        return total

    def raw_moments(self, use_up: bool = False) -> tuple[Array, Array, Array]:
        """E ĝ, E‖ĝ‖², and `Spread.single`."""
        single, crossed = self._second_moments()
        mean = self._combined(self.first.reshape(len(self.first), -1), use_up)
        return mean, (single + (self.size - 1) * crossed) / self.size, single

    def spread(self) -> Spread:
        self.responses.setting.afford(sum(each.filled.advantages.size * len(each.p) for each in self.prompts))
        mean, second, single = self.raw_moments(use_up=True)
        signal = self.responses.dot(mean, mean)
        return Spread(mean, signal, resolved(second - signal, single), single)


def sort_cases(responses: Responses[Any], by_length: bool) -> tuple[list[Any], Array, list[Array]]:
    """Each prompt's classes, the class of each case, and the classes' chances. Estimators share them."""
    estimator, parts, columns = responses.estimator, responses.task.parts, [responses.rewards]
    lengths = responses.lengths if by_length else np.ones(1)
    if "reward_parts" not in estimator.advantage.structure.classes:
        parts = None
    key = (type(responses), responses.task, estimator.reward_kl, len(lengths), lengths[0], parts is None)
    if key not in responses.setting.sorted:
        columns.append(np.broadcast_to(lengths, (len(columns[0]), len(lengths))))
        if parts is not None:
            parts = responses.every.at_end(parts) if isinstance(responses, Listed) else parts
            columns += list(np.moveaxis(parts.reshape(*columns[0].shape, -1), -1, 0))
        rows, labels = zip(*map(_distinct, zip(*columns, strict=True)), strict=True)
        chances = [np.bincount(*pair) for pair in zip(labels, responses.chances, strict=True)]
        responses.setting.sorted[key] = list(rows), np.array(labels, dtype=np.int16), chances
    return responses.setting.sorted[key]


def _levels(column: Array) -> tuple[list[float], Array]:
    """A column's values in order, and each entry's place among them. Most have two, and need no sort."""
    low, high = column.min(), column.max()
    is_high = column == high
    if np.isfinite(high - low):
        if (is_high | (column == low)).all():
            return sorted({float(low), float(high)}), is_high
        if len(levels := np.unique(column)) <= MAX_CLASSES:
            return levels.tolist(), levels.searchsorted(column)
    raise NoRoute("rewards or lengths take too many values")


def _distinct(columns: tuple[Array, ...]) -> tuple[tuple[tuple[float, ...], ...], Array]:
    """The distinct rows of these columns, and each case's index among them. A column may have size 1."""
    labels, rows = np.zeros(len(columns[0]), dtype=int), np.zeros((1, 0))
    for column in columns:
        levels, places = _levels(column)
        if len(levels) > 1:
            labels = labels * len(levels) + places
        rows = np.column_stack([rows.repeat(len(levels), axis=0), levels * len(rows)])
        if len(rows) > len(levels) > 1:
            seen = np.bincount(labels, minlength=len(rows)) > 0
            rows, labels = rows[seen], (seen.cumsum() - 1)[labels]
        if len(rows) > MAX_CLASSES:
            raise NoRoute("rewards and lengths take too many values")
    return tuple(map(tuple, rows.tolist())), labels


def _pools_lengths(estimator: Estimator) -> bool:
    """Whether a normaliser moves with the group's own lengths."""
    structure = estimator.aggregation.structure
    batch = structure.reads_batch or (estimator.whiten is not None and estimator.whiten.per_token)
    return structure.reads_group or (batch and estimator.groups_per_batch < np.inf)


def _needs_lengths(estimator: Estimator) -> bool:
    return "lengths" in estimator.advantage.structure.classes or _pools_lengths(estimator)


def _sums(estimator: Estimator) -> Sums | None:
    """The sums through which a group affects the whole estimator."""
    sums = estimator.advantage.structure.sums
    if sums is None:
        return None
    if estimator.dynamic or estimator.whiten:
        sums |= REWARD_SUMS
    if _pools_lengths(estimator):
        sums |= {(0, 1), (1, 1), (2, 1)} if estimator.whiten else {(0, 1)}
    return sums
