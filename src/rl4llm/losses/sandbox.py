"""While an audit runs, Python code can reach no network and write only in a temporary folder.

This keeps libraries' telemetry and caches, and a loss's debug files, from leaving anything behind.
It is not a defence against hostile code, which can call the system directly.
"""

from __future__ import annotations

import builtins
import io
import os
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

_NETWORK = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
# For each event, where among its arguments are the paths that it changes, and their folders' handles.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.chmod": [(0, 2)],
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


@dataclass(frozen=True)
class _Rules:
    folder: Path
    bystanders: frozenset[int | None]
    """The caller's other threads, which are none of the audit's business."""


_active: list[_Rules] = []


def _guard(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or not event.startswith(("open", "os.", "socket.")):
        return
    rules = _active[-1]
    if threading.get_ident() in rules.bystanders:
        return
    if event in _LOOKUPS or (event in _NETWORK and arguments[0].family in (socket.AF_INET, socket.AF_INET6)):
        raise ConnectionRefusedError("an audit opens no network connection")
    if event == "open" and arguments[2] & _WRITING:
        _require_inside(arguments[0], rules.folder)
    for path, handle in _CHANGES.get(event, ()):
        by_name = handle is None or arguments[handle] in (None, -1)
        if by_name and not (event == "os.mkdir" and os.path.isdir(arguments[path])):
            _require_inside(arguments[path], rules.folder)


def _require_inside(path: Any, folder: Path) -> None:
    if isinstance(path, int):
        return
    place = Path(os.path.realpath(os.fsdecode(path)))
    if not place.is_relative_to(folder) and place != Path(os.path.realpath(os.devnull)):
        raise PermissionError(13, "an audit writes only in its temporary folder", str(place))


@cache
def _install_guard() -> None:
    """A hook cannot be removed, so there is one for the process, idle between audits."""
    sys.addaudithook(_guard)


class _Muted(io.TextIOBase):
    """Drops what is printed during the audit. A logger that keeps hold of it still works later."""

    def write(self, text: str) -> int:
        if not _active and sys.stderr is not self:
            sys.stderr.write(text)
        return len(text)


@contextmanager
def _settings(folder: Path) -> Iterator[None]:
    environment, bytecode, temporary = dict(os.environ), sys.dont_write_bytecode, tempfile.tempdir
    os.environ.update(TMPDIR=str(folder), HF_HUB_DISABLE_TELEMETRY="1")
    sys.dont_write_bytecode, tempfile.tempdir = True, str(folder)
    others = frozenset(thread.ident for thread in threading.enumerate()) - {threading.get_ident()}
    _active.append(_Rules(folder, others))
    try:
        yield
    finally:
        _active.pop()
        sys.dont_write_bytecode, tempfile.tempdir = bytecode, temporary
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def sandbox() -> Iterator[Path]:
    """Yields the temporary folder, which is removed afterwards."""
    _install_guard()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl4llm-audit-"))).resolve()
        stack.enter_context(redirect_stdout(_Muted()))  # type: ignore[type-var]
        stack.enter_context(redirect_stderr(_Muted()))  # type: ignore[type-var]
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(_settings(folder))
        yield folder


@contextmanager
def diverted(folder: Path) -> Iterator[None]:
    """Inside, this thread's new folders and files, such as an import's logs, go under `folder` instead."""
    real_mkdir, real_open, real_os_open = os.mkdir, io.open, os.open
    thread = threading.get_ident()

    def stand_in(path: Any) -> Path | None:
        # A log handler may keep the `open` below, and call it during the audit or after it.
        if isinstance(path, int) or threading.get_ident() != thread or not folder.exists():
            return None
        place = Path(os.path.realpath(os.fsdecode(path)))
        if place.is_relative_to(folder) or (place.exists() and not place.is_file()):
            return None
        return folder.joinpath("diverted", *place.parts[1:])

    def chosen(path: Any, writes: bool) -> Any:
        other = stand_in(path)
        if other is None or not (writes or other.exists()):
            return path
        other.parent.mkdir(parents=True, exist_ok=True)
        return other

    def mkdir(path: Any, mode: int = 0o777, **options: Any) -> None:
        if (other := stand_in(path)) is None:
            return real_mkdir(path, mode, **options)
        return other.mkdir(parents=True, exist_ok=True)

    def open_file(file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        return real_open(chosen(file, bool(set(mode) & set("wax"))), mode, *more, **options)

    def os_open(path: Any, flags: int, *more: Any, **options: Any) -> int:
        return real_os_open(chosen(path, True) if flags & os.O_CREAT else path, flags, *more, **options)

    with (
        mock.patch.multiple(os, mkdir=mkdir, open=os_open),
        mock.patch.object(io, "open", open_file),
        mock.patch.object(builtins, "open", open_file),
    ):
        yield
