"""The one optimiser."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array

LEARNING_RATE = 0.05
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


@dataclass
class Adam:
    """Adam (Kingma and Ba, arXiv:1412.6980), ascending."""

    first: Array | float = 0.0
    second: Array | float = 0.0
    steps: int = 0

    def step(self, params: Array, gradient: Array, learning_rate: Array | float = LEARNING_RATE) -> Array:
        """The parameters after one update."""
        self.steps += 1
        self.first = BETA1 * self.first + (1 - BETA1) * gradient
        self.second = BETA2 * self.second + (1 - BETA2) * gradient**2
        size = np.sqrt(self.second / (1 - BETA2**self.steps)) + EPSILON
        return params + learning_rate * self.first / (1 - BETA1**self.steps) / size
