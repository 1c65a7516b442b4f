"""Noticing that a user's function draws random numbers, which no exact sum may freeze.

Calling it twice shows most randomness. Watching the generators also shows a draw that changed nothing this
time, such as a coin that fell the same way twice.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rl4llm.usercode.holders import reach
from rl4llm.usercode.state import Held


class Dice:
    """The generators that functions can reach: the global ones, and any that they refer to."""

    def __init__(self, *functions: Any) -> None:
        self._before = [
            Held(holder, kind, parts, kind.data(holder), label)
            for holder, kind, parts, label in reach(functions)
            if kind.is_dice
        ]

    @property
    def rolled(self) -> bool:
        """Whether any of them has moved since this was made."""
        return any(each.changed for each in self._before)


@contextmanager
def fresh_entropy() -> Iterator[list[bool]]:
    """Yields a list that gains an entry when a generator is made without a seed, or the system's is read."""
    asked: list[bool] = []
    seeding = random.Random.seed.__code__

    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if getattr(argument, "__name__", "") == "urandom":
                asked.append(True)
        elif frame.f_code is seeding and event == "call" and frame.f_locals["a"] is None:
            asked.append(True)

    if sys.getprofile() is not None:
        yield asked
        return
    sys.setprofile(watch)
    try:
        yield asked
    finally:
        sys.setprofile(None)
