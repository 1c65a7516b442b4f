"""`rl4llm lab`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import OUTPUT, Json, announce
from rl4llm.lab import OFFSETS, STEPS, run_lab
from rl4llm.lab.report import lab_json, show_lab, write_lab
from rl4llm.plumbing.disk import output_place


def lab(
    *,
    reward_offset: float | None = None,
    steps: int = STEPS,
    seed: int = 0,
    json: Json = False,
    out: Annotated[Path | None, Parameter(group=OUTPUT)] = None,
) -> None:
    """REINFORCE on a contextual bandit, with no baseline and with three.

    Args:
        reward_offset: Added to every reward. Without it, both 0 and 8 are run.
        steps: How many batches of 32 to train on.
        seed: Of the random draws, which all runs share.
        out: The folder for the figures and the curves as CSV, or a .pdf, .png or .svg file. Without it the
            figures go in the current folder, unless --json is given.
    """
    folder = output_place(out) if out else None
    offsets = OFFSETS if reward_offset is None else [reward_offset]
    result = run_lab(offsets, steps=steps, seed=seed)
    if json:
        print(lab_json(result))
    else:
        show_lab(result)
    if folder or not json:
        written = write_lab(result, folder or Path(), with_data=folder is not None)
        announce(written)
