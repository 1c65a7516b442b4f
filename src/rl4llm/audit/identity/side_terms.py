"""The KL term and the entropy bonus."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import least_squares

from rl4llm.audit.findings import gap, scale
from rl4llm.audit.identity.extras import AbsoluteKl, LateKl
from rl4llm.audit.identity.model import (
    AGGREGATIONS,
    MATCH,
    Model,
    Observed,
    misfit,
    observe,
    scripts,
    shortest,
)
from rl4llm.audit.subject import TOLERANCE, Subject
from rl4llm.audit.trials import batches
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.advantages.stepwise import Gae, OptimalToken
from rl4llm.estimators.kl import KINDS, kl_term
from rl4llm.losses.target import Feature

Mismatch = tuple[str, float]


def fit(subject: Subject, model: Model) -> tuple[Model, Mismatch | None]:
    model, kl = _kl(subject, model) if subject.has(Feature.REF) else (model, None)
    model, bonus = entropy(subject, model)
    return model, kl or bonus


def twins(model: Model) -> Iterator[Model]:
    """The model, and those that differ from it only on stale samples."""
    yield model
    if isinstance(model.estimator.advantage, OptimalToken):
        yield replace(model, scores_of="current")
    if model.late_kl is not None:
        yield replace(model, late_kl=replace(model.late_kl, frozen=True))
    if (kl := model.estimator.kl) is None:
        return
    if kl.kind == "k2-loss":
        yield model.having(kl=kl_term("k3-ratio-loss", kl.beta))
        for frozen in (False, True) if model.kl_apart is None else ():
            yield replace(model.having(kl=None), late_kl=LateKl(kl.beta, False, frozen))
    if kl.in_reward:
        yield model.having(kl=replace(kl, frozen=True))


def _kl(subject: Subject, model: Model) -> tuple[Model, Mismatch | None]:
    first, second = list(scripts(subject, seed=30, everything=True))[1:4:2]
    # With no rewards the KL term is all of the gradient, however small β is.
    observed = observe(subject, [first, second, batches.without_signal(second)], whole=True)
    at_reference = batches.with_tables(second, second.tables["current"])
    unmoved = gap(subject.weights(second), subject.weights(at_reference)) < 1e-7
    if unmoved and (not subject.has_side_terms or misfit(model, observed) <= MATCH):
        return model, None
    best = (model, np.inf)
    for kind in _kinds(model):
        best = min(best, _with_beta(model, kind, observed), key=lambda found: found[1])
        if best[1] <= MATCH:
            return best[0], None
    return (model, None) if unmoved else (best[0], ("its KL term", best[1]))


def _kinds(model: Model) -> Iterator[Callable[[float], Model]]:
    """Each KL term, as a function of β."""

    def with_kl(base: Model, kind: str, beta: float) -> Model:
        return base.having(kl=kl_term(kind, abs(float(beta))))

    def with_late_kl(to_go: bool, formula: str, beta: float) -> Model:
        return replace(model, late_kl=LateKl(abs(float(beta)), to_go, formula=formula))

    for name, kind in KINDS.items():
        if not kind.place.on_states:
            yield partial(with_kl, model, name)
        # The reward and the reward-to-go part ways only once a KL cost is paid along the way.
        if kind.place.in_reward and model.estimator.advantage == Reward():
            yield partial(with_kl, model.having(advantage=Gae()), name)
    yield from (partial(with_late_kl, to_go, "k1") for to_go in (True, False))
    for how in () if model.only_advantages else AGGREGATIONS:
        for name in ("k3-loss", "k2-loss", "k1-loss", "k3-sequence-loss"):
            yield partial(with_kl, replace(model, kl_apart=how), name)
    yield from (partial(with_late_kl, True, formula) for formula in ("k2", "k3"))
    yield lambda beta: model.having(kl=AbsoluteKl("abs-loss", abs(float(beta))))


def _with_beta(model: Model, at: Callable[[float], Model], observed: list[Observed]) -> tuple[Model, float]:
    def errors(beta: np.ndarray) -> np.ndarray:
        usable = [(s, w) for s, w in observed if s.group_size >= model.estimator.min_group]
        parts = [(at(beta[0]).predict(s) - w) / max(float(np.linalg.norm(w)), 1e-9) for s, w in usable]
        return np.concatenate([np.zeros(1), *(part.ravel() for part in parts)])

    script, weights = observed[1 % len(observed)]
    base = model.predict(script)
    guess = abs(1e-3 * scale(weights - base, at(1e-3).predict(script) - base)) or 1e-3
    beta = abs(float(least_squares(errors, [guess], x_scale=guess, max_nfev=12, method="lm").x[0]))
    rounded = (at(float(f"{beta:.{digits}g}")) for digits in range(1, 6))
    found = next((each for each in rounded if misfit(each, observed) <= MATCH), at(float(f"{beta:.5g}")))
    return found, misfit(found, observed)


def entropy(subject: Subject, model: Model) -> tuple[Model, Mismatch | None]:
    """The part of the gradient that lies along no token's score."""
    if subject.traits.kind != "loss" or not subject.has_side_terms:
        return model, None
    staged = [batches.without_signal(script) for script in list(scripts(subject, seed=40))[::3]]
    outcomes = [subject.run(script) for script in staged]
    found = np.concatenate(
        [np.ravel(0.0 if o.entropy_weights is None else o.entropy_weights) for o in outcomes]
    )
    whole = outcomes[0].gradient(staged[0])
    unexplained = gap(replace(outcomes[0], logit_gradient=None).gradient(staged[0]), whole)
    if unexplained > TOLERANCE and np.abs(whole).max() > 1e-7:
        return model, ("a term on the logits that is no entropy bonus", unexplained)
    if not np.abs(found).max() > 1e-9:
        return model, None
    fits = []
    for how in (None, *AGGREGATIONS):
        shares = np.concatenate([model.having(dynamic=False).shares(s, how).ravel() for s in staged])
        bonus = scale(found, shares)
        fitted = replace(model, entropy_apart=how).having(entropy_bonus=shortest(bonus, 1e-4 * abs(bonus)))
        fits.append((fitted, gap(bonus * shares, found)))
    model, residual = min(fits, key=lambda each: max(each[1], 10 * MATCH))
    return model, ("how its entropy bonus is averaged", residual) if residual > 10 * MATCH else None
