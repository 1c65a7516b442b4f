"""Baselines and critics that need the policy. Each maps (task, policy) to one number per prompt or state.

The best constant baseline is b* = E[r·‖s‖²]/E[‖s‖²] (Greensmith et al. 2004). In shared parameters ‖s‖² is a
sum of what each token adds, ‖s_t‖² + 2·Σ_{k < t} ⟨s_k, s_t⟩. The second part is 0 in a table.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerState, divide, dots, row_sums
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.metrics import action_values, node_values

Baseline: TypeAlias = Callable[[Task, Policy], Array]


def parameter_optimal(task: Task, policy: Policy) -> Array:
    """E[r·‖s‖²]/E[‖s‖²] for each prompt, with s the score in the parameters (Greensmith et al. 2004)."""
    language = task.language
    reach, values = passes.forward(language, policy.probs), node_values(task, policy)
    flows, along = passes.flows(language, policy, reach), task.edge_rewards
    # E[the reward so far·1(edge)], and the mean of the rest given the edge.
    earned, ahead = np.zeros(flows.shape), passes.on_edges(language, values)
    if along is not None:
        so_far = passes.forward(language, policy.probs, language.per_move(flows) * along)
        earned, ahead = passes.flows(language, policy, so_far), ahead + task.mean_edge_rewards
    energy, *paid = policy.added_squares(language, [flows] if along is None else [flows, earned], along)
    return divide(dots(energy, ahead) + sum(each.sum((1, 2)) for each in paid), energy.sum((1, 2)))


def state_value(task: Task, policy: Policy) -> PerState:
    """V(state)."""
    return node_values(task, policy)[:, : task.language.n_states]


def state_optimal(task: Task, policy: Policy) -> PerState:
    """E[Q·‖s_t‖² | state]/E[‖s_t‖² | state]."""
    weights = policy.probs * policy.score_norms
    return divide(row_sums(weights * action_values(task, node_values(task, policy))), row_sums(weights))


def prompt_value(task: Task, policy: Policy) -> Array:
    """E[r]."""
    return node_values(task, policy)[:, 0]


def prompt_optimal(task: Task, policy: Policy) -> Array:
    """E[r·‖s‖²]/E[‖s‖²], with s the score in the logits."""
    language = task.language
    reach = passes.forward(language, policy.probs)
    if task.edge_rewards is None:
        energy = passes.score_energy(language, policy, reach)
        return divide(dots(energy, task.over_outcomes(task.outcomes)), energy.sum(-1))
    flows = passes.flows(language, policy, reach)
    earned = passes.forward(language, policy.probs, language.per_move(flows) * task.edge_rewards)
    returns = passes.flows(language, policy, earned) + flows * action_values(task, node_values(task, policy))
    return divide(dots(returns, policy.score_norms), dots(flows, policy.score_norms))


def greedy_reward(task: Task, policy: Policy) -> Array:
    """The expected reward of the response that takes the likeliest token at each step."""
    greedy = np.full(policy.probs.shape, -np.inf)
    np.put(greedy, policy.likeliest, 0.0)
    return prompt_value(task, Policy.from_logprobs(greedy))


# These rise by as much as the final reward does.
SHIFTING = (state_value, state_optimal, prompt_value, prompt_optimal, parameter_optimal, greedy_reward)
