"""The reported figures: how inner products become them, and which are undefined or lost to rounding.

`from_inner_products` is the arithmetic, which tables, networks, the probe and pools share. `figures` applies
it to an estimator's moments on a task. Its arrays have one entry per prompt and a last one for all prompts
together. NaN marks a figure that is undefined, and `reasons` says why.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.arrays import Array, divide
from rl4llm.exact.results import Draws, Errors, Moments
from rl4llm.exact.rounding import CERTAIN, RARE, STEP, TOLERANCE

if TYPE_CHECKING:
    from rl4llm.exact.truth import Truth

HEADLINE = ("scale", "cosine", "variance", "snr", "useful_snr")
_BEYOND_SCALE = ("cosine", "relative_weight", "length_drift_right", "length_drift_wrong")
_DIRECTION = ("scale", "useful_snr", *_BEYOND_SCALE)
_NOISE = ("variance", "snr", "useful_snr")
_LOST = "is lost to rounding: it is the difference of far larger terms"
COST = ("rollouts", "useful_snr_per_rollout")
# A sampled variance whose standard error is a larger share of it than this is withheld.
_CARRIED = 0.75
# How the relative errors of the true gradient, the mean and the variance add up in a figure, at worst.
_WORST = np.array([2.0, 2.0, 1.0])


def from_inner_products(
    *, square: ArrayLike, along: ArrayLike, signal: ArrayLike, variance: ArrayLike
) -> dict[str, Array]:
    """The headline figures of an estimate ĝ of the true gradient g, entry by entry.

    The arguments broadcast against each other, and may be exact or estimated. Nothing is clipped or hidden: a
    denominator of 0 gives NaN or infinity without a warning, and the root of a negative estimate gives NaN.

    Args:
        square: ‖g‖².
        along: ⟨E ĝ, g⟩.
        signal: ‖E ĝ‖².
        variance: E‖ĝ‖² − ‖E ĝ‖².

    Returns:
        Arrays of the arguments' common shape, by name:

        - `scale`: along/square, which is 1 for an unbiased estimator.
        - `cosine`: between E ĝ and g.
        - `variance`: as given.
        - `snr`: signal/variance, which counts bias as signal.
        - `useful_snr`: sign(cosine)·cosine²·snr, the signal along the true gradient.
    """
    products = np.empty((4, *np.broadcast(square, along, signal, variance).shape))
    products[0], products[1], products[2], products[3] = square, along, signal, variance
    square, along, signal, variance = products
    with np.errstate(all="ignore"):
        scale = along / square
        return {
            "scale": scale,
            "cosine": along / np.sqrt(square) / np.sqrt(signal),
            "variance": variance,
            "snr": signal / variance,
            "useful_snr": scale * np.abs(along) / variance,
        }


@dataclass(frozen=True, eq=False)
class Figures:
    """`errors` are standard errors. `rounding` bounds the relative error of the exact figures shown."""

    values: dict[str, Array]
    errors: dict[str, Array]
    reasons: list[str | None]
    rounding: Array | None = None


def figures(truth: Truth, moments: Moments, size: int) -> Figures:
    """Of groups of this size."""
    with np.errstate(all="ignore"):
        bounds, tolerance, unsure = _bounds(truth, moments), TOLERANCE[moments.precision], None
        if bounds is not None:
            unsure = truth.error + divide(bounds.mean, np.sqrt(truth.pooled(moments.signal)))
        values = truth.compare(moments.estimate(), unsure, tolerance)
        for name, shares in (("clipped", moments.clipped), ("kept", moments.kept)):
            if shares is not None:
                values[name] = truth.pooled(shares, 1)
        errors = {} if moments.draws is None else _standard_errors(truth, moments, moments.draws)
        # Noise can put the whole signal below its part along the true gradient. The errors are from before.
        values["cosine"], useful = values["cosine"].clip(-1, 1), np.abs(values["useful_snr"])
        values["snr"] = np.where(values["snr"] < useful, useful, values["snr"])
        signal, rounding, sure = values.pop("signal"), None, False
        if bounds is not None:
            parts = np.array(
                [truth.error, bounds.mean / np.sqrt(signal), bounds.variance / values["variance"]]
            )
            sure = parts.max() <= TOLERANCE["float64"] and _ordinary(truth, signal, values)
            rounding = RARE + _WORST @ (parts if sure else np.where(parts <= tolerance, parts, 0.0))
        reasons: list[str | None] = [None] * len(signal)
        if not sure:
            reasons = _blank_undefined(truth, moments, signal, values, errors, bounds)
        _add_cost(truth, moments, size, values, errors)
    return Figures(values, errors, reasons, rounding)


def _standard_errors(truth: Truth, moments: Moments, draws: Draws) -> dict[str, Array]:
    """By the jackknife over the blocks of draws."""
    replicas = [truth.compare(estimate) for estimate in draws.jackknife()]
    names = _NOISE if moments.exact_mean else replicas[0]
    errors = {name: jackknife_error([each[name] for each in replicas]) for name in names}
    for name, blocks in (("clipped", draws.clipped), ("kept", draws.kept / draws.drawn[:, None])):
        if getattr(moments, name) is not None:
            errors[name] = error_of_mean([truth.pooled(block, 1) for block in blocks])
    return errors


def jackknife_error(replicas: ArrayLike) -> Array:
    """A standard error of which 1.96 either side covers the truth about 95 times in 100.

    The jackknife's own falls short where blocks are few or skewed. So it is widened to Student's quantile,
    and by the term for skewness in that quantile's Cornish–Fisher expansion (Johnson 1978).

    Args:
        replicas: the figure with each independent block of samples left out in turn, (block, ...).

    Returns:
        One error for each figure, (...).
    """
    gaps = np.asarray(replicas, dtype=float)
    count, gaps = len(gaps), gaps - gaps.mean(0)
    spread, freedom = np.sqrt((gaps**2).mean(0)), count - 1
    skewness = np.abs((divide(gaps, spread) ** 3).mean(0))
    student = 1 + 1.21 / freedom + 1.44 / freedom**2 + 2.5 / freedom**3
    return np.sqrt(freedom) * spread * (student + 0.74 * skewness / np.sqrt(count))


def error_of_mean(values: ArrayLike) -> Array:
    """`jackknife_error` of the mean of independent values, (draw, ...)."""
    values = np.asarray(values, dtype=float)
    return jackknife_error(values / (len(values) - 1))


def _add_cost(
    truth: Truth, moments: Moments, size: int, values: dict[str, Array], errors: dict[str, Array]
) -> None:
    """The responses drawn for one group, and in the last entry for one of each prompt that is trained on."""
    trained = truth.setting.task.prompt_weights > 0
    each = np.full(len(trained), float(size)) if moments.kept is None else size / moments.kept
    values["rollouts"] = rollouts = np.concatenate([each, [each[trained].sum()]])
    values["useful_snr_per_rollout"] = values["useful_snr"] / np.where(rollouts < np.inf, rollouts, np.nan)
    if errors:
        spread = each * errors["kept"][:-1] / values["kept"][:-1] if "kept" in errors else 0 * each
        errors["rollouts"] = np.append(spread, np.linalg.norm(spread[trained]))
        shared = values["useful_snr"] * errors["rollouts"] / rollouts
        errors["useful_snr_per_rollout"] = np.hypot(errors["useful_snr"], shared) / rollouts


def _bounds(truth: Truth, moments: Moments) -> Errors | None:
    """With the entries for all prompts."""
    if moments.rounding is None:
        return None
    found = moments.rounding(False)
    if (found.mean > CERTAIN * np.sqrt(moments.signal)).any():
        found = moments.rounding(True)
    return Errors(truth.pooled(found.mean, 1), truth.pooled(found.variance))


def _ordinary(truth: Truth, signal: Array, values: dict[str, Array]) -> bool:
    """Whether exact figures are so far from 0 and from overflow that none needs a second look."""
    sizes = np.array([signal, truth.square, values["variance"], signal / truth.square])
    return bool(1e-20 < sizes.min() <= sizes.max() < 1e20)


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


def _blank_undefined(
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
    if moments.draws is not None:
        _too_few(blank, moments, errors["variance"] / variance)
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


def _too_few(blank: _Blanks, moments: Moments, shares: Array) -> None:
    """Withhold what the sample cannot show. `shares` are the variances' relative standard errors."""
    assert moments.draws is not None
    for index, share in enumerate(shares):
        reason, row = moments.doubt, np.arange(len(shares)) == index
        if reason is None and _CARRIED < share < np.inf:
            needed = 2 ** np.ceil(np.log2(moments.draws.drawn.sum() * (4 * share) ** 2))
            reason = f"one or two groups carry all of the sampled variance: it needs --samples {needed:.0f}"
        if reason is not None and moments.exact_mean:
            blank.some(row, _NOISE, reason)
        elif reason is not None:
            blank.all(row, reason)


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
    blank.some(
        silent & ~flat,
        _BEYOND_SCALE,
        "the expected update is zero to within rounding, so it has no direction",
    )
    # Every prompt's transfer is along the update of all prompts.
    if "transfer" in values and (silent[-1] or lost[-1]):
        values["transfer"][:] = 0.0 if silent[-1] else np.nan
