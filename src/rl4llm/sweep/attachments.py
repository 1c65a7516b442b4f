"""Users' files travel with a cell, so a worker needs no shared disk and an edit mid-sweep changes nothing."""

import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rl4llm.errors import TooLargeError, UsageError
from rl4llm.files.runs import find_run, split_choice
from rl4llm.usercode.dependencies import users_modules
from rl4llm.usercode.loading import names_in, source_of
from rl4llm.usercode.neighbours import Place, module_file

MAX_BYTES = 50_000_000
# `sys.modules` and `sys.path` are shared by a worker's threads.
_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class Attachment:
    """The file behind a name such as `lib/mine.py:f` or `pkg.mine:f`, with its neighbours.

    Attributes:
        written, rest: the name's path or module (`lib/mine.py`) and what follows it (`:f`).
        contents: by path from the folder that the file imports from. The file itself is first.
        installed: the workers import their own copy, and the contents serve only to notice a change.
    """

    written: str
    rest: str
    contents: Mapping[str, bytes]
    installed: bool = False

    @cached_property
    def digest(self) -> str:
        total = hashlib.sha256()
        for name, data in sorted(self.contents.items()):
            total.update(os.fsencode(name) + b"\0" + hashlib.sha256(data).digest())
        return total.hexdigest()

    def within(self, folder: Path) -> Path:
        return folder / next(iter(self.contents))


def attach(key: str, value: Any, folder: Path, data: Sequence[Path]) -> list[Attachment]:
    """What one value of an axis needs: every file that it names, in its options too."""
    if not isinstance(value, str):
        return []
    if key == "at":
        return [] if value.partition(":")[0] in ("reference", "optimal") else [_saved_run(value, folder)]
    return [found for name in names_in(value) if (found := _code(name, folder, data))]


def _code(name: str, folder: Path, data: Sequence[Path]) -> Attachment | None:
    written, _, attribute = name.rpartition(":")
    if written.endswith(".py"):
        main: Path | None = locate(written, folder)
    else:
        main = module_file(written, folder) or module_file(written, Path()) or source_of(written)
    if main is None:
        return None
    contents: dict[str, bytes] = {}
    if not written.endswith(".py") and {"site-packages", "dist-packages"} & set(main.parts):
        _add(contents, main.name, main)
        return Attachment(written, f":{attribute}", contents, installed=True)
    place = Place.of(main)
    for path in (*place.sources(), *(path for path in data if path.is_relative_to(place.root))):
        _add(contents, path.relative_to(place.root).as_posix(), path)
    return Attachment(written, f":{attribute}", contents)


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


@dataclass(frozen=True)
class Unpacked:
    """The way from the names that the user wrote to the copies in a temporary folder, and back."""

    copies: Mapping[str, Mapping[str, str]]
    renames: Mapping[str, str]
    root: Path | None = None

    def moved(self, key: str, value: Any) -> Any:
        """The value of this axis, naming the copies."""
        if not (copies := self.copies.get(key)):
            return value
        longest_first = sorted(copies, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), lambda found: copies[found[0]], value)

    def restored(self, text: str) -> str:
        for temporary, written in self.renames.items():
            text = text.replace(temporary, written)
        return text


@contextmanager
def unpacked(attachments: Mapping[str, Sequence[Attachment]]) -> Iterator[Unpacked]:
    """Afterwards no module of theirs stays imported, since the next cell may bring another version."""
    sent = [(key, each) for key, own in attachments.items() for each in own if not each.installed]
    if not attachments:
        yield Unpacked({}, {})
        return
    with _IMPORTING, tempfile.TemporaryDirectory(prefix="rl4llm-") as temporary:
        root = Path(temporary).resolve()
        copies: dict[str, dict[str, str]] = {}
        renames: dict[str, str] = {}
        for index, (key, attachment) in enumerate(sent):
            folder = root / str(index)
            for name, data in attachment.contents.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            main = str(attachment.within(folder))
            copies.setdefault(key, {})[attachment.written + attachment.rest] = main + attachment.rest
            renames |= {main: attachment.written, f"{folder}{os.sep}": ""}
        before = set(sys.modules)
        try:
            yield Unpacked(copies, renames, root)
        finally:
            _forget(str(root), set(sys.modules) - before)


def _forget(root: str, names: set[str]) -> None:
    def is_theirs(name: str) -> bool:
        found = getattr(sys.modules.get(name), "__dict__", {})
        return any(
            str(place).startswith(root) for place in (found.get("__file__"), *found.get("__path__", ()))
        )

    # A package with compiled parts cannot be loaded twice.
    elsewhere = users_modules(names)
    compiled = {name.partition(".")[0] for name, file in elsewhere.items() if not file.endswith(".py")}
    tops = {name.partition(".")[0] for name in elsewhere} - compiled
    for name in [name for name in names if is_theirs(name) or name.partition(".")[0] in tops]:
        del sys.modules[name]
    sys.path[:] = [place for place in sys.path if not str(place).startswith(root)]
    for place in [place for place in sys.path_importer_cache if str(place).startswith(root)]:
        del sys.path_importer_cache[place]
