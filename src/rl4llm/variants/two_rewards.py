"""Two rewards at once, for estimators that treat them apart."""

from dataclasses import replace

import numpy as np

from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.toy_language import eos_testbed

BREVITY_BONUS = 0.25


def two_rewards_task(base: Task | None = None) -> Task:
    """`base` (the eos testbed) with a second reward: 0.25 for using at most half of the length."""
    base = base or eos_testbed()
    if base.edge_rewards is not None:
        raise UsageError(f"reward parts are paid at the end, and {base.name} pays along the way")
    brief = base.language.ending_lengths <= base.language.length / 2
    parts = np.stack(np.broadcast_arrays(base.outcomes, BREVITY_BONUS * brief[:, None]), axis=-1)
    return replace(base, name="two-rewards", outcomes=parts.sum(-1), parts=parts)
