"""The reported figures, from an estimator's moments and the true gradient.

Every array here has one entry per prompt and a last one for all prompts together. NaN marks a figure
that is undefined, and `reasons` says why.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, dots
from rl4llm.exact.response.base import Setting
from rl4llm.exact.results import Estimate, Moments, Multiple, written_out
from rl4llm.metrics import true_gradient

HEADLINE = ("scale", "cosine", "variance", "snr", "useful_snr")
_DIRECTION = ("scale", "cosine", "useful_snr", "relative_weight", "length_drift_right", "length_drift_wrong")


@dataclass(frozen=True, eq=False)
class Figures:
    values: dict[str, Array]
    errors: dict[str, Array]
    reasons: list[str | None]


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
    def gradient(self) -> Array:
        task, policies = self.setting.task, self.setting.policies
        if self._is_the_rewards:
            return policies.current.pullback(self.setting.reward_gradient)
        return true_gradient(task, policies.current, beta=self.beta, entropy_bonus=self.entropy_bonus)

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
        if self._is_the_rewards and self.setting.policies.current.tabular:
            return self.pooled(self.setting.reward_square)
        return self.dot(self.gradient, self.gradient)

    @cached_property
    def _reach(self) -> Array:
        setting, current = self.setting, self.setting.policies.current
        return (
            setting.reach
            if current is setting.policies.sampler
            else passes.forward(setting.task.language, current.probs)
        )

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
        in_logits = direction if current.rows is None else direction.take(current.rows, axis=1)
        change = passes.derivative(self.setting.task.language, current, self._reach, in_logits)
        return np.array([dots(probe, change) for probe in self._length_probes])

    @cached_property
    def own_drift(self) -> Array:
        return self.length_drift(self.gradient)

    def compare(self, estimate: Estimate) -> dict[str, Array]:
        """The figures as plain arithmetic, with no check of what is defined."""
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
            "cosine": (along / np.sqrt(self.square) / np.sqrt(signal)).clip(-1, 1),
            "variance": variance,
            "snr": signal / variance,
            "useful_snr": useful,
            "signal": signal,
        }
        known = np.isfinite(scale[:-1])
        if len(weights) > 1:
            others = (scale[:-1][known].sum() - scale[:-1]) / (known.sum() - 1)
            values["relative_weight"] = np.append(scale[:-1] / np.where(others != 0, others, np.nan), np.nan)
        if self._has_length_drift:
            gaps = np.zeros((2, len(weights)))
            # An update along the true gradient moves lengths as the true gradient does.
            if not np.allclose(scale[:-1] * along[:-1], signal[:-1], 1e-13, 0):
                drifts = self.length_drift(written_out(mean)) / scale[:-1]
                gaps = drifts - self.own_drift
                gaps[np.abs(gaps) <= 1e-9 * np.abs(drifts).max(0)] = 0.0
            values["length_drift_right"], values["length_drift_wrong"] = (self.pooled(gap, 1) for gap in gaps)
        if self.setting.policies.current.shares_prompts:
            values["transfer"] = self.pooled(
                self.gradient.reshape(len(weights), -1) @ self._overall(written_out(mean)).ravel(), 1
            )
        return values


def figures(truth: Truth, moments: Moments) -> Figures:
    with np.errstate(all="ignore"):
        values, errors = truth.compare(moments.estimate()), {}
        if moments.clipped is not None:
            values["clipped"] = truth.pooled(moments.clipped, 1)
        if moments.kept is not None:
            values["kept"] = truth.pooled(moments.kept, 1)
        if draws := moments.draws:
            replicas = [truth.compare(estimate) for estimate in draws.jackknife()]
            root = np.sqrt(len(replicas) - 1)
            errors = {name: root * np.std([each[name] for each in replicas], axis=0) for name in replicas[0]}
            for name, blocks in (("clipped", draws.clipped), ("kept", draws.kept / draws.drawn[:, None])):
                if name in values:
                    errors[name] = np.std([truth.pooled(block, 1) for block in blocks], axis=0) / root
        reasons = _blank_undefined(truth, moments, values, errors)
    return Figures(values, errors, reasons)


def _ordinary(truth: Truth, signal: Array, values: dict[str, Array]) -> bool:
    """Whether exact figures are so far from 0 and from overflow that none needs a second look."""
    sizes = np.array([signal, truth.square, values["variance"], signal / truth.square])
    return bool(1e-20 < sizes.min() <= sizes.max() < 1e20)


def _blank_undefined(
    truth: Truth, moments: Moments, values: dict[str, Array], errors: dict[str, Array]
) -> list[str | None]:
    signal, variance, noise = values.pop("signal"), values["variance"].copy(), errors.pop("signal", None)
    if noise is None and _ordinary(truth, signal, values):
        return [None] * len(signal)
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
    if noise is None:
        # A mean far below both the true gradient and ĝ's own size is what cancellation left behind.
        silent = (signal <= 1e-26 * truth.square) & (signal <= 1e-26 * variance)
        silent |= flat & (signal <= 1e-30 * variance) & np.isfinite(variance)
        for name in ("scale", "snr", "useful_snr"):
            values[name][silent] = 0.0
        blank(
            silent & ~flat,
            (*_DIRECTION[3:], "cosine"),
            "the expected update is zero, so it has no direction",
        )
    else:
        blank_all((variance == 0) & (signal == 0) & ~flat, "no sampled group had any signal: raise --samples")
        blank(
            ~(signal > 2 * noise) & (variance > 0),
            ("cosine", "snr"),
            "the mean's size is lost in sampling noise: raise --samples",
        )
    blank(flat, _DIRECTION, "the true gradient is zero, or too small for float64")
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
