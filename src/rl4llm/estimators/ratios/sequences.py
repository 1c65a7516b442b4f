"""Rules under which a token's factor depends on the ratios of its whole response."""

import math
from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import number
from rl4llm.estimators.ratios.base import Levelless, Ratio, Rule, Structure, Tokens


@dataclass(frozen=True)
class Vespo(Levelless):
    """f = W^k·exp(λ·(1 − W)), with W = Π_t ρ_t back to the sampler, and k and λ set by the sign.

    VESPO is arXiv:2602.10693. The defaults are TRL's.
    """

    k_pos: float = 2.0
    lambda_pos: float = 3.0
    k_neg: float = 3.0
    lambda_neg: float = 2.0

    def __post_init__(self) -> None:
        for name in ("k_pos", "lambda_pos", "k_neg", "lambda_neg"):
            number(name, getattr(self, name), 0, above="lambda" in name)

    @property
    def structure(self) -> Structure:
        return self.declare(scope="response")

    def between(self, correction: bool, corrected: bool) -> tuple[str, str]:
        return "current", "old" if corrected else "sampler"

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        logs, down = tokens.log_ratio.sum(-1, keepdims=True), np.less(sign, 0)
        power, rate = np.where(down, self.k_neg, self.k_pos), np.where(down, self.lambda_neg, self.lambda_pos)
        with np.errstate(over="ignore"):
            return np.exp(power * logs - rate * np.expm1(logs))


@dataclass(frozen=True)
class Gmpo(Levelless):
    """f = exp(mean_t l_t), with l = min(log ρ, high) for A > 0 and max(log ρ, −low) for A < 0.

    A token whose l is at its bound gets 0. GMPO is arXiv:2507.20673, and the defaults are its.
    """

    low: float = 0.4
    high: float = 0.4

    def __post_init__(self) -> None:
        number("low", self.low, 0, math.inf)
        number("high", self.high, 0, math.inf)

    @property
    def structure(self) -> Structure:
        return self.declare(scope="response")

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        up, down = np.minimum(tokens.log_ratio, self.high), np.maximum(tokens.log_ratio, -self.low)
        logs = np.where(np.less(sign, 0), _mean(tokens, down), _mean(tokens, up))
        with np.errstate(over="ignore"):
            return np.where(self.clipped(tokens, sign), 0.0, np.exp(logs))

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        logs = tokens.log_ratio
        return (np.greater(sign, 0) & (logs > self.high)) | (np.less(sign, 0) & (logs < -self.low))


@dataclass(frozen=True)
class GeometricMask(Levelless):
    """f = the token's own ρ, or 0 on a response whose geometric mean of ρ is outside [floor, cap].

    NeMo-RL's `seq-mask-tis`, with its suggested bounds, and OpenRLHF's correction at the level `seq`.
    """

    cap: float = 1.002
    floor: float = 0.999
    importance = True

    def __post_init__(self) -> None:
        number("cap", self.cap, number("floor", self.floor, 0), math.inf, above=True)

    @property
    def structure(self) -> Structure:
        return self.declare(scope="response", signed=False, neutral=self.floor <= 1 <= self.cap)

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.where(self.clipped(tokens, sign), 0.0, tokens.ratio())

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        ratio = tokens.ratio("geometric")
        return (ratio < self.floor) | (ratio > self.cap)


@dataclass(frozen=True)
class OffPolicyMask(Levelless):
    """f = that of `rule`, or 0 where A < 0 and the response's mean of log(sampler/current) exceeds delta.

    This is DeepSeek-V3.2's off-policy sequence mask (arXiv:2512.02556). `rule` compares with the old policy.
    """

    delta: float
    rule: Ratio

    def __post_init__(self) -> None:
        number("delta", self.delta, 0, math.inf)

    @property
    def structure(self) -> Structure:
        inner = self.rule.structure
        scope = "group" if inner.scope == "group" else "response"
        return self.declare(scope=scope, neutral=inner.neutral, penalises=inner.penalises, code=inner.code)

    def between(self, correction: bool, corrected: bool) -> tuple[str, str]:
        return "current", "sampler"

    def _dropped(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.less(sign, 0) & (-_mean(tokens, tokens.log_ratio) > self.delta)

    def _inner(self, tokens: Tokens) -> Tokens:
        return Tokens(tokens.source, *self.rule.between(correction=False, corrected=True))

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.where(self._dropped(tokens, sign), 0.0, self.rule.factor(self._inner(tokens), sign))

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        return self._dropped(tokens, sign) | self.rule.clipped(self._inner(tokens), sign)

    def penalty(self, tokens: Tokens) -> Array | float:
        return self.rule.penalty(self._inner(tokens))


def _mean(tokens: Tokens, values: Array) -> Array:
    """Over each response, of values that are 0 on padding."""
    return divide(values.sum(-1, keepdims=True), tokens.mask.sum(-1, keepdims=True))


RULES = {
    "vespo": Rule(Vespo, "W^k·exp(λ·(1 − W)), W the response's ρ"),
    "gmpo": Rule(Gmpo, "the geometric mean of ρ, each first clipped to e^−low or e^high; 0 where clipped"),
    "geometric-mask": Rule(GeometricMask, "ρ, or 0 if the response's geometric mean is outside [floor, cap]"),
}
ALIASES = {
    "geo-mean": "gmpo",
    "seq-mask-tis": "geometric-mask",
    "opsm": "off-policy-mask",
    "off-policy-sequence-mask": "off-policy-mask",
}
