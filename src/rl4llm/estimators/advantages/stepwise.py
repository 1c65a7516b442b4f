"""Advantages that differ from token to token and ignore the group."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerMove, divide
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import number, whole
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.advantages.baselines import SHIFTING, Baseline
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.batch import POLICIES, Batch
from rl4llm.estimators.edges import Recursion
from rl4llm.metrics import action_values, node_values

# A surprise this small beside the values that it is the difference of is rounding.
NO_SURPRISE = 4e-15


@dataclass(frozen=True)
class Gae(Advantage):
    """A_t = Σ_k (γλ)^k·δ_{t+k}, with δ_t = r_t + γ·v(next state) − v(state) (GAE, arXiv:1506.02438).

    At γ = λ = 1 this is the reward-to-go less v, and without a critic the reward-to-go itself. The critic's
    noise is drawn once per state and then frozen, like the error of a learned one.
    """

    critic: Baseline | None = None
    lam: float = 1.0
    noise: float = 0.0
    seed: int = 0
    gamma: float = 1.0

    def __post_init__(self) -> None:
        number("lam", self.lam, 0, 1)
        number("gamma", self.gamma, 0, 1)
        number("noise", self.noise, 0)
        whole("seed", self.seed, 0)

    @property
    def structure(self) -> Structure:
        return Structure(
            reads=frozenset(),
            group_free=True,
            separable=True,
            recursion=self.recursion,
            at_the_end=Reward() if self.critic is None and self.lam == self.gamma == 1 else None,
            shift_free=self.critic in SHIFTING and self.gamma == 1,
            source=None if self.critic is None else (self.critic, self._errors if self.noise else None),
        )

    def _errors(self, shape: tuple[int, ...]) -> Array:
        return np.random.default_rng(self.seed).normal(0, self.noise, shape)

    def values(self, task: Task, policy: Policy) -> Array | None:
        if self.critic is None:
            return None
        values = self.critic(task, policy)
        return values + self._errors(values.shape) if self.noise else values

    def __call__(self, batch: Batch) -> Array:
        if self.lam == self.gamma == 1:
            return batch.paid[..., ::-1].cumsum(-1)[..., ::-1] - _values(batch)
        every = np.ones(batch.mask.shape[-1])
        return summed_errors(batch, self.gamma * every, self.lam * every)

    def recursion(self, task: Task, values: Array | None) -> Recursion:
        return Recursion(errors_on_moves(task, values, self.gamma), self.gamma * self.lam, luck=True)


def _values(batch: Batch) -> Array:
    return np.where(batch.mask, 0.0 if batch.values is None else batch.values, 0.0)


def summed_errors(batch: Batch, gammas: Array, lams: Array) -> Array:
    """GAE, with the γ and the λ that apply on the way to each token."""
    values = _values(batch)
    advantages = batch.paid - values
    for t in range(advantages.shape[-1] - 1, 0, -1):
        advantages[..., t - 1] += gammas[..., t] * (values[..., t] + lams[..., t] * advantages[..., t])
    return advantages


def errors_on_moves(task: Task, values: Array | None, gamma: Array | float) -> PerMove:
    """δ for a critic with these values, with one γ or one for each state that is entered."""
    critic = np.zeros((task.n_prompts, task.language.n_states)) if values is None else values
    nodes = np.concatenate([gamma * critic, task.over_outcomes(task.outcomes)], axis=1)
    errors = passes.on_moves(task.language, nodes) - critic[..., None]
    return errors if task.edge_rewards is None else errors + task.edge_rewards


@dataclass(frozen=True)
class ExactAdvantage(Advantage):
    """A_t = Q(state, token) − V(state): no trace of what happened after the token (arXiv:1506.02438)."""

    @property
    def structure(self) -> Structure:
        return Structure(
            reads=frozenset(),
            group_free=True,
            separable=True,
            recursion=lambda task, values: Recursion(np.asarray(values)),
            shift_free=True,
            source=(exact_advantages, None),
        )

    def values(self, task: Task, policy: Policy) -> Array:
        return exact_advantages(task, policy)

    def __call__(self, batch: Batch) -> Array:
        assert batch.values is not None, "`BoundEstimator.batch` supplies the exact advantages"
        return batch.values


def exact_advantages(task: Task, policy: Policy) -> PerEdge:
    """Q − V."""
    values = node_values(task, policy)
    return _surprises(task, action_values(task, values), values, task.mean_edge_rewards)


def reward_steps(task: Task, policy: Policy) -> tuple[PerMove, Array]:
    """How much each move changes the expected reward, and E[r]. Along a response they add up to r − E[r]."""
    values, along = node_values(task, policy), task.edge_rewards
    worth = passes.on_moves(task.language, values)
    return _surprises(task, worth if along is None else worth + along, values, along), values[:, 0]


def _surprises(task: Task, worth: Array, values: Array, along: Array | None) -> Array:
    before = values[:, : task.language.n_states, None]
    gain, size = worth - before, np.abs(before) if along is None else np.abs(before) + np.abs(along)
    # Where every response is worth the same (k1 in the reward, at π*), what is left is rounding.
    gain[np.abs(gain) <= NO_SURPRISE * size] = 0.0
    return gain


@dataclass(frozen=True)
class OptimalToken(Advantage):
    """A_it = R_it − Σ_j W_jt·R_jt/(Σ_j W_jt + eps), over the responses j that reach position t.

    R is the reward-to-go, and W_jt = Σ_{s ≤ t} ‖s_js‖² sums the squared scores in the old policy's logits.
    Where one response is left it has no baseline. This is verl's form of arXiv:2602.07078.
    """

    eps: float = 1e-8

    def __post_init__(self) -> None:
        number("eps", self.eps, 0)

    @property
    def structure(self) -> Structure:
        return Structure(reads=frozenset({"distributions", "tokens"}), symmetric=True)

    def __call__(self, batch: Batch) -> Array:
        assert batch.distributions is not None
        assert batch.tokens is not None
        others = np.exp(batch.distributions[..., POLICIES.index("old"), :])
        others[np.arange(others.shape[-1]) == batch.tokens[..., None]] = 0.0
        # 1 − 2π + Σπ², from the other tokens alone, which keeps its digits at a nearly certain one.
        squared_scores = others.sum(-1) ** 2 + (others**2).sum(-1)
        energy = (squared_scores * batch.mask).cumsum(-1) * batch.mask
        to_go = batch.paid[..., ::-1].cumsum(-1)[..., ::-1]
        baseline = divide((energy * to_go).sum(-2, keepdims=True), energy.sum(-2, keepdims=True) + self.eps)
        return to_go - baseline * (batch.mask.sum(-2, keepdims=True) > 1)


# Entropies, and ranks, that differ by less than this share are equal.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class TopEntropy(Advantage):
    """`inner`'s advantage where the entropy is at or above the batch's (1 − share) quantile, and 0 elsewhere.

    The quantile is interpolated, as for TRL's `top_entropy_quantile`. The method is arXiv:2506.01939.
    """

    inner: Advantage
    share: float = 0.2

    def __post_init__(self) -> None:
        number("share", self.share, 0, 1)

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        return Structure(
            reads=inner.reads | {"entropies"},
            symmetric=inner.symmetric,
            code=inner.code,
            across_groups=True,
            in_the_limit=None if inner.across_groups else self._limit,
        )

    def _limit(self, task: Task, policies: Policies, size: int) -> Advantage:
        language = task.language
        visits = passes.forward(language, policies.sampler.probs)[:, : language.n_states]
        visits = task.prompt_weights[:, None] * visits
        entropies = policies.current.entropies[visits > 0]
        order = entropies.argsort()
        below = visits[visits > 0][order].cumsum()
        place = below.searchsorted((1 - self.share) * below[-1] * (1 - _ROUNDING))
        return AboveEntropy(self.inner, float(entropies[order[place]]))

    @property
    def min_group(self) -> int:
        return self.inner.min_group

    def values(self, task: Task, policy: Policy) -> Array | None:
        return self.inner.values(task, policy)

    def __call__(self, batch: Batch) -> Array:
        assert batch.entropies is not None
        real = np.where(batch.mask, batch.entropies, np.inf).reshape(*batch.mask.shape[:-3], -1)
        last = np.isfinite(real).sum(-1, keepdims=True) - 1
        # No entropy lies between an interpolated quantile and the next entropy above it.
        rank = np.ceil((1 - self.share) * last * (1 - _ROUNDING)).astype(int)
        least = np.take_along_axis(np.sort(real), rank, -1)[..., None, None]
        return self.inner(batch) * (batch.entropies >= least * (1 - _ROUNDING))


@dataclass(frozen=True)
class AboveEntropy(Advantage):
    """`inner`'s advantage where the entropy is at least `least`: `TopEntropy` in a large batch."""

    inner: Advantage
    least: float

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        return Structure(
            inner.reads | {"entropies"}, separable=inner.separable, symmetric=inner.symmetric, code=inner.code
        )

    def values(self, task: Task, policy: Policy) -> Array | None:
        return self.inner.values(task, policy)

    def __call__(self, batch: Batch) -> Array:
        assert batch.entropies is not None
        return self.inner(batch) * (batch.entropies >= self.least * (1 - _ROUNDING))
