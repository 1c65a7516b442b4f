"""TensorBoard's event files, from any trainer. It needs the `diagnose` extra.

Several files are put in order by the time of their first event. TRL writes its configuration here too.
"""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl4llm.diagnose.columns import CHOSEN
from rl4llm.diagnose.readers import Head, Known, Reader, each_file, optional
from rl4llm.diagnose.results import Configuration
from rl4llm.diagnose.table import RunLog, Table

# A record is its length, a checksum, the event, and a checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), 4


def _recognises(head: Head) -> bool:
    return b"brain.Event:" in head.data or ".tfevents." in head.path.name


def _read(path: Path, known: Known) -> list[RunLog]:
    table = Table(path.name, known.names, in_order=True)
    log, step = table.shared, -1
    row: dict[str, object] = {}
    for event in _events(path, log):
        for value in event.summary.value:
            log.started = log.started or event.wall_time or None
            if value.tag == "args/text_summary":
                with suppress(ValueError, IndexError, RecursionError):
                    settings = json.loads(value.tensor.string_val[0])
                    if isinstance(settings, dict) and "num_generations" in settings:
                        log.configuration = Configuration("trl", settings)
            elif (meant := known.names.meaning(value.tag)) and (
                meant.figure != "step" or meant.rank == CHOSEN
            ):
                if event.step != step or value.tag in row:
                    table.add(row)
                    step, row = event.step, {"step": event.step}
                row[value.tag] = _scalar(value, path)
    table.add(row)
    return table.logs()


def _events(path: Path, log: RunLog) -> Iterator[Any]:
    """Not TensorBoard's loader: that computes each checksum in pure Python, and hides a cut-off end."""
    events = optional("tensorboard.compat.proto.event_pb2", path)
    undecodable = optional("google.protobuf.message", path).DecodeError
    with path.open("rb") as file, suppress(undecodable):
        left = os.fstat(file.fileno()).st_size
        while left >= _HEADER.size:
            length, _ = _HEADER.unpack(file.read(_HEADER.size))
            if not 0 < length <= left - _HEADER.size - _FOOTER:
                break
            yield events.Event.FromString(file.read(length + _FOOTER)[:length])
            left -= _HEADER.size + length + _FOOTER
    if left:
        log.note(f"{path.name} is cut off or damaged {left:,} bytes from its end, and is read up to there.")


def _scalar(value: Any, path: Path) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    with suppress(TypeError, ValueError):
        return float(optional("tensorboard.util.tensor_util", path).make_ndarray(value.tensor).item())
    return None


READER = Reader("tensorboard", "TensorBoard events", 15, _recognises, each_file(_read))
