"""The rest of a training step's batch, for estimators whose normalisers span one.

A step trains on one group per prompt. The other groups of the batch are drawn only for their statistics, so a
group's gradient is the one that the exact engine describes. They cost nothing, since a real trainer would
train on them too.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.estimator import LARGE_BATCH, Estimator
from rl4llm.methods.cohort import Streams, uniforms


@dataclass(frozen=True, eq=False)
class OtherGroups:
    """The N − 1 other groups of a batch of N, of prompts that are drawn by their frequency.

    Attributes:
        count: how many groups are drawn for each prompt.
    """

    estimator: Estimator
    task: Task
    count: int
    whole = True

    def chosen(self, stock: Rollouts, streams: Streams) -> Rollouts:
        """Those that the batch holds, out of groups of shape (seed, prompt, count, member)."""
        draws = uniforms(streams, (1, self.count))
        prompts = self.task.prompt_weights.cumsum()[:-1].searchsorted(draws, side="right")
        return stock[np.arange(len(streams))[:, None, None], prompts, np.arange(self.count)]

    def outside(self, others: Batch) -> Any:
        """The chosen groups as `Batch.outside`."""
        return self.estimator.pool(others)


class LargeBatch(OtherGroups):
    """The large batch's statistics, estimated from fresh groups of every prompt, weighted by frequency.

    A group's own tokens stay out of the mean length that divides it, as in the limit. They do count in a
    standard deviation, which would otherwise be 0 whenever the other groups happened to tie.
    """

    whole = False

    def chosen(self, stock: Rollouts, streams: Streams) -> Rollouts:
        return stock

    def outside(self, others: Batch) -> Any:
        weights = self.task.prompt_weights * self.task.n_prompts
        pool = self.estimator.pool(others).total(weights[:, None, None, None], (1,))
        return replace(pool, limit=self.estimator.whiten is None)


def rest_of_batch(estimator: Estimator, task: Task) -> OtherGroups | None:
    """None where no other group can change a group's weights."""
    if not estimator.spans_batch or estimator.groups_per_batch == 1:
        return None
    if estimator.groups_per_batch != math.inf or estimator.sees_groups:
        return OtherGroups(estimator, task, int(estimator.in_drawn_batch().groups_per_batch) - 1)
    one_length = task.language.eos is None and not np.ptp(task.language.ending_lengths)
    if one_length and estimator.whiten is None and not estimator.aggregation.structure.by_rows:
        return None
    return LargeBatch(estimator, task, math.ceil(LARGE_BATCH / np.count_nonzero(task.prompt_weights)))
