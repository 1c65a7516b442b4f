"""Trust regions on the sampled token's probability rather than on its ratio.

With p the probability now and o the one before, a rare token may then double, and a likely one may not halve.
"""

import math
from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import number
from rl4llm.estimators.ratios.base import Levelless, Rule, Structure, Tokens

# Keeps the binary KL finite at a certain token, as in verl.
_GUARD = 1e-8


@dataclass(frozen=True)
class DppoTv(Levelless):
    """f = min(ρ, cap), or 0 where p − o > high for A > 0 and where o − p > low for A < 0.

    This is DPPO with the binary total variation (arXiv:2602.04879). The defaults are verl's.
    """

    low: float = 0.2
    high: float = 0.2
    cap: float = 3.0

    def __post_init__(self) -> None:
        number("low", self.low, 0, math.inf)
        number("high", self.high, 0, math.inf)
        number("cap", self.cap, 1, math.inf)

    @property
    def structure(self) -> Structure:
        return self.declare()

    def moved(self, tokens: Tokens) -> Array:
        """How far each token's probability has moved: positive if it has risen."""
        return tokens.probs(tokens.top) - tokens.probs(tokens.bottom)

    def dropped(self, tokens: Tokens, sign: Array | int) -> Array:
        moved = self.moved(tokens)
        return (np.greater(sign, 0) & (moved > self.high)) | (np.less(sign, 0) & (moved < -self.low))

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.where(self.dropped(tokens, sign), 0.0, np.minimum(tokens.ratio(), self.cap))

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        return self.dropped(tokens, sign) | (tokens.ratio() > self.cap)


@dataclass(frozen=True)
class DppoKl(DppoTv):
    """The same, with the move measured as o·log(o/p) + (1 − o)·log((1 − o)/(1 − p)) (arXiv:2602.04879)."""

    @property
    def structure(self) -> Structure:
        return self.declare()

    def moved(self, tokens: Tokens) -> Array:
        now, before = tokens.probs(tokens.top), tokens.probs(tokens.bottom)
        others = (1 - before) * np.log((1 - before + _GUARD) / (1 - now + _GUARD))
        return np.sign(now - before) * np.maximum(others - before * tokens.log_ratio, 0.0)


@dataclass(frozen=True)
class PrimeRl(DppoTv):
    """`DppoTv` against the sampler and with no cap, and tau·(log ρ)² in the loss of every token.

    This is the default loss of prime-rl, which cites arXiv:2602.04879 and arXiv:2602.02276.
    """

    cap: float = math.inf
    tau: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        number("tau", self.tau, 0)

    @property
    def structure(self) -> Structure:
        return self.declare(penalises=self.tau > 0)

    def between(self, correction: bool, corrected: bool) -> tuple[str, str]:
        return "current", "old" if corrected else "sampler"

    def penalty(self, tokens: Tokens) -> Array:
        return -2 * self.tau * tokens.log_ratio


RULES = {
    "dppo-tv": Rule(
        DppoTv, "min(ρ, cap), or 0 once the probability has moved by high (A > 0) or low (A < 0)"
    ),
    "dppo-kl": Rule(DppoKl, "dppo-tv, with the move measured by a binary KL"),
    "prime-rl": Rule(PrimeRl, "dppo-tv against the sampler, and tau·(log ρ)² in the loss"),
}
ALIASES = {"dppo": "dppo-tv"}
