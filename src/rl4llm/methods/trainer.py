"""One method's training, a step at a time, with all that it takes to stop it and go on later."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.core.sampler import Sampler
from rl4llm.errors import UsageError
from rl4llm.methods.cohort import Behaviour, Cohort, NetworkCohort, Update
from rl4llm.methods.method import Method
from rl4llm.methods.recorder import Recorder
from rl4llm.methods.results import Run

# The share of the learning rate that is left, against the share of the run that is done.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "none": lambda done: 1.0,
}


@dataclass(frozen=True)
class Plan:
    """What all the methods of one training share. `records` is how many, or the steps themselves."""

    steps: int | None
    budget: int | None
    learning_rate: float
    decay: str
    records: int | tuple[int, ...]
    lag: int
    sampler: Sampler

    def steps_of(self, method: Method) -> int:
        """The most that a method can take. One that draws groups again reaches a budget sooner."""
        if self.budget is None:
            return self.steps or 0
        each = method.rollouts * np.count_nonzero(method.context.task.prompt_weights)
        if self.budget < each:
            raise UsageError(
                f"--budget {self.budget:,} buys no step, as one draws {each:,} rollouts: raise it"
            )
        return min(self.budget // int(each), self.steps or self.budget)

    def marks(self, steps: int) -> list[int]:
        """The steps to record after the first, in order."""
        if isinstance(self.records, int):
            return sorted({round(steps * place / self.records) for place in range(self.records + 1)} - {0})
        return sorted({steps, *(step for step in self.records if 0 < step < steps)})


class Trainer:
    """The seeds advance in lock step. One whose budget is spent stands still until the others' are too.

    Attributes:
        spent: the rollouts that each seed has drawn, (seed, prompt). A held-out prompt's are not counted.
        origin: a digest of the user's code behind the method.
    """

    def __init__(self, recorder: Recorder, plan: Plan, origin: str) -> None:
        self.recorder, self.method, self.plan, self.origin = recorder, recorder.method, plan, origin
        method, context = self.method, self.method.context
        self.steps = plan.steps_of(method)
        self.marks = plan.marks(self.steps)
        self.step = 0
        self.spent = np.zeros((len(context.seeds), context.task.n_prompts))
        self.active = np.ones(len(context.seeds), dtype=bool)
        self._counted = context.task.prompt_weights > 0
        self._rationed = plan.budget is not None and method.redraws
        self._checkpoint: dict[str, Array] | None = None
        self._marked, self._rehearsed = 0, False

    def _cohort(self) -> Cohort:
        context = self.method.context
        exact = context.expected or not self.method.samples
        if context.task.reference.about:
            return NetworkCohort(context.task, 1 if exact else len(context.seeds))
        if exact:
            return Cohort(context.task, 1)
        from rl4llm.methods.compiled import CompiledCohort  # Numba is slow to import.

        return CompiledCohort(context.task, len(context.seeds))

    def rehearse(self) -> None:
        """Refuse users' code whose state cannot be kept. Only the first call does anything."""
        if self.method.code and not self._rehearsed:
            self._rehearsed = True
            self.method.rehearse(self._cohort())

    def start(self, unfinished: Run | None = None) -> None:
        """From the reference, or from where an unfinished run was last checkpointed."""
        method, context, plan = self.method, self.method.context, self.plan
        self.cohort = self._cohort()
        self.streams = [np.random.default_rng(seed) for seed in context.seeds]
        lag, sampler = (plan.lag, plan.sampler) if method.online else (0, Sampler())
        self.behaviour = Behaviour(min(lag, self.steps), sampler, method.corrects)
        if unfinished and unfinished.state:
            self._restore(unfinished, dict(unfinished.state))
        else:
            self.behaviour.follow(self.cohort)
            self.record()
        self.checkpoint()
        self.rehearse()

    @property
    def finished(self) -> bool:
        return self.step == self.steps or (self._rationed and not self.active.any())

    @property
    def done(self) -> float:
        """The share of the run that is behind its slowest seed."""
        if self.finished:
            return 1.0
        return float(self._shares()[self.active].min()) if self._rationed else self.step / self.steps

    def _shares(self) -> Array:
        return np.maximum(self.step / self.steps, self.spent.sum(-1) / (self.plan.budget or math.inf))

    def advance(self) -> None:
        """One step, and a record if one is due."""
        method, cohort = self.method, self.cohort
        if method.context.expected:
            (at,) = cohort.views()
            if (rate := self._paid_for(method.expected_cost(at))) is not None:
                expected_step(method, cohort, at, rate)
        else:
            collected = method.collect(cohort, self.streams, self.step)
            if (rate := self._paid_for(method.cost(collected, self.step))) is not None:
                train_on(method, cohort, collected, rate)
        if rate is not None:
            self.step += 1
            self.behaviour.follow(cohort)
        by_share = self._rationed and isinstance(self.plan.records, int)
        reached = self.done * self.steps if by_share else self.step
        if self.finished or reached >= self.marks[self._marked]:
            self._marked = int(np.searchsorted(self.marks, reached, side="right"))
            self.record()

    def _paid_for(self, cost: Array | float) -> Array | float | None:
        """Count a step's rollouts, and give its learning rate: 0 for a seed that cannot afford them, and None
        if no seed can.
        """
        plan, cost = self.plan, cost * self._counted
        if not self._rationed:
            self.spent += cost
            return plan.learning_rate * DECAYS[plan.decay](self.step / self.steps)
        left = np.array([DECAYS[plan.decay](share) for share in self._shares()])
        self.active &= (self.spent + cost).sum(-1) <= (plan.budget or math.inf)
        self.spent += cost * self.active[:, None]
        return plan.learning_rate * left * self.active if self.active.any() else None

    def record(self, step: int | None = None) -> None:
        step = self.step if step is None else step
        if step > self.recorder.last_step:
            self.recorder.record(self.cohort, step, self.spent)

    def record_where_stopped(self) -> None:
        """After an interruption, which may have come in the middle of a step."""
        self.record(math.ceil(self.cohort.updates / self.method.epochs))

    def checkpoint(self) -> None:
        """Keep all that the rest of the run depends on. Call it only between steps."""
        records, params = self.recorder.kept
        own = {
            "counts": np.array([self.step, self._marked, len(records)]),
            "spent": self.spent,
            "active": self.active,
            "recorded": params[-1],
            "streams": np.array(json.dumps([stream.bit_generator.state for stream in self.streams])),
        }
        code = self.method.code.state() if self.method.code else {}
        parts = (own, self.cohort.state(), self.behaviour.state(), self.method.memory, code)
        self._checkpoint = {name: np.array(array) for part in parts for name, array in part.items()}

    def _restore(self, run: Run, state: dict[str, Array]) -> None:
        try:
            self.step, self._marked, records = state["counts"].tolist()
            for name, array in {"spent": self.spent, "active": self.active, **self.method.memory}.items():
                array[...] = state[name]
            for stream, saved in zip(self.streams, json.loads(state["streams"].item()), strict=True):
                stream.bit_generator.state = saved
            self.cohort.restore(state)
            self.behaviour.restore(state, self.cohort)
            self.recorder.restore(run, records, state["recorded"])
            if self.method.code:
                self.method.code.restore(state)
        except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise UsageError(f"the saved state of {run.method} is damaged: leave out --resume") from error

    def run(self) -> Run:
        """As far as it has been recorded, with its last checkpoint if there is more to come."""
        whole = self.finished and self.recorder.last_step == self.step
        state: Mapping[str, Array] | None = None if whole else self._checkpoint or {}
        old = None if self.behaviour.on_policy else "proximal" if self.behaviour.decoupled else "lagged"
        control = self.method.tables(self.cohort) if whole else None
        return replace(self.recorder.run(), old=old, state=state, origin=self.origin, control=control)


def train_on(method: Method, cohort: Cohort, collected: object, rate: Array | float) -> None:
    for epoch in range(method.epochs):
        cohort.ascend(method.weigh(cohort, collected, fresh=not epoch), rate)
    method.learn(collected)


def expected_step(method: Method, cohort: Cohort, start: Policies, rate: Array | float) -> None:
    for epoch in range(method.epochs):
        at = replace(start, current=cohort.policies()[0]) if epoch else start
        cohort.ascend(Update(extra=method.expected(at)[None]), rate)
    method.learn_expected(start)
