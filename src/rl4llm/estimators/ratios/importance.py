"""Importance weights, which reach back to the sampler. They are not differentiated."""

import math
from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import number
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio, Rule, Structure, Tokens


@dataclass(frozen=True)
class Importance(Ratio):
    """f = ρ. Over the whole response it makes stale samples unbiased."""

    importance = True

    @property
    def structure(self) -> Structure:
        return self.declare(signed=False, plain=True)

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return tokens.ratio(self.level)


@dataclass(frozen=True)
class Truncated(Ratio):
    """f = ρ held within [floor, cap]: truncated importance sampling, as verl and TRL ship it."""

    cap: float = 2.0
    floor: float = 0.0
    importance = True

    def __post_init__(self) -> None:
        super().__post_init__()
        number("cap", self.cap, number("floor", self.floor, 0), math.inf, above=True)

    @property
    def structure(self) -> Structure:
        return self.declare(signed=False, neutral=self.floor <= 1 <= self.cap)

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return tokens.ratio(self.level).clip(self.floor, self.cap)

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        ratio = tokens.ratio(self.level)
        return (ratio < self.floor) | (ratio > self.cap)


@dataclass(frozen=True)
class Masked(Truncated):
    """f = ρ within [floor, cap], and 0 outside (IcePop, arXiv:2510.18855)."""

    floor: float = 0.5

    @property
    def structure(self) -> Structure:
        return super().structure

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.where(self.clipped(tokens, sign), 0.0, tokens.ratio(self.level))


@dataclass(frozen=True)
class Rejection(Masked):
    """f = 1 where ρ is within [floor, cap], and 0 outside: verl's `rollout_rs` on the log-ratio."""

    @property
    def structure(self) -> Structure:
        return super().structure

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        return np.where(self.clipped(tokens, sign), 0.0, 1.0)


RULES = {
    "none": Rule(lambda: NO_RATIO, "1"),
    "token": Rule(lambda: Importance(), "ρ of the token"),
    "sequence": Rule(lambda: Importance(level="sequence"), "ρ of the whole response"),
    "truncated": Rule(Truncated, "ρ held within [floor, cap]"),
    "masked": Rule(Masked, "ρ within [floor, cap], else 0"),
    "rejection": Rule(Rejection, "1 where ρ is within [floor, cap], else 0"),
}
ALIASES = {"tis": "truncated", "icepop": "masked"}
