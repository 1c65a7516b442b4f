"""The shape that many checks share: change what should not matter, and compare the gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench
from rl4llm.audit.results.findings import Example, Skip, example, gap, scale
from rl4llm.losses.script import Script


@dataclass(frozen=True)
class Difference:
    size: float
    scale: float
    condition: str
    example: Example


def first_difference(
    bench: Bench,
    scripts: Iterable[Script],
    change: Callable[[Script], Script],
    description: str,
    stale: bool = True,
) -> Difference | None:
    """The first script and condition under which `change` moves the real tokens' gradient."""
    seen = False
    for script in scripts:
        for condition, plain in bench.conditions(script, stale):
            before, weights = bench.gradient(plain)
            if not np.isfinite(before).all() or not before.any():
                continue
            seen = True
            changed = change(plain)
            after, got = bench.gradient(changed)
            after = after[: plain.rows, : plain.width]
            if (size := gap(after, before)) > TOLERANCE:
                expected = np.zeros_like(got)
                expected[: plain.rows, : plain.width] = weights
                shown = example(f"{description}, {condition}", changed, got, expected)
                return Difference(size, scale(after, before), condition, shown)
    if not seen:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return None
