"""Trust regions: bounds on how far the policy moves from the old one."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import number
from rl4llm.estimators.ratios.base import Ratio, Rule, Structure, Tokens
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


RULES = {
    "clip": Rule(Clip, "ρ, or 0 past 1 + high (A > 0) or 1 − low (A < 0)"),
    "dual-clip": Rule(partial(Clip, dual=3.0), "clip, and 0 past dual (A < 0)"),
    "gspo": Rule(partial(Clip, low=3e-4, high=4e-4, level="geometric"), "clip on the geometric mean of ρ"),
    "cispo": Rule(Cispo, "truncated, against the old policy"),
    "sapo": Rule(Sapo, "4·g·(1 − g)·ρ, g = sigmoid(τ·(ρ − 1))"),
}
