"""How far long work has got. Code only counts its steps; a display, if one is watching, reads the counts."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Work:
    """One `working` block. `total` is in the unit of `advance`, or None if it cannot be known."""

    description: str
    total: float | None
    done: float = 0
    started: float = field(default_factory=time.monotonic)

    def advance(self, steps: float = 1) -> None:
        self.done += steps

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def share(self) -> float | None:
        return min(self.done / self.total, 1.0) if self.total else None

    @property
    def seconds_left(self) -> float | None:
        """At the pace so far. None until there is a pace."""
        share = self.share
        return self.seconds * (1 - share) / share if share else None


_open: list[Work] = []


@contextmanager
def working(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Mark work that may take long, and yield `advance(steps=1)`.

    Blocks may nest, and `total` may be an upper bound. Nothing is printed here: the command line shows a
    block once it has run for two seconds. Do not print inside one.
    """
    work = Work(description, total)
    _open.append(work)
    try:
        yield work.advance
    finally:
        _open.remove(work)
        for callback in on_finish:
            callback()


def under_way() -> tuple[Work, ...]:
    """The open blocks, outermost first."""
    return tuple(_open)


# A display adds what wipes a finished block's line before anything else is printed.
on_finish: list[Callable[[], None]] = []
