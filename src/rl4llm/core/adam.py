"""The one optimiser."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array

LEARNING_RATE = 0.05
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def update(params: Any, first: Any, second: Any, gradient: Any, rate: Any, unbias: float) -> tuple[Any, ...]:
    """Adam (Kingma and Ba, arXiv:1412.6980), ascending: the new parameters and the two new moments.

    m ← β₁·m + (1 − β₁)·g, v ← β₂·v + (1 − β₂)·g², θ ← θ + rate·m / (√(unbias·v) + ε), entry by entry, with
    `rate` and `unbias` from `corrections`. It takes arrays, or single numbers when it is compiled.
    """
    first = BETA1 * first + (1 - BETA1) * gradient
    second = BETA2 * second + (1 - BETA2) * gradient * gradient
    return params + rate * first / (np.sqrt(second * unbias) + EPSILON), first, second


def corrections(learning_rate: Array | float, steps: int) -> tuple[Array | float, float]:
    """The rate and the factor on v at update number `steps`, which make up for both moments starting at 0."""
    return learning_rate / (1 - BETA1**steps), 1 / (1 - BETA2**steps)


@dataclass
class Adam:
    """The moments of one array of parameters, and how many updates they have seen."""

    first: Array | float = 0.0
    second: Array | float = 0.0
    steps: int = 0

    def step(self, params: Array, gradient: Array, learning_rate: Array | float = LEARNING_RATE) -> Array:
        """The parameters after one update."""
        self.steps += 1
        params, self.first, self.second = update(
            params, self.first, self.second, gradient, *corrections(learning_rate, self.steps)
        )
        return params
