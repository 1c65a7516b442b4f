"""k1, k2 and k3 as values and as gradients, and where each KL term comes to rest."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rl4llm import (
    Task,
    fixed_point,
    kl_penalties,
    make_task,
    metrics,
    optimal_policy,
)
from rl4llm.core.arrays import Array
from rl4llm.core.rollouts import listing
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import tagged
from rl4llm.experiments.common.panels import lines, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, times
from rl4llm.report.style import colour

BETA = 0.5
BETAS = (8, 4, 2, 1, 0.5, 0.35, 0.25, 0.18, 0.125)
DIRECTIONS = {"KL(π‖ref)": "cosine_reverse", "KL(ref‖π)": "cosine_forward"}


def _values(task: Task, beta: float) -> Rows:
    """Each estimator summed over one response's tokens, when the policy is π* at this β."""
    policy, every = optimal_policy(task, beta), listing(task)
    gap, chances = every.gather(policy.logprobs - task.reference.logprobs), every.probs(policy)
    kl = metrics.kl_to_ref(task, policy).mean()
    for name, per_token in {"k1": gap, "k2": gap**2 / 2, "k3": np.expm1(-gap) + gap}.items():
        value = per_token.sum(-1)
        mean = (chances * value).sum(-1, keepdims=True)
        spread = np.sqrt((chances * (value - mean) ** 2).sum(-1).mean())
        yield {"estimator": name, "beta": beta, "kl": kl, "mean": mean.mean() / kl, "spread": spread / kl}


def measure() -> Rows:
    task = make_task("default")
    for beta in BETAS:
        yield from tagged(_values(task, beta), "value")
    policy = optimal_policy(task, BETA)
    targets = kl_penalties.kl_gradients(task, policy)
    for term in kl_penalties.KL_TERMS:
        penalty = kl_penalties.penalty(task, term, policy)
        row: dict[str, Any] = {"part": "term", "term": term, "follows": penalty.follows}
        for name, column in DIRECTIONS.items():
            row[column] = None if penalty.follows == "nothing" else _cosine(penalty.gradient, targets[name])
        rest = fixed_point("rloo", task, kl=term, beta=BETA).row("rloo")
        yield row | {"converged": rest.converged, "reward": rest.reward, "kl_to_optimal": rest.kl_to_optimal}


def _cosine(left: Array | None, right: Array) -> float | None:
    return None if left is None else (left * right).sum() / np.linalg.norm(left) / np.linalg.norm(right)


def answer(data: Data) -> Iterator[str]:
    for beta in (BETAS[0], BETAS[-1]):
        rows = data.where(part="value", beta=beta)
        k1, _, k3 = map(Amount, rows["spread"])
        yield (
            f"At a true KL of {rows.value('kl', estimator='k1')} nats, the means of k1, k2 and k3 are "
            f"{listed(map(Amount, rows['mean']))} times it, and k3's standard deviation is {times(k3, k1)} "
            "k1's."
        )
    for row in data.where(part="term").rows:
        reward, distance = Amount(row["reward"]), Amount(row["kl_to_optimal"])
        if not row["converged"]:
            end = f"finds no rest: it goes on ruling out tokens, with reward near {reward}"
        else:
            end = f"rests {'at' if distance < 1e-9 else f'{distance} nats from'} π*, with reward {reward}"
        follows = {"nothing": "is zero on average", None: "follows no KL"}.get(row["follows"])
        yield f"The gradient of {row['term']} {follows or 'is that of ' + row['follows']}, and RLOO {end}."


def draw(data: Data) -> Figure:
    values, terms = data.where(part="value"), data.where(part="term")
    names = list(terms.by("term"))
    with panels(2, 2) as (figure, (mean, spread, slope, rest)):
        lines(mean, values, "kl", "mean", "estimator")
        mean.lines[0].set(linewidth=3, markersize=7)
        mean.set(title="As values: bias", ylabel="mean / true KL")
        lines(spread, values, "kl", "spread", "estimator")
        spread.set(title="As values: noise", ylabel="standard deviation / true KL", yscale="log")
        for axes in (mean, spread):
            axes.set(xlabel="true KL(π‖ref) (nats)", xscale="log")
        for shift, (name, look) in zip((-0.2, 0.2), shades(DIRECTIONS, "with ∇{}").items(), strict=True):
            places = np.arange(len(names)) + shift
            slope.barh(places, terms[DIRECTIONS[name]], 0.4, color=look["color"], label=look["label"])
        slope.set_yticks(range(len(names)), names)
        slope.set(title=f"As gradients, at π* for β = {BETA}", xlabel="cosine of the expected gradient")
        distances = np.where(terms["converged"], terms["kl_to_optimal"], 0.0)
        labels = [f"{row['kl_to_optimal']:.3f}" if row["converged"] else "no rest" for row in terms.rows]
        rest.bar_label(rest.barh(names, distances, color=colour("rloo")), labels, padding=3)
        rest.set(
            title="Where RLOO rests with each", xlabel="KL to π* (nats)", xlim=(0, 1.2 * distances.max())
        )
        for place in np.flatnonzero(np.isnan(terms["cosine_reverse"])):
            slope.text(0.02, float(place), "no gradient", va="center")
        for axes in (slope, rest):
            axes.yaxis.grid(False)
            axes.set(ylabel="KL term", ylim=(len(names) - 0.5, -0.5))
    return figure


EXPERIMENT = Experiment(
    "What do k1, k2 and k3 estimate as values, what do their gradients follow, and where does each end?",
    "Exact, on the default task, over all prompts. A value is one response's sum over tokens, under π* at "
    "a range of β. Gradients are taken at π*, and fixed points are RLOO's with groups of 8, both at β = "
    f"{BETA}.",
    measure,
    answer,
    draw,
)
