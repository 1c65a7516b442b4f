"""The call behind `rl4llm diagnose`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.diagnose.checks import run_checks
from rl4llm.diagnose.checks.updates import loss_note
from rl4llm.diagnose.groups import ESTIMATORS, LARGEST_GROUP, describe_groups
from rl4llm.diagnose.reading import Read, read_runs
from rl4llm.diagnose.report import views, words
from rl4llm.diagnose.report.results import Difference, RunDiagnosis
from rl4llm.diagnose.responses import means_by_step
from rl4llm.diagnose.table import RunLog
from rl4llm.diagnose.verdict import difference, reward_trend, verdict
from rl4llm.errors import UsageError, whole
from rl4llm.estimators.resolver import estimator
from rl4llm.report.summary import data_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What some runs' files show.

    Attributes:
        runs: Each with `.verdict`, `.reward`, `.findings`, `.not_checked`, `.groups` and `.curves`.
        comparisons: Each later run against the first.
        unread: Why each path that gave no run gave none.
    """

    runs: tuple[RunDiagnosis, ...]
    comparisons: tuple[Difference, ...] = ()
    unread: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints, but for `format`."""
        return {
            "runs": [run.to_dict() for run in self.runs],
            "comparisons": [asdict(each) for each in self.comparisons],
            "unread": list(self.unread),
        }

    def to_pandas(self) -> Any:
        """The curves: one row for each run and step, and one column for each figure."""
        rows: dict[tuple[int, int], dict[str, Any]] = {}
        for index, run in enumerate(self.runs):
            for name, curve in run.curves.items():
                for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
                    rows.setdefault((index, step), {"run": run.path, "step": step})[name] = value
        return data_frame(rows[key] for key in sorted(rows))

    def figure(self, run: int = 0) -> Figure:
        """One run's curves, with its findings marked."""
        from rl4llm.diagnose.report.figure import run_figure

        return run_figure(self.runs[whole("run", run, 0, len(self.runs) - 1)])

    def overview(self) -> Figure:
        """The curves of the only run, or the rewards of several."""
        from rl4llm.diagnose.report.figure import rewards_figure

        return rewards_figure(self.runs) if sum(bool(run.reward) for run in self.runs) > 1 else self.figure()

    def headlines(self) -> list[str]:
        """Each run's verdict, findings and notes, a line each."""
        lines = []
        for run in self.runs:
            lines += [f"{run.path}: {words.source(run)}", words.verdict(run)]
            lines += [f"{each.id}, {words.steps(each)}: {each.evidence}" for each in run.findings]
            lines += run.notes
        return lines

    def with_curves(self) -> list[dict[str, Any]]:
        """Each run's JSON, with its `curves`."""
        return [r.to_dict() | {"curves": {n: asdict(c) for n, c in r.curves.items()}} for r in self.runs]

    def __repr__(self) -> str:
        return views.as_text(self.runs, self.comparisons, self.unread)

    def _repr_html_(self) -> str:
        from rl4llm.diagnose.report.page import fragment

        return fragment(self.runs, self.comparisons, self.unread)


def diagnose(
    *paths: PathLike | Iterable[PathLike],
    group_sizes: Sequence[int] | None = None,
    estimators: Sequence[str] = ESTIMATORS,
) -> Diagnosis:
    """Say whether each run is learning, from the files that it wrote. It raises only if none can be read.

    Args:
        paths: Each is one run: a folder, a file, or "-" for standard input.
        group_sizes: Where groups of rewards were logged, the sizes to forecast. The default is the run's own,
            half of it, twice it and four times it.
        estimators: Whose weight on hard and easy prompts to forecast, as `rl4llm list` names them.
    """
    given = [path for each in paths for path in ([each] if isinstance(each, str | os.PathLike) else each)]
    if not given:
        raise UsageError("name a run: its folder, one of its files, or - for standard input")
    sizes = group_sizes and [whole("--group-size", size, 2, LARGEST_GROUP) for size in group_sizes]
    names = [estimators] if isinstance(estimators, str) else list(estimators)
    for name in names:
        estimator(name)
    runs, unread = [], []
    for path in given:
        try:
            reads = read_runs(path)
        except UsageError as error:
            unread.append(str(error))
        else:
            runs += [diagnose_run(read, sizes, names) for read in reads]
    if not runs:
        others = f" (nor can the other {len(unread) - 1} be read)" if len(unread) > 1 else ""
        raise UsageError(unread[0] + others)
    return Diagnosis(tuple(runs), tuple(difference(runs[0], run) for run in runs[1:]), tuple(unread))


def diagnose_run(
    read: Read, sizes: Sequence[int] | None = None, estimators: Sequence[str] = ESTIMATORS
) -> RunDiagnosis:
    log = read.log
    _settle_tied_share(log)
    curves = log.curves()
    trend = reward_trend(curves.get("reward"))
    findings, checked, not_checked = run_checks(curves)
    groups, missing = describe_groups(log.responses, sizes, estimators)
    return RunDiagnosis(
        read.name,
        read.formats,
        int(min(curve.steps[0] for curve in curves.values())),
        int(max(curve.steps[-1] for curve in curves.values())),
        verdict(trend),
        trend,
        tuple(findings),
        tuple(checked),
        (*not_checked, *missing),
        tuple(filter(None, [loss_note(curves), *log.notes])),
        groups,
        curves,
        log.configuration,
    )


def _settle_tied_share(log: RunLog) -> None:
    """Where TRL scales by the batch's spread, its share of tied groups says whether the whole batch ties."""
    settings = log.configuration.settings if log.configuration else {}
    if (
        settings.get("scale_rewards") == "batch"
        or settings.get("multi_objective_aggregation") == "normalize_then_sum"
    ):
        log.figures.pop("no_signal_share", None)
    responses = log.responses
    if responses is not None and responses.usual_size > 1:
        shares = means_by_step(responses.steps, np.where(responses.sizes > 1, responses.tied(), np.nan))
        logged = log.figures.get("no_signal_share", {})
        if len(shares) > len(logged) or not any(logged.values()):
            log.figures["no_signal_share"] = shares
