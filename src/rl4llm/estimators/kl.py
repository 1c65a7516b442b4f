"""KL terms, as what each adds to a token's reward or weight. With ℓ = log π − log π_ref per token:

k1 = ℓ, k2 = ℓ²/2, k3 = e^(−ℓ) − 1 + ℓ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import number, unknown


class Kind(NamedTuple):
    """`place` is where `formula(ℓ)` goes.

    "reward": it is taken off the token's reward. "token": it is the derivative of the token's loss in
    log π. "ratio": the same, times π/π_old. "sequence": the same, for the summed ℓ. "state": the same,
    for every token of the vocabulary in proportion to π.
    """

    place: str
    formula: Callable[[Array], Array]
    about: str
    follows: str


def _k3(gap: Array) -> Array:
    return np.expm1(-gap) + gap


def _k3_slope(gap: Array) -> Array:
    return -np.expm1(-gap)


KINDS = {
    "k1-reward": Kind("reward", np.positive, "β·Σ ℓ off the reward", "KL(π‖ref)"),
    "k3-reward": Kind(
        "reward",
        _k3,
        "β·Σ k3 off the reward",
        "KL(π‖ref) − per-token KL(ref‖π)",
    ),
    "k1-loss": Kind("token", np.ones_like, "β·Σ ℓ in the loss", "nothing"),
    "k2-loss": Kind("token", np.positive, "β·Σ ℓ²/2 in the loss", "per-token KL(π‖ref)"),
    "k3-loss": Kind("token", _k3_slope, "β·Σ k3 in the loss", "per-token KL(ref‖π)"),
    "k3-ratio-loss": Kind("ratio", np.positive, "β·Σ k3·π/π_old in the loss", "per-token KL(π‖ref)"),
    "k3-sequence-loss": Kind("sequence", _k3_slope, "β·k3(Σ ℓ) in the loss", "KL(ref‖π)"),
    "full-loss": Kind("state", np.positive, "β·Σ KL over the vocabulary in the loss", "per-token KL(π‖ref)"),
}


@dataclass(frozen=True)
class KL:
    """A KL term. In the reward, trainers that score samples once take ℓ from the old policy: `frozen`."""

    kind: str
    beta: float
    frozen: bool = False

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("KL term", str(self.kind), KINDS)
        number("beta", self.beta, 0)

    @property
    def place(self) -> str:
        return KINDS[self.kind].place

    @property
    def restrains(self) -> bool:
        """Whether it pushes a token back up ever harder as the policy abandons it."""
        return KINDS[self.kind].formula in (np.positive, _k3_slope)

    @property
    def exponential(self) -> bool:
        """Whether it grows as e^(−ℓ) on tokens that the policy has abandoned."""
        return KINDS[self.kind].formula in (_k3, _k3_slope)

    def __call__(self, gap: Array) -> Array:
        """−β·formula(ℓ): the change in reward or weight."""
        with np.errstate(over="ignore"):
            return -self.beta * KINDS[self.kind].formula(gap)

    def scaled(self, gap: Array) -> tuple[Array, Array | None]:
        """The same as (m, s) with value m·e^s, which holds where e^(−ℓ) itself overflows."""
        if KINDS[self.kind].formula is not _k3_slope:
            return self(gap), None
        return np.sign(gap) * self(np.abs(gap)), np.maximum(-gap, 0.0)
