"""Reading a user's compiled code for the keys and attributes that it takes from its arguments.

Bytecode is read, not source, because a function made in a notebook or by `exec` has none.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Collection, Iterator
from functools import partial
from types import CodeType
from typing import Any

_LOOP = ("LOAD_CONST", "GET_ITER")


class Body:
    """What the compiled code of a function, and of the functions and methods that it names, refers to."""

    def __init__(self, function: Any, owner: type | None) -> None:
        while isinstance(function, partial):
            function = function.func
        if not inspect.isroutine(function):
            owner, function = type(function), type(function).__call__
        owner = owner or type(getattr(function, "__self__", None))
        self.function = inspect.unwrap(getattr(function, "__func__", function))
        self.codes: list[CodeType] = []
        self._gather(self.function, owner, depth=3)
        #: Every name and text in the code.
        self.words = {x for code in self.codes for x in (*code.co_names, *_texts(code.co_consts))}
        self._steps = [step for code in self.codes for step in dis.get_instructions(code)]

    def _gather(self, function: Any, owner: type, depth: int) -> None:
        if not inspect.isfunction(function) or function.__code__ in self.codes:
            return
        if (function.__module__ or "").partition(".")[0] in ("torch", "numpy"):
            return
        start = len(self.codes)
        self.codes.append(function.__code__)
        for code in (each for place, each in enumerate(self.codes) if place >= start):
            self.codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        enclosed = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
        for name in [name for code in self.codes[start:] for name in (*code.co_names, *enclosed)] * (
            depth > 0
        ):
            for each in (enclosed.get(name), function.__globals__.get(name), getattr(owner, name, None)):
                self._gather(each, owner, depth - 1)

    def resolved(self, annotation: Any) -> Any:
        """An annotation that may have been left as text."""
        if not isinstance(annotation, str):
            return annotation
        return getattr(self.function, "__globals__", {}).get(annotation.strip("'\""))

    def _windows(self) -> Iterator[tuple[dis.Instruction, ...]]:
        return zip(self._steps, self._steps[1:], self._steps[2:], strict=False)

    def read_from(self, variable: str) -> tuple[set[str], set[str]]:
        """The keys, and the attributes, that are read straight from a variable of this name."""
        keys, attributes = set(), set()
        for load, first, second in self._windows():
            loaded = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
            if loaded != variable or not re.search("LOAD_(FAST|DEREF)", load.opname):
                continue
            if _is_lookup(first, second):
                keys.add(first.argval)
            elif _is_get(first, second):
                keys.add(second.argval)
            elif first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.add(first.argval)
        return keys, attributes

    @property
    def keys(self) -> set[str]:
        """The texts that are looked up in anything, or that a loop runs over."""
        looked_up = {first.argval for first, second, _ in self._windows() if _is_lookup(first, second)}
        looped = (x.argval for x, then, _ in self._windows() if (x.opname, then.opname) == _LOOP)
        return looked_up | self.optional | set(_texts(list(looped)))

    @property
    def optional(self) -> set[str]:
        """The keys that are read with `get`."""
        return {second.argval for first, second, _ in self._windows() if _is_get(first, second)}

    @property
    def attributes(self) -> set[str]:
        """The attributes that are read from any variable but `self`."""
        return {
            first.argval
            for load, first, _ in self._windows()
            if "LOAD_FAST" in load.opname and load.argval != "self" and first.opname == "LOAD_ATTR"
        }


def _is_lookup(first: dis.Instruction, second: dis.Instruction) -> bool:
    return _is_text(first) and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")


def _is_get(first: dis.Instruction, second: dis.Instruction) -> bool:
    return (
        first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval in ("get", "pop") and _is_text(second)
    )


def _is_text(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and isinstance(step.argval, str)


def _texts(constants: Collection[Any]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, tuple | frozenset):
            yield from _texts(each)
        elif isinstance(each, str):
            yield each
