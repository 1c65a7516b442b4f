"""Everything that a user's function can change, and so remember from one call to the next.

A *holder* is an object whose contents can change: a function (its globals, closure, defaults and attributes),
a module, a class, an instance, a container, an array or a random generator. Each kind says how to read its
contents and how to write them back in place. `reach` follows the contents from a function to all its holders.
It goes through the user's code and stops at libraries'.
"""

import dis
import enum
import importlib.util
import os
import random
import re
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from itertools import chain
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, range)
# Stands for a name that is not bound.
MISSING = Ellipsis
# Libraries whose instances keep all that they know in plain attributes.
OPEN_CLASSES = ("builtins", "collections", "types", "argparse", "torch.nn", "torch.optim")
_SHARED_LIBRARIES = {"builtins", "functools", "numpy", "scipy", "torch", "rl4llm", "unittest"}
_EDITING = re.compile(r"(append|extend|pop).*|add|insert|remove|discard|clear|update|fill|copyto|.*[^_]_")
PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

# What a holder keeps other than objects: something that JSON can hold, and an array.
Data = tuple[Any, np.ndarray | None]
NO_DATA: Data = (None, None)


class Kind:
    """An object that never changes, though what it refers to may. Subclasses are the holders."""

    name = "link"
    is_dice = False

    def parts(self, holder: Any) -> list[Any]:
        """The objects that it refers to."""
        if isinstance(holder, tuple):
            return list(holder)
        if isinstance(holder, frozenset):
            return sorted(holder, key=repr)
        if isinstance(holder, partial):
            return [holder.func, holder.args, holder.keywords, vars(holder)]
        if isinstance(holder, property):
            return [holder.fget, holder.fset]
        if isinstance(holder, cached_property):
            return [holder.func]
        if isinstance(holder, MethodType):
            return [holder.__func__, holder.__self__]
        if isinstance(holder, BuiltinMethodType):
            return [holder.__self__]
        if isinstance(holder, FunctionType):  # A library's, perhaps a decorator around the user's.
            return [vars(holder).get("__wrapped__"), vars(holder).get("__self__")]
        return [holder.__wrapped__]

    def labels(self, holder: Any) -> Iterable[str | None]:
        """The name that the user knows each of the first parts by."""
        return ()

    def data(self, holder: Any) -> Data:
        """Its other contents. The array may be the holder's own memory."""
        return NO_DATA

    def write(self, holder: Any, parts: Sequence[Any], data: Data) -> None:
        """Put contents that were read earlier back in place."""


class _Function(Kind):
    """Only the globals that its code names belong to it, so a notebook's other variables are left alone."""

    name = "function"

    def labels(self, holder: FunctionType) -> list[str]:
        names = _names(holder.__code__)
        if "globals" in names:
            names = tuple(name for name in strings_in(holder.__code__) if name.isidentifier()) + names
        return [*names, *holder.__code__.co_freevars]

    def parts(self, holder: FunctionType) -> list[Any]:
        cells = holder.__closure__ or ()
        names = self.labels(holder)[: -len(cells) or None]
        found = [holder.__globals__.get(name, MISSING) for name in names]
        for cell in cells:
            try:
                found.append(cell.cell_contents)
            except ValueError:
                found.append(MISSING)
        return [*found, holder.__defaults__, holder.__kwdefaults__, vars(holder)]

    def write(self, holder: FunctionType, parts: Sequence[Any], data: Data) -> None:
        cells = holder.__closure__ or ()
        names = self.labels(holder)[: -len(cells) or None]
        for name, value in zip(names, parts, strict=False):
            if value is MISSING:
                holder.__globals__.pop(name, None)
            else:
                holder.__globals__[name] = value
        for cell, value in zip(cells, parts[len(names) :], strict=False):
            cell.cell_contents = value
            if value is MISSING:
                del cell.cell_contents
        holder.__defaults__, holder.__kwdefaults__, holder.__dict__ = parts[-3:]


class _Namespace(Kind):
    """A module or a class, less what Python itself keeps there."""

    name = "namespace"

    def _entries(self, holder: Any) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(holder).items()
            if isinstance(value, FunctionType) or not (name.startswith("__") or name == "_abc_impl")
        }

    def labels(self, holder: Any) -> Iterable[str]:
        return (name for name in self._entries(holder) for _ in range(2))

    def parts(self, holder: Any) -> list[Any]:
        return list(chain.from_iterable(self._entries(holder).items()))

    def write(self, holder: Any, parts: Sequence[Any], data: Data) -> None:
        now, wanted = self._entries(holder), dict(zip(parts[::2], parts[1::2], strict=True))
        for name in now.keys() - wanted.keys():
            delattr(holder, name)
        for name, value in wanted.items():
            if now.get(name, MISSING) is not value:
                setattr(holder, name, value)


class _Instance(Kind):
    """Its attributes and, if it is a container, its items. The parts start with its class."""

    name = "instance"

    def labels(self, holder: Any) -> Iterable[str | None]:
        slots = [slot.__name__ for slot in _slots(_class_of(holder))]
        keys = dict.keys(holder) if isinstance(holder, dict) else ()
        return [None, None, *slots, *(key if isinstance(key, str) else None for key in keys for _ in "kv")]

    def parts(self, holder: Any) -> list[Any]:
        found = [type(holder), getattr(holder, "__dict__", None)]
        for slot in _slots(_class_of(holder)):
            try:
                found.append(slot.__get__(holder))
            except AttributeError:
                found.append(MISSING)
        if (base := _container(_class_of(holder))) is None:
            return found
        if issubclass(base, dict):
            return [*found, *chain.from_iterable(base.items(holder))]
        return [*found, *(sorted(set.__iter__(holder), key=repr) if base is set else base.__iter__(holder))]

    def data(self, holder: Any) -> Data:
        return (holder.maxlen, None) if isinstance(holder, deque) else NO_DATA

    def write(self, holder: Any, parts: Sequence[Any], data: Data) -> None:
        slots, base = _slots(_class_of(holder)), _container(_class_of(holder))
        if parts[1] is not None and parts[1] is not holder.__dict__:
            try:
                object.__setattr__(holder, "__dict__", parts[1])
            except AttributeError:
                holder.__dict__.update(parts[1])
        for slot, value in zip(slots, parts[2:], strict=False):
            slot.__set__(holder, value)
            if value is MISSING:
                slot.__delete__(holder)
        items = parts[2 + len(slots) :]
        if base is deque:
            deque.__init__(holder, items, data[0])
        elif base in (dict, OrderedDict):
            base.clear(holder)
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(holder, key, value)
        elif base is not None:
            base.__init__(holder, items)


class _Array(Kind):
    name = "array"

    def parts(self, holder: np.ndarray) -> list[Any]:
        return list(holder.flat) if holder.dtype == object else []

    def data(self, holder: np.ndarray) -> Data:
        return list(holder.shape), None if holder.dtype == object else holder

    def write(self, holder: np.ndarray, parts: Sequence[Any], data: Data) -> None:
        if list(holder.shape) != data[0]:
            holder.resize(data[0], refcheck=False)
        if data[1] is not None and holder.flags.writeable:
            holder[...] = data[1]
        for place, value in enumerate(parts):
            holder.flat[place] = value


class _Tensor(Kind):
    """Its bytes, since NumPy lacks some of torch's types."""

    name = "tensor"

    def parts(self, holder: Any) -> list[Any]:
        return [holder.grad if holder.is_leaf else None]

    def data(self, holder: Any) -> Data:
        torch = sys.modules["torch"]
        flat = holder.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        about = [str(holder.dtype).removeprefix("torch."), list(holder.shape)]
        return [*about, holder.requires_grad and holder.is_leaf], flat.view(torch.uint8).numpy()

    def write(self, holder: Any, parts: Sequence[Any], data: Data) -> None:
        torch, ((dtype, shape, learns), raw) = sys.modules["torch"], data
        value = torch.empty(shape, dtype=getattr(torch, dtype))
        value.reshape(-1).view(torch.uint8).copy_(torch.tensor(raw))
        if (holder.shape, holder.dtype) == (value.shape, value.dtype):
            holder.data.copy_(value)
        else:
            holder.data = value.to(holder.device)
        if holder.is_leaf:
            holder.requires_grad_(learns).grad = parts[0]


class _Dice(Kind):
    """A random generator of Python's, NumPy's or torch's."""

    name = "generator"
    is_dice = True

    def parts(self, holder: Any) -> list[Any]:
        return []

    def data(self, holder: Any) -> Data:
        if isinstance(holder, random.Random):
            return holder.getstate(), None
        if isinstance(holder, np.random.RandomState):
            state: Any = holder.get_state(legacy=False)
        elif isinstance(holder, np.random.Generator):
            state = holder.bit_generator.state
        else:
            return None, holder.get_state().numpy()
        long = state["state"].pop("key") if state["bit_generator"] == "MT19937" else None
        return _listed(state), long

    def write(self, holder: Any, parts: Sequence[Any], data: Data) -> None:
        about, array = data
        if isinstance(holder, random.Random):
            holder.setstate((about[0], tuple(about[1]), about[2]))
        elif about is None:
            holder.set_state(sys.modules["torch"].tensor(array))
        else:
            state = about if array is None else about | {"state": about["state"] | {"key": array}}
            if isinstance(holder, np.random.RandomState):
                holder.set_state(state)
            else:
                holder.bit_generator.state = state


def reseed(dice: Any, seed: int) -> None:
    """Start a generator of any kind again from this seed."""
    if isinstance(dice, np.random.Generator):
        dice.bit_generator.state = type(dice.bit_generator)(seed).state
    elif isinstance(dice, np.random.RandomState):
        dice.set_state(dict(type(dice._bit_generator)(seed).state))
    elif isinstance(dice, random.Random):
        dice.seed(seed)
    else:
        dice.manual_seed(seed)


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


class _Leaf(Kind):
    """A library's module, class or function, or an object of rl4llm's: nothing of the user's is in it."""

    name = "leaf"

    def parts(self, holder: Any) -> list[Any]:
        return []


class _Sealed(_Leaf):
    """An object that may change, but whose contents cannot be written back."""

    name = "sealed"


LINK, FUNCTION, NAMESPACE, INSTANCE = Kind(), _Function(), _Namespace(), _Instance()
ARRAY, TENSOR, DICE, LEAF, SEALED = _Array(), _Tensor(), _Dice(), _Leaf(), _Sealed()
_LINKS = (tuple, frozenset, partial, property, cached_property, MethodType, BuiltinMethodType)
_WRAPPERS = (staticmethod, classmethod, type(cache(len)))


class Found(NamedTuple):
    """An object that a function can reach. `label` is the nearest name that the user gave on the way."""

    holder: Any
    kind: Kind
    parts: list[Any]
    label: str


def global_dice() -> list[Any]:
    """The generators behind `random.random`, `np.random.random` and, once it is imported, `torch.rand`."""
    torch = sys.modules.get("torch")
    own = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
    return [*own, torch.default_generator] if hasattr(torch, "default_generator") else own  # type: ignore[union-attr]


def reach(roots: Sequence[Any]) -> Iterator[Found]:
    """Each object that these functions can reach, once, and last the global generators.

    The order is the same in every process that has loaded the same code. Python's own generator counts only
    for code that imports `random`, since background threads, such as a Dask worker's, draw from it too.
    """
    packages = {_package_of(root) for root in roots} - _SHARED_LIBRARIES
    seen: dict[int, Any] = {}
    for start in (roots, None):
        if start is None:
            start = global_dice()[id(random) not in seen :]
        waiting = deque((each, getattr(each, "__name__", type(each).__name__)) for each in start)
        while waiting:
            holder, label = waiting.popleft()
            if isinstance(holder, ATOMS) or holder is MISSING or id(holder) in seen:
                continue
            seen[id(holder)] = holder
            kind = _kind(holder, packages)
            parts = kind.parts(holder)
            yield Found(holder, kind, parts, label)
            labels = iter(kind.labels(holder))
            waiting += ((part, next(labels, None) or label) for part in parts)
            if kind is FUNCTION:
                waiting += ((module, label) for module in _imported_by(holder))
            elif isinstance(holder, type) and kind is NAMESPACE:
                waiting += ((base, label) for base in holder.__bases__)


def _class_of(holder: Any) -> type:
    """The real one, whatever its `__class__` claims."""
    return type(holder)


def _package_of(root: Any) -> str:
    """A function that was named as pkg.module:name is the user's even if it is installed."""
    while isinstance(root, partial):
        root = root.func
    return str(getattr(root, "__module__", "builtins")).partition(".")[0]


def _kind(holder: Any, packages: set[str]) -> Kind:
    def is_users(namespace: Any) -> bool:
        name, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
        return name in packages or not (is_library(file) if file else name in sys.builtin_module_names)

    def is_users_class(cls: type) -> bool:
        return is_users(getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": cls.__module__}))

    cls, torch = _class_of(holder), sys.modules.get("torch")
    if cls is FunctionType:
        return FUNCTION if is_users(holder.__globals__) else LINK
    if issubclass(cls, ModuleType):
        return NAMESPACE if is_users(vars(holder)) else LEAF
    if issubclass(cls, enum.Enum | enum.EnumMeta | np.ufunc | np.dtype | random.SystemRandom):
        return LEAF
    if issubclass(cls, type):
        return NAMESPACE if is_users_class(holder) else LEAF
    if issubclass(cls, _LINKS + _WRAPPERS):
        return LINK
    if issubclass(cls, np.ndarray):
        return LEAF if cls is np.memmap and not holder.flags.writeable else ARRAY
    if issubclass(cls, random.Random | np.random.RandomState | np.random.Generator):
        return DICE
    if hasattr(torch, "Tensor") and issubclass(cls, (torch.Tensor, torch.Generator)):  # type: ignore[union-attr]
        return TENSOR if issubclass(cls, torch.Tensor) else DICE  # type: ignore[union-attr]
    if (is_users_class(cls) or is_open(cls)) and _is_plain(cls):  # type: ignore[arg-type]
        return INSTANCE
    return LEAF if cls.__module__.partition(".")[0] == "rl4llm" else SEALED


def is_open(cls: type) -> bool:
    """Whether it is one of the libraries' classes whose instances can be taken apart and rebuilt."""
    return f"{cls.__module__}.".startswith(tuple(f"{each}." for each in OPEN_CLASSES)) and _is_plain(cls)


@lru_cache(1024)
def _is_plain(cls: type) -> bool:
    """Whether no compiled code of its own can hold contents for it."""
    known = {"object", "dict", "list", "set", "deque", "OrderedDict", "defaultdict", "SimpleNamespace"}
    written_in_python = 1 << 9, 1 << 8  # The flags of a class made at run time, and of an immutable one.
    return all(
        each.__name__ in known
        or (each.__flags__ & written_in_python[0] and not each.__flags__ & written_in_python[1])
        for each in cls.__mro__
    )


@lru_cache(1024)
def _container(cls: type) -> Any:
    return next((base for base in (OrderedDict, dict, list, set, deque) if issubclass(cls, base)), None)


@lru_cache(1024)
def _slots(cls: type) -> list[Any]:
    owners = (each for each in cls.__mro__ if "__slots__" in vars(each) or each is defaultdict)
    return [slot for each in owners for slot in vars(each).values() if isinstance(slot, MemberDescriptorType)]


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    folders += [*site.getsitepackages(), PACKAGE]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


@lru_cache(8192)
def is_library(file: str) -> bool:
    """Whether a file is Python's, an installed package's or rl4llm's."""
    path = os.path.realpath(file)
    return path.startswith(_library_folders()) or not {"site-packages", "dist-packages"}.isdisjoint(
        path.split(os.sep)
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


@lru_cache(4096)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals that it reads or binds."""
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))))


def assigns(function: FunctionType) -> bool:
    """Whether its code binds a global, a variable of its closure or an attribute."""
    steps = (step for each in _nested(function.__code__) for step in dis.get_instructions(each))
    return any(
        step.opname in ("STORE_GLOBAL", "STORE_ATTR")
        or (step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars)
        or (step.opname.startswith("LOAD_") and step.argval in ("setattr", "globals", "vars", "__dict__"))
        for step in steps
    )


def edits(function: FunctionType) -> bool:
    """Whether its code assigns to an item, works in place, or calls a method whose name says that it does."""
    steps = (step for each in _nested(function.__code__) for step in dis.get_instructions(each))
    return any(
        step.opname.startswith(("STORE_S", "DELETE_"))
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and _EDITING.fullmatch(step.argval))
        for step in steps
    )


def strings_in(code: CodeType) -> list[str]:
    return [value for each in _nested(code) for value in each.co_consts if isinstance(value, str)]


@lru_cache(4096)
def _imports(code: CodeType) -> list[tuple[str, Any, int]]:
    """The name, names taken and level of each import that it makes when it is called."""
    found = []
    for each in _nested(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        found += [
            (step.argval, steps[place - 1].argval, steps[place - 2].argval)
            for place, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ]
        if {"import_module", "__import__"} & {*each.co_names}:
            found += [(name, None, 0) for name in strings_in(each) if name.replace(".", "").isidentifier()]
    return found


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules, and `random`, that its body imports. They are loaded now, to be seen untouched."""
    importer: Callable[..., ModuleType] = function.__builtins__.get("__import__", __import__)  # type: ignore[attr-defined]
    for name, taken, level in _imports(function.__code__):
        with suppress(Exception):  # The call will say what is wrong, if it ever comes to that import.
            spec = None if level else importlib.util.find_spec(name.partition(".")[0])
            if (
                spec is None
                or name == "random"
                or (spec.origin not in ("built-in", "frozen") and not _is_installed(spec))
            ):
                yield importer(name, function.__globals__, None, taken, level)


def _is_installed(spec: Any) -> bool:
    return any(map(is_library, filter(None, [spec.origin, *(spec.submodule_search_locations or ())])))
