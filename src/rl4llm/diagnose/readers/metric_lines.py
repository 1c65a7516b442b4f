"""JSON Lines with a step's figures on each line, as from verl's `file` logger, Tinker or your own loop.

verl's logger writes NaN and infinity as `null`, so in its files a `null` is one of those. Elsewhere it is
empty. Lines that hold a `prompt` and a `completion` are read as a table of completions.
"""

import math
from itertools import islice
from pathlib import Path
from typing import Any

from rl4llm.diagnose.completions import fill
from rl4llm.diagnose.readers import Head, Known, Reader, each_file, flat, objects, read_objects
from rl4llm.diagnose.table import NoFiguresError, RunLog, Table
from rl4llm.plumbing.disk import open_log

# A line that has one of these is one response, and not a step's mean.
_RESPONSE_KEYS = {"prompt", "completion", "response", "prompt_tokens", "response_tokens"}


def _recognises(head: Head) -> bool:
    """A console log may hold a few lines of JSON too, and a whole file of JSON may be one line."""
    rows = list(islice(objects(head.text.split("\n")), 20))
    found = [row for row in rows if row]
    if len(found) == 1 and len(rows) <= 3:
        return any(isinstance(value, int | float) for value in found[0].values()) and not _holds_rows(
            found[0]
        )
    return 2 * len(found) >= len(rows) > 0


def _holds_rows(row: dict[str, Any]) -> bool:
    return any(isinstance(cell, list) and len(cell) > 1 for cell in row.values())


def _read(path: Path, known: Known) -> list[RunLog]:
    table = Table(path.name, known.names, in_order=True, several=True)
    with open_log(path) as file:
        first = next(filter(None, objects(file)), {})
    texts = {key for key in _RESPONSE_KEYS & first.keys() if isinstance(first[key], str | list)}
    rows = read_objects(path, table.shared)
    if {"prompt", "completion", "step"} <= first.keys():
        return [fill(table.shared, (row for row in rows if {"prompt", "completion"} <= row.keys()), known)]
    if texts:
        raise NoFiguresError(
            f"{path.name} holds single responses: to be read as groups they need the keys step, prompt and "
            "completion"
        )
    for row in rows:
        if isinstance(figures := row.get("data"), dict) and None in figures.values():
            row["data"] = {key: math.nan if value is None else value for key, value in figures.items()}
        table.add(flat(row))
    return table.logs()


READER = Reader("metric-lines", "JSON Lines, of figures by step", 40, _recognises, each_file(_read))
