"""Losses for stale samples.

Each takes the options of the ratio rule of the same name, and on policy equals the estimator that its formula
starts with. They also serve where the sampler is unlike the trainer.
"""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.advantages.group import Centred, Standardised
from rl4llm.estimators.aggregations import BATCH_MEAN, RESPONSE_MEAN, TOKEN_SUM, Aggregation
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.ratios import ALIASES as RULE_ALIASES
from rl4llm.estimators.ratios import RATIOS
from rl4llm.estimators.ratios.trust_regions import Clip
from rl4llm.plumbing.spelling import defaults


def _with_rule(
    name: str, advantage: Callable[..., Advantage] = Standardised, aggregation: Aggregation = BATCH_MEAN
) -> Callable[..., Estimator]:
    """Its options are the advantage's and the rule's. An importance weight corrects PPO's clip."""
    rule, own = RATIOS[name].build, defaults(advantage)

    def build(**options: Any) -> Estimator:
        built = rule(**{key: value for key, value in options.items() if key not in own})
        rules = (Clip(), built) if built.importance else (built,)
        return Estimator(
            advantage(**{key: options[key] for key in own if key in options}), aggregation, *rules
        )

    named = partial(Parameter, kind=Parameter.KEYWORD_ONLY)
    options = [named(key, default=x) for key, x in (own | defaults(rule)).items()]
    build.__signature__ = Signature(options)  # type: ignore[attr-defined]
    return build


def _centred() -> Advantage:
    return Centred()


ENTRIES = {
    "dppo-tv": Entry(
        _with_rule("dppo-tv"),
        "dapo, bounding the change in probability",
        "arXiv:2602.04879",
        "aligned shift scale",
        notes="The bounds of 0.15 and the cap of 10,000 are those of verl's example.",
    ),
    "dppo-kl": Entry(
        _with_rule("dppo-kl"),
        "dapo, bounding a binary KL",
        "arXiv:2602.04879",
        "aligned shift scale",
        notes="The bounds of 0.05 and the cap of 10,000 are those of verl's example.",
    ),
    "prime-rl": Entry(
        _with_rule("prime-rl", _centred),
        "(r − r̄)/(batch's mean len), dppo-tv against the sampler",
        "prime-rl",
        "aligned shift",
        notes="It is prime-rl's default loss, with its bounds and tau.",
    ),
    "off-policy-mask": Entry(
        _with_rule("off-policy-mask"),
        "dapo, dropping stale responses with A < 0",
        "arXiv:2512.02556",
        "aligned shift scale",
        notes="As TRL's off_policy_mask_threshold, around a clip of 0.2.",
    ),
    "geometric-mask": Entry(
        _with_rule("geometric-mask"),
        "dapo, dropping responses unlike the trainer's",
        "NeMo-RL, OpenRLHF",
        "aligned shift scale",
        notes="It is a correction beside a clip of 0.2. The bounds suit long responses, and drop most short "
        "ones.",
    ),
    "vespo": Entry(
        _with_rule("vespo"),
        "dapo, with a smooth weight per response",
        "arXiv:2602.10693",
        "aligned shift scale",
        notes="With a correction, TRL puts the corrected ratios inside W. Here the correction multiplies "
        "the result.",
    ),
    "gmpo": Entry(
        _with_rule("gmpo", aggregation=RESPONSE_MEAN),
        "grpo, with the geometric mean of clipped ratios",
        "arXiv:2507.20673",
        "shift scale",
        notes="The bounds of 0.4 are the paper's. verl's default is 0.2.",
    ),
    "quadratic-penalty": Entry(
        _with_rule("quadratic-penalty"),
        "dapo, with −tau·log ρ for a clip",
        "verl",
        "aligned shift scale",
        notes="It is verl's dro, which has no default for tau.",
    ),
    "kimi": Entry(
        _with_rule("kimi", _centred, TOKEN_SUM),
        "r − r̄ − tau·Σ log ρ",
        "arXiv:2501.12599",
        "aligned shift",
        notes="The squared error is divided by 2·tau.",
    ),
}
ALIASES = {alias: name for alias, name in RULE_ALIASES.items() if name in ENTRIES}
