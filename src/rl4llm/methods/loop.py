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
from rl4llm.methods.catalogue import Recipe, recipe
from rl4llm.methods.method import Context, Method
from rl4llm.methods.recorder import Recorder
from rl4llm.methods.results import Training, signature_of
from rl4llm.methods.session import Session, request_of, resumable
from rl4llm.methods.trainer import Plan, Trainer
from rl4llm.options import MAX_STEPS, checked, takes_options
from rl4llm.plumbing import values
from rl4llm.tasks.catalogue import make_task
from rl4llm.usercode.loading import digest_of

STEPS = 1000
MAX_SEEDS = 4096
# Of logits over all seeds, of tokens in a step, and of figures and parameters kept.
MAX_LOGITS, MAX_TOKENS, MAX_KEPT = 25_000_000, 10_000_000, 100_000_000


@takes_options("train", make_task, PIECES)
def train(
    methods: EstimatorLike | Iterable[EstimatorLike],
    task: str | Task = "default",
    *,
    steps: int | None = None,
    budget: int | None = None,
    seeds: int | Iterable[int] = 8,
    seed: int = 0,
    group_size: int = 8,
    draw: str = "independent",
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
    say: Callable[[str], object] = lambda message: None,
    **pieces: Any,
) -> Training:
    """Train each method from the task's reference policy, and measure it exactly along the way.

    A step draws one group per prompt, and the weighted sum of their scores goes to Adam (betas 0.9 and 0.999,
    epsilon 1e-8). Estimators get the KL term k1-reward with β = 0.5 unless told otherwise. `kl="none"` leaves
    it out and still measures the distance to π*; `beta=0` trains on the reward alone. A torch loss or a
    trainer gets no KL term unless asked, so β only sets the π* that it is measured against.

    An estimator that normalises over the batch, as DAPO does, is trained as in a large one: each step draws
    about 32 more groups for those statistics alone, at no cost to a budget. With `groups_per_batch=N` it
    draws N − 1, of prompts chosen by their frequency.

    `control="best"` is solved for each seed before each step, and is learned where it has no exact solve.
    `control="learned"` is fitted to each seed's earlier steps.

    A function that keeps state or draws random numbers gets a copy of its state for each seed and for each
    measurement, and is left as it was. State that cannot be copied or saved is refused before training.

    Off policy, the sampler draws from softmax(top-k((log π + noise)/temperature)) of the policy of `lag`
    steps ago. Without a `correction`, a ratio rule's old policy is that lagged one. With one, it is the
    policy at the start of the step, and the correction answers for the lag and the sampler.

    The limits are 10,000,000 steps, 4,096 seeds, 10,000 records and a lag of 10,000; 25,000,000 logits and
    10,000,000 tokens a step over all seeds; and 100,000,000 numbers kept for each method or for a lag.

    Args:
        methods: names from `rl4llm list`, or anything that `rl4llm.estimator` takes. Every method also takes
            `beta`, `epochs` and a `label` in its spelling.
        task: a name from `rl4llm list`, file.py:name, or a `Task`.
        steps, budget: a run ends after this many steps or rollouts, whichever comes first. With neither it
            takes 1,000 steps. Rollouts are counted over all the prompts that it trains on, with ReMax's
            greedy response and every group that dynamic sampling draws again (up to 64 draws). A fixed data
            set is paid for once, and `exact` takes as many steps as plain groups would buy. Under a budget
            the learning rate decays with the share that is spent.
        seeds: how many, counting up from `seed`, or which. A seed's run is the same alone or among others.
        expected: follow the exact mean of each update, with no sampling. It needs an exact route, which GRPO
            with a KL term in the reward lacks; pair losses need a task of at most 1,500 responses.
        records: at how many evenly spaced steps to measure, or at which. The first and last always are.
        variance: whether to measure the gradient's variance, by far the dearest figure.
        keep_policies: keep the policy at every record, not only at the last.
        settings: options for the methods that have them, as `--set` gives.
        progress: called with 1 after each step of each method.
        rescue: called with all that was recorded if Ctrl-C or an error stops training, which then goes on up.
        save: called with all that was recorded every few seconds, and between methods.
        resume: what `rescue` or `save` was given, under the same options. The result is an unbroken run's.
        say: called with anything worth knowing before the end.

    Returns:
        A `Training`, with one `Run` for each method.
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
    chosen, size = (
        _seeds(seeds, checked("seed", seed))[: 1 if expected else None],
        checked("group_size", group_size),
    )
    context = Context(task, chosen, size, bool(expected), checked("epochs", epochs), checked("draw", draw))
    beta, settings = checked("beta", pieces.get("beta", DEFAULT_BETA)), settings or {}
    _check_size(context, plan, keep_policies)
    trainers = [
        Trainer(
            Recorder(each.name, method, method.beta or beta, variance, keep_policies),
            plan,
            digest_of([each.name, *settings.values(), *pieces.values()]) + method.origin,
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
        draw=context.draw,
        request=request_of([each.recorder.name for each in trainers], context, plan, others),
    )
    return Session(training, trainers, resumable(resume, training, trainers, say), save).run(progress, rescue)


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
            len(context.seeds)
            * context.task.n_prompts
            * (method.responses + method.others)
            * context.task.language.length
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
        # At the reference a KL term is 0, and some routes apply there that do so nowhere else.
        if method.needs_routes:
            start = method.context.task.reference
            moved = start.with_params(start.params + np.random.default_rng(0).random(start.params.shape))
            stale = (method.epochs > 1 and method.context.expected) or (plan.lag and not method.corrects)
            old = start if stale else moved
            method.check_at(Policies(moved, old, plan.sampler(start if plan.lag else old), start))


def _seeds(seeds: int | Iterable[int], first: int) -> Sequence[int]:
    if isinstance(seeds, str):
        seeds = values.integer(1, MAX_SEEDS)("--seeds", seeds)
    if not isinstance(seeds, Iterable):
        seeds = range(first, first + whole("--seeds", seeds, 1, MAX_SEEDS))
    elif first:
        raise UsageError("seed is the first of a number of seeds: give seeds as a count, or leave out seed")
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
