"""Whether an estimator with less variance trains better, at equal rollouts and equal tuning."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rl4llm import Task, compare, draw_pool, make_task, plan, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import tagged
from rl4llm.experiments.common.panels import GUIDE
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed
from rl4llm.plumbing.progress import working
from rl4llm.report.style import canvas, colour

# Each method is an estimator and a way to draw its groups, and is judged against a plain one.
METHODS = {
    "rloo": ("rloo", "independent", "rloo"),
    "grpo": ("grpo", "independent", "grpo"),
    "rloo(control=best)": ("rloo(control=best)", "independent", "rloo"),
    "rloo(control=learned)": ("rloo(control=learned)", "independent", "rloo"),
    "grpo(control=learned)": ("grpo(control=learned)", "independent", "grpo"),
    "james-stein": ("james-stein", "independent", "rloo"),
    "rloo, lattice": ("rloo", "lattice", "rloo"),
}
# It takes an exact solve at every step, which only the first policy has.
COSTLY = "rloo(control=best)"
# Each policy's network and KL weight, and the lowest of its learning rates. The others double it.
POLICIES = {
    "a table": (None, 0.0, 0.05),
    "a table with a KL term": (None, 0.5, 0.025),
    "a transformer": ("transformer", 0.0, 0.002),
}
RATES, STEPS, RECORDS, TUNING_SEEDS, SEEDS = 6, 50, 10, 8, 32
MODEL, PARAMETERS, PROMPTS, ROLLOUTS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"layers\.2[4-9]\..*[vo]_proj",
    64,
    16,
)


def _scores(task: Task, method: str, beta: float, rate: float, seeds: range) -> Rows:
    """Each seed's exact objective, E[r] − β·KL(π‖π_ref), as the mean over the run and at its end."""
    estimator, draw, _ = METHODS[method]
    how: dict[str, Any] = {"beta": beta, "steps": STEPS, "records": RECORDS, "variance": False}
    run = train(estimator, task, draw=draw, learning_rate=rate, seeds=seeds, **how)[0]
    for seed, curve in zip(seeds, run.curve("reward") - beta * run.curve("kl_to_ref"), strict=True):
        yield {"rate": rate, "seed": seed, "objective": curve[1:].mean(), "final": curve[-1]}


def trainings(policy: str) -> Rows:
    """The rate is chosen on some seeds, and the method is then judged on others."""
    network, beta, lowest = POLICIES[policy]
    task = make_task("default", network=network)
    methods = [method for method in METHODS if method != COSTLY or policy == next(iter(POLICIES))]
    with working(policy, len(methods)) as advance:
        for method in methods:
            estimator, draw, _ = METHODS[method]
            about: dict[str, Any] = {"policy": policy, "method": method}
            start = compare(estimator, task, draw=draw).row(estimator)  # A KL term is 0 at the start.
            yield {"part": "start", **about, "useful_snr": start.useful_snr, "exact": start.exact}
            tried = {
                rate: list(_scores(task, method, beta, rate, range(TUNING_SEEDS)))
                for rate in (lowest * 2**power for power in range(RATES))
            }
            yield from tagged((row for rows in tried.values() for row in rows), "tuning", **about)
            best = max(tried, key=lambda rate: sum(row["objective"] for row in tried[rate]))
            fresh = range(TUNING_SEEDS, TUNING_SEEDS + SEEDS)
            yield from tagged(_scores(task, method, beta, best, fresh), "training", **about)
            advance()


def correct(completions: Sequence[str], answer: Sequence[str], **_: Any) -> list[float]:
    return [
        float(re.findall(r"\d+", text)[:1] == [right])
        for text, right in zip(completions, answer, strict=True)
    ]


def pooled() -> Rows:
    """Each method's useful SNR over its plain one's, on a real model's sums."""
    pairs = np.random.default_rng(0).integers(1, 10, (PROMPTS, 2))
    prompts = [{"prompt": f"1+2=3\n4+4=8\n{a}+{b}=", "answer": str(a + b)} for a, b in pairs]
    pool = draw_pool(
        MODEL, prompts, correct, rollouts=ROLLOUTS, max_tokens=4, stop="\n", parameters=PARAMETERS
    )
    for method, (estimator, draw, plain) in METHODS.items():
        if draw == "independent" and method not in (plain, COSTLY):
            base, row = plan([plain, estimator], pool).rows
            # A plan gives each row's ratio to the quietest, with the interval of that pair.
            ratio, power = (base.against_quietest, -1) if row.quietest else (row.against_quietest, 1)
            if ratio and ratio.low > 0:
                low, value, high = sorted(each**power for each in (ratio.low, ratio.value, ratio.high))
                yield {
                    "part": "pool",
                    "exact": False,
                    "method": method,
                    "ratio": value,
                    "low": low,
                    "high": high,
                }


def measure() -> Rows:
    yield from pooled()
    for policy in POLICIES:
        yield from trainings(policy)


def objective(data: Data, policy: str, method: str) -> Amount:
    """The mean over the fresh seeds, with its standard error."""
    scores = data.where(part="training", policy=policy, method=method)["objective"]
    return Amount(scores.mean(), scores.std(ddof=1) / np.sqrt(len(scores)))


def gain(data: Data, policy: str, method: str) -> Amount:
    """Over the plain method. They share their seeds, so the error is that of the differences."""
    own, plain = (
        data.where(part="training", policy=policy, method=each)["objective"]
        for each in (method, METHODS[method][2])
    )
    return Amount((own - plain).mean(), (own - plain).std(ddof=1) / np.sqrt(len(own)))


def snr_ratio(data: Data, policy: str, method: str) -> Amount:
    own, plain = (
        data.value("useful_snr", part="start", policy=policy, method=each)
        for each in (method, METHODS[method][2])
    )
    return own.over(plain)


def _rivals(data: Data, policy: str) -> list[str]:
    return [
        method
        for method in data.where(part="training", policy=policy).by("method")
        if method != METHODS[method][2]
    ]


def answer(data: Data) -> Iterator[str]:
    for policy in data.where(part="training").by("policy"):
        plain = (f"{method} averages {objective(data, policy, method)}" for method in ("rloo", "grpo"))
        yield f"With {policy}, {listed(plain)} over the run."
        tried, chosen = (data.where(part=part, policy=policy)["rate"] for part in ("tuning", "training"))
        if chosen.max() == tried.max():
            yield "Some did best at the highest learning rate, so noise did not limit their steps."
        for method in _rivals(data, policy):
            change = gain(data, policy, method)
            clear = abs(change) > 2 * (change.stderr or 0)
            verdict = ("better" if change > 0 else "worse") if clear else "no clearly better or worse"
            yield (
                f"There {method} starts with {snr_ratio(data, policy, method)} times the useful SNR of "
                f"{METHODS[method][2]}, and trains {verdict}: the objective differs by {change}."
            )
    for row in (row for row in data.rows if row["part"] == "pool"):
        yield (
            f"In a pool of SmolLM2, {row['method']} has {Amount(row['ratio'])} times the useful SNR of "
            f"{METHODS[row['method']][2]} (95% interval: {Amount(row['low'])} to {Amount(row['high'])})."
        )


def _bars(axes: Axes, points: dict[str, tuple[float, float, float]], level: float) -> None:
    for place, method in enumerate(_SHOWN):
        if method in points:
            low, value, high = points[method]
            axes.errorbar(
                value, place, xerr=[[value - low], [high - value]], fmt="o", color=colour(METHODS[method][0])
            )
    axes.axvline(level, **GUIDE)


_SHOWN = [method for method in METHODS if method != METHODS[method][2]]


def draw(data: Data) -> Figure:
    policies = list(data.where(part="training").by("policy"))
    with canvas(2, 2, size=(9.6, 6), sharey=True) as (figure, grid):
        for axes, policy in zip(grid.flat, policies, strict=False):
            gains = {method: gain(data, policy, method) for method in _rivals(data, policy)}
            errors = {method: 2 * (each.stderr or 0) for method, each in gains.items()}
            _bars(axes, {m: (each - errors[m], each, each + errors[m]) for m, each in gains.items()}, 0)
            axes.set(title=f"Training {policy}", xlabel="gain over the plain estimator")
        pool = (row for row in data.rows if row["part"] == "pool")
        _bars(grid[1, 1], {row["method"]: (row["low"], row["ratio"], row["high"]) for row in pool}, 1)
        grid[1, 1].set(title="A pool of SmolLM2", xlabel="useful SNR over the plain estimator's")
        grid[0, 0].set_yticks(range(len(_SHOWN)), _SHOWN)
        grid[0, 0].invert_yaxis()
        figure.suptitle("Quieter estimators against plain RLOO or GRPO, with 95% intervals")
    return figure


EXPERIMENT = Experiment(
    "Does an estimator with less variance train better?",
    f"Sampled, on the default task. Every method draws as many rollouts: {STEPS} steps of one group of 8 "
    f"for each of four prompts. Its learning rate is the best of {RATES} on {TUNING_SEEDS} seeds, and it is "
    f"judged on {SEEDS} others, by its exact objective averaged over the run. That is the reward, less 0.5 "
    f"times the KL where there is a KL term. The pool has {ROLLOUTS} rollouts of each of {PROMPTS} "
    "one-digit sums.",
    measure,
    answer,
    draw,
)
