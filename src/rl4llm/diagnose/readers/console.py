"""What a run prints: TRL's and OpenRLHF's dicts, verl's lines, or your own `key=value` lines.

Colours and Ray's prefixes are dropped. TRL's steps come from its progress bar; with nothing to give a step,
lines are numbered from 1. Where a log holds several of these kinds, the one with the most rewards is the run.
"""

import re
from pathlib import Path

from rl4llm.diagnose.printed_figures import PrintedDicts, printed_pairs
from rl4llm.diagnose.readers import Head, Known, Reader, each_file
from rl4llm.diagnose.table import NoFiguresError, RunLog, Table
from rl4llm.diagnose.verl_settings import VerlSettings
from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import open_log

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RAY_PREFIX = re.compile(r"\(\w+ pid=\d+[^)]*\) ?")
_VERL_ROW = re.compile(r"(?<![a-z_/])step:(\d{1,15}) - (.*)")
_NOT_LOGS = (".py", ".md", ".html", ".ipynb", ".toml", ".yml", ".cfg", ".ini")


def _recognises(head: Head) -> bool:
    """Any text: the first figure may come after megabytes of start-up messages."""
    return "\0" not in head.text[:1000] and head.path.suffix.lower() not in _NOT_LOGS


def _read(path: Path, known: Known) -> list[RunLog]:
    verl, printed = (Table(path.name, known.names, in_order=True) for _ in range(2))
    pairs = Table(path.name, known.names, in_order=True, several=True)
    dicts, settings = PrintedDicts(known.names), VerlSettings()
    last_keys: set[str] = set()
    with open_log(path) as file:
        for raw in file:
            line = _RAY_PREFIX.sub("", _COLOUR.sub("", raw)) if "\x1b" in raw or " pid=" in raw else raw
            if "step:" in line and (row := _VERL_ROW.search(line)):
                cells = [pair.rpartition(":")[::2] for pair in row[2].split(" - ")]
                if not raw.endswith("\n") and last_keys and cells[-1][0] not in last_keys:
                    verl.shared.note(f"{path.name} is cut off in step {row[1]}, and is read up to there.")
                    cells.pop()
                last_keys.update(key for key, _ in cells[-1:])
                verl.add({"step": row[1], **dict(cells)})
                continue
            settings.take(line)
            if not dicts.take(line) and not verl.count and (found := printed_pairs(line, known.names)):
                pairs.add(found)
    dicts.put_into(printed)
    logs = _the_run([verl, printed, pairs])
    for log in logs:
        log.configuration = settings.configuration()
    return logs


def _the_run(tables: list[Table]) -> list[RunLog]:
    """A trainer's own lines, unless they are a few strays: its progress bar repeats figures as pairs."""
    *trainers, pairs = tables
    found = [table.logs(numbered=True) for table in trainers if table.count]
    best = max(found, key=_size, default=[RunLog()])
    if _size(best)[0] >= 3:
        return best
    try:
        own = pairs.logs(numbered=True)
    except UsageError as error:
        if _size(best)[1] or (isinstance(error, NoFiguresError) and pairs.count < 3):
            return best
        raise
    # A setting that is printed once is no curve.
    stepped = any("step" in log.columns for log in own)
    return own if _size(own) > _size(best) and (stepped or _size(own)[1] >= 3) else best


def _size(logs: list[RunLog]) -> tuple[int, int]:
    """How many rewards, and how many values in the longest curve."""
    rewards = sum(len(log.curves.get("reward", ())) for log in logs)
    return rewards, sum(max(map(len, log.curves.values()), default=0) for log in logs)


READER = Reader(
    "console", "a console log, of a trainer or of key=value lines", 50, _recognises, each_file(_read)
)
