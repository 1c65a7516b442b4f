"""A sweep's memory: one JSON file per cell, named by a hash of its options and of the files that it brought.

The file lists what else the cell turned out to depend on, and is reused only while all of that is unchanged.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import output_folder, write_text
from rl4llm.sweep.cell import FORMAT, Cell, Outcome
from rl4llm.sweep.grid import Grid
from rl4llm.sweep.ranking import FIGURES
from rl4llm.usercode.dependencies import changes

EARLIER = "the version of rl4llm"
# Gives the present fingerprints of some dependencies, on each machine that would compute the cells.
Look = Callable[[Sequence[str]], Sequence[Mapping[str, str | None]]]
_NUMBERS = {"rollouts", *(name + end for own in FIGURES.values() for name in own for end in ("", "_stderr"))}


def _is_number(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and abs(value) <= sys.float_info.max)


def _is_row(row: Any) -> bool:
    """Whether all that a ranking reads is there, and is what it should be."""
    if not isinstance(row, dict) or "prompt" not in row or not isinstance(row.get("stderr"), dict | None):
        return False
    return all(map(_is_number, [*map(row.get, _NUMBERS), *(row.get("stderr") or {}).values()]))


class Store:
    def __init__(self, out: Path) -> None:
        self.folder = output_folder(out / "cells")

    def load(self, key: str) -> Outcome | None:
        """None where the file is missing or damaged: the cell is then computed again."""
        stored = self._read(key)
        rows, error = stored.get("rows"), stored.get("error")
        if stored.get("key") != key or not isinstance(rows, list) or not isinstance(error, str | None):
            return None
        whole = all(map(_is_row, rows))
        if not whole or not (error or (rows and rows[-1]["prompt"] == "all")):
            return None
        used = stored.get("dependencies")
        listed = (
            isinstance(used, dict)
            and "rl4llm" in used
            and all(isinstance(each, str) for each in used.values())
        )
        return Outcome(rows, error, used if listed else None)

    def reusable(self, keys: Iterable[str], look: Look) -> tuple[dict[str, Outcome], Counter[str]]:
        """The stored outcomes that still hold, and how many cells used each thing that has changed."""
        stored = {key: found for key in keys if (found := self.load(key)) and not found.error}
        used = {name for each in stored.values() for name in each.dependencies or ()}
        machines, kept, causes = look(sorted(used)) if used else [], {}, Counter[str]()
        for key, outcome in stored.items():
            if outcome.dependencies is None:
                causes[EARLIER] += 1
            elif changed := [each for now in machines for each in changes(outcome.dependencies, now)]:
                causes.update(dict.fromkeys(changed, 1))
            else:
                kept[key] = outcome
        return kept, causes

    def save(self, cell: Cell, outcome: Outcome) -> None:
        self._write(cell.key, {"key": cell.key, **cell.identity, **vars(outcome)})

    def begin(self, grid: Grid, cells: Sequence[Cell]) -> tuple[str, ...]:
        """Record what is about to be run, and name what has changed since the last time."""
        digests = {
            each.written: each.digest for cell in cells for own in cell.attachments.values() for each in own
        }
        now = json.loads(json.dumps({"command": grid.command, **grid.axes}))
        last = self._read("grid")
        self._write("grid", {"version": cells[0].version, "grid": now, "files": digests})
        before, files = last.get("grid"), last.get("files")
        if not isinstance(before, dict) or not isinstance(files, dict):
            return ()
        return (
            *(f"the grid's {key}" for key in now | before if now.get(key) != before.get(key)),
            *(name for name, digest in digests.items() if files.get(name, digest) != digest),
            *([EARLIER] if (last.get("version"), last["format"]) != (cells[0].version, FORMAT) else []),
        )

    def _read(self, name: str) -> Mapping[str, Any]:
        path = self.folder / f"{name}.json"
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
            return {}
        if stored["format"] > FORMAT:
            raise UsageError(
                f"{path} has format {stored['format']}, and this version reads up to format {FORMAT}: "
                "upgrade rl4llm, or choose another --out"
            )
        return stored

    def _write(self, name: str, fields: Mapping[str, Any]) -> None:
        write_text(self.folder / f"{name}.json", json.dumps({"format": FORMAT, **fields}))
