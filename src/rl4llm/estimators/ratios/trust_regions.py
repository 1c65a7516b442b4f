"""Trust regions: bounds on how far the policy moves from the old one.

Most bound the ratio. DPPO bounds the sampled token's probability instead, so that a rare token may double
and a likely one may not halve. The penalties leave the advantage alone and pull the policy back.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import number
from rl4llm.estimators.ratios.base import Levelless, Ratio, Rule, Structure, Tokens
from rl4llm.estimators.ratios.importance import Truncated


@dataclass(frozen=True)
class Cispo(Truncated):
    """f = min(ρ, cap) against the old policy, so capped tokens keep a gradient (CISPO, arXiv:2506.13585)."""

    cap: float = 5.0
    importance = False


@dataclass(frozen=True)
class Clip(Ratio):
    """f = ρ, or 0 where ρ > 1 + high for A > 0 and where ρ < 1 − low for A < 0 (PPO, arXiv:1707.06347).

    With `dual` (arXiv:1912.09729), a negative advantage also loses its gradient above that ratio.
    """

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        number("low", self.low, 0, math.inf)
        number("high", self.high, 0, math.inf)
        if self.dual is not None:
            number("dual", self.dual, 1, math.inf, above=True)

    @property
    def structure(self) -> Structure:
        return self.declare()

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.where(self.clipped(tokens, sign), 0.0, tokens.ratio(self.level))

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        ratio = tokens.ratio(self.level)
        pushed_down = (ratio < 1 - self.low) | (ratio > (self.dual or math.inf))
        return (np.greater(sign, 0) & (ratio > 1 + self.high)) | (np.less(sign, 0) & pushed_down)


@dataclass(frozen=True)
class Sapo(Ratio):
    """f = 4·g·(1 − g)·ρ, with the gate g = sigmoid(τ·(ρ − 1)) and τ set by the sign (arXiv:2511.20347)."""

    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def __post_init__(self) -> None:
        super().__post_init__()
        number("tau_pos", self.tau_pos, 0, above=True)
        number("tau_neg", self.tau_neg, 0, above=True)

    @property
    def structure(self) -> Structure:
        return self.declare()

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        ratio = np.minimum(tokens.ratio(self.level), 1e100)
        decay = np.exp(-np.where(np.greater(sign, 0), self.tau_pos, self.tau_neg) * np.abs(ratio - 1))
        return 4 * decay / (1 + decay) ** 2 * ratio


# Keeps the binary KL finite at a certain token, as in verl.
_GUARD = 1e-8


@dataclass(frozen=True)
class DppoTv(Levelless):
    """f = min(ρ, cap), or 0 where p − o > high for A > 0 and where o − p > low for A < 0.

    This is DPPO with the binary total variation (arXiv:2602.04879). The defaults are those of verl's example.
    """

    low: float = 0.15
    high: float = 0.15
    cap: float = 10_000.0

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

    low: float = 0.05
    high: float = 0.05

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

    low: float = 0.2
    high: float = 0.2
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


@dataclass(frozen=True)
class Quadratic(Levelless):
    """f = 1, with tau·(log ρ)²/2 in each token's loss: verl's `dro`."""

    tau: float = 0.1

    def __post_init__(self) -> None:
        number("tau", self.tau, 0)

    @property
    def structure(self) -> Structure:
        return self.declare(signed=False, penalises=True)

    def penalty(self, tokens: Tokens) -> Array:
        return -self.tau * tokens.log_ratio


@dataclass(frozen=True)
class Regression(Quadratic):
    """The loss (A − tau·Σ_t log ρ_t)²/(2·tau), so each token's weight is A − tau·Σ_t log ρ_t.

    This is the mirror descent of Kimi k1.5 (arXiv:2501.12599), analysed in arXiv:2602.05933.
    """

    @property
    def structure(self) -> Structure:
        return self.declare(scope="response", signed=False, penalises=True, steps=super().penalty)

    def penalty(self, tokens: Tokens) -> Array:
        return super().penalty(tokens).sum(-1, keepdims=True)


RULES = {
    "clip": Rule(Clip, "ρ, or 0 past 1 + high (A > 0) or 1 − low (A < 0)"),
    "dual-clip": Rule(partial(Clip, dual=3.0), "clip, and 0 past dual (A < 0)"),
    "gspo": Rule(partial(Clip, low=3e-4, high=4e-4, level="geometric"), "clip on the geometric mean of ρ"),
    "cispo": Rule(Cispo, "truncated, against the old policy"),
    "sapo": Rule(Sapo, "4·g·(1 − g)·ρ, g = sigmoid(τ·(ρ − 1))"),
    "dppo-tv": Rule(
        DppoTv, "min(ρ, cap), or 0 once the probability has moved by high (A > 0) or low (A < 0)"
    ),
    "dppo-kl": Rule(DppoKl, "dppo-tv, with the move measured by a binary KL"),
    "prime-rl": Rule(PrimeRl, "dppo-tv against the sampler, and tau·(log ρ)² in the loss"),
    "quadratic-penalty": Rule(Quadratic, "1, and tau·(log ρ)²/2 in each token's loss"),
    "kimi": Rule(Regression, "1, and tau·(Σ log ρ)²/2 in the response's loss"),
}
ALIASES = {
    "dppo": "dppo-tv",
    "dro": "quadratic-penalty",
    "quadratic": "quadratic-penalty",
    "pmd-mean": "kimi",
}
