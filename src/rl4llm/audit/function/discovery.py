"""Traits that a function's signature does not show. Each discovery returns those that it found."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rl4llm.audit.findings import gap
from rl4llm.audit.function.options import is_read, own_parameters
from rl4llm.audit.function.watching import Operations
from rl4llm.audit.subject import TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import UsageError
from rl4llm.losses.binding import EOS_NAMES, PAD_NAMES
from rl4llm.losses.call import Call
from rl4llm.losses.inputs import Totals
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature, Loop
from rl4llm.losses.updates import Trace
from rl4llm.usercode.calling import FAILURES
from rl4llm.usercode.state import untouched

Found = dict[str, Any]


def _kind(subject: Subject, call: Call) -> Found:
    script = subject.batch(3)
    outcome = subject.run(script)
    if outcome.loss is None:
        return {"kind": "advantage"}
    if subject.traits.kind != "loss":
        return {}
    if not call.names("logprobs", "logits"):
        raise UsageError(
            f"{subject.target.description.name} returns a scalar but takes no `logprobs` or `logits`: "
            "add one, take `values` for a critic's loss, or return an advantage for each row"
        )
    alternates = np.array_equal(np.sign(outcome.weights[:, 0]), np.resize([1, -1], script.rows))
    if alternates and not subject.has(Feature.REWARDS, Feature.ADVANTAGES):
        return {"kind": "pairs", "group_size": 2}
    return {}


def _signal_used(subject: Subject, call: Call) -> Found:
    """A function that names both rewards and advantages may use just one."""
    if not (subject.has(Feature.REWARDS) and subject.has(Feature.ADVANTAGES)):
        return {}
    script = subject.batch(3, rewards=((1.0, 0.0), (0.2, 0.9, 0.4)))
    before = subject.weights(script)
    others = [np.zeros(script.rows), np.random.default_rng(0).normal(size=script.rows)]
    for name, features in (
        ("rewards", (Feature.REWARDS, Feature.MISSING_REWARDS)),
        ("advantages", (Feature.ADVANTAGES,)),
    ):
        changed = (subject.weights(script.but(**{name: other})) for other in others)
        if all(np.array_equal(after, before) for after in changed):
            why_not = dict.fromkeys(features, f"its {name} do not reach the gradient")
            kept = subject.target.traits.features - set(features)
            return {"features": kept, "why_not": {**subject.target.traits.why_not, **why_not}}
    return {}


def _own_signal(subject: Subject, call: Call) -> Found:
    """A function may take rewards only to log them, and reward the policy's own certainty."""
    if not subject.follows_rewards or not subject.has(Feature.REWARDS) or subject.has(Feature.ADVANTAGES):
        return {}
    script = subject.batch(3, lengths=((4,),), rewards=((1.0, 0.0), (0.2, 0.9, 0.4)))
    before = subject.weights(script)
    others = [np.zeros(script.rows), np.random.default_rng(0).normal(size=script.rows)]
    if not all(np.array_equal(subject.weights(script.but(rewards=other)), before) for other in others):
        return {}
    # With a lost advantage every row has the same weight, or only what rounding leaves of an entropy term.
    whole = np.abs(subject.gradient(script)[0]).max()
    if not np.ptp(before[:, 0]) > 0.01 * whole:
        return {}
    gone = (Feature.REWARDS, Feature.MISSING_REWARDS)
    traits, why_not = subject.target.traits, dict.fromkeys(gone, "its rewards do not reach the gradient")
    return {
        "features": traits.features - set(gone),
        "why_not": {**traits.why_not, **why_not},
        "ignores_rewards": True,
    }


def traced(call: Call, script: Script) -> Trace:
    """The micro-batches and steps that code which calls `backward` itself makes of a script."""
    with untouched(call.function):
        call.run(script, trace=(trace := Trace()))
    return trace


def _loop(subject: Subject, call: Call) -> Found:
    """Code that makes its own micro-batches gets groups of a size that always fills them evenly."""
    if not call.conventions.backward:
        return {}
    traits, free = subject.target.traits, Subject(subject.target)

    def traces(size: int, *groups: int) -> list[Trace]:
        free.traits = replace(traits, group_size=size)
        scripts = [free.batch(count, lengths=((3,),), rewards=((1.0, -1.0),)) for count in groups]
        return [traced(call, script) for script in scripts]

    def even(size: int) -> bool:
        with suppress(Exception):
            return all(len(set(trace.pieces)) == 1 for trace in traces(size, 1, 2, 3, 5))
        return False

    rows = 24 * (size := traits.group_size or 4)
    try:
        (trace,) = traces(size, 24)
    except FAILURES as error:
        raise Crash(error, free.batch(24)) from error
    splits = 0 < min(trace.pieces, default=0) < rows and len(trace.pieces) > 1
    partial = trace.steps > 1 and sum(trace.pieces) < rows * trace.steps
    found: Found = {"loop": Loop(splits, partial, trace.steps > 0 and not trace.cleared)}
    if splits or trace.steps:
        found["layouts"] = tuple(each for each in traits.layouts if each.ranks > 1 and each.pieces == 1)
    if splits:
        gone = (Feature.UNEVEN_GROUPS, Feature.SHORT_GROUP)
        why_not = dict.fromkeys(gone, "it is given batches that fill its micro-batches evenly")
        found |= {"features": traits.features - set(gone), "why_not": {**traits.why_not, **why_not}}
        found["seconds_per_call"] = 0.03 if trace.steps > 1 or len(trace.pieces) > rows / 2 else 0.01
        found["group_size"] = traits.group_size or next(filter(even, (4, 8, 6, 12, 16, 10, 32)), None)
    return found


def _operations(subject: Subject, call: Call) -> Found:
    with Operations() as seen:
        subject.run(subject.batch(3))
    named = any(re.search("clip|eps.*(low|high)", name) and x for name, x in own_parameters(call).items())
    found: Found = {"expects_clip": seen.clips or named}
    if call.names("cu_seqlens") and (seen.mean_of_one or not is_read(call, "cu_seqlens")):
        found["over_packs"] = "mean of rows" if seen.mean_of_one else "unread"
    return found


def _inputs_shown(subject: Subject, call: Call) -> Found:
    """Code that allows for an input is written for training that has it."""
    occurs = {}
    if call.names("advantage_mask"):
        occurs["masked-rows"] = "it takes `advantage_mask`, so rows are filtered out"
    script = subject.batch(3)
    whole = Totals.of(script)
    for name, totals in (
        ("total_tokens", replace(whole, tokens=2 * whole.tokens)),
        ("total_rows", replace(whole, rows=2 * whole.rows)),
    ):
        if not call.names(name) or subject.traits.kind == "advantage":
            continue
        with untouched(call.function):
            other = call.run(script, totals).gradient(script)
        if gap(other, subject.run(script).gradient(script)) > TOLERANCE:
            occurs["micro-batches"] = f"it divides by `{call.parameters[name].name}`, as one of several does"
    return {"occurs": {**subject.traits.occurs, **occurs}}


def _group_size(subject: Subject, call: Call) -> Found:
    """A function that is not told its groups may have a size built in."""
    if subject.has(Feature.GROUPS) or subject.traits.kind == "pairs":
        return {}
    if call.conventions.backward and not subject.has(Feature.REWARDS):
        return {}  # it has no groups, and what rows it refuses is a matter of its micro-batches
    free = Subject(subject.target)
    free.traits = replace(subject.traits, group_size=None)
    size = None
    if not any(_runs(free, rows) for rows in (5, 7)):
        size = next((rows for rows in range(2, 65) if _runs(free, rows)), None)
    elif subject.has(Feature.REWARDS):
        size = _reach_of_a_reward(free)
    return (
        {}
        if size is None
        else {"group_size": size, "features": subject.target.traits.features | {Feature.SHORT_GROUP}}
    )


def _runs(subject: Subject, rows: int) -> bool:
    try:
        subject.run(subject.batch(1, rows))
    except Crash:
        return False
    return True


def _reach_of_a_reward(subject: Subject) -> int | None:
    for rows in (192, 120):
        script = subject.batch(rows // 4, lengths=((2,),), probability=0.3)
        # The first reward goes from worst to best, which moves its whole group even in rank.
        script = batches.with_rewards(script, np.r_[0, np.random.default_rng(0).uniform(0, 1, rows - 1)])
        moved = script.but(rewards=script.rewards + 3.0 * (np.arange(rows) == 0))
        try:
            before, after = subject.weights(script), subject.weights(moved)
        except Crash:
            continue
        # A normaliser shared by the batch rescales every row alike; the last row stands for them.
        change = after[:, 0] / np.where(before[:, 0] == 0, np.nan, before[:, 0])
        size = int(np.sum(np.abs(change / change[-1] - 1) > TOLERANCE))
        return size if 1 < size <= 64 and rows % size == 0 else None
    return None


def _special_tokens(subject: Subject, call: Call) -> Found:
    """Find pad and EOS ids that are built into the code, by putting each id inside a response."""
    told = call.names(*PAD_NAMES) and call.names(*EOS_NAMES)
    if (
        told
        or subject.declared.pad_id is not None
        or not call.names("token_ids")
        or subject.misread > TOLERANCE
    ):
        return {}
    traits, pads, ends = subject.traits, [], []
    for token in range(traits.vocab):
        script = _filled(subject.batch(2, lengths=((4,),), probability=0.3), token)
        live = np.abs(np.nan_to_num(subject.weights(script))).max(0) > 1e-9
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


def built_in_temperature(subject: Subject) -> Found:
    """Code that is told of no temperature may divide its logits by its own.

    The gradient on unsampled tokens is then proportional to exp(logit / that temperature).
    """
    if subject.traits.temperature != 1 or subject.misread <= TOLERANCE:
        return {}
    script = subject.batch()
    gradient = np.abs(subject.signal_gradient(script))
    row, token = np.unravel_index(np.argmax(gradient.sum(-1)), script.mask.shape)
    others = np.arange(script.vocab) != script.token_ids[row, token]
    if not gradient[row, token].min() > 0:
        return {}
    slope = np.polyfit(script.logits()[row, token, others], np.log(gradient[row, token, others]), 1)[0]
    if not 0.1 < slope < 20:
        return {}
    value = float(f"{1 / slope:.4g}")
    if subject.misreading(script.but(temperature=value)) > TOLERANCE:
        return {}
    return {"temperature": value, "temperature_guessed": True}


DISCOVERIES = (
    _kind,
    _signal_used,
    _own_signal,
    _group_size,
    _special_tokens,
    _loop,
    _operations,
    _inputs_shown,
)
