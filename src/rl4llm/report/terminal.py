"""A document in a terminal. All text is literal, and plain when the output is not a terminal."""

import io
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rl4llm.report.document import (
    Block,
    Bullets,
    Code,
    Document,
    Heading,
    Paragraph,
    Table,
    printable,
    printable_lines,
)

PIPED_WIDTH = 110
# Between columns; and the longest word that is never folded.
_GAP, _WORD = 2, 24
_STYLES = {
    "": "",
    "quiet": "dim",
    "strong": "bold",
    "good": "bold green",
    "warn": "bold yellow",
    "bad": "bold red",
}


def console(*, stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=None if terminal else PIPED_WIDTH
    )


def say(text: str = "", style: str = "") -> None:
    """One paragraph. A terminal wraps it at words; a pipe gets it as one line."""
    out = console()
    out.print(Text(printable_lines(text), style=style), soft_wrap=not out.is_terminal)


def _least_widths(table: Table) -> list[int]:
    """How narrow each column can be: text wraps at words, and a figure not at all."""
    widths = []
    for index, title in enumerate(table.header):
        cells, limit = [str(row[index]) for row in table.rows], sys.maxsize
        if index in table.text_columns:
            cells, limit = [word for cell in cells for word in cell.split()], _WORD
        words = [min(cell_len(word), _WORD) for word in str(title).split()]
        widths.append(max([1, *words, *(min(cell_len(cell), limit) for cell in cells)]))
    return widths


def pieces(table: Table, width: int, gap: int = _GAP) -> list[Table]:
    """The table cut between columns, into pieces that fit. Each repeats the columns that name a row."""
    needs = [least + gap for least in _least_widths(table)]
    if sum(needs) - gap <= width:
        return [table]
    telling = (n for n in (1, 2, 3) if len({tuple(row[:n]) for row in table.rows}) == len(table.rows))
    names = list(range(min(next(telling, 1), len(needs))))
    chosen = [list(names)]
    for index in range(len(names), len(needs)):
        if chosen[-1] != names and sum(needs[each] for each in chosen[-1]) + needs[index] - gap > width:
            chosen.append(list(names))
        chosen[-1].append(index)
    return [
        Table(
            [table.header[index] for index in columns],
            [[row[index] for index in columns] for row in table.rows],
            [place for place, index in enumerate(columns) if index in table.text_columns],
        )
        for columns in chosen
    ]


def column_widths(table: Table, width: int, gap: int = _GAP) -> list[int]:
    """Each column's width: the least, and what room is left goes to the cells first, then to the titles."""
    widths = _least_widths(table)
    cells = [max((cell_len(row[index]) for row in table.rows), default=0) for index in range(len(widths))]
    for wanted in (cells, list(map(cell_len, table.header))):
        while sum(widths) + gap * (len(widths) - 1) < width:
            if not (short := [index for index, own in enumerate(widths) if own < wanted[index]]):
                break
            widths[min(short, key=widths.__getitem__)] += 1
    return widths


def as_text(table: Table, styled: bool = False) -> str:
    """The table in the terminal's width, or that of $COLUMNS. A pipe or a file gets each row on one line."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else 10_000
    clean = Table(
        list(map(printable, table.header)),
        [list(map(printable, row)) for row in table.rows],
        table.text_columns,
    )
    out = Console(file=(text := io.StringIO()), width=10_000, force_terminal=styled, force_jupyter=False)
    for piece in pieces(clean, width):
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
        for index, (title, own) in enumerate(zip(piece.header, column_widths(piece, width), strict=True)):
            side: Any = "left" if index in piece.text_columns else "right"
            drawn.add_column(Text(title), justify=side, overflow="fold", width=own)
        for row in piece.rows:
            drawn.add_row(*map(Text, row))
        out.print(drawn, "", crop=False)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def show(table: Table) -> None:
    """Print a table. Only text wraps, and no figure is ever cut short."""
    print(as_text(table, styled=sys.stdout.isatty()))


def _parts(document: Document) -> Iterator[Table | Code | Paragraph]:
    """What a terminal shows, with an empty paragraph wherever blocks are set apart."""
    last: Block = Paragraph(document.title, "strong")
    yield Paragraph(document.title, "strong")
    for block in document.blocks:
        shown: list[Table | Code | Paragraph] = []
        match block:
            case Heading(text):
                shown = [Paragraph(text, "strong")]
            case Bullets(items):
                shown = [Paragraph(f"- {item}") for item in items]
            case Paragraph() | Table() | Code():
                shown = [block]
        if shown:
            yield from shown if _follows_closely(last, block) else [Paragraph(""), *shown]
            last = block


def _follows_closely(last: Block, block: Block) -> bool:
    """Sentences follow each other line by line, until one stands out or the small print ends."""
    if isinstance(last, Paragraph) and isinstance(block, Paragraph):
        return block.tone == "quiet" or (block.tone == "" and last.tone != "quiet")
    return isinstance(last, Heading) and not isinstance(block, Heading)


def _plain(part: Table | Code | Paragraph) -> str:
    return as_text(part) if isinstance(part, Table) else printable_lines(part.text)


def to_text(document: Document) -> str:
    """The document without its figures and details, as plain text."""
    return "\n".join(map(_plain, _parts(document)))


def print_document(document: Document) -> None:
    """Print what `to_text` gives, in colour and wrapped if the output is a terminal."""
    for part in _parts(document):
        if isinstance(part, Paragraph):
            say(part.text, _STYLES[part.tone])
        elif isinstance(part, Table):
            show(part)
        else:
            print(_plain(part))
