"""One JSON object that holds a table: `{key: {step: value}}`, as NeMo-RL writes, and its relatives.

Those are `{key: [[step, value], ...]}`, `{key: [value, ...]}` with the steps as one key, `{step: {key:
value}}`, and a list of rows under any key.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl4llm.diagnose.readers import Head, Known, Reader, each_file, flat
from rl4llm.diagnose.table import NoFiguresError, RunLog, Table, as_step
from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import open_log

# A comment or a code fence may come first.
_START = re.compile(r'\s*(?:(?://|#|```).*\n\s*)*(?=\{\s*")')
_KEY = re.compile(r'"([^"\\]{1,200})"\s*:')


def _recognises(head: Head) -> bool:
    if not _START.match(head.text):
        return False
    named = any(map(head.names.meaning, _KEY.findall(head.text, 0, 100_000)[:2000]))
    by_step = re.search(r'\{\s*"\d+"\s*:', head.text)
    return head.path.suffix.lower() in (".json", "") and bool(named or by_step)


def _read(path: Path, known: Known) -> list[RunLog]:
    try:
        with open_log(path) as file:
            whole = _first_object(file.read())
    except (ValueError, RecursionError) as error:
        line = f" in line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"{path.name} is cut off or is not JSON{line}, and cannot be read in part") from None
    table = Table(path.name, known.names, in_order=False, several=True)
    for row in _rows(whole, known):
        table.add(row)
    if not table.count:
        raise NoFiguresError(f"{path.name} holds no figures by step")
    del whole
    return table.logs()


def _first_object(text: str) -> dict[str, Any]:
    start = _START.match(text)
    return json.JSONDecoder().raw_decode(text, start.end() if start else 0)[0]


def _rows(whole: dict[str, Any], known: Known) -> Iterator[Mapping[str, Any]]:
    if _by_step(whole):
        yield from ({"step": step, **flat(row)} for step, row in whole.items() if isinstance(row, dict))
        return
    columns = dict(_columns(whole, "", 3))
    meanings = (known.names.meaning(key) for key, cells in columns.items() if not _of_rows(cells))
    # With a column of steps, the inner keys only number the rows.
    stepped = any(meant and meant.figure == "step" for meant in meanings)
    listed = {key: cells for key, cells in columns.items() if isinstance(cells, list)}
    for key, cells in columns.items():
        if _of_rows(cells):
            yield from (_named(key, flat(row), known) for row in cells if isinstance(row, dict))
        elif isinstance(cells, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in cells):
            yield from ({"step": step, key: value} for step, value in cells)
        else:
            continue
        del listed[key]
    keyed = {key: cells for key, cells in columns.items() if isinstance(cells, dict)}
    for place in dict.fromkeys(place for cells in keyed.values() for place in cells):
        row = {key: cells.get(place) for key, cells in keyed.items()}
        yield row if stepped else {"step": place, **row}
    longest = max(map(len, listed.values()), default=0)
    for at in range(longest):
        row = {key: cells[at] for key, cells in listed.items() if len(cells) == longest}
        yield row if stepped else {"step": at + 1, **row}


def _columns(whole: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, cells in whole.items():
        if (isinstance(cells, list) and cells) or _by_step(cells):
            yield prefix + key, cells
        elif isinstance(cells, dict) and depth:
            yield from _columns(cells, f"{prefix}{key}/", depth - 1)


def _by_step(cells: object) -> bool:
    return (
        isinstance(cells, dict)
        and bool(cells)
        and all(as_step(key) is not None for key, _ in zip(cells, range(5), strict=False))
    )


def _of_rows(cells: Any) -> bool:
    return isinstance(cells, list) and isinstance(cells[0], dict)


def _named(key: str, row: Mapping[str, Any], known: Known) -> Mapping[str, Any]:
    """Rows of `{"step", "value"}` are named by their list, and so are the rows of an evaluation."""
    if "value" in row and known.names.meaning(key):
        return {key if name == "value" else name: cell for name, cell in row.items()}
    return {"split": key, **row}


READER = Reader("json-table", "a JSON table, such as {key: {step: value}}", 42, _recognises, each_file(_read))
