"""The checks: one file for each kind of silent loss bug.

A family is a module with a `KIND` and a `CHECKS` table from a stable id to a function of the bench.
Any such module in this folder is picked up.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

import numpy as np

from rl4llm.audit.bench import Bench, Crash
from rl4llm.audit.results.findings import Check, Skip, example

_FIRST = (
    "batch_split",
    "padding",
    "masked_rows",
    "non_finite",
    "tokens",
    "alignment",
    "groups",
    "ties",
    "kl_gradient",
    "sampler",
    "stop_gradient",
    "clipping",
    "options",
    "gae",
)
"""The order of the report. Other families follow by name."""


def _families() -> list[ModuleType]:
    names = dict.fromkeys((*_FIRST, *sorted(module.name for module in iter_modules(__path__))))
    modules = [import_module(f"{__name__}.{name}") for name in names]
    return [module for module in modules if hasattr(module, "CHECKS")]


CHECKS: dict[str, tuple[str, Callable[[Bench], Check]]] = {
    name: (family.KIND, check) for family in _families() for name, check in family.CHECKS.items()
}


def run_check(bench: Bench, name: str) -> Check:
    kind, check = CHECKS[name]
    try:
        with np.errstate(all="ignore"):
            result = check(bench)
    except Skip as reason:
        result = Check("skipped", str(reason))
    except Crash as crash:
        nothing = np.zeros((crash.script.rows, 0))
        shown = example("the batch on which it crashed", crash.script, nothing)
        result = Check("error", f"it raised {crash}", example=shown)
    return replace(result, id=name, kind=kind)
