"""A transformers `trainer_state.json` under any name, or its `log_history` alone: a JSON list of rows.

Of an output folder's checkpoints the last two are read, since each holds the history before it.
"""

import json
import re
from pathlib import Path

from rl4llm.diagnose.readers import Head, Known, Reader, each_file, flat
from rl4llm.diagnose.table import RunLog, Table
from rl4llm.plumbing.disk import open_log

_START = re.compile(r'"log_history"\s*:\s*\[|\A\s*\[(?=\s*\{\s*")', re.I)
_BETWEEN = re.compile(r"[\s,]*")


def _recognises(head: Head) -> bool:
    """A list of responses is a dump."""
    start = _START.search(head.text)
    return bool(start and ('"' in start[0] or '"output"' not in head.text[:20_000]))


def _read(path: Path, known: Known) -> list[RunLog]:
    """Row by row, so that a file that is cut off is read as far as it goes."""
    with open_log(path) as file:
        text = file.read()
    start = _START.search(text)
    table = Table(path.name, known.names, in_order=False, several=bool(start and '"' not in start[0]))
    decoder, at = json.JSONDecoder(), start.end() if start else len(text)
    while not text.startswith("]", at := _BETWEEN.match(text, at).end()):  # type: ignore[union-attr]
        try:
            row, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            line = text.count("\n", 0, at) + 1
            table.shared.note(
                f"{path.name} is cut off or is not JSON from line {line}, and is read up to there."
            )
            break
        if isinstance(row, dict) and "train_runtime" not in row:
            table.add(flat(row))
    del text, start
    return table.logs()


READER = Reader("trainer-state", "a trainer_state.json, under any name", 10, _recognises, each_file(_read))
