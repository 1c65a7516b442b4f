"""Seeded random batches, and the shrinking of one that shows a fault.

A scripted batch varies what its check is about and holds the rest tame, so a fault that needs two odd
things at once slips by. These vary everything together: the number and size of groups, lengths, padding,
masked tokens and rows, the size of rewards and of the gaps between them, and how far the policies are apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from rl4llm.audit.findings import Skip, gap
from rl4llm.audit.subject import TOLERANCE, Crash, Subject, remembered
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Floats, Ints, Script
from rl4llm.losses.target import Feature

T = TypeVar("T")
_SEED = 15
# How many batches are drawn, and how many smaller ones are tried: for a quick target, and a slow one.
_DRAWS, _SHRINKS = (20, 3), (200, 12)


@remembered
def drawn(subject: Subject) -> list[Script]:
    rng = np.random.default_rng(_SEED)
    return [_draw(subject, rng, place) for place in range(_DRAWS[subject.slow])]


def clustered(subject: Subject) -> list[Script]:
    """Batches whose groups each have all rewards but one in a cluster, from 1e-7 to 0.01 wide."""
    rng = np.random.default_rng(_SEED)
    scripts = []
    for width in np.logspace(-2, -7, 2 if subject.slow else 11):
        size = subject.size(int(rng.choice((3, 4, 8))))
        rewards = [_cluster(rng, size, width).tolist() for _ in range(2)]
        scripts.append(subject.batch(2, size, lengths=((2,),), rewards=rewards, probability=0.3))
    return scripts


def search(subject: Subject, find: Callable[[Script], T | None], scripts: Sequence[Script] = ()) -> T | None:
    """What `find` says of the smallest form of the first batch on which it says anything.

    A batch that the target refuses is passed over: that is loud, and other checks report it.
    """

    def attempt(script: Script) -> T | None:
        with suppress(Skip, Crash):
            return find(script)
        return None

    for script in scripts or drawn(subject):
        if (found := attempt(script)) is None:
            continue
        candidates = _smaller(subject, script)
        for _ in range(_SHRINKS[subject.traits.seconds_per_call > 0.005]):
            if (candidate := next(candidates, None)) is None:
                break
            if (still := attempt(candidate)) is not None:
                found, candidates = still, _smaller(subject, candidate)
        return found
    return None


def is_real(subject: Subject, script: Script, size: float) -> bool:
    """Whether a difference of this size is far more than rounding the rewards to float32 would make."""
    if not TOLERANCE < size < np.inf:
        return False
    wobble = 1 + 3e-7 * np.resize([1, -1, 0, -1, 1], script.rows)
    rounded = script.but(rewards=script.rewards * wobble, advantages=script.advantages * wobble)
    return size > 20 * gap(subject.gradient(rounded)[0], subject.gradient(script)[0])


def has_holes(script: Script) -> bool:
    return bool((script.present & ~script.mask)[script.mask.any(1)].any())


def describe(script: Script) -> str:
    parts = {
        "stale samples": script.stale,
        "a reference that differs": not np.array_equal(script.tables["ref"], script.tables["current"]),
        "masked tokens inside a response": has_holes(script),
        "a wholly masked row": not script.mask.any(1).all(),
    }
    had = " and ".join(name for name, present in parts.items() if present)
    return "in a drawn batch, shrunk" + (f", with {had}" if had else "")


def _draw(subject: Subject, rng: np.random.Generator, place: int) -> Script:
    """What some draws must have goes by `place`, so that even a few of them have it."""
    large = place % 10 == 9
    groups = int(rng.choice((2, 2, 3, 4))) if place % 5 != 4 or large else 1
    sizes = [subject.size(int(rng.integers(2, 13 if large else 6)))] * groups
    if subject.has(Feature.UNEVEN_GROUPS) and place % 3 == 2 and not subject.traits.group_size:
        sizes = rng.integers(2, 7, groups).tolist()
    longest = min(int(rng.choice((4, 8, 12))) if place != 7 else 70, subject.traits.max_length or 10**6)
    lengths = [rng.integers(subject.shortest, longest + 1, size).tolist() for size in sizes]
    rewards = [_rewards(subject, rng, size, place).tolist() for size in sizes]
    # A trainer pads by itself, and takes a row that fills the width to be cut short.
    spare = int(rng.integers(1, 4)) if place % 4 != 3 or not subject.has(Feature.PADDING) else 0
    width = max(2, max(map(max, lengths)) + spare)
    script = batches.build(subject.traits, lengths, rewards, seed=_SEED + place, width=width)
    shape = script.mask.shape
    if subject.has(Feature.VALUES):
        script = script.but(values=rng.normal(0, 10 ** rng.uniform(-1, 0.5), shape))
    offsets = {"ref": rng.normal(0, 10 ** rng.uniform(-1.5, 0.3), shape)}
    if subject.has(Feature.OLD, Feature.SAMPLER) and place % 4 != 1:
        offsets["old"] = rng.normal(0, 10 ** rng.uniform(-3.5, 0), shape)
        offsets["sampler"] = offsets["old"]
        if subject.has(Feature.SAMPLER):
            offsets["sampler"] = offsets["old"] + rng.normal(0, 10 ** rng.uniform(-3.5, 0), shape)
    script = batches.shifted(script, **offsets)
    mask = script.mask.copy()
    if subject.has(Feature.HOLES) and place % 2 == 0:
        mask &= (rng.random(shape) > 0.3) | (np.arange(script.width) == script.lengths[:, None] - 1)
    if subject.has(Feature.MASKED_ROWS) and place % 6 == 5 and subject.traits.kind != "pairs":
        mask[rng.integers(script.rows)] = False
    return script.but(mask=mask)


def _rewards(subject: Subject, rng: np.random.Generator, size: int, place: int) -> Floats:
    if subject.traits.kind == "pairs":
        return np.array([1.0, 0.0])
    styles = (
        rng.uniform(0, 1, size),
        rng.integers(0, 2, size).astype(float),
        rng.normal(rng.normal(), 1, size) * 10 ** rng.uniform(-3, 3),
        _cluster(rng, size, 10 ** rng.uniform(-7, -1)),
    )
    return styles[0 if place == 0 else rng.integers(len(styles))]


def _cluster(rng: np.random.Generator, size: int, width: float) -> Floats:
    rewards = rng.uniform(0.1, 0.6) + width * (np.arange(size) + rng.uniform(0, 0.5, size))
    rewards[-1] = 1.0
    return np.minimum(rng.permutation(rewards), 1.0)


def _smaller(subject: Subject, script: Script) -> Iterator[Script]:
    """Batches that each lack one thing of this one, the largest cuts first."""
    groups, sizes = script.group_ids, np.bincount(script.group_ids)
    for kept in _fewer_groups(len(sizes)):
        yield batches.reordered(script, np.flatnonzero(np.isin(groups, kept)))
    if not subject.traits.group_size and sizes.max() > 2:
        places = np.arange(script.rows) - np.searchsorted(groups, groups)
        for place in range(sizes.max()):
            yield script.take(np.flatnonzero((places != place) | (sizes[groups] <= 2)))
    yield from _tamer(script)
    longest = int(script.lengths.max())
    for length in dict.fromkeys((longest // 2, longest - 1)):
        if length >= subject.shortest:
            yield _cut(script, np.minimum(script.lengths, length))
    if script.width > longest + 1:
        yield _cut(script, script.lengths)


def _fewer_groups(count: int) -> Iterator[list[int]]:
    if count > 2:
        yield from ([0, 1], [count - 2, count - 1])
    if count > 1:
        yield from ([group for group in range(count) if group != left_out] for left_out in range(count))


def _tamer(script: Script) -> Iterator[Script]:
    tables = script.tables
    if not script.mask.any(1).all():
        yield script.but(mask=np.where(script.mask.any(1, keepdims=True), script.mask, script.present))
    if has_holes(script):
        yield script.but(mask=script.present & script.mask.any(1, keepdims=True))
    if script.stale or not np.array_equal(tables["sampler"], tables["old"]):
        yield script.but(tables={**tables, "old": tables["current"], "sampler": tables["current"]})
    if not np.array_equal(tables["ref"], tables["current"]):
        yield script.but(tables={**tables, "ref": tables["current"]})
    if script.values.any():
        yield script.but(values=np.zeros_like(script.values))
    for digits in (0, 2):
        if not np.array_equal(rounded := script.rewards.round(digits), script.rewards):
            yield batches.with_rewards(script, rounded)


def _cut(script: Script, lengths: Ints) -> Script:
    """The responses ended at these lengths, with one column of padding at most."""
    width = min(script.width, int(lengths.max()) + 1)
    position = np.arange(width)
    last, inside = position == lengths[:, None] - 1, position < lengths[:, None]
    tokens = np.where(inside, np.where(last, script.eos_id, script.token_ids[:, :width]), script.pad_id)
    return script.but(
        token_ids=tokens,
        lengths=lengths,
        mask=(script.mask[:, :width] | last) & inside & script.mask.any(1, keepdims=True),
        values=script.values[:, :width],
        tables={role: table[:, :width] for role, table in script.tables.items()},
    )
