"""Experiments for teaching: each a question, its data, a figure, and an answer read from the data."""

from rl4llm.experiments.catalogue import NAMES, run
from rl4llm.experiments.common.shape import Outcome

__all__ = ["NAMES", "Outcome", "run"]
