"""Policies known in closed form: the KL-regularised optimum π*, and best-of-n."""

from typing import NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, log_softmax, row_sums
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import listing
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, number, whole

SMALLEST_BETA = 1e-9


class Optimum(NamedTuple):
    """π* as a distribution over whole responses.

    Attributes:
        logprobs: log π*(y) for every response of `task.responses()`, (prompt, response).
        log_z: log Σ_y π_ref(y)·exp(r(y)/β), (prompt,).
    """

    logprobs: Array
    log_z: Array

    @property
    def z(self) -> Array:
        """Z = Σ_y π_ref(y)·exp(r(y)/β). It overflows for β below about r/700, where `log_z` does not."""
        return np.exp(self.log_z)


def response_logprobs(task: Task, policy: Policy | Array | None = None) -> Array:
    """The log-probability of every response.

    Args:
        task: one without turns, of at most 400,000 responses.
        policy: a `Policy`, its logits of shape (prompt, state, token), or None for the reference.

    Returns:
        log π(y) in the order of `task.responses()`, (prompt, response).
    """
    task.language.check_plain()
    return listing(task).gather(task.policy(policy).logprobs).sum(-1)


def _tilted(task: Task, beta: float) -> tuple[PerEdge, Array]:
    """π*'s logits and log Z, by one backward pass."""
    beta = number("beta", beta, SMALLEST_BETA)
    if not task.optimum_is_tilted:
        return _soft_bellman(task, beta)
    logits = task.reference.logprobs
    if task.edge_rewards is not None:
        logits = logits + task.edge_rewards / beta
    final = task.over_outcomes(task.outcomes)
    # With the best reward at 0, the responses that π* keeps lose no digits to 1/β.
    best = final.max(-1, keepdims=True)
    values = passes.log_backward(task.language, logits, (final - best) / beta)
    return logits + passes.on_edges(task.language, values), values[:, 0] + best[:, 0] / beta


def _soft_bellman(task: Task, beta: float) -> tuple[PerEdge, Array]:
    """π*'s logits and V(start)/β where the policy cannot choose what happens:

        Q(s, a) = E[r + V(s′) | s, a],   V(s) = β·log Σ_a π_ref(a | s)·exp(Q(s, a)/β).

    The mean over the environment stands outside the exponential. Inside it, π* would count on being lucky.
    Under a hidden prompt that mean is also over the prompts, given the history.
    """
    language, reference, final = task.language, task.reference.logprobs, task.over_outcomes(task.outcomes)
    best, belief = final.max(), _belief(task) if task.hidden_prompt else None
    values = np.concatenate([np.zeros(reference.shape[:2]), final - best], axis=1)
    logits, prompts = np.empty(reference.shape), np.arange(task.n_prompts)[:, None, None]
    for layer in reversed(language.layers):
        worth = values[prompts, language.successors[:, layer]]
        if task.edge_rewards is not None:
            worth = worth + task.edge_rewards[:, layer]
        if language.chances is not None:
            worth = row_sums((worth * language.chances[:, layer]).reshape(*logits[:, layer].shape, -1))
        if belief is not None:
            worth = (belief[:, layer, None] * worth).sum(0, keepdims=True)
        top = np.where(reference[:, layer] > LOG_ZERO / 2, worth, -np.inf).max(-1, keepdims=True)
        logits[:, layer] = reference[:, layer] + np.minimum(worth - top, 0.0) / beta
        values[:, layer] = top[..., 0] + beta * np.logaddexp.reduce(logits[:, layer], axis=-1)
    return logits, (values[:, 0] + best) / beta


def _belief(task: Task) -> Array:
    """The chance of each prompt given a state. A state holds the whole history, so no policy changes it."""
    language = task.language
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = passes.log_forward(language, np.zeros(task.reference.probs.shape))[:, : language.n_states]
        logs += np.log(task.prompt_weights)[:, None]
        return np.nan_to_num(np.exp(logs - np.logaddexp.reduce(logs, axis=0)))


def optimal_policy(task: Task, beta: float) -> Policy:
    """π*, which maximises E[r] − β·KL(π ‖ π_ref). Works at any length.

    Without chance along the way π* ∝ π_ref·exp(r/β). With it, π* is the best that the policy can do while the
    environment's chances stay as they are, since the tilted reference would count on being lucky:

        Q(s, a) = E[r + V(s′) | s, a],    V(s) = β·log Σ_a π_ref(a | s)·exp(Q(s, a)/β)

    Under a hidden prompt the mean is also over the secret, given the history. π* is then one policy, the best
    on average and not for each prompt.

    Args:
        task: as `make_task` gives it.
        beta: the weight of the KL term, at least 1e-9.

    Returns:
        A `Policy` with one softmax for each state.
    """
    logprobs = log_softmax(_tilted(task, beta)[0])
    if task.hidden_prompt:
        return Policy(logprobs[:1], base=np.zeros(logprobs.shape))
    return Policy.from_logprobs(logprobs)


def optimal_logprobs(task: Task, beta: float) -> Optimum:
    """log π*(y) for every response, and log Z.

    Args:
        task: one without turns, of at most 400,000 responses.
        beta: the weight of the KL term, at least 1e-9.

    Returns:
        An `Optimum`: `.logprobs` of shape (prompt, response), and `.log_z` and `.z` of shape (prompt,).
    """
    logits, log_z = _tilted(task, beta)
    return Optimum(response_logprobs(task, Policy(logits)), log_z)


def best_of_n_logprobs(task: Task, n: int, policy: Policy | Array | None = None) -> Array:
    """The log-probability that each response is the best of n independent draws.

    Responses of equal reward share their chance in proportion to their probability.

    Args:
        task: one without turns or random rewards, of at most 400,000 responses.
        n: how many are drawn.
        policy: what draws them: a `Policy`, its logits of shape (prompt, state, token), or None for the
            reference.

    Returns:
        (prompt, response), in the order of `task.responses()`.
    """
    n = whole("n", n, 1)
    if task.chances is not None:
        raise UsageError(f"best-of-n ranks responses by reward, and {task.name}'s rewards are random")
    logprobs = response_logprobs(task, policy)
    for row, rewards in zip(logprobs, listing(task).rewards, strict=True):
        levels, level = np.unique(rewards, return_inverse=True)
        mass = np.full(len(levels), -np.inf)
        np.logaddexp.at(mass, level, row)
        upto = np.logaddexp.accumulate(mass)
        # F^n − F₋^n = F^n·(1 − (1 − share)^n), with share = mass/F; the bracket tends to n·share.
        log_share = mass - upto
        with np.errstate(divide="ignore"):
            bracket = np.log(-np.expm1(n * np.log1p(-np.exp(log_share)))) - log_share
        boost = (n - 1) * (upto - upto[-1]) + np.where(log_share < -100, np.log(n), bracket)
        row += boost[level]
    return np.maximum(logprobs, LOG_ZERO)
