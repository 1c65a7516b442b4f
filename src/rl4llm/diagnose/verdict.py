"""Whether the reward moved, and whether two runs differ."""

from typing import Literal

import numpy as np

from rl4llm.diagnose.report.results import Curve, Difference, Estimate, RunDiagnosis, Trend
from rl4llm.diagnose.trend import FEWEST, change, final_level


def reward_trend(reward: Curve | None) -> Trend | None:
    values = np.empty(0) if reward is None else reward.finite().values
    if not len(values):
        return None
    if len(values) < FEWEST:
        return Trend(float(values[0]), float(values[-1]), len(values), None, None)
    moved = change(values)
    size = _around(moved.size, moved.error.margin(), float(np.abs(values).max()))
    return Trend(float(moved.start), float(moved.end), len(values), size, max(-size.low, size.high))


def verdict(trend: Trend | None) -> Literal["rising", "falling", "unclear"]:
    if trend is None or trend.change is None or trend.change.low <= 0 <= trend.change.high:
        return "unclear"
    return "rising" if trend.change.low > 0 else "falling"


def difference(first: RunDiagnosis, second: RunDiagnosis) -> Difference:
    """The runs are taken as independent, so the interval is too wide if they share an order of prompts."""
    curves = [run.curves["reward"].finite() for run in (first, second) if run.reward]
    if len(curves) == 2:
        start, stop = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
        shared = [curve.values[(curve.steps >= start) & (curve.steps <= stop)] for curve in curves]
        if min(map(len, shared)) >= FEWEST:
            (one, one_error), (other, other_error) = map(final_level, shared)
            margin = float(np.hypot(one_error.margin(), other_error.margin()))
            gap = _around(other - one, margin, max(abs(one), abs(other)))
            return Difference(first.path, second.path, not gap.low <= 0 <= gap.high, gap, int(stop))
    return Difference(first.path, second.path, None, None, None)


def _around(value: float, margin: float, scale: float) -> Estimate:
    """A difference within float32's rounding of the reward is none."""
    value = float(value) if abs(value) > 1e-6 * scale else 0.0
    return Estimate(value, value - margin, value + margin)
