"""Baselines that are learned during training: a table of values per seed."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, divide, row_sums
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.errors import number
from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.advantages.stepwise import Gae
from rl4llm.estimators.batch import Batch
from rl4llm.methods.method import Context
from rl4llm.metrics import expected_reward


class Critic(ABC):
    """Values start at 0 and are updated after they are used, so they never depend on what they judge."""

    values: Array

    @abstractmethod
    def at(self, rollouts: Rollouts) -> Array:
        """`Batch.values` for rollouts of shape (seed, prompt, group, member)."""

    @abstractmethod
    def learn(self, rollouts: Rollouts, batch: Batch) -> None: ...

    @abstractmethod
    def learn_expected(self, task: Task, policy: Policy, responses: int) -> None:
        """The exact mean of `learn` on that many responses per prompt, for the first seed."""

    @abstractmethod
    def frozen(self, index: int) -> Advantage:
        """One seed's advantage as it now stands, for the exact engine."""


class RunningMean(Critic):
    """One number per prompt, moved by `rate` towards each step's mean reward."""

    def __init__(self, context: Context, rate: float) -> None:
        self.rate = number("rate", rate, 0, 1, above=True)
        self.values = np.zeros((len(context.seeds), context.task.n_prompts))

    def at(self, rollouts: Rollouts) -> Array:
        return rollouts.mask * self.values[..., None, None, None]

    def learn(self, rollouts: Rollouts, batch: Batch) -> None:
        self.values += self.rate * (batch.rewards.mean((-2, -1)) - self.values)

    def learn_expected(self, task: Task, policy: Policy, responses: int) -> None:
        self.values += self.rate * (expected_reward(task, policy) - self.values)

    def frozen(self, index: int) -> Advantage:
        return Reward(lambda task, policy: self.values[index].copy())


class StateCritic(Critic):
    """One number per state. A visited state moves by `rate` towards the mean of its λ-returns."""

    def __init__(self, context: Context, advantage: Gae, rate: float) -> None:
        self.advantage, self.rate = advantage, number("critic_rate", rate, 0, 1, above=True)
        self.values = np.zeros((len(context.seeds), context.task.n_prompts, context.task.language.n_states))

    def _cells(self, rollouts: Rollouts) -> Array:
        first = np.arange(0, self.values.size, self.values[0].size).reshape(-1, 1, 1, 1, 1)
        return first + rollouts.edges // rollouts.task.language.vocab

    def at(self, rollouts: Rollouts) -> Array:
        return np.where(rollouts.mask, self.values.take(self._cells(rollouts)), 0.0)

    def learn(self, rollouts: Rollouts, batch: Batch) -> None:
        # A λ-return less the value is the advantage itself.
        cells, errors = self._cells(rollouts)[rollouts.mask], self.advantage(batch)[rollouts.mask]
        np.add.at(self.values.reshape(-1), cells, self.rate * divide(errors, np.bincount(cells)[cells]))

    def learn_expected(self, task: Task, policy: Policy, responses: int) -> None:
        language, lam, values = task.language, self.advantage.lam, self.values[0]
        final = task.over_outcomes(task.outcomes)
        ahead = (1 - lam) * passes.on_edges(language, np.concatenate([values, final], axis=1))
        paid = ahead if task.mean_edge_rewards is None else ahead + task.mean_edge_rewards
        returns = passes.backward(language, lam * policy.probs, final, row_sums(policy.probs * paid))
        visited = 1 - (1 - passes.forward(language, policy.probs)[:, : language.n_states]) ** responses
        values += self.rate * visited * (returns[:, : language.n_states] - values)

    def frozen(self, index: int) -> Advantage:
        return replace(self.advantage, critic=lambda task, policy: self.values[index].copy())
