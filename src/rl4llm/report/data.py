"""JSON and CSV."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.plumbing.disk import write_text

FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def plain(value: Any) -> Any:
    """`value` in JSON's types. A float that is not finite becomes None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(**fields: Any) -> str:
    """`{"format": 1, ...}`."""
    return json.dumps(plain({"format": FORMAT, **fields}), indent=1, allow_nan=False)


def flatten(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys joined with an underscore, as in `stderr_scale`."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        flat |= flatten(value, f"{prefix}{key}_") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = json.dumps(value)
    # A spreadsheet would run such text as a formula; the apostrophe keeps it text.
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], version: int = FORMAT) -> Path:
    """One line per row, with a `format` column first and an empty cell for None."""
    flat = [flatten(plain({"format": version, **row})) for row in rows]
    columns = list(dict.fromkeys(key for row in flat for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in flat)
    return write_text(path, text.getvalue())
