"""The gradient must flow through the log-probabilities, and not through their coefficients."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, batches, ratios
from rl4llm.audit.bench.declared import never
from rl4llm.audit.checks.clipping import both_signs_cut, stale_example
from rl4llm.audit.results.findings import Check, Skip, example, gap
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

KIND = "stop-gradient"
_CHANCES = (0.9, 0.3, 0.02)


def _lead(script: Script, weights: Floats) -> float:
    """How much more the better responses are pushed up than the worse."""
    return float(np.sum(np.sign(script.advantages) * np.nan_to_num(weights).sum(1)))


def _recovers(bench: Bench, pair: Script) -> bool:
    behind = batches.shifted(pair, current=-5.0 * (pair.advantages[:, None] > 0))
    return _lead(behind, bench.weights(behind)) > 0


def direction(bench: Bench) -> Check:
    """On policy the better response must rise, however likely its tokens are.

    A coefficient c(log π) left attached adds c'·log π to the weight, which turns it round for
    unlikely tokens.
    """
    bench.need_kind("loss", "advantage", "pairs")
    bench.need_weights()
    if bench.traits.kind != "pairs":
        bench.need(Feature.REWARDS, Feature.ADVANTAGES)
    for members, rewards in ((2, (1.0, 0.0)), (2, (0.0, 1.0)), (8, (1.0, *[0.0] * 7)), (8, (1.0, 0.0))):
        scripts = [
            bench.batch(1, members, lengths=((2,),), rewards=(rewards,), probability=chance)
            for chance in _CHANCES
        ]
        weights = [bench.signal(script) for script in scripts]
        leads = [_lead(script, w) for script, w in zip(scripts, weights, strict=True)]
        if any(leads):
            break
    description = f"on policy, each token with probability {_CHANCES[-1]}"
    if not any(leads):
        cause = (
            "The log-probabilities are detached or computed under no_grad, the old ones are the "
            "current ones with their gradient, or the advantage is lost or not finite."
        )
        shown = example(description, scripts[-1], weights[-1])
        return Check("fail", "better responses are not pushed up at all", cause, 1.0, shown)
    if max(leads) <= 0:
        shown = example(description, scripts[-1], weights[-1], -weights[-1])
        if bench.traits.kind == "pairs" and _recovers(bench, scripts[-1]):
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
    turned = bench.batch(1, 2, lengths=((2,),), rewards=((0.0, 1.0),), probability=0.3)
    if _lead(turned, got := bench.signal(turned)) < -TOLERANCE * np.abs(got).sum():
        cause = "Rewards or advantages are sorted, or picked by position, and the responses are not."
        shown = example("the better response comes second", turned, got, -got)
        return Check("fail", "it pushes a group's first row up, better or not", cause, 2.0, shown)
    if size > 10 * TOLERANCE and bench.has(Feature.ENTROPIES) and not bench.traits.trainer:
        # Choosing or weighting tokens by their entropy is a design, and these batches' entropies differ.
        held = scripts[-1].but(extras={"entropies": scripts[0].entropies()})
        size = gap(bench.signal(held), weights[0])
    if size > 10 * TOLERANCE:
        summary = "a token's weight depends on its probability, so the gradient is biased"
        cause = "A probability stands where its log or a ratio should, unless that is the design."
        return Check("warn", summary, cause, size, shown)
    return Check("pass", "better responses are pushed up, whatever their tokens' probabilities")


def kl_in_reward(bench: Bench) -> Check:
    """A coefficient c(log π - log ref) left attached adds Jᵀ log π to the weights, J being c's
    Jacobian. So moving policy and reference together acts as the transpose of moving the reference
    alone. An entropy bonus also responds to log π, but has no reason to match it."""
    bench.need_kind("loss")
    bench.need(Feature.REF)
    bench.need_weights()
    script = bench.batch(1, 4, lengths=((3,),), probability=0.9)
    step = batches.noise(script, 0.01, 6) + np.linspace(-0.03, 0.03, script.rows)[:, None]
    before = bench.weights(script)
    by_ref = bench.weights(batches.shifted(script, ref=-step)) - before
    if not np.linalg.norm(by_ref) > 1e-6 * np.linalg.norm(before):
        raise Skip("the reference does not move its gradient")
    after = bench.weights(batches.shifted(script, current=step, old=step, ref=step, sampler=step))
    relative = float(np.sum(step * (after - before)) / np.sum(step * by_ref))
    if not abs(relative - 1) < 0.15:
        return Check("pass", "no gradient flows through a KL term's coefficient")
    return Check(
        "fail",
        "its weights move with log π itself, as much as with the log-ratio to the reference",
        "The KL penalty inside the reward or advantage is not detached, which adds an entropy-like "
        "term of the same strength to the gradient.",
        relative,
        example("policy and reference moved together", script, after, before),
    )


def stale_samples(bench: Bench) -> Check:
    bench.need(Feature.OLD, Feature.SAMPLER)
    bench.need_kind("loss")
    bench.need_weights()
    slope = ratios.response(bench).slope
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
    shown, size = stale_example(bench, {1: 0.9, -1: 1.1}, expected={1: 0.9, -1: 1.1})
    if slope.level == "none" and bench.has(Feature.REF) and _divides_by_reference(bench):
        cause = "The reference's log-probabilities stand where the old policy's should."
        return Check("fail", "its ratio is to the reference, not the old policy", cause, size, shown, figures)
    if -0.5 < power < 1.5:
        summary = "stale samples are not reweighted, so only the first step on a batch is unbiased"
        if abs(power) > 0.1:
            summary = f"stale samples are reweighted by the ratio to the power {power:.2g}"
        cause = "The old log-probabilities are unused, tempered, or enter as a log-ratio."
        return Check("warn", summary, cause, size, shown, figures, unless=never("stale-samples"))
    summary = f"stale samples are reweighted by the ratio to the power {power:.2g}, not 1"
    cause = "The ratio is upside down or applied twice, or an importance weight is not detached."
    return Check("fail", summary, cause, size, shown, figures)


def _divides_by_reference(bench: Bench) -> bool:
    slope = ratios.measure_slope(bench, "ref")
    return max(abs(slope.positive - 1), abs(slope.negative - 1)) < 0.1


def capped_tokens(bench: Bench) -> Check:
    bench.need(Feature.OLD, Feature.SAMPLER)
    bench.need_kind("loss")
    bench.need_weights()
    found = ratios.response(bench)
    upper = [found.branches[key] for key in ((1, 1), (-1, 1)) if key in found.branches]
    caps = [branch.cap for branch in upper if branch.cap is not None]
    if found.slope.level != "none" and caps:
        summary = f"tokens above the cap of {caps[0]:.4g} keep their gradient, at that weight"
        return Check("pass", summary, figures={"cap": caps[0]})
    cut = both_signs_cut(bench, side=1)
    if cut is None or cut[1]:
        raise Skip("it does not cap its importance weights")
    beyond = dict.fromkeys((1, -1), 1.25 * cut[0])
    shown, size = stale_example(bench, beyond, expected=dict.fromkeys((1, -1), cut[0]))
    cause = (
        "The gradient is taken through the clamp, which is flat there. CISPO's form is "
        "`ratio.clamp(max=cap).detach() * advantage * logprobs`."
    )
    summary = f"tokens above the cap of {cut[0]:.4g} lose their gradient, whatever their advantage"
    return Check("fail", summary, cause, size, shown, {"cap": cut[0]})


CHECKS = {
    "stop-gradient.direction": direction,
    "stop-gradient.kl-in-reward": kl_in_reward,
    "stop-gradient.stale-samples": stale_samples,
    "stop-gradient.capped-tokens": capped_tokens,
}
