"""A verl run's options, from the launch command or the configuration that it printed."""

import re
import shlex
from contextlib import suppress
from typing import Any

import yaml

from rl4llm.diagnose.results import Configuration

_COMMAND = re.compile(r"python[\d.]*\s.*?(?:verl\.trainer|recipe)[\w./]*[./]main_\w+(?:\.py)?\s(.*)", re.S)
_PRINTED = "{'actor_rollout_ref': {"
_LONGEST = 200_000


class VerlSettings:
    """Takes a log's lines in turn. The last launch counts."""

    def __init__(self) -> None:
        self._command = self._printed = ""
        self._depth = 0

    def take(self, line: str) -> None:
        if self._command.rstrip().endswith("\\"):
            self._command = self._command.rstrip()[:-1] + " " + line
        elif "main_" in line and (found := _COMMAND.search(line[:_LONGEST])):
            self._command = found[1]
        elif _PRINTED in line:
            self._printed, self._depth = "", 0
            self._take_printed(line[line.index(_PRINTED) :])
        elif self._depth > 0 and len(self._printed) < _LONGEST and line.lstrip().startswith(("'", '"', "{")):
            self._take_printed(line)

    def _take_printed(self, line: str) -> None:
        self._printed += line
        self._depth += line.count("{") - line.count("}")

    def configuration(self) -> Configuration | None:
        """The command says what the user chose. The printed whole is for a log without one."""
        chosen, whole = self._from_command(), self._from_printed()
        return Configuration("verl", chosen or whole, whole) if chosen or whole else None

    def _from_command(self) -> dict[str, Any]:
        """Of an option that is set twice, the last value counts."""
        with suppress(ValueError):
            pairs = [
                word.split("=", 1) for word in shlex.split(self._command) if re.match(r"\+*\w[\w.]*=", word)
            ]
            return {name.lstrip("+"): _value(value) for name, value in pairs}
        return {}

    def _from_printed(self) -> dict[str, Any]:
        """Python's print of a dict is YAML, once None is null and long strings are joined again."""
        text = re.sub(r"(?<=[ \[])None(?=[,}\]])", "null", re.sub(r"""(['"])\n\s*\1""", "", self._printed))
        settings = _value(text) if text else {}
        return settings if isinstance(settings, dict) else {}


def _value(text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
    return value if isinstance(value, bool | int | float | str | list | dict | None) else text
