"""A plan's figure: each row's useful SNR and drifts, with their intervals."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rl4llm.planning.intervals import Interval
from rl4llm.report import style

if TYPE_CHECKING:
    from rl4llm.planning.result import Plan

_COLUMNS = 3
_COLOURS = {1: "#0072B2", -1: "#D55E00", 0: "#999999"}


def plan_figure(plan: Plan, labels: Sequence[str]) -> Figure:
    """Each estimator's drifts are over the root of its variance, since its own step size means nothing."""
    panels = {"useful SNR of one group": [row.useful_snr for row in plan.rows]}
    for name in plan.rows[0].drift:
        panels[f"drift of {name} / noise"] = [_over_noise(row.drift[name], row.variance) for row in plan.rows]
    rows, size = -(-len(panels) // _COLUMNS), 0.9 + 0.25 * len(labels)
    with style.canvas(rows, _COLUMNS, size=(10, rows * size + 0.5), sharey=True) as (figure, grid):
        grid = grid.ravel()
        for axes, (title, intervals) in zip(grid, panels.items(), strict=False):
            _panel(axes, title, intervals)
        for axes in grid[len(panels) :]:
            axes.remove()
        grid[0].set_yticks(range(len(labels)), [style.literal(textwrap.shorten(each, 60)) for each in labels])
        grid[0].set_ylim(len(labels) - 0.5, -0.5)
        figure.supxlabel(
            "95% intervals: blue is above zero, orange is below, grey cannot be told from zero", fontsize=9
        )
    return figure


def _over_noise(drift: Interval | None, variance: Interval | None) -> Interval | None:
    if drift is None or variance is None or variance.value <= 0:
        return None
    return Interval(*(each / variance.value**0.5 for each in (drift.value, drift.low, drift.high)))


def _panel(axes: Axes, title: str, intervals: Sequence[Interval | None]) -> None:
    axes.set_title(style.literal(textwrap.shorten(title, 44)))
    axes.axvline(0, color="black", linewidth=0.8)
    axes.locator_params("x", nbins=4)
    for place, found in enumerate(intervals):
        if found:
            axes.plot([found.low, found.high], [place, place], color=_COLOURS[found.sign], linewidth=2)
            axes.plot(found.value, place, "o", color=_COLOURS[found.sign])
    if not any(intervals):
        axes.text(
            0.5, 0.5, "this pool cannot tell", ha="center", transform=axes.transAxes, backgroundcolor="white"
        )
