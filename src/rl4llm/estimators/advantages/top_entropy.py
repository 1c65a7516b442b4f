"""Training only on the positions where the policy is least sure."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import number
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.batch import Batch

# Entropies, and ranks, that differ by less than this share are equal.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class TopEntropy(Advantage):
    """`inner`'s advantage where the entropy is at or above the batch's (1 − share) quantile, and 0 elsewhere.

    The quantile is interpolated, as for TRL's `top_entropy_quantile`. The method is arXiv:2506.01939.
    """

    inner: Advantage
    share: float = 0.2

    def __post_init__(self) -> None:
        number("share", self.share, 0, 1)

    @property
    def structure(self) -> Structure:
        inner = self.inner.structure
        return Structure(reads=inner.reads | {"entropies"}, symmetric=inner.symmetric, code=inner.code)

    @property
    def min_group(self) -> int:
        return self.inner.min_group

    def values(self, task: Task, policy: Policy) -> Array | None:
        return self.inner.values(task, policy)

    def __call__(self, batch: Batch) -> Array:
        assert batch.entropies is not None
        real = np.where(batch.mask, batch.entropies, np.inf).reshape(*batch.mask.shape[:-3], -1)
        last = np.isfinite(real).sum(-1, keepdims=True) - 1
        # No entropy lies between an interpolated quantile and the next entropy above it.
        rank = np.ceil((1 - self.share) * last * (1 - _ROUNDING)).astype(int)
        least = np.take_along_axis(np.sort(real), rank, -1)[..., None, None]
        return self.inner(batch) * (batch.entropies >= least * (1 - _ROUNDING))
