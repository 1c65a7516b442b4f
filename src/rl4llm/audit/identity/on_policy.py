"""The advantage and the aggregation, from batches with no stale samples and no KL."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import least_squares, minimize_scalar

from rl4llm.audit.findings import Skip, gap, scale
from rl4llm.audit.identity import shaping
from rl4llm.audit.identity.extras import Guarded, Rescaled
from rl4llm.audit.identity.model import (
    AGGREGATIONS,
    MATCH,
    SCALINGS,
    Model,
    Observed,
    observe,
    scripts,
    shortest,
)
from rl4llm.audit.subject import Crash, Subject
from rl4llm.estimators.advantages import baselines
from rl4llm.estimators.advantages.across import JamesStein, OtherPrompts
from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.advantages.group import (
    BestOfK,
    BestOnly,
    Centred,
    InverseLength,
    LeaveOneOutStandardised,
    LengthWeighted,
    MeanNormalised,
    Reward,
    Standardised,
)
from rl4llm.estimators.advantages.stepwise import Gae, OptimalToken
from rl4llm.estimators.aggregations import aggregation
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.whitening import Whiten
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

_EPSILONS = (
    *(float(f"1e-{power}") for power in range(16, 2, -1)),
    0.005,
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.5,
    1.0,
)
_HOPELESS = 0.1
"""An error on large rewards that no epsilon would explain."""
_RARE = (BestOnly, Rescaled, LeaveOneOutStandardised, OptimalToken, OtherPrompts, JamesStein, InverseLength)
"""Of no use as the nearest of many that do not fit."""
_TINY = (1e-3, 1e-6)
"""Reward scales at which an epsilon shows."""


def fit(subject: Subject) -> tuple[Model, float]:
    """The simplest model that fits, or else the nearest, and its residual."""
    overlong = shaping.overlong(subject)
    # Taking off what it does without rewards would take off a cost on length too.
    seen = partial(observe, subject, whole=overlong is not None)
    observed = seen(scripts(subject, seed=0))
    around: dict[str, Any] = {"overlong": overlong, "top_share": shaping.top_share(subject, observed)}
    # Candidates are ranked on rewards far apart, where an epsilon hardly shows.
    spread = [s.but(rewards=np.resize([10.0, 0.0, 4.0, 9.0, 1.0], s.rows)) for s, _ in observed[:2]]
    large = seen(spread)
    candidates = (replace(model, **around) for model in _candidates(subject, observed, overlong is not None))
    rough = [scaled(_with_lambda(model, observed), large) for model in candidates]
    rough = [
        each for each in rough if each[1] < _HOPELESS or not isinstance(each[0].estimator.advantage, _RARE)
    ]
    # Rounded, so that candidates which fit alike stay in order of simplicity.
    rough.sort(key=lambda found: round(np.log10(max(found[1], MATCH)), 2))
    fits = []
    for model, error in rough[:8]:
        fits.append(_with_epsilon(model, observed) if error < _HOPELESS else scaled(model, observed))
        # At one group size, G/(G - 1) and the choice of ddof are mere factors, so several can fit.
        if fits[-1][1] <= MATCH and subject.traits.group_size is None:
            break
    model, residual = min(fits, key=lambda found: (max(found[1], MATCH), _digits(found[0].scale)))
    if residual <= MATCH:
        model = _with_ties(subject, _refined(subject, model, observed))
    return model, residual


def times(script: Script, unit: float) -> Script:
    return script.but(**{name: unit * getattr(script, name) for name in ("rewards", "advantages", "values")})


def _digits(factor: float) -> int:
    """How long the factor, or its inverse, is to write."""
    return min(len(f"{shortest(x, 1e-5 * abs(x)):g}") for x in (factor, 1 / factor)) if factor else 99


def _varies_along_rows(observed: list[Observed]) -> bool:
    script, weights = observed[0]
    return gap(weights[:, :1] * script.mask, weights * script.mask) > 1e-4


def _candidates(subject: Subject, observed: list[Observed], per_response: bool) -> Iterator[Model]:
    given = subject.has(Feature.ADVANTAGES) or not subject.has(Feature.REWARDS)
    bare = subject.traits.kind == "advantage"
    critic = subject.has(Feature.VALUES)
    linear: list[Advantage] = [Reward()] if given else [Reward(), Centred(), Centred(leave_one_out=True)]
    if stepwise := not (given or per_response) and _varies_along_rows(observed):
        linear.append(Gae(baselines.state_value if critic else None))
    shaped: list[Advantage] = [Standardised(1, 0.0), Standardised(0, 0.0), MeanNormalised(), LengthWeighted()]
    shaped += [BestOfK(2), BestOfK(4), BestOnly(1, 0.0), Rescaled()]
    shaped += [] if per_response else [OtherPrompts(), JamesStein()]  # a cost on length wraps one group's
    shaped += [InverseLength(Standardised(1, 0.0), alpha) for alpha in (1.0, 0.75, 0.5)]
    shaped += [LeaveOneOutStandardised(ddof, 0.0) for ddof in (1, 0)]
    choices: list[tuple[Advantage, Whiten | None, bool]] = [(a, None, False) for a in linear]
    if not given:
        choices += [(a, None, False) for a in shaped] + [(a, None, True) for a in linear[1:3]]
        choices.append((Standardised(1, 1e-6), Whiten(), False))
    if stepwise:
        choices.append((OptimalToken(), None, False))
    for advantage, per_token, centre, ddof in itertools.product(linear, (False, True), (True, False), (1, 0)):
        for of_rewards in (False, True) if isinstance(advantage, Centred) and not centre else (False,):
            choices.append((advantage, Whiten(per_token, of_rewards, centre, ddof, 0.0, 0.0), False))
    for (advantage, whiten, one_group), how in itertools.product(choices, AGGREGATIONS[: 1 if bare else 4]):
        estimator = Estimator(advantage, aggregation(how), whiten=whiten)
        yield Model(estimator, 1.0, "", given, bare, one_group, critic and isinstance(advantage, Gae))


def scaled(model: Model, observed: list[Observed]) -> tuple[Model, float]:
    """The model with its best overall factor, and the worst batch's relative error."""
    unit = replace(model, scale=1.0, scaling="")
    usable = [(s, w) for s, w in observed if s.group_size >= model.estimator.min_group and w.any()]
    pairs = [(unit.predict(s) / np.linalg.norm(w), w / np.linalg.norm(w)) for s, w in usable]
    best = (unit, np.inf)
    for name, grows in SCALINGS.items():
        grown = [(grows(script) * p, w) for (script, _), (p, w) in zip(usable, pairs, strict=True)]
        size = sum(float(np.sum(p * p)) for p, _ in grown)
        if size == 0:
            break
        factor = sum(float(np.sum(p * w)) for p, w in grown) / size
        error = max(gap(factor * p, w) for p, w in grown)
        if error < best[1] / 2 and best[1] > MATCH:
            best = replace(unit, scale=factor, scaling=name), error
    return best


def _with_lambda(model: Model, observed: list[Observed]) -> Model:
    """Fit GAE's λ and the discount. Without a critic only their product shows, as the discount."""
    advantage = model.estimator.advantage
    if not isinstance(advantage, Gae):
        return model
    script, weights = observed[0]

    def at(lam: float, gamma: float) -> Model:
        lam = float(lam) if model.takes_values else 1.0
        return model.having(advantage=Gae(advantage.critic, lam, gamma=float(gamma)))

    def errors(x: Floats) -> Floats:
        predicted = at(*np.clip(x, 0, 1)).predict(script)
        return (scale(weights, predicted) * predicted - weights).ravel() / max(
            float(np.linalg.norm(weights)), 1e-12
        )

    found = least_squares(errors, [0.9, 0.97], bounds=(0, 1), method="dogbox", max_nfev=8).x
    return at(*(round(shortest(x + 1, 1e-5) - 1, 6) for x in found))


def _epsilons(model: Model) -> list[Callable[[float], Model]]:
    """Each place where this model could have an epsilon."""
    advantage: Any = model.estimator.advantage
    whiten = model.estimator.whiten
    if whiten is not None:
        return [
            lambda eps: model.having(whiten=replace(whiten, eps=eps, root_eps=0.0)),
            lambda eps: model.having(whiten=replace(whiten, eps=0.0, root_eps=eps)),
        ]
    if isinstance(advantage, MeanNormalised | BestOnly | LeaveOneOutStandardised):
        return [lambda eps: model.having(advantage=replace(advantage, eps=eps))]
    if isinstance(advantage, InverseLength):
        return [lambda eps: model.having(advantage=replace(advantage, inner=Standardised(1, eps)))]
    if isinstance(advantage, Standardised):
        return [
            lambda eps: model.having(advantage=Standardised(advantage.ddof, eps)),
            lambda eps: model.having(advantage=Guarded(advantage.ddof, eps)),
            lambda eps: model.having(advantage=Guarded(advantage.ddof, eps, "max(σ, eps)")),
        ]
    return []


def _with_epsilon(model: Model, observed: list[Observed]) -> tuple[Model, float]:
    places = _epsilons(model)
    best = scaled(places[0](0.0) if places else model, observed)
    for place in places:
        if best[1] <= MATCH:
            break
        best = min(best, _search(place, observed), key=lambda found: found[1])
    return best


def _search(place: Callable[[float], Model], observed: list[Observed]) -> tuple[Model, float]:
    def at(eps: float) -> tuple[Model, float]:
        return scaled(place(float(eps)), observed)

    nearest = min(_EPSILONS, key=lambda eps: at(eps)[1])
    if (found := at(nearest))[1] <= MATCH:
        return found
    reach = 0.4 if nearest > 1e-3 else 1
    bounds = (np.log10(nearest) - reach, np.log10(nearest) + reach)
    power = minimize_scalar(lambda x: at(10**x)[1], bounds=bounds, options={"xatol": 1e-6}).x
    rounded = (at(float(f"{10**power:.{digits}g}")) for digits in range(1, 6))
    return next((found for found in rounded if found[1] <= MATCH), at(10**power))


def _refined(subject: Subject, model: Model, observed: list[Observed]) -> Model:
    """Shrink the rewards until the epsilon shows."""
    if not _epsilons(model):
        return model
    script = observed[0][0]
    for unit in _TINY:
        try:
            observed = [*observed, *observe(subject, [times(script, unit)], model.overlong is not None)]
            found, residual = _with_epsilon(model, observed)
        except (Skip, Crash):
            residual = np.inf
        if residual > MATCH:
            note = f"its epsilon: with rewards as small as {unit:g} it guards its divisor in another way"
            return replace(model, notes=(*model.notes, note))
        model = found
    return model


def _with_ties(subject: Subject, model: Model) -> Model:
    """Whether a group of equal rewards is left out of the count, as dynamic sampling does."""
    if model.only_advantages or model.one_group:
        return model
    try:
        ((script, weights),) = observe(subject, [tied(subject)], model.overlong is not None)
    except (Skip, Crash):
        return model
    both = (model, model.having(dynamic=True))
    return min(both, key=lambda each: max(gap(each.predict(script), weights), MATCH))


def tied(subject: Subject) -> Script:
    return subject.batch(2, rewards=((1.0, 0.0), (1.0,)))
