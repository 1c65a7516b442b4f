"""How often each choice is best, beside the spread of its figure over the settings."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from rl4llm.report.style import PALETTE, canvas, colour, literal
from rl4llm.sweep.ranking import FIGURES
from rl4llm.sweep.result import Sweep

MAX_CHOICES, MAX_DOTS, MAX_LABEL = 40, 300, 44
TIED = 0.35


def sweep_figure(sweep: Sweep) -> Figure:
    shown = sweep.leaders[:MAX_CHOICES]
    with canvas(1, 2, size=(10, 1.7 + 0.32 * len(shown)), sharey=True, gridspec_kw={"wspace": 0.06}) as (
        figure,
        (bars, dots),
    ):
        for place, each in enumerate(shown):
            shade, settings = colour(each.estimator) if each.estimator else PALETTE[4], max(each.settings, 1)
            bars.barh(place, 100 * each.best / settings, color=shade, alpha=TIED, height=0.65)
            bars.barh(place, 100 * each.alone / settings, color=shade, height=0.65)
            values = np.array(sweep.values[each.choice])
            if len(values) > MAX_DOTS:
                values = np.quantile(values, np.linspace(0, 1, MAX_DOTS))
            spread = (np.arange(len(values)) * 0.618 + 0.5) % 1 - 0.5
            dots.plot(values, place + 0.5 * spread, "o", color=shade, alpha=0.5, markersize=3.5, mew=0)
            if each.median is not None:
                dots.plot(each.median, place, "|", color="black", markersize=14, mew=1.5)
        every = np.concatenate([sweep.values[each.choice] for each in shown])
        if len(every) and every.min() > 1e-9 and every.max() > 30 * every.min():
            dots.set_xscale("log")
        bars.set_yticks(range(len(shown)), [_label(each.label) for each in shown])
        bars.set(xlim=(0, 100), ylim=(len(shown) - 0.4, -0.6), xlabel="settings in which it is best, %")
        bars.set_ylabel(literal(sweep.rank))
        dots.set_xlabel(f"{sweep.judged_by} in each setting, and its median")
        kinds = [Patch(color="#555555", label="best alone"), Patch(color="#555555", alpha=TIED, label="tied")]
        figure.legend(handles=kinds, loc="outside lower center", ncols=2)
        title = f"{sweep.command}: best is the {FIGURES[sweep.command][sweep.judged_by]} {sweep.judged_by}"
        figure.suptitle(f"{title}, at unequal numbers of rollouts" if sweep.unequal_cost else title)
    return figure


def _label(name: str) -> str:
    return literal(name if len(name) <= MAX_LABEL else f"{name[:12]}…{name[13 - MAX_LABEL :]}")
