"""Importance weights and clips, as the policy moves away from the one that drew the samples."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from rl4llm import make_task
from rl4llm.experiments.common.data import Data, Rows
from rl4llm.experiments.common.measuring import compared
from rl4llm.experiments.common.panels import lines, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import moves

UPDATES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
RULES = ("none", "token", "sequence", "truncated", "clip")
FIGURES = ("scale", "cosine", "variance", "useful_snr", "clipped")
SHOWN = 16


def measure() -> Rows:
    task = make_task("default")
    for updates in UPDATES:
        rows = compared([f"rloo(ratio={rule})" for rule in RULES], task, FIGURES, staleness=updates)
        for rule, row in zip(RULES, rows, strict=True):
            yield {"part": "stale", "rule": rule, "updates": updates, **row, "clipped": row["clipped"] or 0.0}


def answer(data: Data) -> Iterator[str]:
    about = {
        "none": "no ratio",
        "token": "each token's own ratio",
        "sequence": "the whole response's ratio",
        "truncated": "token ratios capped at 2",
        "clip": "PPO's clip at ±0.2",
    }
    for rule, rows in data.by("rule").items():
        cosine, variance = (
            [rows.value(key, updates=updates) for updates in (0, SHOWN)] for key in ("cosine", "variance")
        )
        bound = rows.value("clipped", updates=SHOWN)
        yield (
            f"With {about[rule]}, over {SHOWN} updates the cosine with the true gradient {moves(*cosine)} "
            f"and the variance {moves(*variance)}."
            + f" The bound then holds on {bound:.0%} of tokens."
            * (bound > 0)
        )
    best = [max(RULES, key=lambda rule: data.value("useful_snr", rule=rule, updates=n)) for n in (4, SHOWN)]
    yield f"Useful SNR is highest with {about[best[0]]} after 4 updates, and {about[best[1]]} after {SHOWN}."


def draw(data: Data) -> Figure:
    columns = {
        "cosine": ("Direction", "cosine with the true gradient"),
        "scale": ("Size", "scale (1 if unbiased)"),
        "variance": ("Noise", "variance of the gradient"),
        "clipped": ("Tokens at a bound", "share of tokens"),
    }
    with panels(2, 2) as (figure, axes):
        for each, (column, (title, label)) in zip(axes, columns.items(), strict=True):
            lines(each, data, "updates", column, "rule", "ratio: {}")
            each.set(title=title, xlabel="updates since the samples were drawn", ylabel=label)
        axes[2].set_yscale("log")
    return figure


EXPERIMENT = Experiment(
    "What do importance weights and clipping do as samples go stale?",
    "Exact, for RLOO with groups of 8 on the default task, over all prompts. The reference draws the "
    "samples, and the policy then takes Adam steps along the true gradient.",
    measure,
    answer,
    draw,
)
