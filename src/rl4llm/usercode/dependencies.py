"""What a computation depended on, recorded as it runs, so that its result is reused only while that holds.

A dependency is a key such as "file data.txt" with a fingerprint. The kinds are:

- `rl4llm` and `python`: this package's source, and the interpreter's version;
- `package NAME`: an installed package that is loaded, by its version and its record of files;
- `module NAME`: where an import finds a module of the user's, if anywhere;
- `file PATH`: the contents of a module of the user's, or of any other file that was read;
- `path PATH`, `folder PATH`, `variable NAME`: what the user's code looked for, listed, or took from the
  environment;
- `outside WHAT`: another program or the network, which can never be known to be unchanged.

Compiled libraries such as h5py open files unseen. Those count if the user's code spells out their path.
"""

import hashlib
import os
import platform
import re
import stat
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest import mock

from rl4llm.usercode.holders import PACKAGE, is_library, strings_in

_READ_UNSEEN = (
    ".h5", ".hdf5", ".nc", ".parquet", ".arrow", ".feather", ".safetensors", ".onnx", ".gguf", ".model",
)  # fmt: skip
_OUTSIDE = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), "another program"),
    "socket.connect": "the network",
}
_EVENTS = {"open", "import", "exec", "os.listdir", "os.scandir", "sqlite3.connect", *_OUTSIDE}
_STANDARD = sysconfig.get_path("stdlib")
# A file of more bytes is hashed once for as long as its size and times stay the same.
_LARGE = 10_000_000


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def own_code() -> str:
    """A hash of rl4llm's source as it is on disk now."""
    return _hash(b"".join(_file(str(path)).encode() for path in sorted(Path(PACKAGE).rglob("*.py"))))


def _file(path: str) -> str:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            return "no file"
        read = _contents if found.st_size > _LARGE else _contents.__wrapped__
        return read(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    except (OSError, ValueError):
        return "no file"


@lru_cache(64)
def _contents(path: str, signature: object) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


class Present:
    """The fingerprints of things as they are now. Each is taken once."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}
        self._path = list(sys.path)

    def __getitem__(self, key: str) -> str | None:
        if key not in self._known:
            self._known[key] = self._fingerprint(*key.partition(" ")[::2])
        return self._known[key]

    def _fingerprint(self, kind: str, name: str) -> str | None:
        match kind:
            case "rl4llm":
                return own_code()
            case "python":
                return platform.python_version()
            case "package":
                return self._package(name)
            case "module":
                return self._origin(name)
            case "file":
                return _file(name)
            case "path":
                return "a folder" if os.path.isdir(name) else "there" if os.path.exists(name) else "absent"
            case "folder":
                names = sorted({*os.listdir(name)} - {"__pycache__"}) if os.path.isdir(name) else None
                return _hash(ascii(names).encode())
            case "variable":
                return _hash(ascii(os.environ.get(name)).encode())
        return None

    def _origin(self, name: str) -> str:
        spec = PathFinder.find_spec(name, self._path)
        if spec is None or not spec.origin:
            return "absent"
        return "installed" if is_library(spec.origin) else os.path.realpath(spec.origin)

    @cached_property
    def _records(self) -> dict[Path, bytes]:
        found = (path for folder in self._path if folder for path in Path(folder).glob("*.dist-info/RECORD"))
        return {path.parent: b"\n" + path.read_bytes() for path in found}

    def _package(self, name: str) -> str:
        """The record tells apart two builds with one version number, as of a package that the user edits."""
        starts = (f"\n{name}/".encode(), f"\n{name}.".encode())
        for folder, record in self._records.items():
            if starts[0] in record or starts[1] in record:
                files = re.findall(rb"\n%b[/.][^\n]*sha256=[^,]*" % re.escape(name.encode()), record)
                return f"{folder.stem.partition('-')[2]} {_hash(b''.join(sorted(files)))}"
        spec = PathFinder.find_spec(name, self._path)
        return f"unversioned {_file(spec.origin)}" if spec and spec.origin else "absent"


def fingerprints(keys: Iterable[str]) -> dict[str, str | None]:
    """Of these dependencies, as they are now on this machine."""
    present = Present()
    return {key: present[key] for key in keys}


def changes(recorded: Mapping[str, str], now: Mapping[str, str | None]) -> list[str]:
    """What differs, in words."""
    return [_named(key, old, now[key]) for key, old in recorded.items() if now[key] != old]


def _named(key: str, old: str, new: str | None) -> str:
    kind, _, name = key.partition(" ")
    if kind == "package":
        was, now = old.partition(" ")[0], str(new).partition(" ")[0]
        return f"the installed {name}" + f" ({was}, now {now})" * (was != now)
    return {
        "rl4llm": "rl4llm's own code",
        "python": "the version of Python",
        "module": f"where {name} is imported from",
        "folder": f"what {name} holds",
        "variable": f"the environment variable {name}",
        "outside": f"perhaps {name}, which your code uses",
    }.get(kind, name)


@cache
def _as_loaded() -> Present:
    """For what a process loads once and keeps: the first fingerprint is that of the code that runs."""
    return Present()


def running_code() -> str | None:
    """`own_code` for the source that this process runs."""
    return _as_loaded()["rl4llm"]


class _Recording:
    """Takes each fingerprint when the thing is first used."""

    def __init__(self, own: Path | None, unwatched: Collection[str]) -> None:
        self.found: dict[str, str] = {}
        self.present, self.unwatched, self.busy = Present(), unwatched, False
        self.skipped = ("/proc/", "/sys/", "/dev/", *([f"{own}{os.sep}"] if own else []))
        self.written: set[str] = set()

    def note(self, kind: str, name: str) -> None:
        if (key := f"{kind} {name}") not in self.found and not self.busy:
            self.busy = True
            try:
                self.found[key] = self.present[key] or "unknown"
            finally:
                self.busy = False

    def note_path(self, kind: str, given: Any) -> None:
        """A relative path stays so, since it means another file in another current folder."""
        if self.busy or not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.abspath(name := os.fsdecode(given))
        cached = "__pycache__" in path or path.endswith((".nbi", ".nbc"))
        if not (
            cached or path in self.written or f"{path}{os.sep}".startswith(self.skipped) or is_library(path)
        ):
            self.note(kind, name)

    def event(self, event: str, arguments: tuple[Any, ...], caller: str | None) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            if arguments[2] & (os.O_TRUNC | os.O_EXCL):
                self.written.add(os.path.abspath(os.fsdecode(arguments[0])))
            elif not arguments[2] & os.O_WRONLY:
                self.note_path("file", arguments[0])
        elif event == "sqlite3.connect":
            self.note_path("file", arguments[0])
        elif event == "exec" and isinstance(code := arguments[0], CodeType) and _is_users(code.co_filename):
            for text in (text for text in strings_in(code) if text.lower().endswith(_READ_UNSEEN)):
                self.note_path("file", text)
        elif event in _OUTSIDE and caller:
            self.note("outside", _OUTSIDE[event])
        elif event == "import" and caller == "directly" and not arguments[0].startswith("_rl4llm_"):
            self.note("module", arguments[0].partition(".")[0])
        elif event in ("os.listdir", "os.scandir") and caller:
            self.note_path("folder", "." if arguments[0] is None else arguments[0])


# By thread. The user's own threads report to the recording under None.
_active: dict[int | None, _Recording] = {}
_ONE_AT_A_TIME = threading.Lock()
# The user's modules that stay loaded from one recording to the next.
_kept: dict[str, str] = {}


def _is_users(file: str) -> bool:
    return not file.startswith("<") and not is_library(file)


def _caller(frame: FrameType | None) -> str | None:
    """Whether the user's code made this call, "directly" or "through a library". An import does not count."""
    how = "directly"
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib") or frame.f_code is recorded.__code__:
            return None
        if _is_users(file):
            return how
        standard = file.startswith(("<", _STANDARD)) and "-packages" not in file
        how = how if standard or file.endswith("neighbours.py") else "through a library"
        frame = frame.f_back
    return None


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _active:
        own = _active.get(threading.get_ident())
        if (recording := own or _active.get(None)) and not recording.busy:
            caller = _caller(sys._getframe(1))
            if own or caller:
                recording.event(event, arguments, caller)


@cache
def _install_hook() -> None:
    """A hook cannot be removed, so there is one for the process, idle between recordings."""
    sys.addaudithook(_hook)


@contextmanager
def _watching_lookups(recording: _Recording) -> Iterator[None]:
    """Python announces neither `os.path.exists` nor a read of `os.environ`."""
    real_stat, real_item = os.stat, type(os.environ).__getitem__

    def watched_stat(path: Any, **options: Any) -> os.stat_result:
        if not recording.busy and _caller(sys._getframe(1)) == "directly":
            recording.note_path("path", path)
        return real_stat(path, **options)

    def watched_item(environ: Any, name: Any) -> Any:
        if (
            isinstance(name, str)
            and name not in recording.unwatched
            and _caller(sys._getframe(1)) == "directly"
        ):
            recording.note("variable", name)
        return real_item(environ, name)

    _active[None] = recording
    try:
        with (
            mock.patch.object(os, "stat", watched_stat),
            mock.patch.object(type(os.environ), "__getitem__", watched_item),
            mock.patch.object(sys, "dont_write_bytecode", True),
        ):
            yield
    finally:
        del _active[None]


def recorded(
    work: Callable[[], Any], *, users_code: bool, own: Path | None = None, unwatched: Collection[str] = ()
) -> tuple[Any, dict[str, str]]:
    """The result of `work()`, and all that it depended on.

    Args:
        work: the computation.
        users_code: whether it runs any. Such work runs one at a time, and the caller unloads the user's
            modules afterwards, so that the next is seen to import them.
        own: a folder whose files the caller answers for.
        unwatched: environment variables that change no result.
    """
    _install_hook()
    recording, thread, before = _Recording(own, unwatched), threading.get_ident(), set(sys.modules)
    with ExitStack() as stack:
        if users_code:
            stack.enter_context(_ONE_AT_A_TIME)
            stack.enter_context(_watching_lookups(recording))
        _active[thread] = recording
        stack.callback(_active.pop, thread)
        result = work()
    imported = users_modules(set(sys.modules) - before)
    staying = {
        name.partition(".")[0] for name, file in imported.items() if not (users_code and file.endswith(".py"))
    }
    for name, file in imported.items():
        if not name.startswith("_rl4llm_"):
            recording.note("module", name.partition(".")[0])
        recording.note_path("file", file)
        if (key := f"file {file}") in recording.found and name.partition(".")[0] in staying:
            _kept[key] = recording.found[key]
    loaded = _as_loaded()
    keys = ["rl4llm", "python", *(f"package {name}" for name in _packages())]
    return result, recording.found | _kept | {key: str(loaded[key]) for key in keys}


def _file_of(name: str) -> str | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def users_modules(names: Iterable[str]) -> dict[str, str]:
    """The files of those of these loaded modules that are neither Python's nor installed."""
    return {
        name: file for name in names if (file := _file_of(name)) and os.path.isabs(file) and _is_users(file)
    }


def _packages() -> list[str]:
    tops = (name for name in list(sys.modules) if "." not in name and not name.startswith("__"))
    return sorted(name for name in tops if name != "rl4llm" and "-packages" in (_file_of(name) or ""))
