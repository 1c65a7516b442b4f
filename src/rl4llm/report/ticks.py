"""At least three labelled ticks on every numeric axis, whatever its range."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import (
    Formatter,
    Locator,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    SymmetricalLogLocator,
)

LEAST = 3


class _Enough(Locator):
    """The ticks of the first of these locators that has enough of them in view."""

    def __init__(self, axis: Axis, locators: Sequence[Locator]) -> None:
        self.locators = [*locators, MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=LEAST)]
        for locator in self.locators:
            locator.set_axis(axis)
        self._axis = axis

    def __call__(self) -> list[float]:
        low, high = sorted(self._axis.get_view_interval())
        for locator in self.locators:
            ticks = [tick for tick in locator() if low <= tick <= high]
            if len(ticks) >= LEAST:
                break
        return ticks

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return self.locators[0].nonsingular(v0, v1)

    def view_limits(self, vmin: float, vmax: float) -> tuple[float, float]:
        return self.locators[0].view_limits(vmin, vmax)


class _Numbers(Formatter):
    """Plain numbers where all are of everyday size, and otherwise powers of ten."""

    plain, digits = True, 3

    def set_locs(self, locs: Sequence[float]) -> None:
        self.plain = all(1e-3 <= abs(value) < 1e5 for value in locs if value)
        distinct = (n for n in range(3, 17) if len({f"{value:.{n}g}" for value in locs}) == len(locs))
        self.digits = next(distinct, 17)

    def __call__(self, x: float, pos: int | None = None) -> str:
        if self.plain or not x:
            return self.fix_minus(
                np.format_float_positional(x, max(self.digits, 5), fractional=False, trim="-")
            )
        power = math.floor(math.log10(abs(x)) + 1e-9)
        lead = f"{x / 10.0**power:.{self.digits}g}"
        factor = {"1": "", "-1": "-"}.get(lead, lead + r"{\times}")
        return rf"$\mathdefault{{{factor}10^{{{power}}}}}$"


def ensure_ticks(axis: Axis) -> None:
    """Ticks that were placed by hand, as at names or at chosen sizes, are left alone."""
    locator = axis.get_major_locator()
    if isinstance(locator, MaxNLocator):
        locator.set_params(min_n_ticks=LEAST)
    elif isinstance(locator, LogLocator | SymmetricalLogLocator):
        finer = [LogLocator(subs=subs) for subs in ((1, 3), (1, 2, 5))]
        default_labels = axis.isDefault_majfmt  # type: ignore[attr-defined]
        axis.set_major_locator(_Enough(axis, [locator, *finer] if axis.get_scale() == "log" else [locator]))
        axis.set_minor_formatter(NullFormatter())
        if default_labels:
            axis.set_major_formatter(_Numbers())
