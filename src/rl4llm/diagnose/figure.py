"""A real run's curves, with the findings marked."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rl4llm.diagnose.columns import TITLES, title_of
from rl4llm.diagnose.results import Curve, Finding, PassRates, RunDiagnosis
from rl4llm.report.document import printable
from rl4llm.report.style import PALETTE, canvas, legend_below, literal

BLUE, ORANGE = PALETTE[4], PALETTE[0]
_COLOURS = [BLUE, *PALETTE[2:4], *PALETTE[5:]]
_MOST_POINTS = 800
_MOST_PANELS = 18
_SHARES = ("no_signal_share", "tied_at_least", "truncated")
_HEAVY_TAILED = ("grad_norm", "grad_variance", "kl")


def run_figure(run: RunDiagnosis) -> Figure:
    """One panel a curve. Each finding shades its steps in the curve that shows it."""
    names = _shown(run)
    columns = 3 if len(names) > 4 or len(names) == 3 else 1 + (len(names) > 1)
    rows = math.ceil(len(names) / columns) or 1
    size = (max(3.9 * columns, 6), 2.6 * rows + 0.3)
    with canvas(rows, columns, size=size, squeeze=False) as (figure, axes):
        for panel, name in zip(axes.flat, names, strict=False):
            panel.set_title(_title(name))
            _draw(panel, run.curves[name].finite(), BLUE)
            _scale(panel, name, run.curves[name].finite())
            _step_axis(panel, run.from_step, run.to_step)
            _mark(panel, [finding for finding in run.findings if finding.figure == name])
        for panel in axes.flat[len(names) :]:
            panel.remove()
    return figure


def finding_figure(run: RunDiagnosis, finding: Finding) -> Figure:
    """The one curve that shows a finding, small."""
    curve = run.curves[finding.figure].finite()
    with canvas(size=(5.2, 1.9)) as (figure, panel):
        panel.set_title(_title(finding.figure))
        _draw(panel, curve, BLUE)
        _scale(panel, finding.figure, curve)
        _step_axis(panel, run.from_step, run.to_step)
        _shade(panel, finding)
    return figure


def rewards_figure(runs: Sequence[RunDiagnosis]) -> Figure:
    """Several runs' rewards together."""
    with canvas(size=(9, 3.6)) as (figure, panel):
        for index, run in enumerate(run for run in runs if run.reward):
            label = literal(printable(run.path)[-50:])
            _draw(panel, run.curves["reward"].finite(), _COLOURS[index % len(_COLOURS)], label)
        panel.set_ylabel("reward")
        _step_axis(panel, min(run.from_step for run in runs), max(run.to_step for run in runs))
        legend_below(figure)
    return figure


def groups_figure(rates: PassRates) -> Figure:
    """The groups as they were, and the tied share forecast from them."""
    with canvas(1, 2, size=(9, 3)) as (figure, (seen, tied)):
        seen.bar(range(len(rates.counts)), rates.counts, color=BLUE)
        seen.set(title="Logged groups", xlabel="responses that pass", ylabel="groups")
        seen.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=3))
        sizes = [forecast.group_size for forecast in rates.forecasts]
        shares = [forecast.no_signal_share for forecast in rates.forecasts]
        errors = [[s.value - s.low for s in shares], [s.high - s.value for s in shares]]
        tied.errorbar(sizes, [share.value for share in shares], errors, color=BLUE, marker="o", capsize=3)
        tied.set(title="Share of tied groups, with 95% intervals", xlabel="group size", ylim=(0, 1))
        tied.set_xscale("log", base=2)
        ticks = sizes if len(sizes) > 2 else sorted({*sizes, sizes[0] // 2, 2 * sizes[-1]})
        tied.set_xticks(ticks, list(map(str, ticks)))
        tied.minorticks_off()
    return figure


def _shown(run: RunDiagnosis) -> list[str]:
    """The reward, evaluations, the usual figures, then the reward's parts. No finding's is dropped."""
    evaluations, parts = (
        [n for n in run.curves if n.startswith(kind)] for kind in ("evaluation/", "rewards/")
    )
    marked = {finding.figure for finding in run.findings}
    if len(parts) == 1 and "reward" in run.curves and parts[0] not in marked:
        parts = []
    usual = [
        name for name in TITLES if name in run.curves and (name != "characters" or "length" not in run.curves)
    ]
    room = _MOST_PANELS - len(usual)
    others = sorted(evaluations + parts, key=lambda name: name not in marked)[:room]
    names = [
        *usual[:1],
        *(n for n in evaluations if n in others),
        *usual[1:],
        *(n for n in parts if n in others),
    ]
    return names or list(run.curves)[:_MOST_PANELS]


def _title(name: str) -> str:
    title = printable(title_of(name))
    return "\n".join(map(literal, textwrap.wrap(title[:76], 40)))


def _draw(panel: Any, curve: Curve, colour: str, label: str | None = None) -> None:
    """A long curve is drawn as its range, so that a spike stays in sight, under a running mean."""
    steps, values = curve.steps, curve.values
    if len(curve) < 50:
        panel.plot(steps, values, color=colour, marker=".", label=label)
        return
    if len(curve) > _MOST_POINTS:
        starts = np.linspace(0, len(curve), _MOST_POINTS // 2, endpoint=False).astype(int)
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        panel.fill_between(steps[starts], low, high, color=colour, alpha=0.25, linewidth=0.6)
    else:
        panel.plot(steps, values, color=colour, alpha=0.35, linewidth=0.9)
    span = max(5, len(curve) // 30)
    stride = max(1, len(curve) // _MOST_POINTS)
    windows = (np.lib.stride_tricks.sliding_window_view(part, span)[::stride] for part in (steps, values))
    panel.plot(*(window.mean(1) for window in windows), color=colour, linewidth=1.8, label=label)


def _scale(panel: Any, name: str, curve: Curve) -> None:
    values = curve.values
    panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    if not len(values):
        return
    usual = np.median(values[values > 0]) if (values > 0).any() else np.inf
    if name in _SHARES:
        panel.set_ylim(-0.03, 1.03)
    elif name == "loss" and np.abs(values).max() < 1e-5:
        panel.set_ylim(-0.01, 0.01)  # Rounding errors should look like the zero that they are.
    elif name in _HEAVY_TAILED and values.max() > 100 * usual:
        panel.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(usual)))
        panel.yaxis.get_major_locator().set_params(numticks=7)
        panel.set_ylim(bottom=0)


def _step_axis(panel: Any, first: int, last: int) -> None:
    margin = max(0.02 * (last - first), 1 if last - first < 2 else 0.2)
    panel.set(xlabel="step", xlim=(first - margin, last + margin))
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=3))


def _shade(panel: Any, finding: Finding) -> None:
    panel.axvspan(finding.from_step, finding.to_step, color=ORANGE, alpha=0.13, linewidth=0)
    for step in {finding.from_step, finding.to_step}:
        panel.axvline(step, color=ORANGE, linewidth=0.8)


def _mark(panel: Any, findings: Sequence[Finding]) -> None:
    for finding in findings:
        _shade(panel, finding)
    if findings:
        names = ", ".join(dict.fromkeys(finding.id for finding in findings))
        panel.set_title(f"{panel.get_title()}\n{names}", color=ORANGE)
