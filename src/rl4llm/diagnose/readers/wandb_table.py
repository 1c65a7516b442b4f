"""TRL's table of completions as W&B keeps it: `media/table/completions_<step>_<hash>.table.json`."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl4llm.diagnose.completions import fill
from rl4llm.diagnose.readers import Head, Reader
from rl4llm.diagnose.table import RunLog

_COLUMNS = re.compile(r'"columns"\s*:\s*\[(?=[^\]]*"prompt")(?=[^\]]*"completion")')


def _recognises(head: Head) -> bool:
    return head.text.lstrip().startswith("{") and bool(_COLUMNS.search(head.text))


def _read(paths: Iterable[Path]) -> Iterator[RunLog]:
    log = RunLog()
    yield fill(log, (row for path in paths for row in _rows(path, log)))


def _rows(path: Path, log: RunLog) -> list[dict[str, Any]]:
    try:
        table = json.loads(path.read_bytes())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        log.note(f"{path.name} is cut off or damaged, and is left out.")
        return []


READER = Reader("wandb-table", "TRL's completions in a W&B table", 32, _recognises, _read)
