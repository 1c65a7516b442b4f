"""Whitening of advantages across a batch."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import number, whole
from rl4llm.estimators.batch import Pool
from rl4llm.estimators.piece import Piece


@dataclass(frozen=True)
class Structure:
    """`entrywise`: each result depends on its own advantage and on the pool alone."""

    entrywise: bool = False


class Normaliser(Piece):
    """Maps advantages, given the batch's statistics, to new ones."""

    @property
    def structure(self) -> Structure:
        return Structure()


@dataclass(frozen=True)
class Whiten(Normaliser):
    """(advantage − mean)/(√(variance + root_eps) + eps), with the statistics taken across the batch.

    This is the normalisation of REINFORCE++ (arXiv:2501.03262).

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

    @property
    def structure(self) -> Structure:
        return Structure(entrywise=True)

    def __call__(self, advantages: Array, pool: Pool) -> Array:
        if self.centre:
            centred = advantages - pool.mean
            # Equal advantages differ from their mean by rounding, which a tiny divisor would blow up.
            advantages = centred * (np.abs(centred) > 1e-14 * np.abs(pool.mean))
        return divide(advantages, np.sqrt(pool.variance(self.ddof) + self.root_eps) + self.eps)
