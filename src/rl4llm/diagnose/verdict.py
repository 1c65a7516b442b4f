"""Whether the reward moved, and whether two runs differ.

The verdict claims that the reward's level changed between the first and the last fifth of these steps. A
wander whose memory is over a tenth of the run is such a change: nothing in one run can tell it from a trend.
"""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.columns import EVALUATION
from rl4llm.diagnose.results import Curve, Difference, Estimate, RunDiagnosis, Trend, Verdict
from rl4llm.diagnose.trend import FEWEST, change, final_level

# An evaluation is taken to have this many questions, unless its scores show that it has fewer.
_QUESTIONS = 100


def reward_trend(reward: Curve | None) -> Trend | None:
    values = np.empty(0) if reward is None else reward.finite().values
    if not len(values):
        return None
    if len(values) < FEWEST:
        return Trend(float(values[0]), float(values[-1]), len(values), None, None)
    moved = change(values)
    size = _around(moved.size, moved.error.margin(), float(np.abs(values).max()))
    return Trend(float(moved.start), float(moved.end), len(values), size, max(-size.low, size.high))


def verdict(trend: Trend | None) -> Verdict:
    if trend is None or trend.change is None or trend.change.low <= 0 <= trend.change.high:
        return "unclear"
    return "rising" if trend.change.low > 0 else "falling"


def evaluation_verdict(curves: Mapping[str, Curve]) -> tuple[Verdict, Trend | None]:
    """For a run without a training reward: on the mean of its evaluations, at the steps that they share."""
    scores = [curve.finite() for name, curve in curves.items() if name.startswith(EVALUATION)]
    if not scores:
        return "unclear", None
    longest = max(scores, key=len)
    steps = reduce(np.intersect1d, [curve.steps for curve in scores])
    if 2 * len(steps) > len(longest):
        longest = Curve(steps, np.mean([curve.at(steps) for curve in scores], 0))
    trend = reward_trend(longest)
    if trend is None or verdict(trend) != "unclear":
        return verdict(trend), trend
    if trend.end < trend.start and large_fall(longest.values) is not None:
        return "falling", trend
    rose = trend.end > trend.start and large_fall(longest.values[::-1], depth=0) is not None
    return "rising" if rose else "unclear", trend


def large_fall(scores: Array, depth: float = 0.25) -> int | None:
    """The last evaluation before a lasting fall that is too large for chance, however few there are.

    A few scores do not show their own noise. Shares, or percentages, are given that of a test of 100
    questions. Other scores must lose half of their level.

    Args:
        scores: (evaluation,).
        depth: The share of its level that the score must lose.
    """
    count = len(scores)
    shares = scores / 100 if 10 < scores.max() <= 100 else scores
    bounded = shares.min() >= 0 and shares.max() <= 1
    questions = _questions(shares) if bounded else 0
    best, most = None, 2.5 + 0.25 * np.log(count)
    for split in range(max(1, count - 30), count):
        for start in {0, split - 1, max(2 * split - count, 0), max(split - 5, 0)}:
            early, late = shares[start:split], shares[split:]
            drop, both = early.mean() - late.mean(), np.concatenate([early, late])
            if drop <= (depth if bounded else 0.5) * abs(early.mean()) or drop <= 0:
                continue
            variance = both.mean() * (1 - both.mean()) / questions if bounded else (early.mean() / 8) ** 2
            if count >= 6:
                variance = max(variance, (np.median(np.abs(np.diff(shares))) / 0.954) ** 2)
            score = drop / np.sqrt(max(variance, 1e-300) * (1 / len(early) + 1 / len(late)))
            if score > most:
                best, most = split - 1, score
    return best


def _questions(shares: Array) -> int:
    """Scores that are all thirtieths come from 30 questions. Whole percentages may only have been rounded."""

    def fits(count: int) -> bool:
        return bool(np.abs(shares * count - np.round(shares * count)).max() < 0.004)

    return _QUESTIONS if fits(100) else next(filter(fits, range(15, _QUESTIONS)), _QUESTIONS)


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
