"""An entropy term must have a gradient, and as a bonus it must raise the entropy."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl4llm.audit.checks.registry import check
from rl4llm.audit.findings import Check, Skip, cosine, example, gap, scale
from rl4llm.audit.subject import TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import Rl4llmError
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature
from rl4llm.plumbing.spelling import parse_call, parse_value

_PEAKED, _FLAT = np.array([0.4, 0.27, 0.18, 0.15]), np.array([0.28, 0.26, 0.24, 0.22])
"""Both above exp(-2), where -p log p of the sampled token alone pushes the same way as the entropy."""
_CERTAIN = np.array([0.997, 0.0015, 0.001, 0.0005])


@check(
    "entropy.bonus",
    "has an entropy term that has a gradient and raises the entropy, if it has one",
    kinds=("loss",),
    needs=[(Feature.REWARDS, Feature.ADVANTAGES)],
    weights=True,
)
def bonus(subject: Subject) -> Check:
    """With no advantages and every policy alike, what is left of the expected gradient is the entropy's."""
    if not subject.gradient(subject.batch())[0].any():
        raise Skip("it has no gradient anywhere")
    script = subject.one_choice(_PEAKED)
    gradient, weights = subject.gradient(script)
    if not np.isfinite(gradient).all() or np.abs(gradient).max() < 1e-9:
        return _without_gradient(subject, script)
    push, upwards = subject.expected_push(script), script.entropy_gradients()[0, 0]
    lost_in_noise = np.linalg.norm(push) < TOLERANCE * np.linalg.norm(gradient[:, 0], axis=-1).mean()
    if lost_in_noise and (finding := _sampled(subject, script, weights)) is not None:
        return finding
    if lost_in_noise or abs(cosine(push, upwards)) < 0.9:
        return _without_gradient(subject, script)
    if scale(push, upwards) > 0:
        return Check("pass", "its entropy term raises the entropy", figures={"entropy": "raised"})
    certain = subject.one_choice(_CERTAIN)
    if scale(subject.expected_push(certain), certain.entropy_gradients()[0, 0]) > 0:
        return Check("pass", "it steers the entropy towards a target", figures={"entropy": "steered"})
    if _asked_for(subject, script):
        return Check("pass", "it lowers the entropy, as it is set to", figures={"entropy": "lowered"})
    got, what = weights, "the tokens' weights"
    if (direct := subject.run(script).entropy_weights) is not None and np.abs(direct[:, 0]).max() > 1e-9:
        got, what = np.where(script.mask, direct, 0.0), "the weights on each position's entropy"
    return Check(
        "fail",
        "its entropy term pushes the entropy down",
        "The entropy is added to the loss instead of subtracted, or is Σ p log p without its minus sign. "
        "If a penalty is meant, give it a negative coefficient, or a negative entropy_bonus in --expect.",
        2.0,
        example(f"no advantages: {what}", script, got, -got),
        {"entropy": "lowered"},
    )


def _sampled(subject: Subject, quiet: Script, weights: Floats) -> Check | None:
    """-log π of the sampled tokens estimates the entropy's value, but its gradient averages to 0."""
    usual = np.abs(subject.weights(subject.batch(1, quiet.rows, lengths=((2,),)))).max()
    peaked, flat = (subject.run(script).loss or 0.0 for script in (quiet, subject.one_choice(_FLAT)))
    # A constant baseline has the same form, and the size of a reward.
    small = (weights[:, 0] < 0).all() and np.abs(weights).max() < 0.2 * usual
    if not small or abs(peaked - flat) < 1e-3 * np.abs(weights).sum():
        return None
    return Check(
        "warn",
        "a term in the sampled tokens' -log π has an expected gradient of 0, so it is no entropy bonus",
        "It estimates the entropy's value and only shifts the baseline. Use the whole distribution's "
        "entropy, or add the detached -log π to the advantage.",
        1.0,
        example("no advantages: every token has the same weight", quiet, weights),
        {"entropy": "no gradient"},
    )


def _asked_for(subject: Subject, script: Script) -> bool:
    """Whether the user expects a negative bonus, or the term is the work of a number set below 0."""

    def negative(value: object) -> bool:
        return isinstance(value, int | float) and value < 0

    if negative(parse_call(subject.declared.expect or "")[1].get("entropy_bonus")):
        return True
    below = {
        name for name, text in subject.target.description.settings.items() if negative(parse_value(text))
    }
    if subject.traits.trainer:
        return bool(below)
    options = {option.name: option for option in subject.target.options()}
    for variant in (variant for name in below & options.keys() for variant in options[name].variants[:3]):
        with suppress(Crash, Rl4llmError):
            if gap(Subject(variant()).expected_push(script), subject.expected_push(script)) > 0.1:
                return True
    return False


def _without_gradient(subject: Subject, quiet: Script) -> Check:
    """Two batches that differ in entropy alone: their losses may differ only if the gradient knows of it."""
    plain = subject.batch(1, 2, lengths=((2,),), probability=0.3)
    sharper = batches.rescored(3 * plain.tables["current"], plain.token_ids, plain.logprobs())
    pairs = [(quiet, subject.one_choice(_FLAT))]
    if subject.has(Feature.ENTROPIES, Feature.LOGITS) and not subject.has(Feature.TEACHER):
        pairs.append((plain, batches.with_tables(plain, sharper)))
    for first, second in pairs:
        before, after = subject.run(first), subject.run(second)
        if before.loss is None or after.loss is None:
            break
        size = float(np.abs(before.weights).sum())
        by_tokens = replace(before, entropy_weights=None, logit_gradient=None).gradient(first)
        unmoved = gap(after.weights, before.weights) < 1e-5 and gap(before.gradient(first), by_tokens) < 1e-5
        # Without advantages any token weight would itself account for a change in the loss.
        if unmoved and (first is plain or size < 1e-9) and abs(after.loss - before.loss) > 1e-5 * size + 1e-7:
            return Check(
                "fail",
                "its loss changes with the entropy, but no gradient flows through that term",
                "The entropy is computed under no_grad, detached, or turned into a float, so the bonus "
                "shifts the logged loss and does nothing else.",
                1.0,
                example("two policies of different entropy get these same weights", first, before.weights),
                {"entropy": "no gradient"},
            )
    raise Skip("it has no entropy term")
