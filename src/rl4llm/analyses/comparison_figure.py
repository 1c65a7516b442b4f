"""The figures of a comparison."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from rl4llm.analyses.comparison import Comparison
from rl4llm.analyses.rows import Row
from rl4llm.analyses.verdicts import cells
from rl4llm.report import style

_PANELS = (
    ("useful_snr", "Signal along the true gradient", "useful SNR (higher is better)"),
    ("scale", "Size of the update", "scale (1 is unbiased)"),
    ("cosine", "Direction of the update", "cosine with the true gradient"),
)
_PROMPT_MARKERS = "v<>^sDph"
_TABLE: dict[str, Any] = {"color": "#222", "marker": "x", "markersize": 7, "linestyle": "", "zorder": 3}


def comparison_figure(comparison: Comparison) -> Figure:
    """One line per estimator: a large dot for all prompts together, and a small mark for each."""
    every = cells(comparison)
    sized = len({cell.overall.group_size for cell in every}) > 1
    labels = [cell.overall.estimator + f", G = {cell.overall.group_size}" * sized for cell in every]
    labels = [label if len(label) <= 48 else f"{label[:14]}…{label[-33:]}" for label in labels]
    size = (9.2 + 0.065 * max(map(len, labels)), min(1.7 + 0.3 * len(every), 60))
    few = comparison.task.n_prompts <= len(_PROMPT_MARKERS)
    with style.canvas(1, 3, size=size, sharey=True) as (figure, axes):
        for axis, (name, title, label) in zip(axes, _PANELS, strict=True):
            for line, cell in enumerate(every):
                colour = style.colour(cell.overall.estimator)
                for prompt, row in enumerate(cell.prompts):
                    _mark(
                        axis,
                        row,
                        name,
                        line,
                        color=colour,
                        marker=_PROMPT_MARKERS[prompt] if few else "|",
                        mfc="none",
                        alpha=0.8,
                    )
                _mark(axis, cell.overall, name, line, color=colour, marker="o", markersize=7)
                if cell.overall.table and cell.overall.table[name] is not None:
                    axis.plot(cell.overall.table[name], line, **_TABLE)
            beside = [cell.overall.table[name] for cell in every if cell.overall.table]
            _scale_axis(axis, name, [*(getattr(row, name) for row in comparison.rows), *beside])
            axis.set(title=title, xlabel=label)
        axes[0].set_yticks(range(len(every)), map(style.literal, labels))
        axes[0].set_ylim(len(every) - 0.4, -0.6)
        keys = [Line2D([], [], color="#444", marker="o", markersize=7, linestyle="", label="all prompts")]
        if every[0].overall.table:
            keys.append(Line2D([], [], label="all prompts, as a table", **_TABLE))
        keys += [
            Line2D(
                [],
                [],
                color="#444",
                marker=marker,
                mfc="none",
                linestyle="",
                label=f"prompt {row.prompt} (r = {row.pass_rate:.2g})",
            )
            for marker, row in zip(_PROMPT_MARKERS, every[0].prompts if few else (), strict=False)
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 5))
    return figure


def _mark(axis: Any, row: Row, name: str, line: int, **look: Any) -> None:
    if (value := getattr(row, name)) is not None:
        axis.errorbar(value, line, xerr=(row.stderr or {}).get(name), linestyle="", elinewidth=1, **look)


def _scale_axis(axis: Any, name: str, values: Sequence[float | None]) -> None:
    known = [value for value in values if value is not None]
    if name != "useful_snr":
        axis.axvline(1, color="#444", linewidth=0.8, zorder=1)
    if name != "cosine" and known and min(known) > 0 and max(known) > 8 * min(known):
        axis.set_xscale("log")
        axis.xaxis.set_major_locator(LogLocator(numticks=7))
        axis.xaxis.set_minor_formatter(NullFormatter())
    elif name == "cosine":
        gap = max(1 - min(known, default=1.0), 0.01)
        axis.set_xlim(1 - 1.1 * gap, 1 + 0.1 * gap)
    if axis.get_xscale() == "linear":
        axis.locator_params(axis="x", nbins=5)
        axis.ticklabel_format(axis="x", useOffset=False)


def position_figure(rows: Sequence[Row]) -> Figure:
    """Signal, variance and the variance's split along the response, or by turn on a task with turns."""
    by_turn = all(row.turns for row in rows)
    part = "environment" if by_turn else "choice"
    parts = ["choice", *["environment"] * by_turn, "follow"]
    sized = len({row.group_size for row in rows}) > 1
    names = [row.estimator + f" (G = {row.group_size})" * sized for row in rows]
    looks = style.looks(names)
    with style.canvas(1, 3, size=(11.5, 3.6 + 0.2 * -(-len(rows) // 4))) as (figure, axes):
        for name, row in zip(names, rows, strict=True):
            series = {
                key: np.array(values)
                for key, values in ((row.turns if by_turn else row.positions) or {}).items()
            }
            tokens = np.arange(1, len(series["signal"]) + 1)
            look = looks[name] | ({"marker": ""} if len(tokens) > 32 else {})
            with np.errstate(all="ignore"):
                squared = np.float64(row.scale or np.nan) ** 2
                share = series[part] / sum(series[each] for each in parts)
                for axis, values in zip(
                    axes, (series["signal"] / squared, series["variance"] / squared, share), strict=True
                ):
                    axis.plot(tokens, values, **look)
        for axis, label in zip(
            axes, ("signal/scale²", "variance/scale²", f"{part}/({' + '.join(parts)})"), strict=True
        ):
            axis.set(xlabel="turn" if by_turn else "token position", ylabel=label, ylim=(0, None))
            axis.locator_params(axis="x", integer=True)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
