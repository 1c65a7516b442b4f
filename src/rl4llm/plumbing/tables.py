"""Users' tables: CSV and TSV as spreadsheets save them, JSON and JSON Lines.

`read_rows` gives a whole table as rows of named cells. Under it, `Sheet` finds the header of a delimited text
and walks its rows, and `Numbers` reads its cells with the file's own decimal mark.
"""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import read_text

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".arrow")
TOTALS = ("total", "totals", "grand total")

_EMPTY = {"", "-", "–", "—", "na", "n/a", "#n/a", "null", "none", "undefined", "<na>"}
_PLAIN = re.compile(r"[-+(]?[\d.,]+(e[-+]?\d+)?[%)]?", re.I)
# 1,234 is either a thousand or one.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})+")
_TIDIED = str.maketrans({"−": "-", "'": None, "’": None, " ": None, "\xa0": None, "\u202f": None})


class Row(NamedTuple):
    """One record of a table.

    Attributes:
        place: Where it stands, for a message: "line 3 of prompts.csv".
        cells: Its values by column. Those of a CSV are all text.
        typed: Whether it came from JSON, so that a value's type is the user's own.
    """

    place: str
    cells: dict[str, Any]
    typed: bool


def read_rows(
    path: str | Path,
    needed: Sequence[str],
    optional: Sequence[str] = (),
    *,
    parse_float: Callable[[str], Any] = float,
) -> list[Row]:
    """Every row of a table that is not empty.

    Args:
        path: CSV with commas, semicolons, tabs or bars, perhaps under a title; JSON Lines; or a JSON list.
        needed: The columns that it must have, in lower case. The file may spell them in any case.
        optional: Further columns to match in any case. All others keep their own names.
        parse_float: Makes JSON's numbers with a point, such as `Decimal` to keep their digits.

    Returns:
        The rows in order, perhaps none.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in _NOT_TEXT:
        raise UsageError(f"{path} is not a text file: save it as CSV, or as JSON Lines")
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return list(_json_rows(text, path, needed, optional, parse_float))
    return list(_sheet_rows(text, path, needed, optional))


def _json_rows(
    text: str, path: Path, needed: Sequence[str], optional: Sequence[str], parse_float: Callable[[str], Any]
) -> Iterator[Row]:
    decoder, visible = json.JSONDecoder(parse_float=parse_float), re.compile(r"\S")
    line, counted, end = 1, 0, 0
    while start := visible.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            example = json.dumps(dict.fromkeys(needed, "..."))
            raise UsageError(
                f"line {error.lineno} of {path} is not JSON ({error.msg}): write each line as {example}"
            ) from None
        except RecursionError:
            raise UsageError(f"line {line} of {path} is nested too deeply to be a row") from None
        for index, record in enumerate(value if isinstance(value, list) else [value], 1):
            place = (f"record {index} in " if isinstance(value, list) else "") + f"line {line} of {path}"
            record = record if isinstance(record, dict) else {}
            cells = dict(zip(_names(record, {*needed, *optional}, place), record.values(), strict=True))
            if missing := [name for name in needed if name not in cells]:
                has = f" (it has {', '.join(cells)})" if cells else ""
                raise UsageError(f'{place} has no "{missing[0]}"{has}: add one, or rename the key')
            yield Row(place, cells, True)


def _sheet_rows(text: str, path: Path, needed: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    sheet = find_sheet(text, str(path), lambda titles: set(needed) <= {title.lower() for title in titles})
    if sheet is None:
        columns = f"column{'s' * (len(needed) > 1)} {' and '.join(needed)}"
        raise UsageError(f"{path} has no header with the {columns}: add one, or rename the columns")
    names = _names(sheet.titles, {*needed, *optional}, str(path))
    for line, cells in sheet.rows():
        place = f"line {line} of {path}"
        named = {name: cell for name, cell in zip(names, cells, strict=True) if name}
        if any(cell.strip().lower() in TOTALS for cell in (cells[0], *(named[name] for name in needed[:1]))):
            raise UsageError(f"{place} is a row of totals: remove it")
        yield Row(place, named, False)


def _names(titles: Iterable[str], known: set[str], place: str) -> list[str]:
    names = [title.strip().lower() if title.strip().lower() in known else title.strip() for title in titles]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{place} has two columns named {twice[0]}: rename one")
    return names


@dataclass(frozen=True)
class Sheet:
    """A delimited text whose header has been found.

    Attributes:
        text: The whole file.
        name: The file, for messages.
        header_line: The header's line, from 1.
        separator: What stands between cells.
        titles: The header's cells, without spaces around them.
        padded: Whether the header has such spaces. Only then are those around other cells dropped too.
    """

    text: str
    name: str
    header_line: int
    separator: str
    titles: tuple[str, ...]
    padded: bool

    def rows(self, cut_off: Callable[[int], None] | None = None) -> Iterator[tuple[int, list[str]]]:
        """Each row that is neither empty nor the header again.

        Args:
            cut_off: For a file that may still be being written. It is called with the line of a last row that
                stops short, which is then left out.

        Yields:
            The row's first line, and its cells, as many as there are titles.
        """
        csv.field_size_limit(2**30)
        width, lines = len(self.titles), self.text.count("\n") + 1
        header = [title.lower() for title in self.titles]
        source = islice(_lines(self.text), self.header_line, None)
        reader = csv.reader(source, delimiter=self.separator, skipinitialspace=self.padded, strict=True)
        while True:
            line = self.header_line + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if cut_off and "unexpected end" in str(error):
                    cut_off(line)
                    return
                raise UsageError(
                    f"line {line} of {self.name} is not CSV ({error}): check its quotation marks"
                ) from None
            if cells is None:
                return
            if "".join(cells[width:]).strip():
                raise UsageError(
                    f"line {line} of {self.name} has more cells than the header, {len(cells)} cells under "
                    f"{width} titles: put quotes around each cell that holds a {self.separator!r}"
                )
            if not "".join(cells).strip():
                continue
            if cut_off and len(cells) < width and self.header_line + reader.line_num == lines:
                cut_off(line)
                return
            cells = (cells + [""] * width)[:width] if len(cells) != width else cells
            if cells[0].strip().lower() != header[0] or [cell.strip().lower() for cell in cells] != header:
                yield line, [cell.strip() for cell in cells] if self.padded else cells


def find_sheet(text: str, name: str, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """The first line, and the separator, that make a header. A title or empty rows may come before it.

    Args:
        text: The file, or its start.
        name: The file, for messages.
        is_header: Takes a line's cells, without spaces around them.

    Returns:
        None if no line among the first 50 is a header.
    """
    for number, line in enumerate(islice(_lines(text), _TITLE_LINES), 1):
        line = line[:100_000].rstrip("\n")
        # A single column has no separator to show, so its file's name decides.
        for separator in sorted(_SEPARATORS, key=lambda each: each != "\t" or not name.endswith(".tsv")):
            csv.field_size_limit(2**30)
            titles = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            titles = [title.strip() for title in titles]
            if is_header(titles):
                padded = any(cell != cell.strip() for cell in next(csv.reader([line], delimiter=separator)))
                return Sheet(text, name, number, separator, tuple(titles), padded)
    return None


def _lines(text: str) -> Iterator[str]:
    """Not `splitlines`, which copies the text and also splits at form feeds."""
    return (found[0] for found in _LINE.finditer(text))


class Numbers:
    """Reads a sheet's numbers, once its cells have shown whether the decimal mark is a point or a comma.

    Args:
        sheet: The file.
        cells: The line and the text of each cell that may hold a number.
    """

    def __init__(self, sheet: Sheet, cells: Iterable[tuple[int, str]]) -> None:
        marks: dict[str, tuple[int, str]] = {}
        doubtful: dict[str, tuple[int, str]] = {}
        for line, cell in cells:
            if "," not in cell and ("." not in cell or ("." in marks and cell.count(".") == 1)):
                continue
            if _PLAIN.fullmatch(text := cell.translate(_TIDIED)):
                mark = text[max(text.rfind(","), text.rfind("."))]
                if _GROUPED.fullmatch(text):
                    mark = "," if mark == "." else "."
                (doubtful if _EITHER.fullmatch(text) else marks).setdefault(mark, (line, cell))
        if len(marks) == 2:
            raise UsageError(
                f"{sheet.name} mixes decimal points and commas ({cell_at(*marks['.'])} and "
                f"{cell_at(*marks[','])}): save it with one of them"
            )
        if not marks and "," in doubtful and sheet.separator != ";":
            raise UsageError(
                f"{cell_at(*doubtful[','])} of {sheet.name} could hold a decimal comma or a thousands "
                "separator: save the file with decimal points and no separators"
            )
        self._comma = "," in (marks or doubtful)

    def read(self, cell: str) -> float | None:
        """A cell such as `0,5`, `−3`, `(3)`, `1 200` or `50%`.

        Args:
            cell: Its text. One that is no number raises `ValueError`.

        Returns:
            The number, or None for a cell that is empty or says so, as `N/A` does.
        """
        if not self._comma and cell[-1:].isdigit() and cell.replace(".", "", 1).isdecimal():
            return float(cell)
        text = unicodedata.normalize("NFKC", cell).strip().translate(_TIDIED).lower()
        if text in _EMPTY:
            return None
        text = text.replace(".", "").replace(",", ".") if self._comma else text.replace(",", "")
        if text.startswith("(") and text.endswith(")"):
            text = f"-{text[1:-1]}"
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def cell_at(line: int, cell: str) -> str:
    """A cell as a message names it."""
    return f"{cell.strip()[:40]!r} in line {line}"
