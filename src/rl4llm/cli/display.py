"""Progress on standard error: one line redrawn on a terminal, and sparse plain lines elsewhere."""

import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from rl4llm.plumbing import progress
from rl4llm.plumbing.progress import Work

# In seconds: before anything is shown, between looks, and between plain lines at first and at most.
QUIET, TICK, FIRST_GAP, LAST_GAP = 2.0, 0.2, 5.0, 60.0


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def describe(blocks: Sequence[Work]) -> str:
    """The time left of each block that knows it; if none does, the time so far."""
    parts = [
        work.description
        if (left := work.seconds_left) is None
        else f"{work.description}: {work.share:.0%}, about {duration(left)} left"
        for work in blocks
    ]
    line = "".join(character for character in " > ".join(parts) if character.isprintable())
    known = any(work.seconds_left is not None for work in blocks)
    return line if known else f"{line}: {duration(blocks[0].seconds)} so far"


class Display:
    """Shows the open blocks once the outermost has run for two seconds."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._drawn = 0
        self._outermost: Work | None = None
        self._due, self._gap = QUIET, FIRST_GAP

    def look(self) -> None:
        with self._lock:
            blocks = progress.under_way()
            if not blocks:
                return
            if blocks[0] is not self._outermost:
                self._outermost, self._due, self._gap = blocks[0], QUIET, FIRST_GAP
            if blocks[0].seconds < self._due:
                return
            # An inner block that comes and goes at once would only flicker.
            line = describe([work for work in blocks if work.seconds >= QUIET / 2])
            if self._stream.isatty():
                self._draw(line[: shutil.get_terminal_size().columns - 1])
            else:
                self._write(line + "\n")
                self._due, self._gap = blocks[0].seconds + self._gap, min(2 * self._gap, LAST_GAP)

    def wipe(self) -> None:
        """Take the line off the terminal once no block is open."""
        if not progress.under_way():
            with self._lock:
                if self._drawn:
                    self._draw("")

    def _draw(self, line: str) -> None:
        self._write(f"\r{line:<{self._drawn}}\r")
        self._drawn = len(line)

    def _write(self, text: str) -> None:
        # Work must not stop because nobody reads its progress.
        with suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


@contextmanager
def showing_progress() -> Iterator[None]:
    """Watch from a thread, so that a long step still shows."""
    display, finished = Display(sys.stderr), threading.Event()

    def watch() -> None:
        while not finished.wait(TICK):
            display.look()

    watcher = threading.Thread(target=watch, daemon=True)
    progress.on_finish.append(display.wipe)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
        progress.on_finish.remove(display.wipe)
