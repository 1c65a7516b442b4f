"""Files of one JSON object a line."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl4llm.diagnose.readers import open_text
from rl4llm.diagnose.table import RunLog


def objects(lines: Iterable[str]) -> Iterator[dict[str, Any] | None]:
    """Each line that is not blank as an object, or None if it is not one."""
    for line in lines:
        if not line.isspace():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            yield row if isinstance(row, dict) else None


def read_objects(path: Path, log: RunLog) -> Iterator[dict[str, Any]]:
    """The whole lines of a file. The others are counted in a note."""
    damaged = 0
    with open_text(path) as file:
        for row in objects(file):
            if row is None:
                damaged += 1
            else:
                yield row
    if damaged:
        log.note(f"Lines of {path.name} left out because they are cut off or are not JSON: {damaged}.")
