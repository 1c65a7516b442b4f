"""Finding out how a loss wants its inputs, by trying it. `audit` and `compare` both go by these rules."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rl4llm.losses.call import Call
from rl4llm.losses.inputs import Conventions
from rl4llm.losses.script import ROLES, Bools, Floats, Script
from rl4llm.usercode.calling import FAILURES

SHIFTS = ("none", "all", "logits", "masks")


def working_call(call: Call, script: Script, shifts: Sequence[Any] = SHIFTS) -> Call:
    """The call under the conventions that suit the function.

    The documented ones are taken if it accepts them, and otherwise the nearest that it does. Logits are
    taken for a model's raw output only if the code then, and only then, scores the sampled tokens.

    Args:
        script: a batch with some signal in it.
        shifts: the values of `Conventions.shift` to choose from.

    Raises:
        Exception: the function's own error under the documented conventions, if none suit it.
    """
    errors: list[BaseException] = []
    working: dict[str, Call] = {}
    for conventions in _candidates(call, shifts):
        for distributed in () if conventions.shift in working else (conventions.distributed, True):
            trial = replace(call, conventions=replace(conventions, distributed=distributed))
            try:
                trial.run(script)
            except FAILURES as error:
                errors.append(error)
                if not distributed and "process group" in str(error):
                    continue
            else:
                working[conventions.shift] = _right_way_up(trial, script)
            break
    if not working:
        raise next((error for error in errors if not _is_about_conventions(error)), errors[0])
    level = script.but(tables=dict.fromkeys(ROLES, script.tables["current"]))
    return _best_aligned(list(working.values()), level)


def _is_about_conventions(error: BaseException) -> bool:
    return "process group" in str(error) or "no attribute 'logits'" in str(error)


def _candidates(call: Call, shifts: Sequence[Any]) -> Iterator[Conventions]:
    """Each way in which the function might want its inputs, the documented one first."""

    def either(open_question: bool) -> tuple[bool, ...]:
        return (False, True) if open_question else (False,)

    own, packed = call.conventions, call.names("cu_seqlens")
    shapes = ("rows", "tokens") if packed or own.maskless else ("rows", "column", "tokens")
    keyed = call.names("group_ids") and call.parameters["group_ids"].name in ("index", "uid", "uids")
    choices: dict[str, Sequence[Any]] = {
        "shift": [x for x in shifts if not (packed and x in SHIFTS[2:])]
        if call.names("logits")
        else ["none"],
        "float32": (True,) if own.float32 else (False, True),
        "packing": ("flat", "row") if packed else ("none",),
        "whole_teacher": either(call.names("teacher_logprobs") and call.names("logits")),
        "advantages": shapes if call.names("advantages") else ("rows",),
        "rewards_per_token": either(call.names("rewards")),
        "total_as_int": either(call.names("total_tokens", "total_rows")),
        "mask": ("float", "bool", "long") if call.names("mask", "advantage_mask") else ("float",),
        "group_ids": ("array", "tensor") if keyed else ("tensor",),
        "wrapped": either(call.has_model),
    }
    for values in itertools.product(*choices.values()):
        yield replace(own, **dict(zip(choices, values, strict=True)))


def _gradient(call: Call, script: Script) -> Floats:
    return np.nan_to_num(call.run(script).gradient(script))


def _live(gradient: Floats) -> Bools:
    sizes = np.abs(gradient).max(-1)
    return np.asarray(sizes > 1e-6 * sizes.max())


def _right_way_up(call: Call, script: Script) -> Call:
    """Some code means the tokens by `padding_mask`, and some the padding."""
    if "mask" not in call.parameters or "pad" not in call.parameters["mask"].name:
        return call
    return call if _live(_gradient(call, script))[script.mask].any() else call.having(inverted=True)


def _best_aligned(working: list[Call], script: Script) -> Call:
    """Code for a model's raw output drops its first token and scores each other one from before."""
    first = working[0]
    if len(working) == 1:
        return first
    if first.distils:  # A loss on whole distributions has no token to be aligned with, only a mask.
        return next((x for x in working if np.array_equal(_live(_gradient(x, script)), script.mask)), first)
    unshifted = first.conventions.shift == "none"
    # A shift of the whole pack still trains the first token of every row but one.
    if _is_aligned(first, script) or (
        unshifted and not first.names("cu_seqlens") and _reads_first_token(first, script)
    ):
        return first
    aligned = (each for each in working[1:] if _is_aligned(each, script))
    return next((each for each in aligned if not (unshifted and _mask_is_late(each, script))), first)


def _is_aligned(call: Call, script: Script) -> bool:
    """Whether the gradient is made of the sampled tokens' scores, at any temperature, and of entropy."""
    outcome = call.run(script)
    whole, explained = outcome.gradient(script), replace(outcome, logit_gradient=None).gradient(script)
    if not np.linalg.norm(whole - explained) > 1e-3 * np.linalg.norm(whole):
        return True
    sizes = np.abs(whole).max(-1)
    return bool(sizes[np.abs(whole).argmax(-1) == script.token_ids].sum() > 0.9 * sizes.sum())


def _mask_is_late(call: Call, script: Script) -> bool:
    """Whether it trains the first pad and not the first token, having shifted ids but not the mask."""
    live = _live(_gradient(call, script))
    return bool(live[~script.mask].any() and not live[:, 0].any())


def _reads_first_token(call: Call, script: Script) -> bool:
    tokens = script.token_ids.copy()
    tokens[:, 0] = np.roll(tokens[:, 0], 1)
    before, after = _gradient(call, script), _gradient(call, script.but(token_ids=tokens))
    return bool(np.linalg.norm(after - before) > 1e-3 * np.linalg.norm(before))
