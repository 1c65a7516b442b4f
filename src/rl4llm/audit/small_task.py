"""A task of four responses, on which the exact engine can run the target itself as an estimator."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.analyses.comparison import Comparison, compare
from rl4llm.audit.findings import Skip
from rl4llm.audit.subject import Subject
from rl4llm.core.arrays import Array
from rl4llm.core.task import Task
from rl4llm.errors import Rl4llmError
from rl4llm.estimators.advantages.group import Centred
from rl4llm.estimators.batch import Batch
from rl4llm.losses.estimator import Ascent, Loss, Span
from rl4llm.losses.target import Feature, Target
from rl4llm.losses.target_code import TargetCode
from rl4llm.tasks.multi_turn import History, multi_turn_task

CHANCES = np.array([0.6, 0.3, 0.55])
"""Of token a at the start, after a, and after b."""
_RESPONSES, _MOST_IN_ORDER, _MOST_CALLS = 4, 300, 1200
_SAMPLES = (96, 16)
"""Batches to draw: for a quick target, and for a slow one."""


def small_task() -> Task:
    """Two free tokens, a or b, which earn 1 if they are equal. Then one forced token follows a, and three b.

    Each token is a turn with no reply, as only an environment can end a response after such a count.
    """

    def respond(prompt: int, history: History) -> list[tuple[float, tuple[()], float, bool]]:
        tokens = sum(history, ())
        # After a forced token that is never drawn, it ends at once or gives the rows a column of padding.
        done = len(tokens) > 2 and (
            tokens[-1] == 0 if len(tokens) == 5 else tokens[1] == 0 or tokens[-1] == 1
        )
        return [(1.0, (), float(done and tokens[0] == tokens[1]), done)]

    def reference(prompt: int, history: History, prefix: tuple[int, ...]) -> list[float]:
        tokens = sum(history, ())
        chance = CHANCES[len(tokens) + sum(tokens)] if len(tokens) < 2 else 1.0
        return [chance, 1 - chance]

    return multi_turn_task(respond, reference=reference, vocab=2, turn_length=1, turns=6, name="small")


class _InAnyOrder(TargetCode):
    """Runs the target once for all the orders of a group."""

    @cached_property
    def seen(self) -> dict[bytes, Ascent]:
        return {}

    def __call__(self, batch: Batch, advantages: Array) -> Ascent:
        found = [self._one(batch, advantages, index) for index in range(len(batch.mask))]
        return Ascent(*(np.concatenate(each) for each in zip(*found, strict=True)))

    def _one(self, batch: Batch, advantages: Array, index: int) -> Ascent:
        assert batch.tokens is not None
        order = np.lexsort(batch.tokens[index, 0].T)
        if (key := batch.tokens[index, 0, order].tobytes()) not in self.seen:
            held = {each.name: getattr(batch, each.name) for each in fields(Batch)}
            arrays: dict[str, Any] = {
                name: each for name, each in held.items() if isinstance(each, np.ndarray)
            }
            ordered = replace(batch, **{name: each[[index]][:, :, order] for name, each in arrays.items()})
            self.seen[key] = super().__call__(ordered, advantages[[index]][:, :, order])
        return Ascent(*(np.take(np.asarray(each), order.argsort(), axis=2) for each in self.seen[key]))


def measured(subject: Subject) -> tuple[Comparison, str]:
    """The target's figures in a large batch, and a sentence on how they were found."""
    size, task = subject.size(4), small_task()
    in_order = _RESPONSES**size <= _MOST_IN_ORDER and not subject.slow
    count = _RESPONSES**size if in_order else math.comb(size + _RESPONSES - 1, size)
    if count > _MOST_CALLS:
        raise Skip(f"groups of {size} are too many to list")

    def opened() -> nullcontext[Target]:
        return nullcontext(subject.target)

    given = (
        "" if subject.has(Feature.REWARDS) else ", with each reward less its group's mean as the advantage"
    )
    try:
        loss = replace(Loss(Centred(), code=TargetCode(opened, "it")).with_span_on(task), tried=True)
        if loss.span == Span.GROUPS:
            samples = _SAMPLES[subject.traits.seconds_per_call > 0.005]
            how = f"It reads the batch's other groups, so it was run on {samples} batches of a small task"
            return compare(loss, task, group_size=size, samples=samples), f"{how}{given}."
        code = (TargetCode if in_order else _InAnyOrder)(opened, "it")
        # The engine's forecast would count the groups that cannot be drawn, and those already run.
        code.seconds_per_group = 1e-6
        found = compare(replace(loss, code=code, separable=not in_order), task, group_size=size)
    except Rl4llmError as reason:
        raise Skip(str(reason)) from reason
    how = f"It was run on all {count} groups of {size} from a small task of four responses"
    how += "" if in_order else ", assuming that the order within a group does not matter"
    return found, f"{how}{given}."
