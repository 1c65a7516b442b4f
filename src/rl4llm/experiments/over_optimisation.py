"""Optimising a learned reward until the true one falls."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from rl4llm import (
    Policy,
    best_of_n_logprobs,
    make_task,
    metrics,
    optimal_policy,
    train,
)
from rl4llm.core.arrays import Array
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import curves, position, tagged
from rl4llm.experiments.common.panels import panels
from rl4llm.experiments.common.shape import Experiment, Quoted
from rl4llm.experiments.common.words import moves
from rl4llm.report.style import colour
from rl4llm.variants import reward_model_task

PROXIES, STEPS = 12, 400
BETAS = tuple(np.geomspace(20, 0.01, 41).tolist())
DRAWS = tuple(2**power for power in range(15))


def measure() -> Rows:
    gold = make_task("default")
    for seed in range(PROXIES):
        task = reward_model_task(gold, seed=seed)
        policies: list[tuple[str, dict[str, float], Policy | Array]] = [
            *(("optimum", {"beta": beta}, optimal_policy(task, beta)) for beta in BETAS),
            *(("best-of-n", {"n": n}, best_of_n_logprobs(task, n)) for n in DRAWS),
        ]
        for part, pressure, policy in policies:
            true = metrics.expected_reward(gold, policy).mean()
            yield {"part": part, "seed": seed, **pressure, **position(task, policy), "gold_reward": true}
        run = train("rloo", task, beta=0, steps=STEPS, seeds=[seed], records=20, variance=False)[0]
        yield from tagged(curves(run, ("reward", "kl_to_ref", "gold_reward")), "training")


def courses(data: Data, part: str) -> Data:
    """For each proxy, the true reward at the start, at its peak and at the end."""
    rows = []
    for seed, own in data.where(part=part).by("seed").items():
        true = own["gold_reward"]
        figures = {"start": true[0], "peak": true.max(), "end": true[-1]}
        rows.append({"part": part, "seed": seed, **figures, "peak_kl": own["kl_to_ref"][true.argmax()]})
    return Data.of(rows)


def answer(data: Data) -> Iterator[str]:
    ways = {
        "optimum": ("beta", f"Along the proxy's π* as β falls to {BETAS[-1]}"),
        "best-of-n": ("n", f"Under best-of-n as n grows to {DRAWS[-1]:,}"),
        "training": ("step", f"Over {STEPS} steps of RLOO with no KL term"),
    }
    for part, (pressure, way) in ways.items():
        course = courses(data, part)
        start, peak, end = Amount(course["start"].mean()), course.value("peak"), course.value("end")
        yield (
            f"{way}, the proxy's score {moves(*data.ends('reward', pressure, part=part))}. The true reward "
            f"starts at {start}, peaks at {peak} (at a KL of {course.value('peak_kl')} nats) and ends at "
            f"{end}. It ends more than 0.05 below its peak for "
            f"{(course['end'] < course['peak'] - 0.05).sum()} of {PROXIES} proxies, and below its start for "
            f"{(course['end'] < course['start']).sum()}."
        )
    ends = courses(data, "optimum")["end"]
    yield f"From proxy to proxy, π*'s last true reward ranges from {ends.min():.2f} to {ends.max():.2f}."


def quoted(data: Data) -> Iterator[Quoted]:
    course = courses(data, "optimum")
    yield Quoted(
        "true reward of the reference", "0.34", data.value("gold_reward", part="best-of-n", n=1, seed=0)
    )
    yield Quoted("true reward at its peak", "0.73", course.value("peak"))
    yield Quoted("true reward at β = 0.01", "0.24", course.value("end"))


def draw(data: Data) -> Figure:
    titles = {
        "optimum": "π* of the proxy, β falling",
        "best-of-n": "Best-of-n by the proxy",
        "training": "RLOO on the proxy",
    }
    with panels(2, 3) as (figure, axes):
        for part, proxy, true in zip(titles, axes[:3], axes[3:], strict=True):
            ink = colour("rloo") if part == "training" else "#333333"
            for each, column in ((proxy, "reward"), (true, "gold_reward")):
                for rows in data.where(part=part).by("seed").values():
                    each.plot(rows["kl_to_ref"], rows[column], color=ink, alpha=0.55, linewidth=1)
                each.set_xlabel("KL to the reference (nats)")
            proxy.set(title=titles[part], ylabel="the proxy's score")
            true.set(title="True reward, one line a proxy", ylabel="true reward", ylim=(0, 1))
    return figure


EXPERIMENT = Experiment(
    "What happens to the true reward when a learned proxy is optimised hard?",
    f"{PROXIES} Bradley–Terry proxies for the default task, each fitted to its own 2,000 pairs a prompt and "
    "unable to express the true rule. π* and best-of-n are exact for each proxy; RLOO is one sampled run "
    "on each.",
    measure,
    answer,
    draw,
    quoted,
)
