"""Loading `file.py:name` or `pkg.module:name` from a user's code."""

import argparse
import hashlib
import importlib.util
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from rl4llm.errors import UsageError, unknown
from rl4llm.plumbing.spelling import name_of, parse_call
from rl4llm.usercode.neighbours import Neighbours, Place, module_file, without_private_names

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_IN_A_MODULE = re.compile(f"{_DOTTED}:{_DOTTED}")


def names_a_file(spec: str) -> bool:
    """Whether `spec`, options aside, is meant as `file.py:name` or `pkg.module:name` and not a built-in."""
    name = name_of(spec)
    return ".py:" in name or name.endswith(".py") or bool(_IN_A_MODULE.fullmatch(name))


def describe(error: BaseException, filename: str | None = None) -> str:
    """An exception from user code as one line, with the last line of theirs that it passed through."""
    if isinstance(error, SyntaxError):
        other = f" of {error.filename}" if filename and error.filename not in (None, filename) else ""
        return f"SyntaxError: {error.msg} (line {error.lineno}{other})"
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename
    ]
    where = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {without_private_names(' '.join(str(error).split()))}{where}"


def load_object(spec: str) -> Any:
    """What `file.py:name` or `pkg.module:name` names.

    A file may import its neighbours and its own package. It is read afresh on each call, it sees no
    command-line arguments, and no bytecode is left beside it. A module is looked for under the current
    folder, where it is treated as a file, and then among the installed ones.
    """
    where, _, name = spec.rpartition(":")
    if ".py:" in spec:
        found = _run(Path(where).expanduser())
    elif not _IN_A_MODULE.fullmatch(spec):
        raise UsageError(f"{spec!r} names no object: write it as file.py:name or pkg.module:name")
    else:
        found = _run(path) if (path := module_file(where, Path())) else _installed(where)
    for part in name.split("."):
        if not hasattr(found, part):
            defined = [
                key
                for key, value in getattr(found, "__dict__", {}).items()
                if not key.startswith("_") and not isinstance(value, types.ModuleType)
            ]
            raise unknown(f"name in {where},", part, defined)
        found = getattr(found, part)
    return found


def source_of(module: str) -> Path | None:
    """The file of a module that Python can import, found without running any of it."""
    top, _, rest = module.partition(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec and rest:
        found = (module_file(rest, Path(folder)) for folder in spec.submodule_search_locations or ())
        return next(filter(None, found), None)
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def names_in(spelling: str) -> Iterator[str]:
    """Each `file.py:name` or `pkg.module:name` in a spelling, its options included."""
    try:
        name, options = parse_call(spelling)
    except UsageError:
        return  # Whatever reads the spelling will say what is wrong with it.
    if names_a_file(name) and ":" in name:
        yield name
    for value in options.values():
        if isinstance(value, str):
            yield from names_in(value)


def digest_of(values: Iterable[object]) -> str:
    """A hash of the files that any of these values name, with what they import from beside them."""
    total = hashlib.sha256()
    for name in (name for value in values if isinstance(value, str) for name in names_in(value)):
        where = name.rpartition(":")[0]
        own = Path(where).expanduser() if where.endswith(".py") else module_file(where, Path())
        for path in Place.of(own).sources() if own else filter(None, [source_of(where)]):
            with suppress(OSError):
                total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:32]


def _installed(name: str) -> types.ModuleType:
    with _running(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise UsageError(
        f"there is no module {name}, under the current folder or installed: give its path, as file.py:name"
    )


def _run(path: Path) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path") from error
    if source[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise UsageError(f"{path} is saved as UTF-16, which Python cannot run: save it as UTF-8")
    neighbours = Neighbours(Place.of(path))
    module = neighbours.new_module()
    module.__file__ = str(path)
    with _running(str(path)), neighbours.loading():
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _no_arguments(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise SystemExit(
        f'its own command line is empty here, and {message}. Parse it under `if __name__ == "__main__":`'
    )


@contextmanager
def _running(name: str) -> Iterator[None]:
    """Users' code runs as if it had been started with no arguments, and any failure is one line."""
    saved = sys.argv, sys.dont_write_bytecode, argparse.ArgumentParser.error
    sys.argv, sys.dont_write_bytecode, argparse.ArgumentParser.error = [name], True, _no_arguments  # type: ignore[method-assign,assignment]
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name} failed to load: {describe(error, name)}") from error
    finally:
        sys.argv, sys.dont_write_bytecode, argparse.ArgumentParser.error = saved  # type: ignore[method-assign]
