"""The shape that many checks share: change what should not matter, and compare the gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.audit.bench import NO_ADVANTAGES, TOLERANCE, Bench, batches, draws, remembered
from rl4llm.audit.bench.declared import SINGLE_TURN, never
from rl4llm.audit.results.findings import Check, Example, Skip, example, gap, moved, percent, scale
from rl4llm.losses.script import Script

Change = Callable[[Script], Script]


@dataclass(frozen=True)
class Difference:
    size: float
    scale: float
    example: Example
    share: float | None = None
    """Of the whole gradient, if the difference shows only in a KL or entropy term."""
    unless: str | None = None

    def failure(self, opening: str, cause: str) -> Check:
        summary = f"{opening} {changed(self.size, self.share)}"
        return Check("fail", summary, cause, self.share or self.size, self.example, unless=self.unless)


def changed(size: float, share: float | None) -> str:
    if share is None or not np.isfinite(share):
        return f"the gradient {moved(size)}"
    return f"its KL or entropy term alone {moved(size)}, which is {percent(share)} of the whole gradient"


def side_share(bench: Bench, script: Script) -> float:
    """The size of the gradient without advantages, over its size with them."""
    staged = dict(bench.conditions(script, stale=False))
    side, whole = (np.linalg.norm(bench.gradient(staged[name])[0]) for name in (NO_ADVANTAGES, "on policy"))
    return float(side / whole)


def first_difference(bench: Bench, change: Change, description: str) -> Difference | None:
    """On the first small batch and condition under which `change` moves the real tokens' gradient."""
    seen = False
    for script in bench.small_batches():
        for condition, plain in bench.conditions(script):
            if (found := _compared(bench, plain, change, f"{description}, {condition}")) is None:
                continue
            seen = True
            if found.size > TOLERANCE:
                side = condition == NO_ADVANTAGES
                return replace(found, share=found.size * side_share(bench, script)) if side else found
    if not seen:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return None


def drawn_difference(bench: Bench, change: Change, description: str) -> Difference | None:
    """The same, on drawn batches."""

    def differs(script: Script) -> Difference | None:
        found = _compared(bench, script, change, f"{description}, {draws.describe(script)}")
        return _if_real(bench, script, found)

    return draws.search(bench, differs)


@remembered
def drawn_order_difference(bench: Bench) -> Difference | None:
    """On a drawn batch whose gradient moves when its first group goes last."""

    def differs(script: Script) -> Difference | None:
        order = np.roll(np.arange(script.rows), -script.group_size)
        before, expected = bench.gradient(script)
        # A choice by rank over the batch has to break a tie between groups by position.
        tied = bench.coupled and len(np.unique(script.rewards)) < script.rows
        if tied or not np.isfinite(before).all() or not before.any():
            return None
        after, got = (x[np.argsort(order)] for x in bench.gradient(batches.reordered(script, order)))
        description = f"the first group moved to the end and shown back in place, {draws.describe(script)}"
        shown = example(description, script, got, expected)
        return _if_real(bench, script, Difference(gap(after, before), scale(after, before), shown))

    return draws.search(bench, differs)


def _if_real(bench: Bench, script: Script, found: Difference | None) -> Difference | None:
    if found is None or not draws.is_real(bench, script, found.size):
        return None
    if draws.has_holes(script):
        return replace(found, unless=SINGLE_TURN)
    return found if script.mask.any(1).all() else replace(found, unless=never("masked-rows"))


def _compared(bench: Bench, plain: Script, change: Change, description: str) -> Difference | None:
    """None if there is no gradient to compare with."""
    before, weights = bench.gradient(plain)
    if not np.isfinite(before).all() or not before.any():
        return None
    other = change(plain)
    after, got = bench.gradient(other)
    after = after[: plain.rows, : plain.width]
    expected = np.zeros_like(got)
    expected[: plain.rows, : plain.width] = weights
    return Difference(gap(after, before), scale(after, before), example(description, other, got, expected))
