"""A whole loss as an estimator: ĝ is minus its gradient, with nothing added or rescaled.

The engine cannot take such a loss apart. It only has it weigh batches, which the loss's `Code` does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError, number
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.estimators.estimator import Estimator, Structure, Weighed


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
    """

    reads: frozenset[str]
    precision: str
    seconds_per_group: float
    function: Callable[..., Any] | None
    gives_advantages: bool

    def __call__(self, batch: Batch, advantages: Array) -> Ascent:
        """For arrays of shape (batch, group, member, ...). Each batch is one call of the loss."""


@dataclass(frozen=True)
class Loss(Estimator):
    """Its `advantage` is what a loss that names advantages is given. A `kl` term or an entropy bonus is one
    that was asked for on top of the loss, under the `aggregation`.

    Attributes:
        separable: whether it is declared so, as `rl4llm.separable` does.
        yardstick: the β of the objective that it is measured against, where no KL term was added.
    """

    code: Code = field(kw_only=True)
    separable: bool = False
    yardstick: float = 0.0
    whole_loss = True

    def __post_init__(self) -> None:
        super().__post_init__()
        number("beta", self.yardstick, 0)
        if self.groups_per_batch == math.inf:
            raise UsageError("a loss cannot be run on an infinite batch: give --groups-per-batch a number")
        if self.dynamic and self.groups_per_batch > 1:
            raise UsageError("dynamic sampling around a whole loss needs --groups-per-batch 1: leave one out")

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

    @property
    def spans_batch(self) -> bool:
        return self.groups_per_batch > 1 or super().spans_batch

    def pool(self, batch: Batch) -> Batch:
        """There is no telling what a loss reads of the other groups, so it is shown them whole."""
        return batch

    def weigh(self, batch: Batch) -> Weighed:
        """Among other groups, a group's part is scaled so that the batch's ĝ is the mean of its groups'."""
        lead, own = batch.rewards.shape[:-2], batch.rewards.shape[-2]
        whole, shares, advantages = self.prepared(_flattened(batch))
        # A listing holds responses that the sampler cannot draw, on which a loss may well be NaN.
        possible = (whole.logprobs_of("sampler") > IMPOSSIBLE).all((1, 2, 3)) & shares.any((1, 2, 3))
        tokens, logits = np.zeros(shares.shape), None
        if possible.any():
            found = self.code(_each(whole, lambda array: array[possible]), advantages[possible])
            tokens[possible] = found.tokens * (shares[possible] if self.code.gives_advantages else 1.0)
            if found.logits is not None:
                logits = np.zeros((*shares.shape, found.logits.shape[-1]))
                logits[possible] = np.where(whole.mask[possible][..., None], found.logits, 0.0)
        elif "distributions" in self.code.reads and batch.distributions is not None:
            logits = np.zeros((*shares.shape, batch.distributions.shape[-1]))
        tokens = np.where(shares > 0, tokens + shares * self.penalties(whole), 0.0)
        scale = shares.shape[1] / own

        def restored(array: Array, factor: float = scale) -> Array:
            return factor * array[:, :own].reshape(*lead, own, *array.shape[2:])

        extra = None if logits is None else restored(logits)
        return Weighed(restored(tokens), restored(shares), restored(advantages, 1.0), extra)


def _each(batch: Batch, change: Callable[[Array], Array]) -> Batch:
    held: dict[str, Any] = {each.name: getattr(batch, each.name) for each in fields(Batch)}
    held |= {name: change(each) for name, each in held.items() if isinstance(each, np.ndarray)}
    return Batch(**held)


def _flattened(batch: Batch) -> Batch:
    """With one leading axis, and with the groups of its `outside` after its own."""
    lead = batch.rewards.shape[:-2]

    def flat(array: Array) -> Array:
        rest = array.shape[len(lead) :]
        return np.broadcast_to(array, (*lead, *rest)).reshape(-1, *rest)

    own = replace(_each(batch, flat), outside=None)
    if batch.outside is None:
        return own
    others = vars(_each(batch.outside, flat))
    joined: dict[str, Any] = {
        name: np.concatenate([each, others[name]], axis=1)
        for name, each in vars(own).items()
        if isinstance(each, np.ndarray)
    }
    return replace(own, **joined)
