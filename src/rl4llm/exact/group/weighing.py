"""What the two routes share that need nothing of an estimator but `weigh`.

Both list the responses, and find each one's weights averaged over the rest of its group. The mean and the
expected token weights follow from those alone.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide, dots
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.estimator import Estimator, Weighed
from rl4llm.exact.response.geometry import Weights, response_inner
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import Random, Spread, resolved
from rl4llm.usercode.chance import Dice

# Entries of the largest array, (group, member, position, token), held at once.
CHUNK = 6_000_000
# Of users' code in one exact sum, as the estimator forecasts them.
MAX_SECONDS = 60
# The least that a call of a user's function takes.
_CALL = 2e-4


def seconds_per_group(estimator: Estimator) -> float:
    structure = estimator.structure
    return structure.seconds_per_group or (_CALL if structure.code else 0.0)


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

    def _sums(self, squares: bool = False) -> Sums:
        if self._found is None or squares:
            dice = [Dice(function) for function in self.estimator.structure.code]
            self._found = self._sum(squares)
            if any(each.rolled for each in dice):
                raise Random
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
