"""What each way of giving credit to turns buys in noise as episodes grow."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from rl4llm import by_position, make_task
from rl4llm.experiments.common.data import Data, Rows
from rl4llm.experiments.common.measuring import compared, tagged
from rl4llm.experiments.common.panels import GUIDE, count_axis, lines, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, moves, times

HORIZONS = (10, 25, 50, 100)
EXACT = ("rloo", "turn-outcome", "turn-reward-to-go", "turn-reward-to-go(gamma=0.95)", "turn-gae")
SAMPLED = ("turn-sample", "mt-grpo", "gigpo", "gigpo(gamma=1)", "rows-copy")
SEEDS, GROUPS = 4, 200


def measure() -> Rows:
    for turns in HORIZONS:
        task, figures = make_task("trail", length=turns), ["useful_snr"]
        yield from tagged(compared(EXACT, task, figures), "exact", turns=turns)
        for seed in range(SEEDS):
            rows = compared(SAMPLED, task, figures, samples=GROUPS, seed=seed)
            yield from tagged(rows, "sampled", turns=turns, seed=seed)
        for method in EXACT:
            found = by_position(task, method, turns=True)
            share = float(found.environment.sum() / found.variance.sum())
            yield {"part": "replies", "method": method, "turns": turns, "environment": share}


def answer(data: Data) -> Iterator[str]:
    last, span = HORIZONS[-1], f"from {HORIZONS[0]} to {HORIZONS[-1]} turns"
    exact, sampled = (data.where(part=part) for part in ("exact", "sampled"))
    rloo = exact.value("useful_snr", method="rloo", turns=last)
    yield f"RLOO's useful SNR {moves(*exact.ends('useful_snr', 'turns', method='rloo'))} {span}."
    ends = {
        method: rows.value("useful_snr", turns=last)
        for part in (exact, sampled)
        for method, rows in part.by("method").items()
        if method != "rloo"
    }
    forward = (f"{method} is {times(snr, rloo)} RLOO" for method, snr in ends.items() if snr > 0)
    backward = [f"{method} ({snr})" for method, snr in ends.items() if snr <= 0]
    yield f"At {last} turns, {listed(forward)}."
    if backward:
        yield f"A useful SNR below 0, of an update that loses reward, is found for {listed(backward)}."
    shares = data.where(part="replies").ends("environment", "turns", method="rloo")
    yield f"The share of RLOO's variance that comes from an episode's own replies {moves(*shares)} {span}."


def draw(data: Data) -> Figure:
    with panels(1, 3) as (figure, (exact, sampled, replies)):
        lines(exact, data.where(part="exact"), "turns", "useful_snr")
        exact.set(title="Exact")
        lines(sampled, data.where(part="exact", method="rloo"), "turns", "useful_snr")
        lines(sampled, data.where(part="sampled"), "turns", "useful_snr")
        sampled.set(title="Sampled, beside RLOO")
        for each in (exact, sampled):
            each.axhline(0, **GUIDE)
            each.set_ylabel("useful SNR (below 0: loses reward)")
        lines(replies, data.where(part="replies"), "turns", "environment")
        replies.set(title="The environment's share", ylabel="share of the variance", ylim=(0, None))
        for each in (exact, sampled, replies):
            count_axis(each, HORIZONS)
            each.set_xlabel("turns")
    return figure


EXPERIMENT = Experiment(
    "What does credit by turn buy in noise as the horizon grows?",
    "Groups of 8 on trail at the reference, over all prompts. Methods that compare turns across a group are "
    f"sampled, from {GROUPS} groups a prompt for each of {SEEDS} seeds. "
    "turn-gae has λ = 0.95 and the exact critic.",
    measure,
    answer,
    draw,
)
