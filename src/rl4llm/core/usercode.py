"""Loading `file.py:name` from a user's file."""

import sys
import traceback
import types
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError, unknown


def names_a_file(spec: str) -> bool:
    """Whether `spec` is meant as `file.py:name` rather than as a built-in name."""
    return ".py:" in spec or spec.endswith(".py")


def describe(error: BaseException, filename: str | None = None) -> str:
    """An exception from user code as one line, with the last line of theirs that it passed through."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} (line {error.lineno})"
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename
    ]
    where = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"


def load_object(spec: str) -> Any:
    """Run the file of `file.py:name` and return what it defines under that name.

    The file may import its neighbours. It is read afresh on each call, and no bytecode is left beside it.
    """
    if ".py:" not in spec:
        raise UsageError(f"{spec!r} names no object: write it as file.py:name")
    filename, _, name = spec.rpartition(":")
    module = _run(Path(filename).expanduser())
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if not key.startswith("_") and not isinstance(value, types.ModuleType)
        ]
        raise unknown(f"name in {filename},", name, defined)
    return getattr(module, name)


def _run(path: Path) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path") from error
    if source[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise UsageError(f"{path} is saved as UTF-16, which Python cannot run: save it as UTF-8")
    module = types.ModuleType(f"_rl4llm_user_{path.stem}")
    module.__file__ = str(path)
    # Dataclasses and inspect look a class's module up here.
    sys.modules[module.__name__] = module
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    writing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed to load: {describe(error, str(path))}") from error
    finally:
        sys.dont_write_bytecode = writing
    return module
