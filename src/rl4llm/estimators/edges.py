"""What a piece hands the graph route, which works on tables of every edge rather than on batches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, PerMove
from rl4llm.core.policy import Policies

# Log-probabilities below this stand for tokens that cannot be drawn.
IMPOSSIBLE = -1e20


@dataclass(frozen=True, eq=False)
class Edges:
    """Every (prompt, state, token) at once, read in the same way as a `Batch`'s tokens."""

    policies: Policies

    @cached_property
    def mask(self) -> Array:
        """True on the tokens that the sampler can draw."""
        return self.policies.sampler.logprobs > IMPOSSIBLE

    def same(self, top: str, bottom: str) -> bool:
        return getattr(self.policies, top) is getattr(self.policies, bottom)

    def logprobs_of(self, policy: str) -> PerEdge:
        return getattr(self.policies, policy).logprobs

    def log_ratio(self, top: str, bottom: str) -> PerEdge:
        return np.where(self.mask, self.logprobs_of(top) - self.logprobs_of(bottom), 0.0)


@dataclass(frozen=True, eq=False)
class EdgeWeights:
    """Token t's weight is constant·factor(edge t)·exp(log_factor(edge t) + Σ_k tilt(edge k)).

    With `ahead`, it is also multiplied by the sum of that over the edges from t on.
    """

    constant: float = 1.0
    factor: PerEdge | None = None
    log_factor: PerEdge | None = None
    tilt: PerEdge | None = None
    ahead: PerEdge | None = None


@dataclass(frozen=True, eq=False)
class Recursion:
    """Token t's advantage is Σ_k decay^k·steps(move t + k).

    The decay may be given for each state that is entered, (state, 1). With `luck`, the last step also gains
    the final reward less its mean. The steps are then the TD errors of the critic that `recursion` was
    given. With neither, the steps are per edge.
    """

    steps: PerMove
    decay: Array | float = 0.0
    luck: bool = False
