"""Exact figures of a policy on a task, at any length: its reward, entropy, length, KL and true gradient."""

from typing import TypeAlias

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerEnding, PerNode, PerState, dots, row_sums
from rl4llm.core.language import Language
from rl4llm.core.optimum import optimal_policy, response_logprobs
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import listing
from rl4llm.core.tally import tallied
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, number, whole

__all__ = [
    "entropy",
    "expected_reward",
    "kl",
    "kl_to_optimal",
    "kl_to_ref",
    "mean_length",
    "no_signal_rate",
    "pass_at_k",
    "prefix_values",
    "true_gradient",
]

PolicyLike: TypeAlias = Policy | Array | None


def _per_response(task: Task, policy: PolicyLike) -> Array | None:
    if policy is None or isinstance(policy, Policy) or np.ndim(policy) != 2:
        return None
    task.language.check_plain()
    if policy.shape != (task.n_prompts, task.language.n_responses):
        raise UsageError(f"log-probabilities of shape {policy.shape} are not one per prompt and response")
    return policy


def _flows(task: Task, policy: PolicyLike) -> PerEdge:
    """The chance that a response uses each edge."""
    if (logprobs := _per_response(task, policy)) is not None:
        return listing(task).scatter(np.exp(logprobs)[..., None])
    policy = task.policy(policy)
    return passes.flows(task.language, policy, passes.forward(task.language, policy.probs))


def _ending_chances(task: Task, policy: PolicyLike) -> PerEnding:
    if _per_response(task, policy) is not None:
        return _flows(task, policy)[:, *task.language.endings]
    return passes.forward(task.language, task.policy(policy).probs)[:, task.language.n_states :]


def expected_reward(task: Task, policy: PolicyLike = None) -> Array:
    """The expected reward of a response, E[r].

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.

    Returns:
        One value for each prompt, (prompt,).
    """
    reward = dots(_ending_chances(task, policy), task.over_outcomes(task.outcomes))
    along = task.mean_edge_rewards
    return reward if along is None else reward + dots(_flows(task, policy), along)


def mean_length(task: Task, policy: PolicyLike = None) -> Array:
    """The expected length of a response in the policy's own tokens, the end token included.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.

    Returns:
        One value for each prompt, (prompt,).
    """
    return _ending_chances(task, policy) @ task.language.ending_lengths


def entropy(task: Task, policy: PolicyLike = None) -> Array:
    """The entropy of all that the policy writes, in nats. The environment's chances add nothing.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.

    Returns:
        One value for each prompt, (prompt,).
    """
    if (logprobs := _per_response(task, policy)) is not None:
        return -dots(np.exp(logprobs), logprobs)
    return -dots(_flows(task, policy), task.policy(policy).logprobs)


def kl(task: Task, policy: PolicyLike, other: PolicyLike) -> Array:
    """KL(policy ‖ other) of the whole response, in nats.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.
        other: the policy that it is measured against, in any of those forms.

    Returns:
        One value for each prompt, (prompt,).
    """
    listed = [_per_response(task, side) for side in (policy, other)]
    if all(logprobs is None for logprobs in listed):
        gap = task.policy(policy).logprobs - task.policy(other).logprobs
        return np.maximum(dots(_flows(task, policy), gap), 0.0)
    left, right = (
        response_logprobs(task, side) if logprobs is None else logprobs
        for side, logprobs in zip((policy, other), listed, strict=True)
    )
    return np.maximum(dots(np.exp(left), left - right), 0.0)


def kl_to_ref(task: Task, policy: PolicyLike) -> Array:
    """KL(π ‖ π_ref) of the whole response, in nats.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.

    Returns:
        One value for each prompt, (prompt,).
    """
    return kl(task, policy, None)


def kl_to_optimal(task: Task, policy: PolicyLike, beta: float) -> Array:
    """KL(π ‖ π*) of the whole response, in nats, with π* that of `optimal_policy`.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.
        beta: the weight of the KL term that defines π*.

    Returns:
        One value for each prompt, (prompt,).
    """
    return kl(task, policy, optimal_policy(task, beta))


def reward_distribution(task: Task, policy: PolicyLike = None) -> tuple[Array, Array]:
    """Rewards and their chances, each (prompt, case); a reward may stand in several cases."""
    if task.edge_rewards is None:
        chances = _ending_chances(task, policy)[..., None] * (1.0 if task.chances is None else task.chances)
        return task.outcomes.reshape(task.n_prompts, -1), chances.reshape(task.n_prompts, -1)
    if (tally := tallied(task)) is not None:
        return reward_distribution(tally.task, tally.policy(task.policy(policy)))
    every = listing(task, outcomes=True)
    return every.rewards, every.probs(task.policy(policy))


def pass_at_k(task: Task, policy: PolicyLike, k: int) -> Array:
    """The chance that at least one of k independent responses is right.

    Args:
        task: one whose rewards are 0 or 1, before any scale or offset.
        policy: a `Policy`, its logits of shape (prompt, state, token), the log-probabilities of every
            response as (prompt, response), or None for the reference.
        k: how many responses are drawn.

    Returns:
        One value for each prompt, (prompt,).
    """
    task = task.unshifted or task
    tally = None if task.edge_rewards is None else tallied(task)
    at_end = task if tally is None else tally.task
    if at_end.edge_rewards is not None or not np.isin(at_end.outcomes, (0, 1)).all():
        raise UsageError(f"pass@k needs rewards of 0 or 1, and {task.name} has others: use expected_reward")
    with np.errstate(divide="ignore"):
        return -np.expm1(whole("k", k, 1) * np.log1p(-expected_reward(task, policy).clip(0, 1)))


def no_signal_rate(task: Task, policy: PolicyLike, group_size: int) -> Array:
    """The chance that all of a group's rewards are equal, so that GRPO and its kin learn nothing from it.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), or None for the reference.
        group_size: the responses in a group.

    Returns:
        One value for each prompt, (prompt,).
    """
    size = whole("group_size", group_size, 1)
    return np.array(
        [
            (np.bincount(np.unique(rewards, return_inverse=True)[1], chances) ** size).sum()
            for rewards, chances in zip(*reward_distribution(task, policy), strict=True)
        ]
    )


def node_values(task: Task, policy: Policy) -> PerNode:
    """The expected reward still to come at each state and ending."""
    along = task.mean_edge_rewards
    paid = None if along is None else row_sums(policy.probs * along)
    return passes.backward(task.language, policy.probs, task.over_outcomes(task.outcomes), paid)


def action_values(task: Task, values: PerNode) -> PerEdge:
    """Q(state, token), from `node_values`."""
    ahead = passes.on_edges(task.language, values)
    return ahead if task.mean_edge_rewards is None else ahead + task.mean_edge_rewards


def prefix_values(task: Task, policy: Policy | Array | None = None) -> PerState:
    """V(state): the expected reward still to come, which is what a perfect critic gives.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), or None for the reference.

    Returns:
        (prompt, state). State 0 is the start, and the others follow by position.
    """
    return node_values(task, task.policy(policy))[:, : task.language.n_states]


def true_gradient(
    task: Task, policy: Policy | Array | None = None, *, beta: float = 0.0, entropy_bonus: float = 0.0
) -> Array:
    """Each prompt's gradient of E[r] − β·KL(π ‖ π_ref) + entropy_bonus·H(π), in the policy's parameters.

    Args:
        task: as `make_task` gives it.
        policy: a `Policy`, its logits of shape (prompt, state, token), or None for the reference.
        beta: the weight of the KL to the reference.
        entropy_bonus: the weight of the whole response's entropy.

    Returns:
        (prompt, row, token), in the layout of `policy.params`. A table has one row for each state.
    """
    policy, language = task.policy(policy), task.language
    reach = passes.forward(language, policy.probs)
    parts = [passes.gradient(language, policy, reach, task.over_outcomes(task.outcomes))]
    along = [] if task.mean_edge_rewards is None else [task.mean_edge_rewards]
    if number("beta", beta, 0):
        along.append(-beta * (policy.logprobs - task.reference.logprobs))
    if number("entropy_bonus", entropy_bonus):
        along.append(-entropy_bonus * policy.logprobs)
    if not along:
        return policy.pullback(parts[0])
    parts += [summed_gradient(task, policy, reach, paid) for paid in along]
    total = np.sum(parts, axis=0)
    # At an optimum the parts cancel, and what is left of them is rounding.
    total[dots(total, total) <= 1e-20 * sum(dots(part, part) for part in parts)] = 0.0
    return policy.pullback(total)


def summed_gradient(task: Task, policy: Policy, reach: PerNode, paid: PerEdge) -> PerEdge:
    """∇ E[Σ_t paid(state_t, token_t)] in the logits, with `paid` held fixed."""
    language = task.language
    nothing = np.zeros((task.n_prompts, len(language.ending_lengths)))
    values = passes.backward(language, policy.probs, nothing, row_sums(policy.probs * paid))
    worth = paid + passes.on_edges(language, values)
    gain = worth - worth.take(policy.likeliest)[..., None]
    gain[np.abs(gain) <= 1e-14 * np.abs(worth)] = 0.0
    return policy.score(passes.flows(language, policy, reach) * gain)


# Of a log-probability, as a share of its size, after a softmax and a pass over the graph.
_ROUNDING = 4 * np.finfo(float).eps
# A figure is kept if its rounding error is under this share of it, which leaves the three digits of a table.
_KEPT = 1e-3


def divergence(language: Language, policy: Policy, other: Policy) -> Array:
    """KL(policy ‖ other) of the whole response, (prompt,); 0 where rounding would reach its third digit.

    With d = log q − log p, a state's KL is Σ p·(e^d − 1 − d), since Σ p·e^d = Σ p. No term is negative, so
    nothing cancels, and an error δ in d moves a term by at most about |q − p|·δ + p·δ².
    """
    p, q, gap = policy.probs, other.probs, other.logprobs - policy.logprobs
    small = np.clip(gap, -1.0, 1.0)
    series = small**2 / 2 * (1 + small / 3 * (1 + small / 4))
    near = np.where(np.abs(small) < 1e-3, series, np.expm1(small) - small)
    terms = np.where(gap == small, p * near, q - p - p * gap)
    error = _ROUNDING * np.minimum(np.abs(policy.logprobs) + np.abs(other.logprobs), 1500.0)
    reach = passes.forward(language, p)[:, : language.n_states]
    total, bound = (dots(reach, row_sums(each)) for each in (terms, (np.abs(q - p) + p * error) * error))
    return np.where(bound < _KEPT * total, total, 0.0)
