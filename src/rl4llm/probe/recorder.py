"""What both probes share: when to measure, what to write down of a step and the machine, and how to fail."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rl4llm.errors import whole
from rl4llm.probe.failure import AllStopError, CannotMeasureError, cause_of, logger
from rl4llm.probe.gradients import GradientMoments
from rl4llm.probe.log import Measurement, Progress, append_record, finite_or_none
from rl4llm.probe.ranks import Ranks


def describe_environment(model: nn.Module) -> dict[str, str]:
    """The date, device and driver, and the versions of the training libraries in use."""
    device = next((p.device for p in model.parameters() if p.requires_grad), torch.device("cpu"))
    environment = {"date": datetime.now(UTC).isoformat(timespec="seconds")}
    if device.type == "cuda":
        environment |= {"device": torch.cuda.get_device_name(device), "driver": _gpu_driver()}
    elif device.type == "cpu":
        environment |= {"device": f"CPU ({platform.machine()})", "driver": "none"}
    else:
        environment |= {"device": str(device), "driver": platform.platform()}
    for name in ("torch", "transformers", "trl", "peft"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            environment[name] = str(version)
    return environment


def _gpu_driver() -> str:
    """Torch knows only the toolkit that it was built with, so the driver is asked directly."""
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return f"{answer.stdout.split()[0]} ({toolkit})"
    except (OSError, subprocess.SubprocessError, IndexError):
        return f"unknown ({toolkit})"


# A measurement costs up to twice a step's own forward and backward passes.
DEFAULT_EVERY = 50


class Recorder:
    """The schedule, the log file and the notices of one run. Only the first rank writes and speaks."""

    def __init__(self, run_dir: str | os.PathLike[str] | None, every: int) -> None:
        self.measurements: list[Measurement] = []
        self.stopped = False
        self._run_dir = None if run_dir is None else Path(run_dir).expanduser()
        self._every = whole("every", every, 1)
        self._next_step = 0
        self._said: set[str] = set()
        self._unshared: str | None = None
        self.ranks = Ranks()

    def start(self, model: nn.Module, steps_done: int) -> None:
        """Open a run, or resume one after `steps_done` steps."""
        self.measurements = [m for m in self.measurements if m.step <= steps_done]
        self._next_step = 0
        self.stopped, self._unshared = False, None
        self.ranks = Ranks(f"every {self._every} from {steps_done}")
        if self.ranks.rank == 0:
            ranks = {"ranks": str(self.ranks.size)} if self.ranks.size > 1 else {}
            self._write("start", {"step": steps_done, "environment": describe_environment(model) | ranks})

    def due(self, step: int) -> bool:
        """True at the first step, and from each multiple of `every` until a step is measured."""
        return not self.stopped and step >= self._next_step

    def record_progress(self, step: int, figures: Mapping[str, object]) -> None:
        """Note the loop's own reward, loss and entropy."""
        kept = {name: finite_or_none(figures.get(name)) for name in ("reward", "loss", "entropy")}
        if any(value is not None for value in kept.values()):
            self._write("progress", asdict(Progress(step, **kept)))

    def record(
        self, measurement: Measurement, moments: GradientMoments | None, overlaps: Sequence[float] | None
    ) -> Measurement:
        """Complete a measurement with the gradient's figures, where they mean something."""
        self._next_step = (measurement.step // self._every + 1) * self._every
        if moments is not None and not moments.finite:
            self.say("a gradient was not finite; such steps are logged without gradient figures")
        elif moments is not None:
            variance, variance_stderr = moments.variance()
            squared_mean, squared_mean_stderr = moments.squared_mean()
            split: dict[str, Any] = {}
            if overlaps is not None and None not in map(finite_or_none, overlaps):
                split = moments.split(overlaps)
            measurement = replace(
                measurement,
                grad_variance=variance,
                grad_variance_stderr=variance_stderr,
                grad_squared_mean=squared_mean,
                grad_squared_mean_stderr=squared_mean_stderr,
                **split,
            )
        self.measurements.append(measurement)
        record = asdict(measurement) | {"groups_needed": measurement.groups_needed}
        self._write("measurement", record)
        return measurement

    def say(self, text: str) -> None:
        """Tell the user once. This is logging, since a warning can be set to raise."""
        if text not in self._said and self.ranks.rank == 0:
            self._said.add(text)
            logger.warning("rl4llm probe: %s", text)
            self._write("notice", {"text": text})

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn any failure into one notice and an end to measuring, so that training goes on.

        A rank that stopped alone would leave the others waiting, so it tells them at the next `together`.
        """
        try:
            yield
        except Exception as error:
            if self.ranks.size > 1 and not isinstance(error, AllStopError):
                self._unshared = self._unshared or cause_of(error)
            elif not self.stopped:
                self.stopped = True
                self.say(f"not measuring, and training goes on: {cause_of(error)}")

    @contextmanager
    def together(self, model: nn.Module) -> Iterator[None]:
        """Inside `guard`, a block that every rank enters."""
        with self.ranks.together(model):
            if self._unshared is not None:
                raise CannotMeasureError(self._unshared)
            yield

    def _write(self, kind: str, record: Mapping[str, object]) -> None:
        if self._run_dir is None or self.ranks.rank:
            return
        try:
            append_record(self._run_dir, kind, record)
        except OSError as error:
            run_dir, self._run_dir = self._run_dir, None
            self.say(f"cannot write to {run_dir} ({error.strerror}); no more is saved there")
