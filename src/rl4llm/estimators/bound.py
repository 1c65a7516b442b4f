"""An estimator together with the task and policies that supply its inputs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, row_sums
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import Rollouts, sample
from rl4llm.core.task import Task
from rl4llm.estimators.aggregations import Finished
from rl4llm.estimators.batch import POLICIES, Batch, Pool
from rl4llm.estimators.control import Learned, Table, check_sampler, on_task
from rl4llm.estimators.edges import Edges
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.learner import Learner
from rl4llm.usercode.state import untouched

# What `control=learned` learns from where the policy stands still: at most so many responses and tokens, and
# about so many seconds of users' code. They come in batches of this many groups of each prompt.
_RESPONSES, _TOKENS, _SECONDS, _GROUPS = 65_536, 2_000_000, 5.0, 64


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

    def settled(self, size: int) -> "BoundEstimator":
        """The same ĝ with all that depends on the task and the policies made concrete, for the exact engine.

        What a large batch contributes becomes constants, a table gets the task's range of rewards, and
        `control=learned` becomes the table that is learned from many groups of these policies.
        """
        estimator = self.estimator.on_task(self.task, self.policies, size)
        if estimator.sees_groups:
            estimator = self._within_the_group(estimator, size)
        if estimator.mask_truncated and not isinstance(estimator.aggregation, Finished):
            estimator = self._with_masked_shares(estimator.simplified(self.task))
        if estimator.control is not None:
            check_sampler(self.task, self.policies)
        if isinstance(estimator.control, Learned):
            with untouched(*estimator.structure.code):
                estimator = replace(estimator, control=replace(self, estimator=estimator)._learned(size))
        elif isinstance(table := estimator.control, Table) and table.low is None:
            estimator = replace(estimator, control=on_task(table, self.task))
        return self if estimator is self.estimator else replace(self, estimator=estimator)

    def _within_the_group(self, estimator: Estimator, size: int) -> Estimator:
        """With an advantage that reads no other groups, where there is one that gives the same."""
        own = estimator.advantage.structure
        advantage = own.alone if estimator.groups_per_batch == 1 else None
        if estimator.groups_per_batch == math.inf and own.in_the_limit and not estimator.whole_loss:
            advantage = own.in_the_limit(self.penalised, self.policies, size)
        if advantage is None:
            return estimator.in_drawn_batch()
        return replace(estimator, advantage=advantage, settled_batch=True)

    def _with_masked_shares(self, estimator: Estimator) -> Estimator:
        """With the mask as part of each response's own share, where no group can change the normaliser."""
        language, aggregation = self.task.language, estimator.aggregation
        if language.eos is None:
            return replace(estimator, mask_truncated=False)
        if not estimator.pooled:
            return replace(estimator, aggregation=Finished(aggregation))
        structure, limit = aggregation.structure, estimator.groups_per_batch == math.inf
        if estimator.whiten or estimator.dynamic or structure.reads_group or structure.by_rows or not limit:
            return estimator
        endings = passes.forward(language, self.policies.sampler.probs)[:, language.n_states :]
        trained = language.ending_lengths * (language.endings[1] == language.eos)
        length, none = np.array([self.task.prompt_weights @ endings @ trained]), np.zeros(1)
        factor = aggregation.pooled_share(length, Pool(np.ones(1), length, none, none, none, limit=True))
        return replace(estimator, aggregation=Finished(aggregation, factor.item()), settled_batch=True)

    def _learned(self, size: int) -> Table:
        task, estimator, rng = self.task, self.estimator, np.random.default_rng(0)
        assert isinstance(estimator.control, Learned)
        learner = Learner(replace(estimator, control=replace(estimator.control, decay=1.0)), size)
        each = size * (1 + estimator.others_shown)
        groups = min(_RESPONSES // size, _TOKENS // (each * task.language.length))
        if seconds := estimator.structure.seconds_per_group * (1 + estimator.others_shown):
            groups = min(groups, int(_SECONDS / seconds))
        groups = max(groups // task.n_prompts, 8)
        for chunk in np.array_split(np.arange(groups), -(-groups // _GROUPS)):
            batch = self.batch(self.drawn(len(chunk), size, rng), self.drawn_outside(size, rng))
            learner.learn(batch, estimator.weigh(batch), task.prompt_weights[:, None, None, None] ** 2)
        return learner.table()

    def drawn(self, groups: int, size: int, rng: np.random.Generator) -> Rollouts:
        """Groups as the sampler draws them, each a batch of its own: (prompt, group, 1, member)."""
        prompts = np.arange(self.task.n_prompts)[:, None, None, None]
        return sample(
            self.task, self.policies.sampler, np.tile(prompts, (1, groups, 1, size)), rng, self.policies.draw
        )

    def drawn_outside(self, size: int, rng: np.random.Generator) -> Any:
        """One draw of the rest of the batch, for all of `drawn`'s groups; None if it has no effect."""
        estimator, task = self.estimator.in_drawn_batch(), self.task
        if not estimator.spans_batch or estimator.groups_per_batch == 1:
            return None
        prompts = rng.choice(task.n_prompts, int(estimator.groups_per_batch) - 1, p=task.prompt_weights)
        prompts = prompts[None, None, :, None].repeat(size, -1)
        others = sample(task, self.policies.sampler, prompts, rng, self.policies.draw)
        return estimator.pool(self.batch(others))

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
