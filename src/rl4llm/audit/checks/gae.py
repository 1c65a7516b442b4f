"""Advantages that run along a response must credit the right token, and step over masked ones."""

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
    """In group 0, spare padding moved to just after the first token, with junk values in it."""
    first, columns = script.group_ids == 0, np.arange(script.width)
    turned = np.r_[0, columns[-holes:], columns[1:-holes]]
    order = np.arange(script.rows)[:, None], np.where(first[:, None], turned, columns)
    tokens, lengths = script.token_ids[order], script.lengths + holes * first
    tokens[first, 1 : 1 + holes] = tokens[first, :1]
    inside = columns < lengths[:, None]
    return script.but(
        token_ids=tokens,
        lengths=lengths,
        mask=script.mask[order],
        values=script.values[order],
        tables={role: table[order] for role, table in script.tables.items()},
        junk={"values": np.where(inside, 7.0, 0.0)},
    )


def _compare(bench: Bench) -> Check | None:
    for lengths, holes in (((2, 2), 1), ((4, 3), 2)):
        # For a target that pads by itself, a second group holds the width.
        groups, longest = 1 if bench.has(Feature.PADDING) else 2, lengths[0] + holes
        script = bench.batch(groups, 2, lengths=(lengths, (longest,)), width=longest + 1)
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


def credit(bench: Bench) -> Check:
    """The second of three tokens decides the reward, and the critic is exact.

    Its values are 0, 0 and the reward. So the second token earns the whole advantage, the first λ of
    it, and the third nothing. A baseline that is the same along the response gives all three the same.
    """
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    bench.need(Feature.VALUES)
    bench.need_weights()
    blind = bench.batch(1, 2, lengths=((3,),), rewards=((1.0, -1.0),), probability=0.3)
    script = blind.but(values=blind.rewards[:, None] * (np.arange(blind.width) == 2))
    weights = bench.signal(script)
    if not np.isfinite(weights).all() or gap(weights, bench.signal(blind)) <= TOLERANCE:
        raise Skip("its advantages do not follow the critic's values along a response")
    first, deciding, last = credits = weights[0, :3] - weights[1, :3]
    slack = 0.05 * np.abs(credits).max()
    if not deciding > slack:
        summary = "with an exact critic, the token that decides the reward gets no credit"
        cause = "A token's baseline is the value after it: `values[:, t]` is the estimate before token t."
    elif last > 1.3 * max(min(first, deciding), 0) + slack:
        summary = "with an exact critic, credit goes to a token after the one that decides the reward"
        cause = "The recursion runs forwards, the values are shifted, or a sign in r + γ V' - V is wrong."
    else:
        return Check("pass", "with an exact critic, credit goes to the token that decides the reward")
    return Check("fail", summary, cause, 1.0, example("values of 0, 0 and the reward", script, weights))


CHECKS = {"gae.masked-tokens": masked_tokens, "gae.credit": credit}
