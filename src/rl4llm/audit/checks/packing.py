"""Responses that are packed end to end must stay separate responses."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import Bench, batches, ratios
from rl4llm.audit.checks.invariance import drawn_order_difference
from rl4llm.audit.results.findings import Check, example
from rl4llm.losses.target import Feature

KIND = "packed rows run together"


def boundaries(bench: Bench) -> Check:
    bench.need(Feature.PACKED)
    if (found := drawn_order_difference(bench)) is not None:
        cause = (
            "A shift, a running sum or a recursion crosses from one response into the next, or the "
            "boundaries are off by one. Start afresh at each of `cu_seqlens`."
        )
        return found.failure("with the pack in another order", cause)
    pooled = _pooled_ratio(bench) if bench.sees_stale else None
    return pooled or Check("pass", "no response reaches into its neighbours in the pack")


def _pooled_ratio(bench: Bench) -> Check | None:
    """One token's ratio may move its own response, and a normaliser, but not all responses as its own."""
    script = bench.batch(2, 2, lengths=((2,),), probability=0.3)
    step = np.zeros(script.mask.shape)
    step[0, 0] = -ratios.NUDGE * script.rows
    before, after = bench.signal(script), bench.signal(batches.with_ratios(script, step, bench.anchor))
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


CHECKS = {"packing.boundaries": boundaries}
