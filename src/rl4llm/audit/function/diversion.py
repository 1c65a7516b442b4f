"""What a user's file writes as it is imported, such as a log folder, goes to the audit's temporary folder."""

from __future__ import annotations

import builtins
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def diverted(folder: Path) -> Iterator[None]:
    """Inside, this thread's new folders and written files are made under `folder` instead."""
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
