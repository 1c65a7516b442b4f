"""The ratio rule and the sampler's correction, read off the measured response to each ratio."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from rl4llm.audit.bench import Bench, ratios
from rl4llm.audit.identity.model import MATCH, Model, misfit, observe, scripts, shortest
from rl4llm.audit.identity.side_terms import twins
from rl4llm.audit.results.findings import Skip
from rl4llm.errors import UsageError
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio
from rl4llm.estimators.ratios.importance import Importance, Masked, Truncated
from rl4llm.estimators.ratios.trust_regions import Cispo, Clip, Sapo
from rl4llm.losses.target import Feature

_LEVELS = {"none": "token", "token": "token", "geometric": "geometric", "product": "sequence"}


def fit(bench: Bench, model: Model) -> Model:
    try:
        rules = _rules(ratios.response(bench))
        both = bench.has(Feature.OLD) and bench.has(Feature.SAMPLER)
        corrections = _rules(ratios.measure_response(bench, sampler_only=True)) if both else []
    except Skip:
        return model
    plain = replace(model, old="old" if bench.has(Feature.OLD) else "sampler")
    candidates = [plain.having(ratio=rule) for rule in rules]
    for rule in rules if both else ():
        candidates.append(replace(plain, old="sampler").having(ratio=rule))
        for correction in corrections:
            if isinstance(correction, Cispo):
                correction = Truncated(correction.cap, correction.floor, level=correction.level)
            if correction.importance:
                candidates.append(
                    replace(plain, takes_sampler=True).having(ratio=rule, correction=correction)
                )
    observed = observe(bench, scripts(bench, seed=50, everything=True, stale=True), whole=True)
    best = min(candidates, key=lambda each: max(min(misfit(twin, observed) for twin in twins(each)), MATCH))
    if best.old == "sampler" and both:
        return replace(best, notes=(*best.notes, "its ratio is to the sampler; the old policy is unused"))
    return best


def _rules(response: ratios.Response) -> list[Ratio]:
    """Each kind of rule, with the constants that the response implies for it."""
    level, branches = _LEVELS[response.slope.level], response.branches
    if response.slope.level == "none":
        return [NO_RATIO]
    if all(branch.follows_ratio for branch in branches.values()):
        return [Importance(level=level)]

    def bound(sign: int, side: int, what: str, default: float) -> float:
        value = getattr(branches.get((sign, side)), what, None)
        return default if value is None else shortest(value, 1e-5 * value)

    low, high = bound(-1, -1, "cut", 0.0), bound(1, 1, "cut", math.inf)
    dual = bound(-1, 1, "cut", 0.0) or None
    builders: list[Callable[[], Ratio]] = []
    if any(branch.cut for branch in branches.values()):
        builders.append(lambda: Clip(round(1 - low, 9), round(high - 1, 9), dual, level=level))
        builders.append(lambda: Masked(high, bound(1, -1, "cut", 0.0), level=level))
    elif any(branch.cap for branch in branches.values()):
        builders.append(lambda: Cispo(bound(1, 1, "cap", math.inf), bound(1, -1, "cap", 0.0), level=level))
    else:
        builders.append(lambda: Sapo(_gate(branches[1, 1]), _gate(branches[-1, 1]), level=level))
    rules: list[Ratio] = []
    for build in builders:
        with suppress(UsageError, ValueError, KeyError):  # the response rules this kind out
            rules.append(build())
    return rules or [Importance(level=level)]


def _gate(branch: ratios.Branch) -> float:
    """SAPO's τ, from the point where its gate is nearest to half shut."""
    gates = branch.factors / branch.ratios
    at = int(np.argmin(np.abs(gates - 0.5)))
    steps = brentq(lambda x: 1 / np.cosh(x / 2) ** 2 - gates[at], 1e-3, 40)
    tau = float(steps / (branch.ratios[at] - 1))
    return shortest(tau, 2e-5 * tau)
