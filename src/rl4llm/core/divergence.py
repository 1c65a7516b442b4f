"""A KL divergence that keeps its digits when the two policies are nearly equal."""

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, dots, row_sums
from rl4llm.core.language import Language
from rl4llm.core.policy import Policy

# Of a log-probability, as a share of its size, after a softmax and a pass over the graph.
_ROUNDING = 4 * np.finfo(float).eps
# A figure is kept if its rounding error is under this share of it, which leaves the three digits of a table.
_KEPT = 1e-3


def divergence(language: Language, policy: Policy, other: Policy) -> Array:
    """KL(policy ‖ other) of the whole response, (prompt,); 0 where rounding would reach its third digit.

    With d = log q − log p, a state's KL is Σ p·(e^d − 1 − d), since Σ p·e^d = Σ p. No term is negative, so
    nothing cancels, and an error δ in d moves a term by at most about |q − p|·δ + p·δ².
    """
    p, q, gap = policy.probs, other.probs, other.logprobs - policy.logprobs
    small = np.clip(gap, -1.0, 1.0)
    series = small**2 / 2 * (1 + small / 3 * (1 + small / 4))
    near = np.where(np.abs(small) < 1e-3, series, np.expm1(small) - small)
    terms = np.where(gap == small, p * near, q - p - p * gap)
    error = _ROUNDING * np.minimum(np.abs(policy.logprobs) + np.abs(other.logprobs), 1500.0)
    reach = passes.forward(language, p)[:, : language.n_states]
    total, bound = (dots(reach, row_sums(each)) for each in (terms, (np.abs(q - p) + p * error) * error))
    return np.where(bound < _KEPT * total, total, 0.0)
