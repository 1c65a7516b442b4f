"""Aggregations: how a response's token terms become its share of the loss.

A token's share is own_share·pooled_share/G. The first factor depends on its response alone.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.core.language import Language
from rl4llm.errors import unknown
from rl4llm.estimators.batch import Batch, Pool
from rl4llm.estimators.piece import Piece
from rl4llm.plumbing.spelling import canonical


@dataclass(frozen=True)
class Structure:
    """What an aggregation promises. Each default promises nothing.

    Attributes:
        entrywise: each share depends on its own entry of the arguments alone.
        reads_group: `pooled_share` may read the group's mean length.
        reads_batch: it may read the batch's numbers of responses and tokens.
        by_rows: `shares` and `sizes` depend on the response's turns. Otherwise its length fixes them.
        in_one_turn: the aggregation that it equals where every response is one turn.
    """

    entrywise: bool = False
    reads_group: bool = True
    reads_batch: bool = True
    by_rows: bool = False
    in_one_turn: "Aggregation | None" = None


BY_ROWS = "the number of rows ties each weight to the other episodes' turns"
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

    def shares(self, batch: Batch) -> Array:
        """`own_share` of each token, or of each response with a last axis of 1."""
        return self.own_share(batch.lengths[..., None], batch.mask.shape[-1])

    def ending_shares(self, language: Language) -> Array:
        """`own_share` of the responses that end in each of a language's endings."""
        return self.own_share(language.ending_lengths, language.length)

    def sizes(self, batch: Batch) -> Array:
        """What `pooled_share` is given as each response's length, with a last axis of 1."""
        return batch.lengths[..., None]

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


class EpisodeVote(BatchMean):
    """Σ_t/len/(the batch's mean number of turns): agent-lightning's `per_rollout_mean`."""

    name, about = "episode-vote", "response-mean over the batch's mean number of turns"
    structure = Structure(entrywise=True, reads_group=False, by_rows=True, in_one_turn=ResponseMean())

    def shares(self, batch: Batch) -> Array:
        return divide(1.0, batch.lengths[..., None])

    def sizes(self, batch: Batch) -> Array:
        return batch.rows.counts


class RowMean(EpisodeVote):
    """Σ_t/(the turn's len)/(the batch's mean number of turns): response-mean, with each turn a row."""

    name, about = "row-mean", "a mean over each turn's tokens, then over the batch's turns"
    structure = EpisodeVote.structure

    def shares(self, batch: Batch) -> Array:
        return divide(1.0, batch.rows.per_token(batch.rows.lengths))


@dataclass(frozen=True)
class Finished(Aggregation):
    """`inner`'s own share times `factor`, and 0 for a truncated response.

    This is `mask_truncated` where the batch's normaliser is a known number.
    """

    inner: Aggregation
    factor: float = 1.0
    structure = _ALONE

    def shares(self, batch: Batch) -> Array:
        return self.factor * self.inner.shares(batch) * ~batch.cut[..., None]

    def ending_shares(self, language: Language) -> Array:
        return self.factor * self.inner.ending_shares(language) * (language.endings[1] == language.eos)


TOKEN_SUM, RESPONSE_MEAN, MAX_LENGTH = TokenSum(), ResponseMean(), MaxLength()
PROMPT_MEAN, BATCH_MEAN = PromptMean(), BatchMean()
ROW_MEAN, EPISODE_VOTE = RowMean(), EpisodeVote()
AGGREGATIONS = {
    each.name: each
    for each in (TOKEN_SUM, RESPONSE_MEAN, MAX_LENGTH, PROMPT_MEAN, BATCH_MEAN, ROW_MEAN, EPISODE_VOTE)
}
# verl's and OpenRLHF's `loss_agg_mode`.
ALIASES = {
    "token-mean": "batch-mean",
    "seq-mean-token-mean": "response-mean",
    "seq-mean-token-sum": "token-sum",
    "seq-mean-token-sum-norm": "max-length",
}


def aggregation(spec: object) -> Aggregation:
    if isinstance(spec, Aggregation):
        return spec
    name = canonical(str(spec))
    if (name := ALIASES.get(name, name)) not in AGGREGATIONS:
        raise unknown("aggregation", str(spec), AGGREGATIONS)
    return AGGREGATIONS[name]
