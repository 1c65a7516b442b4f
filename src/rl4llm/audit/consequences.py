"""What training with the target does: its bias, its variance, and where it comes to rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.analyses.comparison import compare
from rl4llm.analyses.fixed_points import fixed_point
from rl4llm.audit import listing
from rl4llm.audit.bench import Bench, Crash, batches
from rl4llm.audit.identity import naming
from rl4llm.audit.identity.extras import AbsoluteKl, LateKl
from rl4llm.audit.identity.model import BY_LONGEST, Identity, Model
from rl4llm.audit.listing import Bias
from rl4llm.audit.results.findings import Skip
from rl4llm.errors import Rl4llmError
from rl4llm.estimators.aggregations import aggregation
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.kl import kl_term
from rl4llm.estimators.ratios.base import NO_RATIO
from rl4llm.tasks.catalogue import make_task

_LARGEST_GROUP = 16
"""Keeps the exact sums over groups to a second or two."""


@dataclass(frozen=True)
class Rest:
    """The fixed point on the default task, as the mean over its prompts."""

    beta: float
    reward: float
    kl_to_ref: float
    kl_to_optimal: float


@dataclass(frozen=True)
class Consequences:
    source: str
    sentences: tuple[str, ...]
    bias: tuple[Bias, ...] = ()
    fixed_point: Rest | None = None


def consequences(bench: Bench, identity: Identity, model: Model | None) -> Consequences:
    try:
        if bench.traits.kind == "pairs":
            found = Consequences("closed form", tuple(_of_pairs(identity)))
        elif model is not None and _summable(model):
            found = _exact(bench, model)
            if not identity.matches and found.source == "exact engine":
                note = "On policy it equals the nearest composition, and these figures are on policy."
                found = replace(found, sentences=(note, *found.sentences))
        else:
            found = _listed(bench)
        return replace(found, sentences=(*found.sentences, *_first_step(bench)))
    except (Skip, Crash) as reason:
        cause = f"it raised {reason}" if isinstance(reason, Crash) else reason
        return Consequences("none", (f"Its bias and variance could not be worked out: {cause}.",))


def _summable(model: Model) -> bool:
    """Whether the engine can sum over the default task's groups for it."""
    separable = replace(model, late_kl=None).whole.advantage.structure.separable
    return separable and model.scaling != BY_LONGEST


def _exact(bench: Bench, model: Model) -> Consequences:
    traits = bench.traits
    size = min(traits.trained_group_size or traits.group_size or 8, _LARGEST_GROUP)
    estimator, assumed = _trainable(model)
    size = max(size, estimator.min_group)
    # The task's own longest length stands in for the target's.
    estimator = replace(estimator, aggregation=aggregation(naming.aggregation_of(model)))
    factor = naming.own_scale(model) * (size if model.scaling in ("rows", "group size") else 1)
    rows = []
    try:
        for task in ("default", "eos"):
            plain = replace(estimator, kl=None, entropy_bonus=0.0)
            row = compare([plain], task, group_size=size).rows[-1]
            rows.append(
                Bias(task, size, _times(row.scale, factor), _times(row.cosine, np.sign(factor)),
                     _times(row.variance, factor**2), _times(row.useful_snr, np.sign(factor)), row.exact)
            )  # fmt: skip
    except Rl4llmError:
        return _listed(bench)
    rest, resting = _rest(bench, estimator, model, size) if factor > 0 else (None, [])
    return Consequences("exact engine", (*assumed, *_about(rows), *resting), tuple(rows), rest)


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else float(value * factor)


def _trainable(model: Model) -> tuple[Estimator, list[str]]:
    """The estimator on policy, with whatever half the target leaves out filled in."""
    estimator = replace(replace(model, late_kl=None).whole, ratio=NO_RATIO, correction=None)
    if model.only_advantages:
        return estimator, ["These figures assume a loss that sums over each response's tokens."]
    if model.given_advantages and estimator.whiten is None:
        name = naming.entry_name(naming.spellings(model, model.estimator.ratio != NO_RATIO)[0])
        estimator = replace(estimator, advantage=CATALOGUE[name].build().advantage)
        return estimator, [f"These figures assume that it is given {name}'s advantages."]
    if model.given_advantages:
        return estimator, ["These figures assume that it is given the rewards as advantages."]
    batched = estimator.spans_batch or model.one_group
    return estimator, ["These figures are for batches of one group."] * batched


def _with_late_kl(estimator: Estimator, late: LateKl, size: int) -> Estimator | None:
    """A catalogue KL term with the same expected update at one length, where there is one."""
    advantage = estimator.advantage
    if estimator.whiten is not None or late.formula != "k1":
        return None
    if not late.to_go:
        return replace(estimator, kl=kl_term("k2-loss", late.beta))
    # In the reward, a linear baseline would scale the KL cost as it does the response's own reward.
    linear = advantage.structure.linear and advantage.structure.linear(size)
    return None if linear is None else replace(estimator, kl=kl_term("k1-reward", late.beta / linear[0]))


def _in_one_aggregation(bench: Bench, estimator: Estimator, model: Model, size: int) -> Estimator:
    """The default task's responses have one length, so a term averaged apart only has another weight."""
    length = make_task("default").language.length
    script = batches.build(bench.traits, [[length] * size], [np.arange(size).tolist()])

    def relative(how: str | None) -> float:
        return float(model.shares(script, how)[0, 0] / model.shares(script)[0, 0])

    kl = estimator.kl and replace(estimator.kl, beta=estimator.beta * relative(model.kl_apart))
    return replace(estimator, kl=kl, entropy_bonus=estimator.entropy_bonus * relative(model.entropy_apart))


def _rest(bench: Bench, estimator: Estimator, model: Model, size: int) -> tuple[Rest | None, list[str]]:
    own = model.late_kl.beta if model.late_kl else estimator.beta
    if model.late_kl is not None:
        if (twin := _with_late_kl(estimator, model.late_kl, size)) is None or not model.late_kl.beta:
            return None, ["The exact engine has no fixed point for a KL term placed as this one is."]
        estimator = twin
    if isinstance(estimator.kl, AbsoluteKl):
        return None, ["The exact engine has no fixed point for a KL term of this form."]
    if not estimator.beta:
        return None, ["It has no KL term, so nothing holds it near the reference."]
    estimator = _in_one_aggregation(bench, estimator, model, size)
    try:
        row = fixed_point([estimator], "default", group_size=size).rows[-1]
    except Rl4llmError as reason:
        return None, [f"Its fixed point could not be worked out: {reason}."]
    at = f"At its own β of {own:g}"
    at += "" if np.isclose(own, estimator.beta) else f", which acts there as {estimator.beta:.3g},"
    if row.boundary:
        return None, [f"{at} nothing holds it: on the default task it runs on until tokens are ruled out."]
    if not row.converged or row.reward is None or row.kl_to_ref is None or row.kl_to_optimal is None:
        return None, [f"{at} its fixed point is not known: {row.note}."]
    rest = Rest(estimator.beta, row.reward, row.kl_to_ref, row.kl_to_optimal)
    where = "at π*" if rest.kl_to_optimal < 1e-6 else f"{rest.kl_to_optimal:.2g} nats from π*"
    return rest, [
        f"{at} it rests {where}, the best policy for that β, on the default "
        f"task: reward {rest.reward:.3g}, {rest.kl_to_ref:.3g} nats from the reference."
    ]


def _listed(bench: Bench) -> Consequences:
    row, how = listing.bias_and_variance(bench)
    return Consequences("the target itself", (how, *_about([row])), (row,))


def _about(rows: list[Bias]) -> Iterator[str]:
    for row in rows:
        where = f"On the {row.task} task" + ", where lengths vary," * (row.task != "default")
        if row.scale is None or row.cosine is None:
            yield f"{where} its expected gradient is 0."
        elif row.cosine < 1 - 1e-6:
            angle = np.degrees(np.arccos(np.clip(row.cosine, -1, 1)))
            yield f"{where} its expected gradient points {angle:.3g}° away from the true one."
        elif abs(row.scale - 1) < 1e-5:
            yield f"{where} it is unbiased."
        else:
            yield f"{where} it follows the true gradient, scaled by {row.scale:.3g}."


def _first_step(bench: Bench) -> Iterator[str]:
    if bench.traits.kind != "loss":
        return
    outcome = bench.run(bench.batch(lengths=((3,),)))
    size = float(np.abs(outcome.weights).sum())
    if outcome.loss is None or not size > 0:
        return
    if abs(outcome.loss) < 1e-5 * size:
        yield "Its loss is 0 at the first step while its gradient is not: that is normal."
    yield "The loss's value is no measure of progress, and may rise as it learns: watch the reward."


def _of_pairs(identity: Identity) -> Iterator[str]:
    if not identity.matches:
        yield "It is no known preference loss, and a loss on pairs has no policy gradient to be biased from."
    elif identity.matches[0].startswith("dpo(") and identity.matches[0].endswith(")"):
        beta = identity.constants["beta"]
        yield f"With Bradley–Terry labels on enough pairs it rests at π* for β = {beta:g}."
    else:
        yield "Unlike DPO's, its optimum under Bradley–Terry labels is in general not π*."
