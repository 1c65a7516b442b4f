"""The reported figures, from an estimator's moments and the true gradient.

Every array here has one entry per prompt and a last one for all prompts together. NaN marks a figure
that is undefined, and `reasons` says why.
"""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.exact.results import Draws, Errors, Moments
from rl4llm.exact.rounding import CERTAIN, RARE, TOLERANCE
from rl4llm.exact.truth import Truth
from rl4llm.exact.undefined import HEADLINE as HEADLINE
from rl4llm.exact.undefined import blank_undefined

COST = ("rollouts", "useful_snr_per_rollout")
# How the relative errors of the true gradient, the mean and the variance add up in a figure, at worst.
_WORST = np.array([2.0, 2.0, 1.0])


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
            reasons = blank_undefined(truth, moments, signal, values, errors, bounds)
        _add_cost(truth, moments, size, values, errors)
    return Figures(values, errors, reasons, rounding)


def _standard_errors(truth: Truth, moments: Moments, draws: Draws) -> dict[str, Array]:
    """By the jackknife over the blocks of draws."""
    replicas = [truth.compare(estimate) for estimate in draws.jackknife()]
    root, names = (
        np.sqrt(len(replicas) - 1),
        ("variance", "snr", "useful_snr") if moments.exact_mean else replicas[0],
    )
    errors = {name: root * np.std([each[name] for each in replicas], axis=0) for name in names}
    for name, blocks in (("clipped", draws.clipped), ("kept", draws.kept / draws.drawn[:, None])):
        if getattr(moments, name) is not None:
            errors[name] = np.std([truth.pooled(block, 1) for block in blocks], axis=0) / root
    return errors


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
