"""A file of prompts and their answers: JSON Lines, or CSV as a spreadsheet saves it."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.networks.text import is_a_chat
from rl4llm.plumbing.tables import Row, read_rows
from rl4llm.tasks.answers import Question

# A number as a column of floats is written, and digits whose comma could mean two things.
_FLOAT = re.compile(r"-?\d+(\.0+|\.\d+[eE][-+]?\d{1,2}|[eE][-+]\d{1,2})")
_COMMA = re.compile(r"-?\d[\d.]*,[\d,.]*\d")
_NUMBER = re.compile(r"-?[\d.,/]*\d([eE][-+]?\d+)?")
# A number in a spreadsheet's display format: an accountant's negative, or thousands set apart.
_FORMATTED = re.compile(r"\([\d.,]*\d\)|[\d.,]*\d-|-?\d{1,3}([\s'’]\d{3})+([.,]\d+)?")
_MINUS = str.maketrans(dict.fromkeys("−‐‑‒–—", "-"))
# What a spreadsheet, in any language, or a data frame leaves where a value could not be computed.
_ERROR = re.compile(
    r"#[^\W\d_][\w/¡¿. ]*[!?]|#[¡¿][\w/]+[!?]|#(N/?[ADV]|NAN|N/?B|GETTING_DATA)"
    r"|#{3,}|Err:\d+|<NA>|(?-i:-?(NaN|nan|NAN)|NaT)",
    re.I,
)


def read_prompts(path: str | Path) -> list[Question]:
    """Each row's prompt, as it stands, and its answer as text. Other columns and empty rows are ignored.

    A number stored as `15.0` or `1.5E+01` is `15`, and one with a typographic minus has a plain one. `1,500`
    is refused, because the comma could mean two things, and so are `NaN` and errors such as `#DIV/0!`. So are
    `(3)`, `3-` and `1 500` in a CSV column of plain numbers.

    Args:
        path: CSV or JSON Lines with the columns prompt and answer.
    """
    rows = read_rows(path, ["prompt", "answer"], parse_float=Decimal)
    found = [Question(_prompt(row), _answer(row), row.place) for row in rows]
    _check_formats(rows, "answer")
    if not found:
        raise UsageError(f"{path} holds no prompts: add a row with a prompt and an answer")
    return found


def read_dataset(path: str | Path, used: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    """Each row's place and cells, for reward functions. A CSV's cells are text, and others keep their types.

    Args:
        path: CSV, JSON Lines or Parquet with a column prompt.
        used: the columns that the rewards name. These and `answer` match in any case, and are tidied and
            checked as `read_prompts` does.
    """
    names = {name.lower(): name for name in ("answer", *used)}
    parquet = Path(path).suffix.lower() == ".parquet"
    rows = _parquet_rows(Path(path)) if parquet else read_rows(path, ["prompt"], list(names))
    found = []
    for row in rows:
        cells = {
            names.get(key, key): _tidied(row, key) if key in names else value
            for key, value in row.cells.items()
        }
        found.append((row.place, cells | {"prompt": _prompt(row)}))
    if not found:
        raise UsageError(f"{path} holds no prompts: add a row with one")
    for column in names:
        _check_formats(rows, column)
    return found


def _parquet_rows(path: Path) -> list[Row]:
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise UsageError(
            f"reading {path} needs pyarrow: pip install pyarrow, or save it as JSON Lines"
        ) from error
    try:
        records = parquet.read_table(path.expanduser()).to_pylist()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({str(error)[:120]}): check that it is Parquet") from error
    return [Row(f"row {index} of {path}", record, True) for index, record in enumerate(records, 1)]


def _prompt(row: Row) -> Any:
    prompt = row.cells.get("prompt")
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        raise UsageError(f"{row.place} has no prompt: fill it in, or remove the row")
    _check_computed(row, "prompt")
    if not isinstance(prompt, str | list):
        raise UsageError(f"{row.place}: the prompt is not text or a list of chat messages: put it in quotes")
    if not row.typed and re.match(r'\s*\[\s*\{\s*"(role|content)"', str(prompt)):
        with suppress(ValueError):
            return chat if is_a_chat(chat := json.loads(str(prompt))) else prompt
    return prompt


def _check_computed(row: Row, column: str) -> None:
    value = row.cells[column]
    if (
        _ERROR.fullmatch(value.strip())
        if isinstance(value, str)
        else isinstance(value, float) and math.isnan(value)
    ):
        raise UsageError(
            f"{row.place}: the {column} is {value!r}, which marks a value that could not be computed: "
            "mend it, or remove the row"
        )


def _tidied(row: Row, column: str) -> Any:
    """A cell that an answer is compared with. Only text changes."""
    _check_computed(row, column)
    if not isinstance(value := row.cells[column], str):
        return value
    value = unicodedata.normalize("NFC", value)
    # Digits that were typed in full width are digits. A superscript or ½ is not.
    plain = unicodedata.normalize("NFKC", value).translate(_MINUS).strip()
    if _NUMBER.fullmatch(plain) and all(each.isdecimal() or not each.isnumeric() for each in value):
        value = plain
    if row.typed:
        return value
    if not (value := value.strip()):
        raise UsageError(f"{row.place} has no {column}: fill it in, or remove the row")
    if _COMMA.fullmatch(value):
        raise UsageError(
            f"{row.place}: the comma in {value!r} could mark decimals or thousands: write it as 1.5 or 1500"
        )
    return _digits(Decimal(value)) if _FLOAT.fullmatch(value) else value


def _check_formats(rows: Sequence[Row], column: str) -> None:
    """Among plain numbers, `(3)` is likely −3 as a spreadsheet shows it, which no response would match."""
    texts = [(row.place, _tidied(row, column)) for row in rows if not row.typed and column in row.cells]
    others = [(place, text) for place, text in texts if not _NUMBER.fullmatch(text)]
    if 0 < len(others) < len(texts) and all(_FORMATTED.fullmatch(text) for _, text in others):
        place, text = others[0]
        raise UsageError(
            f"{place}: the {column} {text!r} looks like a formatted number: write it plainly, as in -3 or "
            "1500.5, or save the file as JSON Lines if this text is meant"
        )


def _digits(number: Decimal) -> str:
    return format(number.normalize(), "f")


def _answer(row: Row) -> str:
    answer = _tidied(row, "answer")
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        raise UsageError(f"{row.place} has no answer: fill it in, or remove the row")
    if isinstance(answer, bool | int):
        return json.dumps(answer)
    if not isinstance(answer, str | Decimal):
        raise UsageError(
            f"{row.place}: the answer {answer!r} is not text or a number: give the one that is right"
        )
    return answer.strip() if isinstance(answer, str) else _digits(answer)
