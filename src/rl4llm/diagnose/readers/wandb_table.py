"""TRL's table of completions as W&B keeps it: `media/table/completions_<step>_<hash>.table.json`."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl4llm.diagnose.completions import fill
from rl4llm.diagnose.readers import Head, Known, Reader
from rl4llm.diagnose.table import RunLog

_COLUMNS = re.compile(r'"columns"\s*:\s*\[(?=[^\]]*"prompt")(?=[^\]]*"completion")')


def _recognises(head: Head) -> bool:
    return head.text.lstrip().startswith("{") and bool(_COLUMNS.search(head.text))


def _read(paths: Iterable[Path], known: Known) -> Iterator[RunLog]:
    log = RunLog()
    yield fill(log, _training_rows(paths, log), Known(known.names))


def _training_rows(paths: Iterable[Path], log: RunLog) -> Iterator[dict[str, Any]]:
    """An evaluation logs a second table at its step."""
    seen: set[str] = set()
    for path in paths:
        rows = _rows(path, log)
        fresh = [row for row in rows if "step" not in row or str(row["step"]) not in seen]
        if len(fresh) < len(rows):
            log.note(
                "Where a step has two tables of completions, the second is an evaluation's and is left out."
            )
        seen.update(str(row.get("step")) for row in rows)
        yield from fresh


def _rows(path: Path, log: RunLog) -> list[dict[str, Any]]:
    try:
        table = json.loads(path.read_bytes())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        log.note(f"{path.name} is cut off or damaged, and is left out.")
        return []


READER = Reader("wandb-table", "TRL's completions in a W&B table", 32, _recognises, _read)
