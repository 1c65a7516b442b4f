"""Figures by step, or completions, as CSV or TSV: your own, W&B's export, or pasted from a notebook.

It may have semicolons, tabs, bars or aligned spaces between cells, decimal commas, empty cells and a title.
If `1,234` could be read two ways, the message says where. A W&B chart of several runs gives several runs, and
so does a column that names them.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from rl4llm.diagnose.columns import Names
from rl4llm.diagnose.completions import fill
from rl4llm.diagnose.readers import Head, Known, Reader, each_file
from rl4llm.diagnose.table import LONG_NAMES, LONG_VALUE, NoFiguresError, RunLog, Table
from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import read_text
from rl4llm.plumbing.tables import TOTALS, Numbers, Sheet, cell_at, find_sheet

_TEXTS = {"prompt", "completion"}
# A line of a log, which is no header however it is split.
_PRINTED = re.compile(r"""[{}]|[:=]\s*['"]?[-+]?\.?\d|[,;\t|]""")
_NUMBER = re.compile(r"\s*[-+−(]?[\d.,]+.{0,8}")


def _key(title: str) -> tuple[str, str]:
    """The run and the key of a column. A chart's columns are named `run - key`."""
    run, _, key = title.rpartition(" - ")
    return run, key


def _sheet(text: str, name: str, names: Names) -> Sheet | None:
    """A header that names the step is preferred, since a title may name a figure too."""

    def header(stepped: bool) -> Callable[[list[str]], bool]:
        def accepts(titles: list[str]) -> bool:
            keys = [_key(title)[1] for title in titles if title]
            if len(keys) < 2 or any(map(_PRINTED.search, keys)):
                return False
            figures = {meant.figure for meant in map(names.meaning, keys) if meant}
            return {key.lower() for key in keys} >= _TEXTS or (
                "step" in figures if stepped else bool(figures)
            )

        return accepts

    for aligned in (False, True):
        if aligned and not re.search(r"^ *\S+ +[-+]?\d[\d.]* *( |$)", text[:20_000], re.M):
            return None
        cells = re.sub(r"(?m)(?<=\S) +(?=\S)", "\t", text) if aligned else text
        for stepped in (True, False):
            if (sheet := find_sheet(cells, name, header(stepped))) and _has_numbers(sheet, aligned):
                return sheet
    return None


def _has_numbers(sheet: Sheet, strictly: bool) -> bool:
    """Whether the lines under a header are a table's, since prose can look like a header."""
    if {title.lower() for title in sheet.titles} >= _TEXTS:
        return True
    lines = sheet.text[:100_000].split("\n")[sheet.header_line :]
    rows = [line.replace('"', "").split(sheet.separator) for line in lines if re.search(r"\w", line)][:5]
    least = len(sheet.titles) - 1 if strictly else 1
    numeric = [row for row in rows if len(row) > 1 and sum(bool(_NUMBER.fullmatch(c)) for c in row) >= least]
    return 2 * len(numeric) > len(rows) - (not strictly) and (bool(rows) or not strictly)


def _recognises(head: Head) -> bool:
    return "\0" not in head.text[:1000] and _sheet(head.text, head.path.name, head.names) is not None


def _read(path: Path, known: Known) -> Iterator[RunLog]:
    sheet = _sheet(read_text(path), path.name, known.names)
    if sheet is None:
        raise NoFiguresError(f"{path.name} has no header")
    if {title.lower() for title in sheet.titles} >= _TEXTS:
        yield _completions(sheet, known)
        return
    for run, table in _tables(sheet, known.names).items():
        for log in table.logs():
            log.label = run or log.label
            counts_calls = log.columns.get("step", "").lower() in ("step", "_step")
            if run and counts_calls and any(key.startswith("train/") for key in log.columns.values()):
                log.note(
                    "Steps are W&B's count of log calls; train/global_step as the x axis gives the trainer's."
                )
            _drop_placeholders(log)
            yield log


def _tables(sheet: Sheet, names: Names) -> dict[str, Table]:
    """A table for each run that has columns of its own, or one under no name."""
    keys = [_key(title) for title in sheet.titles]
    if LONG_VALUE in (lowered := {key.lower() for _, key in keys}) and lowered & set(LONG_NAMES):
        keys = [(run, key.lower() if key.lower() in (*LONG_NAMES, LONG_VALUE) else key) for run, key in keys]
    holds = [meant.figure if (meant := names.meaning(key)) else None for _, key in keys]
    figures = [keys[at] for at, figure in enumerate(holds) if figure not in (None, "step", "run")]
    if twice := [key for run, key in figures if figures.count((run, key)) > 1]:
        raise UsageError(f"{sheet.name} has two columns named {twice[0]}: rename one")
    numeric = {
        at for at, figure in enumerate(holds) if figure not in (None, "run") or keys[at][1] == LONG_VALUE
    }
    numbers = Numbers(sheet, ((line, row[at]) for line, row in _rows(sheet, RunLog()) for at in numeric))
    runs = dict.fromkeys(run for run, _ in figures) or [""]
    tables = {run: Table(sheet.name, names, in_order=False, several=not run) for run in runs}
    own = {run: [(at, key) for at, (of, key) in enumerate(keys) if of in ("", run) and key] for run in tables}
    read = RunLog()
    for line, row in _rows(sheet, read):
        cells = [_number(numbers, sheet, line, c, read) if at in numeric else c for at, c in enumerate(row)]
        for run, table in tables.items():
            table.add({key: cells[at] for at, key in own[run]})
    for table in tables.values():
        table.shared.notes += read.notes
    return tables


def _rows(sheet: Sheet, log: RunLog) -> Iterator[tuple[int, list[str]]]:
    """Without a row of totals, or the rule under a Markdown table's header."""
    rows = sheet.rows(lambda line: log.note(f"{sheet.name} is cut off in line {line}, which is left out."))
    for line, cells in rows:
        if cells[0].strip().lower() in TOTALS:
            log.note(f"Line {line} of {sheet.name} is a row of totals, and is left out.")
        elif line > sheet.header_line + 1 or "".join(cells).strip("-:= "):
            yield line, cells


def _number(numbers: Numbers, sheet: Sheet, line: int, cell: str, log: RunLog) -> float | None:
    try:
        return numbers.read(cell)
    except ValueError:
        log.note(f"{cell_at(line, cell)} of {sheet.name} is not a number, and is left out.")
        return None


def _drop_placeholders(log: RunLog) -> None:
    """An export may write NaN for every figure that a row lacks, as in the rows of an evaluation."""
    trained = [curve for name, curve in log.curves.items() if "/" not in name]
    if len(trained) < 2:
        return
    steps, counts = np.unique(
        np.concatenate([c.steps[np.isnan(c.values)] for c in trained]), return_counts=True
    )
    if len(empty := steps[counts == len(trained)]):
        log.note("Rows in which every figure is NaN are taken as empty.")
        log.curves |= {n: c.where(~np.isin(c.steps, empty)) for n, c in log.curves.items() if "/" not in n}


def _completions(sheet: Sheet, known: Known) -> RunLog:
    """Two passes: one finds the numbers, and one reads them."""
    log, unnoted = RunLog(), RunLog()
    titles = [t.lower() if t.lower() in {*_TEXTS, "step", "advantage"} else t for t in sheet.titles]

    def table() -> Iterator[tuple[int, dict[str, str]]]:
        return ((line, dict(zip(titles, row, strict=True))) for line, row in _rows(sheet, log))

    numbers = Numbers(sheet, ((line, row[key]) for line, row in table() for key in row.keys() - _TEXTS))
    # A column of text is the user's own, but text among numbers is a damaged reward.
    numeric = {
        key
        for line, row in islice(table(), 100)
        for key in row.keys() - _TEXTS
        if _number(numbers, sheet, line, row[key], unnoted) is not None
    }

    def read(line: int, key: str, cell: str) -> object:
        if key in _TEXTS:
            return cell
        if cell.lower() in ("true", "false"):
            return cell.lower() == "true"
        return _number(numbers, sheet, line, cell, log if key in numeric else unnoted)

    return fill(
        log, ({key: read(line, key, c) for key, c in row.items() if key} for line, row in table()), known
    )


READER = Reader("wandb-csv", "a CSV table, your own or from W&B", 45, _recognises, each_file(_read))
