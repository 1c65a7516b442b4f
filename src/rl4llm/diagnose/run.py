"""The call behind `rl4llm diagnose`, and its result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4llm.diagnose import conventions, sentences
from rl4llm.diagnose.checks import run_checks
from rl4llm.diagnose.checks.base import Logged
from rl4llm.diagnose.checks.updates import loss_note
from rl4llm.diagnose.columns import EVALUATION, PART, TITLES, Names, title_of
from rl4llm.diagnose.groups import ESTIMATORS, LARGEST_GROUP, describe_groups
from rl4llm.diagnose.reading import Read, read_runs
from rl4llm.diagnose.results import Curve, Difference, Level, RunDiagnosis
from rl4llm.diagnose.table import RunLog
from rl4llm.diagnose.verdict import difference, evaluation_verdict, reward_trend, verdict
from rl4llm.errors import UsageError, whole
from rl4llm.estimators.resolver import estimator
from rl4llm.report.document import Block, Chart, Document, Heading, Paragraph
from rl4llm.report.result import Result
from rl4llm.report.terminal import to_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """What some runs' files show. Its CSV has a row for each run and step, and a column for each curve.

    Attributes:
        runs: Each run's verdict, findings and curves.
        comparisons: Each later run against the first.
        unread: Why each path that gave no run gave none.
    """

    stem = "diagnose"

    runs: tuple[RunDiagnosis, ...]
    comparisons: tuple[Difference, ...] = ()
    unread: tuple[str, ...] = ()

    def document(self, *, sketches: bool = False) -> Document:
        """The result as sentences, tables and figures.

        Args:
            sketches: Whether each finding's plot is a line of text, for a terminal, and not a figure.
        """
        blocks: list[Block] = [Paragraph(f"Not read: {reason}") for reason in self.unread]
        blocks += [block for run in self.runs for block in sentences.run_blocks(run, sketches)]
        if self.comparisons:
            blocks += [Heading("The runs compared"), *map(Paragraph, sentences.comparisons(self.comparisons))]
        if self._several_rewards:
            blocks.append(Chart(partial(sentences.drawn, "rewards_figure", self.runs), "Each run's reward"))
        return Document("Is it learning?", blocks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": [run.to_dict() for run in self.runs],
            "comparisons": [asdict(each) for each in self.comparisons],
            "unread": list(self.unread),
        }

    def records(self) -> Iterator[dict[str, Any]]:
        for run in self.runs:
            rows: dict[int, dict[str, Any]] = {}
            for name, curve in run.curves.items():
                for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
                    rows.setdefault(step, {"run": run.path, "step": step})[name] = value
            yield from (rows[step] for step in sorted(rows))

    def figure(self, run: int = 0) -> Figure:
        """One run's curves, with its findings marked.

        Args:
            run: Its place in `runs`.
        """
        return sentences.drawn("run_figure", self.runs[whole("run", run, 0, len(self.runs) - 1)])

    def overview(self) -> Figure:
        """The curves of the only run, or the rewards of several."""
        return sentences.drawn("rewards_figure", self.runs) if self._several_rewards else self.figure()

    def headlines(self) -> list[str]:
        """Each run's verdict, findings and notes, a line each."""
        lines = []
        for run in self.runs:
            lines += [f"{run.path}: {sentences.source(run)}", sentences.verdict(run)]
            lines += [*map(sentences.headline, run.findings), *run.notes]
        return lines

    def with_curves(self) -> list[dict[str, Any]]:
        """Each run's JSON, with its `curves`."""
        return [r.to_dict() | {"curves": {n: asdict(c) for n, c in r.curves.items()}} for r in self.runs]

    def write_folder(self, folder: Path) -> list[Path]:
        """The page, the JSON, and the prompts always or never solved, by run if several have such."""
        paths = [self.write_file(folder / f"{self.stem}.{kind}") for kind in ("html", "json")]
        listed = {
            at: run.groups.prompts for at, run in enumerate(self.runs, 1) if run.groups and run.groups.prompts
        }
        for at, prompts in listed.items():
            paths.append(prompts.write(folder / f"{f'run-{at}-' * (len(listed) > 1)}wasted-prompts.jsonl"))
        return paths

    def __repr__(self) -> str:
        return to_text(self.document(sketches=True))

    def _repr_html_(self) -> str:
        from rl4llm.report.style import inline_svg  # Matplotlib is slow to import.

        return super()._repr_html_() + inline_svg(self.overview())

    @property
    def _several_rewards(self) -> bool:
        return sum(bool(run.reward) for run in self.runs) > 1


def diagnose(
    *paths: PathLike | Iterable[PathLike],
    columns: Mapping[str, str] | Sequence[str] | str | None = None,
    group_sizes: Sequence[int] | None = None,
    estimators: Sequence[str] = ESTIMATORS,
) -> Diagnosis:
    """Say whether each run is learning, from the files that it wrote. It raises only if none can be read.

    Formats are told by their content, and a folder's files are joined. A resumed run is one run: where the
    steps go back, the later lines count. Of two runs in one folder that both start from the beginning, the
    later is read and a note names the other. A file that is cut off is read as far as it goes. Nothing is
    unpickled or evaluated.

    Args:
        paths: Each is one run: a folder, a file, or "-" for standard input. A table with a column of runs,
            and a `wandb` folder, can hold several.
        columns: Which column holds what, where names do not tell: `{"reward": "score_b"}` or
            `["reward=score_b"]`. The roles are step, run, reward, evaluation, component, length, truncated,
            entropy, kl, grad_norm, loss and no_signal_share, and main for the reward that the run is for
            among those of logged responses.
        group_sizes: Where groups of rewards were logged, the sizes to forecast. The default is the run's own,
            half of it, twice it and four times it.
        estimators: Whose weight on hard and easy prompts to forecast, as `rl4llm list` names them.

    Returns:
        Each run's verdict and findings, and each later run against the first.
    """
    given = [path for each in paths for path in ([each] if isinstance(each, str | os.PathLike) else each)]
    if not given:
        raise UsageError("name a run: its folder, one of its files, or - for standard input")
    sizes = group_sizes and [whole("--group-size", size, 2, LARGEST_GROUP) for size in group_sizes]
    forecast = [estimators] if isinstance(estimators, str) else list(estimators)
    for name in forecast:
        estimator(name)
    names, runs, unread = Names(columns), [], []
    for path in given:
        try:
            reads = read_runs(path, names)
        except UsageError as error:
            unread.append(str(error))
        else:
            runs += [diagnose_run(read, sizes, forecast) for read in reads]
    names.check_all_found()
    if not runs:
        others = f" (nor can the other {len(unread) - 1} be read)" if len(unread) > 1 else ""
        raise UsageError(unread[0] + others)
    return Diagnosis(tuple(runs), tuple(difference(runs[0], run) for run in runs[1:]), tuple(unread))


def diagnose_run(
    read: Read, sizes: Sequence[int] | None = None, estimators: Sequence[str] = ESTIMATORS
) -> RunDiagnosis:
    """One run that has been read. `sizes` and `estimators` are those to forecast."""
    log = read.log
    log.curves = {name: curve for name, curve in log.curves.items() if len(curve)}
    first = int(min(curve.steps[0] for curve in log.curves.values()))
    last = int(max(curve.steps[-1] for curve in log.curves.values()))
    conventions.settle(log)
    groups, missing = describe_groups(log, sizes, estimators)
    curves = log.curves
    findings, checked, not_checked = run_checks(Logged(curves, log.unknown, groups))
    reward = reward_trend(curves.get("reward"))
    judged, evaluation = (verdict(reward), None) if reward else evaluation_verdict(curves)
    return RunDiagnosis(
        read.name,
        read.formats,
        first,
        last,
        judged,
        reward,
        evaluation,
        tuple(findings),
        tuple(checked),
        (*not_checked, *missing),
        tuple(filter(None, [loss_note(curves), _columns_note(log), *log.notes])),
        {name: key for name, key in log.columns.items() if name in (*curves, "step", "run")},
        tuple(_levels(curves)),
        groups,
        curves,
        log.configuration,
    )


def _levels(curves: Mapping[str, Curve]) -> Iterator[Level]:
    others = [name for kind in (EVALUATION, PART) for name in curves if name.startswith(kind)]
    for name in [*(name for name in TITLES if name in curves), *others]:
        if len(values := curves[name].finite().values):
            span = 1 if len(values) < 6 else max(2, round(len(values) / 5))
            yield Level(name, float(values[:span].mean()), float(values[-span:].mean()), len(values))


def _columns_note(log: RunLog) -> str | None:
    def role(name: str) -> str:
        return {PART: "a component of the reward", EVALUATION: "an evaluation"}.get(
            name[: name.find("/") + 1]
        ) or (f"the {title_of(name)}")

    taken = [f"{key} as {role(name)}" for name, key in log.columns.items() if name in log.guessed]
    return (
        f"Columns taken: {', '.join(taken)}. `--column reward=NAME` and the like change that."
        if taken
        else None
    )
