"""An estimator together with the task and policies that supply its inputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, row_sums
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.estimators.batch import POLICIES, Batch
from rl4llm.estimators.edges import Edges
from rl4llm.estimators.estimator import Estimator


@dataclass(frozen=True, eq=False)
class BoundEstimator:
    """Turns rollouts into the batch that the estimator needs."""

    estimator: Estimator
    task: Task
    policies: Policies

    @cached_property
    def penalised(self) -> Task:
        """The task with a KL term in the reward taken off: what baselines and critics are fitted to."""
        kl = self.estimator.reward_kl
        return self.task if kl is None else self.task.paying(kl.costs(Edges(self.policies)))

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

    def batch(self, rollouts: Rollouts, outside: Any = None) -> Batch:
        """Rollouts of shape (..., group, member) as a batch. Only what the estimator reads is gathered."""
        task, policies, reads = self.task, self.policies, self.estimator.structure.reads
        tables = {"values": self.values}
        if "logprobs" in reads or not policies.on_policy:
            tables |= {"logprobs": policies.current.logprobs, "ref_logprobs": policies.reference.logprobs}
        if policies.old is not policies.current:
            tables["old_logprobs"] = policies.old.logprobs
        if policies.sampler is not policies.old:
            tables["sampler_logprobs"] = policies.sampler.logprobs
        if "entropies" in reads:
            tables["entropies"] = policies.current.entropies
        if "sum_pi_squared" in reads:
            tables["sum_pi_squared"] = row_sums(policies.current.probs**2)
        arrays = {name: rollouts.gather(table) for name, table in tables.items() if table is not None}
        if "tokens" in reads:
            arrays["tokens"] = rollouts.responses
        if "states" in reads:
            arrays["states"] = rollouts.states
        if task.language.turns is not None:
            arrays |= {"turns": rollouts.turns, "observations": rollouts.observations, "void": rollouts.void}
        if "distributions" in reads:
            arrays["distributions"] = self.distributions(rollouts)
        if task.edge_rewards is not None:
            arrays["token_rewards"] = rollouts.paid
        if task.parts is not None:
            arrays["reward_parts"] = rollouts.at_end(task.parts)
        return Batch(rollouts.mask, rollouts.rewards, eos=task.language.eos, outside=outside, **arrays)

    def distributions(self, rollouts: Rollouts) -> Array:
        """`Batch.distributions`. Padding has those of the first state."""
        vocab = self.task.language.vocab
        tables = (getattr(self.policies, name).logprobs.reshape(-1, vocab) for name in POLICIES)
        return np.stack([table.take(rollouts.edges // vocab, axis=0) for table in tables], axis=-2)
