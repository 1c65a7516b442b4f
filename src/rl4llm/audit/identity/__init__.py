"""Which composition of the catalogue's pieces a target is, judged by its gradient alone.

The pieces are fitted one after another, each on batches where the later ones are silent: the
advantage and aggregation on policy, then the ratio rule, the sampler's correction and the KL term.
The whole composition must then predict fresh batches on which everything varies at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rl4llm.audit.findings import Skip
from rl4llm.audit.identity import naming, off_policy, on_policy, pairs, shaping, side_terms
from rl4llm.audit.identity.model import MATCH, Identity, Model, Observed, extremes, misfit, observe, scripts
from rl4llm.audit.subject import TOLERANCE, Crash, Subject, remembered
from rl4llm.losses.target import Feature

# Gradients that differ by less than 1e-12 count as equal, so below this overall factor anything would match.
_SMALLEST = 1e-10


@remembered
def identify(subject: Subject) -> tuple[Identity, Model | None]:
    """The identity, and the model if it holds on policy, which is all that consequences need."""
    try:
        if subject.misread > TOLERANCE:
            raise Skip("its gradient is not made of the sampled tokens' scores")
        if subject.traits.kind == "pairs":
            return pairs.identify(subject), None
        if not subject.has(Feature.REWARDS, Feature.ADVANTAGES):
            raise Skip("it takes no rewards or advantages")
        return _identify(subject)
    except (Skip, Crash) as reason:
        cause = f"it raised {reason}" if isinstance(reason, Crash) else str(reason)
        return Identity(summary=f"no match: {cause}"), None


class Fit(NamedTuple):
    """The nearest model, its error, the first piece in which it differs, and whether it holds on policy."""

    model: Model
    residual: float
    differs: str | None
    on_policy: bool


@remembered
def fitted(subject: Subject) -> Fit:
    model, residual = on_policy.fit(subject)
    differs = naming.ADVANTAGE if residual > MATCH else None
    if residual > naming.FAR:
        return Fit(model, residual, differs, False)
    if abs(model.scale) < _SMALLEST:
        raise Skip("its gradient is too small to tell its pieces apart")
    model, side = side_terms.fit(subject, model)
    if differs is None and side is not None:
        differs, residual = side
    if differs is None:
        residual = misfit(model, fresh(subject, stale=False))
        if residual > MATCH:
            differs = "how its terms combine" if subject.has_side_terms else naming.ADVANTAGE
    holds_on_policy = differs is None
    if subject.sees_stale:
        model = off_policy.fit(subject, model)
        stale = fresh(subject, stale=True)
        model = min(side_terms.twins(model), key=lambda twin: max(misfit(twin, stale), MATCH / 10))
        if differs is None:
            residual = max(residual, misfit(model, stale))
            differs = naming.STALE if residual > MATCH else None
    return Fit(model, residual, differs, holds_on_policy)


def _identify(subject: Subject) -> tuple[Identity, Model | None]:
    model, residual, differs, holds_on_policy = fitted(subject)
    model = model.having(mask_truncated=bool(shaping.masks_truncated(subject)))
    exceptions = () if differs else tuple(_exceptions(subject, model))
    return naming.identity(subject, model, residual, differs, exceptions), model if holds_on_policy else None


def _exceptions(subject: Subject, model: Model) -> Iterator[str]:
    shown = model.estimator.mask_truncated and not subject.traits.masks_truncated
    cut = [("in how a response that was cut off is counted", shaping.cut_short(subject))] if shown else []
    for name, script in (*extremes(subject), *cut):
        if model.top_share is not None and np.ptp(script.entropies()[script.mask]) < 1e-9:
            continue  # rounding would choose among its tokens
        with suppress(Skip, Crash):
            if misfit(model, observe(subject, [script], whole=True)) > 10 * TOLERANCE:
                yield name


def fresh(subject: Subject, stale: bool) -> list[Observed]:
    return observe(subject, scripts(subject, seed=100 + stale, everything=True, stale=stale), whole=True)
