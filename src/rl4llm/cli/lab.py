"""`rl4llm lab`."""

from pathlib import Path

from rl4llm.cli.options import Json
from rl4llm.cli.output import Out, deliver
from rl4llm.lab.result import OFFSETS, STEPS, Lab, run_lab


def lab(
    *,
    reward_offset: float | None = None,
    steps: int = STEPS,
    seed: int = 0,
    json: Json = False,
    out: Out = None,
) -> None:
    """REINFORCE on a contextual bandit, with no baseline and with three.

    Without --out or --json, the figures go in the current folder.

    Args:
        reward_offset: Added to every reward. Without it, both 0 and 8 are run.
        steps: How many batches of 32 to train on.
        seed: Of the random draws, which all runs share.
    """
    result = run_lab(OFFSETS if reward_offset is None else [reward_offset], steps=steps, seed=seed)
    deliver(result, json=json, out=out or (None if json else Path(f"{Lab.stem}.png")))
