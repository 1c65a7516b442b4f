"""A fitted model in the catalogue's words: its spellings, its constants, and what stays open."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

from rl4llm.audit.identity.extras import AbsoluteKl, Guarded, Penalised, Rescaled
from rl4llm.audit.identity.model import BY_LONGEST, BY_WIDTH, Identity, Model, no_match, shortest
from rl4llm.audit.subject import Subject
from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.advantages.group import Centred, Overlong, Reward, Standardised
from rl4llm.estimators.advantages.stepwise import Gae, OptimalToken, TopEntropy
from rl4llm.estimators.catalogue import CATALOGUE, Entry, standard
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.kl import KINDS
from rl4llm.estimators.ratios import RATIOS
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio
from rl4llm.estimators.ratios.importance import Masked, Truncated
from rl4llm.estimators.ratios.trust_regions import Clip
from rl4llm.estimators.whitening import Whiten
from rl4llm.plumbing.spelling import defaults

ADVANTAGE = "its advantage or aggregation"
STALE = "how it weights stale samples"
FAR = 0.1
"""Constants that were fitted with a larger error than this mean nothing."""
_GROWS = {
    "": "",
    "rows": ", summed over responses rather than averaged",
    "group size": ", summed within each group rather than averaged",
    "groups": ", summed over groups rather than averaged",
    BY_WIDTH: ", divided by the padded width",
    BY_LONGEST: "",
}


def _kinds(estimator: Estimator) -> set[type]:
    pieces: list[Any] = [estimator.advantage, estimator.ratio, estimator.correction]
    while isinstance(pieces[0], _AROUND):
        pieces.insert(0, pieces[0].inner)
    return set(map(type, pieces))


def _core(advantage: Advantage) -> Advantage:
    return _core(advantage.inner) if isinstance(advantage, _AROUND) else advantage


_AROUND = (Overlong, TopEntropy, Penalised)
_USUAL = {kind for entry in standard.ENTRIES.values() for kind in _kinds(entry.build())}
"""An entry that exists for any other kind of piece lends its name only to a target with that piece."""


def identity(
    subject: Subject, model: Model, residual: float, differs: str | None, exceptions: tuple[str, ...] = ()
) -> Identity:
    stale = subject.sees_stale
    names = spellings(model, stale)
    constants, left = _constants(model, stale), tuple(_left_open(subject, model, stale))
    if differs is not None:
        nearest = names[0]
        if residual > FAR and differs == ADVANTAGE:
            nearest, constants, left = entry_name(nearest), {}, ()
        elif residual > FAR and differs == STALE:
            nearest, constants = spellings(model, False)[0], _constants(model, False)
        return Identity(
            no_match(nearest, residual) + f" in {differs}", (), nearest, residual, constants, left
        )
    shown = " or ".join(names)
    if model.given_advantages:
        ratio = model.estimator.ratio
        known_as = "PPO's clipped objective: " * _is_ppo(ratio)
        shown = f"{known_as}the loss of {shown}, on the advantages that it is given"
    if model.only_advantages:
        shown = f"the advantage of {shown}"
    factor = f"{own_scale(model):.4g}"
    grows = "" if aggregation_of(model) == "max-length" else _GROWS[model.scaling]
    summary = (shown if factor == "1" else f"{factor} times {shown}") + grows
    summary += f", except {' or '.join(exceptions)}" if exceptions else ""
    return Identity(summary, tuple(names), None, residual, constants, left, exceptions)


def _is_ppo(ratio: Ratio) -> bool:
    """A bare clamp can also be spelled as a clip: with no lower bound, or a dual bound at the upper one."""
    if not isinstance(ratio, Clip) or ratio.level != "token" or ratio.low >= 1:
        return False
    return ratio.dual is None or ratio.dual > 1.001 + ratio.high


def entry_name(spelling: str) -> str:
    return re.split(r"[( ]", spelling)[0]


def _longest(model: Model) -> int | None:
    """L, if the model is a token sum over a whole number: a fixed longest length, to all effect."""
    # Only Dr. GRPO is known to divide so; for the others a small number is likelier to be a mere factor.
    least = 3 if model.given_advantages or model.estimator.advantage == Centred() else 12
    if (
        model.estimator.aggregation.name != "token-sum"
        or model.scaling
        or not 0 < model.scale < 1.001 / least
    ):
        return None
    length = round(1 / model.scale)
    # Any small enough factor is near 1/L for some L, so a large one must also be a round number.
    likely = length < 20_000 or (length <= 2**20 and 0 in (length % 1000, length % 1024))
    return length if likely and abs(length * model.scale - 1) < 1e-5 and not model.only_advantages else None


def aggregation_of(model: Model) -> str:
    by_width = model.scaling == BY_WIDTH and model.estimator.aggregation.name == "token-sum"
    return "max-length" if by_width or _longest(model) else model.estimator.aggregation.name


def own_scale(model: Model) -> float:
    return 1.0 if _longest(model) else shortest(model.scale, 1e-5 * abs(model.scale))


def spellings(model: Model, stale: bool) -> list[str]:
    """The catalogue entries that need the fewest changes to be this model, with those changes."""
    found, losses, kinds = [], set(), _kinds(model.whole)
    for name, entry in CATALOGUE.items():
        built = entry.build()
        if (rare := frozenset(_kinds(built) - _USUAL)) - kinds:
            continue
        # Given its advantages, a target is the same loss under every entry that differs only in those.
        loss = (built.aggregation, built.ratio, built.whiten, built.dynamic, rare)
        if model.given_advantages and loss in losses:
            continue
        losses.add(loss)
        if not (model.given_advantages or _same_kind(_core(built.advantage), model.estimator)):
            continue
        own = _own_options(entry, built, model)
        pieces, cost = _pieces(entry.build(**own), model, stale)
        if whitening(built.whiten) != whitening(model.estimator.whiten):
            both_whiten = all(each and each.centre for each in (built.whiten, model.estimator.whiten))
            cost += 2 if both_whiten else 3 if built.whiten is None else 6
        cost += 0.01 * len(own) + 3 * len({Overlong, TopEntropy} & kinds - _kinds(built))
        found.append((cost, _spelled(name, own | pieces) + _unspelled(built, model)))
    least = min(cost for cost, _ in found)
    best = [spelling for cost, spelling in found if cost < least + 0.005]
    # Entries that had to be altered to fit are then all one composition, so the first will do.
    return best[:1] if least >= 1 else best


def _same_kind(theirs: Advantage, estimator: Estimator) -> bool:
    ours = estimator.advantage
    if ours == Reward() and theirs == Gae() and not estimator.reward_kl:
        return estimator.whiten is not None  # the same thing when all reward comes at the end
    structure = ("baseline", "leave_one_out", "critic")
    if isinstance(ours, Gae) and isinstance(theirs, Gae) and theirs.lam == 1 != ours.lam:
        return False
    return kind_of(ours) is type(theirs) and all(
        getattr(ours, key, None) == getattr(theirs, key, None) for key in structure
    )


def kind_of(advantage: Advantage) -> type:
    """The catalogue's kind of advantage that this is, or is a variant of."""
    return {Guarded: Standardised, Rescaled: Centred}.get(type(advantage), type(advantage))


def _own_options(entry: Entry, built: Estimator, model: Model) -> dict[str, Any]:
    """An entry's options are its advantage's, and may be those of a rule that is its own."""
    ours = model.estimator
    values = {} if model.given_advantages else dict(vars(ours.advantage))
    values |= vars(values["inner"]) if "inner" in values else {}
    values |= {"eps": 0.0} if isinstance(ours.advantage, Guarded) else {}
    values |= {"share": model.top_share, **(model.overlong or {})}
    for place in ("ratio", "correction"):
        rule = getattr(ours, place)
        if type(rule) is type(getattr(built, place)) and type(rule) not in _USUAL:
            values |= _options(rule)
    return {key: values[key] for key, default in entry.options.items() if values.get(key, default) != default}


def _pieces(built: Estimator, model: Model, stale: bool) -> tuple[dict[str, Any], float]:
    """What must be overridden, and its cost: a constant counts for less than a change of kind."""
    ours, pieces, cost = model.estimator, dict[str, Any](), 0.0
    if not model.only_advantages and built.aggregation.name != aggregation_of(model):
        pieces["aggregation"], cost = aggregation_of(model), cost + 1.1
    if stale and built.ratio != ours.ratio:
        same_kind = type(built.ratio) is type(ours.ratio) and built.ratio.level == ours.ratio.level
        pieces["ratio"] = rule_text(ours.ratio)
        cost += 0.3 if same_kind else 1 if type(ours.ratio) in _USUAL else 1.5
    if ours.correction is not None and built.correction != ours.correction:
        pieces["correction"] = rule_text(ours.correction)
    if built.dynamic != ours.dynamic:
        pieces["dynamic"], cost = ours.dynamic, cost + 1
    if ours.kl is not None and ours.kl.kind in KINDS:
        pieces |= {"kl": ours.kl.kind, "beta": ours.kl.beta}
    if ours.entropy_bonus:
        pieces["entropy_bonus"] = ours.entropy_bonus
    if ours.mask_truncated and not built.mask_truncated:
        pieces["mask_truncated"] = True
    return pieces, cost


def _unspelled(built: Estimator, model: Model) -> str:
    """The differences for which `rl4llm.estimator` has no option."""
    ours, extra = model.estimator.whiten, ""
    if whitening(built.whiten) != whitening(ours):
        extra = f" with {whitening(ours)}" if built.whiten is None else f" with {whitening(ours)} instead"
    if isinstance(advantage := model.estimator.advantage, Gae) and advantage.gamma != 1:
        extra += f" with a discount of {advantage.gamma:g}"
    if isinstance(advantage, Guarded):
        extra += f" with the divisor {advantage.form.replace('eps', f'{advantage.eps:g}')}"
    if isinstance(advantage, Rescaled):
        extra += " with the advantages divided by the share of rewards that are not 0"
    if model.overlong is not None and Overlong not in _kinds(built):
        extra += f" with the cost of {_spelled('dapo-overlong', model.overlong)}"
    if model.top_share is not None and TopEntropy not in _kinds(built):
        extra += f" with the mask of top-entropy(share={model.top_share:g})"
    if model.scaling == BY_LONGEST:
        extra += " with a division by the batch's longest response"
    if model.scores_of != "old":
        extra += " with the scores of the current policy"
    if isinstance(kl := model.estimator.kl, AbsoluteKl):
        extra += f" with |log π − log π_ref| in the loss at beta={kl.beta:g}"
    if model.kl_apart is not None:
        extra += f" with the KL term under its own {model.kl_apart}"
    if model.entropy_apart is not None:
        extra += f" with the entropy under its own {model.entropy_apart}"
    if model.late_kl is not None:
        extra += f" with {model.late_kl.name} at beta={model.late_kl.beta:g}"
    return extra + " with the whole batch as one group" * model.one_group


def whitening(whiten: Whiten | None) -> str:
    if whiten is None:
        return "no whitening"
    what = "whitening" if whiten.centre else "division by the deviation"
    return f"{what}{' of the rewards' * whiten.of_rewards} over the batch's " + (
        "tokens" if whiten.per_token else "responses"
    )


def rule_text(rule: Ratio) -> str:
    """The shortest spelling of a ratio rule."""
    texts = []
    for name, each in RATIOS.items():
        default = each.build()
        if type(default) is not type(rule):
            continue
        changed = {key: x for key, x in _options(rule).items() if x != _options(default)[key]}
        if changed.keys() <= defaults(each.build).keys():
            texts.append(
                (len(changed) + 2 * (name == "gspo" and "level" in changed), _spelled(name, changed))
            )
    fallback = f"truncated(cap=inf, level={rule.level})"
    return min(texts, key=lambda each: each[0])[1] if texts else fallback


def _options(rule: Ratio) -> dict[str, Any]:
    values = {each.name: getattr(rule, each.name) for each in fields(rule)}
    return {key: rule_text(x) if isinstance(x, Ratio) else x for key, x in values.items()}


def _spelled(name: str, options: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key}={_text(value)}" for key, value in options.items())
    return f"{name}({listed})" if listed else name


def _text(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _constants(model: Model, stale: bool) -> dict[str, Any]:
    ours = model.estimator
    found: dict[str, Any] = {"scale": own_scale(model)}
    if model.scaling:
        found["scale_grows_with"] = model.scaling
    if not model.only_advantages:
        found["aggregation"] = aggregation_of(model)
    if _longest(model):
        found["max_length"] = _longest(model)
    shown = {"lam": model.takes_values, "gamma": getattr(ours.advantage, "gamma", 1) != 1}
    shown["eps"] = not isinstance(ours.advantage, OptimalToken)
    for key in ("ddof", "eps", "form", "lam", "gamma", "k"):
        if hasattr(ours.advantage, key) and shown.get(key, True):
            found[{"eps": "epsilon", "form": "divisor"}.get(key, key)] = getattr(ours.advantage, key)
    found |= {f"overlong_{key}": x for key, x in (model.overlong or {}).items() if x is not None}
    found |= {} if model.top_share is None else {"top_entropy_share": model.top_share}
    if ours.whiten is not None:
        whiten = asdict(ours.whiten)
        found |= {"whitening": whitening(ours.whiten), "ddof": whiten["ddof"]}
        found["epsilon"] = whiten["eps"] or whiten["root_eps"]
        found |= {"divisor": "√(σ² + eps)"} if whiten["root_eps"] else {}
    if stale:
        found["ratio"] = rule_text(ours.ratio)
    if isinstance(ours.ratio, Clip):
        found["clip_range"] = [round(1 - ours.ratio.low, 9), round(1 + ours.ratio.high, 9)]
    if isinstance(ours.ratio, Truncated):
        found["kept_range" if isinstance(ours.ratio, Masked) else "cap_range"] = [
            ours.ratio.floor,
            ours.ratio.cap,
        ]
    if ours.correction is not None:
        found["correction"] = rule_text(ours.correction)
    if ours.kl is not None:
        found |= {"kl": ours.kl.kind, "beta": ours.kl.beta}
        found |= {"kl_from": "the old policy"} if ours.kl.frozen else {}
    if model.late_kl is not None:
        found |= {"kl": model.late_kl.name, "beta": model.late_kl.beta}
    if ours.entropy_bonus:
        found["entropy_bonus"] = ours.entropy_bonus
    if ours.mask_truncated:
        found["mask_truncated"] = True
    apart = {"kl_aggregation": model.kl_apart, "entropy_aggregation": model.entropy_apart}
    return found | {key: how for key, how in apart.items() if how is not None}


def _left_open(subject: Subject, model: Model, stale: bool) -> Iterator[str]:
    yield from model.notes
    if model.given_advantages:
        yield "the advantage: it is given ready made"
    if model.only_advantages:
        yield "the aggregation and ratio rule: it returns only advantages"
    elif not stale:
        yield "the ratio rule and clip range: it takes no old policy, so every ratio is 1"
    if stale and model.estimator.ratio != NO_RATIO:
        yield "any bound on the ratio outside [0.05, 20]"
    if _constants(model, stale).get("epsilon") == 0 and not model.notes:
        yield "any epsilon below 1e-10"
    if _longest(model):
        yield f"whether 1/{_longest(model)} is a longest length or just a factor"
    if subject.traits.group_size is not None:
        yield f"how it depends on the group size: it only takes {subject.traits.group_size}"
    kl = model.estimator.kl
    if kl is not None and kl.kind == "k2-loss" and not stale:
        yield "k2-loss or k3-ratio-loss: on policy their gradients are equal"
