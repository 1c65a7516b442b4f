"""The one shape of an experiment, and what running it gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from rl4llm.experiments.common.data import Amount, Data, Row
from rl4llm.report.summary import Summary, data_frame
from rl4llm.report.terminal import Table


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


@dataclass(frozen=True)
class Outcome:
    """One experiment's question, how it was run, the sentences of its answer, and its data."""

    name: str
    question: str
    setup: str
    answer: tuple[str, ...]
    quoted: tuple[Quoted, ...]
    rows: tuple[Row, ...] = field(repr=False)
    _draw: Callable[[Data], Figure] = field(repr=False)

    def __str__(self) -> str:
        return str(summary_of(self))

    def _repr_html_(self) -> str:
        return summary_of(self).html()

    def to_pandas(self) -> Any:
        """`rows` as a pandas.DataFrame."""
        return data_frame(self.rows)

    def figure(self) -> Figure:
        """A new matplotlib figure of the rows."""
        return self._draw(Data(self.rows))


def book_table(outcome: Outcome) -> Table:
    rows = [(each.what, each.book, str(each.ours)) for each in outcome.quoted]
    return Table(("figure", "the book rl-for-llms", "this run"), rows)


def summary_of(outcome: Outcome) -> Summary:
    tables = [book_table(outcome)] if outcome.quoted else []
    return Summary(f"{outcome.name}: {outcome.question}", tables, outcome.answer, about=outcome.setup)


def conclude(name: str, experiment: Experiment, data: Data) -> Outcome:
    answer, quoted = tuple(experiment.answer(data)), tuple(experiment.quoted(data))
    return Outcome(name, experiment.question, experiment.setup, answer, quoted, data.rows, experiment.draw)
