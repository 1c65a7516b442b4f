"""The probe's log, `probe.jsonl`: one JSON object a line, only ever appended to.

A run may be killed mid-line or resumed from a checkpoint, so the reader keeps every line that is
whole and lets each `start` line supersede the steps that it is about to repeat.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from rl4llm.errors import UsageError

FORMAT = 1
LOG_NAME = "probe.jsonl"


@dataclass(frozen=True)
class Progress:
    """What the training loop itself reported at a step."""

    step: int
    reward: float | None = None
    loss: float | None = None
    entropy: float | None = None


@dataclass(frozen=True)
class Measurement:
    """One step as the probe saw it. None means that a figure could not be measured.

    A group's gradient is scaled so that the mean over groups is the step's gradient before
    clipping. `grad_variance` is the trace of its covariance, and `grad_squared_mean` an unbiased
    estimate of its mean's squared norm, which is therefore sometimes negative. The variance is the sum
    of `grad_variance_between` prompts, which can be negative too, and `grad_variance_within` one.
    """

    step: int
    groups: int | None = None
    reward: float | None = None
    entropy: float | None = None
    no_signal_share: float | None = None
    grad_variance: float | None = None
    grad_variance_stderr: float | None = None
    grad_squared_mean: float | None = None
    grad_squared_mean_stderr: float | None = None
    grad_variance_between: float | None = None
    grad_variance_between_stderr: float | None = None
    grad_variance_within: float | None = None
    grad_variance_within_stderr: float | None = None

    @property
    def groups_needed(self) -> float | None:
        """How many groups a step needs before its signal equals its noise, if signal was seen."""
        if self.grad_variance is None or not self.grad_squared_mean or self.grad_squared_mean < 0:
            return None
        return self.grad_variance / self.grad_squared_mean

    def metrics(self) -> dict[str, float]:
        """The measured figures under the names that a logger shows."""
        names = [field.name for field in fields(self) if field.name not in ("step", "reward")]
        values = {name: getattr(self, name) for name in [*names, "groups_needed"]}
        return {f"probe/{name}": value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class ProbeLog:
    """A log as far as it goes. `environment` holds the date, device and driver of its last start."""

    environment: Mapping[str, str]
    progress: tuple[Progress, ...]
    measurements: tuple[Measurement, ...]
    notices: tuple[str, ...]
    damaged_lines: int

    def series(self, name: str) -> dict[int, float]:
        """One figure by step: the loop's own where it reported any, and otherwise the probe's."""
        for rows in (self.progress, self.measurements):
            found = {row.step: value for row in rows if (value := getattr(row, name, None)) is not None}
            if found:
                return found
        return {}


def append_record(run_dir: Path, kind: str, record: Mapping[str, object]) -> None:
    """Add one line, after ending any line that a killed run left open."""
    run_dir.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"format": FORMAT, "kind": kind, **record}, allow_nan=False)
    with (run_dir / LOG_NAME).open("a+b") as file:
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                line = "\n" + line
        file.write(f"{line}\n".encode())


def read_probe_log(path: Path) -> ProbeLog:
    """Read a `probe.jsonl`, counting the lines that are cut off or otherwise unreadable."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    # Not `read_text`, which refuses a whole file for the zero bytes that a crash can leave at its end.
    lines = data.decode(json.detect_encoding(data), errors="replace").replace("\r", "\n").split("\n")
    environment: dict[str, str] = {}
    progress: dict[int, Progress] = {}
    measurements: dict[int, Measurement] = {}
    notices: list[str] = []
    damaged = 0
    for line in filter(str.strip, lines):
        try:
            record = _parse(line, path)
            if record["kind"] == "start":
                resumed_at = _step(record)
                environment = {key: str(value) for key, value in record["environment"].items()}
                progress = {s: row for s, row in progress.items() if s <= resumed_at}
                measurements = {s: row for s, row in measurements.items() if s <= resumed_at}
                notices = notices if resumed_at else []
            elif record["kind"] == "progress":
                progress[_step(record)] = _row(Progress, record)
            elif record["kind"] == "measurement":
                measurements[_step(record)] = _row(Measurement, record)
            elif record["kind"] == "notice":
                notices.append(str(record["text"]))
            else:
                damaged += 1
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            damaged += 1
    return ProbeLog(
        environment,
        tuple(progress[step] for step in sorted(progress)),
        tuple(measurements[step] for step in sorted(measurements)),
        tuple(dict.fromkeys(notices)),
        damaged,
    )


def finite_or_none(value: Any) -> float | None:
    """A figure as it is stored: JSON has no NaN, and a figure that overflowed says nothing."""
    if value is None:
        return None
    number = float(value)
    return number if abs(number) < 1e150 else None


def _parse(line: str, path: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(line)
    if record["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {record['format']!r}, and this version reads format {FORMAT}: upgrade rl4llm"
        )
    return record


def _step(record: Mapping[str, Any]) -> int:
    step = record["step"]
    if not 0 <= step < 2**53 or step != int(step):
        raise ValueError(f"not a step: {step!r}")
    return int(step)


_Row = TypeVar("_Row", Progress, Measurement)


def _row(kind: type[_Row], record: Mapping[str, Any]) -> _Row:
    values: dict[str, Any] = {f.name: finite_or_none(record.get(f.name)) for f in fields(kind)}
    if values.get("groups") is not None:
        values["groups"] = int(values["groups"])
    return kind(**values | {"step": _step(record)})
