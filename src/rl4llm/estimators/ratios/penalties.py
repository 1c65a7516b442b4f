"""Rules that leave the advantage alone and pull the policy back towards the old one."""

from dataclasses import dataclass

from rl4llm.core.arrays import Array
from rl4llm.errors import number
from rl4llm.estimators.ratios.base import Levelless, Rule, Structure, Tokens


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
    "quadratic-penalty": Rule(Quadratic, "1, and tau·(log ρ)²/2 in each token's loss"),
    "kimi": Rule(Regression, "1, and tau·(Σ log ρ)²/2 in the response's loss"),
}
ALIASES = {"dro": "quadratic-penalty", "quadratic": "quadratic-penalty", "pmd-mean": "kimi"}
