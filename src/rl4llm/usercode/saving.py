"""A function's state as JSON and plain arrays, from which the same code, loaded afresh, can go on.

Objects that existed when the code was loaded are named by their place in the first snapshot. Those made since
are rebuilt from their contents. Their class is the user's own or one of `holders.OPEN_CLASSES`, and no
function is ever looked up by name, so a saved state cannot bring code with it as a pickle can.

The JSON is {"format": 1, "copies": [{KEY: [kind, parts, about, array]}]}, with one mapping for each seed. A
KEY is a place in the first snapshot, or "new" and a number. A part is a JSON value or [tag, ...].
"""

import json
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl4llm.usercode.holders import ARRAY, DICE, INSTANCE, MISSING, TENSOR, Data, is_open
from rl4llm.usercode.state import Held, Snapshot

FORMAT = 1
_KINDS = {kind.name: kind for kind in (INSTANCE, ARRAY, TENSOR, DICE)}
_BITS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class CannotSave(Exception):
    """Names the object, as in "a function in `schedule`"."""


def encoded(start: Snapshot, copies: Sequence[Snapshot]) -> dict[str, np.ndarray]:
    """What has changed in each copy since `start`, as arrays that `np.savez` stores without a pickle.

    Raises:
        CannotSave: if a copy holds an object that cannot be rebuilt.
    """
    arrays: dict[str, np.ndarray] = {}
    described = [_Writer(start, own, arrays).entries() for own in copies]
    return {
        "json": np.frombuffer(json.dumps({"format": FORMAT, "copies": described}).encode(), np.uint8)
    } | arrays


def decoded(start: Snapshot, saved: Mapping[str, np.ndarray]) -> list[Snapshot]:
    """The copies that `encoded` was given. `start` must have the digest that it had then.

    Raises:
        ValueError, TypeError, LookupError or AttributeError: if the arrays are damaged.
    """
    described, copies = json.loads(saved["json"].tobytes()), []
    if described["format"] != FORMAT:
        raise ValueError("a state of another format")
    outer = start.now()
    try:
        for entries in described["copies"]:
            start.restore()
            _Reader(start, entries, saved).put_in_place()
            copies.append(Snapshot(*start.roots, like=start))
    finally:
        outer.restore()
    return copies


class _Writer:
    def __init__(self, start: Snapshot, own: Snapshot, arrays: dict[str, np.ndarray]) -> None:
        self.start, self.own, self.arrays = start, own, arrays
        self.keys = {key: str(place) for place, key in enumerate(start.held)}
        new = (key for key, each in own.held.items() if key not in start.held and each.kind.name in _KINDS)
        self.keys |= {key: f"new{place}" for place, key in enumerate(new)}

    def entries(self) -> dict[str, Any]:
        """Generators are always stored, since one with no seed starts elsewhere each time it is loaded."""
        found = {}
        for key, each in self.own.held.items():
            first = self.start.held.get(key)
            if key in self.keys and (
                not first or each.kind.is_dice or not first.holds(each.parts, each.data)
            ):
                found[self.keys[key]] = self._entry(each)
        return found

    def _entry(self, each: Held) -> list[Any]:
        parts, (about, array) = [self._value(part, each.label) for part in each.parts], each.data
        if (
            each.kind is ARRAY
            and id(each.holder) not in self.start.held
            and type(each.holder) is not np.ndarray
        ):
            raise CannotSave(f"a {type(each.holder).__name__} in `{each.label}`")
        stored = None if array is None else self._stored(array, each.label)
        return [each.kind.name, parts, about, stored, type(each.holder).__name__]

    def _stored(self, array: np.ndarray, label: str) -> str:
        if array.dtype.hasobject:
            raise CannotSave(f"an array of records with objects in `{label}`")
        self.arrays[name := str(len(self.arrays))] = array
        return name

    def _value(self, value: Any, label: str) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return value
        if value is MISSING:
            return ["missing"]
        if cls in (np.float64, np.float32, np.int64, np.bool_):
            return ["number", value.dtype.str, value.item()]
        if isinstance(value, np.generic):
            return ["scalar", self._stored(np.asarray(value), label)]
        if cls in (bytes, complex):
            return ["bytes", value.hex()] if cls is bytes else ["complex", value.real, value.imag]
        if id(value) in self.keys:
            return ["object", self.keys[id(value)]]
        label = self.own.held[id(value)].label if id(value) in self.own.held else label
        if isinstance(value, tuple | frozenset):
            return ["tuple", self._value(cls, label), [self._value(each, label) for each in value]]
        if isinstance(value, type) and _may_be_named(value):
            return ["class", value.__module__, value.__qualname__]
        what = f"the class {value.__name__}" if isinstance(value, type) else f"a {cls.__name__}"
        raise CannotSave(f"{what} in `{label}`")


def _may_be_named(cls: Any) -> bool:
    return cls in (tuple, frozenset, int, float) or (isinstance(cls, type) and is_open(cls))


class _Reader:
    def __init__(self, start: Snapshot, entries: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self.entries, self.arrays = entries, arrays
        self.first = {str(place): each for place, each in enumerate(start.held.values())}
        self.objects = {key: each.holder for key, each in self.first.items()}

    def put_in_place(self) -> None:
        """What is held comes before its holder, since a key of a dictionary is hashed by its contents."""
        for key, (name, parts, about, array, _) in reversed([*self.entries.items()]):
            if key not in self.first and not key.startswith("new") and name == DICE.name:
                continue  # Torch's global generator, in a process that has not imported torch.
            kind = self.first[key].kind if key in self.first else _KINDS[name]
            if kind.name != name:
                raise TypeError("an object of another kind")
            kind.write(self._object(key), [self._value(part) for part in parts], self._data(about, array))

    def _data(self, about: Any, array: str | None) -> Data:
        return about, None if array is None else self.arrays[array]

    def _object(self, key: str) -> Any:
        if key not in self.objects:
            self.objects[key] = self._blank(*self.entries[key])
        return self.objects[key]

    def _blank(self, name: str, parts: Sequence[Any], about: Any, array: str | None, cls_name: str) -> Any:
        if name == INSTANCE.name:
            cls = self._value(parts[0])
            return next(
                base for base in cls.__mro__ if base.__module__ in ("builtins", "collections", "types")
            ).__new__(cls)
        if name == ARRAY.name:
            return np.empty(about, object) if array is None else np.empty_like(self.arrays[array])
        if name == TENSOR.name:
            torch = sys.modules["torch"]
            blank = torch.empty(about[1], dtype=getattr(torch, about[0]))
            return torch.nn.Parameter(blank, False) if cls_name == "Parameter" else blank
        if about is None:
            return sys.modules["torch"].Generator()
        if isinstance(about, list):
            return random.Random(0)
        bits = getattr(np.random, _BITS[_BITS.index(about["bit_generator"])])(0)
        return np.random.RandomState(bits) if cls_name == "RandomState" else np.random.Generator(bits)

    def _value(self, value: Any) -> Any:
        match value:
            case ["missing"]:
                return MISSING
            case ["number", dtype, number]:
                return np.array(number, dtype)[()]
            case ["scalar", name]:
                return self.arrays[name][()]
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["object", key]:
                return self._object(key)
            case ["tuple", named, items]:
                cls = self._value(named)
                return (frozenset if issubclass(cls, frozenset) else tuple).__new__(
                    cls, map(self._value, items)
                )
            case ["class", module, name] if _may_be_named(cls := vars(sys.modules[module]).get(name)):
                return cls
            case list() | dict():
                raise ValueError("a value of no known kind")
        return value
