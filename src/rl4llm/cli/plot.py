"""`rl4llm plot`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import Json, announce
from rl4llm.core.disk import names_a_figure, output_place
from rl4llm.diagnose import diagnose
from rl4llm.errors import UsageError
from rl4llm.files.probe_log import LOG_NAME
from rl4llm.files.runs import find_run
from rl4llm.report.data import to_json
from rl4llm.report.run_plot import RunPlot, plot_logs, plot_probe, plot_training
from rl4llm.report.style import save
from rl4llm.report.terminal import printable, say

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
