"""Expectations over one response: the interface between the two ways to take them and the routes.

Write ĝ = (1/G)·Σ_i Σ_k c_k(group)·u_k(y_i). A *channel* u_k = Σ_t w_t·∇ log π(y_t) depends on one response
alone. Routes find the coefficients c_k; a `Responses` finds the channels' moments.

Responses are sorted into *cases*, (prompt, case), within which the length and the final reward are fixed.
A `weights` argument gives one number per case, and multiplies what is averaged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerEnding, PerNode, divide, dots, row_sums
from rl4llm.core.policy import Policies
from rl4llm.core.tally import compact
from rl4llm.core.task import Task
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import Edges
from rl4llm.estimators.ratios.base import Ratio, Tokens
from rl4llm.exact.results import Multiple, NoRoute, written_out

Channel = TypeVar("Channel")


class Own(NamedTuple):
    """The part of an advantage that a response settles alone: factor·(X − shift).

    X is the estimator's advantage if that differs by token, and otherwise slope·(r − E r) + constant(prompt).
    """

    slope: float
    constant: Array
    shift: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class TaskPolicies:
    """A task under given policies, with the passes that all estimators share."""

    task: Task
    policies: Policies
    # The classes into which estimators have sorted the cases so far.
    sorted: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    # The most products that a sum over groups may take for a variance, for a caller who needs many.
    budget: float = math.inf

    def afford(self, products: int) -> None:
        if products > self.budget:
            raise NoRoute("the sum over groups takes too long")

    @property
    def compact(self) -> "TaskPolicies":
        """The same with fewer endings, on a long task, where the arrays over them take much of the time."""
        return self._compact or self

    @cached_property
    def _compact(self) -> "TaskPolicies | None":
        task = self.task if self.task.language.length < passes.COMPILED_FROM else compact(self.task)
        return None if task is self.task else TaskPolicies(task, self.policies, budget=self.budget)

    @cached_property
    def reach(self) -> PerNode:
        """The chance that the sampler reaches each node."""
        return passes.forward(self.task.language, self.policies.sampler.probs)

    @cached_property
    def energy(self) -> PerEnding:
        """On policy, E[‖score‖²·1(ending)]."""
        return passes.score_energy(self.task.language, self.policies.current, self.reach)

    def score_mean(self, terminal: PerEnding) -> PerEdge:
        """On policy, E[terminal·score]."""
        if (multiple := self.reward_multiple(terminal)) is not None:
            return written_out(multiple)
        return passes.gradient(self.task.language, self.policies.current, self.reach, terminal)

    def reward_multiple(self, terminal: PerEnding) -> Multiple | None:
        """`score_mean` if it weighs endings by the reward, as most estimators do. They share its pass."""
        usual, pivot, reward = self._reward
        level = terminal.take(usual)
        factor = divide(terminal.take(pivot) - level, reward.take(pivot))
        # A long task goes prompt by prompt, which stops at the first that differs and stays in the cache.
        parts = range(len(reward)) if reward.shape[1] > 10_000 else (...,)
        if all((terminal[each] - level[each] == factor[each] * reward[each]).all() for each in parts):
            return Multiple(factor[:, 0], self.reward_gradient)
        return None

    @cached_property
    def _reward(self) -> tuple[Array, Array, PerEnding]:
        """Flat indices of the likeliest ending and of the one least like it, and rewards less the first's."""
        reward = self.task.over_outcomes(self.task.outcomes)
        rows = np.arange(0, reward.size, reward.shape[1])
        usual = (rows + self.reach[:, self.task.language.n_states :].argmax(-1))[:, None]
        reward = reward - reward.take(usual)
        return usual, (rows + np.abs(reward).argmax(-1))[:, None], reward

    @cached_property
    def levelled(self) -> Task:
        """The task with the likeliest ending's reward taken off, so that a shortfall of 1e-30 still shows."""
        usual = self.task.over_outcomes(self.task.outcomes).take(self._reward[0])
        return (
            replace(self.task, outcomes=self.task.outcomes - usual[..., None]) if usual.any() else self.task
        )

    @cached_property
    def reward_gradient(self) -> PerEdge:
        """On policy, the gradient of the reward that is paid at the end, in the logits."""
        return passes.gradient(self.task.language, self.policies.current, self.reach, self._reward[2])

    @cached_property
    def reward_square(self) -> Array:
        return dots(self.reward_gradient, self.reward_gradient)

    @cached_property
    def row_positions(self) -> Array | None:
        """The position at which each row of parameters is read; None if some row serves several."""
        shared = self.policies.current.shares_positions(self.task.language)
        return None if shared else self.row_labels(self.task.language.positions)

    def row_labels(self, labels: Array) -> Array | None:
        """The label of the states that read each row of parameters; None if they differ."""
        current = self.policies.current
        if current.rows is None:
            return labels
        found = np.zeros(current.params.shape[1], dtype=int)
        found[current.rows] = labels
        return found if (found[current.rows] == labels).all() else None

    def by_row(self, per_state: Array) -> Array:
        """Summed over the states that read each row of parameters."""
        current = self.policies.current
        if current.rows is None:
            return per_state
        return np.array([np.bincount(current.rows, each, current.params.shape[1]) for each in per_state])


class Responses(ABC, Generic[Channel]):
    """Second moments come back as (prompt, 1), or for each row of parameters if `by_position`."""

    def __init__(self, setting: TaskPolicies, bound: BoundEstimator, by_position: bool = False) -> None:
        self.setting, self.bound, self.by_position = setting, bound, by_position
        self.task, self.estimator, self.policies = bound.task, bound.estimator, bound.policies
        # The estimator as it was given, before any backend moved it to a task of its own.
        self.given = bound

    @property
    @abstractmethod
    def rewards(self) -> Array:
        """Each case's total reward, KL term included. Raises NoRoute if cases do not fix it."""

    @property
    @abstractmethod
    def paid(self) -> Array:
        """`rewards` before any KL term."""

    @property
    @abstractmethod
    def lengths(self) -> Array:
        """(case,)."""

    @property
    @abstractmethod
    def chances(self) -> Array:
        """Under the sampler."""

    @abstractmethod
    def reward_moments(self) -> tuple[Array, Array]:
        """The mean and the variance of the total reward."""

    @abstractmethod
    def centred_reward(self, weights: Array) -> Array:
        """E[r − E r], under these weights."""

    @abstractmethod
    def score(self) -> Channel:
        """The whole score, with no share. Each token's is times current/sampler, so its mean is zero."""

    @abstractmethod
    def unit(self, sign: int) -> Channel:
        """What an advantage of this sign multiplies: the score times its ratio factors and share."""

    @abstractmethod
    def free(self) -> Channel | None:
        """The KL term in the loss and the entropy bonus, which no advantage multiplies."""

    @abstractmethod
    def own(self, advantage: Own) -> Channel:
        """`free` plus this advantage times `unit`."""

    @abstractmethod
    def advantage_sums(self, advantage: Own, power: int, weights: Array | None = None) -> Array:
        """E Σ_t (this advantage)^power, for a power of 1 or 2."""

    @abstractmethod
    def mean(self, channel: Channel, weights: Array | None = None) -> Array:
        """E[u], in the policy's parameters."""

    @abstractmethod
    def reward_covariance(self, channel: Channel) -> Array:
        """E[(r − E r)·u]."""

    @abstractmethod
    def inner(self, left: Channel, right: Channel, weights: Array | None = None) -> Array:
        """E⟨u, u′⟩."""

    @abstractmethod
    def luck(self, channels: list[tuple[Channel, Array | None]]) -> Array:
        """What replies add to E‖u‖², for u the sum of these channels under their weights.

        Each reply from a token on changes the forecast of that token's weight. This sums the squared changes.
        """

    @abstractmethod
    def clipped(self, sign: int, weights: Array | None = None) -> Array:
        """The expected number of clipped tokens for an advantage of this sign."""

    @abstractmethod
    def token_means(self, channel: Channel, weights: Array | None = None) -> PerEdge:
        """E[w_t | state, token], leaving out what `state_weights` adds."""

    @abstractmethod
    def shares(self, weights: Array | None = None) -> PerEdge:
        """E[the response's own share of the loss | state, token]."""

    @property
    def drifts(self) -> bool:
        """Whether `unit` can have a mean. The plain score has none."""
        return self.even_share is None

    @property
    def even_share(self) -> float | None:
        """The number by which `unit` multiplies the plain score, if it is known to do no more."""
        return None

    def multiple(self, channel: Channel) -> Multiple | None:
        """`mean`, where it is known to be a multiple of the reward's gradient."""
        return None

    def own_clipped(self, advantage: Own) -> Array:
        """`clipped` for the advantage in `own`."""
        return self.clipped(1)

    @cached_property
    def rules(self) -> list[tuple[Ratio, Tokens]]:
        """The ratio rules that can matter under these policies, each with what it sees on every edge."""
        return self.estimator.active_rules(Edges(self.policies))

    @property
    def has_penalties(self) -> bool:
        """Whether there is a term that no advantage multiplies."""
        if any(rule.structure.penalises for rule, _ in self.rules):
            return True
        return self.estimator.loss_kl is not None

    @cached_property
    def signed(self) -> bool:
        """Whether the advantage's sign changes what the ratio rules do."""
        return any(rule.structure.signed for rule, _ in self.rules)

    def dot(self, left: Array, right: Array) -> Array:
        """The inner product of two gradients."""
        return row_sums(left * right) if self.by_position else dots(left, right)[:, None]
