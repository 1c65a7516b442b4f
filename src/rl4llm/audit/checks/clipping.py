"""A clipped loss must stop pushing a ratio that has gone far enough, and only then."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Example, Skip, example, gap
from rl4llm.audit.subject import Crash, Subject
from rl4llm.audit.trials import batches, ratios
from rl4llm.errors import Rl4llmError
from rl4llm.losses.target import Feature

_SIGN = {1: "positive", -1: "negative"}
_SIDE = {1: "above", -1: "below"}
_FORM = "PPO's form is `-min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)`."


def stale_example(
    subject: Subject, at: dict[int, float], expected: dict[int, float]
) -> tuple[Example, float]:
    """One group with a ratio for each sign of advantage, against the factors expected there."""
    script = subject.batch(1, 2, lengths=((2,),), rewards=(ratios.signed_rewards(subject),), probability=0.04)
    before = subject.signal(script)
    up = script.advantages[:, None] > 0
    share = 0.5 if ratios.response(subject).slope.level == "product" else 1.0
    log_ratios = share * np.log(np.where(up, at[1], at[-1]))
    got = subject.signal(batches.with_ratios(script, log_ratios, subject.anchor))
    right = before * np.where(up, expected[1], expected[-1])
    description = f"ratio {at[1]:.3g} on the better responses and {at[-1]:.3g} on the worse"
    size = float(np.linalg.norm(got - right)) / max(float(np.linalg.norm(before)), 1e-12)
    return example(description, script, got, right), size


def both_signs_cut(subject: Subject, side: int) -> tuple[float, bool] | None:
    """The ratio past which both signs lose their gradient alike, and whether that is a mask.

    A mask takes the token out of the loss, which jumps there. A bare clamp leaves it in.
    """
    found = ratios.response(subject)
    cuts = [found.branches[s, side].cut if (s, side) in found.branches else None for s in (1, -1)]
    if cuts[0] is None or cuts[1] is None or abs(np.log(cuts[0] / cuts[1])) > 1e-5:
        return None
    sweep = ratios.Sweep(subject, found.slope.level, side, rows=4)
    rows = np.isin(np.arange(sweep.script.rows), sweep.rows.get(-side, []))
    distance = abs(np.log(cuts[0]))
    inside, outside = (subject.run(sweep.staged(rows * distance * x)) for x in (0.98, 1.02))
    if inside.loss is None or outside.loss is None:
        return cuts[0], True
    jump = abs(inside.loss - outside.loss) / np.abs(inside.weights[rows]).sum()
    return cuts[0], bool(jump > 0.25)


@check(
    "clipping.sides",
    "stops pushing a ratio that has gone far enough, and only then",
    kinds=("loss",),
    needs=[(Feature.OLD, Feature.SAMPLER)],
    weights=True,
)
def sides(subject: Subject) -> Check:
    if (finding := _range_excludes_one(subject)) is not None:
        return finding
    found = ratios.response(subject)
    if len(found.branches) < 4:
        return _one_sign(subject, found)
    cuts = {key: branch.cut for key, branch in found.branches.items()}
    figures = {"low": cuts[-1, -1], "high": cuts[1, 1], "dual": cuts[-1, 1]}
    findings = [_wrong_side(subject, side, figures) for side in (1, -1)]
    if any(findings):
        return min((f for f in findings if f is not None), key=lambda f: f.status != "fail")
    if (by_probability := _bounded_in_probability(subject, found)) is not None:
        return by_probability
    low, high, dual = figures.values()
    if low is not None and high is not None:
        summary = f"it clips the {found.slope.level} ratio to [{low:.5g}, {high:.5g}]"
        summary += "" if dual is None else f", and negative advantages above {dual:.4g}"
        passed = Check("pass", summary, figures=figures)
        if np.isclose(found.branches[1, -1].gain(0.5), 2, rtol=1e-3) and low > 0.6:
            shown, size = stale_example(subject, {1: 0.5, -1: 1}, expected={1: 0.5, -1: 1})
            cause = f"One of the two terms is detached, and `min` shares the gradient at a tie. {_FORM}"
            return Check(
                "fail", "inside the clip range half the gradient is lost", cause, size, shown, figures
            )
        return _too_wide(subject, passed, low, high) or _exchanged(subject, passed, low, high) or passed
    if low is not None or high is not None:
        return _one_sided(subject, 1 if high is None else -1, figures)
    if found.slope.level == "none":
        raise Skip("it uses no importance ratio")
    if (most := found.branches[1, 1].factors[-1]) > 5 and found.branches[1, 1].cap is None:
        shown, size = stale_example(subject, {1: 1.5, -1: 0.5}, expected={1: 0, -1: 0})
        if _value_is_flat(subject):
            cause = f"The clamp is passed straight through in the backward pass. {_FORM}"
            return Check("fail", "its value is clipped but its gradient is not", cause, size, shown, figures)
        summary = f"it never clips: a ratio of 20 has {most:.2g} times the weight"
        if not subject.traits.expects_clip:
            return Check("pass", f"{summary}, as in plain importance sampling", figures=figures)
        cause = f"It has a clip range, and the clipped term is lost. {_FORM}"
        return Check("warn", summary, cause, size, shown, figures, unless=never("stale-samples"))
    raise Skip("it caps or softens its weights instead of clipping them")


def _bounded_in_probability(subject: Subject, found: ratios.Response) -> Check | None:
    """A trust region whose edge is at another ratio for a rarer token has no clip range."""
    moves = []
    for side in (1, -1):
        if (cut := found.branches[side, side].cut) is None:
            continue
        usual, rare = (ratios.Sweep(subject, found.slope.level, side, rarer=rarer) for rarer in (False, True))
        branch = rare.branches().get(side)
        if branch is None or (
            branch.cut is not None and abs(np.log(branch.cut / cut)) < 0.02 * abs(np.log(cut))
        ):
            return None
        moves += [abs(s.chance * (1 - 1 / x)) for s, x in ((usual, cut), (rare, branch.cut)) if x is not None]
    if not moves:
        return None
    figures: dict[str, float | str | None] = {"low": None, "high": None, "dual": None}
    if len(moves) > 1 and np.ptp(moves) < 1e-3 * moves[0]:
        summary = f"it stops pushing a token once its probability has moved by {moves[0]:.3g}, at any ratio"
        return Check("pass", summary, figures=figures | {"probability": float(f"{moves[0]:.3g}")})
    return Check(
        "pass", "where it stops pushing a token depends on that token's probability", figures=figures
    )


def _range_excludes_one(subject: Subject) -> Check | None:
    """One sign of advantage that has no gradient on policy, yet has one at some other ratio."""
    script = subject.batch(1, 2, lengths=((2,),), rewards=((1.0, -1.0),), probability=0.04)
    before = subject.signal(script)
    dead = np.abs(before).max(1) <= 1e-6 * np.abs(before).max()
    for ratio in (0.1, 0.5, 2.0, 3.0, 12.0) if dead.any() else ():
        after = subject.signal(batches.with_ratios(script, np.log(ratio), subject.anchor))
        if np.abs(after[dead]).max() > 1e-3 * np.abs(after).max():
            return Check(
                "fail",
                f"a response has no gradient at ratio 1 but has one at {ratio:g}",
                "The clip range does not contain 1, it is applied to the log-ratio, or a dual clip has "
                f"`max` for `min`. {_FORM}",
                gap(before, after / ratio),
                example("on policy", script, before, after / ratio),
            )
    return None


def _wrong_side(subject: Subject, side: int, figures: dict[str, float | None]) -> Check | None:
    """A ratio that moved against its advantage must keep its gradient, to be pulled back."""
    branches = ratios.response(subject).branches
    keep, stop = branches[-side, side].cut, branches[side, side].cut
    if keep is None or (stop is not None and side * np.log(keep / stop) > 1e-5):
        return None
    at = {-side: keep * 1.1**side, side: 1.0}
    shown, size = stale_example(subject, at, expected=at)
    summary = f"{_SIGN[-side]} advantages lose their gradient {_SIDE[side]} ratio {keep:.5g}"
    shared = both_signs_cut(subject, side)
    if shared is not None and shared[1]:
        cause = "Tokens past that ratio are masked out whatever their advantage, unlike in PPO."
        return Check("warn", summary, cause, size, shown, figures)
    cause = (
        "`min` and `max` are swapped, or the log-ratio's sign is."
        if shared is None
        else "The ratio is clamped with no `min`, or the `min` is taken before the advantage's sign."
    )
    return Check("fail", summary, f"{cause} {_FORM}", size, shown, figures)


def _one_sided(subject: Subject, side: int, figures: dict[str, float | None]) -> Check:
    at = {side: 1.5 if side > 0 else 0.5, -side: 1.0}
    shown, size = stale_example(subject, at, expected={side: 0.0, -side: 1.0})
    summary = f"it clips on one side only: {_SIGN[side]} advantages are never clipped"
    cause = f"The clamp lacks its {'upper' if side > 0 else 'lower'} bound. {_FORM}"
    # A weight that is capped or fades there still has a trust region, of another design.
    unbounded = ratios.response(subject).branches[side, side].follows_ratio
    for name, each in _with_other_bounds(subject) if unbounded else ():
        if each.branches[side, side].cut is not None:
            return Check("warn", summary, f"Its {name} leaves that side open.", size, shown, figures)
    return Check("fail" if unbounded else "warn", summary, cause, size, shown, figures)


def _with_other_bounds(subject: Subject) -> Iterator[tuple[str, ratios.Response]]:
    """The response at a few other values of each option that looks like a clip range."""
    for option in subject.target.options():
        for variant in option.variants[:2] if re.search("clip|eps|low|high", option.name) else ():
            with suppress(Crash, Skip, Rl4llmError):
                if len((found := ratios.response(Subject(variant()))).branches) == 4:
                    yield option.name, found


def _too_wide(subject: Subject, passed: Check, low: float, high: float) -> Check | None:
    if low > 0.499 and high < 1.501:
        return None
    shown, size = stale_example(subject, {1: 1.501, -1: 0.499}, expected={1: 0, -1: 0})
    if low < 0.499 and abs(low - (high - 1)) < 1e-4:
        cause = f"The lower bound is ε where 1 - ε was meant. {_FORM}"
        return replace(passed, status="fail", cause=cause, size=size, example=shown)
    cause = "A ratio of 0.5 or 1.5 is still pushed further. See that the bounds are 1 - low and 1 + high."
    return replace(passed, status="warn", cause=cause, size=size, example=shown)


def _exchanged(subject: Subject, passed: Check, low: float, high: float) -> Check | None:
    """An option named for the upper bound that sets only the lower one."""
    if subject.traits.trainer or abs(low + high - 2) < 1e-5:
        return None
    for name, each in _with_other_bounds(subject):
        lower, upper = each.branches[-1, -1].cut, each.branches[1, 1].cut
        if re.search("high|upper", name) and upper == high and lower not in (None, low):
            between = (high + 2 - low) / 2
            shown, size = stale_example(subject, {1: between, -1: 1}, {1: between * (between > high), -1: 1})
            summary = f"{passed.summary}, and {name} sets the lower bound"
            return Check("fail", summary, f"The bounds are exchanged. {_FORM}", size, shown, passed.figures)
    return None


def _value_is_flat(subject: Subject) -> bool:
    """Whether the loss stops changing as the better responses' ratio grows."""
    sweep = ratios.Sweep(subject, ratios.response(subject).slope.level, 1, rows=4)
    better = np.isin(np.arange(sweep.script.rows), sweep.rows.get(1, []))
    losses = [
        subject.run(sweep.staged(np.where(better, distance, 0.0))).loss or 0.0 for distance in (0.0, 2.0, 3.0)
    ]
    return abs(losses[2] - losses[1]) < 1e-3 * abs(losses[1] - losses[0])


def _one_sign(subject: Subject, found: ratios.Response) -> Check:
    if found.slope.level == "none" or not subject.has(Feature.ADVANTAGES):
        raise Skip("only one sign of advantage has a gradient")
    lost = -next(iter(found.branches))[0]
    script = subject.batch(1, 2, lengths=((2,),))
    cause = "A bound meant for one sign, such as a dual clip, is applied to both, unless that is the design."
    shown = example("on policy", script, subject.signal(script))
    return Check("warn", f"{_SIGN[lost]} advantages have no gradient even at ratio 1", cause, example=shown)
