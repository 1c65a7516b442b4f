"""Rows and numbers as spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice, tee
from pathlib import Path

from rl4llm.diagnose.readers import open_text
from rl4llm.diagnose.table import RunLog
from rl4llm.errors import UsageError

_EMPTY = {"", "-", "–", "—", "na", "n/a", "#n/a", "null", "none", "undefined", "<na>"}
_PLAIN = re.compile(r"[-+(]?[\d.,]+(e[-+]?\d+)?[%)]?", re.I)
# 1,234 is either a thousand or one.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})+")
_TIDIED = str.maketrans({"−": "-", "'": None, "’": None, " ": None, "\xa0": None, "\u202f": None})


def whole_rows(path: Path, separator: str, skipped: int, log: RunLog) -> Iterator[tuple[int, list[str]]]:
    """The header and each row that is not empty, with its line. All are as wide as the header."""
    csv.field_size_limit(2**30)
    width = 0
    with open_text(path) as file:
        lines, raw = tee(islice(file, skipped, None))
        read = 0
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        for row in reader:
            line, width = skipped + reader.line_num, width or len(row)
            text, read = "".join(islice(raw, reader.line_num - read)), reader.line_num
            if any(cell.strip() for cell in row[width:]):
                raise UsageError(
                    f"line {line} of {path.name} has {len(row)} cells under {width} titles: "
                    f"put quotes around each cell that holds a {separator!r}"
                )
            if not text.endswith("\n") and (len(row) < width or text.count('"') % 2):
                log.note(f"{path.name} is cut off in line {line}, which is left out.")
            elif any(cell.strip() for cell in row):
                yield line, row + [""] * (width - len(row))


class Numbers:
    """Reads a file's numbers, once its cells have shown whether the decimal mark is a point or a comma."""

    def __init__(self, path: Path, separator: str, cells: Iterable[tuple[int, str]]) -> None:
        self._name = path.name
        marks: dict[str, tuple[int, str]] = {}
        doubtful: dict[str, tuple[int, str]] = {}
        for line, cell in cells:
            text = cell.translate(_TIDIED)
            if ("," in text or "." in text) and _PLAIN.fullmatch(text):
                mark = text[max(text.rfind(","), text.rfind("."))]
                if _GROUPED.fullmatch(text):
                    mark = "," if mark == "." else "."
                (doubtful if _EITHER.fullmatch(text) else marks).setdefault(mark, (line, cell))
        if len(marks) == 2:
            raise UsageError(
                f"{path.name} mixes decimal points and commas ({self._shown(*marks['.'])} and "
                f"{self._shown(*marks[','])}): save it with one of them"
            )
        if not marks and "," in doubtful and separator != ";":
            raise UsageError(
                f"{self._shown(*doubtful[','])} of {path.name} could hold a decimal comma or a thousands "
                "separator: save the file with decimal points and no separators"
            )
        self._comma = "," in (marks or doubtful)

    @staticmethod
    def _shown(line: int, cell: str) -> str:
        return f"{cell.strip()[:40]!r} in line {line}"

    def read(self, line: int, cell: str, log: RunLog) -> float | None:
        """None for an empty cell, and for one that is no number, which gets a note."""
        text = cell.strip().translate(_TIDIED).lower()
        if text in _EMPTY:
            return None
        text = text.replace(".", "").replace(",", ".") if self._comma else text.replace(",", "")
        if text.startswith("(") and text.endswith(")"):
            text = f"-{text[1:-1]}"
        try:
            return float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            log.note(f"{self._shown(line, cell)} of {self._name} is not a number, and is left out.")
            return None
