"""Grids of comparisons, trainings or fixed points, on the local cores or on a Dask cluster."""

from rl4llm.sweep.ranking import Standing
from rl4llm.sweep.result import Sweep
from rl4llm.sweep.run import run_sweep

__all__ = ["Standing", "Sweep", "run_sweep"]
