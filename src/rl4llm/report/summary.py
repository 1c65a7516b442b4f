"""A result as a heading, tables and sentences: printed, as a string, in a notebook, or as a data frame."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.report import terminal
from rl4llm.report.data import flatten, plain
from rl4llm.report.terminal import Table


@dataclass(frozen=True)
class Summary:
    """`about` is a paragraph under the heading."""

    heading: str
    tables: Sequence[Table]
    notes: Sequence[str]
    about: str = ""

    def __str__(self) -> str:
        notes = "\n".join(f"- {terminal.printable(note)}" for note in self.notes)
        top = "\n".join(map(terminal.printable, filter(None, (self.heading, self.about))))
        parts = [top, *map(terminal.as_text, self.tables), notes]
        return "\n\n".join(filter(None, parts))

    def show(self) -> None:
        terminal.say(self.heading, "bold")
        if self.about:
            terminal.say(self.about)
        for table in self.tables:
            terminal.say()
            terminal.show(table)
        terminal.say()
        terminal.bullets(self.notes)

    def html(self) -> str:
        from rl4llm.report.page import render

        return render("summary.html", summary=self)


def data_frame(rows: Iterable[Mapping[str, Any]]) -> Any:
    """A pandas.DataFrame with the columns of the CSV file."""
    try:
        import pandas
    except ImportError as error:
        raise UsageError("to_pandas needs pandas: pip install pandas") from error
    return pandas.DataFrame([flatten(plain(row)) for row in rows])
