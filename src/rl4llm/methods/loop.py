"""`train`: check what is asked, and build each method."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from rl4llm.core.policy import Policies
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, whole
from rl4llm.estimators.resolver import DEFAULT_BETA, PIECES, EstimatorLike, distinctly_named, shared_out
from rl4llm.methods.lookup import Recipe, recipe
from rl4llm.methods.method import Context, Method
from rl4llm.methods.recorder import Recorder
from rl4llm.methods.results import Training, signature_of
from rl4llm.methods.resuming import request_of, resumable
from rl4llm.methods.session import Session
from rl4llm.methods.trainer import Plan, Trainer
from rl4llm.options import MAX_STEPS, checked, known_keywords
from rl4llm.tasks.catalogue import make_task
from rl4llm.usercode.loading import digest_of

STEPS = 1000
MAX_SEEDS = 4096
# Of logits over all seeds, of tokens in a step, and of figures and parameters kept.
MAX_LOGITS, MAX_TOKENS, MAX_KEPT = 25_000_000, 10_000_000, 100_000_000


@known_keywords(PIECES)
def train(
    methods: EstimatorLike | Iterable[EstimatorLike],
    task: str | Task = "default",
    *,
    steps: int | None = None,
    budget: int | None = None,
    seeds: int | Iterable[int] = 8,
    group_size: int = 8,
    learning_rate: float | None = None,
    decay: str = "linear",
    epochs: int | None = None,
    expected: bool = False,
    lag: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    sampler_noise: float = 0.0,
    sampler_seed: int = 0,
    records: int | Iterable[int] = 50,
    variance: bool = True,
    keep_policies: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[int], object] | None = None,
    rescue: Callable[[Training], object] | None = None,
    save: Callable[[Training], object] | None = None,
    resume: Training | None = None,
    **pieces: Any,
) -> Training:
    """Train each method from the task's reference policy, and measure it exactly along the way.

    Args:
        methods: names from `rl4llm list`, or anything that `rl4llm.estimator` takes.
        steps, budget: a run ends after this many steps or rollouts, whichever comes first. With neither it
            takes 1,000 steps. Rollouts are counted over all the prompts that it trains on.
        seeds: how many, from 0, or which. A seed's run is the same alone or among others.
        learning_rate: Adam's, at the first step: 0.05 unless given, and 0.002 for a network.
        decay: how the learning rate falls to 0 over the steps: "linear", "cosine" or "none".
        epochs: updates on each step's responses; 1 unless the method says otherwise.
        expected: follow the exact mean of each update, with no sampling.
        lag: responses come from the policy of this many steps ago.
        temperature, top_k: the sampler's.
        sampler_noise, sampler_seed: the deviation and the seed of a fixed error in the sampler's logits.
        records: at how many evenly spaced steps to measure, or at which. The first and last always are.
        variance: whether to measure the gradient's variance, by far the dearest figure.
        keep_policies: keep the policy at every record, not only at the last.
        settings: options for the methods that have them, as `--set` gives.
        progress: called with 1 after each step of each method.
        rescue: called with all that was recorded if Ctrl-C or an error stops training, which then goes on up.
        save: called with all that was recorded every few seconds, and between methods.
        resume: what `rescue` or `save` was given, under the same options. The result is an unbroken run's.
        **pieces: kl, beta and the other options of every estimator. The KL term is k1-reward with β = 0.5
            unless given; `beta=0` trains on the reward alone.
    """
    task = make_task(task)
    pieces = {key: value for key, value in pieces.items() if value is not None}
    plan = Plan(
        STEPS if steps is None and budget is None else checked("steps", steps),
        checked("budget", budget),
        checked("learning_rate", learning_rate) or task.reference.learning_rate,
        checked("decay", decay),
        _records(records),
        checked("lag", lag) or 0,
        Sampler.of(task.language.vocab, temperature, top_k, sampler_noise, sampler_seed),
    )
    chosen, size = _seeds(seeds)[: 1 if expected else None], checked("group_size", group_size)
    context = Context(task, chosen, size, bool(expected), checked("epochs", epochs))
    beta, settings = checked("beta", pieces.get("beta", DEFAULT_BETA)), settings or {}
    _check_size(context, plan, keep_policies)
    trainers = [
        Trainer(
            Recorder(each.name, method, method.beta or beta, variance, keep_policies),
            plan,
            digest_of([each.name, *settings.values(), *pieces.values()]),
        )
        for each, method in _built(methods, context, settings, pieces)
    ]
    _check_trainers(trainers, plan, pieces)
    others = {"variance": variance, "keep_policies": keep_policies, "set": settings, **pieces}
    training = Training(
        task.name,
        signature_of(task),
        plan.steps or 0,
        size,
        plan.learning_rate,
        plan.decay,
        context.expected,
        runs=(),
        budget=plan.budget,
        lag=plan.lag,
        sampler=plan.sampler,
        request=request_of([each.recorder.name for each in trainers], context, plan, others),
    )
    return Session(training, trainers, resumable(resume, training, trainers), save).run(progress, rescue)


def _built(
    methods: Any, context: Context, settings: Mapping[str, Any], pieces: Mapping[str, Any]
) -> list[tuple[Recipe, Method]]:
    """Every method, checked before any is trained."""
    specs = list(methods) if isinstance(methods, Iterable) and not isinstance(methods, str) else [methods]
    for spec in (each for each in specs if isinstance(each, str) and specs.count(each) > 1):
        raise UsageError(f"{spec} is given twice: keep one, or give each its own label or options")
    recipes = distinctly_named([recipe(spec, settings) for spec in specs])
    if not recipes:
        raise UsageError("name at least one method to train, such as rloo: `rl4llm list` shows all")
    shares = shared_out(recipes, settings, pieces)
    built = [each.build(context, own, pieces) for each, own in zip(recipes, shares, strict=True)]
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
    return list(zip(recipes, built, strict=True))


def _check_trainers(trainers: Sequence[Trainer], plan: Plan, pieces: Mapping[str, Any]) -> None:
    if pieces.get("correction") not in (None, "none") and not plan.lag and plan.sampler.faithful:
        raise UsageError(
            "--correction has no effect, as training samples from the old policy itself: "
            "add --lag, --temperature, --top-k or --sampler-noise, or use --ratio"
        )
    for trainer in trainers:
        method = trainer.method
        if trainer.steps > MAX_STEPS:
            raise TooLargeError(f"--budget buys more than {MAX_STEPS:,} steps, the limit: lower it")
        if method.context.expected:
            # At the reference a KL term is 0, and some routes apply there that do so nowhere else.
            start = method.context.task.reference
            moved = start.with_params(start.params + np.random.default_rng(0).random(start.params.shape))
            stale = method.epochs > 1 or (plan.lag and not method.corrects)
            old = start if stale else moved
            method.expected(Policies(moved, old, plan.sampler(start if plan.lag else old), start))


def _seeds(seeds: int | Iterable[int]) -> Sequence[int]:
    if not isinstance(seeds, Iterable):
        return range(whole("--seeds", seeds, 1, MAX_SEEDS))
    chosen = [whole("a seed", seed, 0, 2**32 - 1) for seed in seeds]
    if not 1 <= len(set(chosen)) == len(chosen) <= MAX_SEEDS:
        raise UsageError(f"give from 1 to {MAX_SEEDS:,} seeds, all different")
    return chosen


def _records(records: int | Iterable[int]) -> int | tuple[int, ...]:
    if isinstance(records, Integral | str) or not isinstance(records, Iterable):
        return checked("records", records)
    return tuple(whole("a step to record", step, 0, MAX_STEPS) for step in records)


def _check_size(context: Context, plan: Plan, keep_policies: bool) -> None:
    records = 2 + (plan.records if isinstance(plan.records, int) else len(plan.records))
    records = min(records, 1 + (plan.steps or records))
    for step in () if isinstance(plan.records, int) else plan.records:
        whole("a step to record", step, 0, plan.steps or MAX_STEPS)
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
    if seeds * min(plan.lag, plan.steps or plan.lag) * task.reference.params.size > MAX_KEPT:
        raise TooLargeError(
            f"--lag would keep more than {MAX_KEPT:,} parameters, the limit: lower it, or use fewer --seeds"
        )
