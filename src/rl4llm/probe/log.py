"""The probe's log, `probe.jsonl`: one JSON object a line, only ever appended to.

Each has `"format": 1` and a `kind`: `start`, with `step` and an `environment` of the date, device, driver,
library versions and any ranks; `progress`, with the keys of `Progress`; `measurement`, with those of
`Measurement` and `groups_needed`; or `notice`, with `text`.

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
from rl4llm.exact.figures import from_inner_products
from rl4llm.plumbing.disk import open_log

FORMAT = 1
LOG_NAME = "probe.jsonl"


@dataclass(frozen=True)
class Progress:
    """What the training loop itself reported at a step.

    Attributes:
        step: The optimizer step.
        reward: The mean reward.
        loss: The loss.
        entropy: In nats per response token.
    """

    step: int
    reward: float | None = None
    loss: float | None = None
    entropy: float | None = None


@dataclass(frozen=True)
class Measurement:
    """One step as the probe saw it. None means that a figure could not be measured.

    Write g for one group's gradient, scaled so that the mean over groups is the step's gradient before
    clipping. A logger gets each figure but `step` and `reward` as `probe/NAME`, and `probe/groups_needed`
    too.

    Attributes:
        step: The optimizer step.
        groups: How many groups it has.
        reward: Their mean reward.
        entropy: In nats per response token.
        no_signal_share: The share of groups whose rewards give no gradient: they tie before any KL penalty
            or, in TRL, every response with an advantage is masked.
        grad_variance: The variance of g across groups, summed over the trainable parameters.
        grad_variance_stderr: Its standard error, from three groups on.
        grad_squared_mean: An unbiased estimate of ‖E g‖²: the mean of ⟨gᵢ, gⱼ⟩ over pairs. It can be
            negative.
        grad_squared_mean_stderr: Its standard error, which errs on the high side.
        grad_variance_between: The part of the variance that is between prompts. It can be negative. The split
            needs groups of four or more, with the group's mean or the others' mean as the baseline.
        grad_variance_between_stderr: Its standard error.
        grad_variance_within: The part that is within a prompt.
        grad_variance_within_stderr: Its standard error.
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
        if self.grad_variance is None or self.grad_squared_mean is None:
            return None
        return groups_needed(self.grad_squared_mean, self.grad_variance)

    def metrics(self) -> dict[str, float]:
        """The measured figures under the names that a logger shows."""
        names = [field.name for field in fields(self) if field.name not in ("step", "reward")]
        values = {name: getattr(self, name) for name in [*names, "groups_needed"]}
        return {f"probe/{name}": value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class ProbeLog:
    """A log as far as it goes.

    Attributes:
        environment: The date, device, driver and library versions of its last start.
        progress: The loop's own figures, by step.
        measurements: The probe's, by step.
        notices: What the probe told the user.
        damaged_lines: How many lines were cut off or unreadable.
    """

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


def groups_needed(squared_mean: float, variance: float) -> float | None:
    """One over a group's signal-to-noise ratio, if it has signal. The probe knows no truer gradient."""
    snr = from_inner_products(
        square=squared_mean, along=squared_mean, signal=squared_mean, variance=variance
    )["snr"]
    return 1 / float(snr) if snr > 0 and squared_mean > 0 else None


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
        with open_log(path) as file:
            lines = list(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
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
