"""Where in the audited code an exception was raised."""

from __future__ import annotations

import linecache
import sys
import traceback
from pathlib import Path

_NOT_THEIRS = {"rl4llm", "torch", "numpy", "scipy", *sys.stdlib_module_names}


def described(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300] if lines else ''}".rstrip(": ") + their_line(error)


def their_line(error: BaseException) -> str:
    """The deepest line that is not torch's, Python's or the audit's, to follow a message. Else nothing."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THEIRS:
            continue
        file = frame.f_code.co_filename
        code = linecache.getline(file, number, frame.f_globals).strip()
        return f" (line {number}) in {Path(file).name}" + (f", at `{code[:160]}`" if code else "")
    return ""


def remember(file: str) -> None:
    """Read a file's lines while its relative path still leads to it."""
    linecache.cache.pop(file, None)
    linecache.getlines(file)
