"""A batch must give the same gradient on several ranks as on one, and packed as padded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench
from rl4llm.audit.results.findings import Check, Skip, cosine, example, gap, moved, scale
from rl4llm.losses.script import Layout, Script
from rl4llm.losses.target import Feature
from rl4llm.trainers.layouts import Packing

KIND = "ranks and packing"
#: A trainer may deal rows out by their length, but cannot even these out.
_SHORT, _LONG = (2, 3, 2, 2), (12, 4, 2, 3)


def unequal_tokens(bench: Bench) -> Check:
    """Each rank has whole groups. The ranks differ in their tokens, and in their rewards' mean and spread."""
    cause = (
        "A count or a statistic, such as the number of tokens or the advantages' mean, is taken on each "
        "rank. Sum it over the ranks first, and allow for their gradients being averaged."
    )
    trials = []
    for layout in _across_ranks(bench):
        script = _uneven(bench, layout)
        # What micro-batches do on one rank is the batch-split checks' to report.
        if layout.pieces == 1 or _compare(bench, script, Layout(), replace(layout, ranks=1), cause) is None:
            trials.append((script, Layout(), layout))
    return _first_finding(bench, trials, cause, "with unequal tokens on them")


def groups_span(bench: Bench) -> Check:
    layout = _across_ranks(bench)[0]
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    for size, groups in product((bench.size(), bench.size(layout.ranks)), range(2, 2 * layout.ranks + 1)):
        share, left_over = divmod(size * groups, layout.ranks)
        if not left_over and share % size:
            rewards = ((1.0, 0.5, 0.0, 0.0), (0.0, 0.25, 2.0, 1.0), (3.0, 2.0, 0.0, 1.0))
            script = bench.batch(groups, size, lengths=((3,),), rewards=rewards)
            cause = (
                "A group's baseline or deviation is taken over the part of it that one rank holds. "
                "Gather the rewards from every rank first."
            )
            return _first_finding(bench, [(script, Layout(), layout)], cause, "with groups that span them")
    raise Skip(f"its groups cannot be made to span {layout.ranks} ranks")


def packing(bench: Bench) -> Check:
    layouts = [layout for layout in bench.traits.layouts if isinstance(layout, Packing)]
    if not layouts:
        raise Skip("it has no switch for packing rows")
    cause = (
        "A term depends on which rows share a micro-batch: it is divided by that micro-batch's rows, "
        "tokens or width, or it reads across the join between two rows."
    )
    trials = [
        (_uneven(bench, Layout(2, ranks=layout.ranks)), Packing(ranks=layout.ranks), layout)
        for layout in layouts
    ]
    return _first_finding(bench, trials, cause, "as with padded rows")


def _across_ranks(bench: Bench) -> list[Layout]:
    layouts = [each for each in bench.traits.layouts if each.ranks > 1 and not isinstance(each, Packing)]
    if not layouts:
        raise Skip("it ran on one rank: add --ranks 2")
    return sorted(layouts, key=lambda layout: layout.pieces)


def _uneven(bench: Bench, layout: Layout) -> Script:
    """A group for each piece. Only the last rank's last group is long."""
    groups = layout.pieces * layout.ranks
    rewards = [
        (0.0, 2.0, 0.5, 0.0) if group < layout.pieces else (7.0, 2.0, 4.0, 1.0 + group)
        for group in range(groups)
    ]
    script = bench.batch(groups, lengths=[_SHORT] * (groups - 1) + [_LONG], rewards=rewards)
    return script if bench.traits.kind == "pairs" else script.but(advantages=script.rewards)


def _first_finding(
    bench: Bench, trials: Iterable[tuple[Script, Layout, Layout]], cause: str, how: str
) -> Check:
    names = []
    for script, plain, layout in sorted(trials, key=lambda trial: not trial[2].declared):
        if (finding := _compare(bench, script, plain, layout, cause)) is not None:
            return finding
        names.append(_name(layout))
    return Check("pass", f"the same gradient {', or '.join(names)}, {how}")


def _compare(bench: Bench, script: Script, plain: Layout, layout: Layout, cause: str) -> Check | None:
    seen = False
    for condition, staged in bench.conditions(script, stale=not bench.traits.trainer):
        before, expected = bench.gradient(staged.but(layout=plain))
        if not np.isfinite(before).all() or not before.any():
            continue
        seen = True
        after, got = bench.gradient(staged.but(layout=layout))
        if (size := gap(after, before)) > TOLERANCE:
            factor, angle = scale(after, before), cosine(after, before)
            what = "KL or entropy term" if condition == "with zero advantages" else "gradient"
            change = f"{moved(size)} (scale {factor:.3g}, cosine {angle:.3g})"
            return Check(
                "fail" if layout.declared else "warn",
                f"{_name(layout)} the {what} {change}",
                cause,
                size,
                example(f"{_name(layout)}, {condition}", staged, got, expected),
                {_name(layout): size, "scale": factor, "cosine": angle},
            )
    if not seen:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return None


def _name(layout: Layout) -> str:
    if isinstance(layout, Packing):
        return "with padding removed" if layout.token_budget is None else "in micro-batches filled by tokens"
    return f"on {layout.ranks} ranks" + (f" of {layout.pieces} micro-batches" if layout.pieces > 1 else "")


CHECKS = {
    "ranks.unequal-tokens": unequal_tokens,
    "ranks.groups-span": groups_span,
    "ranks.packing": packing,
}
