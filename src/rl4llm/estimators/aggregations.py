"""Aggregations: how a response's token terms become its share of the loss.

A token's share is own_share·pooled_share/G. The first factor depends on its response alone.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import unknown
from rl4llm.estimators.batch import Pool
from rl4llm.estimators.piece import Piece


@dataclass(frozen=True)
class Structure:
    """What an aggregation promises. Each default promises nothing.

    Attributes:
        entrywise: each share depends on its own entry of the arguments alone.
        reads_group: `pooled_share` may read the group's mean length.
        reads_batch: it may read the batch's numbers of responses and tokens.
    """

    entrywise: bool = False
    reads_group: bool = True
    reads_batch: bool = True


_ALONE = Structure(entrywise=True, reads_group=False, reads_batch=False)


@dataclass(frozen=True)
class Aggregation(Piece):
    name: ClassVar[str] = "own"
    about: ClassVar[str] = ""

    @property
    def structure(self) -> Structure:
        return Structure()

    def own_share(self, lengths: Array, longest: int) -> Array:
        """For responses of these lengths, where none may be longer than `longest`."""
        return np.ones(lengths.shape)

    def pooled_share(self, group_mean_length: Array, pool: Pool) -> Array:
        return np.ones(1)


class TokenSum(Aggregation):
    """Σ_t: the gradient of a response's log-probability, as in REINFORCE."""

    name, about = "token-sum", "the sum over a response's tokens"
    structure = _ALONE


class ResponseMean(Aggregation):
    """Σ_t/len (GRPO, arXiv:2402.03300)."""

    name, about = "response-mean", "that sum over the response's length"
    structure = _ALONE

    def own_share(self, lengths: Array, longest: int) -> Array:
        return divide(1.0, lengths)


class MaxLength(Aggregation):
    """Σ_t/L (Dr. GRPO, arXiv:2503.20783)."""

    name, about = "max-length", "that sum over the longest length allowed"
    structure = _ALONE

    def own_share(self, lengths: Array, longest: int) -> Array:
        return np.full(lengths.shape, 1 / longest)


class PromptMean(Aggregation):
    """Σ_t/(the group's mean len): a token mean within each prompt."""

    name, about = "prompt-mean", "that sum over the group's mean length"
    structure = Structure(entrywise=True, reads_batch=False)

    def pooled_share(self, group_mean_length: Array, pool: Pool) -> Array:
        return divide(1.0, group_mean_length)


class BatchMean(Aggregation):
    """Σ_t/(the batch's mean len): one mean over all its tokens (DAPO, arXiv:2503.14476)."""

    name, about = "batch-mean", "that sum over the batch's mean length"
    structure = Structure(entrywise=True, reads_group=False)

    def pooled_share(self, group_mean_length: Array, pool: Pool) -> Array:
        return divide(pool.responses, pool.tokens)


TOKEN_SUM, RESPONSE_MEAN, MAX_LENGTH = TokenSum(), ResponseMean(), MaxLength()
PROMPT_MEAN, BATCH_MEAN = PromptMean(), BatchMean()
AGGREGATIONS = {each.name: each for each in (TOKEN_SUM, RESPONSE_MEAN, MAX_LENGTH, PROMPT_MEAN, BATCH_MEAN)}


def aggregation(spec: object) -> Aggregation:
    if isinstance(spec, Aggregation):
        return spec
    if not isinstance(spec, str) or spec not in AGGREGATIONS:
        raise unknown("aggregation", str(spec), AGGREGATIONS)
    return AGGREGATIONS[spec]
