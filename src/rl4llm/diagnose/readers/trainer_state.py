"""A transformers `trainer_state.json` under any name, or its `log_history` alone."""

import json
import re
from pathlib import Path

from rl4llm.diagnose.readers import Head, Reader, each_file, open_text
from rl4llm.diagnose.table import RunLog, step_of

_START = re.compile(r'"log_history"\s*:\s*\[|\A\s*\[(?=\s*\{\s*")', re.I)
_BETWEEN = re.compile(r"[\s,]*")


def _recognises(head: Head) -> bool:
    return bool(_START.search(head.text)) and "step" in head.text.lower()


def _read(path: Path) -> RunLog:
    """Row by row, so that a file that is cut off is read as far as it goes."""
    with open_text(path) as file:
        text = file.read()
    log, decoder = RunLog(), json.JSONDecoder()
    start = _START.search(text)
    at = start.end() if start else len(text)
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]", at):
            return log
        try:
            row, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            line = text.count("\n", 0, at) + 1
            log.note(f"{path.name} is cut off or is not JSON from line {line}, and is read up to there.")
            return log
        if isinstance(row, dict) and (step := step_of(row)) is not None:
            log.put(step, row)


READER = Reader("trainer-state", "a trainer_state.json under any name", 10, _recognises, each_file(_read))
