"""The call behind `rl4llm plot`: find out what kind of run a folder holds, and draw it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rl4llm.core.disk import output_folder
from rl4llm.errors import UsageError
from rl4llm.files.probe_log import LOG_NAME, read_probe_log
from rl4llm.files.runs import find_run, load_training
from rl4llm.report.probe_figure import probe_figure
from rl4llm.report.probe_summary import describe, pool
from rl4llm.report.style import save
from rl4llm.report.terminal import figure
from rl4llm.report.training import training_figure, training_heading, training_json

FIGURE_NAME = "plot.png"


@dataclass(frozen=True)
class RunPlot:
    """Where the figure went, what it shows in words, and the figures drawn."""

    path: Path
    summary: tuple[str, ...]
    data: dict[str, Any]


def plot_run(run_dir: str | Path, out: str | Path | None = None) -> RunPlot:
    """Draw a probe's log or a run saved by `rl4llm train`, as far as it goes.

    Args:
        run_dir: The run's folder, or the probe.jsonl or run.npz in it.
        out: A folder, or a file that ends in .png, .svg or .pdf. The default is the run's folder.
    """
    source = Path(run_dir).expanduser()
    folder = source.parent if source.is_file() else source
    drawing, summary, data = _draw(source)
    target = folder if out is None else Path(out).expanduser()
    if target.suffix.lower() not in (".png", ".svg", ".pdf") or target.is_dir():
        target /= FIGURE_NAME
    # A run is anyone's file, and a terminal would obey its control characters.
    lines = tuple("".join(c if c.isprintable() else "?" for c in line) for line in summary)
    return RunPlot(save(drawing, output_folder(target.parent) / target.name), lines, data)


def _draw(source: Path) -> tuple[Figure, list[str], dict[str, Any]]:
    if not source.exists():
        raise UsageError(f"{source} does not exist: give the folder of a run")
    log, saved = source / LOG_NAME, find_run(source)
    if log.exists() and saved:
        raise UsageError(f"{source} holds two kinds of run: give {log} or {saved}")
    if saved:
        return _training(saved)
    if log.exists() or source.is_file():
        return _probe(source if source.is_file() else log)
    raise UsageError(
        f"{source} holds no run: give the output_dir of a trainer with the probe on (it has a {LOG_NAME}), "
        "or the --out folder of `rl4llm train`"
    )


def _probe(path: Path) -> tuple[Figure, list[str], dict[str, Any]]:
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
    return probe_figure(log), describe(log), data


def _training(path: Path) -> tuple[Figure, list[str], dict[str, Any]]:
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
    return training_figure(training, ("reward", "variance", "entropy")), summary, data
