"""Policies known in closed form: the KL-regularised optimum π*, and best-of-n."""

from typing import NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, log_softmax
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import listing
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, number, whole

SMALLEST_BETA = 1e-9


class Optimum(NamedTuple):
    """π* over every response, (prompt, response), and each prompt's log Z."""

    logprobs: Array
    log_z: Array

    @property
    def z(self) -> Array:
        """Z = Σ_y π_ref(y)·exp(r(y)/β). It overflows for β below about r/700, where `log_z` does not."""
        return np.exp(self.log_z)


def response_logprobs(task: Task, policy: Policy | Array | None = None) -> Array:
    """log π(y) for every response of `task.responses()`, (prompt, response)."""
    return listing(task).gather(task.policy(policy).logprobs).sum(-1)


def _tilted(task: Task, beta: float) -> tuple[PerEdge, Array]:
    """π*'s logits and log Z, by one backward pass."""
    beta = number("beta", beta, SMALLEST_BETA)
    logits = task.reference.logprobs
    if task.edge_rewards is not None:
        logits = logits + task.edge_rewards / beta
    final = task.over_outcomes(task.outcomes)
    # With the best reward at 0, the responses that π* keeps lose no digits to 1/β.
    best = final.max(-1, keepdims=True)
    values = passes.log_backward(task.language, logits, (final - best) / beta)
    return logits + passes.on_edges(task.language, values), values[:, 0] + best[:, 0] / beta


def optimal_policy(task: Task, beta: float) -> Policy:
    """π* ∝ π_ref·exp(r/β), which maximises E[r] − β·KL(π ‖ π_ref), as a table. Works at any length."""
    return Policy.from_logprobs(log_softmax(_tilted(task, beta)[0]))


def optimal_logprobs(task: Task, beta: float) -> Optimum:
    """log π*(y) for every response, and log Z."""
    logits, log_z = _tilted(task, beta)
    return Optimum(response_logprobs(task, Policy(logits)), log_z)


def best_of_n_logprobs(task: Task, n: int, policy: Policy | Array | None = None) -> Array:
    """The log-probability that each response is the best of n drawn from `policy`, (prompt, response).

    Responses of equal reward share their chance in proportion to their probability.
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
