"""Grids of comparisons, trainings or fixed points, on the local cores or on a Dask cluster."""

from rl4llm.sweep.result import Standing, Sweep
from rl4llm.sweep.run import run_sweep

__all__ = ["Standing", "Sweep", "run_sweep"]
