"""What groups of one size say about prompts' pass rates, and so about groups of another size.

A group of G draws a prompt, of pass rate p, and then k ~ Binomial(G, p) passes. The counts of k fix only the
first G moments of p, however many groups there are. So an interval here is the range of a figure over *every*
distribution of p that fits the counts (Pearson's χ² within 5.99 of its least), and assumes no shape. The
single value is that of a smooth distribution: the best beta distribution, adjusted to the counts by EM.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.optimize import nnls
from scipy.special import betainc, betaln, binom, chdtrc, chdtri

from rl4llm import custom_task, estimator, moments
from rl4llm.core.arrays import Array
from rl4llm.diagnose.results import Estimate, Forecast, Weighting

# Denser towards 0 and 1, where ties come from.
RATES = np.sin(np.linspace(0, np.pi / 2, 101)) ** 2
HARD, EASY = RATES < 1 / 3, RATES > 2 / 3
# Two degrees of freedom: with one, intervals covered 89% where all prompts have one pass rate.
_ALLOWED = chdtri(2, 0.05)
_EM_STEPS = 500


class Spread:
    """The distributions of pass rates, on `RATES`, that fit the counts of groups with 0 to G passes."""

    def __init__(self, counts: Array) -> None:
        total, size = counts.sum(), len(counts) - 1
        passes = np.arange(size + 1)[:, None]
        chances = binom(size, passes) * RATES**passes * (1 - RATES) ** (size - passes)
        self.weights = _beta_fit(counts)
        for _ in range(_EM_STEPS):
            self.weights *= counts / total / np.maximum(chances @ self.weights, 1e-300) @ chances
        # A cell that expects under a few groups is given the variance of a few.
        errors = np.sqrt(np.maximum(total * chances @ self.weights, 2.5))
        self._heavy = 100.0 * total
        self._rows = np.vstack([total * chances / errors[:, None], np.full(len(RATES), self._heavy)])
        self._target = np.append(counts / errors, self._heavy)
        self._best, distance = nnls(self._rows, self._target, maxiter=10_000)
        self._least = distance**2
        self.fits = bool(chdtrc(size, self._least) > 1e-4)

    def share(self, part: Array, whole: Array | float = 1.0) -> Estimate:
        """E[part(p)]/E[whole(p)], for functions given on `RATES`."""
        whole = np.broadcast_to(whole, RATES.shape)
        ratios = part[whole > 0] / whole[whole > 0]
        inside = self._best @ part / total if (total := self._best @ whole) > 0 else ratios.mean()
        low, high = (self._edge(part, whole, inside, end) for end in (ratios.min(), ratios.max()))
        value = self.weights @ part / max(self.weights @ whole, 1e-300)
        return Estimate(float(np.clip(value, low, high)), low, high)

    def std(self) -> Estimate:
        """The standard deviation of p. The squared distance is taken from the fitted mean."""
        variance = self.share((RATES - self.weights @ RATES) ** 2)
        mean = self.share(RATES)
        low = max(variance.low - ((mean.high - mean.low) / 2) ** 2, 0)
        return Estimate(variance.value**0.5, low**0.5, min(variance.high**0.5, 0.5))

    def forecast(self, size: int, estimators: Sequence[str]) -> Forecast:
        weights = []
        for name in estimators:
            push = update(name, size)
            weights.append(Weighting(name, self.share(push * HARD, push), self.share(push * EASY, push)))
        return Forecast(size, self.share(RATES**size + (1 - RATES) ** size), tuple(weights))

    def _edge(self, part: Array, whole: Array, inside: float, outside: float) -> float:
        """By bisection, the value furthest from `inside` that a fitting distribution can have."""
        for _ in range(14):
            middle = (inside + outside) / 2
            rows = np.vstack([self._rows, self._heavy * (part - middle * whole) / whole.max()])
            distance = nnls(rows, np.append(self._target, 0), maxiter=10_000)[1]
            if distance**2 <= self._least + _ALLOWED:
                inside = middle
            else:
                outside = middle
        return float(outside)


def _beta_fit(counts: Array) -> Array:
    """The likeliest beta distribution on a grid, as weights on `RATES`, none of them zero."""
    passes = np.arange(len(counts))
    first, second = np.exp(np.mgrid[-6:6:81j, -6:6:81j]).reshape(2, -1, 1)
    best = np.argmax((betaln(passes + first, passes[::-1] + second) - betaln(first, second)) @ counts)
    a, b = first[best], second[best]
    edges = np.concatenate([[0], (RATES[1:] + RATES[:-1]) / 2, [1]])
    return 0.99 * np.diff(betainc(a, b, edges)) + 0.01 / len(RATES)


@cache
def update(name: str, size: int) -> Array:
    """The exact expected update W(p)·p(1 − p) to the log-odds of passing, at each of `RATES`.

    The task has one token, which passes or does not, so a response's length plays no part.
    """
    rates = RATES[1:-1]
    task = custom_task(
        lambda prompt, tokens: tokens[0],
        vocab=2,
        length=1,
        prompts=len(rates),
        reference=np.log(np.stack([1 - rates, rates], -1))[:, None],
    )
    mean = moments(task, estimator(name), group_size=size, route="exact").mean
    return np.pad(np.abs(mean[:, 0, 1]), 1)
