"""Controls whose table changes along a run: each seed has its own, fixed before its responses are drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.control import Control, Table
from rl4llm.estimators.estimator import Estimator, Weighed
from rl4llm.estimators.learner import Learner
from rl4llm.methods.cohort import Cohort
from rl4llm.methods.method import Context


class Tables(ABC):
    """A table for each seed. Batches have the shape (seed, prompt, group, member, ...).

    Attributes:
        memory: the arrays that it changes in place as it learns.
    """

    memory: dict[str, Array]

    @abstractmethod
    def current(self, cohort: Cohort) -> Sequence[Control]:
        """Those that the cohort's coming step uses."""

    @abstractmethod
    def supply(self, cohort: Cohort, batch: Batch) -> Batch:
        """The batch with its `baselines`."""

    def learn(self, batch: Batch, weighed: Weighed) -> None:  # noqa: B027
        """Take in a batch once it has been trained on."""


class LearnedTables(Tables):
    """`control=learned`. A prompt counts as its noise does in a step, and a held-out prompt not at all."""

    def __init__(self, context: Context, estimator: Estimator) -> None:
        self.learner = Learner(estimator, context.group_size, (len(context.seeds),))
        self.memory = {f"control.{name}": array for name, array in self.learner.state.items()}
        weights = context.task.prompt_weights
        self.trained = np.flatnonzero(weights)
        self.importance = (weights[self.trained] / weights.max())[:, None, None] ** 2

    def current(self, cohort: Cohort) -> list[Table]:
        return [self.learner.table(index) for index in range(len(cohort))]

    def supply(self, cohort: Cohort, batch: Batch) -> Batch:
        return self.learner.supply(batch)

    def learn(self, batch: Batch, weighed: Weighed) -> None:
        def trained(array: Array) -> Array:
            return array[:, self.trained]

        if len(self.trained) < batch.rewards.shape[1]:
            batch = batch.map(trained)
            weighed = Weighed(*(None if each is None else trained(each) for each in weighed))  # type: ignore[arg-type]
        self.learner.learn(batch, weighed, self.importance)


class BestTables(Tables):
    """`control=best`, solved exactly for each seed's policies before each step.

    Args:
        solve: gives the table for the seed at this place, under these policies.
    """

    def __init__(self, solve: Callable[[int, Policies], Control], dynamic: bool) -> None:
        self.solve, self.dynamic, self.memory = solve, dynamic, {}
        self._solved: tuple[Cohort, int, list[Control]] | None = None

    def current(self, cohort: Cohort) -> list[Control]:
        if self._solved is None or self._solved[:2] != (cohort, cohort.updates):
            self._solved = cohort, cohort.updates, [self.solve(*each) for each in enumerate(cohort.views())]
        return self._solved[2]

    def supply(self, cohort: Cohort, batch: Batch) -> Batch:
        group = batch.group
        own = (
            replace(group, rewards=r, lengths=n) for r, n in zip(group.rewards, group.lengths, strict=True)
        )
        found = [
            table.of_group(each, self.dynamic) for table, each in zip(self.current(cohort), own, strict=True)
        ]
        return replace(batch, baselines=np.stack(found))
