"""The graph's passes where rewards come along the way, on states that also carry the sum so far."""

from functools import cached_property

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge
from rl4llm.core.tally import tallied
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.response.graph import Graph, Terms
from rl4llm.exact.response.shared import check_shared
from rl4llm.exact.results import TooMany


class Tallied(Graph):
    """An ending then fixes the total, so the routes that sort responses by reward apply at any length."""

    def __init__(self, setting: TaskPolicies, bound: BoundEstimator, by_position: bool = False) -> None:
        task, estimator = bound.task, bound.estimator
        wanted = (
            task.edge_rewards is not None
            and bound.penalised is task
            and estimator.advantage.structure.classes
        )
        if wanted and setting.row_positions is None:
            check_shared(setting)
        if not wanted or (tally := tallied(task)) is None:
            raise TooMany("the rewards along the way add up to too many totals")
        if (key := (Tallied, task)) not in setting.sorted:
            policies = bound.policies.map(tally.policy)
            setting.sorted[key] = TaskPolicies(tally.task, policies, budget=setting.budget)
        inner, self.origins, self._states = setting.sorted[key], tally.origins, task.language.n_states
        moved = BoundEstimator(estimator, inner.task, inner.policies)
        vars(moved)["values"] = None if bound.values is None else bound.values.take(tally.origins, axis=1)
        super().__init__(inner, moved, by_position)
        self.given = bound

    @cached_property
    def _firsts(self) -> Array:
        return self.origins.searchsorted(np.arange(self._states))

    @cached_property
    def _given_origin(self) -> Array:
        """The chance of each sum so far, given the task's own state."""
        logs = passes.log_forward(self.language, self.sampler.logprobs)[:, : self.language.n_states]
        return np.nan_to_num(
            np.exp(logs - np.logaddexp.reduceat(logs, self._firsts, axis=1)[:, self.origins])
        )

    def token_means(self, channel: Terms, weights: Array | None = None) -> PerEdge:
        """On the task's own edges."""
        means = self._given_origin[..., None] * super().token_means(channel, weights)
        return np.add.reduceat(means, self._firsts, axis=1)
