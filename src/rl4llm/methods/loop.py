"""The one training loop."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from rl4llm.core.adam import LEARNING_RATE
from rl4llm.core.progress import working
from rl4llm.core.task import Task
from rl4llm.errors import Rl4llmError, TooLargeError, UsageError, number, unknown, whole
from rl4llm.estimators.estimator import MAX_GROUP
from rl4llm.estimators.lookup import DEFAULT_BETA, EstimatorLike
from rl4llm.methods.cohort import Cohort, Streams, Update
from rl4llm.methods.lookup import MAX_EPOCHS, Recipe, check_options, recipe
from rl4llm.methods.method import Context, Method
from rl4llm.methods.recorder import Recorder
from rl4llm.methods.results import Training, signature_of
from rl4llm.tasks.catalogue import make_task

# The share of the learning rate that is left, against the share of the steps that are done.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "none": lambda done: 1.0,
}
MAX_STEPS = 10_000_000
MAX_SEEDS = 4096
MAX_RECORDS = 10_000
# Of logits over all seeds, of tokens in a step, and of figures and parameters kept.
MAX_LOGITS, MAX_TOKENS, MAX_KEPT = 25_000_000, 10_000_000, 100_000_000


def train(
    methods: EstimatorLike | Iterable[EstimatorLike],
    task: str | Task = "default",
    *,
    steps: int = 1000,
    seeds: int | Iterable[int] = 8,
    group_size: int = 8,
    learning_rate: float = LEARNING_RATE,
    decay: str = "linear",
    epochs: int | None = None,
    expected: bool = False,
    records: int | Iterable[int] = 50,
    variance: bool = True,
    keep_policies: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[int], object] | None = None,
    rescue: Callable[[Training], object] | None = None,
    **pieces: Any,
) -> Training:
    """Train each method from the task's reference policy, and measure it exactly along the way.

    Args:
        methods: names from `rl4llm list`, or anything that `rl4llm.estimator` takes.
        seeds: how many, from 0, or which. A seed's run is the same alone or among others.
        decay: how the learning rate falls to 0 over the steps: "linear", "cosine" or "none".
        epochs: updates on each step's responses; 1 unless the method says otherwise.
        expected: follow the exact mean of each update, with no sampling.
        records: at how many evenly spaced steps to measure, or at which. The first and last always are.
        variance: whether to measure the gradient's variance, by far the dearest figure.
        keep_policies: keep the policy at every record, not only at the last.
        settings: options for the methods that have them, as `--set` gives.
        progress: called with 1 after each step of each method.
        rescue: called with all that was recorded if Ctrl-C or an error stops training, which then goes on up.
        **pieces: kl, beta and the other options of every estimator. The KL term is k1-reward with β = 0.5
            unless given; `beta=0` trains on the reward alone.
    """
    task = make_task(task)
    pieces = {key: value for key, value in pieces.items() if value is not None}
    beta = number("--beta", pieces.get("beta", DEFAULT_BETA), 0)
    if decay not in DECAYS:
        raise unknown("decay", str(decay), DECAYS)
    plan = Training(
        task.name,
        signature_of(task),
        whole("--steps", steps, 1, MAX_STEPS),
        whole("--group-size", group_size, 1, MAX_GROUP),
        number("--learning-rate", learning_rate, 0, 1e3, above=True),
        decay,
        bool(expected),
        runs=(),
    )
    epochs = None if epochs is None else whole("--epochs", epochs, 1, MAX_EPOCHS)
    context = Context(task, _seeds(seeds)[: 1 if expected else None], plan.group_size, plan.expected, epochs)
    marks = _marks(records, plan.steps)
    _check_size(context, len(marks), keep_policies)
    recorders = [
        Recorder(each.name, method, method.beta or beta, variance, keep_policies)
        for each, method in _built(methods, context, settings or {}, pieces)
    ]
    try:
        with working("training", plan.steps * len(recorders)) as advance:
            watchers = [advance, progress] if progress else [advance]
            for recorder in recorders:
                _run(recorder, plan, marks, watchers, rescue is not None)
    except (KeyboardInterrupt, Rl4llmError) as cause:
        # A method that fails at once has nothing to show.
        least = 1 if isinstance(cause, KeyboardInterrupt) else 2
        runs = tuple(recorder.run() for recorder in recorders if len(recorder.kept[0]) >= least)
        if rescue and runs:
            rescue(replace(plan, runs=runs, complete=False))
        raise
    return replace(plan, runs=tuple(recorder.run() for recorder in recorders))


def _built(
    methods: Any, context: Context, settings: Mapping[str, Any], pieces: Mapping[str, Any]
) -> list[tuple[Recipe, Method]]:
    """Every method, checked before any is trained."""
    specs = methods if isinstance(methods, Iterable) and not isinstance(methods, str) else [methods]
    recipes = [recipe(spec) for spec in specs]
    if not recipes:
        raise UsageError("name at least one method to train, such as rloo: `rl4llm list` shows all")
    check_options(recipes, settings, pieces)
    built = [each.build(context, settings, pieces) for each in recipes]
    for each, method in zip(recipes, built, strict=True):
        if not method.samples:
            method.context = replace(method.context, seeds=context.seeds[:1])
        elif (
            len(context.seeds) * context.task.n_prompts * method.responses * context.task.language.length
            > MAX_TOKENS
        ):
            raise TooLargeError(
                f"a step of {each.name} would draw more than {MAX_TOKENS:,} tokens, the limit: "
                "use fewer seeds, or a smaller group or batch"
            )
        if context.expected:
            # At the reference a KL term is 0, and some routes apply there that do so nowhere else.
            start = context.task.reference
            moved = start.with_params(start.params + np.random.default_rng(0).random(start.params.shape))
            method.expected(moved, start if method.epochs > 1 else moved)
    return list(zip(recipes, built, strict=True))


def _run(
    recorder: Recorder,
    plan: Training,
    marks: set[int],
    watchers: Sequence[Callable[[int], object]],
    rescued: bool,
) -> None:
    method = recorder.method
    context = method.context
    if plan.expected or not method.samples:
        cohort = Cohort(context.task, 1)
    else:
        from rl4llm.methods.compiled import CompiledCohort

        cohort = CompiledCohort(context.task, len(context.seeds))
    streams = [np.random.default_rng(seed) for seed in context.seeds]
    recorder.record(cohort, 0)
    try:
        for step in range(plan.steps):
            rate = plan.learning_rate * DECAYS[plan.decay](step / plan.steps)
            if plan.expected:
                expected_step(method, cohort, rate)
            else:
                sampled_step(method, cohort, streams, step, rate)
            if step + 1 in marks:
                recorder.record(cohort, step + 1)
            for watcher in watchers:
                watcher(1)
    except KeyboardInterrupt:
        # Keep the steps since the last record too. A second Ctrl-C gives them up.
        if rescued and (reached := math.ceil(cohort.updates / method.epochs)) > recorder.kept[0][-1].step:
            with suppress(Rl4llmError):
                recorder.record(cohort, reached)
        raise


def sampled_step(method: Method, cohort: Cohort, streams: Streams, step: int, rate: float) -> None:
    collected = method.collect(cohort, streams, step)
    for epoch in range(method.epochs):
        cohort.ascend(method.weigh(cohort, collected, fresh=not epoch), rate)
    method.learn(collected)


def expected_step(method: Method, cohort: Cohort, rate: float) -> None:
    (old,) = cohort.policies()
    for epoch in range(method.epochs):
        current = cohort.policies()[0] if epoch else old
        cohort.ascend(Update(extra=method.expected(current, old)[None]), rate)
    method.learn_expected(old)


def _seeds(seeds: int | Iterable[int]) -> Sequence[int]:
    if not isinstance(seeds, Iterable):
        return range(whole("--seeds", seeds, 1, MAX_SEEDS))
    chosen = [whole("a seed", seed, 0, 2**32 - 1) for seed in seeds]
    if not 1 <= len(set(chosen)) == len(chosen) <= MAX_SEEDS:
        raise UsageError(f"give from 1 to {MAX_SEEDS:,} seeds, all different")
    return chosen


def _marks(records: int | Iterable[int], steps: int) -> set[int]:
    if isinstance(records, Integral) or not isinstance(records, Iterable):
        count = whole("--records", records, 1, MAX_RECORDS)
        return {round(steps * place / count) for place in range(count + 1)}
    return {0, steps, *(whole("a step to record", step, 0, steps) for step in records)}


def _check_size(context: Context, records: int, keep_policies: bool) -> None:
    task, seeds = context.task, len(context.seeds)
    if seeds * task.reference.probs.size > MAX_LOGITS:
        raise TooLargeError(
            f"{seeds} seeds of {task.name} need more than {MAX_LOGITS:,} logits, the limit: "
            f"use --seeds {MAX_LOGITS // task.reference.probs.size} or fewer"
        )
    if seeds * records * (8 * task.n_prompts + keep_policies * task.reference.params.size) > MAX_KEPT:
        raise TooLargeError(
            f"this run would keep more than {MAX_KEPT:,} numbers, the limit: use fewer --records or --seeds"
        )
