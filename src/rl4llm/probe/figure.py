"""The figure of a run that the probe watched."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rl4llm.probe.log import ProbeLog
from rl4llm.report.style import PALETTE, canvas, literal

BLUE, ORANGE = PALETTE[4], PALETTE[0]


def probe_figure(log: ProbeLog) -> Figure:
    """Reward, gradient variance and entropy; and under each, what helps to read it."""
    with canvas(2, 3, size=(12, 6.2), sharex=True) as (figure, axes):
        (reward, variance, entropy), (loss, signal, silent) = axes
        _line(reward, log, "reward", "Reward")
        _trend(reward, log.series("reward"))
        _line(entropy, log, "entropy", "Entropy (nats per token)")
        _line(loss, log, "loss", "Loss (not a measure of progress)")
        _line(silent, log, "no_signal_share", "Share of groups with no signal")
        silent.set_ylim(-0.03, 1.03)
        if max(map(abs, log.series("loss").values()), default=1) < 1e-5:
            loss.set_ylim(-0.01, 0.01)  # Rounding errors should look like the zero that they are.
        _variance(variance, log)
        _signal(signal, log)
        for panel in axes[1]:
            panel.set_xlabel("step")
            panel.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        about = [
            f"{key}: {log.environment[key][:60]}"
            for key in ("date", "device", "driver")
            if key in log.environment
        ]
        title = "".join(filter(str.isprintable, "    ".join(about)))  # SVG forbids control characters.
        figure.suptitle(literal(title), fontsize=9, color="#555555")
    return figure


def _line(panel: Any, log: ProbeLog, name: str, title: str) -> None:
    series = log.series(name)
    panel.set_title(title)
    panel.plot(list(series), list(series.values()), color=BLUE, marker="." if len(series) <= 100 else "")
    if not series:
        panel.text(0.5, 0.5, "not in this run's log", ha="center", color="#555555", transform=panel.transAxes)
        panel.tick_params(left=False, labelleft=False)


def _trend(panel: Any, series: dict[int, float]) -> None:
    """A step's reward depends on its prompts more than on the last update."""
    if len(series) >= 30:
        span = max(10, len(series) // 20)
        steps, values = (
            np.convolve(list(part), np.ones(span) / span, "valid") for part in (series, series.values())
        )
        panel.lines[0].set(alpha=0.3, linewidth=1)
        panel.plot(steps, values, color=BLUE, linewidth=2, label=f"mean of {span}")
        panel.legend()


def _error_bars(panel: Any, log: ProbeLog, name: str, **look: Any) -> None:
    series, errors = log.series(name), log.series(f"{name}_stderr")
    bars = [abs(errors.get(step, 0.0)) for step in series]
    panel.errorbar(list(series), list(series.values()), bars, color=BLUE, elinewidth=0.8, **look)


def _variance(panel: Any, log: ProbeLog) -> None:
    _line(panel, log, "grad_variance", "Gradient variance across groups (± s.e.)")
    _error_bars(panel, log, "grad_variance", linestyle="")
    values = log.series("grad_variance").values()
    if min(values, default=0) > 0:
        panel.set_yscale("log")
        panel.set_ylim(min(values) / 3, max(values) * 3)
    elif positive := [value for value in values if value > 0]:
        panel.set_yscale("symlog", linthresh=min(positive))  # A variance of zero must stay in sight.
        panel.set_ylim(bottom=-min(positive) / 10)


def _signal(panel: Any, log: ProbeLog) -> None:
    title = "Signal and noise in one step's gradient"
    variances, groups = log.series("grad_variance"), log.series("groups")
    noise = {step: value / groups[step] for step, value in variances.items() if groups.get(step)}
    if not noise:
        _line(panel, log, "grad_squared_mean", title)
        return
    panel.set_title(title)
    panel.plot(list(noise), list(noise.values()), color=ORANGE, marker=".", label="noise: variance / groups")
    _error_bars(panel, log, "grad_squared_mean", fmt="o", markersize=3.5, label="signal: squared mean ± s.e.")
    panel.axhline(0, color="#555555", linewidth=0.6)
    if positive := [value for value in noise.values() if value > 0]:
        panel.set_yscale("symlog", linthresh=10.0 ** round(math.log10(min(positive))))
    panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, columnspacing=1)
