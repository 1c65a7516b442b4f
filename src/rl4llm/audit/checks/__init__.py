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
from rl4llm.audit.bench.declared import never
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
    "entropy",
    "trajectories",
    "packing",
    "critic",
    "distillation",
    "precision",
    "ranks",
    "collectives",
    "expectation",
)
"""The order of the report. Other families follow by name."""


_ABOUT = {
    "batch-split": "micro-batches",
    "masked-rows": "masked-rows",
    "non-finite.nan": "non-finite",
    "non-finite.overflow": "non-finite",
    "groups-mixed.uneven-groups": "uneven-groups",
    "ties.short-group": "uneven-groups",
    "ties.missing-reward": "missing-rewards",
    "ties.lone-response": "lone-responses",
    "ranks.groups": "split-groups",
}
"""The checks, by the start of their ids, that are wholly about an input which `--never` can rule out."""


def _families() -> list[ModuleType]:
    names = dict.fromkeys((*_FIRST, *sorted(module.name for module in iter_modules(__path__))))
    modules = [import_module(f"{__name__}.{name}") for name in names]
    return [module for module in modules if hasattr(module, "CHECKS")]


CHECKS: dict[str, tuple[str, Callable[[Bench], Check]]] = {
    name: (family.KIND, check) for family in _families() for name, check in family.CHECKS.items()
}


def run_check(bench: Bench, name: str) -> Check:
    kind, check = CHECKS[name]
    about = next((never(word) for start, word in _ABOUT.items() if name.startswith(start)), None)
    ruled_out = bench.declared.flags
    result = Check("skipped", "", unless=about) if about in ruled_out else _attempt(bench, check)
    if result.status in ("fail", "warn", "error"):
        result = replace(result, unless=result.unless or about)
    if result.unless in ruled_out:
        result = Check("skipped", f"{result.unless} rules this out")
    return replace(result, id=name, kind=kind)


def _attempt(bench: Bench, check: Callable[[Bench], Check]) -> Check:
    try:
        with np.errstate(all="ignore"):
            return check(bench)
    except Skip as reason:
        return Check("skipped", str(reason))
    except Crash as crash:
        nothing = np.zeros((crash.script.rows, 0))
        shown = example("the batch on which it crashed", crash.script, nothing)
        return Check("error", f"it raised {crash}", example=shown)
