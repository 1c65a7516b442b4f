"""What a check finds: a status, the size of the error, its likely cause and a batch to see it on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from rl4llm.losses.script import Floats, Script

Status = Literal["fail", "error", "warn", "assumes", "accepted", "pass", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)
FINDINGS = STATUSES[:4]


@dataclass(frozen=True)
class ExampleRow:
    """One response. A token's weight is minus the loss's derivative in its log-probability.

    Attributes:
        group: the prompt that it answers.
        reward: its reward; null in JSON if that is missing.
        mask: 1 on each token to train.
        got: the tokens' weights that were found.
        expected: those of a right loss, where they are known.
        inputs: against a reference loss, the row's `advantage` and its `logprobs`, `old_logprobs`,
            `ref_logprobs`, `sampler_logprobs` and `values`, where they differ from the plainest.
    """

    group: int
    reward: float
    mask: tuple[int, ...]
    got: tuple[float, ...]
    expected: tuple[float, ...] | None
    inputs: Mapping[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Example:
    """The smallest batch tried that exposes a finding.

    Attributes:
        description: what is particular about it.
        rows: its responses.
    """

    description: str
    rows: tuple[ExampleRow, ...]


@dataclass(frozen=True)
class Check:
    """The result of one check.

    Attributes:
        status: `fail`: the gradient is wrong, on ordinary input or on one that is known to occur.
            `error`: the code raised an exception on an ordinary batch. `warn`: it is probably wrong, but
            could be a design. `assumes`: it is right unless you have a certain input. `accepted`: a finding
            that you accepted. `pass`: nothing was found. `skipped`: the check cannot see its subject.
        summary: what was found, or why the check was skipped.
        cause: the likely cause of a finding, and its repair.
        size: the gradient's relative error, where there is one.
        example: a small batch that shows the finding.
        figures: what the check measured, such as a clip range.
        id: `family.name`.
        kind: the kind of bug that its family looks for.
        unless: the flag that rules out the input on which this was found, such as `--single-turn`.
        assumption: for `assumes`, what must hold for the code to be right.
        occurs: for a `fail` that would otherwise be `assumes`, why the input is known to occur.
        reason: for `accepted`, your reason.
    """

    status: Status
    summary: str
    cause: str | None = None
    size: float | None = None
    example: Example | None = None
    figures: Mapping[str, float | str | None] = field(default_factory=dict)
    id: str = ""
    kind: str = ""
    unless: str | None = None
    assumption: str | None = None
    occurs: str | None = None
    reason: str | None = None


class Skip(Exception):
    """A check cannot see its subject, for the reason given."""


def example(
    description: str, script: Script, got: Floats, expected: Floats | None = None, inputs: bool = False
) -> Example:
    def numbers(array: Floats, row: int) -> tuple[float, ...]:
        return tuple(float(f"{x:.6g}") + 0.0 for x in array[row])

    arrays = {}
    if inputs:
        arrays = {"advantage": script.advantages[:, None], "logprobs": (now := script.logprobs())}
        old, ref, sampler = (script.logprobs(role) for role in ("old", "ref", "sampler"))
        plainest = (
            ("old_logprobs", old, now),
            ("ref_logprobs", ref, now),
            ("sampler_logprobs", sampler, old),
        )
        arrays |= {
            name: x for name, x, plain in (*plainest, ("values", script.values, 0)) if (x != plain).any()
        }
    rows = (
        ExampleRow(
            group=int(script.group_ids[row]),
            reward=float(script.rewards[row]),
            mask=tuple(int(x) for x in script.mask[row]),
            got=numbers(got, row),
            expected=None if expected is None else numbers(expected, row),
            inputs={name: numbers(array, row) for name, array in arrays.items()},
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
