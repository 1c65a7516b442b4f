"""`rl4llm sweep`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import OUTPUT, Json, announce, users_output_aside
from rl4llm.sweep import run_sweep
from rl4llm.sweep.output import as_json, print_sweep


def sweep(
    grid: Path,
    /,
    *,
    out: Annotated[Path, Parameter(group=OUTPUT)],
    scheduler: str | None = None,
    workers: int | None = None,
    figure: str | None = None,
    json: Json = False,
) -> int:
    """Run a grid of comparisons, trainings or fixed points. The exit status is 1 if a cell failed.

    Args:
        grid: A TOML file whose keys are the command's flags, each with one value or a list, as in
            estimators = ["rloo", "grpo"] and task_seeds = "1..20". Add command = "train" or "fixed-point"
            to sweep those, and not compare.
        out: The folder for the table and the finished cells. Run again, the sweep does only what is missing.
        scheduler: The address of a dask.distributed scheduler, as in tcp://127.0.0.1:8786.
        workers: How many local processes to use; one per core unless given.
        figure: What "best" is judged by. Unless given, useful_snr for compare, otherwise kl_to_optimal.
    """
    with users_output_aside():
        result = run_sweep(
            grid,
            out,
            scheduler=scheduler,
            workers=workers,
            figure=figure,
            say=lambda message: print(message, file=sys.stderr),
        )
    if json:
        print(as_json(result))
    else:
        print_sweep(result)
    announce(result.files)
    return 1 if result.failed else 0
