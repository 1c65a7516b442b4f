"""One call of `compare`, `train` or `fixed_point`: what a worker is sent, and what it sends back."""

import hashlib
import json
import math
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
from rl4llm.usercode.dependencies import recorded, running_code
from rl4llm.usercode.loading import describe

# Of a stored cell. Those of format 1 count no rollouts, and so stand in for none of these.
FORMAT = 2
# As on Dask's workers. Threads would compete with the other workers, and change the order of sums.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_SET_FOR_WORKERS = (*ONE_THREAD, "TMPDIR", "PYTHONSAFEPATH", "PYTHONUNBUFFERED", "PYTHONWARNINGS")


@dataclass(frozen=True)
class Cell:
    """`options` has one value of each axis that matters to this estimator. `code` is a hash of rl4llm's."""

    command: str
    options: Mapping[str, Any]
    attachments: Mapping[str, Sequence[Attachment]]
    code: str
    version: str = field(default_factory=lambda: rl4llm.__version__)

    @property
    def identity(self) -> dict[str, Any]:
        """All that the result is known to depend on before it is computed."""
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
    """The rows of the command's JSON, or why there are none, and what else they were computed from."""

    rows: Sequence[Mapping[str, Any]] = ()
    error: str | None = None
    dependencies: Mapping[str, str] | None = None


CRASHED = Outcome(
    error="its worker died each time it ran: look for a crash in your code, or too little memory"
)


def run_cell(cell: Cell) -> Outcome:
    if cell.version != rl4llm.__version__:
        return Outcome(error=f"its worker has rl4llm {rl4llm.__version__}: install {cell.version} there")
    if cell.code != running_code():
        return Outcome(error="its worker runs other code of rl4llm: install the same there, and restart it")
    with unpacked(cell.attachments) as here:
        options = {key: here.moved(key, value) for key, value in cell.options.items()}
        try:
            rows, dependencies = recorded(
                lambda: _rows(cell.command, options),
                users_code=bool(cell.attachments),
                own=here.root,
                unwatched=_SET_FOR_WORKERS,
            )
        except (Exception, SystemExit) as error:
            return Outcome(error=explain(error, here))
    restored = [
        {key: here.restored(value) if isinstance(value, str) else value for key, value in row.items()}
        for row in plain(rows)
    ]
    return Outcome(restored, dependencies=dependencies)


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
    facts = {"kl": run.kl, "beta": run.beta}
    if batch := run.groups_per_batch:
        facts["groups_per_batch"] = "inf" if batch == math.inf else batch
    return [facts | {key: value for key, value in row.items() if key != "method"} for row in run.rows(curves)]
