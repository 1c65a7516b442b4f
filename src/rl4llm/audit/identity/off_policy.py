"""The ratio rule and the sampler's correction: the simplest that predicts stale batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import brentq

from rl4llm.audit.findings import Skip, scale
from rl4llm.audit.identity.model import MATCH, Model, misfit, observe, scripts, shortest
from rl4llm.audit.identity.side_terms import twins
from rl4llm.audit.subject import Crash, Subject
from rl4llm.audit.trials import batches, ratios
from rl4llm.audit.trials.ratios import CHANCES, Response, Sweep
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio, Tokens
from rl4llm.estimators.ratios.importance import Importance, Masked, Rejection, Truncated
from rl4llm.estimators.ratios.sequences import GeometricMask, Gmpo, OffPolicyMask, Vespo
from rl4llm.estimators.ratios.trust_regions import (
    Cispo,
    Clip,
    DppoKl,
    DppoTv,
    PrimeRl,
    Quadratic,
    Regression,
    Sapo,
)
from rl4llm.losses.target import Feature


def fit(subject: Subject, model: Model) -> Model:
    both = subject.has(Feature.OLD) and subject.has(Feature.SAMPLER)
    try:
        response = ratios.response(subject)
        to_sampler = ratios.measure_response(subject, sampler_only=True) if both else None
    except Skip:
        return model
    corrections = _corrections(to_sampler) if to_sampler else []
    if (-1, -1) not in response.branches:
        model = replace(model, notes=(*model.notes, "its ratio rule on a negative advantage: it has none"))
    plain = replace(model, old="old" if subject.has(Feature.OLD) else "sampler")
    observed = observe(subject, scripts(subject, seed=50, everything=True, stale=True), whole=True)

    def placed(rule: Ratio) -> Iterator[Model]:
        yield plain.having(ratio=rule)
        if not both:
            return
        if rule.between(False, False)[1] == "sampler" and not rule.importance:
            yield replace(plain, takes_sampler=True).having(ratio=rule)
        note = "its ratio is to the sampler; the old policy is unused"
        yield replace(plain, old="sampler", notes=(*plain.notes, note)).having(ratio=rule)
        for correction in corrections:
            yield replace(plain, takes_sampler=True).having(ratio=rule, correction=correction)

    def scored(candidate: Model) -> tuple[float, Model]:
        return max(min(misfit(twin, observed) for twin in twins(candidate)), MATCH), candidate

    common = itertools.chain.from_iterable(map(placed, usual(response)))
    error, best = min(map(scored, common), key=lambda found: found[0])
    if error <= MATCH:
        return best
    # These take further probes, and are of no use as the nearest of many that do not fit.
    others = itertools.chain.from_iterable(map(placed, rarer(subject, plain, response, to_sampler)))
    return next((candidate for error, candidate in map(scored, others) if error <= MATCH), best)


_LEVELS = {"none": "token", "token": "token", "geometric": "geometric", "product": "sequence"}
# A cut is found to about this share of its ratio.
_RESOLUTION = 1e-5


def usual(response: Response) -> list[Ratio]:
    """No ratio, a plain one, a clip, a mask, a cap or a gate."""
    level, branches = _LEVELS[response.slope.level], response.branches
    if response.slope.level == "none":
        return [NO_RATIO]
    if all(branch.follows_ratio for branch in branches.values()):
        return [Importance(level=level)]
    bound = partial(_bound, response)
    # Where no advantage is negative, the lower bound never acts.
    low = bound(-1, -1, "cut", 0.0 if (-1, -1) in branches else 1 - Clip.low)
    high = bound(1, 1, "cut", math.inf)
    if any(branch.cut for branch in branches.values()):
        dual = bound(-1, 1, "cut", 0.0) or None
        found = _possible(
            lambda: Clip(round(1 - low, 9), round(high - 1, 9), dual, level=level),
            lambda: Masked(high, bound(1, -1, "cut", 0.0), level=level),
        )
    elif any(branch.cap for branch in branches.values()):
        found = _possible(lambda: Cispo(bound(1, 1, "cap", math.inf), bound(1, -1, "cap", 0.0), level=level))
    else:
        found = _possible(lambda: Sapo(_gate(branches[1, 1]), _gate(branches[-1, 1]), level=level))
    return found or [Importance(level=level)]


def _corrections(response: Response) -> list[Ratio]:
    """A correction ignores the sign, so it is read on positive advantages, which no other mask drops."""
    positive = replace(response, branches={key: x for key, x in response.branches.items() if key[0] > 0})
    found = [
        Truncated(rule.cap, rule.floor, level=rule.level) if isinstance(rule, Cispo) else rule
        for rule in usual(positive)
    ]
    return [rule for rule in (*found, *_masks(response)) if rule.importance]


def rarer(subject: Subject, model: Model, response: Response, to_sampler: Response | None) -> Iterator[Ratio]:
    """The other rules of the catalogue. `model` holds on policy."""
    yield from _masks(response)
    yield from _possible(lambda: _gmpo(response), lambda: _vespo(response))
    by_probability = _possible(*(partial(_dppo, kind, response) for kind in (DppoTv, DppoKl)))
    yield from by_probability
    with suppress(Skip, Crash):
        yield from _penalties(subject, model, response)
    with suppress(Skip, Crash):
        yield from _off_policy_masks(subject, response, to_sampler)


def _possible(*builders: Callable[[], Ratio]) -> list[Ratio]:
    """The rules that the response does not rule out."""
    found = []
    for build in builders:
        with suppress(UsageError, ValueError, KeyError):
            found.append(build())
    return found


def _bound(response: Response, sign: int, side: int, what: str, default: float) -> float:
    value = getattr(response.branches.get((sign, side)), what, None)
    return default if value is None else shortest(value, _RESOLUTION * value)


def _gate(branch: ratios.Branch) -> float:
    """SAPO's τ, from the point where its gate is nearest to half shut."""
    gates = branch.factors / branch.ratios
    at = int(np.argmin(np.abs(gates - 0.5)))
    steps = brentq(lambda x: 1 / np.cosh(x / 2) ** 2 - gates[at], 1e-3, 40)
    tau = float(steps / (branch.ratios[at] - 1))
    return shortest(tau, 2e-5 * tau)


def _masks(response: Response) -> list[Ratio]:
    """Masks that leave a token its own ratio, or none. The sweep gives both tokens of a row one ratio."""
    high, low = (getattr(response.branches.get((1, side)), "cut", None) for side in (1, -1))
    if not (high or low):
        return []

    def bounds(power: int) -> tuple[float, float]:
        cap, floor = (x and shortest(x**power, power * _RESOLUTION * x**power) for x in (high, low))
        return cap or math.inf, floor or 0.0

    if response.slope.level != "none":
        return _possible(lambda: GeometricMask(*bounds(1)))
    powers = {"token": 1, "geometric": 1, "sequence": 2}
    return _possible(*(partial(Rejection, *bounds(power), level=level) for level, power in powers.items()))


def _gmpo(response: Response) -> Ratio:
    cuts = (response.branches[side, side].cut for side in (-1, 1))
    return Gmpo(*(shortest(abs(math.log(cut)), _RESOLUTION) if cut else math.inf for cut in cuts))


def _vespo(response: Response) -> Ratio:
    """log f = k·log W − λ·(W − 1) is linear in k and λ."""
    constants = []
    for sign in (1, -1):
        sides = [response.branches[sign, side] for side in (1, -1)]
        factors = np.concatenate([branch.factors for branch in sides])
        logs = np.log(np.concatenate([branch.ratios for branch in sides]))
        logs = logs[factors > 0.02] * (1 if response.slope.level == "product" else 2)
        found = np.linalg.lstsq(np.column_stack([logs, -np.expm1(logs)]), np.log(factors[factors > 0.02]))[0]
        constants += [round(shortest(float(x) + 1, 2e-5) - 1, 9) for x in found]
    return Vespo(*constants)


def _dppo(kind: type[DppoTv], response: Response) -> DppoTv:
    def limit(side: int) -> float:
        if (cut := response.branches[side, side].cut) is None:
            return math.inf
        now, near = np.full(2, math.log(CHANCES[side])), np.log([cut, cut * (1 + _RESOLUTION)])
        batch = Batch(np.ones(2, dtype=bool), np.zeros(()), logprobs=now, old_logprobs=now - near)
        at, beside = np.abs(kind().moved(Tokens(batch, "current", "old")))
        return shortest(float(at), abs(float(beside - at)))

    return kind(limit(-1), limit(1), _bound(response, -1, 1, "cap", math.inf))


def _penalties(subject: Subject, model: Model, response: Response) -> Iterator[Ratio]:
    """Rules that pull towards the old policy, which is all that they do where there are no advantages."""
    script = batches.without_signal(subject.batch())
    script = batches.with_ratios(script, batches.noise(script, 0.5, 1), subject.anchor)
    rest = model.predict(script)
    pull = subject.weights(script) - rest
    bounded = _possible(lambda: _dppo(PrimeRl, response))
    for rule in (Quadratic(), Regression(), *bounded):
        tau = scale(pull, model.having(ratio=replace(rule, tau=1.0)).predict(script) - rest)  # type: ignore[call-arg]
        if tau > 1e-9:
            yield replace(rule, tau=shortest(tau, 2e-5 * tau))  # type: ignore[call-arg]


def _off_policy_masks(subject: Subject, response: Response, to_sampler: Response | None) -> Iterator[Ratio]:
    """The mask and a clip can hide each other: move the other token alone, then the two opposite ways."""
    deltas = []
    if to_sampler is not None and (cut := getattr(to_sampler.branches.get((-1, -1)), "cut", None)):
        deltas.append(-math.log(cut) * (0.5 if to_sampler.slope.level == "product" else 1.0))
    if (-1, -1) in response.branches and response.slope.level in ("none", "token"):
        other, balanced = (
            Sweep(subject, "token", -1, moves=each).branches()[-1] for each in ((0, 1), (1, -1))
        )
        deltas += [-math.log(other.cut) / 2] if other.cut else []
        response = replace(response, branches=response.branches | {(-1, -1): balanced})
    for delta in dict.fromkeys(shortest(delta, _RESOLUTION) for delta in deltas):
        yield from (OffPolicyMask(delta, rule) for rule in usual(response))
