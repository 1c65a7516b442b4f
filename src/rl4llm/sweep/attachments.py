"""Users' files travel with a cell, so a worker needs no shared disk and an edit mid-sweep changes nothing."""

import ast
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rl4llm.core.usercode import names_a_file
from rl4llm.errors import TooLargeError, UsageError
from rl4llm.files.runs import find_run, split_choice

MAX_BYTES = 50_000_000
# `sys.modules` and `sys.path` are shared by a worker's threads.
_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class Attachment:
    """The file behind a value such as `lib/mine.py:f`, with its neighbours.

    Attributes:
        written, rest: the value's path (`lib/mine.py`) and what follows it (`:f`).
        contents: by path from the file's folder. The file itself is first.
    """

    written: str
    rest: str
    contents: Mapping[str, bytes]

    @cached_property
    def digest(self) -> str:
        total = hashlib.sha256()
        for name, data in sorted(self.contents.items()):
            total.update(os.fsencode(name) + b"\0" + hashlib.sha256(data).digest())
        return total.hexdigest()

    def within(self, folder: Path) -> Path:
        return folder / next(iter(self.contents))


def attach(key: str, value: str, folder: Path, data: Sequence[Path]) -> Attachment | None:
    """What a value of `task`, `estimator` or `at` needs; None if it is built in."""
    if key == "at":
        return None if value.partition(":")[0] in ("reference", "optimal") else _saved_run(value, folder)
    if not names_a_file(value):
        return None
    stem, named, rest = value.partition(".py:")
    if not named:
        raise UsageError(f"{value!r} names no object: write it as file.py:name")
    main = locate(f"{stem}.py", folder)
    contents = _with_imports(main)
    for path in data:
        if path.is_relative_to(main.parent):
            _add(contents, path.relative_to(main.parent).as_posix(), path)
    return Attachment(f"{stem}.py", f":{rest}", contents)


def locate(written: str, folder: Path) -> Path:
    """Beside the grid, or else from the current folder."""
    for spelled in (written, written.replace("\\", "/")):
        for base in (folder, Path()):
            if os.path.isfile(path := base / os.path.expanduser(spelled)):
                return path.resolve()
    raise UsageError(f"there is no file {written!r} beside the grid or in the current folder: check the path")


def _saved_run(value: str, folder: Path) -> Attachment:
    for base in (folder, Path()):
        whole = os.path.join(base, os.path.expanduser(value))
        place = split_choice(whole)[0]
        if run := find_run(place):
            contents: dict[str, bytes] = {}
            _add(contents, "run.npz", run)
            return Attachment(value.removesuffix(whole[len(place) :]), whole[len(place) :], contents)
    raise UsageError(
        f"at takes reference, optimal:BETA or the path of a saved run, and there is no {value!r}"
    )


def _add(contents: dict[str, bytes], name: str, path: Path) -> None:
    try:
        if path.stat().st_size + sum(map(len, contents.values())) > MAX_BYTES:
            raise TooLargeError(
                f"with {path}, a cell's files pass the limit of {MAX_BYTES // 10**6} MB: "
                "keep large data on a disk that the workers share"
            )
        contents[name] = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _with_imports(main: Path) -> dict[str, bytes]:
    """A file, the modules and packages beside it that it imports, and those that they import."""
    contents: dict[str, bytes] = {}
    waiting = [main]
    while waiting:
        path = waiting.pop()
        if (name := path.relative_to(main.parent).as_posix()) in contents:
            continue
        _add(contents, name, path)
        for module in _imports(contents[name]) - {"rl4llm", *sys.stdlib_module_names}:
            waiting += [*main.parent.glob(f"{module}.py"), *main.parent.glob(f"{module}/**/*.py")]
    return contents


def _imports(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()  # Loading the file will say what is wrong with it.
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


@dataclass(frozen=True)
class Unpacked:
    """Each attached value with its path in a temporary folder, and the way back to what the user wrote."""

    values: Mapping[str, str]
    renames: Mapping[str, str]

    def restored(self, text: str) -> str:
        for temporary, written in self.renames.items():
            text = text.replace(temporary, written)
        return text


@contextmanager
def unpacked(attachments: Mapping[str, Attachment]) -> Iterator[Unpacked]:
    """Afterwards no module of theirs stays imported, since the next cell may bring another version."""
    if not attachments:
        yield Unpacked({}, {})
        return
    with _IMPORTING, tempfile.TemporaryDirectory(prefix="rl4llm-") as temporary:
        root, values = Path(temporary).resolve(), {}
        renames: dict[str, str] = {}
        for key, attachment in attachments.items():
            for name, data in attachment.contents.items():
                (root / key / name).parent.mkdir(parents=True, exist_ok=True)
                (root / key / name).write_bytes(data)
            main = str(attachment.within(root / key))
            values[key] = main + attachment.rest
            renames |= {main: attachment.written, f"{root / key}{os.sep}": ""}
        before = set(sys.modules)
        try:
            yield Unpacked(values, renames)
        finally:
            _forget(str(root), set(sys.modules) - before)


def _forget(root: str, names: set[str]) -> None:
    def is_theirs(name: str) -> bool:
        found = getattr(sys.modules.get(name), "__dict__", {})
        return any(
            str(place).startswith(root) for place in (found.get("__file__"), *found.get("__path__", ()))
        )

    for name in list(filter(is_theirs, names)):
        del sys.modules[name]
    sys.path[:] = [place for place in sys.path if not str(place).startswith(root)]
    for place in [place for place in sys.path_importer_cache if str(place).startswith(root)]:
        del sys.path_importer_cache[place]
