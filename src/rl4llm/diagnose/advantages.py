"""Which formula turns a run's logged rewards into its logged advantages, and its parts into its total."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.linalg import eigh

from rl4llm.core.arrays import Array
from rl4llm.diagnose.results import Advantages
from rl4llm.teaching import named_for_correctness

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


def standardised(part: Array) -> Array:
    """(r − group mean)/(group std + 1e-4), (group, member): what TRL's `normalize_then_sum` adds up."""
    own = np.arange(len(part))
    with np.errstate(all="ignore"):
        return (part - _mean(part, own)[0]) / (_std(part, own, 1) + 1e-4)


def split_total(
    total: Array, extras: Mapping[str, Array], main: str | None
) -> tuple[dict[str, float], Array | None]:
    """The weights of the logged numbers that a total reward is made of, and what they leave unexplained.

    If no weighted sum of them is the total, it is split into what a right answer adds on average, and the
    rest.

    Args:
        total: (response,).
        extras: Each (response,), with NaN where it was not logged.
        main: The extra that the user named for correctness.

    Returns:
        No weights if nothing explains the total; and the rest, (response,), or None if there is none.
    """
    scored = np.flatnonzero(np.isfinite(total))
    rows = scored[:: len(scored) // 50_000 + 1]
    columns = {name: np.nan_to_num(each[rows], posinf=0, neginf=0) for name, each in extras.items()}
    main = main or next(
        (n for n, c in columns.items() if named_for_correctness(n) and len(np.unique(c)) <= 2), None
    )
    if not len(rows):
        return {}, None
    # A copy of the total explains nothing, and a copy of another column would halve its weight.
    kept: dict[str, Array] = {}
    for name in sorted(columns, key=lambda name: name != main)[:32]:
        design = np.column_stack([np.ones(len(rows)), *kept.values(), columns[name]])
        if np.linalg.matrix_rank(design) == len(kept) + 2 and (
            name == main or (columns[name] != total[rows]).any()
        ):
            kept[name] = columns[name]
    design = np.column_stack([np.ones(len(rows)), *kept.values()])
    fit = np.linalg.lstsq(design, total[rows])[0]
    constant = {main: 1.0} if main and main not in kept else {}
    if np.abs(design @ fit - total[rows]).max() <= 1e-4 * np.abs(total[rows]).max():
        sizes = np.abs(fit[1:]) * np.ptp(design[:, 1:], axis=0)
        used = zip(kept, fit[1:], sizes > 1e-3 * np.ptp(total[rows]), strict=True)
        return constant | {name: float(f"{weight:.4g}") for name, weight, counts in used if counts}, None
    if main is None:
        return {}, None
    weight = constant.get(main) or float(f"{np.polyfit(columns[main], total[rows], 1)[0]:.4g}")
    return {main: weight}, total - weight * np.nan_to_num(extras[main])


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
