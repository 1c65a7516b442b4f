"""Findings about the reward, in training and in evaluation."""

from collections.abc import Iterator

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose import falls
from rl4llm.diagnose.checks.base import CannotCheckError, Curves, Found, high_stretch, named, need, windowed
from rl4llm.diagnose.keys import EVALUATION, PART, PART_STD
from rl4llm.diagnose.rank_tests import chance_of_decline
from rl4llm.diagnose.report.results import Curve
from rl4llm.report.terminal import figure

_TIED_SHARE = 0.7
_FEWEST_EVALUATIONS = 5


def collapse(curves: Curves) -> Iterator[Found]:
    reward = need(curves, "reward", "the reward", falls.FEWEST)
    for fall in falls.collapses(reward.values):
        evidence = f"The reward falls from {figure(fall.high)} to {figure(fall.low)}"
        after = reward.values[fall.stop : 2 * fall.stop - fall.start]
        last = fall.stop - 1
        if len(after) >= 3 and after.mean() > (fall.high + fall.low) / 2:
            evidence += f", and recovers to {figure(after.mean())} after step {reward.steps[last]}."
        else:
            evidence += ", and does not recover."
            last = len(reward) - 1
        yield Found(
            reward.steps[fall.start],
            reward.steps[last],
            "reward",
            evidence,
            f"Read responses from just before and after step {reward.steps[fall.start]}. If the data and the "
            "reward code did not change there, resume from before it with a lower learning rate or a KL "
            "term.",
        )


def constant_reward(curves: Curves) -> Iterator[Found]:
    parts = named(curves, PART)
    rewards = {
        name: curve for name, curve in (parts | named(curves, "reward")).items() if name in {*parts, "reward"}
    }
    rewards = {name: curve for name, curve in rewards.items() if len(curve) >= 5}
    if not rewards:
        raise CannotCheckError(
            "needs 5 logged steps" if parts or "reward" in curves else "the reward is not logged"
        )
    found = [each for name, curve in rewards.items() if (each := _constant(curves, name, curve))]
    # The total of constant parts says nothing more.
    yield from [each for each in found if each.figure != "reward"] or found
    if "reward" in rewards and not any(each.figure == "reward" for each in found):
        yield from _goes_constant(curves, rewards["reward"])


def _constant(curves: Curves, name: str, curve: Curve) -> Found | None:
    """One value on every step, or on four steps in five with the rest within 2% of it."""
    usual = float(np.median(curve.values))
    same = np.isclose(curve.values, usual, rtol=1e-6, atol=0)
    if same.mean() < 0.8 or np.abs(curve.values - usual).max() > 0.02 * abs(usual):
        return None
    if _differs_within_steps(curves, name, curve.where(same)):
        return None
    subject = "The reward" if name == "reward" else f"The reward {name.removeprefix(PART)}"
    evidence = f"{subject} is {usual:.4g} on all {len(curve):,} logged steps"
    if not same.all():
        exactly = f"{same.sum():,} of {len(curve):,} logged steps"
        evidence = f"{subject} is about {usual:.4g} throughout, and exactly that on {exactly}"
    advice = (
        "Call it on a few logged responses. If it should have paid, its parsing is at fault; if not, the "
        "policy needs easier prompts, partial credit or examples of the format."
    )
    if usual > 0:
        advice = (
            "If every response deserves it, it is harmless. If not, call it on a response that should fail."
        )
    return Found(curve.steps[0], curve.steps[-1], name, f"{evidence}, so it ranks no response.", advice)


def _differs_within_steps(curves: Curves, name: str, constant: Curve) -> bool:
    """A reward that is a rank or is normalised has a constant mean, and still tells responses apart."""
    spread = curves.get("reward_std" if name == "reward" else PART_STD + name.removeprefix(PART))
    if spread is not None:
        return bool((spread.values[np.isin(spread.steps, constant.steps)] > 1e-5).mean() > 0.5)
    tied = _all_tied(curves) if name == "reward" else None
    return tied is not None and bool(tied.values[np.isin(tied.steps, constant.steps)].mean() < 0.5)


def _goes_constant(curves: Curves, reward: Curve) -> Iterator[Found]:
    """The last 20 steps or more are all alike, which is far longer than any such stretch before."""
    changes = np.flatnonzero(np.diff(reward.values)) + 1
    stretches = np.diff([0, *changes, len(reward)])
    if len(changes) and stretches[-1] >= max(20, 5 * stretches[:-1].max()):
        tail = reward.where(slice(changes[-1], None))
        if not _differs_within_steps(curves, "reward", tail):
            yield Found(
                tail.steps[0],
                tail.steps[-1],
                "reward",
                f"The reward is {tail.values[0]:.4g} on each of the last {len(tail):,} logged steps.",
                "Read a few responses. The prompts are solved, the policy gives one answer, or the reward "
                "broke.",
            )


def no_signal(curves: Curves) -> Iterator[Found]:
    """Means, not medians: with one group a step, a step's share is 0 or 1."""
    bound = "no_signal_share" not in curves
    tied = _all_tied(curves) if bound else curves["no_signal_share"].finite()
    if tied is None:
        raise CannotCheckError("the share of tied groups is not logged")
    if len(tied) < 3:
        raise CannotCheckError("needs 3 logged steps")
    stretch = _mostly_tied(tied.values)
    if stretch is None and bound:
        seen = f" (all tie on {tied.values.mean():.0%} of steps)" if tied.values.any() else ""
        raise CannotCheckError(f"the share of tied groups is not logged{seen}")
    if stretch is not None:
        inside = tied.where(stretch)
        share = f"At least {inside.values.mean():.0%}" if bound else f"{inside.values.mean():.0%}"
        yield Found(
            inside.steps[0],
            inside.steps[-1],
            "reward" if bound else "no_signal_share",
            f"{share} of groups give all their responses one reward, and so teach nothing.",
            "If the reward is low there, use easier prompts, partial credit or larger groups. If it is high, "
            "use harder prompts. If entropy is near zero, the responses are all alike.",
        )


def _mostly_tied(shares: Array) -> slice | None:
    """Where a window's mean is at least 70%, and above a half by three standard errors."""
    for width in sorted(
        {min(max(10, len(shares) // 10), len(shares)), max(len(shares) // 3, 3), len(shares)}
    ):
        if width < min(10, len(shares)):
            continue
        means = windowed(shares, width)
        errors = np.maximum(np.sqrt(np.maximum(windowed(shares**2, width) - means**2, 0)), shares.std())
        flagged = (means >= _TIED_SHARE) & (means - 3 * errors / np.sqrt(width) > 0.5)
        if flagged.any():
            return high_stretch(shares, flagged, 0.6)
    return None


def _all_tied(curves: Curves) -> Curve | None:
    """1 on the steps on which every group ties: a lower bound of the share of tied groups."""
    if "no_signal_share" in curves:
        share = curves["no_signal_share"].finite()
        return Curve(share.steps, 1.0 * (share.values == 1))
    if "reward_std" in curves:
        spread = curves["reward_std"].finite()
        return Curve(spread.steps, 1.0 * (spread.values == 0))
    if "reward_max" in curves and "reward_min" in curves:
        highest, lowest = curves["reward_max"], curves["reward_min"]
        steps, one, other = np.intersect1d(highest.steps, lowest.steps, return_indices=True)
        return Curve(steps, 1.0 * (highest.values[one] == lowest.values[other]))
    return None


def evaluation_falls(curves: Curves) -> Iterator[Found]:
    scores = named(curves, EVALUATION)
    if not scores:
        raise CannotCheckError("no evaluation is logged")
    scores = {name: curve for name, curve in scores.items() if len(curve) >= _FEWEST_EVALUATIONS}
    if not scores:
        raise CannotCheckError(f"needs {_FEWEST_EVALUATIONS} evaluations")
    for name, curve in scores.items():
        best = _peak(curve.values)
        if best is None:
            continue
        first, last = curve.steps[best], curve.steps[-1]
        evidence = (
            f"Evaluation on {name.removeprefix(EVALUATION)} falls from {figure(curve.values[best])} at step "
            f"{first} to {figure(curve.values[-1])} at step {last}"
        )
        trained = curves["reward"].finite() if "reward" in curves else curve.where(slice(0))
        during = trained.values[(trained.steps >= first) & (trained.steps <= last)]
        if span := len(during) // 10:
            early, late = figure(during[:span].mean()), figure(during[-span:].mean())
            evidence += f", while the training reward goes from {early} to {late}"
        yield Found(
            first,
            last,
            name,
            f"{evidence}.",
            "Keep an earlier checkpoint. If the training reward rose meanwhile, the policy is fitting the "
            "training prompts or exploiting the reward: read its best-paid responses, and add prompts.",
        )


def _peak(scores: Array) -> int | None:
    """Where a fall starts, if the scores trend down from the start or from their best stretch."""
    width = max(1, len(scores) // 10)
    smooth = windowed(scores, width)
    top = int(smooth.argmax())
    if smooth[top] - smooth[-1] < 0.02 * abs(smooth[top]):
        return None
    # The best stretch was chosen for being high, so a fall from it has to be clearer.
    tested = ((scores, 0.02), (scores[top:], 0.01 if top < 2 else 0.005))
    if any(len(each) >= _FEWEST_EVALUATIONS and chance_of_decline(each) < level for each, level in tested):
        return top + int(scores[top : top + width].argmax())
    late = (
        [fall for fall in falls.collapses(scores) if fall.stop == len(scores)]
        if len(scores) >= falls.FEWEST
        else []
    )
    return late[0].start - 1 if late else None
