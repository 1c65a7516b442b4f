"""The ratio rule and the sampler's correction: the simplest that predicts stale batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rl4llm.audit.findings import Skip
from rl4llm.audit.identity import rules
from rl4llm.audit.identity.model import MATCH, Model, misfit, observe, scripts
from rl4llm.audit.identity.side_terms import twins
from rl4llm.audit.subject import Subject
from rl4llm.audit.trials import ratios
from rl4llm.estimators.ratios.base import Ratio
from rl4llm.losses.target import Feature


def fit(subject: Subject, model: Model) -> Model:
    both = subject.has(Feature.OLD) and subject.has(Feature.SAMPLER)
    try:
        response = ratios.response(subject)
        to_sampler = ratios.measure_response(subject, sampler_only=True) if both else None
    except Skip:
        return model
    corrections = rules.corrections(to_sampler) if to_sampler else []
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

    usual = itertools.chain.from_iterable(map(placed, rules.usual(response)))
    error, best = min(map(scored, usual), key=lambda found: found[0])
    if error <= MATCH:
        return best
    # These take further probes, and are of no use as the nearest of many that do not fit.
    rarer = itertools.chain.from_iterable(map(placed, rules.rarer(subject, plain, response, to_sampler)))
    return next((candidate for error, candidate in map(scored, rarer) if error <= MATCH), best)
