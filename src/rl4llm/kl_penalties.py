"""The exact expected gradient and variance of each KL term, and which KL it really follows.

A "per-token" KL is Σ_state P(state)·KL(state) with the chance of reaching each state held fixed. It lacks
the part of the gradient that steers towards states where the policy is close to the reference.
"""

from dataclasses import dataclass

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.estimators.kl import KINDS
from rl4llm.estimators.resolver import EstimatorLike
from rl4llm.estimators.resolver import estimator as find_estimator
from rl4llm.exact.engine import moments
from rl4llm.metrics import summed_gradient

__all__ = ["KL_TERMS", "Penalty", "kl_gradients", "penalty"]

KL_TERMS = tuple(KINDS)


@dataclass(frozen=True, eq=False)
class Penalty:
    """One KL term at β = 1. Training moves against `gradient`.

    Attributes:
        gradient: its exact expectation, (prompt, row, token); None if float64 cannot hold the term.
        variance: the trace of its covariance for one group, per prompt; None where float64 cannot hold it.
        follows: the key of `kl_gradients` that `gradient` equals here, or None if it equals none.
        reason: why something is None.
    """

    kind: str
    gradient: Array | None
    variance: tuple[float | None, ...]
    follows: str | None
    reason: str | None = None


def kl_gradients(task: Task, policy: Policy | Array | None) -> dict[str, Array]:
    """The exact gradients that a KL term can follow.

    Args:
        task: the task, whose reference policy the KLs are taken against.
        policy: a `Policy`, its logits of shape (prompt, state, token), or None for the reference.

    Returns:
        Each KL's gradient by name, of shape (prompt, row, token).
    """
    policy, reference, language = task.policy(policy), task.reference, task.language
    reach, ref_reach = (passes.forward(language, each.probs) for each in (policy, reference))
    gap = policy.logprobs - reference.logprobs
    sequence = summed_gradient(task, policy, reach, gap)
    forward = -policy.score(reach[:, : language.n_states, None] * reference.probs)
    named = {
        "KL(π‖ref)": sequence,
        "KL(ref‖π)": -policy.score(passes.flows(language, reference, ref_reach)),
        "per-token KL(π‖ref)": policy.score(passes.flows(language, policy, reach) * gap),
        "per-token KL(ref‖π)": forward,
        "KL(π‖ref) − per-token KL(ref‖π)": sequence - forward,
        "nothing": np.zeros(gap.shape),
    }
    return {name: policy.pullback(gradient) for name, gradient in named.items()}


def penalty(
    task: Task,
    kind: str,
    policy: Policy | Array | None,
    *,
    estimator: EstimatorLike = "reinforce",
    group_size: int = 1,
) -> Penalty:
    """The KL term `kind` alone, with the task's reward set to 0.

    Args:
        task: the task, whose reference policy the KL is taken against.
        kind: one of `KL_TERMS`.
        policy: a `Policy`, its logits of shape (prompt, state, token), or None for the reference.
        estimator: supplies the aggregation of a term in the loss, and the baseline of a term in the reward.
        group_size: the responses in a group.

    Returns:
        The term's exact mean gradient and variance, and the KL that it follows.
    """
    chosen = find_estimator(estimator, kl=kind, beta=1.0)
    assert chosen.kl is not None
    found = moments(task.shifted(scale=0), chosen, group_size=group_size, at=policy, route="exact")
    variance = tuple(float(each) if np.isfinite(each) else None for each in found.variance)
    if not np.isfinite(found.mean).all():
        return Penalty(kind, None, variance, None, "the term itself is too large for float64")
    candidates = kl_gradients(task, policy)
    size = max(np.abs(gradient).max() for gradient in candidates.values())
    equal = [
        name for name, each in candidates.items() if np.abs(each + found.mean).max() <= 1e-9 * size + 1e-15
    ]
    # Near the reference, or on one token, several coincide; the name that holds in general then wins.
    usual = KINDS[chosen.kl.kind].follows
    follows = usual if usual in equal else next(iter(equal), None)
    reasons = ["the variance is too large for float64"] * (None in variance)
    reasons += ["it is the gradient of none of the KLs"] * (follows is None)
    return Penalty(kind, -found.mean, variance, follows, "; ".join(reasons) or None)
