"""Every family of methods on its way to π*."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rl4llm import make_task, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import curves, tagged
from rl4llm.experiments.common.panels import line, lines, looks, panels
from rl4llm.experiments.common.shape import Experiment, Quoted
from rl4llm.experiments.common.words import listed, times
from rl4llm.report.style import colour

BETA, STEPS, SEEDS, NEAR = 0.5, 1000, 5, 0.05
FAMILIES = {
    "Policy gradients": ("reinforce", "rloo", "ppo", "grpo", "grpo(kl=k3-loss)"),
    "Preference pairs": ("dpo(pairs=100000)", "dpo(pairs=20000)", "dpo(pairs=5000)", "ipo", "simpo"),
    "Imitation": (
        "distill-on-policy",
        "distill-off-policy",
        "rejection-sampling",
        "rejection-sampling(groups=1)",
    ),
}


def measure() -> Rows:
    task, figures = make_task("default"), ("kl_to_optimal", "kl_to_ref", "reward")
    how: dict[str, Any] = {"beta": BETA, "steps": STEPS, "seeds": SEEDS, "variance": False}
    how["records"] = [25, 50, *range(100, STEPS, 100)]
    for family, methods in {"No sampling": ["exact"], **FAMILIES}.items():
        for run in train(methods, task, **how).runs:
            yield from tagged(curves(run, figures), "training", family=family)


def distances(data: Data) -> dict[str, Amount]:
    """Each method's last KL to π*, nearest first."""
    ends = {name: rows.value("kl_to_optimal") for name, rows in data.where(step=STEPS).by("method").items()}
    return dict(sorted(ends.items(), key=lambda pair: pair[1]))


def answer(data: Data) -> Iterator[str]:
    ends = distances(data)
    yield (
        f"The reference is {data.value('kl_to_optimal', method='exact', step=0)} nats from π*. After "
        f"{STEPS:,} steps the exact gradient is {ends.pop('exact'):.0e} from it."
    )
    for near, where in ((True, f"Within {NEAR} nats"), (False, "Further off")):
        yield f"{where}: {listed(f'{name} ({end})' for name, end in ends.items() if (end < NEAR) == near)}."
    yield (
        f"With k3 in its loss, GRPO's distance is {times(ends['grpo(kl=k3-loss)'], ends['grpo'])} with k1 in "
        f"its reward. With 5,000 pairs, DPO's is {times(ends['dpo(pairs=5000)'], ends['dpo(pairs=100000)'])} "
        "with 100,000."
    )


def quoted(data: Data) -> Iterator[Quoted]:
    book = dict.fromkeys(("rloo", "ppo", "grpo", "distill-on-policy", "rejection-sampling"), "0.005 to 0.02")
    book |= {"dpo(pairs=5000)": "0.2", "dpo(pairs=20000)": "0.05", "dpo(pairs=100000)": "0.02"}
    ends = distances(data)
    for method, figure in book.items():
        yield Quoted(f"KL to π*, {method}", figure, ends[method])


def draw(data: Data) -> Figure:
    with panels(2, 2) as (figure, (*axes, last)):
        for each, family in zip(axes, FAMILIES, strict=True):
            lines(each, data.where(family=family), "step", "kl_to_optimal")
            each.set(title=family, xlabel="step", ylabel="KL to π* (nats)", yscale="log")
        sampled = np.concatenate([data.where(family=family)["kl_to_optimal"] for family in FAMILIES])
        for each in axes:
            line(each, data.where(method="exact"), "step", "kl_to_optimal", looks(["exact"])["exact"])
            each.set_ylim(sampled.min() / 2, sampled.max() * 1.5)
        ends = {name: end for name, end in distances(data).items() if name != "exact"}
        errors = [end.stderr or 0 for end in ends.values()]
        last.barh(list(ends), list(ends.values()), xerr=errors, color=list(map(colour, ends)), log=True)
        last.invert_yaxis()
        last.tick_params("y", labelsize=8)
        last.set(title="At the last step", xlabel="KL to π* (nats)", ylabel="method")
    return figure


EXPERIMENT = Experiment(
    "Do policy gradients, preference losses and imitation all arrive at π*?",
    f"{SEEDS} sampled runs on the default task at β = {BETA}, all with the same Adam and a learning rate "
    "that falls linearly to 0. A step takes 8 responses (32 for rejection sampling, unless groups=1) or "
    "128 pairs a prompt. The KL term is k1-reward unless named.",
    measure,
    answer,
    draw,
    quoted,
)
