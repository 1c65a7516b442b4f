"""How a result describes itself: headings, sentences, tables and figures, in no particular format.

All text in a document is literal. No format reads markup in it, so users' text can go anywhere.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tone: TypeAlias = Literal["", "quiet", "strong", "good", "warn", "bad"]


@dataclass(frozen=True)
class Heading:
    """The start of a section, or at `level` 2 of a subsection."""

    text: str
    level: Literal[1, 2] = 1


@dataclass(frozen=True)
class Paragraph:
    """A sentence or a few. A format that has colour or weight shows the `tone` with it."""

    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Bullets:
    """A list of sentences. An empty one shows nothing."""

    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    """Text whose lines and spaces are kept: a command, a function or a completion."""

    text: str


@dataclass(frozen=True)
class Table:
    """Formatted cells. The columns in `text_columns` align left and may wrap; the others hold figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)


@dataclass(frozen=True)
class Chart:
    """A figure, drawn only for a format that shows it. `description` is for those who cannot see it."""

    draw: Callable[[], Figure]
    description: str


@dataclass(frozen=True)
class Details:
    """More than a terminal should print. A page folds it under `summary`; other files make a heading."""

    summary: str
    blocks: Sequence[Block]


Block: TypeAlias = Heading | Paragraph | Bullets | Code | Table | Chart | Details


@dataclass(frozen=True)
class Document:
    """A title, and the blocks under it in reading order."""

    title: str
    blocks: Sequence[Block]

    def charts(self) -> list[Chart]:
        return [block for block in unfolded(self.blocks) if isinstance(block, Chart)]


def unfolded(blocks: Iterable[Block]) -> Iterator[Block]:
    """The blocks for a format that cannot fold: each `Details` becomes a heading and its contents."""
    for block in blocks:
        if isinstance(block, Details):
            yield Heading(block.summary, 2)
            yield from unfolded(block.blocks)
        else:
            yield block


def figure(value: float | None, error: float | None = None, digits: int = 3) -> str:
    """A number to a few significant digits, with its standard error if it was sampled; a dash for None."""
    if value is None:
        return "-"
    text = f"{value:#.{digits}g}".replace(".e", "e").rstrip(".") if value else "0"
    return text if error is None else f"{text}±{error:.1g}"


def printable(text: str) -> str:
    """One line without control characters, which a terminal would obey and an SVG file cannot hold."""
    if text.isprintable():
        return text
    spaced = text.replace("\n", " ").replace("\t", " ")
    return "".join(character for character in spaced if unicodedata.category(character)[0] != "C")


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
