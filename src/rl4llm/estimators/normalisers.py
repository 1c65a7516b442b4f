"""Aggregation of tokens into a loss, and whitening across a batch."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import number, whole
from rl4llm.estimators.batch import Pool

AGGREGATIONS = {
    "token-sum": "the sum over a response's tokens",
    "response-mean": "that sum over the response's length",
    "max-length": "that sum over the longest length allowed",
    "prompt-mean": "that sum over the group's mean length",
    "batch-mean": "that sum over the batch's mean length",
}


@dataclass(frozen=True)
class Whiten:
    """(advantage − mean)/(√(variance + root_eps) + eps), with the statistics taken across the batch.

    Attributes:
        per_token: each token counts once in the statistics; otherwise each response does.
        of_rewards: the statistics are those of the rewards rather than of the advantages.
    """

    per_token: bool = True
    of_rewards: bool = False
    centre: bool = True
    ddof: int = 1
    eps: float = 0.0
    root_eps: float = 1e-8

    def __post_init__(self) -> None:
        whole("ddof", self.ddof, 0, 1)
        number("eps", self.eps, 0)
        number("root_eps", self.root_eps, 0)

    def __call__(self, advantages: Array, pool: Pool) -> Array:
        if self.centre:
            centred = advantages - pool.mean
            # Equal advantages differ from their mean by rounding, which a tiny divisor would blow up.
            advantages = centred * (np.abs(centred) > 1e-14 * np.abs(pool.mean))
        return divide(advantages, np.sqrt(pool.variance(self.ddof) + self.root_eps) + self.eps)
