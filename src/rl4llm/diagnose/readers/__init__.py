"""One module for each format. A module's `READER` is found without being listed anywhere."""

from __future__ import annotations

import importlib
import json
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TextIO

from rl4llm.diagnose.table import RunLog
from rl4llm.errors import UsageError

HEAD_BYTES = 2**18


@dataclass(frozen=True)
class Head:
    """The start of a file, by which its format is told."""

    path: Path
    data: bytes
    text: str


@dataclass(frozen=True)
class Reader:
    """A format.

    Attributes:
        description: What a user would call it.
        order: Readers are asked in this order, and an earlier one is believed over a later one.
        read: Takes the files of this format in one folder, and yields a log for each stretch of a run.
    """

    name: str
    description: str
    order: int
    recognises: Callable[[Head], bool]
    read: Callable[[Iterable[Path]], Iterator[RunLog]]


@cache
def readers() -> tuple[Reader, ...]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return tuple(sorted((module.READER for module in modules), key=lambda reader: reader.order))


def each_file(read: Callable[[Path], RunLog]) -> Callable[[Iterable[Path]], Iterator[RunLog]]:
    """A `Reader.read` for a format in which a file stands alone."""
    return lambda paths: map(read, paths)


def head_of(path: Path) -> Head:
    with path.open("rb") as file:
        data = file.read(HEAD_BYTES)
    return Head(path, data, data.decode(json.detect_encoding(data), errors="replace"))


def open_text(path: Path) -> TextIO:
    """A file too large to hold, line by line. A carriage return ends a line too."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")


def optional(module: str, path: Path) -> ModuleType:
    """A library that only one format needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        needs = f"reading {path.name} needs {module.partition('.')[0]}"
        raise UsageError(f'{needs}: run `pip install ".[diagnose]"` in a clone') from error
