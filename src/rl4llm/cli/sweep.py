"""`rl4llm sweep`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import OUTPUT, Json, announce, users_output_aside
from rl4llm.cli.output import deliver
from rl4llm.sweep import Sweep, run_sweep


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
        out: The folder for the table and the finished cells. Run again, the sweep computes only what is
            missing or has changed. Given a file such as fig.pdf or table.tex, it writes that too, and the
            folder is fig-sweep.
        scheduler: The address of a dask.distributed scheduler, as in tcp://127.0.0.1:8786.
        workers: How many local processes to use; one per core unless given.
        figure: What "best" is judged by. Unless given, kl_to_optimal, or for compare useful_snr, per rollout
            where the rivals' rollouts differ.
        rank: The key whose values compete, such as group_size or kl; the estimator unless given. For compare,
            group sizes are judged by efficiency. For train, a budget in the grid makes it fair.
    """
    unsaved: list[Sweep] = []
    try:
        with users_output_aside():
            result = run_sweep(
                grid,
                out,
                scheduler=scheduler,
                workers=workers,
                figure=figure,
                rank=rank,
                say=lambda message: print(message, file=sys.stderr),
                rescue=unsaved.append,
            )
    finally:
        for each in unsaved:
            deliver(each, json=json, out=None)
    deliver(result, json=json, out=None)
    announce(result.files)
    return 1 if result.failed else 0
