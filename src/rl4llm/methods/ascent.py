"""Ascent on the true gradient: what every other method is trying to estimate."""

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.errors import number
from rl4llm.methods.cohort import Cohort, Streams, Update
from rl4llm.methods.method import Context, Method
from rl4llm.metrics import true_gradient


class ExactAscent(Method):
    """The gradient of E[r] − β·KL(π ‖ π_ref) + entropy_bonus·H(π), summed over all responses."""

    samples = False

    def __init__(self, context: Context, beta: float, entropy_bonus: float) -> None:
        super().__init__(context, number("beta", beta, 0))
        self.entropy_bonus = number("--entropy-bonus", entropy_bonus)
        self.kl = "exact" if beta else None

    def collect(self, cohort: Cohort, streams: Streams, step: int) -> None:
        """Nothing is drawn."""

    def cost(self, collected: None, step: int) -> float:
        return 0

    def expected_cost(self, at: Policies) -> float:
        return 0

    def weigh(self, cohort: Cohort, collected: None, fresh: bool) -> Update:
        return Update(extra=np.stack([self.expected(at) for at in cohort.views()]))

    def expected(self, at: Policies) -> Array:
        return true_gradient(self.task, at.current, beta=self.beta, entropy_bonus=self.entropy_bonus)

    def variance(self, index: int, at: Policies) -> Array:
        return np.zeros(self.task.n_prompts)
