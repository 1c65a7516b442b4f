"""A log-linear policy on (position, token) indicators, so that similar responses share parameters."""

from dataclasses import replace

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import LOG_ZERO
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.toy_language import default_testbed


def loglinear_task(base: Task | None = None, *, share_prompts: bool = False) -> Task:
    """A task under a log-linear policy on (position, token) indicators, so that responses share parameters.

    π(y) ∝ exp(Σ_t θ[t, y_t]) is one softmax per position, so the maximum-likelihood fit is the reference's
    marginal at each position. That fit is the new task's reference.

    Args:
        base: the task that it is made from; by default `default_testbed()`.
        share_prompts: each prompt starts from its own fit, and all train one table of offsets. What is learnt
            on one prompt then moves the others: see `Task.holding_out`.

    Returns:
        The `Task`.
    """
    base = base or default_testbed()
    language = base.language
    flows = passes.flows(language, base.reference, passes.forward(language, base.reference.probs))
    marginals = np.add.reduceat(flows, language.layer_offsets[:-1], axis=1)
    fit = np.log(marginals, out=np.full(marginals.shape, LOG_ZERO), where=marginals > 0)
    if share_prompts:
        shared = Policy(np.zeros_like(fit[:1]), language.positions, base=fit[:, language.positions])
        return replace(base, name="loglinear-shared", reference=shared)
    return replace(base, name="loglinear", reference=Policy(fit, language.positions))
