"""The gradient must flow through the log-probabilities, and not through their coefficients."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.checks.clipping import both_signs_cut, stale_example
from rl4llm.audit.checks.invariance import unweighted
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Skip, example, gap
from rl4llm.audit.subject import TOLERANCE, Subject
from rl4llm.audit.trials import batches, ratios
from rl4llm.audit.untrained import live
from rl4llm.losses.script import ROLES, Floats, Script
from rl4llm.losses.target import Feature

_CHANCES = (0.9, 0.3, 0.02)


def _lead(script: Script, weights: Floats) -> float:
    """How much more the better responses are pushed up than the worse."""
    return float(np.sum(np.sign(script.advantages) * np.nan_to_num(weights).sum(1)))


def _recovers(subject: Subject, pair: Script) -> bool:
    behind = batches.shifted(pair, current=-5.0 * (pair.advantages[:, None] > 0))
    return _lead(behind, subject.weights(behind)) > 0


@check(
    "stop-gradient.direction",
    "pushes better responses up, however likely their tokens are",
    kinds=("loss", "advantage", "pairs"),
    weights=True,
)
def direction(subject: Subject) -> Check:
    """On policy the better response must rise, however likely its tokens are.

    A coefficient c(log π) left attached adds c'·log π to the weight, which turns it round for
    unlikely tokens.
    """
    if subject.traits.ignores_rewards:
        summary = "its rewards do not reach the gradient: what it pushes up depends on the policy alone"
        cause = (
            "That is the design of a reward made from the policy's own certainty. "
            "Otherwise, the advantage is worked out from the wrong variable."
        )
        script = subject.batch(1)
        return Check("warn", summary, cause, example=example("any rewards", script, subject.weights(script)))
    if subject.traits.kind != "pairs":
        subject.need(Feature.REWARDS, Feature.ADVANTAGES)
    for members, rewards in ((2, (1.0, 0.0)), (2, (0.0, 1.0)), (8, (1.0, *[0.0] * 7)), (8, (1.0, 0.0))):
        scripts = [
            subject.batch(1, members, lengths=((2,),), rewards=(rewards,), probability=chance)
            for chance in _CHANCES
        ]
        weights = [subject.signal(script) for script in scripts]
        leads = [_lead(script, w) for script, w in zip(scripts, weights, strict=True)]
        if any(leads):
            break
    description = f"on policy, each token with probability {_CHANCES[-1]}"
    if not any(leads):
        # These batches are so even that a loss may rightly find nothing in them. A general one decides.
        general = subject.batch(4, 8, rewards=((1.0, 0.0, 0.25, 0.0), (0.0, 1.0, 1.0, 0.5)))
        if _lead(general, found := subject.signal(general)) > 0.1 * np.abs(found).sum():
            return Check("pass", "better responses are pushed up, where tokens and lengths differ")
        cause = (
            "The log-probabilities are detached or computed under no_grad, the old ones are the "
            "current ones with their gradient, or the advantage is lost or not finite."
        )
        if subject.traits.loop is not None:
            cause += " Or the gradient is cleared before the optimiser's step, or there is no step."
        shown = example(description, scripts[-1], weights[-1])
        return Check("fail", "better responses are not pushed up at all", cause, 1.0, shown)
    if max(leads) <= 0:
        shown = example(description, scripts[-1], weights[-1], -weights[-1])
        if subject.traits.kind == "pairs" and _recovers(subject, scripts[-1]):
            summary = "at the reference it pushes the preferred response down, and up once that is far behind"
            cause = "The loss is not monotone in the margin, which is a design in losses such as DiscoPOP."
            return Check("warn", summary, cause, 2.0, shown)
        cause = "The objective is returned without its minus sign, or the ratio is upside down."
        return Check("fail", "minimising it pushes better responses down", cause, 2.0, shown)
    size = gap(weights[-1], weights[0])
    shown = example(f"{description}, against {_CHANCES[0]}", scripts[-1], weights[-1], weights[0])
    if min(leads) < 0:
        cause = (
            "A coefficient that depends on the policy, such as an importance weight, multiplies "
            "the log-probability without `.detach()`, which adds a term in log π to the weight."
        )
        return Check("fail", "for unlikely tokens the gradient turns round", cause, size, shown)
    turned = subject.batch(1, 2, lengths=((2,),), rewards=((0.0, 1.0),), probability=0.3)
    if _lead(turned, got := subject.signal(turned)) < -TOLERANCE * np.abs(got).sum():
        cause = "Rewards or advantages are sorted, or picked by position, and the responses are not."
        shown = example("the better response comes second", turned, got, -got)
        return Check("fail", "it pushes a group's first row up, better or not", cause, 2.0, shown)
    if size > 10 * TOLERANCE and subject.has(Feature.ENTROPIES) and not subject.traits.trainer:
        # Choosing or weighting tokens by their entropy is a design, and these batches' entropies differ.
        held = scripts[-1].but(extras={"entropies": scripts[0].entropies()})
        size = gap(subject.signal(held), weights[0])
    if not all(live(each)[scripts[0].mask].all() for each in weights):
        # Which tokens it picks, as by their entropy, may differ. What a picked one weighs must not.
        size = min(size, abs(np.abs(weights[-1]).max() / np.abs(weights[0]).max() - 1))
    if size > 10 * TOLERANCE:
        summary = "a token's weight depends on its probability, so the gradient is biased"
        cause = "A probability stands where its log or a ratio should, unless that is the design."
        return Check("warn", summary, cause, size, shown)
    return Check("pass", "better responses are pushed up, whatever their tokens' probabilities")


@check(
    "stop-gradient.kl-in-reward",
    "detaches a KL penalty that is inside the reward",
    kinds=("loss",),
    needs=[Feature.REF],
    weights=True,
)
def kl_in_reward(subject: Subject) -> Check:
    """A coefficient c(log π - log ref) left attached adds Jᵀ log π to the weights, J being c's
    Jacobian. So moving policy and reference together acts as the transpose of moving the reference
    alone. An entropy bonus also responds to log π, but has no reason to match it."""
    script = subject.batch(1, 4, lengths=((3,),), probability=0.9)
    step = batches.noise(script, 0.01, 6) + np.linspace(-0.03, 0.03, script.rows)[:, None]
    before = subject.weights(script)
    by_ref = subject.weights(batches.shifted(script, ref=-step)) - before
    if not np.linalg.norm(by_ref) > 1e-6 * np.linalg.norm(before):
        raise Skip("the reference does not move its gradient")
    after = subject.weights(batches.shifted(script, current=step, old=step, ref=step, sampler=step))
    relative = float(np.sum(step * (after - before)) / np.sum(step * by_ref))
    if not abs(relative - 1) < 0.15 or _coefficient_is_detached(subject):
        return Check("pass", "no gradient flows through a KL term's coefficient")
    return Check(
        "fail",
        "its weights move with log π itself, as much as with the log-ratio to the reference",
        "The KL penalty inside the reward or advantage is not detached, which adds an entropy-like "
        "term of the same strength to the gradient.",
        relative,
        example("policy and reference moved together", script, after, before),
    )


def _coefficient_is_detached(subject: Subject) -> bool:
    """A detached entropy term with the KL's weight has the same gradient. The loss's value tells them apart:
    where everything is attached, the gradient is the value's own derivative."""
    script = subject.batch(1, 4, lengths=((3,),), probability=0.3)
    # Rows differ in log π, or a baseline would cancel the term that is looked for.
    script = batches.shifted(script, **dict.fromkeys(ROLES, np.linspace(-2, 0, script.rows)[:, None]))
    step = (batches.noise(script, 0.002, 6) + np.linspace(-0.01, 0.004, script.rows)[:, None]) * script.mask
    before, after = (subject.run(batches.shifted(script, current=x, old=x, sampler=x)) for x in (-step, step))
    if before.loss is None or after.loss is None:
        return False
    unexplained = after.loss - before.loss + np.sum((before.weights + after.weights) * step)
    moved = after.weights - before.weights
    # The coefficient multiplies log π, or a ratio of 1 whose own derivative is then missing from the value.
    forms = (-np.sum(moved * script.logprobs()), np.sum((before.weights + after.weights) * step - moved))
    return any(abs(unexplained - form) < 0.5 * abs(form) - 1e-3 * np.abs(moved).sum() for form in forms)


@check(
    "stop-gradient.stale-samples",
    "weights a stale sample by its importance ratio",
    kinds=("loss",),
    needs=[(Feature.OLD, Feature.SAMPLER)],
    weights=True,
)
def stale_samples(subject: Subject) -> Check:
    slope = ratios.response(subject).slope
    power = (slope.positive + slope.negative) / 2
    figures = {"level": slope.level, "power": round(power, 2)}
    if abs(slope.positive - slope.negative) > 0.2:
        summary = "stale samples are reweighted by a reshaped ratio that depends on the advantage"
        return Check("pass", summary, figures=figures)
    if abs(power) > 10:
        summary = "its weights jump at ratio 1, as under a penalty on the size of the log-ratio"
        return Check("pass", summary, figures=figures | {"power": None})
    if abs(power - 1) < 0.1:
        summary = f"near ratio 1 a weight is the advantage times the {slope.level} ratio"
        return Check("pass", summary, figures=figures)
    shown, size = stale_example(subject, {1: 0.9, -1: 1.1}, expected={1: 0.9, -1: 1.1})
    if slope.level == "none" and subject.has(Feature.REF) and _divides_by_reference(subject):
        cause = "The reference's log-probabilities stand where the old policy's should."
        return Check("fail", "its ratio is to the reference, not the old policy", cause, size, shown, figures)
    if -0.5 < power < 1.5:
        summary = "stale samples are not reweighted, so only the first step on a batch is unbiased"
        if abs(power) > 0.1:
            summary = f"stale samples are reweighted by the ratio to the power {power:.2g}"
        cause = "The old log-probabilities are unused, tempered, or enter as a log-ratio."
        status = "warn" if abs(power) > 0.1 else unweighted(subject, "old", "sampler")
        return Check(status, summary, cause, size, shown, figures, unless=never("stale-samples"))
    summary = f"stale samples are reweighted by the ratio to the power {power:.2g}, not 1"
    cause = "The ratio is upside down or applied twice, or an importance weight is not detached."
    return Check("fail", summary, cause, size, shown, figures)


def _divides_by_reference(subject: Subject) -> bool:
    slope = ratios.measure_slope(subject, "ref")
    return max(abs(slope.positive - 1), abs(slope.negative - 1)) < 0.1


@check(
    "stop-gradient.capped-tokens",
    "keeps the gradient of a token whose weight it caps",
    kinds=("loss",),
    needs=[(Feature.OLD, Feature.SAMPLER)],
    weights=True,
)
def capped_tokens(subject: Subject) -> Check:
    found = ratios.response(subject)
    upper = [found.branches[key] for key in ((1, 1), (-1, 1)) if key in found.branches]
    caps = [branch.cap for branch in upper if branch.cap is not None]
    if found.slope.level != "none" and caps:
        summary = f"tokens above the cap of {caps[0]:.4g} keep their gradient, at that weight"
        return Check("pass", summary, figures={"cap": caps[0]})
    cut = both_signs_cut(subject, side=1)
    if cut is None or cut[1]:
        raise Skip("it does not cap its importance weights")
    beyond = dict.fromkeys((1, -1), 1.25 * cut[0])
    shown, size = stale_example(subject, beyond, expected=dict.fromkeys((1, -1), cut[0]))
    cause = (
        "The gradient is taken through the clamp, which is flat there. CISPO's form is "
        "`ratio.clamp(max=cap).detach() * advantage * logprobs`."
    )
    summary = f"tokens above the cap of {cut[0]:.4g} lose their gradient, whatever their advantage"
    return Check("fail", summary, cause, size, shown, {"cap": cut[0]})
