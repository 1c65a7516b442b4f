"""The true gradient, and how an estimator's mean and variance compare with it.

Every array here has one entry per prompt and a last one for all prompts together.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, dots
from rl4llm.exact.figures import from_inner_products
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import Estimate, Multiple, written_out
from rl4llm.exact.rounding import CERTAIN, TOLERANCE, sizes_in
from rl4llm.metrics import true_gradient


@dataclass(frozen=True, eq=False)
class Truth:
    """The gradient of E[r] − β·KL(π‖π_ref) + entropy_bonus·H(π) at the current policy."""

    setting: TaskPolicies
    beta: float = 0.0
    entropy_bonus: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "setting", self.setting.compact)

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
        if (error > CERTAIN * np.sqrt(square)).any():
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
        values, total = each.tolist(), 0.0
        for prompt, weight in self._trained:
            total += weight**power * values[prompt]
        return np.array([*values, total])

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
        values = from_inner_products(
            square=self.square, along=along, signal=signal, variance=self.pooled(estimate.variance)
        )
        values["signal"], scale = signal, values["scale"]
        known = np.isfinite(scale[:-1]) & ~(error[:-1] > tolerance)
        if len(weights) > 1:
            # Summed afresh for each prompt, whose own scale may dwarf the others'.
            usable = np.where(known, scale[:-1], 0.0)
            others = np.zeros(len(scale))
            others[1:-1] = usable.cumsum()[:-1]
            others[:-2] += usable[:0:-1].cumsum()[::-1]
            values["relative_weight"] = scale * (known.sum() - 1) / np.where(others != 0, others, np.nan)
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
