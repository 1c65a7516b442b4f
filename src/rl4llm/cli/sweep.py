"""`rl4llm sweep`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import OUTPUT, Json, announce, users_output_aside
from rl4llm.plumbing.disk import names_a_figure, output_place
from rl4llm.sweep import Sweep, run_sweep
from rl4llm.sweep.report import as_json, sweep_summary


def sweep(
    grid: Path,
    /,
    *,
    out: Annotated[Path, Parameter(group=OUTPUT)],
    scheduler: str | None = None,
    workers: int | None = None,
    figure: str | None = None,
    rank: str | None = None,
    json: Json = False,
) -> int:
    """Run a grid of comparisons, trainings or fixed points. The exit status is 1 if a cell failed.

    Args:
        grid: A TOML file whose keys are the command's flags, each with one value or a list, as in
            estimators = ["rloo", "grpo"] and task_seeds = "1..20". Add command = "train" or "fixed-point"
            to sweep those, and not compare.
        out: The folder for the table and the finished cells. Run again, the sweep does only what is missing.
            Given fig.pdf (or .png, .svg), it draws that too, and the folder is fig-sweep.
        scheduler: The address of a dask.distributed scheduler, as in tcp://127.0.0.1:8786.
        workers: How many local processes to use; one per core unless given.
        figure: What "best" is judged by. Unless given, useful_snr for compare, otherwise kl_to_optimal.
        rank: The key whose values compete, such as group_size or kl; the estimator unless given. For compare,
            another key is judged by useful_snr_per_rollout. For train, a budget in the grid makes it fair.
    """

    def show(result: Sweep) -> None:
        print(as_json(result)) if json else sweep_summary(result).show()

    drawing = output_place(out) if names_a_figure(out) else None
    unsaved: list[Sweep] = []
    try:
        with users_output_aside():
            result = run_sweep(
                grid,
                drawing.with_name(f"{drawing.stem}-sweep") if drawing else out,
                scheduler=scheduler,
                workers=workers,
                figure=figure,
                rank=rank,
                say=lambda message: print(message, file=sys.stderr),
                rescue=unsaved.append,
            )
    finally:
        for each in unsaved:
            show(each)
    show(result)
    if drawing:
        from rl4llm.report.style import save

        announce([save(result.figure(), drawing), *result.files])
    else:
        announce(result.files)
    return 1 if result.failed else 0
