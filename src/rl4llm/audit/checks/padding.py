"""Padding must not reach the gradient: neither how much there is, nor what it holds."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from rl4llm.audit.bench import LOSSES, TOLERANCE, Bench, batches
from rl4llm.audit.checks.invariance import drawn_difference, first_difference
from rl4llm.audit.results.findings import Check, Skip, example, gap, moved, percent
from rl4llm.losses.script import ROLES, Floats, Script
from rl4llm.losses.target import Feature

KIND = "padding enters"
_WIDTH_CAUSE = (
    "A mean or a count runs over the padded width, as in `(x * mask).mean()` or "
    "`/ mask.shape[1]`. Divide by the mask's sum, or by a constant if a fixed length is meant."
)
_FAR_APART: tuple[dict[str, float], ...] = (
    {},
    {"current": -15.0, "old": 0.0, "ref": 0.0, "sampler": -15.0},
    {"current": 0.0, "old": -15.0, "ref": -15.0, "sampler": 0.0},
)
"""Log-probabilities of padding that would trip a threshold, yet overflow nothing."""


def extra_columns(bench: Bench) -> Check:
    if not bench.has(Feature.PADDING):
        return _longer_neighbour(bench)
    change = "two more columns of padding"
    widen = partial(batches.padded, columns=2)
    found = first_difference(bench, widen, change) or drawn_difference(bench, widen, change)
    if found is None:
        return Check("pass", f"{change} change nothing")
    return replace(found.failure(f"with {change}", _WIDTH_CAUSE), figures={"scale": found.scale})


def _longer_neighbour(bench: Bench) -> Check:
    """For a target that pads by itself: lengthen another group's longest row, at equal tokens."""
    if not bench.has(Feature.LOGITS) or bench.has(Feature.PACKED):
        bench.need(Feature.PADDING)

    def beside(*others: int) -> tuple[Script, Floats]:
        script = bench.batch(4, lengths=((2, 3), *((n,) for n in others)), width=9, probability=0.3)
        rows = np.flatnonzero(script.group_ids == 0)
        return script.take(rows), bench.weights(script)[rows]

    def apart(a: Floats, b: Floats) -> float:
        return gap(np.sort(a, axis=None), np.sort(b, axis=None))

    (_, expected), (wide, got) = beside(5, 5, 5), beside(5, 8, 2)
    if not expected.any():
        raise Skip("it has no gradient to compare with")
    if (size := apart(got, expected)) <= TOLERANCE:
        return Check("pass", "the padding that a longer row forces on the others changes nothing")
    if size < 5 * apart(beside(8, 8, 2)[1], beside(8, 5, 5)[1]):
        raise Skip("other groups' lengths reach its gradient at any width, through a statistic of the batch")
    shown = example("beside groups of lengths 5, 8 and 2, against 5, 5 and 5", wide, got, expected)
    summary = f"when another group's rows force more padding the gradient {moved(size)}"
    return Check("fail", summary, _WIDTH_CAUSE, size, shown)


def masked_values(bench: Bench) -> Check:
    bench.need(Feature.JUNK)
    cause = (
        "A sum, mean, extreme or normaliser along the row is taken before the mask is applied: look at "
        "sequence log-ratios, KL sums, whitening and the value after a response's last token."
    )
    if bench.has(Feature.VALUES) and not bench.traits.trainer and bench.declared.padding is None:
        cause += " If your rows are padded on the left, say so with --padding left."
    changes, what = [partial(_with_junk, fixed=fixed) for fixed in _FAR_APART], "junk in the masked slots"
    searches = [partial(first_difference, bench, change, what) for change in changes]
    for search in (*searches, partial(drawn_difference, bench, changes[0], what)):
        if (found := search()) is not None:
            return found.failure("with other finite values in masked slots", cause)
    return Check("pass", "what masked slots hold changes nothing")


def _with_junk(script: Script, fixed: dict[str, float]) -> Script:
    rng = np.random.default_rng(5)
    junk = {role: rng.uniform(-4, -0.2, script.mask.shape) for role in (*ROLES, "teacher")}
    names = ("values", "entropies", "token_advantages", "returns", "old_values")
    others = {name: rng.uniform(1, 3, script.mask.shape) for name in names}
    others |= {role: np.full(script.mask.shape, value) for role, value in fixed.items()}
    scrambled = batches.normalised(rng.normal(size=script.tables["current"].shape))
    tables = {r: np.where(script.mask[..., None], t, scrambled) for r, t in script.tables.items()}
    return script.but(junk={**junk, **others}, tables=tables)


def masked_gradient(bench: Bench) -> Check:
    bench.need_kind(*LOSSES)
    if bench.has(Feature.PACKED):
        bench.need(Feature.PADDING)
    bench.need_weights()
    for script in bench.small_batches():
        for condition, staged in bench.conditions(script):
            staged = _with_junk(staged, {}) if bench.has(Feature.JUNK) else staged
            outcome = bench.run(staged)
            gradient = np.nan_to_num(outcome.gradient(staged))
            leak = float(np.linalg.norm(gradient[~staged.mask]))
            if leak > 1e-6 * np.linalg.norm(gradient):
                size = leak / float(np.linalg.norm(gradient))
                expected = np.where(staged.mask, outcome.weights, 0.0)
                return Check(
                    "fail",
                    f"padding is trained on: it has {percent(size)} of the gradient's norm",
                    "One term of the loss is not multiplied by the mask, or the mask is wrong.",
                    size,
                    example(f"padded rows, {condition}", staged, outcome.weights, expected),
                )
    if not bench.gradient(bench.batch())[0].any():
        raise Skip("it has no gradient anywhere")
    return Check("pass", "no gradient reaches the padding")


CHECKS = {
    "padding.extra-columns": extra_columns,
    "padding.masked-values": masked_values,
    "padding.masked-gradient": masked_gradient,
}
