"""Training on an estimator's weights, with or without a learned baseline or a control."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
from rl4llm.estimators.control import Best, Control, Learned, Table, check_sampler, on_task
from rl4llm.estimators.estimator import MAX_GROUPS_PER_BATCH, Estimator, Weighed
from rl4llm.exact.engine import best_table, expected_update
from rl4llm.exact.response.geometry import Weights, summed_gradient
from rl4llm.exact.results import NoRoute
from rl4llm.methods.batches import rest_of_batch
from rl4llm.methods.cohort import Cohort, Streams, Update
from rl4llm.methods.controls import BestTables, LearnedTables, Tables
from rl4llm.methods.critics import Critic, StateCritic
from rl4llm.methods.method import Context, Method
from rl4llm.methods.own_code import OwnCode, code_of
from rl4llm.methods.variance import exact_variance, tilted_variance
from rl4llm.metrics import no_signal_rate
from rl4llm.usercode.state import Snapshot, untouched

# How many steps users' code is tried for before a run, and their stream.
_REHEARSED, _REHEARSING_STREAM = 3, 3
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

    `others` is the rest of the batch, where normalisers span one.
    `draws` is how many times each prompt's group was drawn, (seed, prompt).
    `first` gets the batch and the weights of the first epoch, from which a control learns.
    """

    rollouts: Rollouts
    batch: Batch
    policies: list[Policies]
    others: "Experience | None" = None
    draws: Array | int = 1
    first: list[tuple[Batch, Weighed]] = field(default_factory=list)


class PolicyGradient(Method):
    """Each step trains on one group per prompt. `batches` says what else its normalisers take in.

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
        self.critic, self.task, self.draw = critic, task or context.task, context.draw
        at_start = Policies.fresh(self.task.reference, self.task.reference)
        estimator = estimator.on_task(self.task, at_start, context.group_size)
        if context.expected:
            # Among dependent responses a control changes the mean, and groups tie at another rate.
            if self.draw != "independent" and (
                estimator.control or estimator.dynamic or isinstance(critic, StateCritic)
            ):
                raise UsageError(
                    f"--expected needs independent draws for {estimator.name}: leave out --draw or --expected"
                )
            estimator = estimator.for_expected_update()
        self.control, self.estimator, self.controls = estimator.control, *self._controlled(estimator)
        self.kl = estimator.kl.kind if estimator.kl and estimator.beta else None
        self.groups_per_batch, self.rest = estimator.batch, rest_of_batch(estimator, self.task)
        if self.rest and not context.expected:
            self.others = context.group_size * self.rest.count
            if self.rest.whole:
                self.responses, self.others = self.responses + self.others, 0
        self.online, self.redraws, self.corrects = True, estimator.dynamic, estimator.correction is not None
        self.no_route = np.zeros(len(context.seeds), dtype=bool)
        self.memory = {"no_route": self.no_route} | ({"critic": critic.values} if critic else {})
        self.needs_routes |= self.control is not None
        self.memory |= self.controls.memory if self.controls else {}

        self.rewards_only = BoundEstimator(Estimator(Reward()), self.task, at_start)
        bound, self.reads = BoundEstimator(estimator, self.task, at_start), estimator.structure.reads
        self.reads_logprobs = self.epochs > 1 or "logprobs" in self.reads
        self.from_tables = [name for name in _TABLES if name in self.reads]
        self.from_tables += ["values"] * (bound.values is not None)
        self.moves_unsampled = bound.state_weights is not None
        self.twins: dict[Cohort, Callable[[Rollouts], Array] | None] = {}

        if note := estimator.batch_note:
            self.notes.append(note.removeprefix(f"{estimator.name} "))
        if functions := code_of(estimator):
            self.code = OwnCode(estimator.name, functions, context.seeds)
            self.origin += self.code.copies.start.digest()
        # Earlier releases took one group for the batch, and charged for the group alone.
        if self.groups_per_batch and estimator.groups_per_batch > MAX_GROUPS_PER_BATCH:
            self.origin += " large batch"
        if self.rollouts > context.group_size:
            self.origin += f" {self.rollouts} rollouts"

    def _controlled(self, estimator: Estimator) -> tuple[Estimator, Tables | None]:
        """The estimator that weighs batches. One whose control changes finds it in `Batch.baselines`."""
        if isinstance(estimator.control, Learned):
            return estimator, LearnedTables(self.context, estimator)
        if isinstance(estimator.control, Best):
            return replace(estimator, control=Learned()), BestTables(self._best, estimator.dynamic)
        if isinstance(estimator.control, Table):
            estimator.control.check_group(self.context.group_size)
            return replace(estimator, control=on_task(estimator.control, self.task)), None
        return estimator, None

    @property
    def rollouts(self) -> int:
        """The rest of a batch stands for groups that a trainer would also train on, and is not charged."""
        return self.estimator.rollouts(self.context.group_size)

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
                cohort.values_of(self.estimator, self.task) if "values" in self.from_tables else None
            )
        return self.twins[cohort]

    def _per_seed(self, cohort: Cohort) -> list[str]:
        """The inputs of a batch that are worked out one seed at a time."""
        return [name for name in self.from_tables if name != "values" or not self._twin(cohort)]

    def _reads_tables(self, cohort: Cohort) -> bool:
        return self.moves_unsampled or bool(self._per_seed(cohort))

    def collect(self, cohort: Cohort, streams: Streams, step: int) -> Experience:
        policies, others = cohort.views() if self._reads_tables(cohort) else [], None
        rollouts, times = self._groups(cohort, streams, 1)
        if self.rest:
            chosen = self.rest.chosen(self._groups(cohort, streams, self.rest.count)[0], streams)
            others = Experience(chosen, self._batch(cohort, chosen), policies)
        batch = self._batch(cohort, rollouts)
        batch = self.controls.supply(cohort, batch) if self.controls else batch
        return Experience(rollouts, batch, policies, others, times)

    def _groups(self, cohort: Cohort, streams: Streams, count: int) -> tuple[Rollouts, Array | int]:
        """That many per prompt, and how many were drawn for it: dynamic sampling draws a group again while
        its rewards are all equal.
        """

        def draw(among: Array | None = None) -> Rollouts:
            drawn = cohort.draw((count, self.context.group_size), streams, among=among, draw=self.draw)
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

    def weigh(
        self, cohort: Cohort, collected: Experience, fresh: bool, measuring: int | None = None
    ) -> Update:
        """`measuring` is the number of a measurement, which users' code must not remember."""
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
        others = self._completed(cohort, collected.others, fresh, bounds) if collected.others else None
        weighed = self._in_own_state(batch, others, measuring) if self.code else self._weighed(batch, others)
        if fresh:
            collected.first[:] = [(batch, weighed)]
        weights, shares, _, logits = weighed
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

    def _weighed(self, batch: Batch, others: Batch | None) -> Weighed:
        if self.rest and others is not None:
            batch = replace(batch, outside=self.rest.outside(others))
        return self.estimator.weigh(batch)

    def _in_own_state(self, batch: Batch, others: Batch | None, measuring: int | None) -> Weighed:
        """Code that keeps state gets one seed at a time, and held-out prompts only to measure them."""
        assert self.code is not None
        prompts = np.flatnonzero((self.task.prompt_weights > 0) | (measuring is not None))

        def work(seed: int | None) -> Weighed:
            if seed is None:
                return self._weighed(batch, others)
            own = self._weighed(
                batch.map(lambda array: array[seed, None][:, prompts]),
                others and others.map(lambda array: array[seed, None]),
            )
            return Weighed(*(None if each is None else for_all_prompts(each) for each in own))  # type: ignore[arg-type]

        def for_all_prompts(array: Array) -> Array:
            whole = np.zeros((1, *batch.mask.shape[1:], *array.shape[batch.mask.ndim :]))
            whole[:, prompts] = array
            return whole

        each = zip(*self.code.copies.run(work, measuring), strict=True)
        return Weighed(*(None if parts[0] is None else np.concatenate(parts) for parts in each))  # type: ignore[arg-type]

    def measured(self, cohort: Cohort, streams: Streams, step: int) -> Update:
        return self.weigh(cohort, self.collect(cohort, streams, step), True, measuring=step)

    def rehearse(self, cohort: Cohort) -> None:
        if self.code and not self.context.expected:
            streams = [np.random.default_rng([seed, _REHEARSING_STREAM]) for seed in self.context.seeds]
            drawn = [self.collect(cohort, streams, step) for step in range(_REHEARSED)]
            self.code.rehearse(
                lambda: np.stack([cohort.gradients(self.weigh(cohort, each, True)) for each in drawn])
            )

    def check_at(self, at: Policies) -> None:
        super().check_at(at)
        if self.control is not None:
            check_sampler(self.task, at)
        if isinstance(self.control, Best):
            try:
                self._best(0, at)
            except NoRoute as reason:
                self.notes.append(f"has no exact best control ({reason}), so its table is learned.")
                self.control = Learned(lengths=self.control.lengths)
                self.controls = LearnedTables(self.context, replace(self.estimator, control=self.control))
                self.memory |= self.controls.memory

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
        if self.controls:
            self.controls.learn(*collected.first[0])

    def tables(self, cohort: Cohort) -> Array | None:
        if self.control is None:
            return None
        found = self.controls.current(cohort) if self.controls else [self.control] * len(cohort)
        return np.array([each.values for each in found])  # type: ignore[attr-defined]

    def _best(self, index: int, at: Policies) -> Control:
        with self._undisturbed() as before:
            found = best_table(self._bound(index, at, self.control), self.context.group_size)
            if before and before.remembered:
                raise NoRoute("its function keeps state")
        return found

    def _policies(self, at: Policies) -> Policies:
        return replace(at, reference=self.task.reference, draw=self.draw)

    def _bound(self, index: int, at: Policies, control: Control | None) -> BoundEstimator:
        """For the exact engine: with one seed's critic, as it now stands, and this control built in."""
        estimator = self.estimator if control is None else replace(self.estimator, control=control)
        if self.critic:
            estimator = replace(estimator, advantage=self.critic.frozen(index))
        return BoundEstimator(estimator, self.task, self._policies(at))

    def _undisturbed(self) -> AbstractContextManager[Snapshot | None]:
        return untouched(*self.code.copies.start.roots) if self.code else nullcontext()

    def expected(self, at: Policies) -> Array:
        try:
            with self._undisturbed():
                return expected_update(self._bound(0, at, None), self.context.group_size)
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
        if self.no_route[index] or (self.rest and self.rest.whole) or (self.code and self.code.varies):
            return None
        try:
            with self._undisturbed() as before:
                found = exact_variance(self._in_use(index, at), self.context.group_size)
                return None if before and before.remembered else found
        except NoRoute:
            self.no_route[index] = True
            return None

    def weighted_variance(self, index: int, at: Policies, seed: int) -> tuple[Array, Array] | None:
        weighted = not at.on_policy and any(rule.importance for rule, _, _ in self.estimator.rules)
        if not weighted or (self.rest and self.rest.whole) or (self.code and self.code.varies):
            return None
        with self._undisturbed():
            return tilted_variance(self._in_use(index, at), self.context.group_size, seed)

    def _in_use(self, index: int, at: Policies) -> BoundEstimator:
        """With the control of the seed's coming step."""
        learned = self.controls.learner.table(index) if isinstance(self.controls, LearnedTables) else None
        return self._bound(index, at, learned or self.control)
