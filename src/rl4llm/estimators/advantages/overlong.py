"""A cost for responses that come near the length limit."""

from dataclasses import dataclass, replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.ties import tied_totals
from rl4llm.errors import number
from rl4llm.estimators.advantages.base import GroupAdvantage, Structure, by_counts
from rl4llm.estimators.batch import Group


@dataclass(frozen=True)
class Overlong(GroupAdvantage):
    """`inner`'s advantage of r − penalty·min(1, (len − limit + buffer)⁺/buffer) (DAPO, arXiv:2503.14476).

    `limit` is the task's longest length unless it is given, and `buffer` a fifth of it, as in the paper.
    """

    inner: GroupAdvantage
    buffer: float | None = None
    limit: float | None = None
    penalty: float = 1.0

    def __post_init__(self) -> None:
        for name in ("buffer", "limit"):
            if getattr(self, name) is not None:
                number(name, getattr(self, name), 0, above=True)
        number("penalty", self.penalty, 0)

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        if not inner.counted:
            return Structure()
        return by_counts("lengths", *inner.classes, shift_free=inner.shift_free and inner.source is None)

    @property
    def min_group(self) -> int:
        return self.inner.min_group

    def values(self, task: Task, policy: Policy) -> Array | None:
        return self.inner.values(task, policy)

    def of_group(self, group: Group) -> Array:
        limit = self.limit or group.longest
        costs = self.penalty * np.clip((limit - group.lengths) / (self.buffer or limit / 5) - 1, -1, 0)
        costs, rewards = np.broadcast_arrays(costs, group.rewards)
        return self.inner.of_group(replace(group, rewards=tied_totals(costs, np.abs(costs), rewards)))
