"""A baseline for each position, from the responses of the group that reach it."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import number
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.batch import POLICIES, Batch


@dataclass(frozen=True)
class OptimalToken(Advantage):
    """A_it = R_it − Σ_j W_jt·R_jt/(Σ_j W_jt + eps), over the responses j that reach position t.

    R is the reward-to-go, and W_jt = Σ_{s ≤ t} ‖s_js‖² sums the squared scores in the old policy's logits.
    Where one response is left it has no baseline. This is verl's form of arXiv:2602.07078.
    """

    eps: float = 1e-8

    def __post_init__(self) -> None:
        number("eps", self.eps, 0)

    @property
    def structure(self) -> Structure:
        return Structure(reads=frozenset({"distributions", "tokens"}), symmetric=True)

    def __call__(self, batch: Batch) -> Array:
        assert batch.distributions is not None
        assert batch.tokens is not None
        others = np.exp(batch.distributions[..., POLICIES.index("old"), :])
        others[np.arange(others.shape[-1]) == batch.tokens[..., None]] = 0.0
        # 1 − 2π + Σπ², from the other tokens alone, which keeps its digits at a nearly certain one.
        squared_scores = others.sum(-1) ** 2 + (others**2).sum(-1)
        energy = (squared_scores * batch.mask).cumsum(-1) * batch.mask
        to_go = batch.paid[..., ::-1].cumsum(-1)[..., ::-1]
        baseline = divide((energy * to_go).sum(-2, keepdims=True), energy.sum(-2, keepdims=True) + self.eps)
        return to_go - baseline * (batch.mask.sum(-2, keepdims=True) > 1)
