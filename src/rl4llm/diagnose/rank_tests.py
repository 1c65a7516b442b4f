"""Tests that use only the order of a curve's values.

They are written out because scipy.stats takes a second to import, and fails to where torch is blocked.
"""

import math

import numpy as np
from scipy.special import ndtr, ndtri

from rl4llm.core.arrays import Array
from rl4llm.diagnose.noise import binned


def chance_of_decline(scores: Array) -> float:
    """Kendall's one-sided test, widened from ten values on for the lag-1 correlation of the ranks.

    In a random order of n values, the number of rising pairs is a sum of uniforms on 0..k, for k below n.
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


def chance_of_low_run(inside: Array, around: Array) -> float:
    """Fisher's one-sided test: the chance that so many of all the low values fall `inside`.

    Low is at most the median of `inside`, or at most its ninth decile: the lesser chance is returned.
    """
    size, total = len(inside), len(inside) + len(around)
    chances = []
    for level in np.quantile(inside, [0.5, 0.9], method="higher"):
        seen = int((inside <= level).sum())
        low = seen + int((around <= level).sum())
        ways = (
            _log_choose(low, k) + _log_choose(total - low, size - k) for k in range(seen, min(low, size) + 1)
        )
        chances.append(sum(math.exp(each - _log_choose(total, size)) for each in ways))
    return min(chances)


def _log_choose(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
