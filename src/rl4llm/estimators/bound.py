"""An estimator together with the task and policies that supply its inputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, row_sums
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.estimators.batch import Batch, Pool
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.functions import Function


@dataclass(frozen=True, eq=False)
class Bound:
    """Turns rollouts into the batch that the estimator needs."""

    estimator: Estimator
    task: Task
    policies: Policies

    @cached_property
    def penalised(self) -> Task:
        """The task with a KL term in the reward taken off: what baselines and critics are fitted to."""
        if (kl := self.estimator.kl_in("reward")) is None:
            return self.task
        scorer = self.policies.old if kl.frozen else self.policies.current
        return self.task.paying(kl(scorer.logprobs - self.policies.reference.logprobs))

    @cached_property
    def values(self) -> Array | None:
        return self.estimator.advantage.values(self.penalised, self.policies.current)

    @cached_property
    def state_weights(self) -> PerEdge | None:
        return self.estimator.state_weights(self.policies.current.logprobs, self.policies.reference.logprobs)

    @cached_property
    def state_gradient(self) -> PerEdge | None:
        """What a visit to each state adds to the gradient of its logits, per unit of share."""
        current = self.policies.current
        return None if self.state_weights is None else current.score(current.probs * self.state_weights)

    def batch(self, rollouts: Rollouts, outside: Pool | None = None) -> Batch:
        """Rollouts of shape (..., group, member) as a batch. Only what the estimator reads is gathered."""
        estimator, task, policies = self.estimator, self.task, self.policies
        named = estimator.advantage.inputs if isinstance(estimator.advantage, Function) else ()
        tables = {"values": self.values}
        if estimator.kl or not policies.on_policy or any("logprobs" in name for name in named):
            tables |= {"logprobs": policies.current.logprobs, "ref_logprobs": policies.reference.logprobs}
        if not policies.on_policy:
            tables |= {"old_logprobs": policies.old.logprobs, "sampler_logprobs": policies.sampler.logprobs}
        if "entropies" in named:
            tables["entropies"] = policies.current.entropies
        if "sum_pi_squared" in named:
            tables["sum_pi_squared"] = row_sums(policies.current.probs**2)
        arrays = {name: rollouts.gather(table) for name, table in tables.items() if table is not None}
        if task.edge_rewards is not None:
            last = np.arange(task.language.length) == rollouts.lengths[..., None] - 1
            arrays["token_rewards"] = (
                rollouts.gather(task.edge_rewards) + last * rollouts.at_end(task.outcomes)[..., None]
            )
        if task.parts is not None:
            arrays["reward_parts"] = rollouts.at_end(task.parts)
        return Batch(rollouts.mask, rollouts.rewards, outside=outside, **arrays)
