"""Stubs for modules that code imports and a step on a CPU never calls. Nothing here imports torch.

`stubbed` gives them to everyone, for a user's file. `stubbed_for` gives them to one package, for a trainer.
"""

from __future__ import annotations

import builtins
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest import mock

from rl4llm.errors import UsageError

_NEEDED = ("torch", "numpy", "scipy", "rl4llm")


class StubUsed(Exception):
    """Not an ImportError or RuntimeError, which code catches to take another path in silence."""


class _Stub(ModuleType):
    """Passes for a module, decorator, base class or type while code is imported, and then for nothing."""

    def __init__(self, name: str, finder: _Finder) -> None:
        super().__init__(name)
        self.__path__: list[str] = []
        self.__all__: list[str] = []
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return "0"
        if name.startswith("__"):
            raise AttributeError(name)
        return _Stub(f"{self.__name__}.{name}", self._finder)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._only_in_an_import()
        decorates = (
            len(args) == 1 and not kwargs and (inspect.isfunction(args[0]) or inspect.isclass(args[0]))
        )
        return args[0] if decorates else self

    def __bool__(self) -> bool:
        self._only_in_an_import()
        return False

    def __getitem__(self, key: object) -> _Stub:
        return self

    def __or__(self, other: object) -> _Stub:
        return self

    __ror__ = __or__

    def __iter__(self) -> Iterator[Any]:
        self._only_in_an_import()
        return iter(())

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> dict[str, str]:
        return {"type": "any"}

    def _only_in_an_import(self) -> None:
        # A function may import a module when it is first called, and that module's own body then runs.
        in_a_function = sys._getframe(2).f_code.co_flags & inspect.CO_OPTIMIZED
        if in_a_function and not self._finder.loading:
            raise StubUsed(f"the loss uses {self.__name__}, which is only a stub: install it instead")


class _Finder(MetaPathFinder, Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.loading = names, True

    def covers(self, module: str) -> bool:
        return any(module == name or module.startswith(f"{name}.") for name in self.names)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if self.covers(fullname) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Stub(spec.name, self)

    def exec_module(self, module: ModuleType) -> None:
        pass


@contextmanager
def stubbed(names: str | Sequence[str]) -> Iterator[Callable[[], None]]:
    """Inside, importing these modules gives stubs. Yields what to call once the user's file has loaded.

    Afterwards the stubs are forgotten, with the packages that came to hold one, so that a later import
    gets the real thing.
    """
    texts = [names] if isinstance(names, str) else names
    finder = _Finder([name for text in texts for name in str(text).replace(",", " ").split()])
    for name in finder.names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"--stub takes a module as it is imported, such as flash_attn, not {name!r}")
        if name in _NEEDED:
            raise UsageError(f"the audit itself needs {name}: leave out --stub {name}")
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if finder.covers(name)}
    before = set(sys.modules)
    sys.meta_path.insert(0, finder)
    try:
        yield lambda: setattr(finder, "loading", False)
    finally:
        sys.meta_path.remove(finder)
        if finder.names:
            _forget({name: sys.modules[name] for name in set(sys.modules) - before})
        sys.modules.update(hidden)


def _forget(imported: dict[str, Any]) -> None:
    def holds_a_stub(module: Any) -> bool:
        return any(type(value) is _Stub for value in (module, *getattr(module, "__dict__", {}).values()))

    tainted = {name.partition(".")[0] for name, module in imported.items() if holds_a_stub(module)}
    for name, module in imported.items():
        package = name.partition(".")[0]
        if type(module) is _Stub or (package in tainted and package not in _NEEDED):
            del sys.modules[name]


@contextmanager
def stubbed_for(
    package: str, absent: Collection[str], supplied: Mapping[str, object] | None = None
) -> Iterator[None]:
    """While this is open, `package` alone is handed stubs when it imports one of `absent`.

    They never enter `sys.modules`. For a name in `supplied` it is handed that object. Then the import
    is private: the package is loaded afresh, and anyone else who imports it gets the real thing.
    """
    finder, real_import = _Finder(list(absent)), builtins.__import__

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        spec = (globals or {}).get("__spec__")
        if spec and spec.name.partition(".")[0] == package and level == 0:
            if supplied and name in supplied:
                return supplied[name]
            if finder.covers(name):
                return _Stub(name, finder)
        return real_import(name, globals, locals, fromlist, level)

    theirs = _unload(package) if supplied else {}
    try:
        with mock.patch.object(builtins, "__import__", import_):
            yield
    finally:
        finder.loading = False
        if supplied:
            _unload(package)
            sys.modules.update(theirs)


def _unload(package: str) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def stub_hint(error: BaseException | None) -> str:
    """What to add to the message of a failed import, which a package may have reworded."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    if error is None or not error.name:
        return ""
    return f". Install it, or pass --stub {error.name} if the loss never calls it"
