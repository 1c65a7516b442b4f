"""The findings. Each is a function under `@check`, in any module here, and is found without being listed."""

import importlib
import pkgutil

import numpy as np

from rl4llm.diagnose.checks.base import CHECKS, CannotCheckError, Check, Found, Logged
from rl4llm.diagnose.noise import binned
from rl4llm.diagnose.results import Finding, NotChecked

_PLOTTED = 60

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def run_checks(logged: Logged) -> tuple[list[Finding], list[str], list[NotChecked]]:
    """The findings, the checks that found nothing, and those that could not have seen their fault."""
    findings, checked, not_checked = [], [], []
    for check in sorted(CHECKS.values(), key=lambda each: each.order):
        found = []
        try:
            for each in check.find(logged):
                found.append(each)
        except CannotCheckError as reason:
            if not found:
                not_checked.append(NotChecked(check.id, str(reason)))
                continue
        findings += [_finding(check, each, logged) for each in found]
        if not found:
            checked.append(check.id)
    return findings, checked, not_checked


def _finding(check: Check, found: Found, logged: Logged) -> Finding:
    curve = logged.curves[found.figure].finite()
    plot: dict[str, list[float]] = {"steps": [], "values": []}
    if len(curve):
        means, edges = binned(curve.values, _PLOTTED)
        values = np.maximum.reduceat(curve.values, edges[:-1]) if check.peaks else means
        plot = {"steps": curve.steps[edges[:-1]].tolist(), "values": values.tolist()}
    advice = (found.advice or check.advice).replace("STEP", str(found.first))
    causes = found.causes or check.causes
    return Finding(
        check.id, int(found.first), int(found.last), found.figure, found.evidence, advice, causes, plot
    )
