"""Which figures are undefined or lost to rounding, and why. Such a figure becomes NaN."""

from collections.abc import Iterable

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.exact.results import Errors, Moments
from rl4llm.exact.rounding import STEP, TOLERANCE
from rl4llm.exact.truth import Truth

HEADLINE = ("scale", "cosine", "variance", "snr", "useful_snr")
_BEYOND_SCALE = ("cosine", "relative_weight", "length_drift_right", "length_drift_wrong")
_DIRECTION = ("scale", "useful_snr", *_BEYOND_SCALE)
_NOISE = ("variance", "snr", "useful_snr")
_LOST = "is lost to rounding: it is the difference of far larger terms"


class _Blanks:
    """Edits `values` in place. Once all of a row's figures are gone, it gets no further reason."""

    def __init__(self, values: dict[str, Array]) -> None:
        self.values, rows = values, len(values["variance"])
        self.reasons: list[list[str]] = [[] for _ in range(rows)]
        self._open = np.ones(rows, dtype=bool)

    def some(self, where: Array, names: Iterable[str], reason: str) -> None:
        for index in np.flatnonzero(where & self._open):
            self.reasons[index].append(reason)
        for name in self.values.keys() & names:
            self.values[name][where] = np.nan

    def all(self, where: Array, reason: str) -> None:
        self.some(where, (*HEADLINE, *_DIRECTION, "transfer"), reason)
        self._open[where] = False


def blank_undefined(
    truth: Truth,
    moments: Moments,
    signal: Array,
    values: dict[str, Array],
    errors: dict[str, Array],
    bounds: Errors | None,
) -> list[str | None]:
    """Each row's reason. `errors` are standard errors; `bounds` are on rounding, if the mean is exact."""
    blank, variance, noise = _Blanks(values), values["variance"].copy(), errors.pop("signal", None)
    flat = truth.square < 1e-300
    if moments.doubt:
        blank.all(np.ones(len(signal), dtype=bool), moments.doubt)
    blank.all(~np.isfinite(signal), "the token weights are too large for float64")
    if bounds is not None:
        _rounded_away(blank, truth, np.sqrt(np.abs(signal)), variance, bounds, moments.precision)
    elif noise is not None:
        blank.all((variance == 0) & (signal == 0) & ~flat, "no sampled group had any signal: raise --samples")
        drowned = ~(signal > 2 * noise) & (variance > 0)
        blank.some(drowned, ("cosine", "snr"), "the mean's size is lost in sampling noise: raise --samples")
    blank.some(flat, _DIRECTION, "the true gradient is zero, or too small for float64")
    unsure = ~flat & (truth.error > TOLERANCE["float64"])
    blank.some(unsure, (*_DIRECTION, "transfer"), f"the true gradient {_LOST}")
    blank.some(~np.isfinite(variance), _NOISE, "the variance is too large for float64")
    blank.some(variance == 0, ("snr", "useful_snr"), "the variance is zero")
    for name, value in values.items():
        lost = ~np.isfinite(value + errors[name] if name in errors else value)
        if name in HEADLINE:
            why = f"{name} is beyond the range of float64" if noise is None else f"too few samples for {name}"
            blank.some(lost & np.array([not each for each in blank.reasons]), (), why)
        value[lost] = np.nan
    return ["; ".join(each) or None for each in blank.reasons]


def _rounded_away(
    blank: _Blanks, truth: Truth, size: Array, variance: Array, bounds: Errors, precision: str
) -> None:
    """For a mean of this `size`. A `variance` that is nothing but rounding becomes 0 in place."""
    flat, values, tolerance = truth.square < 1e-300, blank.values, TOLERANCE[precision]
    # A mean within its rounding error is zero, if that is far below the true gradient or ĝ's own size.
    beside = np.where(flat, np.where(variance <= bounds.variance, np.inf, variance), truth.square)
    slight = bounds.mean**2 <= (1e3 * STEP[precision]) ** 2 * beside
    silent = (size <= bounds.mean) & slight & np.isfinite(variance)
    variance[silent & (variance <= bounds.variance)] = 0.0
    values["variance"][variance == 0] = 0.0
    lost = ~silent & (bounds.mean > tolerance * size) & np.isfinite(bounds.mean)
    blank.some(lost, (*_DIRECTION, "snr"), f"the expected update {_LOST}")
    blank.some((bounds.variance > tolerance * variance) & (variance > 0), _NOISE, f"the variance {_LOST}")
    for name in ("scale", "snr", "useful_snr"):
        values[name][silent] = 0.0
    blank.some(silent & ~flat, _BEYOND_SCALE, "the expected update is zero, so it has no direction")
    # Every prompt's transfer is along the update of all prompts.
    if "transfer" in values and (silent[-1] or lost[-1]):
        values["transfer"][:] = 0.0 if silent[-1] else np.nan
