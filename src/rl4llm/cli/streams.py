"""Output that nobody can take, and signals, must not cost a command its work."""

import os
import signal
from contextlib import suppress
from types import FrameType
from typing import Any, TextIO


class Forgiving:
    """A stream that drops what it cannot write, as after `| head` or on a full disk, and keeps the error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._give_up(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self.error = self.error or error
        # Keep Python's own last flush quiet too.
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


class Stopped(KeyboardInterrupt):
    """A signal that asks the command to end, raised as Ctrl-C is."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def stop_on_signals() -> None:
    """Treat SIGTERM and a closed terminal like Ctrl-C, unless they are ignored, as under nohup."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, stop)
