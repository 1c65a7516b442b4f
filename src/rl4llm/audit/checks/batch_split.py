"""A batch must give the same gradient whole and as accumulated micro-batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.audit.bench import LOSSES, NO_ADVANTAGES, TOLERANCE, Bench, draws
from rl4llm.audit.checks.invariance import changed, side_share
from rl4llm.audit.results.findings import Check, Example, Skip, cosine, example, gap, scale
from rl4llm.losses.script import Layout, Script

KIND = "batch split"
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


def equal_lengths(bench: Bench) -> Check:
    """With equal lengths every way of averaging agrees, so only a wrong overall factor shows."""
    cause = (
        "The loss is divided by the wrong count: once too often or too seldom by the number of "
        "pieces, or by the tokens of a batch other than the one that this step trains on. "
        "A function is given the whole batch's counts as `total_tokens` and `total_rows`."
    )
    return _check(bench, _layouts(bench), equal=True, cause=cause)


def unequal_lengths(bench: Bench) -> Check:
    # A token mean over each optimiser step, rather than over all of them, is a design choice.
    layouts = [layout for layout in _layouts(bench) if layout.steps == 1]
    if not layouts:
        raise Skip("it accumulates no micro-batches")
    cause = (
        "A term is averaged over the tokens of each micro-batch, so tokens in short micro-batches "
        "count for more. Divide by the whole batch's token count, `total_tokens`, and sum the pieces."
    )
    return _check(bench, layouts, equal=False, cause=cause)


def _layouts(bench: Bench) -> list[Layout]:
    bench.need_kind(*LOSSES)
    layouts = [layout for layout in bench.traits.layouts if layout.pieces > 1 and layout.ranks == 1]
    if not layouts:
        raise Skip("it cannot be run in pieces")
    return sorted(layouts, key=lambda layout: (not layout.declared, layout.rounds, layout.pieces))


def _check(bench: Bench, layouts: list[Layout], equal: bool, cause: str) -> Check:
    trials = [_worst(bench, layout, _scripts(bench, layout, equal)) for layout in layouts]
    figures = {_name(trial.layout): trial.size for trial in trials}
    bad = next((trial for trial in trials if trial.size > TOLERANCE), None)
    if bad is None and not equal and not bench.traits.trainer and not bench.coupled:
        bad = _drawn(bench, layouts[0])
    if bad is None:
        names = " or ".join(dict.fromkeys(_name(layout) for layout in layouts))
        return Check("pass", f"the same gradient as {names}{trials[0].rule}".rstrip(","), figures=figures)
    if bench.coupled and not bench.traits.trainer:
        matched = _worst(bench, bad.layout, [_matched(bench, bad.layout, equal)], plain=True)
        if matched.size < _BATCH_STATISTICS:
            summary = f"as {_name(bad.layout)} {changed(bad.size, bad.share)}"
            cause = (
                "Its baseline or normaliser is a statistic of the batch, so each micro-batch has "
                "its own. Work out advantages before splitting if that is not intended."
            )
            return Check("warn", summary, cause, bad.size, bad.example, figures)
        bad = replace(matched, example=bad.example)
    if equal and bad.cosine < 0.99:
        cause = "A statistic or threshold, such as a mean or a quantile, is taken over each micro-batch."
    summary = (
        f"as {_name(bad.layout)}{bad.rule} {changed(bad.size, bad.share)} "
        f"(scale {bad.scale:.3g}, cosine {bad.cosine:.3g})"
    )
    if not bad.layout.rule_known:
        cause += " Pass --accumulate sum or mean to make this a failure."
    fault = bad.layout.declared
    if bad.layout.rounds > 1 and not equal:
        fault = False
        cause = (
            "Each round of sampling takes its own token mean, which is a design. "
            "For one mean over the whole step, sample all of its responses together."
        )
    figures |= {"scale": bad.scale, "cosine": bad.cosine}
    return Check("fail" if fault else "warn", summary, cause, bad.share or bad.size, bad.example, figures)


def _scripts(bench: Bench, layout: Layout, equal: bool) -> Iterator[Script]:
    pieces = layout.pieces
    if equal:
        yield bench.batch(pieces, 2, lengths=((3,),))
        return
    yield bench.batch(pieces, 2, lengths=((1,), (4,)))
    # A trainer may shuffle rows, which can balance the pieces of so small a batch by luck.
    uneven = ((2, 3, 2, 2), (12, 7, 11, 5), (4, 2, 9, 3), (10, 12, 6, 8))
    yield bench.batch(2 * pieces, 4, lengths=uneven, rewards=((1, 0, 0, 0.5), (0, 1, 1, 0)), seed=1)


def _matched(bench: Bench, layout: Layout, equal: bool) -> Script:
    """Large pieces with the same rewards, so that their statistics are nearly the batch's."""
    groups = -(-32 // bench.size())
    lengths = [(3,) if equal else (2 + 2 * (piece % 2),) for piece in range(layout.pieces)]
    return bench.batch(groups * layout.pieces, lengths=[x for x in lengths for _ in range(groups)])


def _worst(
    bench: Bench, layout: Layout, scripts: Iterator[Script] | list[Script], plain: bool = False
) -> _Trial:
    """The first trial that differs, or failing that the last."""
    rule, trial = _rule(bench, layout), None
    for script in scripts:
        staged = bench.conditions(script, stale=not bench.traits.trainer)
        for condition, whole in [("on policy", script)] if plain else staged:
            trial = _trial(bench, layout, rule, whole, condition) or trial
            if trial is not None and trial.size > TOLERANCE:
                side = condition == NO_ADVANTAGES
                return replace(trial, share=trial.size * side_share(bench, script)) if side else trial
    if trial is None:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return trial


def _trial(bench: Bench, layout: Layout, rule: tuple[float, str], whole: Script, what: str) -> _Trial | None:
    before, expected = bench.gradient(whole)
    if not np.isfinite(before).all() or not before.any():
        return None
    after, got = (rule[0] * x for x in bench.gradient(whole.but(layout=layout)))
    shown = example(f"{_name(layout)} against one, {what}", whole, got, expected)
    return _Trial(layout, gap(after, before), scale(after, before), cosine(after, before), rule[1], shown)


def _drawn(bench: Bench, layout: Layout) -> _Trial | None:
    rule = _rule(bench, layout)

    def differs(script: Script) -> _Trial | None:
        # A mean over rows is right for pieces with as many rows each, which is how loops cut them.
        sizes = np.bincount(script.group_ids)
        if len(sizes) % layout.pieces or np.ptp(sizes) or not script.mask.any(1).all():
            return None
        trial = _trial(bench, layout, rule, script, draws.describe(script))
        return trial if trial is not None and draws.is_real(bench, script, trial.size) else None

    return draws.search(bench, differs)


def _rule(bench: Bench, layout: Layout) -> tuple[float, str]:
    """Where the user has not said how pieces are combined, the way that suits the loss better."""
    if layout.rule_known:
        return 1.0, ""
    script = _matched(bench, layout, equal=True)
    averaged = scale(bench.weights(script.but(layout=layout)), bench.weights(script))
    if abs(averaged * layout.pieces - 1) < abs(averaged - 1):
        return float(layout.pieces), ", summed,"
    return 1.0, ", averaged,"


def _name(layout: Layout) -> str:
    pieces = f"{layout.micro_batches} micro-batches"
    if layout.steps == 1:
        return pieces + f" from {layout.rounds} rounds of sampling" * (layout.rounds > 1)
    return f"{layout.steps} optimiser steps" + (f" of {pieces}" if layout.micro_batches > 1 else "")


CHECKS = {
    "batch-split.equal-lengths": equal_lengths,
    "batch-split.unequal-lengths": unequal_lengths,
}
