"""Which formula turns a run's logged rewards into its logged advantages."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import eigh

from rl4llm.core.arrays import Array
from rl4llm.diagnose.report.results import Advantages

# Trainers compute in float32, and a table saved as text keeps fewer digits still.
_TOLERANCE = 2e-3
_AGREEING = 0.98


def name_formula(rewards: Array, advantages: Array, batches: Array) -> Advantages:
    """The known formula that fits best.

    Args:
        rewards, advantages: (group, member).
        batches: (group,), the same number for groups that were scored together.
    """
    informative = (np.abs(advantages) > 0).any(1) | (np.fmax.reduce(rewards, 1) > np.fmin.reduce(rewards, 1))
    count = int(informative.sum())
    if not count:
        return Advantages("undecided", None, None, 0, 0)
    logged = advantages[informative]
    slack = _TOLERANCE * np.abs(logged).max(1) + 1e-5
    fits: list[tuple[int, float, int, str, str | None]] = []
    with np.errstate(all="ignore"):
        for formula, estimator, expected in _formulas(rewards, batches):
            errors = np.abs(np.nan_to_num(expected[informative], posinf=0, neginf=0) - logged).max(1)
            agreeing = int((errors <= slack).sum())
            # Formulas that fit equally to float32 are told apart by their order.
            fits.append(
                (-agreeing, round(float(np.median(errors / slack)), 2), len(fits), formula, estimator)
            )
    agreeing, _, _, formula, estimator = min(fits)
    if -agreeing < _AGREEING * count:
        return Advantages("differs", None, None, count, count + agreeing)
    return Advantages("matches", formula, estimator, count, count + agreeing)


def _formulas(rewards: Array, batches: Array) -> Iterator[tuple[str, str | None, Array]]:
    """Each formula in words, the estimator that has it, and its advantages. NaN rewards are left out."""
    own = np.arange(len(rewards))
    mean, sizes = _mean(rewards, own)
    centred = rewards - mean
    yield "r − group mean", "dr-grpo", centred
    yield "r − mean of the group's others", "rloo", centred * sizes / (sizes - 1)
    for ddof, spread in ((1, "std"), (0, "population std")):
        for eps in (1e-4, 1e-6):
            per_group, per_batch = (_std(rewards, pools, ddof) + eps for pools in (own, batches))
            yield f"(r − group mean)/(group {spread} + {eps:g})", "grpo", centred / per_group
            yield f"(r − group mean)/(batch {spread} + {eps:g})", None, centred / per_batch
            whitened = centred / (_std(centred, batches, ddof) + eps)
            yield f"r − group mean, whitened over the batch ({spread})", "reinforce++-baseline", whitened
            whitened = (rewards - _mean(rewards, batches)[0]) / per_batch
            yield f"(r − batch mean)/(batch {spread} + {eps:g})", "reinforce++", whitened
    yield "(r − group mean)/group mean", "maxrl", centred / mean
    yield "r − batch mean", None, rewards - _mean(rewards, batches)[0]
    yield "r", "reinforce", rewards


def _mean(values: Array, pools: Array) -> tuple[Array, Array]:
    """The mean and the count of the values in each group's pool, both (group, 1)."""
    counts = np.bincount(pools, (~np.isnan(values)).sum(1))[pools, None]
    return np.bincount(pools, np.nansum(values, 1))[pools, None] / counts, counts


def _std(values: Array, pools: Array, ddof: int) -> Array:
    mean, counts = _mean(values, pools)
    return np.sqrt(_mean((values - mean) ** 2, pools)[0] * counts / (counts - ddof))


def standardised_sum(parts: Array) -> Array:
    """Σ_k (r_k − group mean)/(group std + 1e-4), from (group, member, part): TRL's `normalize_then_sum`."""
    own = np.arange(len(parts))
    with np.errstate(all="ignore"):
        each = [
            (part - _mean(part, own)[0]) / (_std(part, own, 1) + 1e-4) for part in np.moveaxis(parts, 2, 0)
        ]
    return np.nansum(each, 0)


def fitted_weights(parts: Array, advantages: Array) -> Array | None:
    """Weights w under which the centred Σ_k w_k·r_k is, in every group, a multiple of the advantages.

    With X a group's centred parts and a its advantages as a unit vector, w maximises
    Σ (aᵀXw)² / Σ ‖Xw‖², a generalised eigenproblem. The largest weight is 1. A part that never differs
    within a group leaves no trace in the advantages, and gets 0.

    Args:
        parts: (group, member, part).
        advantages: (group, member).
    """
    centred = np.nan_to_num(parts, posinf=0, neginf=0)
    centred = centred - centred.mean(1, keepdims=True)
    sizes = np.sqrt((centred**2).sum((0, 1)))
    varying = sizes > 1e-9
    if not varying.any():
        return None
    centred = centred[..., varying] / sizes[varying]
    unit = np.nan_to_num(advantages, posinf=0, neginf=0)
    unit = unit / np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-30)
    along = np.einsum("gm,gmp->gp", unit, centred)
    total = np.einsum("gmp,gmq->pq", centred, centred) + 1e-9 * np.eye(varying.sum())
    best = eigh(along.T @ along, total)[1][:, -1]
    weights = np.zeros(len(sizes))
    weights[varying] = best * np.copysign(1, (along @ best).sum()) / sizes[varying]
    return weights / np.abs(weights).max()
