"""A whole loss as an estimator: ĝ is minus its gradient, with nothing added or rescaled.

The engine cannot take such a loss apart. It only has it weigh batches, which the loss's `Code` does. How far
a group's weights depend on the rest of the batch is found by running groups alone and together.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.rollouts import sample
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, number
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.estimators.estimator import LARGE_BATCH, Estimator, Structure, Weighed
from rl4llm.usercode.state import untouched

# A loss is tried on up to so many batches of so many groups, in about so many seconds and tokens.
_BATCHES, _GROUPS, _SECONDS, _TOKENS = 24, 3, 0.1, 50_000
# Weights that differ by less than this share of the largest are the same.
_SAME = {"float64": 1e-6, "float32": 1e-4}


class Ascent(NamedTuple):
    """Minus a loss's gradient in each token's log-probability, and any more of it in the logits."""

    tokens: Array
    logits: Array | None = None


class Code(Protocol):
    """What runs a loss.

    Attributes:
        reads, precision, seconds_per_group: as in an estimator's `Structure`.
        function: the user's own, if it is not a trainer.
        gives_advantages: it returns advantages, which are then weighed as a composition's are.
        knows_groups: it is told which rows form a group, or is given their advantages.
        group_size: one that it accepts.
    """

    reads: frozenset[str]
    precision: str
    seconds_per_group: float
    function: Callable[..., Any] | None
    gives_advantages: bool
    knows_groups: bool
    group_size: int

    def __call__(self, batch: Batch, advantages: Array) -> Ascent:
        """For arrays of shape (batch, group, member, ...). Each batch is one call of the loss."""


class Span(IntEnum):
    """What a group's weights depend on in the rest of the batch."""

    NOTHING = 0
    #: Only how many groups there are, as for a sum over rows; or the code is written for one group. It is run
    #: on one unless a number is asked for.
    COUNT = 1
    #: The mean length, by which the whole loss is divided. That is known exactly in a large batch.
    TOKENS = 2
    #: Anything more. The other groups must be drawn.
    GROUPS = 3


@dataclass(frozen=True)
class Loss(Estimator):
    """Its `advantage` is what a loss that names advantages is given. A `kl` term or an entropy bonus is one
    that was asked for on top of the loss, under the `aggregation`.

    Attributes:
        separable: whether it is declared so, as `rl4llm.separable` does.
        yardstick: the β of the objective that it is measured against, where no KL term was added.
        span: the most that has been seen of its dependence on other groups.
        tried: `span` has been tried on the task at hand.
        stand_in: its number of groups stands in for the large batch.
    """

    code: Code = field(kw_only=True)
    separable: bool = False
    yardstick: float = 0.0
    span: Span = Span.NOTHING
    tried: bool = False
    stand_in: bool = False
    whole_loss = True

    def __post_init__(self) -> None:
        super().__post_init__()
        number("beta", self.yardstick, 0)
        if self.dynamic and self.others_shown:
            raise UsageError(
                f"{self.name} reads the other groups of its batch, so dynamic sampling around it needs "
                "--groups-per-batch 1"
            )

    @cached_property
    def structure(self) -> Structure:
        pieces, code = Estimator.structure.func(self), self.code  # type: ignore[attr-defined]
        how = "write separable=true among its options"
        if code.function is not None:
            how = "mark it with @rl4llm.separable"
        undeclared = f"a response's weights may depend on the other responses' tokens; if they do not, {how}"
        return Structure(
            opaque="it is a whole loss, which cannot be taken apart",
            entangled=pieces.entangled if self.separable else undeclared,
            reads=pieces.reads | code.reads,
            code=pieces.code if code.function is None else (*pieces.code, code.function),
            seconds_per_group=code.seconds_per_group,
            precision=code.precision,
        )

    @property
    def beta(self) -> float:
        return self.kl.beta if self.kl else self.yardstick

    def measured_against(self, beta: float | None) -> "Loss":
        return self if beta is None else replace(self, yardstick=beta)

    @cached_property
    def spans_batch(self) -> bool:
        return self.span == Span.TOKENS or super().spans_batch

    @cached_property
    def sees_groups(self) -> bool:
        if self.span == Span.COUNT and 1 < self.groups_per_batch < math.inf:
            return True
        by_rows = self.span == Span.TOKENS and self.aggregation.structure.by_rows
        return self.span == Span.GROUPS or by_rows or super().sees_groups

    @cached_property
    def batch(self) -> float | None:
        return self.in_drawn_batch().groups_per_batch if self.sees_groups else super().batch

    def in_drawn_batch(self) -> Estimator:
        drawn = super().in_drawn_batch()
        return self if drawn is self else replace(self, groups_per_batch=LARGE_BATCH, stand_in=True)

    @property
    def batch_note(self) -> str | None:
        if not self.sees_groups or not (self.stand_in or self.groups_per_batch == math.inf):
            return None
        if self.batch == 1:
            return (
                f"{self.name} is run on one group at a time: it names neither group_size nor group_ids, and "
                "its mean over several groups cannot be summed exactly."
            )
        note = f"{self.name} reads the other groups of its batch, so it is run on batches of {LARGE_BATCH}."
        if self.code.knows_groups:
            return note
        return (
            f"{note} It names neither group_size nor group_ids, so it takes all their responses for "
            "one group. "
            "If it is written for one group, add --groups-per-batch 1."
        )

    def for_expected_update(self) -> Estimator:
        """Drawn groups have no exact mean. So a loss that cannot tell groups apart is taken to be for one."""
        if self.span == Span.GROUPS and self.groups_per_batch == math.inf and not self.code.knows_groups:
            return replace(self, control=None, groups_per_batch=1, stand_in=True)
        return self.without_control

    def on_task(self, task: Task, policies: Policies, size: int) -> "Loss":
        if self.tried or self.span == Span.GROUPS or self.groups_per_batch == 1:
            return self
        return replace(self, span=max(self.span, self._span_on(task, policies, size)), tried=True)

    def with_span_on(self, task: Task) -> "Loss":
        """With the span that it shows on stale samples of a task."""
        rng, logits = np.random.default_rng(0), task.reference.logits
        current = Policy(logits + rng.normal(0, 0.3, logits.shape))
        old = Policy(current.logits + rng.normal(0, 0.1, logits.shape))
        policies = Policies(current, old, old.tempered(1.1), task.reference)
        return replace(self, span=self._span_on(task, policies, self.code.group_size))

    @np.errstate(all="ignore")
    def _span_on(self, task: Task, policies: Policies, size: int) -> Span:
        """Groups drawn as the sampler draws them are run alone and together, and their weights compared."""
        rng, code = np.random.default_rng(0), self.code
        count = min(_SECONDS / code.seconds_per_group, _TOKENS / (size * task.language.length)) // _GROUPS
        prompts = rng.choice(task.n_prompts, (int(np.clip(count, 2, _BATCHES)), _GROUPS, 1))
        bare = replace(self, span=Span.NOTHING, dynamic=False, whiten=None, control=None)
        rollouts = sample(task, policies.sampler, prompts.repeat(size, -1), rng)
        with untouched(*self.structure.code):
            batch, _, advantages = bare.prepared(BoundEstimator(bare, task, policies).batch(rollouts))

        try:
            alone = self._in_batches_of(1, batch, advantages)
        except UsageError:
            return Span.NOTHING  # Its own task's groups will show the fault, if they have it.
        try:
            together = self._in_batches_of(_GROUPS, batch, advantages)
        except UsageError:
            return Span.COUNT

        def same(expected: Array) -> bool:
            return bool(np.abs(together - expected).max() <= _SAME[code.precision] * np.abs(expected).max())

        if same(alone):
            return Span.NOTHING
        lengths = batch.lengths.mean(-1)
        by_tokens = alone * (lengths / lengths.mean(-1, keepdims=True)).reshape(-1, 1)
        if code.gives_advantages:
            # Like a NumPy advantage, one that cannot tell groups apart is a function of one group.
            return Span.GROUPS if code.knows_groups else Span.COUNT
        if same(by_tokens):
            return Span.TOKENS
        factor = divide(dots(together, alone).sum(), dots(alone, alone).sum())
        return Span.COUNT if same(factor * alone) else Span.GROUPS

    def _in_batches_of(self, groups: int, batch: Batch, advantages: Array) -> Array:
        """Each group's weights as one row, scaled as in `weigh`. Every call starts from the same state."""

        def run(index: slice) -> tuple[Array, bool]:
            def part(array: Array) -> Array:
                return array.reshape(-1, groups, *array.shape[2:])[index]

            with untouched(*self.structure.code) as before:
                found = self.code(batch.map(part), part(advantages))
                remembers = before.remembered is not None
            every = found.tokens[..., None]
            if found.logits is not None:
                every = np.concatenate([every, found.logits], axis=-1)
            return np.where(part(batch.mask)[..., None], every, 0.0), remembers

        weights, remembers = run(slice(None))
        if remembers:
            weights = np.concatenate([run(slice(i, i + 1))[0] for i in range(len(weights))])
        return weights.reshape(len(weights) * groups, -1) * (1 if self.code.gives_advantages else groups)

    def _weighed(self, batch: Batch) -> Weighed:
        lead, whole = batch.rewards.shape[:-2], batch.whole()
        kept, outside = self._kept(whole), whole.outside
        whole, shares, advantages = self.prepared(whole)
        # A listing holds responses that the sampler cannot draw, on which a loss may well be NaN.
        possible = (whole.logprobs_of("sampler") > IMPOSSIBLE).all((1, 2, 3)) & shares.any((1, 2, 3))
        tokens, logits = np.zeros(shares.shape), None
        if possible.any():
            shown = replace(whole, outside=None).map(lambda array: array[possible])
            found = self.code(shown, advantages[possible])
            tokens[possible] = found.tokens * (shares[possible] if self.code.gives_advantages else 1.0)
            if found.logits is not None:
                logits = np.zeros((*shares.shape, found.logits.shape[-1]))
                logits[possible] = np.where(whole.mask[possible][..., None], found.logits, 0.0)
        elif "distributions" in self.code.reads and batch.distributions is not None:
            logits = np.zeros((*shares.shape, batch.distributions.shape[-1]))
        if self.span == Span.TOKENS and outside is not None:
            # It divided by the mean length of the groups that it was shown, and not by the whole batch's.
            own = self._pool(kept, whole, advantages)
            pool = own + outside
            factor = divide(own.tokens * pool.responses, own.responses * pool.tokens)
            tokens, logits = factor * tokens, None if logits is None else factor[..., None] * logits
        tokens = np.where(shares > 0, tokens + shares * self.penalties(whole), 0.0)

        def restored(array: Array) -> Array:
            return array.reshape(*lead, *array.shape[1:])

        extra = None if logits is None else restored(logits)
        return Weighed(restored(tokens), restored(shares), restored(advantages), extra)
