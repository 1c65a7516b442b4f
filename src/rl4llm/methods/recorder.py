"""The figures along a run."""

from dataclasses import dataclass, replace

import numpy as np

from rl4llm import metrics
from rl4llm.core.arrays import Array
from rl4llm.core.optimum import optimal_policy
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.methods.cohort import Cohort
from rl4llm.methods.method import CANCELLED, Method
from rl4llm.methods.results import Run
from rl4llm.methods.variance import sampled_variance
from rl4llm.metrics import divergence


@dataclass(frozen=True)
class _Record:
    step: int
    figures: dict[str, Array]


class Recorder:
    """Measures a cohort without disturbing it. What it holds is a whole `Run` after every record."""

    def __init__(self, name: str, method: Method, beta: float, variance: bool, keep_policies: bool) -> None:
        self.name, self.method, self.task = name, method, method.context.task
        self.beta, self.variance, self.keep_policies = beta, variance, keep_policies
        self.optimal = optimal_policy(self.task, beta) if beta else None
        self.kept: tuple[list[_Record], list[Array]] = ([], [])

    @property
    def last_step(self) -> int:
        return self.kept[0][-1].step if self.kept[0] else -1

    def restore(self, run: Run, count: int, params: Array) -> None:
        """Take over a run's first records. `params` are those at the last of them."""
        curves = dict(run.curves)
        if self.variance:
            curves.setdefault("variance_stderr", np.zeros(curves["variance"].shape))
        self.kept = (
            [
                _Record(int(run.steps[at]), {name: own[:, at] for name, own in curves.items()})
                for at in range(count)
            ],
            list(run.params.swapaxes(0, 1)[:count]) if self.keep_policies else [params],
        )

    def record(self, cohort: Cohort, step: int, rollouts: Array) -> None:
        if not np.isfinite(cohort.params.max(-1)).all():
            raise UsageError(f"{self.name} overflowed before step {step}: lower --learning-rate or --epochs")
        policies = [self.task.reference.with_params(params) for params in cohort.params]
        # At the start all seeds have the same policy.
        each = (
            [self._exact(policy) for policy in policies] if step else [self._exact(policies[0])] * len(cohort)
        )
        figures = {name: np.stack([own[name] for own in each]) for name in each[0]}
        figures["rollouts"] = rollouts.copy()
        if self.variance:
            figures["variance"], figures["variance_stderr"] = self._variance(cohort, step)
        records, params = self.kept
        # One assignment, so that Ctrl-C cannot part the figures from their policy.
        self.kept = (
            [*records, _Record(step, figures)],
            [*(params if self.keep_policies else []), cohort.params.copy()],
        )

    def _exact(self, policy: Policy) -> dict[str, Array]:
        task = self.task
        figures = {
            "reward": _reward(task, policy),
            "entropy": metrics.entropy(task, policy),
            "kl_to_ref": divergence(task.language, policy, task.reference),
            "length": metrics.mean_length(task, policy),
        }
        if self.optimal is not None:
            figures["kl_to_optimal"] = divergence(task.language, policy, self.optimal)
        if task.gold is not None:
            figures["gold_reward"] = _reward(task.gold, policy)
        return figures

    def _variance(self, cohort: Cohort, step: int) -> tuple[Array, Array]:
        method, found = self.method, {}
        for index, at in enumerate(cohort.views()):
            if (exact := method.variance(index, at)) is not None:
                found[index] = exact, np.zeros(exact.shape)
            elif sampled := method.weighted_variance(index, at, method.context.seeds[index] * 2**32 + step):
                found[index] = sampled
        shape = (2, len(cohort), self.task.n_prompts)
        variance, stderr = (
            np.zeros(shape) if len(found) == len(cohort) else sampled_variance(method, cohort, step)
        )
        for index, own in found.items():
            variance[index], stderr[index] = own
        return variance, stderr

    def run(self) -> Run:
        method, (records, params) = self.method, self.kept
        curves = {name: np.stack([r.figures[name] for r in records], axis=1) for name in records[0].figures}
        if self.variance and not curves["variance_stderr"].any():
            del curves["variance_stderr"]
        return Run(
            method=self.name,
            kl=method.kl,
            beta=float(self.beta),
            epochs=method.epochs,
            responses=method.responses,
            sampled=method.samples and not method.context.expected,
            seeds=tuple(method.context.seeds),
            steps=np.array([record.step for record in records]),
            curves=curves,
            prompt_weights=self.task.prompt_weights,
            reference=self.task.reference,
            params=np.stack(params, axis=1),
            groups_per_batch=method.groups_per_batch,
            keeps_state=bool(method.code and method.code.varies),
            draw=method.draw,
            notes=list(method.notes),
        )


def _reward(task: Task, policy: Policy) -> Array:
    """E[r], and 0 where rewards of both signs cancel down to their rounding."""
    reward, along = metrics.expected_reward(task, policy), task.edge_rewards
    if task.outcomes.min() >= 0 and (along is None or along.min() >= 0):
        return reward
    sizes = replace(
        task, outcomes=np.abs(task.outcomes), edge_rewards=None if along is None else np.abs(along)
    )
    return np.where(np.abs(reward) > CANCELLED * metrics.expected_reward(sizes, policy), reward, 0.0)
