"""Training off policy: which policies write a step's responses."""

from collections import deque

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.sampler import Sampler
from rl4llm.methods.cohort import Cohort


class Behaviour:
    """Step t's responses come from sampler(π at step t − lag), or from sampler(reference) before step `lag`.

    The *old* policy, which a ratio rule compares with the current one, is that lagged policy. If `decoupled`,
    it is the policy at the start of the step, so that a correction between old and sampler answers for the
    lag too.
    """

    def __init__(self, lag: int, sampler: Sampler, decoupled: bool) -> None:
        self.sampler, self.decoupled = sampler, decoupled
        self.history: deque[Array] = deque(maxlen=lag + 1)
        self.lag = lag

    @property
    def on_policy(self) -> bool:
        return not self.lag and self.sampler.faithful

    def follow(self, cohort: Cohort) -> None:
        """Take note of the cohort's policies, and tell it who writes its next responses."""
        if not self.on_policy:
            self.history.append(cohort.params.copy())
            self._direct(cohort)

    def _direct(self, cohort: Cohort) -> None:
        lagged = tuple(map(cohort.task.reference.with_params, self.history[0]))
        cohort.old = lagged if self.lag and not self.decoupled else None
        cohort.sampler = lagged if self.sampler.faithful else tuple(map(self.sampler, lagged))

    def state(self) -> dict[str, Array]:
        return {} if self.on_policy else {"history": np.stack(list(self.history))}

    def restore(self, state: dict[str, Array], cohort: Cohort) -> None:
        if not self.on_policy:
            self.history.clear()
            self.history.extend(state["history"])
            self._direct(cohort)
