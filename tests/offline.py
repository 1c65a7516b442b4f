"""The data set behind an offline preference method."""

import math

import numpy as np

from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, whole
from rl4llm.methods.catalogue import recipe
from rl4llm.methods.cohort import Cohort
from rl4llm.methods.loop import MAX_TOKENS
from rl4llm.methods.method import Context
from rl4llm.methods.preference import Preference
from rl4llm.tasks.catalogue import make_task


def offline_pairs(method: str, task: str | Task = "default", seed: int = 0) -> Rollouts:
    """The pairs that a method such as `dpo(pairs=2000)` trains on, as (prompt, pair, 2), winner first."""
    task = make_task(task)
    built = recipe(method).build(Context(task, [whole("seed", seed, 0)], 2), {}, {})
    if not isinstance(built, Preference) or built.pairs is None:
        raise UsageError(f"{method} has no fixed data set: name one such as dpo(pairs=2000)")
    if 2 * built.pairs * task.n_prompts * task.language.length > MAX_TOKENS:
        raise TooLargeError(f"these pairs hold more than {MAX_TOKENS:,} tokens, too many to list: use fewer")
    cohort = Cohort(task, 1)
    blocks = [built.collect(cohort, [], k).rollouts[0] for k in range(math.ceil(built.pairs / built.batch))]
    fields = zip(*(block.fields for block in blocks), strict=True)
    return Rollouts(task, *(np.concatenate(field, axis=1)[:, : built.pairs] for field in fields))
