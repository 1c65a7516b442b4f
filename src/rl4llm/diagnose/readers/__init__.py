"""One module for each format. A module's `READER` is found without being listed anywhere."""

from __future__ import annotations

import importlib
import json
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rl4llm.diagnose.columns import Names
from rl4llm.diagnose.table import RunLog
from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import open_log

_HEAD_CHARACTERS = 2**18
# Keys under which a logger files a step's figures.
_WRAPPERS = ("data", "metrics", "logs", "log", "stats")


@dataclass(frozen=True)
class Head:
    """The start of a file, by which its format is told."""

    path: Path
    data: bytes
    text: str
    names: Names


@dataclass(frozen=True)
class Known:
    """What a reader is told besides its files.

    Attributes:
        names: What each column means.
        evaluated: The steps at which the run's other files log an evaluation.
    """

    names: Names
    evaluated: set[int] = field(default_factory=set)


Read = Callable[[Iterable[Path], Known], Iterable[RunLog]]


@dataclass(frozen=True)
class Reader:
    """A format.

    Attributes:
        name: What the JSON's `formats` calls it.
        description: What a user would call it. A report quotes it up to its first comma.
        order: Readers are asked in this order, and an earlier one is believed over a later one.
        recognises: Whether a file is of this format.
        read: Takes the files of this format in one folder, and gives a log for each stretch of a run.
        late: Whether it is read after the others, because it needs `Known.evaluated`.
    """

    name: str
    description: str
    order: int
    recognises: Callable[[Head], bool]
    read: Read
    late: bool = False


@cache
def readers() -> tuple[Reader, ...]:
    """Every format. The docstring of a reader's module says more about it."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return tuple(sorted((module.READER for module in modules), key=lambda reader: reader.order))


def each_file(read: Callable[[Path, Known], Iterable[RunLog]]) -> Read:
    """A `Reader.read` for a format in which a file stands alone. One that fails does not stop the others."""

    def read_all(paths: Iterable[Path], known: Known) -> Iterator[RunLog]:
        errors = []
        for path in paths:
            try:
                yield from read(path, known)
            except UsageError as error:
                errors.append(error)
        if errors:
            raise ExceptionGroup("files that cannot be read", errors)

    return read_all


def head_of(path: Path, names: Names) -> Head:
    with path.open("rb") as raw, open_log(path) as file:
        return Head(path, raw.read(64), file.read(_HEAD_CHARACTERS), names)


def optional(module: str, path: Path) -> ModuleType:
    """A library that only one format needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        needs = f"reading {path.name} needs {module.partition('.')[0]}"
        raise UsageError(f'{needs}: run `pip install ".[diagnose]"` in a clone') from error


def objects(lines: Iterable[str]) -> Iterator[dict[str, Any] | None]:
    """Each line that is not blank as a JSON object, or None if it is not one."""
    for line in lines:
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            yield row if isinstance(row, dict) else None


def read_objects(path: Path, log: RunLog) -> Iterator[dict[str, Any]]:
    """The whole lines of a file of JSON Lines, or the items of a JSON list. Others are counted in a note."""
    damaged = 0
    with open_log(path) as file:
        if re.match(r"\s*\[\s*\{", file.read(100)):
            file.seek(0)
            with suppress(ValueError, RecursionError):
                yield from (row for row in json.load(file) if isinstance(row, dict))
                return
        file.seek(0)
        for row in objects(file):
            if row is None:
                damaged += 1
            else:
                yield row
    if damaged:
        log.note(f"Lines of {path.name} left out because they are cut off or are not JSON: {damaged}.")


def flat(row: Mapping[str, Any], depth: int = 4) -> Mapping[str, Any]:
    """`{"train": {"reward": 1}}` as `{"train/reward": 1}`."""
    if not depth or dict not in map(type, row.values()):
        return row
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            prefix = "" if key.lower() in _WRAPPERS else f"{key}/"
            cells |= {prefix + name: cell for name, cell in flat(value, depth - 1).items()}
        else:
            cells[key] = value
    return cells
