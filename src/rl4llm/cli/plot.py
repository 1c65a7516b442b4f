"""`rl4llm plot`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from matplotlib.figure import Figure

from rl4llm.cli.options import Json, announce
from rl4llm.diagnose import diagnose
from rl4llm.diagnose.report import words
from rl4llm.diagnose.report.figure import rewards_figure, run_figure
from rl4llm.diagnose.report.results import RunDiagnosis
from rl4llm.errors import UsageError
from rl4llm.files.runs import find_run, load_training
from rl4llm.methods.report import training_figure, training_heading, training_json
from rl4llm.plumbing.disk import names_a_figure, output_place
from rl4llm.probe.figure import probe_figure
from rl4llm.probe.log import LOG_NAME, read_probe_log
from rl4llm.probe.summary import describe, pool
from rl4llm.report.data import to_json
from rl4llm.report.style import save
from rl4llm.report.terminal import figure, printable, say


@dataclass(frozen=True)
class RunPlot:
    """A figure, what it shows in words, and the figures drawn."""

    figure: Figure
    summary: list[str]
    data: dict[str, Any]


def plot_logs(runs: tuple[RunDiagnosis, ...]) -> RunPlot:
    """A trainer's own files. A file that holds several runs gets their rewards."""
    summary, data = [], []
    for run in runs:
        summary += [f"{run.path}: {words.source(run)}", words.verdict(run)]
        summary += [f"{each.id}, {words.steps(each)}: {each.evidence}" for each in run.findings]
        summary += run.notes
        data.append(run.to_dict() | {"curves": {name: asdict(curve) for name, curve in run.curves.items()}})
    together = sum(bool(run.reward) for run in runs) > 1
    drawing = rewards_figure(runs) if together else run_figure(runs[0])
    return RunPlot(drawing, summary, {"kind": "log", "runs": data})


def plot_probe(path: Path) -> RunPlot:
    """The probe's log, as far as it goes."""
    log = read_probe_log(path)
    if not log.progress and not log.measurements:
        cause = "wait for the run's first step"
        if log.notices:
            cause = f"the probe said {log.notices[0]!r}"
        elif log.damaged_lines:
            cause = "its lines are cut off or are not the probe's"
        raise UsageError(f"{path} holds no finished step, so there is nothing to draw: {cause}")
    pooled = pool(log.measurements)
    data = {"kind": "probe", **asdict(log), "pooled": pooled and asdict(pooled)}
    data["measurements"] = [asdict(m) | {"groups_needed": m.groups_needed} for m in log.measurements]
    return RunPlot(probe_figure(log), describe(log), data)


def plot_training(path: Path) -> RunPlot:
    """A run that `rl4llm train` saved."""
    training = load_training(path)
    summary = [f"{path.name}: {training_heading(training)}."]
    for run in training.runs:
        first = figure(run.band("reward")[1][0])
        last = figure(run.final("reward"), run.stderr("reward") or None)
        summary.append(
            f"{run.method}: reward {first} at step {run.steps[0]}, {last} at step {run.steps[-1]}."
        )
    if not training.complete:
        summary.append("Training was cut short, and is drawn as far as it went.")
    if sampled := [run.method for run in training.runs if "variance_stderr" in run.curves]:
        summary.append(f"The gradient variance of {', '.join(sampled)} is sampled; --json has its errors.")
    if missing := [run.method for run in training.runs if "variance" not in run.curves]:
        summary.append(f"No gradient variance was recorded for {', '.join(missing)}.")
    data = {"kind": "train", **json.loads(training_json(training))}
    return RunPlot(training_figure(training, ("reward", "variance", "entropy")), summary, data)


FIGURE_NAME = "plot.png"


def plot(
    run_dir: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    out: Path | None = None,
    json: Json = False,
) -> None:
    """Draw the reward, gradient variance, entropy and other curves of a saved run.

    Args:
        run_dir: The folder of `rl4llm train --out`, or any folder or file that `rl4llm diagnose` reads.
        out: A folder for plot.png, or a .png, .svg or .pdf file. The default is the run's folder.
    """
    source = Path(run_dir).expanduser()
    drawn = _draw(source, run_dir)
    place = output_place(
        out or (source if source.is_dir() else source.parent if source.is_file() else Path())
    )
    path = save(drawn.figure, place if names_a_figure(place) else place / FIGURE_NAME)
    if json:
        print(to_json(figure=str(path), **drawn.data))
    else:
        for line in drawn.summary:
            say(printable(line))
    announce([path])


def _draw(source: Path, given: str) -> RunPlot:
    log = source if source.name == LOG_NAME else source / LOG_NAME
    saved = find_run(source) if source.exists() else None
    if saved and log.exists():
        raise UsageError(f"{source} holds two kinds of run: give {log} or {saved}")
    if saved:
        return plot_training(saved)
    if log.exists():
        try:
            return plot_probe(log)
        except UsageError as no_steps:
            # The probe may have measured nothing in a run that has other files.
            try:
                return plot_logs(diagnose(given, estimators=()).runs)
            except UsageError:
                raise no_steps from None
    runs = diagnose(given, estimators=()).runs
    return plot_probe(source) if source.is_file() and runs[0].formats == ("probe",) else plot_logs(runs)
