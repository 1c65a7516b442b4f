"""Tables and sentences for a terminal. All text is literal, and plain when the output is not a terminal."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

PIPED_WIDTH = 110


@dataclass(frozen=True)
class Table:
    """Formatted cells, for the terminal or a page. The columns in `text_columns` align left."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)


def figure(value: float | None, error: float | None = None, digits: int = 3) -> str:
    """A number to a few significant digits, with its standard error if it was sampled; a dash for None."""
    if value is None:
        return "-"
    text = f"{value:#.{digits}g}".replace(".e", "e").rstrip(".") if value else "0"
    return text if error is None else f"{text}±{error:.1g}"


def console(*, stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=None if terminal else PIPED_WIDTH
    )


def say(text: str = "", style: str = "") -> None:
    """One paragraph. A terminal wraps it at words; a pipe gets it as one line."""
    out = console()
    out.print(Text(text, style=style), soft_wrap=not out.is_terminal)


def show(table: Table) -> None:
    """Print a table. Only text columns wrap, and no figure is ever cut short."""
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    needed = 0
    for index, title in enumerate(table.header):
        wraps = index in table.text_columns
        cells = [row[index] for row in table.rows]
        words = [word for cell in cells for word in cell.split()] if wraps else cells
        width = max(map(len, [*words, *title.split(), ""]))
        needed += width + 2
        drawn.add_column(Text(title), justify="left" if wraps else "right", overflow="fold", min_width=width)
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    out = console()
    out.width = max(out.width, needed) if out.is_terminal else 10_000
    with out.capture() as captured:
        out.print(drawn, crop=False)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def bullets(lines: Iterable[str]) -> None:
    for line in lines:
        say(f"- {line}")
