"""What a sweep returns, and the files that it writes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rl4llm.report.data import flatten, plain, write_csv
from rl4llm.report.document import Document
from rl4llm.report.result import Result
from rl4llm.sweep.ranking import Entry, Standing
from rl4llm.sweep.report import sweep_document

REPORTS = ("sweep.csv", "summary.csv", "sweep.json", "sweep.png", "sweep.html")
_FACTS = (
    "command", "complete", "cells", "computed", "reused", "failed", "changed", "notes", "rank",
    "unequal_cost",
)  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Result):
    """A sweep's table, and how often each choice is best.

    In each setting a choice is best unless another beats it by more than rounding (1e-8 of the figure, plus
    1e-12 nats for a KL) and, where figures are sampled, two standard errors of the difference. Failed cells,
    undefined figures and fixed points that did not converge take no part. Each training seed is a setting.

    Its folder has sweep.csv (`rows`), summary.csv (`summary`), sweep.json (both, with the counts), sweep.png,
    sweep.html, and in cells/ one JSON file for each finished cell.

    Attributes:
        command: the one that was swept.
        judged_by: the name of the figure that says which is best; `figure` in the JSON.
        rank: the key whose values compete.
        rows: one per cell and prompt, in the grid's order: the grid's keys, the keys of the command's JSON
            rows, then `error`. A failed cell has one. An option `lam` under [set] is `set_lam`. Training
            gives its last step, or every record if the grid has `records`; its `length` is the mean length,
            so the key of that name becomes `max_length`.
        summary: a `Standing` for each choice over all settings, then for each value of each other key that
            varies, seeds aside.
        values: each choice's figure in each setting where it has one.
        cells: how many the grid has.
        computed, reused, failed: how many were computed now, taken from an earlier run, or raised an error.
        complete: whether those add up to `cells`.
        changed: what differs from the last run in the same folder, and so why cells were computed again.
        notes: what is needed to read the ranking.
        unequal_cost: in how many settings the choices were ranked although their rollouts differ by over 1%.
        files: those that were written.
    """

    stem = "sweep"

    command: str
    judged_by: str
    rows: tuple[Mapping[str, Any], ...]
    summary: tuple[Standing, ...]
    values: Mapping[Any, tuple[float, ...]]
    cells: int
    computed: int
    reused: int
    failed: int
    changed: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    rank: str = "estimator"
    unequal_cost: int = 0
    entries: tuple[Entry, ...] = ()

    @property
    def complete(self) -> bool:
        return self.computed + self.reused + self.failed == self.cells

    @property
    def leaders(self) -> list[Standing]:
        """The standings over all settings, most often best first."""
        found = (each for each in self.summary if each.axis is None)
        return sorted(found, key=lambda each: (-(each.share or 0), -each.alone, -each.settings))

    def document(self) -> Document:
        return sweep_document(self)

    def to_dict(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in _FACTS}
        return plain(facts | {"figure": self.judged_by, "summary": self._summary_rows(), "rows": self.rows})

    def records(self) -> list[Mapping[str, Any]]:
        # `error` is the last column, whichever cells failed.
        rows = [flatten(row) for row in self.rows]
        columns = dict.fromkeys(key for row in rows for key in row if key != "error")
        return [columns | rows[0], *rows[1:]]

    def _summary_rows(self) -> list[dict[str, Any]]:
        return [
            {"figure": self.judged_by, **asdict(each), "share": each.share, "rank": self.rank}
            for each in self.summary
        ]

    def write_folder(self, folder: Path) -> list[Path]:
        return [
            write_csv(folder / name, self._summary_rows())
            if name == "summary.csv"
            else self.write_file(folder / name)
            for name in REPORTS
        ]
