"""Noticing that a user's function draws random numbers, which no exact sum may freeze.

Calling it twice shows most randomness. Watching the generators also shows a draw that changed nothing this
time, such as a coin that fell the same way twice.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

# How many objects are looked through for generators.
_MOST_OBJECTS = 10_000


class Dice:
    """The generators that a function can reach: the global ones, and any that it refers to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._readers: list[Callable[[], Any]] = [random.getstate, np.random.get_state]
        if sys.modules.get("torch") is not None:
            self._readers.append(lambda: sys.modules["torch"].get_rng_state().numpy())
        self._readers += _own_generators(function)
        self._before = self._states()

    def _states(self) -> bytes:
        return pickle.dumps([read() for read in self._readers])

    @property
    def rolled(self) -> bool:
        """Whether any of them has moved since this was made."""
        return self._states() != self._before


def _own_generators(function: Callable[..., Any]) -> Iterator[Callable[[], Any]]:
    waiting: list[Any] = [function]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, np.random.Generator):
            yield partial(getattr, each.bit_generator, "state")
        elif isinstance(each, np.random.RandomState):
            yield each.get_state
        elif isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
            yield each.getstate
        else:
            waiting += _referred_to(each)


def _referred_to(holder: Any) -> list[Any]:
    if isinstance(holder, FunctionType):
        found = [holder.__globals__.get(name) for name in _names(holder.__code__)]
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # A variable that is not yet bound.
                found.append(cell.cell_contents)
        return [*found, *(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values()]
    if isinstance(holder, MethodType):
        return [holder.__func__, holder.__self__]
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if isinstance(holder, type | type(sys)):
        return []
    return list(getattr(holder, "__dict__", {}).values())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
