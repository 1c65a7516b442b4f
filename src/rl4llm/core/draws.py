"""Groups whose responses are spread evenly over the policy's distribution, not drawn independently.

Put a prompt's responses in the order of their token ids, and let a *point* u in [0, 1) pick the response at
that place in their cumulative distribution. Member i of a group of G has u = (i + U_i)/G, where the U_i are
independent in a "stratified" draw and one number in a "lattice". The members are then shuffled, so that each
alone follows the policy.

A sampler follows a point one token at a time: it takes the token whose interval holds the point, and
stretches that interval back to [0, 1).
"""

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import unknown
from rl4llm.options import DRAWS

INDEPENDENT, STRATIFIED, LATTICE = DRAWS
# The gap between neighbouring floats at 1. A point says nothing about any finer scale.
GRAIN = 2.0**-52


def points(draw: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """A starting point for each member of some groups.

    Args:
        draw: "independent", "stratified" or "lattice".
        shape: (..., member).
        rng: the source of chance.

    Returns:
        Numbers in [0, 1) of that shape, each of which is uniform alone.
    """
    if draw not in DRAWS:
        raise unknown("draw", draw, DRAWS)
    if draw == INDEPENDENT:
        return rng.random(shape)
    offsets = rng.random(shape if draw == STRATIFIED else (*shape[:-1], 1))
    return rng.permuted((np.arange(shape[-1]) + offsets) / shape[-1] % 1.0, axis=-1)


def rescaled(point: Array, low: Array, high: Array, fresh: Array) -> Array:
    """The point for the next token, once this one has fallen in [low, high).

    Stretching the interval spends a point's 53 bits, and a long response would use them up. So each step
    fills in fresh ones below the last bit that the point has.

    Args:
        point, low, high: of any one shape.
        fresh: independent uniform numbers of that shape.
    """
    return np.asarray((point - low + GRAIN * fresh) / (high - low) % 1.0)


def pick(point: Array, probs: Array, fresh: Array) -> tuple[Array, Array]:
    """One step of sampling. A token of probability 0 is never taken.

    Args:
        point: each response's, of any shape.
        probs: the next token's distribution for each, (..., token).
        fresh: independent uniform numbers, in the shape of `point`.

    Returns:
        Each response's token, and its point for the next step.
    """
    ends = probs.cumsum(-1, dtype=float)
    bounds = np.concatenate([np.zeros_like(ends[..., :1]), ends / ends[..., -1:]], axis=-1)
    token = (bounds[..., 1:-1] <= point[..., None]).sum(-1)
    low, high = (np.take_along_axis(bounds, token[..., None] + side, -1)[..., 0] for side in (0, 1))
    return token, rescaled(point, low, high, fresh)
