"""The one shape of an experiment, and what running it gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rl4llm.experiments.common.data import Amount, Data, Row
from rl4llm.report.document import Block, Bullets, Chart, Document, Paragraph, Table
from rl4llm.report.result import Result


@dataclass(frozen=True)
class Quoted:
    """A figure that the book *rl-for-llms* quotes from its own runs, beside ours."""

    what: str
    book: str
    ours: Amount


@dataclass(frozen=True)
class Experiment:
    """`measure` does all the computing. The other functions see only its rows."""

    question: str
    setup: str
    measure: Callable[[], Iterable[Row]]
    answer: Callable[[Data], Iterable[str]]
    draw: Callable[[Data], Figure]
    quoted: Callable[[Data], Iterable[Quoted]] = lambda data: ()


@dataclass(frozen=True, repr=False)
class Outcome(Result):
    """One experiment's question, its answer and its data.

    Attributes:
        name: the experiment's name.
        question: what it asks.
        setup: how it was run.
        answer: sentences whose numbers, and whose words of direction, are read from the rows.
        quoted: figures of the book rl-for-llms, each with `what`, `book` and `ours`.
        rows: the data. `part` says which of the experiment's tables a row is in, `exact` that nothing behind
            it is sampled, and otherwise `seed` which run, critic or proxy it comes from.
    """

    stem = "experiment"

    name: str
    question: str
    setup: str
    answer: tuple[str, ...]
    quoted: tuple[Quoted, ...]
    rows: tuple[Row, ...]
    _draw: Callable[[Data], Figure]

    def blocks(self) -> list[Block]:
        rows = [(each.what, each.book, str(each.ours)) for each in self.quoted]
        book = [Table(("figure", "the book rl-for-llms", "this run"), rows)] if rows else []
        chart = Chart(lambda: self._draw(Data(self.rows)), f"The figure for: {self.question}")
        return [Paragraph(self.setup, "quiet"), chart, Bullets(self.answer), *book]

    def document(self) -> Document:
        return Document(f"{self.name}: {self.question}", self.blocks())

    def to_dict(self) -> dict[str, Any]:
        quoted = [vars(figure) | {"stderr": figure.ours.stderr} for figure in self.quoted]
        about = {
            "name": self.name,
            "question": self.question,
            "setup": self.setup,
            "answer": list(self.answer),
        }
        return about | {"quoted": quoted, "rows": list(self.rows)}

    def write_folder(self, folder: Path) -> list[Path]:
        return [self.write_file(folder / f"{self.name}.{kind}") for kind in ("csv", "png", "svg")]


def conclude(name: str, experiment: Experiment, data: Data) -> Outcome:
    answer, quoted = tuple(experiment.answer(data)), tuple(experiment.quoted(data))
    return Outcome(name, experiment.question, experiment.setup, answer, quoted, data.rows, experiment.draw)
