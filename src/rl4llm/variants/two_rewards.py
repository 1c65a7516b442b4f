"""Two rewards at once, for estimators that treat them apart."""

from dataclasses import replace

import numpy as np

from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.toy_language import eos_testbed

BREVITY_BONUS = 0.25


def two_rewards_task(base: Task | None = None) -> Task:
    """A task with a second reward: 0.25 for using at most half the length.

    Args:
        base: a task that pays only at the end; by default `eos_testbed()`.

    Returns:
        The `Task`. An estimator can read its rewards apart, as `reward_parts`.
    """
    base = base or eos_testbed()
    if base.edge_rewards is not None:
        raise UsageError(f"reward parts are paid at the end, and {base.name} pays along the way")
    brief = base.language.ending_lengths <= base.language.length / 2
    parts = np.stack(np.broadcast_arrays(base.outcomes, BREVITY_BONUS * brief[:, None]), axis=-1)
    return replace(base, name="two-rewards", outcomes=parts.sum(-1), parts=parts)
