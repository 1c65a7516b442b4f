"""A batch must give the same gradient on several ranks as on one, and packed as padded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from rl4llm.audit.checks.invariance import drawn_order_difference
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Skip, Status, cosine, example, gap, moved, scale
from rl4llm.audit.subject import TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches, ratios
from rl4llm.losses.script import Layout, Script
from rl4llm.losses.target import Feature
from rl4llm.trainers.layouts import Packing

#: A trainer may deal rows out by their length, but cannot even these out.
_SHORT, _LONG = (2, 3, 2, 2), (12, 4, 2, 3)


@check("ranks.unequal-tokens", "has the same gradient on several ranks as on one")
def unequal_tokens(subject: Subject) -> Check:
    """Each rank has whole groups. The ranks differ in their tokens, and in their rewards' mean and spread."""
    cause = (
        "A count or a statistic, such as the number of tokens or the advantages' mean, is taken on each "
        "rank. Sum it over the ranks first, and allow for their gradients being averaged."
    )
    trials = []
    for layout in _across_ranks(subject):
        script = _uneven(subject, layout)
        # What micro-batches do on one rank is the batch-split checks' to report.
        if layout.pieces == 1 or _compare(subject, script, Layout(), replace(layout, ranks=1), cause) is None:
            trials.append((script, Layout(), layout))
    return _first_finding(subject, trials, cause, "with unequal tokens on them")


@check(
    "ranks.groups-span", "keeps a group's baseline when the group is spread over ranks", about="split-groups"
)
def groups_span(subject: Subject) -> Check:
    layout = _across_ranks(subject)[0]
    subject.need_kind("loss", "advantage")
    subject.need(Feature.REWARDS)
    for size, groups in product((subject.size(), subject.size(layout.ranks)), range(2, 2 * layout.ranks + 1)):
        share, left_over = divmod(size * groups, layout.ranks)
        if not left_over and share % size:
            rewards = ((1.0, 0.5, 0.0, 0.0), (0.0, 0.25, 2.0, 1.0), (3.0, 2.0, 0.0, 1.0))
            script = subject.batch(groups, size, lengths=((3,),), rewards=rewards)
            cause = (
                "A group's baseline or deviation is taken over the part of it that one rank holds. "
                "Gather the rewards from every rank first."
            )
            return _first_finding(subject, [(script, Layout(), layout)], cause, "with groups that span them")
    raise Skip(f"its groups cannot be made to span {layout.ranks} ranks")


@check("ranks.packing", "has the same gradient with its packing switched on or off")
def packing(subject: Subject) -> Check:
    layouts = [layout for layout in subject.traits.layouts if isinstance(layout, Packing)]
    if not layouts:
        raise Skip("it has no switch for packing rows")
    cause = (
        "A term depends on which rows share a micro-batch: it is divided by that micro-batch's rows, "
        "tokens or width, or it reads across the join between two rows."
    )
    trials = [
        (_uneven(subject, Layout(2, ranks=layout.ranks)), Packing(ranks=layout.ranks), layout)
        for layout in layouts
    ]
    return _first_finding(subject, trials, cause, "as with padded rows")


def _across_ranks(subject: Subject) -> list[Layout]:
    layouts = [each for each in subject.traits.layouts if each.ranks > 1 and not isinstance(each, Packing)]
    if not layouts:
        raise Skip("it ran on one rank: add --ranks 2")
    return sorted(layouts, key=lambda layout: layout.pieces)


def _uneven(subject: Subject, layout: Layout) -> Script:
    """A group for each piece. Only the last rank's last group is long."""
    groups = layout.pieces * layout.ranks
    rewards = [
        (0.0, 2.0, 0.5, 0.0) if group < layout.pieces else (7.0, 2.0, 4.0, 1.0 + group)
        for group in range(groups)
    ]
    script = subject.batch(groups, lengths=[_SHORT] * (groups - 1) + [_LONG], rewards=rewards)
    return script if subject.traits.kind == "pairs" else script.but(advantages=script.rewards)


def _first_finding(
    subject: Subject, trials: Iterable[tuple[Script, Layout, Layout]], cause: str, how: str
) -> Check:
    names = []
    for script, plain, layout in sorted(trials, key=lambda trial: not trial[2].declared):
        if (finding := _compare(subject, script, plain, layout, cause)) is not None:
            return finding
        names.append(_name(layout))
    return Check("pass", f"the same gradient {', or '.join(names)}, {how}")


def _compare(subject: Subject, script: Script, plain: Layout, layout: Layout, cause: str) -> Check | None:
    seen = False
    for condition, staged in subject.conditions(script, stale=not subject.traits.trainer):
        before, expected = subject.gradient(staged.but(layout=plain))
        if not np.isfinite(before).all() or not before.any():
            continue
        seen = True
        after, got = subject.gradient(staged.but(layout=layout))
        if (size := gap(after, before)) > TOLERANCE:
            factor, angle = scale(after, before), cosine(after, before)
            what = "KL or entropy term" if condition == "with zero advantages" else "gradient"
            change = f"{moved(size)} (scale {factor:.3g}, cosine {angle:.3g})"
            return Check(
                "fail" if layout.declared else "assumes",
                f"{_name(layout)} the {what} {change}",
                cause,
                size,
                example(f"{_name(layout)}, {condition}", staged, got, expected),
                {_name(layout): size, "scale": factor, "cosine": angle},
                unless=None
                if layout.declared
                else never("packed-rows" if isinstance(layout, Packing) else "micro-batches"),
            )
    if not seen:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return None


def _name(layout: Layout) -> str:
    if isinstance(layout, Packing):
        return "with padding removed" if layout.token_budget is None else "in micro-batches filled by tokens"
    return f"on {layout.ranks} ranks" + (f" of {layout.pieces} micro-batches" if layout.pieces > 1 else "")


@check("collectives.idle-rank", "does not hang when one rank has nothing to learn")
def idle_rank(subject: Subject) -> Check:
    layouts = [layout for layout in subject.traits.layouts if layout.ranks > 1 and layout.pieces == 1]
    if not layouts:
        raise Skip("it ran on one rank: add --ranks 2")
    if subject.traits.trainer:
        raise Skip("a trainer deals out the rows itself")
    whole = subject.batch(layouts[0].ranks)
    idle = whole.group_ids == 0
    staged: list[tuple[str, Script, Status, str | None]] = [
        ("rewards all tie", batches.with_rewards(whole, whole.rewards * ~idle), "fail", None)
    ]
    if subject.has(Feature.MASKED_ROWS):
        emptied = whole.but(mask=whole.mask & ~idle[:, None])
        staged.append(("rows are all masked", emptied, "assumes", never("masked-rows")))
    for what, script, status, unless in staged:
        weights = subject.weights(script)
        try:
            subject.run(script.but(layout=layouts[0]))
        except Crash as crash:
            cause = "A rank returns early or takes another branch. Run the same code, and multiply by 0."
            shown = example("as one rank weighs it; of several, the first holds group 0", script, weights)
            return Check(status, f"when one rank's {what}: {crash}", cause, example=shown, unless=unless)
    return Check("pass", "a rank with nothing to learn from holds up no other")


@check(
    "packing.boundaries",
    "keeps packed responses apart, and takes no pack for one response",
    needs=[Feature.PACKED],
)
def boundaries(subject: Subject) -> Check:
    if (found := drawn_order_difference(subject)) is not None:
        cause = (
            "A shift, a running sum or a recursion crosses from one response into the next, or the "
            "boundaries are off by one. Start afresh at each of `cu_seqlens`."
        )
        return found.failure("with the pack in another order", cause)
    pooled = _pooled_ratio(subject) if subject.sees_stale else None
    return (
        pooled
        or _as_one_response(subject)
        or Check("pass", "no response reaches into its neighbours in the pack")
    )


def _as_one_response(subject: Subject) -> Check | None:
    """On one pack this has a token mean's gradient, so only the code shows that it was meant as no such."""
    if not subject.traits.over_packs or subject.traits.kind == "advantage":
        return None
    script = subject.batch(1, 2, lengths=((1, 3),), rewards=((1.0, -1.0),), probability=0.3)
    even = subject.batch(1, 2, lengths=((2,),), rewards=((1.0, -1.0),), probability=0.3)
    pushes, alike = (np.linalg.norm(subject.signal_gradient(x)[:2, 0], axis=-1) for x in (script, even))
    if not np.allclose(pushes, alike, rtol=0.01) or not pushes.all():
        return None
    weights = subject.signal(script)
    expected = weights * script.lengths.mean() / script.lengths[:, None]
    shown = example("responses of 1 and 3 tokens in one pack", script, weights, expected)
    if subject.traits.over_packs == "unread":
        if "micro-batches" in subject.traits.occurs:
            return None  # it divides by the whole batch's count, which needs no boundaries
        cause = (
            "That is a token mean or sum. If a mean over responses is meant, split the pack at `cu_seqlens`."
        )
        return Check(
            "warn", "it never reads `cu_seqlens`, so a pack is one response to it", cause, None, shown
        )
    return Check(
        "fail",
        "a pack is taken for one response: it takes a mean over responses, yet tokens of responses of 1 "
        "and 3 tokens all weigh the same",
        "It reduces along the row and then averages the rows, and a pack is one row. Split it at "
        "`cu_seqlens` first. If a token mean is meant, sum over everything at once.",
        gap(weights, expected),
        shown,
    )


def _pooled_ratio(subject: Subject) -> Check | None:
    """One token's ratio may move its own response, and a normaliser, but not all responses as its own."""
    script = subject.batch(2, 2, lengths=((2,),), probability=0.3)
    step = np.zeros(script.mask.shape)
    step[0, 0] = -ratios.NUDGE * script.rows
    before, after = subject.signal(script), subject.signal(batches.with_ratios(script, step, subject.anchor))
    other = np.flatnonzero(script.group_ids == 1)[0]
    own, far = (after[row, 0] / before[row, 0] - 1 for row in (0, other))
    if not (abs(own) > 1e-5 and abs(far / own - 1) < 0.1):
        return None
    return Check(
        "fail",
        "one token's ratio reweights the other responses in the pack as much as its own",
        "A sequence's log-ratio is summed or averaged over the whole pack. Split it at `cu_seqlens`.",
        1.0,
        example("only the first token is stale", script, after, before),
    )
