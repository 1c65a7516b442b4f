"""A file of prompts and their answers: JSON Lines, or CSV as a spreadsheet saves it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import read_text
from rl4llm.tasks.answers import Question

_COLUMNS = ("prompt", "answer")
# A number as a column of floats is written, and digits whose comma could mean two things.
_FLOAT = re.compile(r"-?\d+(\.0+|\.\d+[eE][-+]?\d{1,2}|[eE][-+]\d{1,2})")
_COMMA = re.compile(r"-?\d[\d.]*,[\d,.]*\d")


def read_prompts(path: str | Path) -> list[Question]:
    """Each row's prompt, as it stands, and its answer as text. Other columns and empty rows are ignored."""
    path = Path(path).expanduser()
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise UsageError(f"{path} is not a text file: save it as CSV, or as JSON Lines")
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith("{")
    found = [_question(*row) for row in (_json_rows if is_json else _csv_rows)(text, path)]
    if not found:
        raise UsageError(f"{path} holds no prompts: add a row with a prompt and an answer")
    return found


def _question(place: str, prompt: Any, answer: Any) -> Question:
    for name, value in zip(_COLUMNS, (prompt, answer), strict=True):
        if value is None or (isinstance(value, str) and not value.strip()):
            raise UsageError(f"{place} has no {name}: fill it in, or remove the row")
    if not isinstance(prompt, str | list):
        raise UsageError(f"{place}: the prompt is not text or a list of chat messages: put it in quotes")
    if isinstance(answer, bool | int):
        answer = json.dumps(answer)
    elif isinstance(answer, Decimal):
        answer = format(answer.normalize(), "f")
    if not isinstance(answer, str):
        raise UsageError(
            f"{place}: the answer {answer!r} is not text or a number: give the one that is right"
        )
    # Digits that were typed in full width are digits.
    plain = unicodedata.normalize("NFKC", answer)
    return Question(prompt, (plain if answer.strip().isdecimal() else answer).strip(), place)


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, Any, Any]]:
    decoder, end = json.JSONDecoder(parse_float=Decimal), 0
    while start := re.compile(r"\S").search(text, end):
        place = f"line {text.count(chr(10), 0, start.start()) + 1} of {path}"
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UsageError(
                f"line {error.lineno} of {path} is not JSON ({error.msg}): "
                'write each line as {"prompt": "7+8=", "answer": "15"}'
            ) from None
        for index, record in enumerate(value if isinstance(value, list) else [value], 1):
            where = f"record {index} in {place}" if isinstance(value, list) else place
            named = {_name(key): each for key, each in record.items()} if isinstance(record, dict) else {}
            if missing := [name for name in _COLUMNS if name not in named]:
                raise UsageError(f'{where} has no "{missing[0]}": give each line a "prompt" and an "answer"')
            yield where, named["prompt"], named["answer"]


def _name(cell: str) -> str:
    return cell.strip().lower()


def _csv_rows(text: str, path: Path) -> Iterator[tuple[str, Any, Any]]:
    lines = io.StringIO(text).readlines()
    first, separator, header = _header(lines, path)
    # Only a file that pads its header pads its cells. In any other, a prompt's spaces are its own.
    padded = any(cell != cell.strip() for cell in next(csv.reader(lines[first:], delimiter=separator)))
    reader = csv.reader(lines[first + 1 :], delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        place = f"line {first + reader.line_num + 2} of {path}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UsageError(f"{place} is not CSV ({error}): check its quotation marks") from None
        if not "".join(cells).strip() or list(map(_name, cells)) == header:
            continue
        if "".join(cells[len(header) :]).strip():
            raise UsageError(f"{place} has more cells than the header: put text with {separator!r} in quotes")
        prompt, answer = ((cells + [""] * len(header))[header.index(name)] for name in _COLUMNS)
        if _COMMA.fullmatch(answer.strip()):
            raise UsageError(
                f"{place}: the comma in {answer!r} could mark decimals or thousands: write it as 1.5 or 1500"
            )
        if _name(prompt) in ("total", "totals", "grand total"):
            raise UsageError(f"{place} is a row of totals, not a question: remove it")
        number = _FLOAT.fullmatch(answer.strip())
        yield place, prompt.strip() if padded else prompt, Decimal(number[0]) if number else answer


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names both columns, its separator and its names. A title may come before it."""
    for index, line in enumerate(lines):
        for separator in ",;\t|":
            names = list(
                map(_name, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)))
            )
            if all(name in names for name in _COLUMNS):
                if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise UsageError(f"{path} has two columns named {twice[0]}: rename one")
                return index, separator, names
    raise UsageError(
        f"{path} has no header with the columns prompt and answer: add one, or rename the columns"
    )
