"""The REINFORCE lab: a bandit trained with four baselines, to show what a baseline does."""

from rl4llm.lab.bandit import Curves
from rl4llm.lab.result import Lab, run_lab

__all__ = ["Curves", "Lab", "run_lab"]
