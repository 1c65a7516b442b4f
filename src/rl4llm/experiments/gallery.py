"""What `rl4llm experiment` gives: the list, or a run of some in which a failure loses no other."""

import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl4llm.errors import Rl4llmError
from rl4llm.experiments import catalogue
from rl4llm.experiments.common.shape import Outcome, conclude
from rl4llm.report.data import write_csv
from rl4llm.report.document import Block, Chart, Document, Heading, Paragraph, Table
from rl4llm.report.result import Result

_ABOUT = (
    "Every number in an answer comes from this run. A number with ± is a median over seeds with its standard "
    "error, and a band spans the seeds' quartiles. The testbed's design is that of the book rl-for-llms, "
    "whose own results stand beside ours where it quotes any."
)


class Questions(Result):
    """The experiments that there are."""

    stem = "experiments"

    def records(self) -> list[dict[str, Any]]:
        names = catalogue.NAMES + catalogue.ON_REQUEST
        return [{"name": name, "question": catalogue.find(name).question} for name in names]

    def to_dict(self) -> dict[str, Any]:
        return {"experiments": self.records()}

    def document(self) -> Document:
        rows = [
            (row["name"], row["question"] + " Not part of all." * (row["name"] in catalogue.ON_REQUEST))
            for row in self.records()
        ]
        return Document("Experiments", [Table(("experiment", "question"), rows, (0, 1))])


@dataclass(frozen=True)
class Attempt:
    """As much of an experiment as was done: all of it, unless there is an `error`."""

    name: str
    outcome: Outcome | None
    files: tuple[Path, ...]
    error: str | None
    seconds: float


def attempt(name: str, folder: Path | None) -> Attempt:
    """Run an experiment, and write its files if there is a folder. A failure is returned, not raised."""
    start, outcome, files, error = time.perf_counter(), None, [], None
    try:
        data = catalogue.measure(name)
        # The answer does not wait on the disk, nor the data on the answer.
        try:
            outcome = conclude(name, catalogue.find(name), data)
        finally:
            if folder:
                files.append(write_csv(folder / f"{name}.csv", data.rows))
        if folder:
            files += [outcome.write_file(folder / f"{name}.{kind}") for kind in ("png", "svg")]
    except Rl4llmError as cause:
        error = str(cause)
    except Exception as cause:
        place = traceback.extract_tb(cause.__traceback__)[-1]
        error = f"{type(cause).__name__}: {cause} ({Path(place.filename).name}, line {place.lineno})"
    return Attempt(name, outcome, tuple(files), error, time.perf_counter() - start)


@dataclass(frozen=True, repr=False)
class Gallery(Result):
    """The experiments of one command. It names those that failed, and those asked for but not reached."""

    stem = "index"

    attempts: Sequence[Attempt]
    asked: Sequence[str]

    def document(self) -> Document:
        blocks: list[Block] = [Paragraph(_ABOUT, "quiet")]
        if missing := self.asked[len(self.attempts) :]:
            blocks.append(Paragraph(f"The run was interrupted before {', '.join(missing)}.", "bad"))
        for each in self.attempts:
            blocks.append(Heading(f"{each.name}: {each.outcome.question}" if each.outcome else each.name))
            shown = each.outcome.blocks() if each.outcome else []
            if each.error:
                shown = [block for block in shown if not isinstance(block, Chart)]
                shown.insert(0, Paragraph(f"This experiment failed: {each.error}", "bad"))
            blocks += shown
        return Document("rl4llm experiments", blocks)

    def to_dict(self) -> dict[str, Any]:
        entries = [
            {"name": each.name, "error": each.error, "files": list(map(str, each.files))}
            | (each.outcome.to_dict() if each.outcome else {})
            for each in self.attempts
        ]
        return {"experiments": entries}

    def records(self) -> Iterator[dict[str, Any]]:
        for each in self.attempts:
            yield from (
                {"experiment": each.name, **row} for row in (each.outcome.rows if each.outcome else ())
            )

    def write_folder(self, folder: Path) -> list[Path]:
        """The page alone: each experiment wrote its own files as it finished."""
        return [self.write_file(folder / f"{self.stem}.html")]
