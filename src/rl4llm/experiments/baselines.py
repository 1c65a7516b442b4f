"""A baseline's effect on variance, against pass rate, reward offset and reward scale."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from rl4llm import make_task
from rl4llm.core.arrays import Array
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import at_pass_rate, compared, tagged
from rl4llm.experiments.common.panels import GUIDE, lines, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import moves, times

METHODS = ("reinforce", "value-baseline", "optimal-baseline", "rloo")
RATES = (0.01, 0.02, 0.05, *(step / 20 for step in range(2, 19)), 0.95, 0.98, 0.99)
OFFSETS = (-8, -6, -4, -2, -1.5, -1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 4, 6, 8)
SCALES = (0.1, 0.3, 1, 3, 10)


def measure() -> Rows:
    task = make_task("default")
    cases = {
        "default's prompt 0": (task, 0),
        "default's prompt 2": (task, 2),
        "steps at 1 token": (make_task("steps", length=1), 0),
        "steps at 32 tokens": (make_task("steps"), 0),
    }
    for name, (each, prompt) in cases.items():
        for rate in RATES:
            rows = compared(METHODS, each, prompt=prompt, at=at_pass_rate(each, rate))
            yield from tagged(rows, "pass rate", task=name, pass_rate=rate)
    for offset in OFFSETS:
        yield from tagged(compared(METHODS, task.shifted(offset)), "offset", offset=offset)
    for scale in SCALES:
        yield from tagged(compared((*METHODS, "grpo"), task.shifted(scale=scale)), "scale", scale=scale)


def cost(data: Data, task: str) -> Array:
    """The variance with the mean reward as baseline over that with none, at each of RATES."""
    methods = data.where(part="pass rate", task=task).by("method")
    return methods["value-baseline"]["variance"] / methods["reinforce"]["variance"]


def answer(data: Data) -> Iterator[str]:
    for offset in (0, 8):
        none, mean = (data.value("variance", part="offset", offset=offset, method=m) for m in METHODS[:2])
        yield (
            f"With rewards of {offset} or {offset + 1}, the variance with the mean reward as baseline "
            f"({mean}) is {times(mean, none)} with none ({none})."
        )
    plain, standardised = (data.ends("variance", "scale", part="scale", method=m) for m in ("rloo", "grpo"))
    noise = data.ends("useful_snr", "scale", part="scale", method="rloo")
    yield (
        f"As the reward's scale goes from {SCALES[0]} to {SCALES[-1]}, RLOO's variance {moves(*plain)} and "
        f"its useful SNR {moves(*noise)}. GRPO's variance {moves(*standardised)}."
    )
    for task in data.where(part="pass rate").by("task"):
        ratios = cost(data, task)
        harmed = np.array(RATES)[ratios > 1]
        where = f"{len(harmed) or 'none'} of the {len(RATES)} pass rates"
        where += f", from {harmed.min()} to {harmed.max()}" if len(harmed) else ""
        yield (
            f"On {task}, the mean baseline adds variance at {where}. At worst it multiplies the variance "
            f"by {Amount(ratios.max())}, at pass rate {RATES[ratios.argmax()]}."
        )


def draw(data: Data) -> Figure:
    with panels(2, 2) as (figure, (rate, offset, scale, harm)):
        lines(rate, data.where(part="pass rate", task="default's prompt 2"), "pass_rate", "variance")
        rate.set(title="Pass rate, on prompt 2", xlabel="pass rate")
        lines(offset, data.where(part="offset"), "offset", "variance")
        offset.set(title="Reward offset", xlabel="constant added to every reward", yscale="log")
        lines(scale, data.where(part="scale"), "scale", "variance")
        scale.set(title="Reward scale", xlabel="factor on every reward", xscale="log", yscale="log")
        for axes in (rate, offset, scale):
            axes.set_ylabel("variance of the gradient")
        for task, look in shades(data.where(part="pass rate").by("task")).items():
            harm.plot(RATES, cost(data, task), markersize=3, **look)
        harm.axhline(1, **GUIDE)
        harm.set(title="Above 1, the mean baseline does harm", xlabel="pass rate", yscale="log")
        harm.set_ylabel("variance with it / without")
    return figure


EXPERIMENT = Experiment(
    "When does a baseline lower the gradient's variance, and when does it raise it?",
    "Exact, for groups of 8 on the default task, over all prompts unless one is named. A pass rate is set "
    "by tilting the reference towards or away from right answers.",
    measure,
    answer,
    draw,
)
