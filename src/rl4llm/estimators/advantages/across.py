"""Advantages that read the other groups of the batch, and what each becomes in a large one."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.estimators.advantages.base import Advantage, GroupAdvantage, Structure, by_counts
from rl4llm.estimators.advantages.group import Centred, Reward, over_others
from rl4llm.estimators.advantages.stepwise import reward_steps
from rl4llm.estimators.batch import Batch, Group


@dataclass(frozen=True)
class Shrunk(GroupAdvantage):
    """A = r − (1 − share)·(the others' mean) − share·level."""

    share: float
    level: float

    @property
    def structure(self) -> Structure:
        return by_counts(group_free=self.share == 1, sums=frozenset({(1, 0)}), linear=self._linear)

    def _linear(self, size: int) -> tuple[float, float]:
        return 1.0, (1 - self.share) / max(size - 1, 1)

    def values(self, task: Task, policy: Policy) -> Array:
        return np.broadcast_to(self.share * self.level, policy.probs.shape[:2])

    def of_group(self, group: Group) -> Array:
        apart = group.centred * (group.size / max(group.size - 1, 1))
        return (1 - self.share) * apart + self.share * (group.rewards - self.level)


@dataclass(frozen=True)
class OtherPrompts(Advantage):
    """A = r − the mean reward of the batch's other groups, or r where there are none (arXiv:2511.03710)."""

    @property
    def structure(self) -> Structure:
        return Structure(frozenset(), across_groups=True, in_the_limit=self._limit, alone=Reward())

    def __call__(self, batch: Batch) -> Array:
        return (batch.rewards - _among_others(batch.rewards.mean(-1, keepdims=True)))[..., None]

    def _limit(self, task: Task, policies: Policies, size: int) -> Advantage:
        return Shrunk(1.0, float(task.prompt_weights @ _reward_moments(task, policies.sampler)[0]))


@dataclass(frozen=True)
class JamesStein(Advantage):
    """A = r − (1 − λ)·(the mean of the group's others) − λ·(the mean of the other groups) (arXiv:2511.03710).

    For a batch of n groups, λ = (n − 1)/n·v/(v + s). Over the other groups, v is the mean of the squared
    standard error of a group's mean reward, and s is the variance of those means.
    """

    @property
    def structure(self) -> Structure:
        alone = Centred(leave_one_out=True)
        return Structure(frozenset(), across_groups=True, in_the_limit=self._limit, alone=alone)

    @property
    def min_group(self) -> int:
        return 2

    def __call__(self, batch: Batch) -> Array:
        group, (count, size) = batch.group, batch.rewards.shape[-2:]
        # Measured from the batch's lowest, equal rewards give exactly 0.
        above = batch.rewards - batch.rewards.min((-2, -1), keepdims=True)
        means = above.mean(-1, keepdims=True)
        level, errors = _among_others(means), _among_others(group.mean(group.centred**2) / (size - 1))
        spread = np.maximum(_among_others(means**2) - level**2, 0.0)
        share = (count - 1) / count * divide(errors, errors + spread)
        return ((1 - share) * group.centred * (size / (size - 1)) + share * (above - level))[..., None]

    def _limit(self, task: Task, policies: Policies, size: int) -> Advantage | None:
        if policies.draw != "independent":
            return None  # The spread of a group's mean then depends on more than the rewards' variance.
        weights, (means, variances) = task.prompt_weights, _reward_moments(task, policies.sampler)
        level, errors = weights @ means, weights @ variances / size
        return Shrunk(float(divide(errors, 2 * errors + weights @ (means - level) ** 2)), float(level))


def _among_others(values: Array) -> Array:
    """The mean over the other groups of values of shape (..., group, 1)."""
    return over_others(values[..., 0])[..., None] / max(values.shape[-2] - 1, 1)


def _reward_moments(task: Task, policy: Policy) -> tuple[Array, Array]:
    """The mean and the variance of each prompt's total reward."""
    language, (steps, means) = task.language, reward_steps(task, policy)
    reach = passes.forward(language, policy.probs)
    luck = task.over_outcomes((task.outcomes - task.over_outcomes(task.outcomes)[..., None]) ** 2)
    flows = language.with_chances(passes.flows(language, policy, reach))
    return means, dots(flows, steps**2) + dots(reach[:, language.n_states :], luck)
