"""`rl4llm plot`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rl4llm.cli.options import Json
from rl4llm.cli.output import Out, deliver
from rl4llm.diagnose import diagnose
from rl4llm.errors import UsageError
from rl4llm.files.runs import find_run, load_training
from rl4llm.methods.report import training_chart, training_heading
from rl4llm.probe.log import LOG_NAME
from rl4llm.probe.summary import summarise
from rl4llm.report.document import Block, Chart, Document, Paragraph, figure
from rl4llm.report.result import FIGURES, Result, destination, names_a_file

FIGURE_NAME = "plot.png"


def plot(
    run_dir: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    column: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    out: Out = None,
    json: Json = False,
) -> None:
    """Draw the reward, gradient variance, entropy and other curves of a saved run.

    The figure is plot.png in the run's folder, unless --out names another folder or a file.

    Args:
        run_dir: The folder of `rl4llm train --out`, or any folder or file that `rl4llm diagnose` reads.
        column: reward=NAME says which column of a table is the reward, as for `diagnose`. May be repeated.
    """
    source = Path(run_dir).expanduser()
    result, shown, data = _read(source, run_dir, column or [])
    place = destination(out or (source if source.is_dir() else source.parent if source.is_file() else Path()))
    path = place if names_a_file(place) else place / FIGURE_NAME
    drawn = str(path) if path.suffix.lower() in FIGURES else None
    deliver(Plot(result, shown, {"figure": drawn, **data}), json=json, out=path)


@dataclass(frozen=True, repr=False)
class Plot(Result):
    """A run's curves, and a few sentences on them.

    Attributes:
        source: the run. Its rows are the CSV's.
        shown: the sentences and the figure.
        data: the JSON: `figure`, the path that was drawn; `kind`, which is "train", "probe" or "log"; and the
            keys of that kind of run.
    """

    stem = "plot"

    source: Result
    shown: Document
    data: Mapping[str, Any]

    def document(self) -> Document:
        return self.shown

    def to_dict(self) -> dict[str, Any]:
        return dict(self.data)

    def records(self) -> Iterable[Mapping[str, Any]]:
        return self.source.records()


def _read(source: Path, given: str, columns: Sequence[str]) -> tuple[Result, Document, dict[str, Any]]:
    log = source if source.name == LOG_NAME else source / LOG_NAME
    saved = find_run(source) if source.exists() else None
    if saved and log.exists():
        raise UsageError(f"{source} holds two kinds of run: give {log} or {saved}")
    if saved:
        return _of_training(saved)
    if log.exists():
        try:
            return _of_probe(log)
        except UsageError as no_steps:
            # The probe may have measured nothing in a run that has other files.
            try:
                return _of_logs(given, columns)
            except UsageError:
                raise no_steps from None
    return _of_logs(given, columns)


def _of_probe(path: Path) -> tuple[Result, Document, dict[str, Any]]:
    summary = summarise(path)
    return summary, summary.document(), summary.to_dict()


def _of_logs(given: str, columns: Sequence[str]) -> tuple[Result, Document, dict[str, Any]]:
    found = diagnose(given, estimators=(), columns=columns)
    if Path(given).expanduser().is_file() and found.runs[0].formats == ("probe",):
        return _of_probe(Path(given).expanduser())
    title, *lines = found.headlines()
    blocks: list[Block] = [*map(Paragraph, lines), Chart(found.overview, "The run's curves by step")]
    return found, Document(title, blocks), {"kind": "log", "runs": found.with_curves()}


def _of_training(path: Path) -> tuple[Result, Document, dict[str, Any]]:
    training, lines = load_training(path), []
    for run in training.runs:
        first = figure(run.band("reward")[1][0])
        last = figure(run.final("reward"), run.stderr("reward") or None)
        lines.append(f"{run.method}: reward {first} at step {run.steps[0]}, {last} at step {run.steps[-1]}.")
    if not training.complete:
        lines.append("Training was cut short, and is drawn as far as it went.")
    if sampled := [run.method for run in training.runs if "variance_stderr" in run.curves]:
        lines.append(f"The gradient variance of {', '.join(sampled)} is sampled; --json has its errors.")
    if missing := [run.method for run in training.runs if "variance" not in run.curves]:
        lines.append(f"No gradient variance was recorded for {', '.join(missing)}.")
    blocks: list[Block] = [
        *map(Paragraph, lines),
        training_chart(training, ("reward", "variance", "entropy")),
    ]
    shown = Document(f"{path.name}: {training_heading(training)}", blocks)
    return training, shown, {"kind": "train", **training.to_dict()}
