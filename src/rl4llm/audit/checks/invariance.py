"""The shape that many checks share: change what should not matter, and compare the gradients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.audit.declared import SINGLE_TURN, never
from rl4llm.audit.findings import Check, Example, Skip, Status, example, gap, moved, percent, scale
from rl4llm.audit.subject import NO_ADVANTAGES, TOLERANCE, Crash, Subject, remembered
from rl4llm.audit.trials import batches, draws
from rl4llm.errors import Rl4llmError
from rl4llm.losses.script import Role, Script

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
        status: Status = "assumes" if self.unless == never("masked-rows") else "fail"
        return Check(status, summary, cause, self.share or self.size, self.example, unless=self.unless)


def changed(size: float, share: float | None) -> str:
    if share is None or not np.isfinite(share):
        return f"the gradient {moved(size)}"
    return f"its KL or entropy term alone {moved(size)}, which is {percent(share)} of the whole gradient"


def side_share(subject: Subject, script: Script) -> float:
    """The size of the gradient without advantages, over its size with them."""
    staged = dict(subject.conditions(script, stale=False))
    side, whole = (np.linalg.norm(subject.gradient(staged[name])[0]) for name in (NO_ADVANTAGES, "on policy"))
    return float(side / whole)


def first_difference(subject: Subject, change: Change, description: str) -> Difference | None:
    """On the first small batch and condition under which `change` moves the real tokens' gradient."""
    seen = False
    for script in subject.small_batches():
        for condition, plain in subject.conditions(script):
            if (found := _compared(subject, plain, change, f"{description}, {condition}")) is None:
                continue
            seen = True
            if found.size > TOLERANCE:
                side = condition == NO_ADVANTAGES
                return replace(found, share=found.size * side_share(subject, script)) if side else found
    if not seen:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return None


def drawn_difference(subject: Subject, change: Change, description: str) -> Difference | None:
    """The same, on drawn batches."""

    def differs(script: Script) -> Difference | None:
        found = _compared(subject, script, change, f"{description}, {draws.describe(script)}")
        return _if_real(subject, script, found)

    return draws.search(subject, differs)


@remembered
def drawn_order_difference(subject: Subject) -> Difference | None:
    """On a drawn batch whose gradient moves when its first group goes last."""

    def differs(script: Script) -> Difference | None:
        order = np.roll(np.arange(script.rows), -script.group_size)
        before, expected = subject.gradient(script)
        # A choice by rank over the batch has to break a tie between groups by position.
        tied = subject.coupled and len(np.unique(script.rewards)) < script.rows
        if tied or not np.isfinite(before).all() or not before.any():
            return None
        after, got = (x[np.argsort(order)] for x in subject.gradient(batches.reordered(script, order)))
        description = f"the first group moved to the end and shown back in place, {draws.describe(script)}"
        shown = example(description, script, got, expected)
        return _if_real(subject, script, Difference(gap(after, before), scale(after, before), shown))

    return draws.search(subject, differs)


def _if_real(subject: Subject, script: Script, found: Difference | None) -> Difference | None:
    if found is None or not draws.is_real(subject, script, found.size):
        return None
    if draws.has_holes(script):
        return replace(found, unless=SINGLE_TURN)
    return found if script.mask.any(1).all() else replace(found, unless=never("masked-rows"))


def _compared(subject: Subject, plain: Script, change: Change, description: str) -> Difference | None:
    """None if there is no gradient to compare with."""
    before, weights = subject.gradient(plain)
    if not np.isfinite(before).all() or not before.any():
        return None
    other = change(plain)
    after, got = subject.gradient(other)
    after = after[: plain.rows, : plain.width]
    expected = np.zeros_like(got)
    expected[: plain.rows, : plain.width] = weights
    return Difference(gap(after, before), scale(after, before), example(description, other, got, expected))


def unweighted(subject: Subject, *roles: Role) -> Status:
    """How much it matters that a loss does not reweight by these policies, though it is given them.

    A trainer has them whatever its loss, and a function may use them for a mask or a penalty. A function
    that takes them and has one gradient whatever they are has probably lost its ratio.
    """
    script = subject.batch()
    offsets = (-3.0, 1.0, batches.noise(script, 3, 1))

    def uses(each: Subject) -> bool:
        with suppress(Crash, Skip):
            others = (batches.shifted(script, **dict.fromkeys(roles, x)) for x in offsets)
            return any(gap(each.weights(other), each.weights(script)) > 1e-6 for other in others)
        return False

    if subject.traits.trainer or uses(subject):
        return "assumes"
    # An option may switch the reweighting off.
    variants = (variant for option in subject.target.options() for variant in option.variants[:4])
    with suppress(Rl4llmError):
        if any(uses(Subject(variant())) for variant in variants):
            return "assumes"
    return "warn"
