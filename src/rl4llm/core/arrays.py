"""Array shapes, named the same way everywhere.

An *edge* is a (state, token) pair. A *move* is an edge with one of the *branches* that the environment can
take after it; without chance the two are the same. An *ending* is a move that finishes the response. A
*node* is a state or an ending.
"""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
PerEdge: TypeAlias = Float[np.ndarray, "prompt state token"]
PerMove: TypeAlias = Float[np.ndarray, "prompt state _move"]
PerState: TypeAlias = Float[np.ndarray, "prompt state"]
PerEnding: TypeAlias = Float[np.ndarray, "prompt ending"]
PerNode: TypeAlias = Float[np.ndarray, "prompt node"]

# Stands for log(0). Being finite, it keeps 0·log(0) and differences of log-probabilities free of NaN.
LOG_ZERO = -1e30


def divide(top: Any, bottom: Any) -> Array:
    """top/bottom, and 0 where bottom is 0."""
    empty = np.equal(bottom, 0)
    if not empty.any():
        return np.asarray(top / bottom)
    return np.where(empty, 0.0, top / np.where(empty, 1.0, bottom))


def row_sums(values: Array) -> Array:
    """The sum over a short last axis, where a matrix product is several times faster than `sum`."""
    flat = values.reshape(-1, values.shape[-1])
    return (flat @ np.ones(flat.shape[1])).reshape(values.shape[:-1])


def dots(left: Array, right: Array) -> Array:
    """One inner product per entry of the first axis."""
    return np.vecdot(left.reshape(len(left), -1), right.reshape(len(right), -1))


def thresholds(probs: Array) -> Array:
    """A uniform draw's choice is the number of these at or below it. What has chance 0 is never drawn."""
    cumulative = probs.cumsum(-1)
    return cumulative[..., :-1] / cumulative[..., -1:]


def log_softmax(logits: Array) -> Array:
    """Along the last axis. The likeliest entry keeps its distance from 0, however small."""
    top = logits.argmax(-1)[..., None]
    shifted = np.maximum(logits - np.take_along_axis(logits, top, -1), LOG_ZERO)
    others = np.exp(shifted)
    np.put_along_axis(others, top, 0.0, -1)
    shifted -= np.log1p(row_sums(others))[..., None]
    return shifted
