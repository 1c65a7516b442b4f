"""Panels drawn from rows. Legends go under the axes, where they can cover nothing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy
from numpy.typing import ArrayLike

from rl4llm.experiments.common.data import Data
from rl4llm.report import style
from rl4llm.report.style import MARKERS, canvas

Look: TypeAlias = Mapping[str, Any]
GUIDE: dict[str, Any] = {"color": "#777777", "linestyle": ":", "linewidth": 1.2, "marker": ""}


@contextmanager
def panels(rows: int, columns: int) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure and its axes in reading order. Titles get their letters, and legends are added, at the end."""
    with canvas(rows, columns, size=((4.8 if columns < 3 else 4.1) * columns, 4.0 * rows)) as (figure, grid):
        axes = list(np.ravel(grid))
        yield figure, axes
        for letter, each in zip("abcdef", axes, strict=False):
            title = each.get_title()
            each.set_title("")
            each.set_title(f"({letter}) {title}", loc="left")
        figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.08)
        _add_legends(figure, axes)


def _add_legends(figure: Figure, axes: list[Axes]) -> None:
    """One for the whole figure if its panels show the same series; otherwise one under each."""
    entries = [each.get_legend_handles_labels() for each in axes]
    if len({tuple(labels) for _, labels in entries}) == 1 and entries[0][1]:
        figure.legend(*entries[0], loc="outside lower center", ncols=len(entries[0][1]), handlelength=3)
        return
    for each, (_, labels) in zip(axes, entries, strict=True):
        if labels:
            widest = max(map(len, labels))
            each.legend(
                loc="upper center",
                bbox_to_anchor=(0.5, 0),
                bbox_transform=offset_copy(each.transAxes, figure, y=-32, units="points"),
                ncols=1 if widest > 20 else 3 if widest < 12 and len(labels) == 3 else 2,
                handlelength=2.6,
                columnspacing=1.0,
            )


def looks(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Line properties under which a method has one colour in every experiment."""
    return style.looks(methods, own_colours=True)


def shades(values: Iterable[Any], label: str = "{}") -> dict[Any, dict[str, Any]]:
    """Line properties for series that are not methods: browns, which no method has."""
    values = list(values)
    colours = colormaps["copper"](np.linspace(0.12, 0.85, len(values)))
    return {
        value: {
            "color": tuple(colours[i]),
            "marker": MARKERS[i],
            "linestyle": ("-", "--", "-.")[i % 3],
            "label": label.format(value),
        }
        for i, value in enumerate(values)
    }


def marks(axes: Axes, x: ArrayLike, y: ArrayLike, look: Look, **changes: Any) -> None:
    """Points in a series' look, joined only if `changes` give a line style."""
    merged: dict[str, Any] = {**look, "linestyle": "", **changes}
    axes.plot(x, y, **merged)


def line(axes: Axes, data: Data, x: str, y: str, look: Look) -> None:
    """y against x. Over seeds it is the median, in a band between the quartiles."""
    across, middle = data.curve(x, y)
    axes.plot(across, middle, **{"markevery": max(len(across) // 8, 1), "markersize": 4, **look})
    if len(across) < len(data.rows):
        low, high = np.transpose([np.quantile(group[y], [0.25, 0.75]) for group in data.by(x).values()])
        axes.fill_between(across, low, high, color=look["color"], alpha=0.18, linewidth=0)


def lines(axes: Axes, data: Data, x: str, y: str, by: str = "method", label: str = "{}") -> None:
    """One line per value of a column: a method in its own colour, anything else in `shades`."""
    groups = data.by(by)
    styles = looks(groups) if by == "method" else shades(groups, label)
    for name, group in groups.items():
        line(axes, group, x, y, styles[name])


def bars(axes: Axes, data: Data, x: str, y: str, by: str, styles: Mapping[Any, Look]) -> None:
    """For each x, one bar per value of the column `by`."""
    groups = data.by(by)
    width = 0.8 / len(groups)
    for place, (name, group) in enumerate(groups.items()):
        across, heights = group.curve(x, y)
        centres = np.arange(len(across)) - 0.4 + (place + 0.5) * width
        axes.bar(centres, heights, width, color=styles[name]["color"], label=styles[name]["label"])
    axes.set_xticks(range(len(across)), map(str, across))
    axes.xaxis.grid(False)


def count_axis(axes: Axes, ticks: Iterable[int]) -> None:
    """A logarithmic x axis of whole numbers."""
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.FixedLocator(list(ticks)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
