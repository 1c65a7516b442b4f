"""Experiments in the terminal, as JSON, as files and as a gallery."""

import base64
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl4llm.errors import Rl4llmError
from rl4llm.experiments import catalogue
from rl4llm.experiments.common.shape import Outcome, book_table, conclude, summary_of
from rl4llm.plumbing.disk import names_a_figure
from rl4llm.report.data import to_json, write_csv
from rl4llm.report.page import write_page
from rl4llm.report.style import save
from rl4llm.report.terminal import Table, say, show

GALLERY = "index.html"


@dataclass(frozen=True)
class Attempt:
    """As much of an experiment as was done: all of it, unless there is an `error`."""

    name: str
    outcome: Outcome | None
    files: tuple[Path, ...]
    error: str | None
    seconds: float


def attempt(name: str, out: Path | None) -> Attempt:
    """Run an experiment, and write to a folder or a figure's file. A failure is returned, not raised."""
    start, outcome, files, error = time.perf_counter(), None, [], None
    folder = None if out is None or names_a_figure(out) else out
    try:
        data = catalogue.measure(name)
        # The answer does not wait on the disk, nor the data on the answer.
        try:
            outcome = conclude(name, catalogue.find(name), data)
        finally:
            if folder:
                files.append(write_csv(folder / f"{name}.csv", data.rows))
        if out:
            figure = outcome.figure()
            for path in [folder / f"{name}.png", folder / f"{name}.svg"] if folder else [out]:
                files.append(save(figure, path))
    except Rl4llmError as cause:
        error = str(cause)
    except Exception as cause:
        place = traceback.extract_tb(cause.__traceback__)[-1]
        error = f"{type(cause).__name__}: {cause} ({Path(place.filename).name}, line {place.lineno})"
    return Attempt(name, outcome, tuple(files), error, time.perf_counter() - start)


def show_outcome(outcome: Outcome) -> None:
    summary_of(outcome).show()
    say()


def show_questions() -> None:
    rows = [(name, catalogue.find(name).question) for name in catalogue.NAMES]
    rows += [(name, f"{catalogue.find(name).question} Not part of all.") for name in catalogue.ON_REQUEST]
    show(Table(("experiment", "question"), rows, (0, 1)))


def questions_json() -> str:
    names = catalogue.NAMES + catalogue.ON_REQUEST
    return to_json(experiments=[{"name": n, "question": catalogue.find(n).question} for n in names])


def attempts_json(attempts: Sequence[Attempt]) -> str:
    return to_json(experiments=[_entry(each) for each in attempts])


def _entry(each: Attempt) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": each.name, "error": each.error, "files": list(map(str, each.files))}
    if outcome := each.outcome:
        quoted = [vars(figure) | {"stderr": figure.ours.stderr} for figure in outcome.quoted]
        entry |= {"question": outcome.question, "setup": outcome.setup, "answer": outcome.answer}
        entry |= {"quoted": quoted, "rows": outcome.rows}
    return entry


def write_gallery(attempts: Sequence[Attempt], folder: Path) -> Path:
    """One page with the figures inside it. It names the experiments that failed or were not reached."""
    drawings = {
        each.name: base64.b64encode(path.read_bytes()).decode()
        for each in attempts
        for path in each.files
        if path.suffix == ".svg"
    }
    return write_page(
        folder / GALLERY,
        "gallery.html",
        title="rl4llm experiments",
        attempts=attempts,
        drawings=drawings,
        missing=[name for name in catalogue.NAMES if all(each.name != name for each in attempts)],
        book_table=book_table,
    )
