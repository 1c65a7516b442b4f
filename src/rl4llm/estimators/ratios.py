"""Ratio rules: what multiplies a token's advantage when the sample came from another policy.

Each rule is given as its derivative, the factor on advantage·∇ log π, so a stop-gradient or a clipped
branch shows as what it does to the gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.core.spelling import call, canonical, parse_call
from rl4llm.errors import UsageError, number, unknown

LEVELS = ("token", "sequence", "geometric")


@dataclass(frozen=True)
class Ratio:
    """No ratio: the plain log-probability loss. The base of the other rules.

    `level` says which ratio a token sees: its own, the response's product, or their geometric mean.
    """

    level: str = field(default="token", kw_only=True)
    # Whether the factor depends on the advantage's sign.
    signed: ClassVar[bool] = False
    # An importance weight reaches back to the sampler; a trust region, to the old policy.
    importance: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise unknown("level", str(self.level), LEVELS)

    def ratios(self, log_ratios: Array, mask: Array) -> Array:
        if self.level != "token":
            log_ratios = log_ratios.sum(-1, keepdims=True)
        if self.level == "geometric":
            log_ratios = divide(log_ratios, mask.sum(-1, keepdims=True))
        with np.errstate(over="ignore"):
            return np.exp(log_ratios)

    def factor(self, ratio: Array, sign: Array | int) -> Array:
        return np.ones(ratio.shape)

    def clipped(self, ratio: Array, sign: Array | int) -> Array:
        """Where a bound of the rule is in force."""
        return np.zeros(ratio.shape, dtype=bool)


@dataclass(frozen=True)
class Importance(Ratio):
    """The ratio itself."""

    importance = True

    def factor(self, ratio: Array, sign: Array | int) -> Array:
        return ratio


@dataclass(frozen=True)
class Truncated(Ratio):
    """The ratio held within [floor, cap], without gradient."""

    cap: float = 2.0
    floor: float = 0.0
    importance = True

    def __post_init__(self) -> None:
        super().__post_init__()
        number("cap", self.cap, number("floor", self.floor, 0), math.inf, above=True)

    def factor(self, ratio: Array, sign: Array | int) -> Array:
        return ratio.clip(self.floor, self.cap)

    def clipped(self, ratio: Array, sign: Array | int) -> Array:
        return (ratio < self.floor) | (ratio > self.cap)


@dataclass(frozen=True)
class Masked(Truncated):
    """The ratio within [floor, cap], and 0 outside."""

    floor: float = 0.5

    def factor(self, ratio: Array, sign: Array | int) -> Array:
        return np.where(self.clipped(ratio, sign), 0.0, ratio)


@dataclass(frozen=True)
class Cispo(Truncated):
    """CISPO (arXiv:2506.13585): a truncated ratio to the old policy, so capped tokens keep a gradient."""

    cap: float = 5.0
    importance = False


@dataclass(frozen=True)
class Clip(Ratio):
    """PPO's clip (arXiv:1707.06347) to [1 − low, 1 + high].

    With `dual` (arXiv:1912.09729), a negative advantage also loses its gradient above that ratio.
    """

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None
    signed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        number("low", self.low, 0, math.inf)
        number("high", self.high, 0, math.inf)
        if self.dual is not None:
            number("dual", self.dual, 1, math.inf, above=True)

    def factor(self, ratio: Array, sign: Array | int) -> Array:
        return np.where(self.clipped(ratio, sign), 0.0, ratio)

    def clipped(self, ratio: Array, sign: Array | int) -> Array:
        pushed_down = (ratio < 1 - self.low) | (ratio > (self.dual or math.inf))
        return (np.greater(sign, 0) & (ratio > 1 + self.high)) | (np.less(sign, 0) & pushed_down)


@dataclass(frozen=True)
class Sapo(Ratio):
    """SAPO (arXiv:2511.20347): the smooth gate sigmoid(τ·(ratio − 1))·4/τ, with τ set by the sign."""

    tau_pos: float = 1.0
    tau_neg: float = 1.05
    signed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        number("tau_pos", self.tau_pos, 0, above=True)
        number("tau_neg", self.tau_neg, 0, above=True)

    def factor(self, ratio: Array, sign: Array | int) -> Array:
        ratio = np.minimum(ratio, 1e100)
        decay = np.exp(-np.where(np.greater(sign, 0), self.tau_pos, self.tau_neg) * np.abs(ratio - 1))
        return 4 * decay / (1 + decay) ** 2 * ratio


RATIOS: dict[str, tuple[Callable[..., Ratio], str]] = {
    "none": (lambda: Ratio(), "1"),
    "token": (lambda: Importance(), "ρ of the token"),
    "sequence": (lambda: Importance(level="sequence"), "ρ of the whole response"),
    "truncated": (Truncated, "ρ held within [floor, cap]"),
    "masked": (Masked, "ρ within [floor, cap], else 0"),
    "clip": (Clip, "ρ, or 0 past 1 + high (A > 0) or 1 − low (A < 0)"),
    "dual-clip": (partial(Clip, dual=3.0), "clip, and 0 past dual (A < 0)"),
    "gspo": (partial(Clip, low=3e-4, high=4e-4, level="geometric"), "clip on the geometric mean of ρ"),
    "cispo": (Cispo, "truncated, against the old policy"),
    "sapo": (Sapo, "4·g·(1 − g)·ρ, g = sigmoid(τ·(ρ − 1))"),
}


def ratio_rule(spec: "str | Ratio | None") -> Ratio:
    """A rule from its spelling, such as `clip(high=0.28)`."""
    if isinstance(spec, Ratio):
        return spec
    if spec is not None and not isinstance(spec, str):
        raise UsageError(f"a ratio rule is a name such as clip(high=0.28), not {spec!r}")
    return _spelled(spec or "none")


@lru_cache
def _spelled(spec: str) -> Ratio:
    name, options = parse_call(spec)
    if canonical(name) not in RATIOS:
        raise unknown("ratio rule", name, RATIOS)
    return call(name, RATIOS[canonical(name)][0], options)
