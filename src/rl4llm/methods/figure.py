"""The curves of a training run: the median over seeds, in a band between the quartiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from rl4llm.report.style import canvas, legend_below, looks

if TYPE_CHECKING:
    from rl4llm.methods.results import Training

AXES = {
    "reward": "expected reward",
    "gold_reward": "expected gold reward",
    "kl_to_optimal": "KL(π ‖ π*), nats",
    "kl_to_ref": "KL(π ‖ reference), nats",
    "entropy": "entropy of a response, nats",
    "length": "mean length, tokens",
    "variance": "gradient variance",
}
_LOGARITHMIC = ("kl_to_optimal", "variance")
# A logarithmic axis shows this many decades, so that a run which reaches rounding error hides no other.
_DECADES = 6


def training_figure(training: Training, title: str, names: Sequence[str]) -> Figure:
    """One panel for each of these curves, and one for the reward on each of the first held-out prompts."""
    held_out = [("reward", prompt) for prompt in training.held_out[:3] if "reward" in names]
    panels: list[tuple[str, int | None]] = [*((name, None) for name in names), *held_out]
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows, styles = -(-len(panels) // columns), looks(run.method for run in training.runs)
    with canvas(rows, columns, size=(4.0 * columns + 0.4, 3.0 * rows + 0.5), squeeze=False) as (
        drawing,
        grid,
    ):
        for axes, (name, prompt) in zip(grid.flat, panels, strict=False):
            _panel(axes, training, name, prompt, styles)
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        legend_below(drawing)
        banded = any(len(run.seeds) > 1 for run in training.runs)
        drawing.suptitle(
            title + "\nmedian and quartiles over seeds" * banded, fontsize=10, parse_math=False, wrap=True
        )
    return drawing


def _price(training: Training) -> int:
    return training.group_size * int(np.count_nonzero(training.runs[0].prompt_weights))


def _panel(axes: Any, training: Training, name: str, prompt: int | None, styles: dict[str, Any]) -> None:
    bands = {run: run.band(name, prompt) for run in training.runs if name in run.curves}
    top = max(np.max(high, initial=0, where=np.isfinite(high)) for _, _, high in bands.values())
    logarithmic = name in _LOGARITHMIC and top > 0
    for run, (low, median, high) in bands.items():
        if logarithmic and not high.any():
            continue
        style, along = styles[run.method], run.steps
        if training.budget:
            # A method that draws nothing is shown against what its steps would have bought.
            along = run.band("rollouts")[1] if run.final("rollouts") else along * _price(training)
        axes.fill_between(along, low, high, color=style["color"], alpha=0.18, linewidth=0)
        axes.plot(along, median, **style, markevery=max(1, len(run.steps) // 5), markersize=4, linewidth=1.3)
    if logarithmic:
        axes.set_yscale("log")
        if axes.get_ylim()[0] < top / 10**_DECADES:
            axes.set_ylim(top / 10**_DECADES, 2 * top)
    axes.set(
        xlabel="rollouts" if training.budget else "step",
        ylabel=AXES[name] if prompt is None else f"reward on held-out prompt {prompt}",
    )
