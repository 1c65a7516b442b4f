"""How to split a sample budget, how often a group says nothing, and what that does to a hard prompt."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from rl4llm import make_task, metrics, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import compared, curves, tagged
from rl4llm.experiments.common.panels import count_axis, lines, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import moves

BUDGET = 256
SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
METHODS = ("reinforce", "value-baseline", "rloo", "grpo", "maxrl")
STEPS, SEEDS, GAIN = 200, 12, 0.1


def measure() -> Rows:
    task = make_task("default")
    for row in compared(METHODS, task, ["useful_snr"], prompt=0, group_size=SIZES):
        yield {"part": "budget", **row, "budget_snr": row["useful_snr"] * BUDGET / row["group_size"]}
    for size in SIZES:
        for prompt, rate in enumerate(metrics.no_signal_rate(task, None, size)):
            yield {"part": "no signal", "prompt": prompt, "group_size": size, "no_signal": rate}
    records = [*range(20), *range(20, STEPS, 5)]
    run = train(
        "rloo", task, beta=0, steps=STEPS, seeds=SEEDS, decay="none", records=records, variance=False
    )[0]
    for prompt in range(task.n_prompts):
        yield from tagged(curves(run, ["reward"], prompt), "training", prompt=prompt)


def wait(data: Data, prompt: int) -> float:
    """The first recorded step at which the median seed has gained GAIN in pass rate; infinite if none."""
    steps, rates = data.where(part="training", prompt=prompt).curve("step", "reward")
    return min(steps[rates >= rates[0] + GAIN], default=np.inf)


def answer(data: Data) -> Iterator[str]:
    snr = {method: data.ends("budget_snr", "group_size", part="budget", method=method) for method in METHODS}
    yield (
        f"From {BUDGET // 2} groups of 2 to one of {BUDGET}, RLOO's useful SNR on prompt 0 "
        f"{moves(*snr['rloo'])}. With the exact mean as baseline it {moves(*snr['value-baseline'])}."
    )
    for method in ("grpo", "maxrl"):
        sizes, values = data.where(part="budget", method=method).curve("group_size", "budget_snr")
        yield (
            f"For {method} it {moves(*snr[method])}, and is highest at groups of {sizes[values.argmax()]} "
            f"({Amount(values.max())})."
        )
    starts = data.where(part="training", step=0)
    for prompt in sorted(starts.by("prompt"), key=lambda each: starts.value("reward", prompt=each)):
        silent = data.value("no_signal", part="no signal", prompt=prompt, group_size=8)
        steps = wait(data, prompt)
        yield (
            f"Prompt {prompt} starts at pass rate {starts.value('reward', prompt=prompt):.3f}. There "
            f"{silent:.0%} of groups of 8 have no signal, and the median RLOO run takes "
            f"{steps if steps < np.inf else f'over {STEPS}'} steps to gain {GAIN}."
        )


def draw(data: Data) -> Figure:
    with panels(1, 3) as (figure, (budget, silent, start)):
        lines(budget, data.where(part="budget"), "group_size", "budget_snr")
        budget.set(title=f"{BUDGET} responses to prompt 0", ylabel="useful SNR of the whole batch")
        lines(silent, data.where(part="no signal"), "group_size", "no_signal", "prompt", "prompt {}")
        silent.set(title="Groups with no signal", ylabel="chance that all rewards are equal")
        for axes in (budget, silent):
            count_axis(axes, SIZES)
            axes.set_xlabel("group size")
        lines(start, data.where(part="training"), "step", "reward", "prompt", "prompt {}")
        start.set(title="RLOO with groups of 8", xlabel="step", ylabel="pass rate")
    return figure


EXPERIMENT = Experiment(
    "How should a sample budget be split into groups, and why is a hard prompt slow to start?",
    f"The default task, whose prompt 0 is the hardest. The first two panels are exact. The third is {SEEDS} "
    "sampled runs with no KL term and a constant learning rate.",
    measure,
    answer,
    draw,
)
