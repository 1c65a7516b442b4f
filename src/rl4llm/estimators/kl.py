"""KL terms, as what each adds to a token's reward or weight. With ℓ = log π − log π_ref per token:

k1 = ℓ, k2 = ℓ²/2, k3 = e^(−ℓ) − 1 + ℓ (Schulman's estimators, as trainers name them).

A term in the loss goes through the estimator's own aggregation. A term in the reward is taken without
gradient, and under the current policy even on stale samples. A "per-token" KL holds the chance of reaching
each state fixed, so it never steers towards states where the policy is close to the reference. Only
`k1-reward` and `rao-blackwell` give the gradient of the stated objective.

There is one class for each place that a term can go, and it owns all that depends on the place.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, row_sums
from rl4llm.errors import number, unknown
from rl4llm.estimators.batch import POLICIES, Batch
from rl4llm.estimators.edges import Edges, EdgeWeights
from rl4llm.estimators.piece import Piece


@dataclass(frozen=True)
class Structure:
    """What a KL term promises. Each default promises nothing.

    Attributes:
        on_edges: gives `penalties` as a sum of weights on edges. The term depends on its response alone.
        restrains: it pushes a token back up ever harder as the policy abandons it, so that a root exists.
        exponential: it grows as e^(−ℓ) on tokens that the policy has abandoned. Otherwise it is linear in ℓ.
        summed: it is a function of the whole response's ℓ.
        reads: which of a batch's optional inputs it needs besides the log-probabilities.
    """

    on_edges: Callable[[Edges], tuple[EdgeWeights, ...]] | None = None
    restrains: bool = False
    exponential: bool = False
    summed: bool = False
    reads: frozenset[str] = frozenset()


@dataclass(frozen=True)
class KL(Piece):
    """Get one from `kl_term`. In the reward, trainers that score samples once take ℓ from the old policy:
    `frozen`.
    """

    kind: str
    beta: float
    frozen: bool = False
    in_reward: ClassVar[bool] = False
    # Whether it also moves tokens that were not sampled.
    on_states: ClassVar[bool] = False

    def __post_init__(self) -> None:
        number("beta", self.beta, 0)

    @property
    def structure(self) -> Structure:
        return Structure()

    def __call__(self, gap: Array) -> Array:
        """−β·formula(ℓ): the change in reward or weight."""
        with np.errstate(over="ignore"):
            return -self.beta * KINDS[self.kind].formula(gap)

    def costs(self, tokens: Batch | Edges) -> Array:
        """What is added to each token's reward, for a term `in_reward`."""
        scorer = "old" if self.frozen else "current"
        return self(tokens.logprobs_of(scorer) - tokens.logprobs_of("reference"))

    def penalties(self, batch: Batch) -> Array | float:
        """What is added to each token's weight."""
        return 0.0

    def _declare(
        self, on_edges: Callable[[Edges], tuple[EdgeWeights, ...]], summed: bool = False
    ) -> Structure:
        formula = KINDS[self.kind].formula
        return Structure(on_edges, formula in (np.positive, _k3_slope), formula in (_k3, _k3_slope), summed)


class InReward(KL):
    """formula(ℓ) is taken off the token's reward, without gradient."""

    in_reward = True

    @property
    def structure(self) -> Structure:
        return self._declare(lambda edges: ())


class OnStates(KL):
    """formula(ℓ) is the derivative in log π for every token of the vocabulary, in proportion to π."""

    on_states = True

    @property
    def structure(self) -> Structure:
        return self._declare(lambda edges: ())


class RaoBlackwell(OnStates):
    """The gradient of the response's KL, from each position's KL over the vocabulary (arXiv:2504.10637).

    It is that of each position's KL, and each token also loses β times the KL of all later positions.
    """

    @property
    def structure(self) -> Structure:
        return replace(self._declare(self._on_edges), reads=frozenset({"distributions"}))

    def penalties(self, batch: Batch) -> Array:
        assert batch.distributions is not None
        own, reference = (batch.distributions[..., POLICIES.index(x), :] for x in ("current", "reference"))
        costs = self._of_states(own, reference) * batch.mask
        later = np.zeros(costs.shape)
        later[..., :-1] = costs[..., :0:-1].cumsum(-1)[..., ::-1]
        return later

    def _of_states(self, own: Array, reference: Array) -> Array:
        return row_sums(np.exp(own) * self(own - reference))

    def _on_edges(self, edges: Edges) -> tuple[EdgeWeights, ...]:
        own = edges.logprobs_of("current")
        costs = np.broadcast_to(self._of_states(own, edges.logprobs_of("reference"))[..., None], own.shape)
        return EdgeWeights(ahead=costs), EdgeWeights(factor=-costs)


class OnTokens(KL):
    """formula(ℓ) is the derivative of the token's loss in log π."""

    @property
    def structure(self) -> Structure:
        return self._declare(self._on_edges)

    def penalties(self, batch: Batch) -> Array:
        return self(batch.log_ratio("current", "reference"))

    def _on_edges(self, edges: Edges) -> tuple[EdgeWeights, ...]:
        gap = edges.logprobs_of("current") - edges.logprobs_of("reference")
        if KINDS[self.kind].formula is not _k3_slope:
            return (EdgeWeights(factor=self(gap)),)
        # As m·e^s, which holds where e^(−ℓ) itself overflows.
        return (EdgeWeights(factor=np.sign(gap) * self(np.abs(gap)), log_factor=np.maximum(-gap, 0.0)),)


class WithRatio(OnTokens):
    """The same, times π/π_old."""

    @property
    def structure(self) -> Structure:
        return self._declare(self._on_edges)

    def penalties(self, batch: Batch) -> Array:
        return super().penalties(batch) * np.exp(batch.log_ratio("current", "old"))

    def _on_edges(self, edges: Edges) -> tuple[EdgeWeights, ...]:
        (plain,) = super()._on_edges(edges)
        if edges.same("current", "old"):
            return (plain,)
        logs = edges.log_ratio("current", "old")
        return (replace(plain, log_factor=logs if plain.log_factor is None else logs + plain.log_factor),)


class OnSequence(KL):
    """k3 of the summed ℓ is in the loss, so every token's weight is β·e^(−Σℓ) − β."""

    @property
    def structure(self) -> Structure:
        return self._declare(self._on_edges, summed=True)

    def penalties(self, batch: Batch) -> Array:
        return self(batch.log_ratio("current", "reference").sum(-1, keepdims=True))

    def _on_edges(self, edges: Edges) -> tuple[EdgeWeights, ...]:
        tilt = edges.log_ratio("reference", "current")
        return (EdgeWeights(self.beta, tilt=tilt), EdgeWeights(-self.beta)) if tilt.any() else ()


class Kind(NamedTuple):
    place: type[KL]
    formula: Callable[[Array], Array]
    about: str
    follows: str


def _k3(gap: Array) -> Array:
    return np.expm1(-gap) + gap


def _k3_slope(gap: Array) -> Array:
    return -np.expm1(-gap)


KINDS = {
    "k1-reward": Kind(InReward, np.positive, "β·Σ ℓ off the reward", "KL(π‖ref)"),
    "k3-reward": Kind(InReward, _k3, "β·Σ k3 off the reward", "KL(π‖ref) − per-token KL(ref‖π)"),
    "k1-loss": Kind(OnTokens, np.ones_like, "β·Σ ℓ in the loss", "nothing"),
    "k2-loss": Kind(OnTokens, np.positive, "β·Σ ℓ²/2 in the loss", "per-token KL(π‖ref)"),
    "k3-loss": Kind(OnTokens, _k3_slope, "β·Σ k3 in the loss", "per-token KL(ref‖π)"),
    "k3-ratio-loss": Kind(WithRatio, np.positive, "β·Σ k3·π/π_old in the loss", "per-token KL(π‖ref)"),
    "k3-sequence-loss": Kind(OnSequence, _k3_slope, "β·k3(Σ ℓ) in the loss", "KL(ref‖π)"),
    "full-loss": Kind(OnStates, np.positive, "β·Σ KL over the vocabulary in the loss", "per-token KL(π‖ref)"),
    "rao-blackwell": Kind(
        RaoBlackwell,
        np.positive,
        "full-loss, and β·(its sum over later positions) off each token",
        "KL(π‖ref)",
    ),
}
# With verl's names for its terms in the loss.
ALIASES = {
    "rb": "rao-blackwell",
    "rb-loss": "rao-blackwell",
    "rao-blackwellised": "rao-blackwell",
    "rao-blackwellized": "rao-blackwell",
    "low-var-kl": "k3-loss",
    "mse": "k2-loss",
}


def kl_term(kind: str, beta: float, frozen: bool = False) -> KL:
    if (kind := ALIASES.get(kind, kind)) not in KINDS:
        raise unknown("KL term", str(kind), KINDS)
    return KINDS[kind].place(kind, beta, frozen)
