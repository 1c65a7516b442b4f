"""How a target differs from the estimator that its author meant.

The verdict comes from gradients alone. The fitted model only fills in what the spelling leaves open, and
says what the target has in place of a piece that differs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rl4llm.audit.findings import Skip, percent
from rl4llm.audit.identity import fitted, fresh, identify, naming, on_policy, pairs, shaping, side_terms
from rl4llm.audit.identity.extras import Guarded
from rl4llm.audit.identity.model import (
    BY_LONGEST,
    BY_WIDTH,
    MATCH,
    Model,
    Observed,
    misfit,
    observe,
    scripts,
    token_part,
)
from rl4llm.audit.subject import TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import number, unknown
from rl4llm.estimators.advantages.group import Overlong, Reward
from rl4llm.estimators.advantages.stepwise import TopEntropy
from rl4llm.estimators.aggregations import MAX_LENGTH, TOKEN_SUM
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.catalogue import CATALOGUE, entry_name
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio, Tokens
from rl4llm.estimators.resolver import estimator
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature
from rl4llm.plumbing.spelling import canonical, parse_call

_SAME = 5 * MATCH
_KL = "its KL term"
# Each piece's fields in the estimator, and in the model around it.
_PIECES = {
    "aggregation": (("aggregation",), ()),
    "advantage": (
        ("advantage", "whiten"),
        ("one_group", "takes_values", "overlong", "top_share"),
    ),
    "dynamic sampling": (("dynamic",), ()),
    "KL term": (("kl",), ("late_kl", "kl_apart")),
    "ratio rule": (("ratio",), ()),
    "correction": (("correction",), ()),
    "ratio": ((), ("old", "takes_sampler")),
}


def difference(subject: Subject, spelling: str) -> str | None:
    """None if the target's gradient is a positive multiple of that estimator's; else what differs."""
    with np.errstate(all="ignore"):
        try:
            if " with " in spelling or " on " in spelling:
                return _from_a_match(subject, spelling)
            return (
                _from_pairs(subject, spelling)
                if subject.traits.kind == "pairs"
                else _difference(subject, spelling)
            )
        except Crash as reason:
            raise Skip(f"it raised {reason}") from reason


def _from_a_match(subject: Subject, spelling: str) -> str | None:
    """A match that needs words beside its spelling can be expected as the audit prints it."""
    identity = identify(subject)[0]
    return None if spelling in identity.matches else f"the audit finds {identity.summary}"


def _from_pairs(subject: Subject, spelling: str) -> str | None:
    name, options = parse_call(spelling)
    if canonical(name) not in pairs.NAMES:
        raise unknown("loss on pairs", name, pairs.NAMES)
    for option, value in options.items():
        if option != "beta":
            raise unknown(f"option of {name},", option, ["beta"])
        number("beta", value, 0, above=True)
    identity = identify(subject)[0]
    if identity.matches and identity.constants["scale"] > 0:
        beta = identity.constants["beta"]
        if identity.matches[0] == f"{canonical(name)}(beta={beta:.6g})":
            wanted = options.get("beta", beta)
            return (
                None if np.isclose(beta, wanted, rtol=1e-4, atol=0) else f"its β is {beta:g}, not {wanted:g}"
            )
    return f"the audit finds {identity.summary}"


def _difference(subject: Subject, spelling: str) -> str | None:
    name, stated = parse_call(spelling)
    if entry_name(name) is None:
        raise unknown("estimator", name, CATALOGUE, "`rl4llm list` shows all.")
    whole = estimator(spelling)
    meant = _seen_as(subject, whole)
    subject.need_weights()
    subject.need(Feature.REWARDS, Feature.ADVANTAGES)
    found = fitted(subject).model
    if found.scaling == BY_WIDTH and found.estimator.aggregation == TOKEN_SUM:
        found = replace(found, scaling="").having(aggregation=MAX_LENGTH)
    meant = _with_what_is_open(meant, found, stated)
    stages = dict(_stages(subject, meant, found, "eps" in stated))
    plain = stages[naming.ADVANTAGE]

    def error(model: Model, stage: str) -> float:
        model = _rescaled(model, plain)
        if stage == naming.ADVANTAGE:
            model = _without_side_terms(model)
        return min(misfit(each, stages[stage]) for each in _frozen_or_not(model))

    holds = [stage for stage in stages if error(found, stage) <= _SAME]
    failed = [stage for stage in stages if error(meant, stage) > _SAME]
    pieces: tuple[str, ...] = ()
    if set(failed) & set(holds):
        subsets = (itertools.combinations(_PIECES, count) for count in range(1, len(_PIECES) + 1))
        pieces = next(
            (
                each
                for each in itertools.chain.from_iterable(subsets)
                if all(error(_adopting(meant, found, each), stage) <= _SAME for stage in holds)
            ),
            (),
        )
    if naming.STALE in holds:
        pieces += tuple(each for each in _unequal_rules(meant, found) if each not in pieces)
    clauses = [_described(piece, meant, found) for piece in pieces]
    unexplained = [stage for stage in failed if not (pieces and stage in holds)]
    if unexplained:
        size = error(_adopting(meant, found, pieces), unexplained[0])
        clauses.append(f"it differs in {unexplained[0]}" + (f", by {percent(size)}" if size < 1 else ""))
    else:
        clauses += _scale_and_entropy(subject, _rescaled(_adopting(meant, found, pieces), plain))
    asked = whole.correction is not None or ("ratio" in stated and whole.ratio != NO_RATIO)
    if asked and not (subject.sees_stale or meant.only_advantages):
        clauses.append("it is given no old policy and no sampler, so it has no ratio")
    if (masks := shaping.masks_truncated(subject)) not in (None, whole.mask_truncated):
        clauses.append(f"it {'masks' if masks else 'trains on'} truncated responses")
    return "; ".join(clauses) or None


def _seen_as(subject: Subject, meant: Estimator) -> Model:
    """The part of the estimator that this kind of target computes."""
    given = subject.has(Feature.ADVANTAGES) or not subject.has(Feature.REWARDS)
    model = Model(meant, given_advantages=given, only_advantages=subject.traits.kind == "advantage")
    advantage = meant.advantage
    if isinstance(advantage, TopEntropy):
        model, advantage = replace(model, top_share=advantage.share), advantage.inner
    if isinstance(advantage, Overlong):
        limit = advantage.limit or 0
        if not given and limit - (advantage.buffer or limit / 5) >= shaping.LONGEST:
            raise Skip(f"that cost starts beyond {shaping.LONGEST} tokens, the longest response it is shown")
        options = {key: getattr(advantage, key) for key in ("buffer", "limit", "penalty")}
        model, advantage = replace(model, overlong=None if given else options), advantage.inner
    if not given and advantage.structure.source is not None:
        if not subject.has(Feature.VALUES):
            raise Skip("that subtracts a baseline or a critic's values, and it is given none")
        model = replace(model, takes_values=True)
    model = model.having(advantage=Reward() if given else advantage)
    if model.only_advantages:
        model = model.having(kl=meant.reward_kl, entropy_bonus=0.0, dynamic=False)
    if not subject.sees_stale:
        return model.having(ratio=NO_RATIO, correction=None)
    old = "old" if subject.has(Feature.OLD) else "sampler"
    return replace(model, old=old, takes_sampler=subject.has(Feature.OLD) and subject.has(Feature.SAMPLER))  # type: ignore[arg-type]


def _with_what_is_open(meant: Model, found: Model, stated: Mapping[str, Any]) -> Model:
    """With the target's guards and β where the spelling gives none, and without what is done outside it."""
    ours, theirs = meant.estimator, found.estimator
    if naming.kind_of(theirs.advantage) is type(ours.advantage):
        advantage: Any = ours.advantage
        if isinstance(theirs.advantage, Guarded) and "eps" not in stated:
            advantage = replace(theirs.advantage, ddof=advantage.ddof)
        left_open = ({"ddof", "eps"} - stated.keys()) & vars(advantage).keys()
        guards = {key: getattr(theirs.advantage, key) for key in left_open}
        ours = replace(ours, advantage=replace(advantage, **guards))
    if ours.whiten and theirs.whiten:
        guards = {key: getattr(theirs.whiten, key) for key in ("ddof", "eps", "root_eps")}
        ours = replace(ours, whiten=replace(ours.whiten, **guards))
    if ours.kl and "beta" not in stated and (other := theirs.kl or found.late_kl):
        ours = replace(ours, kl=replace(ours.kl, beta=other.beta))
    if ours.aggregation == MAX_LENGTH and theirs.aggregation == TOKEN_SUM:
        ours = replace(ours, aggregation=TOKEN_SUM)  # its longest length is a constant
    if meant.given_advantages:
        # These may have gone into the advantages.
        ours = replace(ours, whiten=theirs.whiten and ours.whiten, dynamic=theirs.dynamic and ours.dynamic)
        ours = replace(ours, kl=None) if ours.reward_kl and not (theirs.kl or found.late_kl) else ours
    return replace(meant, estimator=ours, scores_of=found.scores_of)


def _stages(subject: Subject, meant: Model, found: Model, tiny: bool) -> Iterator[tuple[str, list[Observed]]]:
    """Batches that wake one more part each. With `tiny` rewards an epsilon shows."""
    plain = [*scripts(subject, seed=0), on_policy.tied(subject)]
    plain += [on_policy.times(plain[0], 1e-3)] * tiny
    if found.overlong or meant.overlong:
        plain.append(subject.batch(1, 8, lengths=((shaping.LONGEST, 2, 15, 30, 60, 90, 105, 120),)))
    yield naming.ADVANTAGE, observe(subject, plain, whole=found.overlong is not None)
    moved = fresh(subject, stale=False)
    yield _KL, moved + _quiet(subject, moved[-1][0])
    if subject.sees_stale:
        late = fresh(subject, stale=True)
        yield naming.STALE, late + _quiet(subject, late[0][0])


def _quiet(subject: Subject, script: Script) -> list[Observed]:
    """With no rewards a KL term or a penalty is all of the gradient, however small its weight."""
    quiet = batches.without_signal(script)
    return [(quiet, token_part(subject.run(quiet)) * quiet.mask)]


def _without_side_terms(model: Model) -> Model:
    return replace(model, late_kl=None, kl_apart=None).having(kl=None)


def _rescaled(model: Model, plain: list[Observed]) -> Model:
    """With its best overall factor. One that follows the lengths is an aggregation, not a factor."""
    best = on_policy.scaled(_without_side_terms(model), plain)[0]
    return replace(
        model, scale=best.scale, scaling="" if best.scaling in (BY_WIDTH, BY_LONGEST) else best.scaling
    )


def _frozen_or_not(model: Model) -> Iterator[Model]:
    """A KL term in the reward may be taken when the responses are sampled."""
    yield model
    if kl := model.estimator.reward_kl:
        yield model.having(kl=replace(kl, frozen=not kl.frozen))


def _adopting(meant: Model, found: Model, pieces: tuple[str, ...]) -> Model:
    for piece in pieces:
        inner, outer = _PIECES[piece]
        meant = replace(meant, **{key: getattr(found, key) for key in outer})
        meant = meant.having(**{key: getattr(found.estimator, key) for key in inner})
    return meant


def _unequal_rules(meant: Model, found: Model) -> Iterator[str]:
    """Bounds so near each other that no token of the batches fell between them."""
    ladder = np.geomspace(1e-4, 2.9, 20_000)
    gaps = np.outer(np.concatenate([ladder, -ladder]), [1, 0])
    now = np.log(np.where(gaps > 0, 0.5, 0.04))
    batch = Batch(np.ones(gaps.shape, dtype=bool), np.zeros(len(gaps)), None, now, now - gaps)

    def factors(rule: Ratio | None) -> Any:
        tokens = Tokens(batch, "current", "old")
        return np.stack([(rule or NO_RATIO).factor(tokens, sign) + 0 * gaps for sign in (1, -1)])

    for piece, key in (("ratio rule", "ratio"), ("correction", "correction")):
        theirs, ours = (factors(getattr(each.estimator, key)) for each in (found, meant))
        if not np.allclose(theirs, ours, rtol=1e-3):
            yield piece


def _scale_and_entropy(subject: Subject, model: Model) -> Iterator[str]:
    if model.scale < 0:
        yield "its gradient points the opposite way"
    wanted = model.estimator.entropy_bonus
    found, mismatch = side_terms.entropy(subject, model.having(entropy_bonus=0.0))
    bonus = found.estimator.entropy_bonus
    if mismatch is not None:
        yield f"it differs in {mismatch[0]}"
    elif not np.isclose(bonus, wanted, rtol=TOLERANCE, atol=0):
        yield f"its entropy bonus is {bonus:g}, not {wanted:g}"
    elif found.entropy_apart is not None:
        yield f"its entropy bonus is under its own {found.entropy_apart}"


def _described(piece: str, meant: Model, found: Model) -> str:
    if piece == "ratio":
        other = "the old policy" if found.old == "old" else "the sampler"
        return f"it takes its ratio to {other} alone" if not found.takes_sampler else "it reads the sampler"
    describe = _TEXTS[piece]
    clause = f"its {piece} is {describe(found)}, not {describe(meant)}"
    terms = [each.estimator.loss_kl for each in (found, meant)]
    if piece == "KL term" and terms[0] and terms[1]:
        token = Batch(
            np.ones(1, dtype=bool), np.zeros(()), logprobs=-np.ones(1), ref_logprobs=np.full(1, -2.0)
        )
        has, wanted = (float(np.sum(each.penalties(token))) for each in terms)  # type: ignore[union-attr]
        if not np.isclose(has, wanted):
            clause += f": at log π = −1 and log π_ref = −2 a token's weight is {has:.3g}, not {wanted:.3g}"
    return clause


def _advantage_text(model: Model) -> str:
    """The first entry with this advantage, which need not share the model's other pieces."""
    if model.given_advantages:
        text = f"the given one with {naming.whitening(model.estimator.whiten)}"
        return text + (f", on a share of {model.top_share:g} of the tokens" if model.top_share else "")
    bare = replace(_without_side_terms(model), only_advantages=True, entropy_apart=None)
    bare = bare.having(ratio=NO_RATIO, correction=None, entropy_bonus=0.0, dynamic=False)
    return f"that of {naming.spellings(bare, stale=False)[0]}"


def _kl_text(model: Model) -> str:
    term = model.estimator.kl or model.late_kl
    if term is None or not term.beta:
        return "none"
    name = model.late_kl.name if model.late_kl else model.estimator.kl.kind  # type: ignore[union-attr]
    return f"{name} at beta={term.beta:g}" + (f" under its own {model.kl_apart}" if model.kl_apart else "")


_TEXTS: dict[str, Callable[[Model], str]] = {
    "aggregation": lambda model: model.estimator.aggregation.name,
    "advantage": _advantage_text,
    "dynamic sampling": lambda model: "on" if model.estimator.dynamic else "off",
    "KL term": _kl_text,
    "ratio rule": lambda model: naming.rule_text(model.estimator.ratio),
    "correction": lambda model: naming.rule_text(model.estimator.correction or NO_RATIO),
}
