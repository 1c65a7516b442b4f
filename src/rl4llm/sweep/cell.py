"""One call of `compare`, `train` or `fixed_point`: what a worker is sent, and what it sends back."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import rl4llm
from rl4llm.errors import Rl4llmError
from rl4llm.options import arguments
from rl4llm.report.data import plain
from rl4llm.sweep.attachments import Attachment, Unpacked, unpacked
from rl4llm.sweep.grid import SET
from rl4llm.usercode.loading import describe

# Of a stored cell. Those of format 1 count no rollouts, and so stand in for none of these.
FORMAT = 2


@dataclass(frozen=True)
class Cell:
    """`options` has one value of each axis that matters to this estimator."""

    command: str
    options: Mapping[str, Any]
    attachments: Mapping[str, Sequence[Attachment]]
    version: str = field(default_factory=lambda: rl4llm.__version__)

    @property
    def identity(self) -> dict[str, Any]:
        """All that the result depends on."""
        files = {key: [each.digest for each in own] for key, own in self.attachments.items()}
        return {
            "format": FORMAT,
            "version": self.version,
            "command": self.command,
            "options": dict(self.options),
            "files": files,
        }

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Outcome:
    """The rows of the command's JSON, or why there are none."""

    rows: Sequence[Mapping[str, Any]] = ()
    error: str | None = None


CRASHED = Outcome(
    error="its worker died each time it ran: look for a crash in your code, or too little memory"
)


def run_cell(cell: Cell) -> Outcome:
    if cell.version != rl4llm.__version__:
        return Outcome(error=f"its worker has rl4llm {rl4llm.__version__}: install {cell.version} there")
    with unpacked(cell.attachments) as here:
        try:
            rows = _rows(cell.command, {key: here.moved(key, value) for key, value in cell.options.items()})
        except (Exception, SystemExit) as error:
            return Outcome(error=explain(error, here))
    return Outcome(
        [
            {key: here.restored(value) if isinstance(value, str) else value for key, value in row.items()}
            for row in plain(rows)
        ]
    )


def explain(error: BaseException, here: Unpacked) -> str:
    message = here.restored(str(error) if isinstance(error, Rl4llmError) else describe(error))
    unsent = "FileNotFoundError" in message
    return message + ". A file that your code reads has to be listed in the grid, under files" * unsent


def _rows(command: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    estimator = given.pop("estimator")
    settings = {key.removeprefix(SET): given.pop(key) for key in list(given) if key.startswith(SET)}
    described, options = arguments(given)
    task = rl4llm.make_task(**described)
    if command == "compare":
        return [row.to_dict() for row in rl4llm.compare(estimator, task, settings=settings, **options).rows]
    if command == "fixed-point":
        return [
            row.to_dict() for row in rl4llm.fixed_point(estimator, task, settings=settings, **options).rows
        ]
    curves, seeds = "records" in options, [options.pop("seed", 0)]
    options = {"records": 1} | options
    (run,) = rl4llm.train(estimator, task, seeds=seeds, settings=settings, **options).runs
    return [
        {"kl": run.kl, "beta": run.beta} | {key: value for key, value in row.items() if key != "method"}
        for row in run.rows(every_step=curves)
    ]
