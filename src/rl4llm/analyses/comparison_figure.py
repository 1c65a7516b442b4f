"""The figures of a comparison."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from rl4llm.analyses.rows import Cell, Row
from rl4llm.analyses.verdicts import subject
from rl4llm.report import style

if TYPE_CHECKING:
    from rl4llm.analyses.comparison import Comparison

_PANELS = (
    ("useful_snr", "Signal along the true gradient", "useful SNR (higher is better)"),
    ("scale", "Size of the update", "scale (1 is unbiased)"),
    ("cosine", "Direction of the update", "cosine with the true gradient"),
)
_AT_EQUAL_COST = ("efficiency", "Signal at equal cost", "useful SNR per rollout, prompts at random")
_TICKS = 7
_PROMPT_MARKERS = "v<>^sDph"
_TABLE: dict[str, Any] = {"color": "#222", "marker": "x", "markersize": 7, "linestyle": "", "zorder": 3}


def comparison_figure(comparison: Comparison) -> Figure:
    """Against staleness or the group size where there are several, and otherwise estimator by estimator."""
    for key in ("staleness", "group_size"):
        if len({getattr(cell.overall, key) for cell in comparison.cells}) > 1:
            return _curves(comparison.cells, key)
    return _dots(comparison)


def _curves(cells: Sequence[Cell], key: str) -> Figure:
    """One curve for each estimator, of its figures over all prompts."""
    series: dict[str, list[Row]] = {}
    for cell in sorted(cells, key=lambda cell: getattr(cell.overall, key)):
        peers = [each for each in cells if getattr(each.overall, key) == getattr(cell.overall, key)]
        series.setdefault(subject(cell, peers), []).append(cell.overall)
    looks, rows = style.looks(series), {getattr(cell.overall, key): cell.overall for cell in cells}
    panels = _PANELS if key == "staleness" else (_AT_EQUAL_COST, *_PANELS[1:])
    with style.canvas(1, 3, size=(12, 3.7)) as (figure, axes):
        for axis, (name, title, label) in zip(axes, panels, strict=True):
            for series_name, own in series.items():
                places, values = ([getattr(row, each) for row in own] for each in (key, name))
                drawn, look = np.array(values, dtype=float), looks[series_name]
                axis.plot(places, drawn, **look)
                axis.errorbar(
                    places, drawn, [row.error(name) for row in own], fmt="none", color=look["color"]
                )
            axis.set(title=title, ylabel=label)
            _mark_places(axis, key, rows)
            _scale_axis(axis, "y", name, [getattr(cell.overall, name) for cell in cells])
        style.legend_below(figure)
    return figure


def _mark_places(axis: Any, key: str, rows: Mapping[int, Row]) -> None:
    places = sorted(rows)
    least = min(filter(None, places))
    if places[-1] >= 4 * least and np.ptp(np.diff(places)) > 0:
        axis.set_xscale("symlog", base=2, linthresh=least, linscale=0.5)
        axis.set_xticks([], minor=True)
    places = places[:: -(-len(places) // _TICKS)]
    if key == "staleness":
        axis.set_xticks(places, [f"{lag}\n({rows[lag].staleness_kl:.2g})" for lag in places])
        axis.set_xlabel("updates since sampling (KL in nats)")
    else:
        axis.set_xticks(places, map(str, places))
        axis.set_xlabel("responses per prompt, G")


def _dots(comparison: Comparison) -> Figure:
    """One line per estimator: a large dot for all prompts together, and a small mark for each."""
    every = comparison.cells
    labels = [cell.overall.estimator for cell in every]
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
            _scale_axis(axis, "x", name, [*(getattr(row, name) for row in comparison.rows), *beside])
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


def _scale_axis(axes: Any, side: str, name: str, values: Sequence[float | None]) -> None:
    """For the figure `name` along "x" or "y"."""
    known, axis = [value for value in values if value is not None], getattr(axes, f"{side}axis")
    if name in ("scale", "cosine"):
        (axes.axvline if side == "x" else axes.axhline)(1, color="#444", linewidth=0.8, zorder=1)
    if name != "cosine" and known and min(known) > 0 and max(known) > 8 * min(known):
        axes.set(**{f"{side}scale": "log"})
        axis.set_major_locator(LogLocator(numticks=7))
        axis.set_minor_formatter(NullFormatter())
        return
    if name == "cosine":
        gap = max(1 - min(known, default=1.0), 0.01)
        axes.set(**{f"{side}lim": (1 - 1.1 * gap, 1 + 0.1 * gap)})
    elif name == "scale" and known and np.ptp([*known, 1]) < 0.01:
        axes.set(**{f"{side}lim": (0.98, 1.02)})
    axes.locator_params(axis=side, nbins=5)
    axes.ticklabel_format(axis=side, useOffset=False)


def position_figure(rows: Mapping[str, Row]) -> Figure:
    """Signal, variance and the variance's split along the response, or by turn on a task with turns."""
    by_turn = all(row.turns for row in rows.values())
    part = "environment" if by_turn else "choice"
    parts = ["choice", *["environment"] * by_turn, "follow"]
    looks = style.looks(rows)
    with style.canvas(1, 3, size=(11.5, 3.6)) as (figure, axes):
        for name, row in rows.items():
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
        style.legend_below(figure)
    return figure
