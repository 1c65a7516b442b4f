"""A row with no trained token, such as a filtered or truncated response, must not count."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, batches
from rl4llm.audit.results.findings import STATUSES, Check, Skip, example, gap, moved, percent, scale
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

KIND = "masked rows count"
Term = Callable[[Script], tuple[Floats, Floats]]
"""One term's whole gradient, and its token weights."""


def _pair(bench: Bench, groups: int = 1) -> tuple[Script, Script]:
    """Groups alone, and followed by as many wholly masked ones, which leaves their advantages be."""
    bench.need_kind("loss", "critic", "distillation")
    bench.need(Feature.MASKED_ROWS)
    both = bench.batch(2 * groups, 2, lengths=((2, 3),))
    kept = both.group_ids < groups
    return both.take(np.flatnonzero(kept)), both.but(mask=both.mask & kept[:, None])


def finite(bench: Bench) -> Check:
    _, both = _pair(bench)
    for condition, script in bench.conditions(both):
        outcome = bench.run(script)
        if not np.isfinite(outcome.gradient(script)).all():
            return Check(
                "warn",
                "a wholly masked row makes the gradient NaN",
                "A row's sum is divided by its length of 0. Clamp the length to at least 1 if rows "
                "can be masked out, as truncated responses often are.",
                example=example(f"a masked group, {condition}", script, outcome.weights),
            )
    return Check("pass", "the gradient stays finite")


def trained(bench: Bench) -> Check:
    """A filter that runs after the advantages clears a row's mask, and leaves its advantage."""
    _, both = _pair(bench)
    bench.need_weights()
    gone = ~both.mask.any(1)
    for condition, script in bench.conditions(both):
        if bench.has(Feature.JUNK):
            script = script.but(junk={"token_advantages": script.advantages[:, None] * script.present})
        outcome = bench.run(script)
        gradient = np.nan_to_num(outcome.gradient(script))
        leak, whole = (float(np.linalg.norm(x)) for x in (gradient[gone], gradient))
        if leak > 1e-6 * whole:
            description = f"a group masked out after its advantages were worked out, {condition}"
            return Check(
                "fail",
                f"wholly masked rows are trained on, with {percent(leak / whole)} of the gradient's norm",
                "The loss is not multiplied by the final mask. It trusts a masked row's advantage to be 0, "
                "or uses the mask as it was before rows were filtered.",
                leak / whole,
                example(description, script, outcome.weights, np.where(script.mask, outcome.weights, 0.0)),
            )
    return Check("pass", "a row that is masked out has no gradient, though it keeps its advantage")


def counted(bench: Bench) -> Check:
    def side_terms(script: Script) -> tuple[Floats, Floats]:
        return bench.gradient(batches.shifted(batches.without_signal(script), ref=-0.3))

    def signal(script: Script) -> tuple[Floats, Floats]:
        return bench.signal_gradient(script), bench.signal(script)

    found = [_of_term(bench, signal, "gradient")]
    if bench.has_side_terms:
        with suppress(Skip):
            found.append(_of_term(bench, side_terms, "KL or entropy gradient"))
    return min(found, key=lambda check: STATUSES.index(check.status))


def _of_term(bench: Bench, term: Term, name: str) -> Check:
    alone, both = _pair(bench)
    (before, expected), (after, got) = term(alone), term(both)
    if not np.isfinite(after).all() or not before.any():
        raise Skip("it has no finite, non-zero gradient to compare with")
    size = gap(after[: alone.rows], before)
    if size <= TOLERANCE:
        return Check("pass", "wholly masked rows change nothing")
    shown = example("a masked group added", both, got, np.pad(expected, ((0, alone.rows), (0, 0))))
    figures = {"scale": scale(after[: alone.rows], before)}
    summary = f"with half the rows wholly masked the others' {name} {moved(size)}"
    if _takes_token_mean(bench, term) and not _is_batch_statistic(bench, term):
        cause = (
            "The token mean's denominator counts masked rows, for example by clamping each row's "
            "length to 1 or by counting tokens before rows are masked out."
        )
        return Check("fail", summary, cause, size, shown, figures)
    cause = (
        "Masked rows count in a mean over rows or in a statistic of the batch. The step shrinks "
        "with the share of masked rows, which matters only if that share is large or varies."
    )
    return Check("warn", summary, cause, size, shown, figures)


def _takes_token_mean(bench: Bench, term: Term) -> bool:
    """Whether a group's weights fall as one over the batch's tokens when others' responses grow."""
    # The last group holds the width, for a target that pads by itself.
    short, long = (
        bench.batch(5, 2, lengths=((2,), (n,), (n,), (n,), (8,)), width=9, probability=0.3) for n in (2, 8)
    )
    first = short.group_ids == 0
    before, after = (float(np.linalg.norm(term(script)[0][first])) for script in (short, long))
    return after < 0.6 * before


def _is_batch_statistic(bench: Bench, term: Term) -> bool:
    """Whether the change fades in a large batch whose masked rows have the same rewards as the rest."""
    if not bench.coupled:
        return False
    alone, both = _pair(bench, -(-16 // bench.size(2)))
    return bench.traits.trainer or gap(term(both)[0][: alone.rows], term(alone)[0]) < 0.1


CHECKS = {"masked-rows.counted": counted, "masked-rows.finite": finite, "masked-rows.trained": trained}
