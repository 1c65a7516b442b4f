"""Training on an estimator's weights, with or without a learned baseline."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, divide, row_sums
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.engine import expected_update
from rl4llm.exact.response.geometry import Weights, summed_gradient
from rl4llm.exact.results import NoRoute
from rl4llm.methods.cohort import Cohort, Streams, Update, uniforms
from rl4llm.methods.critics import Critic
from rl4llm.methods.method import Context, Method
from rl4llm.methods.variance import exact_variance
from rl4llm.metrics import no_signal_rate

# Dynamic sampling gives up on a group after this many draws, and the group then adds nothing.
MAX_DRAWS = 64
# The inputs of a batch that take a policy's whole table to work out.
_TABLES: dict[str, Callable[[BoundEstimator, Rollouts], Array]] = {
    "values": lambda bound, at: at.gather(np.asarray(bound.values)),
    "entropies": lambda bound, at: at.gather(bound.policies.current.entropies),
    "sum_pi_squared": lambda bound, at: at.gather(row_sums(bound.policies.current.probs**2)),
    "distributions": BoundEstimator.distributions,
}


@dataclass(frozen=True, eq=False)
class _Drawn(Batch):
    """A cohort's batch. Its lengths are known and its padding is 0, which spares passes over the tokens."""

    known_lengths: Array = field(kw_only=True)

    @property
    def lengths(self) -> Array:  # type: ignore[override]
        return self.known_lengths

    @property
    def paid(self) -> Array:
        if self.token_rewards is not None:
            return self.token_rewards
        paid = np.zeros(self.mask.shape)
        paid.put(np.arange(-1, paid.size - 1, paid.shape[-1]) + self.lengths.ravel(), self.rewards)
        return paid

    def logprobs_of(self, policy: str) -> Array:
        known = {"current": self.logprobs, "reference": self.ref_logprobs}.get(policy)
        return super().logprobs_of(policy) if known is None else known

    def log_ratio(self, top: str, bottom: str) -> Array:
        if self.old_logprobs is None and "reference" not in (top, bottom):
            return np.zeros((1,) * self.mask.ndim)
        return super().log_ratio(top, bottom)


@dataclass(frozen=True, eq=False)
class Experience:
    """Rollouts of shape (seed, prompt, group, member), their batch, and the policies that drew them.

    `others` is the rest of the batch, where normalisers span one; it has a prompt axis of 1.
    `draws` is how many times each prompt's group was drawn, (seed, prompt).
    """

    rollouts: Rollouts
    batch: Batch
    policies: list[Policies]
    others: "Experience | None" = None
    draws: Array | int = 1


class PolicyGradient(Method):
    """Each step trains on one group per prompt.

    With `groups_per_batch` of N, normalisers that span a batch also take in N − 1 groups of prompts drawn by
    frequency. Those are not trained on, so a group's gradient is the one that the exact engine describes.

    Args:
        critic: learns the values that the estimator's advantage subtracts.
        task: the task as the estimator sees it, if its rewards or reference are not the real ones.
    """

    def __init__(
        self,
        context: Context,
        estimator: Estimator,
        critic: Critic | None = None,
        epochs: int = 1,
        task: Task | None = None,
    ) -> None:
        super().__init__(context, estimator.beta, epochs)
        estimator.check_group(context.group_size)
        self.estimator, self.critic, self.task = estimator, critic, task or context.task
        self.kl = estimator.kl.kind if estimator.kl and estimator.beta else None
        self.n_others = 0
        if estimator.spans_batch and estimator.groups_per_batch != math.inf:
            self.n_others = int(estimator.groups_per_batch) - 1
        elif estimator.spans_batch and not context.expected:
            raise UsageError(
                "an infinite batch cannot be sampled: give --groups-per-batch a number, or add --expected"
            )
        self.responses *= 1 + self.n_others
        self.online, self.redraws, self.corrects = True, estimator.dynamic, estimator.correction is not None
        self.no_route = np.zeros(len(context.seeds), dtype=bool)
        self.memory = {"no_route": self.no_route} | ({"critic": critic.values} if critic else {})

        at_start = Policies.fresh(self.task.reference, self.task.reference)
        self.rewards_only = BoundEstimator(Estimator(Reward()), self.task, at_start)
        bound, self.reads = BoundEstimator(estimator, self.task, at_start), estimator.structure.reads
        self.reads_logprobs = self.epochs > 1 or "logprobs" in self.reads
        self.tables = [name for name in _TABLES if name in self.reads] + ["values"] * (
            bound.values is not None
        )
        self.moves_unsampled = bound.state_weights is not None
        self.twins: dict[Cohort, Callable[[Rollouts], Array] | None] = {}

    @property
    def rollouts(self) -> int:
        """The rest of a batch stands for groups that a trainer would also train on, and is not charged."""
        return self.context.group_size

    def cost(self, collected: Experience, step: int) -> Array | float:
        return self.rollouts + self.context.group_size * (collected.draws - 1)

    def expected_cost(self, at: Policies) -> Array | float:
        if not self.redraws:
            return self.rollouts
        kept = 1 - no_signal_rate(self.task, at.sampler, self.context.group_size)
        draws = np.where(kept > 0, divide(1.0, kept), MAX_DRAWS)
        return self.rollouts + self.context.group_size * (draws - 1)

    def _twin(self, cohort: Cohort) -> Callable[[Rollouts], Array] | None:
        if cohort not in self.twins:
            self.twins[cohort] = (
                cohort.values_of(self.estimator, self.task) if "values" in self.tables else None
            )
        return self.twins[cohort]

    def _per_seed(self, cohort: Cohort) -> list[str]:
        """The inputs of a batch that are worked out one seed at a time."""
        return [name for name in self.tables if name != "values" or not self._twin(cohort)]

    def _reads_tables(self, cohort: Cohort) -> bool:
        return self.moves_unsampled or bool(self._per_seed(cohort))

    def collect(self, cohort: Cohort, streams: Streams, step: int) -> Experience:
        policies, others = cohort.views() if self._reads_tables(cohort) else [], None
        rollouts, times = self._groups(cohort, streams, 1)
        if self.n_others:
            stock, _ = self._groups(cohort, streams, self.n_others)
            draws = uniforms(streams, (1, self.n_others))
            prompts = self.task.prompt_weights.cumsum()[:-1].searchsorted(draws, side="right")
            chosen = stock[np.arange(len(cohort))[:, None, None], prompts, np.arange(self.n_others)]
            others = Experience(chosen, self._batch(cohort, chosen), policies)
        return Experience(rollouts, self._batch(cohort, rollouts), policies, others, times)

    def _groups(self, cohort: Cohort, streams: Streams, count: int) -> tuple[Rollouts, Array | int]:
        """That many per prompt, and how many were drawn for it: dynamic sampling draws a group again while
        its rewards are all equal.
        """

        def draw(among: Array | None = None) -> Rollouts:
            drawn = cohort.draw((count, self.context.group_size), streams, among=among)
            return Rollouts(self.task, *drawn.fields)

        rollouts = draw()
        if not self.estimator.dynamic:
            return rollouts, count
        kept = Rollouts(self.task, *map(np.array, rollouts.fields))
        flat = np.ptp(rollouts.rewards, axis=-1) == 0
        times = np.ones(flat.shape, dtype=int)
        for _ in range(MAX_DRAWS - 1):
            if not flat.any():
                break
            times += flat
            # A seed that is done must not spend its stream while others catch up.
            waiting = np.flatnonzero(flat.any((1, 2)))
            again, places = draw(waiting), flat.nonzero()
            again = again[flat[waiting]]
            for old, new in zip(kept.fields, again.fields, strict=True):
                old[places] = new
            flat[places] = np.ptp(again.rewards, axis=-1) == 0
        return kept, times.sum(-1)

    def _batch(self, cohort: Cohort, rollouts: Rollouts) -> Batch:
        """All that is known of the rollouts without a pass over a policy's whole table."""
        batch: Batch = _Drawn(**vars(self.rewards_only.batch(rollouts)), known_lengths=rollouts.lengths)
        if "tokens" in self.reads:
            batch = replace(batch, tokens=rollouts.responses)
        if "states" in self.reads:
            batch = replace(batch, states=rollouts.states)
        if self.reads_logprobs or cohort.sampler:
            reference = cohort.logprobs(rollouts, self.task.reference)
            batch = replace(batch, logprobs=cohort.logprobs(rollouts), ref_logprobs=reference)
        if cohort.sampler:
            old = cohort.logprobs(rollouts, cohort.old) if cohort.old else batch.logprobs
            batch = replace(
                batch, old_logprobs=old, sampler_logprobs=cohort.logprobs(rollouts, cohort.sampler)
            )
        return replace(batch, values=self.critic.at(rollouts)) if self.critic else batch

    def weigh(self, cohort: Cohort, collected: Experience, fresh: bool) -> Update:
        rollouts, bounds = collected.rollouts, []
        if self._reads_tables(cohort):
            reference = cohort.evaluated(self.task.reference)
            views = collected.policies
            if not fresh:
                views = [replace(at, current=new) for at, new in zip(views, cohort.policies(), strict=True)]
            bounds = [
                BoundEstimator(self.estimator, self.task, replace(at, reference=reference)) for at in views
            ]
        batch = self._completed(cohort, collected, fresh, bounds)
        if collected.others:
            others = self._completed(cohort, collected.others, fresh, bounds)
            batch = replace(batch, outside=self.estimator.pool(others))
        weights, shares, _, logits = self.estimator.weigh(batch)
        if logits is None and not self.moves_unsampled:
            return Update(rollouts, weights)
        bounds = bounds or [BoundEstimator(self.estimator, self.task, at) for at in cohort.views()]
        extra = [
            summed_gradient(
                bound, rollouts[i], Weights(0 * shares[i], shares[i], None if logits is None else logits[i])
            )
            for i, bound in enumerate(bounds)
        ]
        return Update(rollouts, weights, np.stack(extra))

    def _completed(
        self, cohort: Cohort, collected: Experience, fresh: bool, bounds: list[BoundEstimator]
    ) -> Batch:
        """The batch under the policies as they now are, with what each seed's tables supply."""
        rollouts, batch = collected.rollouts, collected.batch
        if not fresh:
            old = batch.logprobs if batch.old_logprobs is None else batch.old_logprobs
            batch = replace(batch, logprobs=cohort.logprobs(rollouts), old_logprobs=old)
        gathered: dict[str, Any] = {
            name: np.stack([_TABLES[name](bound, rollouts[i]) for i, bound in enumerate(bounds)])
            for name in self._per_seed(cohort)
        }
        if twin := self._twin(cohort):
            gathered["values"] = twin(rollouts)
        return replace(batch, **gathered) if gathered else batch

    def learn(self, collected: Experience) -> None:
        if self.critic:
            self.critic.learn(collected.rollouts, self.estimator.penalised(collected.batch))

    def _policies(self, at: Policies) -> Policies:
        return replace(at, reference=self.task.reference)

    def _frozen(self, index: int) -> Estimator:
        """The estimator with one seed's critic, as it now stands, built in."""
        return replace(self.estimator, advantage=self.critic.frozen(index)) if self.critic else self.estimator

    def expected(self, at: Policies) -> Array:
        bound = BoundEstimator(self._frozen(0), self.task, self._policies(at))
        try:
            return expected_update(bound, self.context.group_size)
        except NoRoute as reason:
            raise NoRoute(
                f"the expected update of {self.estimator.name} cannot be summed exactly ({reason}): "
                "leave out --expected, or choose another --kl"
            ) from reason

    def learn_expected(self, at: Policies) -> None:
        if self.critic:
            penalised = BoundEstimator(self.estimator, self.task, self._policies(at)).penalised
            self.critic.learn_expected(penalised, at.sampler, self.context.group_size)

    def variance(self, index: int, at: Policies) -> Array | None:
        # Summing over the rest of a batch can take seconds, which is too long for every seed and record.
        if not self.no_route[index] and not self.n_others:
            try:
                bound = BoundEstimator(self._frozen(index), self.task, self._policies(at))
                return exact_variance(bound, self.context.group_size)
            except NoRoute:
                self.no_route[index] = True
        return None
