"""Traits that a function's signature does not show. Each discovery returns those that it found."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, Crash, batches
from rl4llm.errors import UsageError
from rl4llm.losses.call import Call
from rl4llm.losses.inputs import EOS_NAMES, PAD_NAMES
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature

Found = dict[str, Any]


def _kind(bench: Bench, call: Call) -> Found:
    script = bench.batch(3)
    outcome = bench.run(script)
    if outcome.loss is None:
        return {"kind": "advantage"}
    if bench.traits.kind != "loss":
        return {}
    if not call.names("logprobs", "logits"):
        raise UsageError(
            f"{bench.target.description.name} returns a scalar but takes no `logprobs` or `logits`: "
            "add one, take `values` for a critic's loss, or return an advantage for each row"
        )
    alternates = np.array_equal(np.sign(outcome.weights[:, 0]), np.resize([1, -1], script.rows))
    if alternates and not bench.has(Feature.REWARDS, Feature.ADVANTAGES):
        return {"kind": "pairs", "group_size": 2}
    return {}


def _signal_used(bench: Bench, call: Call) -> Found:
    """A function that names both rewards and advantages may use just one."""
    if not (bench.has(Feature.REWARDS) and bench.has(Feature.ADVANTAGES)):
        return {}
    script = bench.batch(3, rewards=((1.0, 0.0), (0.2, 0.9, 0.4)))
    before = bench.weights(script)
    others = [np.zeros(script.rows), np.random.default_rng(0).normal(size=script.rows)]
    for name, features in (
        ("rewards", (Feature.REWARDS, Feature.MISSING_REWARDS)),
        ("advantages", (Feature.ADVANTAGES,)),
    ):
        changed = (bench.weights(script.but(**{name: other})) for other in others)
        if all(np.array_equal(after, before) for after in changed):
            why_not = dict.fromkeys(features, f"its {name} do not reach the gradient")
            kept = bench.target.traits.features - set(features)
            return {"features": kept, "why_not": {**bench.target.traits.why_not, **why_not}}
    return {}


def _group_size(bench: Bench, call: Call) -> Found:
    """A function that is not told its groups may have a size built in."""
    if bench.has(Feature.GROUPS) or bench.traits.kind == "pairs":
        return {}
    free = Bench(bench.target)
    free.traits = replace(bench.traits, group_size=None)
    size = None
    if not any(_runs(free, rows) for rows in (5, 7)):
        size = next((rows for rows in range(2, 65) if _runs(free, rows)), None)
    elif bench.has(Feature.REWARDS):
        size = _reach_of_a_reward(free)
    return (
        {}
        if size is None
        else {"group_size": size, "features": bench.target.traits.features | {Feature.SHORT_GROUP}}
    )


def _runs(bench: Bench, rows: int) -> bool:
    try:
        bench.run(bench.batch(1, rows))
    except Crash:
        return False
    return True


def _reach_of_a_reward(bench: Bench) -> int | None:
    for rows in (192, 120):
        script = bench.batch(rows // 4, lengths=((2,),), probability=0.3)
        # The first reward goes from worst to best, which moves its whole group even in rank.
        script = batches.with_rewards(script, np.r_[0, np.random.default_rng(0).uniform(0, 1, rows - 1)])
        moved = script.but(rewards=script.rewards + 3.0 * (np.arange(rows) == 0))
        try:
            before, after = bench.weights(script), bench.weights(moved)
        except Crash:
            continue
        # A normaliser shared by the batch rescales every row alike; the last row stands for them.
        change = after[:, 0] / np.where(before[:, 0] == 0, np.nan, before[:, 0])
        size = int(np.sum(np.abs(change / change[-1] - 1) > TOLERANCE))
        return size if 1 < size <= 64 and rows % size == 0 else None
    return None


def _special_tokens(bench: Bench, call: Call) -> Found:
    """Find pad and EOS ids that are built into the code, by putting each id inside a response."""
    told = call.names(*PAD_NAMES) and call.names(*EOS_NAMES)
    if told or bench.declared.pad_id is not None or not call.names("token_ids") or bench.misread > TOLERANCE:
        return {}
    traits, pads, ends = bench.traits, [], []
    for token in range(traits.vocab):
        script = _filled(bench.batch(2, lengths=((4,),), probability=0.3), token)
        live = np.abs(np.nan_to_num(bench.weights(script))).max(0) > 1e-9
        if live[0] and not live[2]:
            ends.append(token)
        elif live[0] and not live[1]:
            pads.append(token)
    if len(pads) > 1 or len(ends) > 1:
        return {}
    eos_id = ends[0] if ends else traits.eos_id
    pad_id = eos_id if traits.pad_id == traits.eos_id else traits.pad_id
    return {"eos_id": eos_id, "pad_id": pads[0] if pads else pad_id}


def _filled(script: Script, token: int) -> Script:
    """Rows of [other, token, other, other], with the other ids varied as any may be special."""
    others = np.setdiff1d(np.arange(script.vocab), [token, script.pad_id, script.eos_id])
    tokens = np.repeat(np.resize(others[::-1], script.rows)[:, None], script.width, axis=1)
    tokens[:, 1] = token
    tokens[:, 4:] = script.eos_id
    rng = np.random.default_rng(0)
    table = batches.normalised(rng.uniform(-1, 1, script.tables["current"].shape))
    return batches.with_tables(script.but(token_ids=tokens), table)


def built_in_temperature(bench: Bench) -> Found:
    """Code that is told of no temperature may divide its logits by its own.

    The gradient on unsampled tokens is then proportional to exp(logit / that temperature).
    """
    if bench.traits.temperature != 1 or bench.misread <= TOLERANCE:
        return {}
    script = bench.batch()
    gradient = np.abs(bench.signal_gradient(script))
    row, token = np.unravel_index(np.argmax(gradient.sum(-1)), script.mask.shape)
    others = np.arange(script.vocab) != script.token_ids[row, token]
    if not gradient[row, token].min() > 0:
        return {}
    slope = np.polyfit(script.logits()[row, token, others], np.log(gradient[row, token, others]), 1)[0]
    if not 0.1 < slope < 20:
        return {}
    value = float(f"{1 / slope:.4g}")
    if bench.misreading(script.but(temperature=value)) > TOLERANCE:
        return {}
    return {"temperature": value, "temperature_guessed": True}


DISCOVERIES = (_kind, _signal_used, _group_size, _special_tokens)
