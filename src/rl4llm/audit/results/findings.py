"""What a check finds: a status, the size of the error, its likely cause and a batch to see it on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rl4llm.losses.script import Floats, Script

Status = Literal["fail", "warn", "pass", "skipped", "error"]
STATUSES: tuple[Status, ...] = ("fail", "error", "warn", "pass", "skipped")


@dataclass(frozen=True)
class ExampleRow:
    """One response. `got` and `expected` are its tokens' weights: minus d loss / d log-prob."""

    group: int
    reward: float
    mask: tuple[int, ...]
    got: tuple[float, ...]
    expected: tuple[float, ...] | None


@dataclass(frozen=True)
class Example:
    """The smallest batch tried that exposes a finding."""

    description: str
    rows: tuple[ExampleRow, ...]


@dataclass(frozen=True)
class Check:
    """The result of one check. `size` is the gradient's relative error, where there is one."""

    status: Status
    summary: str
    cause: str | None = None
    size: float | None = None
    example: Example | None = None
    figures: Mapping[str, float | str | None] = field(default_factory=dict)
    id: str = ""
    kind: str = ""
    unless: str | None = None
    """The declaration that rules out the input on which this was found, such as `--single-turn`."""


class Skip(Exception):
    """A check cannot see its subject, for the reason given."""


def example(description: str, script: Script, got: Floats, expected: Floats | None = None) -> Example:
    def numbers(array: Floats, row: int) -> tuple[float, ...]:
        return tuple(float(f"{x:.6g}") + 0.0 for x in array[row])

    rows = (
        ExampleRow(
            group=int(script.group_ids[row]),
            reward=float(script.rewards[row]),
            mask=tuple(int(x) for x in script.mask[row]),
            got=numbers(got, row),
            expected=None if expected is None else numbers(expected, row),
        )
        for row in range(script.rows)
    )
    return Example(description, tuple(rows))


def gap(got: Floats, expected: Floats) -> float:
    """The distance between two gradients, relative to the expected one; infinite at a NaN."""
    if not np.isfinite(got).all():
        return float("inf")
    size = float(np.linalg.norm(expected))
    if size < 1e-12:
        return float(np.linalg.norm(got) > 1e-9)
    return float(np.linalg.norm(got - expected)) / size


def scale(got: Floats, expected: Floats) -> float:
    """The multiple of `expected` that is nearest to `got`."""
    size = float(np.sum(expected**2))
    return float(np.sum(got * expected)) / size if size > 0 else 0.0


def cosine(a: Floats, b: Floats) -> float:
    size = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.sum(a * b)) / size if size > 0 else 0.0


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"


def moved(size: float) -> str:
    """Completes "the gradient ..."."""
    if not np.isfinite(size):
        return "is no longer finite"
    return f"changes by {percent(size)}" if size < 10 else f"changes by {size:.3g} times its size"
