"""Variance and the pull of 1/length, from 2 to 4,096 tokens."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from rl4llm import Task, finite_state_task, make_task
from rl4llm.experiments.common.data import Data, Rows
from rl4llm.experiments.common.measuring import compared, tagged
from rl4llm.experiments.common.panels import count_axis, lines, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, moves, pick, times

LENGTHS = (2, 4, 16, 64, 256, 1024, 4096)
TASKS = ("chain", "steps")
METHODS = (
    "reinforce", "value-baseline", "optimal-baseline", "rloo", "state-value-baseline",
    "gae", "gae(noise=0.05)",
)  # fmt: skip
PER_LENGTH = "rloo(aggregation=response-mean)"


def steps_with_an_end(length: int) -> Task:
    """`steps` with an end token, drawn as in chain-eos. It pays for content with no wrong token in it."""
    right, wrong, end = range(3)
    hazard, sure = min(0.5, 2 / length), 2 ** (-1 / length)

    def step(prompt: int, place: int, flawless: bool, token: int) -> tuple[bool, float]:
        flawless = flawless and token != wrong
        return flawless, float(flawless and (place > 0 if token == end else place == length - 1))

    chances = {right: (1 - hazard) * sure, wrong: (1 - hazard) * (1 - sure), end: hazard}
    return finite_state_task(
        step, start=True, vocab=3, length=length, eos=end, reference=lambda *_: list(chances.values())
    )


def measure() -> Rows:
    for length in LENGTHS:
        for name, ended in zip(
            TASKS, (make_task("chain-eos", length=length), steps_with_an_end(length)), strict=True
        ):
            task = make_task(name, length=length)
            yield from tagged(compared(METHODS, task), "noise", task=name, length=length)
            for lengths, each in (("fixed length", task), ("with an end token", ended)):
                rows = compared([PER_LENGTH], each, ["cosine"])
                yield from tagged(rows, "turn", task=name, length=length, lengths=lengths)


def power(data: Data, task: str, method: str) -> float:
    """The a in variance ∝ length^a, between the two longest lengths."""
    lengths, variances = np.log(
        data.where(part="noise", task=task, method=method).curve("length", "variance")
    )
    return (variances[-1] - variances[-2]) / (lengths[-1] - lengths[-2])


def answer(data: Data) -> Iterator[str]:
    for task in TASKS:
        laws: dict[float, list[str]] = {}
        for method in METHODS:
            laws.setdefault(round(power(data, task, method), 1) + 0.0, []).append(method)
        growth = (
            f"{pick(0, a, f'grows as length^{a:g}', f'shrinks as length^{a:g}', 'is level')} for "
            f"{listed(names)}"
            for a, names in laws.items()
        )
        yield f"On {task}, past {LENGTHS[-2]:,} tokens the variance {'; it '.join(growth)}."
        none, mean, critic, gae = (
            data.value("useful_snr", part="noise", task=task, length=LENGTHS[-1], method=method)
            for method in ("reinforce", "rloo", "state-value-baseline", "gae")
        )
        yield (
            f"There, at {LENGTHS[-1]:,} tokens, RLOO's useful SNR is {times(mean, none)} REINFORCE's "
            f"{none}. An exact critic as a baseline is {times(critic, mean)} RLOO, and in GAE it is "
            f"{times(gae, mean)} RLOO."
        )
    for task in TASKS:
        fixed, ended = (
            rows.ends("cosine", "length")
            for rows in data.where(part="turn", task=task).by("lengths").values()
        )
        yield (
            f"From {LENGTHS[0]} to {LENGTHS[-1]:,} tokens, the cosine of the update under 1/length "
            f"{moves(*fixed)} on {task}. With an end token it {moves(*ended)}."
        )


def draw(data: Data) -> Figure:
    with panels(2, 3) as (figure, axes):
        for task, (variance, snr, turn) in zip(TASKS, (axes[:3], axes[3:]), strict=True):
            lines(variance, data.where(part="noise", task=task), "length", "variance")
            variance.set(title=f"Variance on {task}", ylabel="variance of the gradient", yscale="log")
            lines(snr, data.where(part="noise", task=task), "length", "useful_snr")
            snr.set(title=f"Signal to noise on {task}", ylabel="useful SNR", yscale="log")
            for each in (variance, snr):
                # Several methods coincide: each line is thinner than the one that it may cover.
                for drawn, width in zip(each.lines, np.geomspace(5, 1, len(METHODS)), strict=True):
                    drawn.set(linewidth=width, markersize=2 + 1.6 * width)
            lines(turn, data.where(part="turn", task=task), "length", "cosine", "lengths")
            turn.set(title=f"Dividing by length on {task}", ylabel="cosine with the true gradient")
            turn.set_ylim(min(data.where(part="turn")["cosine"].min(), 0) - 0.05, 1.05)
        for each in axes:
            count_axis(each, LENGTHS)
            each.set_xlabel("longest response (tokens)")
    return figure


EXPERIMENT = Experiment(
    "What happens to variance, and to the bias of 1/length, as responses grow to thousands of tokens?",
    "Exact, for groups of 8, over all prompts. On chain only the last dozen tokens matter; on steps all "
    "do. GAE has λ = 0.95 and the exact critic, or one that is off by 0.05. The last column divides RLOO "
    "by length, which can only turn it where lengths differ: chain-eos, and a three-token steps with an "
    "end token.",
    measure,
    answer,
    draw,
)
