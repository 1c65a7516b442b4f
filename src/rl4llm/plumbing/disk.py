"""Reading text as people save it, and writing so that a failure loses nothing."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rl4llm.errors import UsageError


def read_text(path: Path) -> str:
    """A file that a person may have saved, with newlines as \\n.

    Args:
        path: Text in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252.
    """
    from ftfy import guess_bytes

    unreadable = UsageError(f"{path} is not readable as text: save it as UTF-8")
    try:
        text, _ = guess_bytes(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path") from error
    except UnicodeError:
        raise unreadable from None
    if "\0" in text:
        raise unreadable
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def open_log(path: Path) -> TextIO:
    """A file that a program wrote, line by line: it may be too large to hold, and cut off anywhere.

    Args:
        path: Text in any of Unicode's encodings. A carriage return ends a line too.
    """
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")


def output_folder(path: str | Path) -> Path:
    """Create the folder if need be. Call it before long work, so that a bad path costs nothing."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise UsageError(f"cannot use {folder} as a folder: {cause}. Choose another --out") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {folder}: permission denied. Choose another --out")
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`, moved onto it only once the block has finished."""
    temporary = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    return path
