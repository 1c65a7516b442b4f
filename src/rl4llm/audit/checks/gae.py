"""Advantages that run along a response must step over masked tokens as if they were not there."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, batches
from rl4llm.audit.bench.declared import SINGLE_TURN
from rl4llm.audit.results.findings import Check, Skip, example, gap, moved
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature

KIND = "GAE through masked tokens"
_UNCHANGED = "masked tokens inside a response leave the others' advantages unchanged"


def _with_holes(script: Script, holes: int) -> Script:
    """Spare padding columns moved to just after the first token, with junk values in them."""
    order = np.r_[0, np.arange(script.width - holes, script.width), 1 : script.width - holes]
    tokens = script.token_ids[:, order]
    tokens[:, 1 : 1 + holes] = tokens[:, :1]
    mask = script.mask[:, order]
    inside = np.arange(script.width) < script.lengths[:, None] + holes
    return script.but(
        token_ids=tokens,
        lengths=script.lengths + holes,
        mask=mask,
        values=script.values[:, order],
        tables={role: table[:, order] for role, table in script.tables.items()},
        junk={"values": np.where(inside, 7.0, 0.0)},
    )


def _compare(bench: Bench) -> Check | None:
    for lengths, holes in (((2, 2), 1), ((4, 3), 2)):
        script = bench.batch(1, 2, lengths=(lengths,), width=lengths[0] + holes + 1)
        script = script.but(values=batches.noise(script, 0.5, 4))
        holed = _with_holes(script, holes)
        before, after = bench.weights(script), bench.weights(holed)
        if (size := gap(after[holed.mask], before[script.mask])) > TOLERANCE:
            expected = np.zeros_like(after)
            expected[holed.mask] = before[script.mask]
            return Check(
                "fail",
                f"with masked tokens inside a response, the real tokens' gradient {moved(size)}",
                "The backward recursion reads values at masked tokens, or decays or resets there. "
                "Carry the next value and the running advantage over them unchanged.",
                size,
                example("masked tokens after the first, with a value of 7", holed, after, expected),
                unless=SINGLE_TURN,
            )
    return None


def masked_tokens(bench: Bench) -> Check:
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    bench.need_weights()
    if not bench.has(Feature.VALUES):
        return _without_critic(bench)
    bench.need(Feature.HOLES)
    # At λ = 1 the junk can telescope away, so other values of a λ option are tried too.
    lambdas = [o.variants[0] for o in bench.target.options() if "lam" in o.name.lower() and o.variants]
    for each in (bench, *(Bench(variant()) for variant in lambdas)):
        if (finding := _compare(each)) is not None:
            return finding
    return Check("pass", _UNCHANGED)


def _without_critic(bench: Bench) -> Check:
    """A plain return may count a tool's tokens as time that passes, so this only warns."""
    if bench.has(Feature.HOLES) and (finding := _compare(bench)) is not None:
        cause = "The return is discounted or reset at masked tokens, which matters only with tool calls."
        return replace(finding, status="warn", cause=cause)
    weights = bench.signal(bench.batch(1, 2, lengths=((3,),), probability=0.3))[:, :3]
    if not (weights != 0).all() or gap(weights[:, 0], weights[:, 2]) <= TOLERANCE:
        raise Skip("it has no critic, and its advantages do not vary along a response")
    bench.need(Feature.HOLES)
    return Check("pass", _UNCHANGED)


CHECKS = {"gae.masked-tokens": masked_tokens}
