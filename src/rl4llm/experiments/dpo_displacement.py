"""DPO on the same pairs, from the same distribution, under three ways of sharing parameters."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

from rl4llm import (
    Policy,
    Task,
    custom_task,
    grad_log_likelihood,
    make_task,
    response_logprobs,
)
from rl4llm.core.adam import Adam
from rl4llm.core.arrays import Array
from rl4llm.core.rollouts import Rollouts, trace
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import position
from rl4llm.experiments.common.panels import line, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import moves, pick
from rl4llm.report.style import colour

BETA, PAIRS, STEPS, SEEDS = 0.5, 100, 200, 6
POLICIES = ("shared features", "one softmax per prefix", "one logit per response")


def near_misses(task: Task, seed: int) -> Array:
    """Response indices, (prompt, pair, 2): a right one from the reference, then it with a token changed."""
    rng, vocab, length = np.random.default_rng(seed), task.language.vocab, task.language.length
    right = np.exp(response_logprobs(task)) * task.outcomes[..., 0]
    chosen = np.array([rng.choice(len(row), PAIRS, p=row / row.sum()) for row in right])
    place = vocab ** rng.integers(length, size=chosen.shape)
    token = chosen // place % vocab
    other = (token + rng.integers(1, vocab, size=chosen.shape)) % vocab
    return np.stack([chosen, chosen + (other - token) * place], axis=-1)


def dpo(pairs: Rollouts, steps: int) -> Iterator[tuple[Policy, Array]]:
    """Full-batch DPO. Yields each step's policy and its log π/π_ref on the pairs, from step 0."""
    task, adam = pairs.task, Adam()
    policy = task.reference
    for _ in range(steps + 1):
        gain = pairs.gather(policy.logprobs - task.reference.logprobs).sum(-1)
        yield policy, gain
        pull = BETA * expit(BETA * (gain[..., 1] - gain[..., 0])) / gain.shape[1]
        gradient = grad_log_likelihood(task, policy, pairs.prompts, pairs, pull[..., None] * [1, -1])
        gradient = policy.combine(policy.pullback(gradient), task.prompt_weights)
        policy = policy.with_params(adam.step(policy.params, gradient))


def measure() -> Rows:
    shared = make_task("loglinear")
    table = replace(shared, reference=Policy(shared.ref_logits))
    flat = custom_task(
        lambda prompt, tokens: shared.outcomes[prompt, tokens[0], 0],
        vocab=shared.language.n_responses,
        length=1,
        prompts=shared.n_prompts,
        reference=response_logprobs(shared)[:, None],
    )
    prompts = np.arange(shared.n_prompts)[:, None, None]
    for name, task in zip(POLICIES, (shared, table, flat), strict=True):
        for seed in range(SEEDS):
            pairs = trace(task, prompts, task.responses()[near_misses(shared, seed)])
            for step, (policy, gain) in enumerate(dpo(pairs, STEPS)):
                if step % 10 == 0:
                    chosen, rejected = gain.mean((0, 1))
                    figures = {"chosen": chosen, "rejected": rejected, "margin": chosen - rejected}
                    figures |= {"chosen_fell": (gain[..., 0] < 0).mean(), **position(task, policy)}
                    yield {"part": "training", "policy": name, "seed": seed, "step": step, **figures}


def answer(data: Data) -> Iterator[str]:
    for name, rows in data.by("policy").items():
        end = rows.where(step=STEPS)
        chosen = end.value("chosen")
        size = f"by {Amount(abs(chosen), chosen.stderr)} nats"
        yield (
            f"With {name}, the chosen responses' mean log-probability "
            f"{pick(0, chosen, f'rises {size}', f'falls {size}', 'does not clearly change')}, and "
            f"{end.value('chosen_fell'):.0%} of them end less likely than they began. The margin over the "
            f"rejected ends at {end.value('margin')}, and the pass rate "
            f"{moves(*rows.ends('reward', 'step'))}."
        )


def draw(data: Data) -> Figure:
    with panels(1, 3) as (figure, axes):
        for each, (name, rows) in zip(axes, data.by("policy").items(), strict=True):
            for column, dashes, marker in (
                ("chosen", "-", "o"),
                ("rejected", "--", "v"),
                ("margin", ":", ""),
            ):
                look = {"color": colour("dpo"), "linestyle": dashes, "marker": marker, "label": column}
                line(each, rows, "step", column, look)
            each.axhline(0, color="black", linewidth=0.8)
            each.set(title=name.capitalize(), xlabel="step", ylabel="change in mean log-probability (nats)")
            each.set_ylim(1.1 * data["rejected"].min(), 1.1 * data["margin"].max())
    return figure


EXPERIMENT = Experiment(
    "Can DPO lower the probability of the very responses that it is told to prefer?",
    f"{SEEDS} sampled sets of {PAIRS} pairs a prompt on the default task's reward: a right response, and "
    f"the same with one token changed. Full-batch DPO at β = {BETA}. The three policies start as one "
    "distribution; shared features are one softmax per position.",
    measure,
    answer,
    draw,
)
