"""TRL's `completions/completions_<step>.parquet`, from `log_completions=True`. It needs the `diagnose` extra.

An evaluation writes over the file of its step, so such steps are left out. A file cannot be read without its
end.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rl4llm.diagnose.completions import fill
from rl4llm.diagnose.readers import Head, Known, Reader, optional
from rl4llm.diagnose.table import RunLog

_BATCH_ROWS = 1024


def _recognises(head: Head) -> bool:
    return head.data.startswith(b"PAR1")


def _read(paths: Iterable[Path], known: Known) -> Iterator[RunLog]:
    log = RunLog()
    yield fill(log, (row for path in paths for row in _rows(path, log)), known)


def _rows(path: Path, log: RunLog) -> Iterator[dict[str, Any]]:
    arrow, parquet = optional("pyarrow", path), optional("pyarrow.parquet", path)
    named = {"step": digits[-1]} if (digits := re.findall(r"\d+", path.stem)) else {}
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            schema = file.schema_arrow
            if not {"prompt", "completion"} <= set(schema.names):
                log.note(f"{path.name} is left out: it has no columns named prompt and completion.")
                return
            numeric = (arrow.types.is_floating, arrow.types.is_integer, arrow.types.is_boolean)
            numbers = [each.name for each in schema if any(test(each.type) for test in numeric)]
            wanted = list(dict.fromkeys(["prompt", "completion", *numbers]))
            for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
                yield from (named | row for row in batch.to_pylist())
    except (arrow.ArrowException, OSError):
        log.note(f"{path.name} is cut off or damaged, and a parquet file cannot be read without its end.")


READER = Reader("trl-completions", "TRL's completions in parquet", 30, _recognises, _read, late=True)
