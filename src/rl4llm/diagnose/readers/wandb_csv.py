"""A CSV exported from W&B: a chart's data, a run's history, or TRL's table of completions."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from rl4llm.diagnose.completions import fill
from rl4llm.diagnose.keys import STEP_NAMES, meaning
from rl4llm.diagnose.readers import Head, Reader, open_text
from rl4llm.diagnose.spreadsheet import Numbers, whole_rows
from rl4llm.diagnose.table import RunLog, step_of
from rl4llm.errors import UsageError

_TITLE_LINES = 20
_TEXTS = {"prompt", "completion"}


def _key(title: str) -> tuple[str, str]:
    """The run and the key of a column. A chart's columns are named `run - key`."""
    run, _, key = title.strip().rpartition(" - ")
    return run, key


def _header(lines: Iterable[str]) -> tuple[int, str] | None:
    """The header's line and the separator: the first that give a known figure a column of its own."""
    for number, line in enumerate(islice(lines, _TITLE_LINES)):
        for separator in ",;\t|":
            titles = next(
                csv.reader([line[:100_000].rstrip()], delimiter=separator, skipinitialspace=True), []
            )
            keys = [_key(title)[1].lower() for title in titles]
            known = (
                any(meaning(key) and re.fullmatch(r"[^,;\t|{}]+", key) for key in keys) or set(keys) >= _TEXTS
            )
            if known and len(keys) > 1 and not any(re.search(r"[{}]", key) for key in keys):
                return number, separator
    return None


def _recognises(head: Head) -> bool:
    return "\0" not in head.text[:1000] and _header(head.text.splitlines()) is not None


def _read(paths: Iterable[Path]) -> Iterator[RunLog]:
    for path in paths:
        with open_text(path) as file:
            skipped, separator = _header(file) or (0, ",")
        log = RunLog()
        rows = whole_rows(path, separator, skipped, log)
        titles = [title.strip() for title in next(rows, (0, []))[1]]
        if {title.lower() for title in titles} >= _TEXTS:
            yield _completions(path, separator, skipped, log)
        else:
            yield from _figures(path, titles, list(rows), separator, log)


def _figures(
    path: Path, titles: list[str], rows: list[tuple[int, list[str]]], separator: str, read: RunLog
) -> Iterator[RunLog]:
    keys = [_key(title) for title in titles]
    figures = [
        at for at, (_, key) in enumerate(keys) if meaning(key) and not key.endswith(("__MIN", "__MAX"))
    ]
    counters = [at for at, (_, key) in enumerate(keys) if key.lower() in STEP_NAMES]
    if not counters:
        raise UsageError(f"{path.name} has no column of steps: export it with the step as the x axis")
    numbers = Numbers(path, separator, ((line, row[at]) for line, row in rows for at in figures + counters))
    for run in dict.fromkeys(keys[at][0] for at in figures):
        log = RunLog(label=run, notes=list(read.notes))
        own = [at for at in counters if keys[at][0] in ("", run)]
        names = {keys[at][1].lower() for at in own}
        best = next(name for name in STEP_NAMES if name in names) if names else ""
        own = [at for at in own if keys[at][1].lower() == best]
        if run and best in ("step", "_step") and any(keys[at][1].startswith("train/") for at in figures):
            log.note(
                "Steps are W&B's count of log calls; train/global_step as the x axis gives the trainer's."
            )
        for line, row in rows:
            step = step_of({keys[at][1]: numbers.read(line, row[at], log) for at in own})
            values = {keys[at][1]: numbers.read(line, row[at], log) for at in figures if keys[at][0] == run}
            if step is not None:
                earlier = log.figures.get("reward", {}).get(step)
                log.put(step, values)
                if earlier is not None and earlier != log.figures["reward"].get(step):
                    log.note(f"{path.name} gives some steps several rewards, and the last counts.")
        _drop_placeholders(log)
        yield log


def _drop_placeholders(log: RunLog) -> None:
    """An export may write NaN for every figure that a row lacks, as in the rows of an evaluation."""
    trained = [values for name, values in log.figures.items() if "/" not in name]
    if len(trained) < 2:
        return
    counts: dict[int, int] = defaultdict(int)
    for values in trained:
        for step in (step for step, value in values.items() if value != value):
            counts[step] += 1
    for step in (step for step, count in counts.items() if count == len(trained)):
        log.note("Rows in which every figure is NaN are taken as empty.")
        for values in trained:
            del values[step]


def _completions(path: Path, separator: str, skipped: int, log: RunLog) -> RunLog:
    """Two passes, since the rows are too large to hold: one finds the numbers, and one reads them."""

    def table() -> Iterator[tuple[int, dict[str, str]]]:
        rows = whole_rows(path, separator, skipped, log)
        titles = [title.strip() for title in next(rows)[1]]
        titles = [
            title.lower() if title.lower() in {*_TEXTS, "step", "advantage"} else title for title in titles
        ]
        return ((line, dict(zip(titles, row, strict=False))) for line, row in rows)

    cells = ((line, row[key]) for line, row in table() for key in row.keys() - _TEXTS)
    numbers, unnoted = Numbers(path, separator, cells), RunLog()
    # A column of text is the user's own, but text among numbers is a damaged reward.
    numeric = {
        key
        for line, row in islice(table(), 100)
        for key in row.keys() - _TEXTS
        if numbers.read(line, row[key], unnoted) is not None
    }
    rows = (
        {
            key: cell if key in _TEXTS else numbers.read(line, cell, log if key in numeric else unnoted)
            for key, cell in row.items()
            if key
        }
        for line, row in table()
    )
    return fill(log, rows)


READER = Reader("wandb-csv", "a CSV exported from W&B", 45, _recognises, _read)
