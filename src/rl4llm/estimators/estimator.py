"""An estimator: a small immutable composition that maps a batch to one weight per token."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, divide, row_sums
from rl4llm.core.policy import Policies
from rl4llm.core.task import Task
from rl4llm.core.ties import tied_totals
from rl4llm.errors import UsageError, flag, number, whole
from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.aggregations import BY_ROWS, TOKEN_SUM, Aggregation, Finished
from rl4llm.estimators.batch import OPTIONAL_INPUTS, Batch, Pool
from rl4llm.estimators.control import Control, Learned, Table, control_weights
from rl4llm.estimators.edges import Edges
from rl4llm.estimators.kl import KL
from rl4llm.estimators.piece import Piece
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio, Tokens
from rl4llm.estimators.whitening import Whiten

MAX_GROUP = 4096
MAX_GROUPS_PER_BATCH = 4096
# The groups that stand in for the large batch where the other groups must be drawn.
LARGE_BATCH = 32
BATCH_AXES = (-3, -2, -1)
# A log-probability is off by a few roundings, far less than is allowed to a reward that users compute.
_LOGPROB_ERROR = 0.02


class Weighed(NamedTuple):
    """A batch's update: the mean of ĝ over its groups. Arrays are (..., group, member, token).

    Attributes:
        tokens: the weight on each token's score.
        shares: each token's share of the loss, which scales `state_weights`; 0 in a group that is dropped.
        advantages: with a last axis of 1 if they are per response.
        logits: any further gradient in each position's logits, with a last axis for the vocabulary.
    """

    tokens: Array
    shares: Array
    advantages: Array
    logits: Array | None = None


@dataclass(frozen=True)
class Structure:
    """What a whole estimator promises. Each default promises nothing.

    Attributes:
        opaque: why the engine cannot take it apart into its pieces; None if it can.
        entangled: why a response's weights may depend on more of the others than their rewards and lengths;
            None if they do not.
        reads: which of a batch's optional inputs it needs on policy.
        code: users' functions that it calls.
        seconds_per_group: about how long that code takes on one group, which limits how many are weighed.
        precision: that of its weights.
    """

    opaque: str | None = "it overrides an estimator's mathematics and declares no structure"
    entangled: str | None = "it overrides an estimator's mathematics and declares no structure"
    reads: frozenset[str] = OPTIONAL_INPUTS
    code: tuple[Callable[..., Any], ...] = ()
    seconds_per_group: float = 0.0
    precision: str = "float64"


class Weigher(Piece):
    """All that the general route needs of an estimator is `weigh`."""

    @property
    def structure(self) -> Structure:
        return Structure()


@dataclass(frozen=True)
class Estimator(Weigher):
    """ĝ = (1/G)·Σ_i Σ_t share_it·(A_it·factor_it + penalty_it)·∇ log π(y_it).

    Get one from `rl4llm.estimator`.

    Attributes:
        advantage: gives A.
        aggregation: gives the share: how a response's token terms become its loss.
        ratio: the rule on π/π_old. An importance weight spans π/sampler unless there is a `correction`.
        correction: an importance weight on π_old/sampler.
        kl: takes a cost off the reward, or adds a penalty.
        entropy_bonus: the coefficient on each position's entropy over the vocabulary. Like a per-token KL,
            that is only part of the gradient of the response's entropy.
        whiten: normalises advantages across the batch.
        dynamic: a group whose rewards are all equal is dropped and drawn again.
        groups_per_batch: how many groups share the batch's normalisers. By default it is `math.inf`, the
            limit of a large batch. `weigh` takes the groups that it is given for the batch, whatever this
            says.
        control: subtracts a baseline that is read from the group's other responses, which changes no mean.
        mask_truncated: a response that is cut at the length limit gets no weight, and its tokens leave the
            normalisers. Its reward still counts in its group's, as with TRL's `mask_truncated_completions`.
        settled_batch: the pieces hold what the rest of the batch contributes, and no longer read it.
    """

    advantage: Advantage
    aggregation: Aggregation = TOKEN_SUM
    ratio: Ratio = NO_RATIO
    correction: Ratio | None = None
    kl: KL | None = None
    entropy_bonus: float = 0.0
    whiten: Whiten | None = None
    dynamic: bool = False
    groups_per_batch: float = math.inf
    control: Control | None = None
    mask_truncated: bool = False
    settled_batch: bool = field(default=False, repr=False)
    name: str = field(default="estimator", compare=False)
    # A whole loss may hold a KL term that nobody can see. It gets no other unless one is asked for.
    whole_loss: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.correction is not None and not self.correction.importance:
            raise UsageError(
                "a correction is an importance weight, such as token, sequence, truncated or masked"
            )
        if str(self.groups_per_batch).strip().lower() in ("inf", "infinity"):
            object.__setattr__(self, "groups_per_batch", math.inf)
        else:
            whole("--groups-per-batch (unless inf)", self.groups_per_batch, 1, MAX_GROUPS_PER_BATCH)
        number("--entropy-bonus", self.entropy_bonus)
        flag("dynamic", self.dynamic)
        flag("mask_truncated", self.mask_truncated)

    @cached_property
    def structure(self) -> Structure:
        own, rules = self.advantage.structure, [rule.structure for rule, _, _ in self.rules]
        entangled = undeclared = next(self._undeclared(), None)
        masks = self.mask_truncated and not isinstance(self.aggregation, Finished)
        if self.whiten is not None and not own.classes:
            entangled = "whitening ties each weight to the other responses' tokens"
        elif self.aggregation.structure.by_rows:
            entangled = BY_ROWS
        elif not own.separable:
            entangled = "the advantage may depend on the other responses' tokens"
            entangled += "; if it does not, mark it with @rl4llm.separable" if own.code else ""
        elif masks and self.pooled:
            entangled = "the normaliser depends on which of the other responses are truncated"
        opaque = undeclared
        if own.across_groups:
            opaque = entangled = "the advantage reads the other groups of the batch"
        elif masks:
            opaque = opaque or entangled or "it masks truncated responses"
        elif self.control is not None:
            opaque = opaque or "it has a control"
        reads = own.reads | (self.kl.structure.reads if self.kl else frozenset())
        if self.kl or isinstance(self.control, Learned) or not all(rule.neutral for rule in rules):
            reads |= {"logprobs"}
        if self.mask_truncated:
            reads |= {"tokens"}
        code = (*own.code, *(function for rule in rules for function in rule.code))
        return Structure(opaque, entangled, OPTIONAL_INPUTS if undeclared else reads, code)

    def _undeclared(self) -> Iterator[str]:
        if any(rule.structure.scope == "group" for rule, _, _ in self.rules):
            yield "its ratio rule may depend on the whole group"
        if self.kl is not None and self.kl.structure.on_edges is None:
            yield "its KL term declares no structure"
        if not self.aggregation.structure.entrywise:
            yield "its aggregation declares no structure"
        if self.whiten is not None and not self.whiten.structure.entrywise:
            yield "its whitening declares no structure"

    def simplified(self, task: Task) -> "Estimator":
        """The same weights on this task's turns, from pieces that more routes can take."""
        if self.structure.opaque and replace(self, control=None, mask_truncated=False).structure.opaque:
            return self
        aggregation, simpler = self.aggregation, self.advantage.structure.simpler
        if task.n_turns == 1:
            aggregation = aggregation.structure.in_one_turn or aggregation
        advantage = None if simpler is None or aggregation.structure.by_rows else simpler(task)
        if advantage is None and aggregation is self.aggregation:
            return self
        return replace(self, advantage=advantage or self.advantage, aggregation=aggregation)

    def on_task(self, task: Task, policies: Policies, size: int) -> "Estimator":
        """With anything that was inferred about users' code tried again on this task's groups."""
        return self

    @cached_property
    def without_control(self) -> "Estimator":
        return self if self.control is None else replace(self, control=None)

    def for_expected_update(self) -> "Estimator":
        """What to run where only the exact mean is wanted, as for a fixed point."""
        return self.without_control

    @property
    def beta(self) -> float:
        """The weight of KL(π‖π_ref) in the objective that it is measured against."""
        return self.kl.beta if self.kl else 0.0

    def measured_against(self, beta: float | None) -> "Estimator":
        """For a `whole_loss`: with this β as its yardstick, if one is given and no KL term is."""
        return self

    @property
    def reward_kl(self) -> KL | None:
        """The KL term, if it is in force in the reward."""
        return self.kl if self.kl and self.kl.beta and self.kl.in_reward else None

    @property
    def loss_kl(self) -> KL | None:
        """The KL term, if it is in force in the loss."""
        return self.kl if self.kl and self.kl.beta and not self.kl.in_reward else None

    @cached_property
    def spans_batch(self) -> bool:
        """Whether other groups of the batch affect a group's weights."""
        return self.whiten is not None or self.aggregation.structure.reads_batch or self.sees_groups

    @cached_property
    def sees_groups(self) -> bool:
        """Whether it must be shown those groups whole. Otherwise their `Pool` is enough."""
        return self.advantage.structure.across_groups

    @cached_property
    def batch(self) -> float | None:
        """The number of groups in the batch that its figures are for: `math.inf` for the large batch, and
        None if they hold for any. Figures for different batches are not ranked against each other.
        """
        if self.sees_groups and self.advantage.structure.in_the_limit is None:
            return self.in_drawn_batch().groups_per_batch
        return self.groups_per_batch if self.spans_batch or self.settled_batch else None

    @property
    def batch_note(self) -> str | None:
        """A sentence on why its `batch` is not the one that was asked for."""
        return None

    def in_drawn_batch(self) -> "Estimator":
        """With LARGE_BATCH groups in place of the limit, for code that must draw the rest of the batch."""
        drawn = self.spans_batch and self.groups_per_batch == math.inf
        return replace(self, groups_per_batch=LARGE_BATCH) if drawn else self

    @property
    def others_shown(self) -> int:
        """How many other groups must be drawn whole, to be given to `pool`."""
        return int(self.in_drawn_batch().groups_per_batch) - 1 if self.sees_groups else 0

    def rollouts(self, size: int) -> int:
        """The responses that are generated for a group of this size, such as ReMax's greedy one besides."""
        return size + self.advantage.extra_rollouts

    @cached_property
    def pooled(self) -> bool:
        """Whether a normaliser spans several responses: those of the group, or of the whole batch."""
        aggregation = self.aggregation.structure
        return self.whiten is not None or aggregation.reads_batch or aggregation.reads_group

    @property
    def min_group(self) -> int:
        return max(self.advantage.min_group, 1 + self.dynamic)

    def check_group(self, size: int) -> None:
        if whole("--group-size", size, 1, MAX_GROUP) < self.min_group:
            raise UsageError(
                f"{self.name} compares each response with others of its group, so it is undefined at "
                f"G = {size}: use --group-size {self.min_group} or more"
            )
        if isinstance(self.control, Table):
            self.control.check_group(size)

    @cached_property
    def rules(self) -> list[tuple[Ratio, str, str]]:
        """Each ratio rule in force, with the policies on top of and under its ratio."""
        rules = [] if self.correction is None else [(self.correction, *self.correction.between(True, False))]
        if self.ratio != NO_RATIO:
            rules.append((self.ratio, *self.ratio.between(False, bool(rules))))
        return rules

    def active_rules(self, source: Batch | Edges) -> list[tuple[Ratio, Tokens]]:
        """The rules that can matter under these policies, each with what it sees."""
        return [
            (rule, Tokens(source, top, bottom))
            for rule, top, bottom in self.rules
            if not (source.same(top, bottom) and rule.structure.neutral)
        ]

    def weigh(self, batch: Batch) -> Weighed:
        """An entropy bonus and the full-vocabulary KL also move unsampled tokens: see `state_weights`."""
        found = self._among_others(batch) if isinstance(batch.outside, Batch) else self._weighed(batch)
        if self.control is None:
            return found
        kept = self._kept(batch)
        weights = control_weights(self.control.of_batch(batch, self.dynamic), batch)
        return found._replace(
            tokens=found.tokens - divide(kept, kept.sum(BATCH_AXES, keepdims=True)) * weights
        )

    def _weighed(self, batch: Batch) -> Weighed:
        """Without the control, for a batch whose `outside` is at most a `Pool`."""
        batch, shares, advantages = self.prepared(batch)
        with np.errstate(invalid="ignore", over="ignore"):
            weights = advantages * self.factors(batch, np.sign(advantages)) + self.penalties(batch)
            return Weighed(np.where(shares > 0, shares * weights, 0.0), shares, advantages)

    def _among_others(self, batch: Batch) -> Weighed:
        """The groups' part of the whole batch's weights, scaled so that its ĝ is the mean of its groups'."""
        whole, (*lead, own, _) = batch.whole(), batch.rewards.shape
        found, kept = self._weighed(whole), self._kept(whole)
        scale = divide(kept.sum(BATCH_AXES, keepdims=True), kept[:, :own].sum(BATCH_AXES, keepdims=True))

        def part(array: Array) -> Array:
            return array[:, :own].reshape(*lead, own, *array.shape[2:])

        logits = None if found.logits is None else part(scale[..., None] * found.logits)
        return Weighed(part(scale * found.tokens), part(scale * found.shares), part(found.advantages), logits)

    def keeps(self, batch: Batch) -> Array:
        """Which groups are trained on, (..., group): all but those that dynamic sampling draws again."""
        return batch.group.informative[..., 0] if self.dynamic else np.ones(batch.rewards.shape[:-1], bool)

    def _kept(self, batch: Batch) -> Array:
        return np.ones((*batch.rewards.shape, 1)) * self.keeps(batch)[..., None, None]

    def _trained(self, batch: Batch) -> Array | float:
        """0 for each response that is masked, with a last axis of 1."""
        return 1.0 - batch.cut[..., None] if self.mask_truncated else 1.0

    def _sizes(self, batch: Batch) -> Array:
        sizes = self.aggregation.sizes(batch)
        return sizes * self._trained(batch) if self.mask_truncated else sizes

    def prepared(self, batch: Batch) -> tuple[Batch, Array, Array]:
        """The batch with any KL cost taken off its rewards, each token's share, and the advantages."""
        kept, batch = self._kept(batch), self.penalised(batch)
        advantages = self.advantage(batch)
        shares = divide(kept, kept.sum(BATCH_AXES, keepdims=True)) * self._trained(batch)
        shares = shares * self.aggregation.shares(batch)
        if self.pooled:
            pool = self._pool(kept, batch, advantages) + batch.outside
            advantages = self.whiten(advantages, pool) if self.whiten else advantages
            shares = shares * self.aggregation.pooled_share(self._sizes(batch).mean(-2)[..., None], pool)
        return batch, batch.mask * shares, advantages

    def pool(self, batch: Batch) -> Any:
        """These groups as the `outside` of a larger batch: what they contribute to its normalisers."""
        if self.sees_groups:
            return batch
        kept, batch = self._kept(batch), self.penalised(batch)
        return self._pool(kept, batch, self.advantage(batch) if self.whiten else np.zeros(1))

    def _pool(self, kept: Array, batch: Batch, advantages: Array) -> Pool:
        values, weights = np.zeros(1), kept
        if self.whiten:
            values = batch.rewards[..., None] if self.whiten.of_rewards else advantages
            weights = kept * batch.mask
            if self.whiten.per_token:
                weights = weights * self._trained(batch)
            else:
                weights = divide(weights, batch.lengths[..., None])
        return Pool.of(kept, kept * self._sizes(batch), values, weights, BATCH_AXES)

    def penalised(self, batch: Batch) -> Batch:
        """The batch with a KL term in the reward taken off."""
        if (kl := self.reward_kl) is None:
            return batch
        cost = np.where(batch.mask, kl.costs(batch), 0.0)
        # At π* every response earns the same, and a normaliser must not blow up what rounding leaves.
        sizes = -kl.beta * row_sums(batch.logprobs_of("current") + batch.logprobs_of("reference"))
        rewards = tied_totals(row_sums(cost), _LOGPROB_ERROR * sizes, batch.rewards)
        return replace(batch, rewards=rewards, token_rewards=batch.paid + cost)

    def factors(self, batch: Batch, sign: Array | int) -> Array:
        """What the ratio rules multiply an advantage of this sign by."""
        total = np.ones(1)
        for rule, tokens in self.active_rules(batch):
            total = total * rule.factor(tokens, sign)
        return total

    def clipped(self, batch: Batch, sign: Array | int) -> Array:
        """The tokens on which a bound of a ratio rule is in force."""
        total = np.zeros(1, dtype=bool)
        for rule, tokens in self.active_rules(batch):
            total = total | rule.clipped(tokens, sign)
        return total & batch.mask

    def penalties(self, batch: Batch) -> Array | float:
        """The weights that no advantage multiplies: of a KL term in the loss, and of the ratio rules."""
        total = 0.0 if (kl := self.loss_kl) is None else kl.penalties(batch)
        for rule, tokens in self.active_rules(batch):
            if rule.structure.penalises:
                total = total + rule.penalty(tokens)
        return total

    def state_weights(self, logprobs: Array, ref_logprobs: Array) -> Array | None:
        """z such that each visited state adds share·Σ_token π·z·∇ log π to ĝ, or None.

        Both arguments cover the whole vocabulary.
        """
        kl = self.loss_kl if self.loss_kl and self.loss_kl.on_states else None
        if kl is None and not self.entropy_bonus:
            return None
        return (kl(logprobs - ref_logprobs) if kl else 0.0) - self.entropy_bonus * logprobs
