"""One JSON object of figures a line, as from verl's `file` logger."""

from itertools import islice
from pathlib import Path
from typing import Any

from rl4llm.diagnose.json_lines import objects, read_objects
from rl4llm.diagnose.keys import meaning
from rl4llm.diagnose.readers import Head, Reader, each_file
from rl4llm.diagnose.table import RunLog, step_of

# A line that has one of these is one response, and not a step's mean.
_RESPONSE_KEYS = {"prompt", "completion", "response", "prompt_tokens", "response_tokens"}


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    return row | row["data"] if isinstance(row.get("data"), dict) else row


def _recognises(head: Head) -> bool:
    rows = [_flat(row) for row in islice(objects(head.text.split("\n")), 5) if row]
    rows = [row for row in rows if step_of(row) is not None and not _RESPONSE_KEYS & row.keys()]
    return any(meaning(key) for row in rows for key in row)


def _read(path: Path) -> RunLog:
    log = RunLog()
    for row in map(_flat, read_objects(path, log)):
        if (step := step_of(row)) is not None:
            log.append(step, row)
    return log


READER = Reader(
    "metric-lines", "JSON lines of figures, as from verl's file logger", 40, _recognises, each_file(_read)
)
