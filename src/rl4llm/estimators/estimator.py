"""An estimator: a small immutable composition that maps a batch to one weight per token."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import UsageError, flag, number, unknown, whole
from rl4llm.estimators.advantages import Advantage
from rl4llm.estimators.batch import Batch, Pool
from rl4llm.estimators.kl import KL
from rl4llm.estimators.normalisers import AGGREGATIONS, Whiten
from rl4llm.estimators.ratios import Ratio

MAX_GROUP = 4096
MAX_GROUPS_PER_BATCH = 4096
_BATCH_AXES = (-3, -2, -1)


@dataclass(frozen=True)
class Estimator:
    """ĝ = Σ token_weights·∇ log π(token). Get one from `rl4llm.estimator`.

    Attributes:
        aggregation: how a response's token terms become its loss.
        ratio: the rule on π/π_old. An importance weight spans π/sampler unless there is a `correction`.
        correction: an importance weight on π_old/sampler.
        entropy_bonus: the coefficient on each position's entropy over the vocabulary.
        whiten: normalises advantages across the batch.
        dynamic: a group whose rewards are all equal is dropped and drawn again.
        groups_per_batch: how many groups share the batch's normalisers; `math.inf` for the limit.
    """

    advantage: Advantage
    aggregation: str = "token-sum"
    ratio: Ratio = field(default_factory=Ratio)
    correction: Ratio | None = None
    kl: KL | None = None
    entropy_bonus: float = 0.0
    whiten: Whiten | None = None
    dynamic: bool = False
    groups_per_batch: float = 1
    name: str = field(default="estimator", compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.aggregation, str) or self.aggregation not in AGGREGATIONS:
            raise unknown("aggregation", str(self.aggregation), AGGREGATIONS)
        if self.correction is not None and not self.correction.importance:
            raise UsageError("a correction is an importance weight: use token, sequence, truncated or masked")
        if self.groups_per_batch != math.inf:
            whole("--groups-per-batch (unless inf)", self.groups_per_batch, 1, MAX_GROUPS_PER_BATCH)
        number("--entropy-bonus", self.entropy_bonus)
        flag("dynamic", self.dynamic)

    @property
    def beta(self) -> float:
        return self.kl.beta if self.kl else 0.0

    def kl_in(self, *places: str) -> KL | None:
        """The KL term, if it is in force in one of these places."""
        return self.kl if self.kl and self.kl.beta and self.kl.place in places else None

    @property
    def spans_batch(self) -> bool:
        """Whether other groups of the batch affect a group's weights."""
        return self.whiten is not None or self.aggregation == "batch-mean"

    @property
    def pooled(self) -> bool:
        """Whether a normaliser spans several responses: those of the group, or of the whole batch."""
        return self.spans_batch or self.aggregation == "prompt-mean"

    @property
    def min_group(self) -> int:
        return max(self.advantage.min_group, 1 + self.dynamic)

    def check_group(self, size: int) -> None:
        if whole("--group-size", size, 1, MAX_GROUP) < self.min_group:
            raise UsageError(
                f"{self.name} compares each response with others of its group, so it is undefined at "
                f"G = {size}: use --group-size {self.min_group} or more"
            )

    @cached_property
    def rules(self) -> list[tuple[Ratio, str, str]]:
        """Each ratio rule in force, with the policies on top of and under its ratio."""
        rules = [] if self.correction is None else [(self.correction, "old", "sampler")]
        if type(self.ratio) is not Ratio:
            rules.append((self.ratio, "current", "sampler" if self.ratio.importance and not rules else "old"))
        return rules

    def token_weights(self, batch: Batch) -> Array:
        """The weights whose sum with the tokens' scores is the mean of ĝ over the batch's groups.

        An entropy bonus and the full-vocabulary KL also move unsampled tokens: see `state_weights`.
        """
        return self.weigh(batch)[0]

    def weigh(self, batch: Batch) -> tuple[Array, Array, Array]:
        """`token_weights`, each token's share of the loss (it scales `state_weights`), and advantages."""
        kept, batch, advantages = self._advantages(batch)
        shares = divide(kept, kept.sum(_BATCH_AXES, keepdims=True))
        shares = shares * self.own_share(batch.lengths[..., None], batch.mask.shape[-1])
        if self.pooled:
            pool = self._pool(kept, batch, advantages) + batch.outside
            advantages = self.whiten(advantages, pool) if self.whiten else advantages
            shares = shares * self.pooled_share(batch.lengths.mean(-1)[..., None, None], pool)
        shares = batch.mask * shares
        with np.errstate(invalid="ignore", over="ignore"):
            weights = advantages * self.factors(batch, np.sign(advantages)) + self.penalties(batch)
            return np.where(shares > 0, shares * weights, 0.0), shares, advantages

    def pool(self, batch: Batch) -> Pool:
        """What these groups contribute to the normalisers of a larger batch."""
        return self._pool(*self._advantages(batch))

    def _advantages(self, batch: Batch) -> tuple[Array, Batch, Array]:
        """Which responses are kept, the penalised batch, and its advantages before whitening."""
        kept = np.ones((*batch.rewards.shape, 1))
        if self.dynamic:
            kept *= batch.group.informative[..., None]
        batch = self.penalised(batch)
        return kept, batch, self.advantage(batch)

    def _pool(self, kept: Array, batch: Batch, advantages: Array) -> Pool:
        values, weights = np.zeros(1), kept
        if self.whiten:
            values = batch.rewards[..., None] if self.whiten.of_rewards else advantages
            weights = kept * batch.mask
            if not self.whiten.per_token:
                weights = divide(weights, batch.lengths[..., None])
        return Pool.of(kept, kept * batch.lengths[..., None], values, weights, _BATCH_AXES)

    def penalised(self, batch: Batch) -> Batch:
        """The batch with a KL term in the reward taken off."""
        if (kl := self.kl_in("reward")) is None:
            return batch
        cost = kl(batch.log_ratio("old" if kl.frozen else "current", "reference"))
        return replace(batch, rewards=batch.rewards + cost.sum(-1), token_rewards=batch.paid + cost)

    def own_share(self, lengths: Array, longest: int) -> Array:
        """The part of the aggregation that depends on the response alone."""
        if self.aggregation == "response-mean":
            return divide(1.0, lengths)
        return np.full(lengths.shape, 1 / longest if self.aggregation == "max-length" else 1.0)

    def pooled_share(self, group_mean_length: Array, pool: Pool) -> Array:
        """The part of the aggregation that depends on other responses."""
        if self.aggregation == "batch-mean":
            return divide(pool.responses, pool.tokens)
        return divide(1.0, group_mean_length) if self.aggregation == "prompt-mean" else np.ones(1)

    def factors(self, batch: Batch, sign: Array | int) -> Array:
        """What the ratio rules multiply an advantage of this sign by."""
        total = np.ones(1)
        for rule, top, bottom in self.rules:
            total = total * rule.factor(rule.ratios(batch.log_ratio(top, bottom), batch.mask), sign)
        return total

    def clipped(self, batch: Batch, sign: Array | int) -> Array:
        """The tokens on which a bound of a ratio rule is in force."""
        total = np.zeros(1, dtype=bool)
        for rule, top, bottom in self.rules:
            total = total | rule.clipped(rule.ratios(batch.log_ratio(top, bottom), batch.mask), sign)
        return total & batch.mask

    def penalties(self, batch: Batch) -> Array | float:
        """The weights that a KL term in the loss adds."""
        if (kl := self.kl_in("token", "ratio", "sequence")) is None:
            return 0.0
        gap = batch.log_ratio("current", "reference")
        weights = kl(gap.sum(-1, keepdims=True) if kl.place == "sequence" else gap)
        return weights * np.exp(batch.log_ratio("current", "old")) if kl.place == "ratio" else weights

    def state_weights(self, logprobs: Array, ref_logprobs: Array) -> Array | None:
        """z such that each visited state adds share·Σ_token π·z·∇ log π to ĝ, or None.

        Both arguments cover the whole vocabulary.
        """
        kl = self.kl_in("state")
        if kl is None and not self.entropy_bonus:
            return None
        return (kl(logprobs - ref_logprobs) if kl else 0.0) - self.entropy_bonus * logprobs
