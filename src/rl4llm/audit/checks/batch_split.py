"""A batch must give the same gradient whole and as accumulated micro-batches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.audit.checks.invariance import changed, side_share
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Example, Skip, Status, cosine, example, gap, scale
from rl4llm.audit.subject import LOSSES, NO_ADVANTAGES, TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches, draws
from rl4llm.losses.script import Floats, Layout, Script
from rl4llm.losses.target import Feature

_WRONG_COUNT = "Each micro-batch's loss is divided by the wrong count, or gradients are cleared in between."
_OWN_TOKENS = (
    "A mean is taken over each micro-batch's own tokens, so those in short ones count for more. "
    "Divide every micro-batch's sum by the whole batch's tokens."
)
Both = tuple[Floats, Floats]
"""A whole gradient and its token weights."""
_BATCH_STATISTICS = 0.1
"""How far n/(n-1) and the like can move a batch-level normaliser between matched pieces."""


@dataclass(frozen=True)
class _Trial:
    layout: Layout
    size: float
    scale: float
    cosine: float
    rule: str
    example: Example
    share: float | None = None
    """Of the whole gradient, if the difference shows only in a KL or entropy term."""


@check(
    "batch-split.equal-lengths",
    "has a gradient of one size, whole or in micro-batches",
    about="micro-batches",
)
def equal_lengths(subject: Subject) -> Check:
    """With equal lengths every way of averaging agrees, so only a wrong overall factor shows."""
    cause = (
        "The loss is divided by the wrong count: once too often or too seldom by the number of "
        "pieces, or by the tokens of a batch other than the one that this step trains on. "
        "A function is given the whole batch's counts as `total_tokens` and `total_rows`."
    )
    return _own_loop(subject, equal=True) or _check(subject, _layouts(subject), equal=True, cause=cause)


@check(
    "batch-split.unequal-lengths",
    "has one gradient, whole or in micro-batches that hold unequal numbers of tokens",
    about="micro-batches",
)
def unequal_lengths(subject: Subject) -> Check:
    if (own := _own_loop(subject, equal=False)) is not None:
        return own
    # A token mean over each optimiser step, rather than over all of them, is a design choice.
    layouts = [layout for layout in _layouts(subject) if layout.steps == 1]
    if not layouts:
        raise Skip("it accumulates no micro-batches")
    cause = (
        "A term is averaged over the tokens of each micro-batch, so tokens in short micro-batches "
        "count for more. Divide by the whole batch's token count, `total_tokens`, and sum the pieces."
    )
    return _check(subject, layouts, equal=False, cause=cause)


def _layouts(subject: Subject) -> list[Layout]:
    subject.need_kind(*LOSSES)
    layouts = [layout for layout in subject.traits.layouts if layout.pieces > 1 and layout.ranks == 1]
    if not layouts:
        raise Skip("it cannot be run in pieces")
    return sorted(layouts, key=lambda layout: (not layout.declared, layout.rounds, layout.pieces))


def _check(subject: Subject, layouts: list[Layout], equal: bool, cause: str) -> Check:
    trials = [_worst(subject, layout, _scripts(subject, layout, equal)) for layout in layouts]
    figures = {_name(trial.layout): trial.size for trial in trials}
    bad = next((trial for trial in trials if trial.size > TOLERANCE), None)
    if bad is None and not equal and not subject.traits.trainer and not subject.coupled:
        bad = _drawn(subject, layouts[0])
    if bad is None:
        names = " or ".join(dict.fromkeys(_name(layout) for layout in layouts))
        return Check("pass", f"the same gradient as {names}{trials[0].rule}".rstrip(","), figures=figures)
    if subject.coupled and not subject.traits.trainer:
        matched = _worst(subject, bad.layout, [_matched(subject, bad.layout, equal)], plain=True)
        if matched.size < _BATCH_STATISTICS:
            # Once micro-batches are known to occur, a statistic of each may be what is meant.
            meant = subject.occurs("micro-batches") and not subject.declared.strict
            summary = f"as {_name(bad.layout)} {changed(bad.size, bad.share)}"
            cause = (
                "Its baseline or normaliser is a statistic of the batch, so each micro-batch has "
                "its own. Work out advantages before splitting if that is not intended."
            )
            return Check("warn" if meant else "assumes", summary, cause, bad.size, bad.example, figures)
        bad = replace(matched, example=bad.example)
    if equal and bad.cosine < 0.99:
        cause = "A statistic or threshold, such as a mean or a quantile, is taken over each micro-batch."
    summary = (
        f"as {_name(bad.layout)}{bad.rule} {changed(bad.size, bad.share)} "
        f"(scale {bad.scale:.3g}, cosine {bad.cosine:.3g})"
    )
    status: Status = "fail" if bad.layout.declared else "assumes"
    if bad.layout.rounds > 1 and not equal:
        status = "warn" if bad.layout.declared else "assumes"
        cause = (
            "Each round of sampling takes its own token mean, which is a design. "
            "For one mean over the whole step, sample all of its responses together."
        )
    figures |= {"scale": bad.scale, "cosine": bad.cosine}
    unless = never("micro-batches" if bad.layout.steps == bad.layout.rounds == 1 else "several-steps")
    return Check(status, summary, cause, bad.share or bad.size, bad.example, figures, unless=unless)


def _own_loop(subject: Subject, equal: bool) -> Check | None:
    """For code that cuts a batch up itself. None leaves it to be checked as one micro-batch of several."""
    loop = subject.traits.loop
    lengths = ((3,),) if equal else ((2, 3, 2, 2), (12, 7, 11, 5), (4, 2, 9, 3), (10, 12, 6, 8))
    script = subject.batch(4, lengths=lengths, rewards=((1.0, 0.0, 0.0, 0.5), (0.0, 1.0, 1.0, 0.0)))
    for condition, staged in subject.conditions(script, stale=False) if subject.traits.kind in LOSSES else ():
        for how, (after, got), (before, expected), any_scale in _other_cuts(subject, staged, equal):
            factor = scale(after, before)
            if before.any() and (size := gap(after / factor if any_scale else after, before)) > TOLERANCE:
                cause = _WRONG_COUNT if equal else _OWN_TOKENS
                statistic = subject.coupled and size < _BATCH_STATISTICS
                figures = {"scale": factor, "cosine": cosine(after, before)}
                shown = example(f"{how}, {condition}", staged, got, expected)
                summary = f"{how} {changed(size, None)} (scale {factor:.3g}, cosine {figures['cosine']:.3g})"
                return Check("warn" if statistic else "fail", summary, cause, size, shown, figures)
    if loop is not None and loop.splits:
        if subject.noise > TOLERANCE:
            cause = "Rows are dealt into micro-batches at random, and each micro-batch takes its own mean."
            return Check("warn", "its gradient depends on the shuffle", cause)
        return Check("pass", "its own micro-batches add up to one gradient, however they are cut")
    return None


def _other_cuts(subject: Subject, script: Script, equal: bool) -> Iterator[tuple[str, Both, Both, bool]]:
    """Pairs of gradients that must be equal, and whether they need be so only up to a factor."""
    whole = subject.target.in_pieces(1, script.rows)
    for count in (2, 4):
        for name, cut in subject.target.in_pieces(count, script.rows).items():
            with suppress(Crash):
                pair = Subject(cut).gradient(script), Subject(whole[name]).gradient(script)
                # With two such options, one may be meant to follow the other.
                yield f"with {name} set for {count} micro-batches rather than one", *pair, len(whole) > 1
    loop = subject.traits.loop
    if loop is None or not loop.splits or loop.partial_steps:
        return
    groups = np.arange(script.rows).reshape(-1, script.group_size)
    orders = [np.roll(groups, 1, axis=0), np.roll(groups, 1, axis=1), groups[[0, 2, 1, 3]]]
    for order in orders[:1] if equal or subject.traits.kind == "pairs" else orders:
        back, turned = np.argsort(order.ravel()), batches.reordered(script, order.ravel())
        after, got = subject.gradient(turned)
        yield (
            "with other rows sharing a micro-batch",
            (after[back], got[back]),
            subject.gradient(script),
            False,
        )
    if not equal and subject.has(Feature.ADVANTAGES) and not subject.has(Feature.REWARDS, Feature.GROUPS):
        # Micro-batches may hold just one group each. Given their advantages, rows can change groups.
        order = groups.T.ravel()
        after, got = subject.gradient(script.take(order).but(group_ids=script.group_ids))
        back = np.argsort(order)
        yield (
            "with other rows sharing a micro-batch",
            (after[back], got[back]),
            subject.gradient(script),
            False,
        )


@check("batch-split.remainder", "weighs a last, smaller micro-batch of its own by its size", kinds=("loss",))
def remainder(subject: Subject) -> Check:
    loop = subject.traits.loop
    if loop is None or not loop.splits or loop.partial_steps:
        raise Skip("it makes no micro-batches of its own")
    rows = 2 * subject.size() + 1
    script = batches.build(
        subject.traits, [[3] * rows], [np.resize([1.0, 0.0], rows).tolist()], probability=0.3
    )
    try:
        weights = subject.signal(script)
    except Crash:
        raise Skip("it refuses a batch that does not fill its micro-batches") from None
    expected = weights[np.arange(rows) % 2]
    if not (size := gap(weights, expected)) > TOLERANCE:
        return Check("pass", "a last, smaller micro-batch counts for its share")
    shown = example(f"{rows} responses of one length", script, weights, expected)
    few, many = (subject.signal(subject.batch(n, lengths=((3,),), probability=0.3))[0, 0] for n in (2, 4))
    told = any("accum" in name for name in subject.target.description.settings)
    if np.isclose(few, many, rtol=TOLERANCE, atol=0) and weights[-1].any() and not told:
        summary = (
            "each micro-batch takes a mean and they are added up, so the gradient grows with their number"
        )
        cause = "The loss is not divided by the number of micro-batches, unless a constant stands for that."
        return Check("warn", summary, cause, size, shown)
    return Check(
        "assumes",
        f"when the last micro-batch is smaller, like responses get other weights: {changed(size, None)}",
        "Each micro-batch's mean counts equally, or the remainder is dropped. Weight each by its share.",
        size,
        shown,
        unless=never("uneven-micro-batches"),
    )


@check("batch-split.cleared", "clears the gradient between one update and the next")
def cleared(subject: Subject) -> Check:
    if subject.traits.loop is None:
        raise Skip("it steps no optimiser")
    if not subject.traits.loop.keeps_gradient:
        return Check("pass", "no gradient is left over for the next step")
    cause = "Unless its caller clears them, each step also takes the gradients of all the steps before."
    return Check("warn", "it steps the optimiser and never calls zero_grad", cause)


def _scripts(subject: Subject, layout: Layout, equal: bool) -> Iterator[Script]:
    pieces = layout.pieces
    if equal:
        yield subject.batch(pieces, 2, lengths=((3,),))
        return
    yield subject.batch(pieces, 2, lengths=((1,), (4,)))
    # A trainer may shuffle rows, which can balance the pieces of so small a batch by luck.
    uneven = ((2, 3, 2, 2), (12, 7, 11, 5), (4, 2, 9, 3), (10, 12, 6, 8))
    yield subject.batch(2 * pieces, 4, lengths=uneven, rewards=((1, 0, 0, 0.5), (0, 1, 1, 0)), seed=1)


def _matched(subject: Subject, layout: Layout, equal: bool) -> Script:
    """Large pieces with the same rewards, so that their statistics are nearly the batch's."""
    groups = -(-32 // subject.size())
    lengths = [(3,) if equal else (2 + 2 * (piece % 2),) for piece in range(layout.pieces)]
    return subject.batch(groups * layout.pieces, lengths=[x for x in lengths for _ in range(groups)])


def _worst(
    subject: Subject, layout: Layout, scripts: Iterator[Script] | list[Script], plain: bool = False
) -> _Trial:
    """The first trial that differs, or failing that the last."""
    rule, trial = _rule(subject, layout), None
    for script in scripts:
        staged = subject.conditions(script, stale=not subject.traits.trainer)
        for condition, whole in [("on policy", script)] if plain else staged:
            trial = _trial(subject, layout, rule, whole, condition) or trial
            if trial is not None and trial.size > TOLERANCE:
                side = condition == NO_ADVANTAGES
                return replace(trial, share=trial.size * side_share(subject, script)) if side else trial
    if trial is None:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return trial


def _trial(
    subject: Subject, layout: Layout, rule: tuple[float, str], whole: Script, what: str
) -> _Trial | None:
    before, expected = subject.gradient(whole)
    if not np.isfinite(before).all() or not before.any():
        return None
    after, got = (rule[0] * x for x in subject.gradient(whole.but(layout=layout)))
    shown = example(f"{_name(layout)} against one, {what}", whole, got, expected)
    return _Trial(layout, gap(after, before), scale(after, before), cosine(after, before), rule[1], shown)


def _drawn(subject: Subject, layout: Layout) -> _Trial | None:
    rule = _rule(subject, layout)

    def differs(script: Script) -> _Trial | None:
        # A mean over rows is right for pieces with as many rows each, which is how loops cut them.
        sizes = np.bincount(script.group_ids)
        if len(sizes) % layout.pieces or np.ptp(sizes) or not script.mask.any(1).all():
            return None
        trial = _trial(subject, layout, rule, script, draws.describe(script))
        return trial if trial is not None and draws.is_real(subject, script, trial.size) else None

    return draws.search(subject, differs)


def _rule(subject: Subject, layout: Layout) -> tuple[float, str]:
    """Where the user has not said how pieces are combined, the way that suits the loss better."""
    if layout.rule_known:
        return 1.0, ""
    subject = subject.policy or subject  # one loop combines both halves of a loss
    script = _matched(subject, layout, equal=True)
    averaged = scale(subject.weights(script.but(layout=layout)), subject.weights(script))
    if abs(averaged * layout.pieces - 1) < abs(averaged - 1):
        return float(layout.pieces), ", summed,"
    return 1.0, ", averaged,"


def _name(layout: Layout) -> str:
    pieces = f"{layout.micro_batches} micro-batches"
    if layout.steps == 1:
        return pieces + f" from {layout.rounds} rounds of sampling" * (layout.rounds > 1)
    return f"{layout.steps} optimiser steps" + (f" of {pieces}" if layout.micro_batches > 1 else "")
