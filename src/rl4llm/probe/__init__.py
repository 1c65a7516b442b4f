"""Gradient variance and entropy from a real training run.

`ProbeCallback` is for TRL's GRPOTrainer and RLOOTrainer, and `Probe` for a plain torch loop.
Each is imported on first use, so that the second works without transformers.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from rl4llm.errors import UsageError
from rl4llm.probe.log import Measurement

if TYPE_CHECKING:
    from rl4llm.probe.callback import ProbeCallback
    from rl4llm.probe.loop import Probe

__all__ = ["Measurement", "Probe", "ProbeCallback"]

_HOMES = {"Probe": ("loop", "torch"), "ProbeCallback": ("callback", "trl")}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, package = _HOMES[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        raise UsageError(f"{name} needs {error.name}: run `pip install {package}`") from error
