"""The reported figures, from an estimator's moments and the true gradient.

Every array here has one entry per prompt and a last one for all prompts together. NaN marks a figure
that is undefined, and `reasons` says why.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, divide, dots
from rl4llm.exact.response.base import Setting
from rl4llm.exact.results import Errors, Estimate, Moments, Multiple, written_out
from rl4llm.exact.rounding import RARE, STEP, TOLERANCE, sizes_in
from rl4llm.metrics import true_gradient

HEADLINE = ("scale", "cosine", "variance", "snr", "useful_snr")
COST = ("rollouts", "useful_snr_per_rollout")
_DIRECTION = ("scale", "cosine", "useful_snr", "relative_weight", "length_drift_right", "length_drift_wrong")
# A rough bound on the relative error that is below this needs no closer look.
_CERTAIN = 1e-7
# How the relative errors of the true gradient, the mean and the variance add up in a figure, at worst.
_WORST = np.array([2.0, 2.0, 1.0])
_LOST = "is lost to rounding: it is the difference of far larger terms"


@dataclass(frozen=True, eq=False)
class Figures:
    """`errors` are standard errors. `rounding` bounds the relative error of the exact figures shown."""

    values: dict[str, Array]
    errors: dict[str, Array]
    reasons: list[str | None]
    rounding: Array | None = None


@dataclass(frozen=True, eq=False)
class Truth:
    """The gradient of E[r] − β·KL(π‖π_ref) + entropy_bonus·H(π) at the current policy."""

    setting: Setting
    beta: float = 0.0
    entropy_bonus: float = 0.0

    @property
    def _is_the_rewards(self) -> bool:
        """Whether the true gradient is the setting's `reward_gradient`."""
        task, policies = self.setting.task, self.setting.policies
        return policies.on_policy and task.edge_rewards is None and not (self.beta or self.entropy_bonus)

    @cached_property
    def _found(self) -> tuple[Array, Array, Array]:
        """The gradient, its squared size and a bound on its rounding error, per prompt."""
        setting, current = self.setting, self.setting.policies.current
        if self._is_the_rewards:
            gradient = current.pullback(setting.reward_gradient)
        else:
            gradient = true_gradient(setting.task, current, beta=self.beta, entropy_bonus=self.entropy_bonus)
        square = (
            setting.reward_square if self._is_the_rewards and current.tabular else dots(gradient, gradient)
        )
        error = sizes_in(setting).of_truth(self.beta, self.entropy_bonus, closely=False)
        if (error > _CERTAIN * np.sqrt(square)).any():
            error = sizes_in(setting).of_truth(self.beta, self.entropy_bonus, closely=True)
        # At an optimum the parts cancel, and what is left of them is rounding.
        if (nothing := (square > 0) & (np.sqrt(square) <= error)).any():
            gradient, square = gradient * ~nothing[:, None, None], square * ~nothing
        return gradient, square, error

    @property
    def gradient(self) -> Array:
        return self._found[0]

    @cached_property
    def error(self) -> Array:
        """A bound on the gradient's rounding error, as a share of its size."""
        with np.errstate(all="ignore"):
            return self.pooled(self._found[2], 1) / np.sqrt(self.square)

    def _overall(self, gradients: Array) -> Array:
        return self.setting.policies.current.combine(gradients, self.setting.task.prompt_weights)

    def dot(self, left: Array, right: Array) -> Array:
        each = dots(left, right)
        if self.setting.policies.current.shares_prompts:
            return np.append(each, dots(self._overall(left), self._overall(right)))
        return self.pooled(each)

    def pooled(self, each: Array, power: int = 2) -> Array:
        """With the all-prompts entry of a quantity of this degree in ĝ. Held-out prompts add nothing."""
        values = each.tolist()
        return np.array([*values, sum(weight**power * values[prompt] for prompt, weight in self._trained)])

    @cached_property
    def _trained(self) -> list[tuple[int, float]]:
        return [each for each in enumerate(self.setting.task.prompt_weights.tolist()) if each[1] > 0]

    @cached_property
    def square(self) -> Array:
        if self.setting.policies.current.shares_prompts:
            return self.dot(self.gradient, self.gradient)
        return self.pooled(self._found[1])

    @property
    def _reach(self) -> Array:
        return sizes_in(self.setting).reach

    @cached_property
    def _has_length_drift(self) -> bool:
        """Whether responses are right or wrong, and can end early."""
        task = self.setting.task.unshifted or self.setting.task
        if task.language.eos is None or task.edge_rewards is not None:
            return False
        return bool(((task.outcomes == 0) | (task.outcomes == 1)).all())

    @cached_property
    def _length_probes(self) -> list[Array]:
        """Per ending, what turns changes in chance into the change in E[length | right] and | wrong]."""
        task = self.setting.task.unshifted or self.setting.task
        language = task.language
        right, lengths, probes = task.over_outcomes(task.outcomes), language.ending_lengths.astype(float), []
        for share in (right, 1 - right):
            mass = self._reach[:, language.n_states :] * share
            total = mass.sum(-1, keepdims=True)
            probe = np.subtract(lengths, mass @ lengths[:, None] / total, out=mass)
            probe *= share
            probe /= total
            probes.append(probe)
        return probes

    def length_drift(self, direction: Array) -> Array:
        """How fast the mean length of right and of wrong answers moves along a direction, (2, prompt)."""
        current = self.setting.policies.current
        change = passes.derivative(self.setting.task.language, current, self._reach, current.push(direction))
        return np.array([dots(probe, change) for probe in self._length_probes])

    @cached_property
    def own_drift(self) -> Array:
        return self.length_drift(self.gradient)

    def compare(
        self, estimate: Estimate, error: Array | None = None, tolerance: float = TOLERANCE["float64"]
    ) -> dict[str, Array]:
        """The figures as plain arithmetic. `error` is the relative rounding error of the scales, if known."""
        error = self.error if error is None else error
        mean, weights = estimate.mean, self.setting.task.prompt_weights
        if isinstance(mean, Multiple) and mean.gradient is self.gradient:
            along = self.pooled(mean.factor * self.square[:-1])
        else:
            along = self.dot(written_out(mean), self.gradient)
        signal = self.pooled(estimate.signal)
        if self.setting.policies.current.shares_prompts:
            raw = self.dot(written_out(mean), written_out(mean))
            signal += raw - self.pooled(raw[:-1])
        variance = self.pooled(estimate.variance)
        scale = along / self.square
        useful = scale * np.abs(along) / variance
        values = {
            "scale": scale,
            "cosine": along / np.sqrt(self.square) / np.sqrt(signal),
            "variance": variance,
            "snr": signal / variance,
            "useful_snr": useful,
            "signal": signal,
        }
        known = np.isfinite(scale[:-1]) & ~(error[:-1] > tolerance)
        if len(weights) > 1:
            # Summed afresh for each prompt, whose own scale may dwarf the others'.
            usable = np.where(known, scale[:-1], 0.0)
            before, after = usable.cumsum()[:-1], usable[:0:-1].cumsum()[::-1]
            others = (np.append(0.0, before) + np.append(after, 0.0)) / (known.sum() - 1)
            values["relative_weight"] = np.append(scale[:-1] / np.where(others != 0, others, np.nan), np.nan)
        if self._has_length_drift:
            gaps = np.zeros((2, len(weights)))
            # An update along the true gradient moves lengths as the true gradient does.
            if not np.allclose(scale[:-1] * along[:-1], signal[:-1], 1e-13, 0):
                drifts = self.length_drift(written_out(mean)) / scale[:-1]
                gaps = drifts - self.own_drift
                size = np.maximum(np.abs(drifts).max(0), np.sqrt(self.square[:-1]))
                gaps[np.abs(gaps) <= 1e-9 * np.abs(drifts).max(0) + 10 * error[:-1] * size] = 0.0
            values["length_drift_right"], values["length_drift_wrong"] = (self.pooled(gap, 1) for gap in gaps)
        if self.setting.policies.current.shares_prompts:
            values["transfer"] = self.pooled(
                self.gradient.reshape(len(weights), -1) @ self._overall(written_out(mean)).ravel(), 1
            )
        return values


def figures(truth: Truth, moments: Moments, size: int) -> Figures:
    """With their cost: the responses drawn for one group, and in the last entry for one of each prompt."""
    found = _without_cost(truth, moments)
    values, errors, trained = found.values, found.errors, truth.setting.task.prompt_weights > 0
    with np.errstate(all="ignore"):
        each = np.full(len(trained), float(size)) if moments.kept is None else size / moments.kept
        values["rollouts"] = rollouts = np.append(each, each[trained].sum())
        values["useful_snr_per_rollout"] = values["useful_snr"] / np.where(
            rollouts < np.inf, rollouts, np.nan
        )
        if errors:
            spread = each * errors["kept"][:-1] / values["kept"][:-1] if "kept" in errors else 0 * each
            errors["rollouts"] = np.append(spread, np.linalg.norm(spread[trained]))
            shared = values["useful_snr"] * errors["rollouts"] / rollouts
            errors["useful_snr_per_rollout"] = np.hypot(errors["useful_snr"], shared) / rollouts
    return found


def _without_cost(truth: Truth, moments: Moments) -> Figures:
    with np.errstate(all="ignore"):
        bounds, errors = _bounds(truth, moments), {}
        unsure = (
            None
            if bounds is None
            else truth.error + divide(bounds.mean, np.sqrt(truth.pooled(moments.signal)))
        )
        values = truth.compare(moments.estimate(), unsure, TOLERANCE[moments.precision])
        if moments.clipped is not None:
            values["clipped"] = truth.pooled(moments.clipped, 1)
        if moments.kept is not None:
            values["kept"] = truth.pooled(moments.kept, 1)
        if draws := moments.draws:
            replicas = [truth.compare(estimate) for estimate in draws.jackknife()]
            root = np.sqrt(len(replicas) - 1)
            errors = {name: root * np.std([each[name] for each in replicas], axis=0) for name in replicas[0]}
            if moments.exact_mean:
                errors = {name: errors[name] for name in ("variance", "snr", "useful_snr")}
            for name, blocks in (("clipped", draws.clipped), ("kept", draws.kept / draws.drawn[:, None])):
                if name in values:
                    errors[name] = np.std([truth.pooled(block, 1) for block in blocks], axis=0) / root
        # Noise can put the whole signal below its part along the true gradient. The errors are from before.
        values["cosine"] = values["cosine"].clip(-1, 1)
        values["snr"] = np.where(
            values["snr"] < np.abs(values["useful_snr"]), np.abs(values["useful_snr"]), values["snr"]
        )
        signal = values.pop("signal")
        if bounds is None:
            return Figures(values, errors, _blank_undefined(truth, moments, signal, values, errors, None))
        shares = np.array([truth.error, bounds.mean / np.sqrt(signal), bounds.variance / values["variance"]])
        if shares.max() <= TOLERANCE[moments.precision] / 8 and _ordinary(truth, signal, values):
            return Figures(values, errors, [None] * len(signal), RARE + _WORST @ shares)
        reasons = _blank_undefined(truth, moments, signal, values, errors, bounds)
        return Figures(
            values,
            errors,
            reasons,
            RARE + _WORST @ np.where(shares <= TOLERANCE[moments.precision], shares, 0.0),
        )


def _bounds(truth: Truth, moments: Moments) -> Errors | None:
    """With the entries for all prompts."""
    if moments.rounding is None:
        return None
    found = moments.rounding(False)
    if (found.mean > _CERTAIN * np.sqrt(moments.signal)).any():
        found = moments.rounding(True)
    return Errors(truth.pooled(found.mean, 1), truth.pooled(found.variance))


def _ordinary(truth: Truth, signal: Array, values: dict[str, Array]) -> bool:
    """Whether exact figures are so far from 0 and from overflow that none needs a second look."""
    sizes = np.array([signal, truth.square, values["variance"], signal / truth.square])
    return bool(1e-20 < sizes.min() <= sizes.max() < 1e20)


def _blank_undefined(
    truth: Truth,
    moments: Moments,
    signal: Array,
    values: dict[str, Array],
    errors: dict[str, Array],
    bounds: Errors | None,
) -> list[str | None]:
    variance, noise, tolerance = (
        values["variance"].copy(),
        errors.pop("signal", None),
        TOLERANCE[moments.precision],
    )
    everything = np.ones(len(signal), dtype=bool)
    reasons: list[list[str]] = [[] for _ in signal]

    def blank(where: Array, names: tuple[str, ...], reason: str) -> None:
        if not where.any():
            return
        for index in np.flatnonzero(where & everything):
            reasons[index].append(reason)
        for name in values.keys() & names:
            values[name][where] = np.nan

    def blank_all(where: Array, reason: str) -> None:
        blank(where, (*HEADLINE, *_DIRECTION, "transfer"), reason)
        everything[where] = False

    if moments.doubt:
        blank_all(everything.copy(), moments.doubt)
    blank_all(~np.isfinite(signal), "the token weights are too large for float64")
    flat = truth.square < 1e-300
    if bounds is not None:
        # A mean within its rounding error is zero, if that is far below the true gradient or ĝ's own size.
        size, slight = np.sqrt(np.abs(signal)), max(1e-24, (1e3 * STEP[moments.precision]) ** 2)
        beside = np.where(flat, np.where(variance <= bounds.variance, np.inf, variance), truth.square)
        silent = (size <= bounds.mean) & (bounds.mean**2 <= slight * beside) & np.isfinite(variance)
        variance[np.isfinite(variance) & (variance <= bounds.variance) & (silent | (variance == 0))] = 0.0
        values["variance"][variance == 0] = 0.0
        lost = ~silent & (bounds.mean > tolerance * size) & np.isfinite(bounds.mean)
        blank(lost, (*_DIRECTION, "snr", "transfer"), f"the expected update {_LOST}")
        lost = (bounds.variance > tolerance * variance) & (variance > 0)
        blank(lost, ("variance", "snr", "useful_snr"), f"the variance {_LOST}")
        for name in ("scale", "snr", "useful_snr"):
            values[name][silent] = 0.0
        blank(
            silent & ~flat,
            (*_DIRECTION[3:], "cosine"),
            "the expected update is zero, so it has no direction",
        )
    elif noise is not None:
        blank_all((variance == 0) & (signal == 0) & ~flat, "no sampled group had any signal: raise --samples")
        blank(
            ~(signal > 2 * noise) & (variance > 0),
            ("cosine", "snr"),
            "the mean's size is lost in sampling noise: raise --samples",
        )
    blank(flat, _DIRECTION, "the true gradient is zero, or too small for float64")
    blank(
        ~flat & (truth.error > TOLERANCE["float64"]), (*_DIRECTION, "transfer"), f"the true gradient {_LOST}"
    )
    blank(~np.isfinite(variance), ("variance", "snr", "useful_snr"), "the variance is too large for float64")
    blank(variance == 0, ("snr", "useful_snr"), "the variance is zero")
    for name, value in values.items():
        lost = ~np.isfinite(value + errors[name] if name in errors else value)
        if not lost.any():
            continue
        unexplained = lost & np.array([not each for each in reasons]) & (name in HEADLINE)
        blank(
            unexplained,
            (),
            f"{name} is beyond the range of float64" if noise is None else f"too few samples for {name}",
        )
        value[lost] = np.nan
    return ["; ".join(each) or None for each in reasons]
