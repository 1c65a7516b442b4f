"""Importing a trainer whose modules import GPU and cluster packages that a step on a CPU never calls."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock


class _StandIn:
    """Passes for a module, a decorator or a base class during the import, and for nothing after it."""

    def __init__(self, name: str, importing: list[bool]) -> None:
        self._name, self._importing = name, importing

    def __getattr__(self, name: str) -> _StandIn:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._child(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> _StandIn:
        return self._child(f"{self._name}()")

    def __or__(self, other: object) -> _StandIn:
        return self._child(self._name)

    __ror__ = __or__

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def _child(self, name: str) -> _StandIn:
        if not self._importing:
            raise RuntimeError(f"the audited code uses {name}, for which the audit has only a stand-in")
        return _StandIn(name, self._importing)


@contextmanager
def stand_ins(
    package: str, absent: Collection[str], supplied: Mapping[str, object] | None = None
) -> Iterator[None]:
    """While this is open, `package` alone is handed stand-ins when it imports one of `absent`.

    They never enter `sys.modules`. For a name in `supplied` it is handed that object. Then the import
    is private: the package is loaded afresh, and anyone else who imports it gets the real thing.
    """
    importing, real_import = [True], builtins.__import__

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        spec = (globals or {}).get("__spec__")
        if spec and spec.name.partition(".")[0] == package and level == 0:
            if supplied and name in supplied:
                return supplied[name]
            if name.partition(".")[0] in absent:
                return _StandIn(name, importing)
        return real_import(name, globals, locals, fromlist, level)

    theirs = _unload(package) if supplied else {}
    try:
        with mock.patch.object(builtins, "__import__", import_):
            yield
    finally:
        importing.clear()
        if supplied:
            _unload(package)
            sys.modules.update(theirs)


def _unload(package: str) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
