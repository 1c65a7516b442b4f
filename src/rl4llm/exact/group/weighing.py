"""What the two routes share that need nothing of an estimator but `weigh`.

Both list the responses, and find each one's weights averaged over the rest of its group. The mean and the
expected token weights follow from those alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide, dots
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch, Pool
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.estimator import Estimator, Weighed
from rl4llm.estimators.inputs import is_marked
from rl4llm.exact.response.geometry import Weights, response_inner
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import Random, Spread, resolved
from rl4llm.usercode.state import untouched

# Entries of the largest array, (group, member, position, token), held at once.
CHUNK = 6_000_000
# Of users' code in one exact sum, as the estimator forecasts them.
MAX_SECONDS = 60
# The least that a call of a user's function takes.
_CALL = 2e-4
# What users' code is taken to do is tried on up to so many drawn groups, in about so many seconds and tokens.
_TRIALS, _TRIAL_SECONDS, _TRIAL_TOKENS = 1024, 0.5, 1_000_000


def seconds_per_group(estimator: Estimator) -> float:
    return estimator.structure.seconds_per_group or (_CALL if estimator.advantage.structure.code else 0.0)


@contextmanager
def _repeatable(estimator: Estimator) -> Iterator[None]:
    """Raises Random if users' code drew random numbers or kept any state inside, and undoes that."""
    if not (code := estimator.structure.code):
        yield
        return
    with untouched(*code) as before:
        yield
        if before.changed:
            raise Random


def trial_groups(bound: BoundEstimator, size: int) -> int:
    """How many groups of each prompt a declaration is tried on, drawn as the sampler draws them."""
    seconds = max(seconds_per_group(bound.estimator), 1e-9)
    groups = min(_TRIALS, _TRIAL_SECONDS / seconds, _TRIAL_TOKENS / (size * bound.task.language.length))
    return max(int(groups) // bound.task.n_prompts, 4)


def try_declarations(bound: BoundEstimator, size: int) -> None:
    """Try what an exact route takes on trust about users' code, on groups drawn as the sampler draws them.

    The routes' own checks choose among all groups alike, so they seldom meet those that carry the weight.

    Raises:
        Random: the code drew random numbers, kept state, or gave other weights the second time.
        UsageError: it is marked symmetric, and its weights changed with the group's order.
    """
    estimator = bound.estimator.without_control
    if not estimator.advantage.structure.code and not (estimator.whole_loss and estimator.structure.code):
        return
    declared, groups = estimator.advantage.structure, trial_groups(bound, size)
    if not (declared.code or estimator.structure.entangled):
        # `Separable` holds the full count of drawn groups to its table, which also shows randomness.
        groups = max(groups // 8, 4)
    rng = np.random.default_rng(0)
    rollouts = bound.drawn(groups, size, rng)
    with _repeatable(estimator):
        found, again = (estimator.weigh(bound.batch(rollouts)) for _ in range(2))
    if not np.array_equal(stacked(found), stacked(again), equal_nan=True):
        raise Random
    if not (declared.code and declared.symmetric):
        return
    lead: list[Array] = list(np.indices(rollouts.prompts.shape, sparse=True))[:-1]
    order = (*lead, rng.permuted(np.broadcast_to(np.arange(size), rollouts.prompts.shape), axis=-1))
    with _repeatable(estimator):
        shuffled = estimator.weigh(bound.batch(rollouts[order])).advantages
    if np.abs(shuffled - found.advantages[order]).max() > 1e-7 * np.abs(found.advantages).max():
        mark = "separable" if is_marked(declared.code[0], "separable") else "symmetric"
        raise UsageError(
            f"{estimator.name} is marked {mark}, but its weights change with the group's order: "
            "remove the mark"
        )


class Sums(NamedTuple):
    """Sums over groups, each counted with its chance.

    Attributes:
        averaged: each listed response's weights, before the division by G, averaged over the others.
        absolute: the same for the size of its token weights.
        square: of ‖ĝ‖², per prompt.
        kept, clipped, tokens: of groups that dynamic sampling keeps, and of their clipped and real tokens.
    """

    averaged: Weights
    absolute: Array
    square: Array
    kept: Array
    clipped: Array
    tokens: Array


class Weighing(ABC):
    name: str
    # How many groups go through `weigh`.
    weighed: int

    def __init__(self, responses: Listed, size: int) -> None:
        self.responses, self.size = responses, size
        self.bound, self.estimator = responses.bound, responses.estimator
        self._found: Sums | None = None

    @abstractmethod
    def _sum(self, squares: bool) -> Sums:
        """Unless `squares`, only what the mean needs."""

    @abstractmethod
    def _groups(self) -> Iterator[tuple[Batch, Array]]:
        """Batches of one group each, (prompt, group, 1, member), with the chances that they stand for."""

    @cached_property
    def _large_batch(self) -> Pool | None:
        """The rest of a large batch, if that is the estimator's and it has any effect."""
        estimator = self.estimator
        if not estimator.spans_batch or estimator.groups_per_batch != math.inf:
            return None
        each: Pool | None = None
        for batch, chances in self._groups():
            pools = estimator.pool(batch).map(np.nan_to_num)
            each = pools.total(chances[..., None, None, None], (1,)) + each
        assert each is not None
        # Dynamic sampling draws a prompt's group until it is kept.
        weights = divide(self.responses.task.prompt_weights.reshape(-1, 1, 1, 1, 1), each.responses)
        return replace(each.total(weights, (0,))[0], limit=True)

    def _sums(self, squares: bool = False) -> Sums:
        if self._found is None or squares:
            with _repeatable(self.estimator):
                self._found = self._sum(squares)
        return self._found

    def _weigh(self, batch: Batch, twice: bool) -> Weighed:
        """With `twice`, users' code must give the same again."""
        found = self.estimator.weigh(batch)
        if twice and self.estimator.structure.code:
            again = self.estimator.weigh(batch)
            if not np.array_equal(stacked(found), stacked(again), equal_nan=True):
                raise Random
        return found

    @property
    def _averaged(self) -> Weights:
        sums = self._sums()
        return sums.averaged.times(divide(1.0, sums.kept)[:, None, None])

    @property
    def kept(self) -> Array:
        return self._sums().kept

    def mean(self) -> Array:
        return self.responses.mean(self._averaged)

    def spread(self) -> Spread:
        sums = self._sums(squares=True)
        mean, second = self.mean(), divide(sums.square, sums.kept)[:, None]
        signal = dots(mean, mean)[:, None]
        return Spread(mean, signal, resolved(second - signal, second), self.size * second)

    def clipped(self) -> Array:
        return divide(self._sums().clipped, self._sums().tokens)

    def magnitude(self) -> Array:
        """About E‖w·s‖, to which the mean's rounding error is in proportion."""
        sums, responses = self._sums(), self.responses
        sizes = replace(sums.averaged, tokens=sums.absolute)
        norms = np.sqrt(np.abs(response_inner(self.bound, responses.every, sizes, sizes).sum(-1)))
        return divide(dots(responses.chances, norms), sums.kept)

    def token_means(self) -> tuple[PerEdge, PerEdge]:
        responses, averaged = self.responses, self._averaged
        weights = responses.token_means(averaged)
        if averaged.logits is not None:
            # A gradient d in a state's logits is that of token weights d/π.
            probs = responses.policies.current.probs
            columns = [
                np.vecdot(probs, responses.token_means(Weights(column)))
                for column in np.moveaxis(averaged.logits, -1, 0)
            ]
            weights = weights + divide(np.stack(columns, axis=-1), probs)
        return weights, responses.token_means(Weights(np.asarray(averaged.states)))


def stacked(found: Weighed) -> Array:
    """A batch's weights as one array: the last axis holds the token's weight, its share, and any logits."""
    columns = [each[..., None] for each in np.broadcast_arrays(found.tokens, found.shares)]
    return np.concatenate(columns if found.logits is None else [*columns, found.logits], axis=-1)


def unstacked(array: Array) -> Weights:
    return Weights(array[..., 0], array[..., 1], array[..., 2:] if array.shape[-1] > 2 else None)
