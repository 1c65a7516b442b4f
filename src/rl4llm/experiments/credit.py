"""Reward-to-go, where the gradient sits along a response, and the law of total variance."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from rl4llm import by_position, make_task
from rl4llm.core.arrays import Array
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.panels import lines, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import times

LENGTH = 32
METHODS = ("reinforce", "reward-to-go", "rloo", "state-value-baseline", "exact-advantage")
SOURCES = {
    "choice": "which state and token",
    "follow": "the rest, given those",
    "coupling": "between responses",
}


def measure() -> Rows:
    for name in ("chain", "steps", "steps-dense"):
        task = make_task(name, length=LENGTH)
        for method in METHODS:
            found = vars(by_position(task, method))
            pooled = {key: task.prompt_weights**2 @ values for key, values in found.items()}
            for place in range(LENGTH):
                figures = {key: values[place] for key, values in pooled.items()}
                yield {"part": "positions", "task": name, "method": method, "position": place + 1, **figures}


def total(data: Data, column: str, task: str, method: str) -> Amount:
    return Amount(data.where(task=task, method=method)[column].sum())


def shares(data: Data, task: str) -> Array:
    """Each position's share of the true gradient's squared norm."""
    signal = data.where(task=task, method="reinforce")["signal"]
    return signal / signal.sum()


def answer(data: Data) -> Iterator[str]:
    for task, when in (("steps-dense", "as tokens are written"), ("chain", "at the end")):
        whole, to_go = (total(data, "variance", task, method) for method in METHODS[:2])
        yield (
            f"With reward paid {when} ({task}), reward-to-go's variance of {to_go} is {times(to_go, whole)} "
            f"REINFORCE's {whole}."
        )
    yield (
        f"The last quarter of the tokens holds {shares(data, 'chain')[-LENGTH // 4 :].sum():.0%} of the true "
        f"gradient's squared norm on chain, and {shares(data, 'steps')[-LENGTH // 4 :].sum():.0%} on steps."
    )
    for method in ("reinforce", "state-value-baseline", "exact-advantage"):
        variance, choice, follow = (
            total(data, key, "chain", method) for key in ("variance", "choice", "follow")
        )
        yield (
            f"On chain, {method} has variance {variance}: {choice / variance:.0%} from which state and token "
            f"are drawn, and {follow / variance:.0%} from what is still random given those."
        )


def draw(data: Data) -> Figure:
    with panels(2, 2) as (figure, (noise, signal, *splits)):
        lines(noise, data.where(task="steps-dense"), "position", "variance")
        noise.set(title="Noise by token, on steps-dense", xlabel="token position", yscale="log")
        noise.set_ylabel("variance of the gradient")
        for task, look in shades(("chain", "steps")).items():
            signal.plot(range(1, LENGTH + 1), shares(data, task), markersize=3, **look)
        signal.set(title="Where the true gradient lives", xlabel="token position")
        signal.set_ylabel("share of its squared norm")
        for axes, task in zip(splits, ("steps-dense", "chain"), strict=True):
            left, wholes = np.zeros(len(METHODS)), [total(data, "variance", task, each) for each in METHODS]
            for source, look in shades(SOURCES).items():
                widths = np.array([total(data, source, task, method) for method in METHODS]) / wholes
                starts = np.where(widths < 0, 0, left)
                axes.barh(METHODS, widths, left=starts, color=look["color"], label=SOURCES[source])
                left += widths.clip(0)
            for place, whole in enumerate(wholes):
                axes.text(left.max() + 0.03, place, str(whole), va="center")
            axes.grid(False)
            axes.set(title=f"Sources of variance on {task}", ylabel="estimator", xticks=[0, 0.5, 1])
            axes.set(xlabel="share of the variance (total at right)", ylim=(len(METHODS) - 0.5, -0.5))
            axes.set_xlim(right=1.35)
    return figure


EXPERIMENT = Experiment(
    "Which tokens carry the gradient, and where does its noise come from?",
    f"Exact, for groups of 8 and responses of {LENGTH} tokens, over all prompts. The law of total variance "
    "splits each position's variance by conditioning on its state and token.",
    measure,
    answer,
    draw,
)
