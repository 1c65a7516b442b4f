"""The finding about scores on held-out prompts."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr, ndtri

from rl4llm.core.arrays import Array
from rl4llm.diagnose import falls
from rl4llm.diagnose.checks.base import CannotCheckError, Found, Logged, check
from rl4llm.diagnose.columns import EVALUATION
from rl4llm.diagnose.noise import binned, windowed
from rl4llm.diagnose.verdict import large_fall
from rl4llm.report.document import figure

_FEWEST_FOR_A_TREND = 5
_NOTABLE = 0.02


@check(
    "evaluation-falls",
    80,
    causes=(
        "the policy fits the training prompts, or exploits the reward",
        "its answers have changed form, so that the evaluation cannot parse them or cuts them off",
    ),
    advice="Keep the checkpoint of step STEP. Read a few failed evaluation responses, and the best-paid "
    "training ones. If the training reward rose meanwhile, mend the reward or add prompts.",
)
def evaluation_falls(logged: Logged) -> Iterator[Found]:
    """Five or more evaluations trend down, from the start or from their best stretch, by 2% or more.

    Or two or more lose a quarter of their level, by more than chance would on 100 questions.
    """
    scores = {name: curve for name, curve in logged.named(EVALUATION).items() if len(curve) >= 2}
    if not scores:
        lack = "needs 2 evaluations" if logged.named(EVALUATION) else "no evaluation is logged"
        raise CannotCheckError(f"{lack} (eval_strategy in TRL, trainer.test_freq in verl, or `eval_reward`)")
    doubts = []
    for name, curve in scores.items():
        best, subject = _peak(curve.values), name.removeprefix(EVALUATION)
        if best is None:
            doubts += [f"{subject} {doubt}"] if (doubt := _doubt(curve.values)) else []
            continue
        first, last = curve.steps[best], curve.steps[-1]
        evidence = (
            f"Evaluation on {subject} falls from {figure(curve.values[best])} at step {first} to "
            f"{figure(curve.values[-1])} at step {last}"
        )
        trained = logged.curves["reward"].finite() if "reward" in logged.curves else curve.where(slice(0))
        during = trained.values[(trained.steps >= first) & (trained.steps <= last)]
        if span := len(during) // 10:
            early, late = figure(during[:span].mean()), figure(during[-span:].mean())
            evidence += f", while the training reward goes from {early} to {late}"
        yield Found(first, last, name, f"{evidence}.")
    if doubts:
        raise CannotCheckError(f"evaluation on {doubts[0]} (evaluate more often, or on more prompts)")
    logged.need_to_the_end(max(scores, key=lambda name: scores[name].steps[-1]))


def _peak(scores: Array) -> int | None:
    """Where a fall starts, if the scores trend down or end far below their earlier level."""
    width = max(1, len(scores) // 10)
    smooth = windowed(scores, width)
    top = int(smooth.argmax())
    # The best stretch was chosen for being high, so a fall from it has to be clearer.
    tested = ((scores, 0.02), (scores[top:], 0.01 if top < 2 else 0.005))
    if smooth[top] - smooth[-1] >= _NOTABLE * abs(smooth[top]) and any(
        len(each) >= _FEWEST_FOR_A_TREND and chance_of_decline(each) < level for each, level in tested
    ):
        return top + int(scores[top : top + width].argmax())
    if (start := large_fall(scores)) is not None:
        return start
    late = [fall for fall in falls.collapses(scores) if fall.stop == len(scores)]
    return late[0].start - 1 if late else None


def _doubt(scores: Array) -> str | None:
    """A fall that is there to see, but could be noise."""
    smooth = windowed(scores, max(1, len(scores) // 5))
    allowed = _NOTABLE if len(scores) < _FEWEST_FOR_A_TREND else 0.25
    if smooth.max() - smooth[-1] <= allowed * abs(smooth.max()):
        return None
    return (
        f"goes from {figure(smooth.max())} to {figure(smooth[-1])}, which {len(scores)} evaluations cannot "
        "tell from noise"
    )


def chance_of_decline(scores: Array) -> float:
    """Kendall's one-sided test, widened from ten values on for the lag-1 correlation of the ranks.

    In a random order of n values, the number of rising pairs is a sum of uniforms on 0..k, for k below n. It
    is written out because scipy.stats takes a second to import, and fails to where torch is blocked.
    """
    means = binned(scores)[0]
    count, signs = len(means), np.sign(np.subtract.outer(means, means))
    rising = math.ceil((signs[np.tril_indices(count, -1)] + 1).sum() / 2)
    chances = np.ones(1)
    for size in range(2, count + 1):
        chances = np.convolve(chances, np.ones(size) / size)
    chance = min(float(chances[: rising + 1].sum()), 1.0)
    time, ranks = np.arange(count), signs.sum(1)
    rest = ranks - np.polyval(np.polyfit(time, ranks, 1), time)
    if count < 10 or rest @ rest < 1e-9:
        return chance
    # Removing a line biases the estimate down by about (2 + 4ρ)/n.
    lagged = rest[1:] @ rest[:-1] / (rest @ rest)
    lagged = np.clip(lagged + (2 + 4 * lagged) / count, 0, 1 - 4 / count)
    return float(ndtr(ndtri(chance) * np.sqrt((1 - lagged) / (1 + lagged))))
