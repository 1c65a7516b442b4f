"""What TRL and verl print, saved or pasted: with colours, prefixes and progress bars."""

import re
from pathlib import Path

from rl4llm.diagnose.printed_dicts import PrintedDicts
from rl4llm.diagnose.readers import Head, Reader, each_file, open_text
from rl4llm.diagnose.table import RunLog
from rl4llm.diagnose.verl_settings import VerlSettings

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RAY_PREFIX = re.compile(r"\(\w+ pid=\d+[^)]*\) ?")
_VERL_ROW = re.compile(r"(?<![a-z_/])step:(\d{1,15}) - (.*)")


def _recognises(head: Head) -> bool:
    """Any text: the first figure may come after megabytes of start-up messages."""
    return "\0" not in head.text[:1000] and head.path.suffix.lower() not in (".py", ".md", ".html", ".ipynb")


def _read(path: Path) -> RunLog:
    log, dicts, settings = RunLog(), PrintedDicts(), VerlSettings()
    last_keys: set[str] = set()
    with open_text(path) as file:
        for raw in file:
            line = _RAY_PREFIX.sub("", _COLOUR.sub("", raw)) if "\x1b" in raw or " pid=" in raw else raw
            if "step:" in line and (row := _VERL_ROW.search(line)):
                pairs = [pair.rpartition(":")[::2] for pair in row[2].split(" - ")]
                if not raw.endswith("\n") and last_keys and pairs[-1][0] not in last_keys:
                    log.note(f"{path.name} is cut off in step {row[1]}, and is read up to there.")
                    pairs.pop()
                last_keys.update(key for key, _ in pairs[-1:])
                log.append(int(row[1]), dict(pairs))
            else:
                settings.take(line)
                dicts.take(line)
    dicts.put_into(log, path.name)
    log.configuration = settings.configuration()
    return log


READER = Reader("console", "a console log of TRL or verl", 50, _recognises, each_file(_read))
