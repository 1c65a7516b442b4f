"""Which composition of the catalogue's pieces a target is, judged by its gradient alone.

The pieces are fitted one after another, each on batches where the later ones are silent: the
advantage and aggregation on policy, then the ratio rule, the sampler's correction and the KL term.
The whole composition must then predict fresh batches on which everything varies at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from rl4llm.audit.bench import TOLERANCE, Bench, Crash
from rl4llm.audit.identity import naming, off_policy, on_policy, pairs, side_terms
from rl4llm.audit.identity.model import MATCH, Identity, Model, Observed, extremes, misfit, observe, scripts
from rl4llm.audit.results.findings import Skip
from rl4llm.losses.target import Feature


def identify(bench: Bench) -> tuple[Identity, Model | None]:
    """The identity, and the model if it holds on policy, which is all that consequences need."""
    try:
        if bench.misread > TOLERANCE:
            raise Skip("its gradient is not made of the sampled tokens' scores")
        if bench.traits.kind == "pairs":
            return pairs.identify(bench), None
        if not bench.has(Feature.REWARDS, Feature.ADVANTAGES):
            raise Skip("it takes no rewards or advantages")
        return _identify(bench)
    except (Skip, Crash) as reason:
        cause = f"it raised {reason}" if isinstance(reason, Crash) else str(reason)
        return Identity(summary=f"no match: {cause}"), None


def _identify(bench: Bench) -> tuple[Identity, Model | None]:
    model, residual = on_policy.fit(bench)
    differs = naming.ADVANTAGE if residual > MATCH else None
    if residual > naming.FAR:
        return naming.identity(bench, model, residual, differs), None
    model, side = side_terms.fit(bench, model)
    if differs is None and side is not None:
        differs, residual = side
    if differs is None:
        residual = misfit(model, _fresh(bench, stale=False))
        if residual > MATCH:
            differs = "how its terms combine" if bench.has_side_terms else naming.ADVANTAGE
    holds_on_policy = differs is None
    if bench.sees_stale:
        model = off_policy.fit(bench, model)
        fresh = _fresh(bench, stale=True)
        model = min(side_terms.twins(model), key=lambda twin: max(misfit(twin, fresh), MATCH / 10))
        if differs is None:
            residual = max(residual, misfit(model, fresh))
            differs = naming.STALE if residual > MATCH else None
    exceptions = () if differs else tuple(_exceptions(bench, model))
    return naming.identity(bench, model, residual, differs, exceptions), model if holds_on_policy else None


def _exceptions(bench: Bench, model: Model) -> Iterator[str]:
    for name, script in extremes(bench):
        with suppress(Skip, Crash):
            if misfit(model, observe(bench, [script], whole=True)) > 10 * TOLERANCE:
                yield name


def _fresh(bench: Bench, stale: bool) -> list[Observed]:
    return observe(bench, scripts(bench, seed=100 + stale, everything=True, stale=stale), whole=True)
