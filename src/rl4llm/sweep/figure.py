"""A sweep's two figures: its figure against a numeric key, and how often each choice is best."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rl4llm.report.style import PALETTE, canvas, legend_below, literal, looks
from rl4llm.sweep.ranking import FIGURES, Entry, label_of

if TYPE_CHECKING:
    from rl4llm.sweep.result import Sweep

MAX_CHOICES, MAX_DOTS, MAX_LABEL = 40, 300, 44
MAX_CURVES, MAX_BANDS, MAX_PANELS, MAX_TICKS = 16, 3, 9, 10
TIED = 0.35


def curves_figure(sweep: Sweep, key: str, varied: Mapping[str, Sequence[Any]]) -> Figure:
    """One curve for each estimator. Other keys that vary get panels while those fit; the rest are pooled."""
    split: list[str] = []
    for other in (other for other in varied if other != key):
        if math.prod(len(varied[each]) for each in (*split, other)) <= MAX_PANELS:
            split.append(other)
    names = list(dict.fromkeys(each.labels["estimator"] for each in sweep.entries))
    title = _title(sweep)
    if len(names) > MAX_CURVES:
        leading = [each.choice for each in sweep.leaders] if sweep.rank == "estimator" else names
        title += f"\n{MAX_CURVES} of {len(names)} estimators are drawn"
        names = [name for name in leading if name in names][:MAX_CURVES]
    styles = {name: look | {"label": literal(label_of(name))} for name, look in looks(names).items()}
    points: dict[tuple[Any, ...], dict[str, dict[Any, list[Entry]]]] = {}
    for each in sweep.entries:
        if each.labels[key] is not None and each.labels["estimator"] in styles:
            curves = points.setdefault(tuple(each.labels[other] for other in split), {})
            curves.setdefault(each.labels["estimator"], defaultdict(list))[each.labels[key]].append(each)
    if any(len(own) > 1 for curves in points.values() for curve in curves.values() for own in curve.values()):
        pooled = [other for other in sweep.entries[0].labels if other not in (key, "estimator", *split)]
        pooled = [other for other in pooled if len({each.labels[other] for each in sweep.entries}) > 1]
        title += f"\nmedian{' and quartiles' * (len(styles) <= MAX_BANDS)} over {', '.join(pooled)}"
    columns = 2 if len(points) == 4 else min(len(points), 3)
    rows = math.ceil(len(points) / columns)
    size = (max(4.2 * columns + 0.6, 6.4), 3.3 * rows + 0.7)
    with canvas(rows, columns, size=size, squeeze=False) as (figure, grid):
        for axes, (setting, curves) in zip(grid.flat, points.items(), strict=False):
            _panel(axes, curves, styles)
            named = (
                f"{other} = {value}" for other, value in zip(split, setting, strict=True) if value is not None
            )
            axes.set(title=_label(", ".join(named)), xlabel=literal(key), ylabel=sweep.judged_by)
        for axes in grid.flat[len(points) :]:
            axes.remove()
        figure.suptitle(title, fontsize=10.5, parse_math=False, wrap=True)
        legend_below(figure)
    return figure


def _panel(axes: Any, curves: Mapping[str, Mapping[Any, list[Entry]]], styles: Mapping[str, Any]) -> None:
    values = sorted({value for curve in curves.values() for value in curve}, key=float)
    places = _places(axes, values)
    for name, curve in curves.items():
        along = [places[value] for value in values if value in curve]
        own = [curve[value] for value in values if value in curve]
        low, median, high = np.transpose(
            [np.quantile([e.value for e in at], (0.25, 0.5, 0.75)) for at in own]
        )
        if len(styles) <= MAX_BANDS:
            axes.fill_between(along, low, high, color=styles[name]["color"], alpha=0.15, linewidth=0)
        axes.plot(along, median, **styles[name], linewidth=1.4, markevery=math.ceil(len(along) / MAX_TICKS))
        if any(errors := [at[0].stderr * (len(at) == 1) for at in own]):
            axes.errorbar(along, median, errors, fmt="none", color=styles[name]["color"], linewidth=1)
    if _spans_decades([each.value for curve in curves.values() for at in curve.values() for each in at]):
        axes.set_yscale("log")


def _places(axes: Any, values: Sequence[Any]) -> dict[Any, float]:
    """Where each value stands. Those that multiply get a logarithmic axis, or with 0 or inf even steps."""
    numbers = np.array([float(value) for value in values])
    positive = numbers[(numbers > 0) & np.isfinite(numbers)]
    multiplying = (
        len(positive) > 1 and positive[-1] >= 4 * positive[0] and not np.allclose(np.diff(positive, 2), 0)
    )
    if multiplying and len(positive) == len(numbers):
        axes.set_xscale("log")
    elif multiplying or not np.isfinite(numbers).all():
        numbers = np.arange(len(numbers), dtype=float)
    elif len(numbers) > MAX_TICKS or np.diff(numbers).min(initial=np.inf) < np.ptp(numbers) / (2 * MAX_TICKS):
        return dict(zip(values, numbers, strict=True))
    step = math.ceil(len(values) / MAX_TICKS)
    axes.set_xticks(numbers[::step], [f"{float(value):g}" for value in values[::step]])
    axes.set_xticks([], minor=True)
    return dict(zip(values, numbers, strict=True))


def _spans_decades(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 1e-9 and max(values) > 30 * min(values)


def _title(sweep: Sweep) -> str:
    title = f"{sweep.command}: best is the {FIGURES[sweep.command][sweep.judged_by]} {sweep.judged_by}"
    return f"{title}, at unequal numbers of rollouts" if sweep.unequal_cost else title


def standings_figure(sweep: Sweep) -> Figure:
    """How often each choice is best, beside the spread of its figure over the settings."""
    shown = sweep.leaders[:MAX_CHOICES]
    styles = looks(each.estimator for each in sweep.summary if each.estimator)
    with canvas(1, 2, size=(10, 1.7 + 0.32 * len(shown)), sharey=True, gridspec_kw={"wspace": 0.06}) as (
        figure,
        (bars, dots),
    ):
        for place, each in enumerate(shown):
            shade, settings = (
                styles[each.estimator]["color"] if each.estimator else PALETTE[4],
                max(each.settings, 1),
            )
            bars.barh(place, 100 * each.best / settings, color=shade, alpha=TIED, height=0.65)
            bars.barh(place, 100 * each.alone / settings, color=shade, height=0.65)
            values = np.array(sweep.values[each.choice])
            if len(values) > MAX_DOTS:
                values = np.quantile(values, np.linspace(0, 1, MAX_DOTS))
            spread = (np.arange(len(values)) * 0.618 + 0.5) % 1 - 0.5
            dots.plot(values, place + 0.5 * spread, "o", color=shade, alpha=0.5, markersize=3.5, mew=0)
            if each.median is not None:
                dots.plot(each.median, place, "|", color="black", markersize=14, mew=1.5)
        if _spans_decades([value for each in shown for value in sweep.values[each.choice]]):
            dots.set_xscale("log")
        bars.set_yticks(range(len(shown)), [_label(each.label) for each in shown])
        bars.set(xlim=(0, 100), ylim=(len(shown) - 0.4, -0.6), xlabel="settings in which it is best, %")
        bars.set_ylabel(literal(sweep.rank))
        dots.set_xlabel(f"{sweep.judged_by} in each setting, and its median")
        kinds = [Patch(color="#555555", label="best alone"), Patch(color="#555555", alpha=TIED, label="tied")]
        figure.legend(handles=kinds, loc="outside lower center", ncols=2)
        figure.suptitle(_title(sweep))
    return figure


def _label(name: str) -> str:
    return literal(name if len(name) <= MAX_LABEL else f"{name[:12]}…{name[13 - MAX_LABEL :]}")
