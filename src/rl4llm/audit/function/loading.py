"""Making a target of a function. What its signature does not say is found out by calling it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rl4llm.audit.bench import TOLERANCE, Bench, Crash, batches
from rl4llm.audit.bench.declared import Declared
from rl4llm.audit.function.discovery import DISCOVERIES, built_in_temperature
from rl4llm.audit.function.options import is_read, own_parameters
from rl4llm.audit.function.stubs import stub_hint
from rl4llm.audit.function.target import FunctionTarget
from rl4llm.audit.results.findings import Skip, gap
from rl4llm.errors import UsageError, number, whole
from rl4llm.losses.call import Call, conventions_of
from rl4llm.losses.inputs import EOS_NAMES, PAD_NAMES
from rl4llm.losses.script import Layout
from rl4llm.losses.target import Description, Feature, Traits

_VOCAB = 12
_KL_WEIGHT = re.compile(r"^(kl_)?beta$|^beta_kl$|^kl_(loss_)?(coef|weight|penalty)")
_FEATURES = {
    Feature.REWARDS: ("rewards", "token_rewards", "returns"),
    Feature.MISSING_REWARDS: ("rewards",),
    Feature.ADVANTAGES: ("advantages", "token_advantages"),
    Feature.GROUPS: ("group_ids", "group_size"),
    Feature.TOKEN_IDS: ("token_ids",),
    Feature.PAD_IS_EOS: ("token_ids",),
    Feature.OLD: ("old_logprobs", "old_logits"),
    Feature.REF: ("ref_logprobs", "ref_logits"),
    Feature.SAMPLER: ("sampler_logprobs",),
    Feature.LOGITS: ("logits",),
    Feature.VALUES: ("values",),
    Feature.MASKED_ROWS: ("mask",),
    Feature.HOLES: ("mask",),
    Feature.UNEVEN_GROUPS: ("group_ids",),
    Feature.SHORT_GROUP: ("group_size",),
    Feature.TRAJECTORIES: ("trajectory_ids",),
    Feature.PACKED: ("cu_seqlens",),
    Feature.ENTROPIES: ("entropies",),
    Feature.TEACHER: ("teacher_logits", "teacher_logprobs"),
    Feature.RETURNS: ("returns",),
    Feature.OLD_VALUES: ("old_values",),
}


def function_target(
    function: Any, name: str, settings: Mapping[str, Any], declared: Declared
) -> FunctionTarget:
    call = Call.of(function, name, settings)
    shown = {key: repr(value) for key, value in {**own_parameters(call), **settings}.items()}
    description = Description(name, {"torch": str(torch.__version__)}, shown)
    traits = _declared_traits(call, declared)
    target = FunctionTarget(call, traits, description).called_with(
        accumulate=declared.accumulate or "mean",
        reduce=declared.reduce or "mean",
        padding=declared.padding or "right",
        ids=_users_ids(call, name, declared, traits),
        float32=declared.precision not in (None, "float64"),
        half=declared.precision if traits.half else None,
        lifted=traits.half,
        distributed=declared.ranks is not None,
    )
    target = _first_that_runs(target, declared.logits)
    target = target.having(float32=target.call.conventions.float32)
    try:
        if call.names("values") and not call.names("logprobs", "logits") and _returns_a_loss(target):
            target = target.as_critic()
        _require_repeatable(target)
        target = _lifted(target)
        for discover in DISCOVERIES:
            target = target.having(**discover(Bench(target, declared), target.call))
    except Crash as crash:
        raise _cannot_run(target, crash) from crash
    return _reduced(target, declared)


def _declared_traits(call: Call, declared: Declared) -> Traits:
    features = {feature for feature, names in _FEATURES.items() if call.names(*names)}
    why_not = {f: f"it takes no `{names[0]}`" for f, names in _FEATURES.items() if f not in features}
    if call.names("group_size") and is_read(call, "group_size") and Feature.UNEVEN_GROUPS in features:
        features.remove(Feature.UNEVEN_GROUPS)
        why_not[Feature.UNEVEN_GROUPS] = "it takes one `group_size` for all groups"
    why_not[Feature.TRAJECTORIES] = "it takes no `trajectory_ids`, so each row has one vote"
    if Feature.PACKED not in features:
        features.add(Feature.PADDING)
    if Feature.PACKED not in features or call.names("mask"):
        features.add(Feature.JUNK)
    why_not |= dict.fromkeys((Feature.PADDING, Feature.JUNK), "packed rows have no padding")
    size = whole("group_size", call.settings["group_size"], 1, 64) if "group_size" in call.settings else None
    tempered = "temperature" in call.supplied and call.names("logits")
    if tempered and "temperature" in call.settings:
        number("temperature", call.settings["temperature"], 0, above=True)
    own = call.given("temperature") if tempered else None
    pad_id, eos_id = _declared_ids(call, declared)
    kl_weights = [x for name, x in own_parameters(call).items() if _KL_WEIGHT.search(name)]
    return Traits(
        features=frozenset(features),
        kind="distillation" if call.distils else "loss",
        half=declared.precision in ("bfloat16", "float16"),
        # Most checks need a response to have peers, so a group size of 1 is left to the one that is about it.
        group_size=None if size == 1 else size,
        trained_group_size=1 if size == 1 else None,
        temperature=None if tempered else 1.0,
        trained_temperature=own if isinstance(own, float) and own != 1 else None,
        top_k=2 if "top_k" in call.supplied else None,
        layouts=tuple(_layouts(declared)),
        expects_kl=any(isinstance(x, float) and x > 0 for x in kl_weights),
        vocab=_VOCAB,
        pad_id=pad_id,
        eos_id=eos_id,
        why_not=why_not,
    )


def _layouts(declared: Declared) -> Iterator[Layout]:
    known = declared.accumulate is not None
    yield from (Layout(count, declared=known, rule_known=known) for count in (2, 4))
    if declared.ranks is not None and declared.ranks > 1:
        yield from (
            Layout(count, declared=True, ranks=declared.ranks) for count in ((1, 2) if known else (1,))
        )


def _users_ids(call: Call, name: str, declared: Declared, traits: Traits) -> tuple[int, int] | None:
    """The declared ids, if scripts cannot hold them but the function's `token_ids` can."""
    if declared.pad_id is None or declared.eos_id is None:
        return None
    if (declared.pad_id, declared.eos_id) == (traits.pad_id, traits.eos_id):
        return None
    if not call.names("logits"):
        return declared.pad_id, declared.eos_id
    if not call.names("mask", *PAD_NAMES, *EOS_NAMES):
        raise UsageError(
            f"the audit's logits have {_VOCAB} tokens, so an id beyond that cannot be built into {name}: "
            "let it take `pad_id` or `eos_id`"
        )
    return None


def _declared_ids(call: Call, declared: Declared) -> tuple[int, int]:
    """Pad and EOS ids within the scripts' vocabulary, equal unless the user's own differ."""
    pad, eos = (call.given(*names) if call.names("token_ids") else None for names in (PAD_NAMES, EOS_NAMES))
    if declared.pad_id is not None:
        pad, eos = declared.pad_id, declared.eos_id
    eos_id = eos if isinstance(eos, int) and 0 <= eos < _VOCAB else _VOCAB - 1
    if pad is None or pad == eos:
        return eos_id, eos_id
    if isinstance(pad, int) and 0 <= pad < _VOCAB and (eos is None or pad != eos_id):
        return pad, eos_id
    return (eos_id - 1) % _VOCAB, eos_id


def _first_that_runs(target: FunctionTarget, logits: str | None) -> FunctionTarget:
    """The documented conventions if the function accepts them, or else the nearest that it does."""
    shifts = {"same": ["none"], "next": ["all", "logits"], None: ["none", "all", "logits"]}[logits]
    if not target.call.names("logits"):
        if logits is not None:
            raise UsageError(f"{target.description.name} takes no `logits`: leave out --logits")
        shifts = ["none"]
    working: dict[str, FunctionTarget] = {}
    crashes = []
    for size in (None, 8, 16, 5, 7, 32, 64):
        for conventions in conventions_of(target.call, shifts):
            trial = target.called_with(**vars(conventions)).having(
                group_size=target.traits.group_size or size
            )
            try:
                if conventions.shift not in working:
                    Bench(trial).run(Bench(trial).batch(3))
                    working[conventions.shift] = trial.having(**built_in_temperature(Bench(trial)))
            except Crash as crash:
                crashes.append(crash)
        if working:
            return _best_aligned(list(working.values()), guess=logits is None)
    raise _cannot_run(target, crashes[0])


def _best_aligned(working: list[FunctionTarget], guess: bool) -> FunctionTarget:
    """Code for a model's raw output drops its first token and scores each other one from before."""
    first = working[0]
    if first.traits.kind == "distillation":
        return _covering(working, guess)
    if first.call.conventions.shift == "none":
        bench = Bench(first)
        # A shift of the whole pack still trains the first token of every row but one.
        unshifted = not first.call.names("cu_seqlens") and _trains_first_token(bench)
        if len(working) == 1 or bench.misread <= TOLERANCE or unshifted:
            return first
    for trial in working:
        if trial.call.conventions.shift == "none" or Bench(trial).misread > TOLERANCE:
            continue
        if not (guess and first.call.conventions.shift == "none" and _mask_is_late(Bench(trial))):
            return trial.having(logits_guessed=guess)
    return first


def _covering(working: list[FunctionTarget], guess: bool) -> FunctionTarget:
    """A loss on whole distributions has no token to be aligned with, only a mask."""

    def covers(trial: FunctionTarget) -> bool:
        script = Bench(trial).batch(3)
        return np.array_equal(np.abs(Bench(trial).run(script).gradient(script)).max(-1) > 1e-9, script.mask)

    best = next(filter(covers, working), working[0])
    return best.having(logits_guessed=guess and best is not working[0])


def _mask_is_late(bench: Bench) -> bool:
    """Whether it trains the first pad and not the first token, having shifted ids but not the mask."""
    script = bench.batch(3)
    live = np.abs(bench.run(script).weights) > 1e-9
    return bool(live[~script.mask].any() and not live[:, 0].any())


def _trains_first_token(bench: Bench) -> bool:
    script = bench.batch(3)
    tokens = script.token_ids.copy()
    tokens[:, 0] = np.roll(tokens[:, 0], 1)
    before, after = (bench.run(s).gradient(s) for s in (script, script.but(token_ids=tokens)))
    return gap(after, before) > TOLERANCE


def _returns_a_loss(target: FunctionTarget) -> bool:
    return Bench(target).run(Bench(target).batch(3)).loss is not None


def _lifted(target: FunctionTarget) -> FunctionTarget:
    """With its casts to half precision lifted, if it has any: only then does lifting change a digit."""
    bench, lifted = Bench(target), target.called_with(lifted=True).having(half=True)
    # bfloat16 counts exactly up to 256.
    script = bench.batch(3, lengths=((2, 5, 61, 47),), rewards=((1.0, 0.0, 0.3), (0.2, 0.9)))
    script = batches.shifted(
        script.but(values=batches.noise(script, 0.5, 4)), old=batches.noise(script, 0.1, 2)
    )
    with suppress(Crash):
        if not np.array_equal(Bench(lifted).weights(script), bench.weights(script), equal_nan=True):
            return lifted
    return target


def _reduced(target: FunctionTarget, declared: Declared) -> FunctionTarget:
    """Ranks are averaged, as DDP does it, unless the code is plainly one that leaves ranks to its loop.

    Such code does on a rank just what it does on a micro-batch, and its pieces add up to the whole.
    """
    ranks = declared.ranks or 1
    if ranks == 1 or target.traits.kind == "advantage" or declared.reduce is not None:
        return target
    bench = Bench(target.called_with(accumulate="mean"))
    script = bench.batch(ranks, lengths=((3,),), probability=0.3)
    note = (
        "The ranks' gradients are averaged, as DDP and FSDP do it. If your loop sums them, pass --reduce sum."
    )
    with suppress(Crash, Skip):
        layouts = (Layout(), Layout(micro_batches=ranks), Layout(ranks=ranks))
        whole, pieces, shared = (bench.weights(script.but(layout=layout)) for layout in layouts)
        unaware = gap(shared, pieces) <= TOLERANCE and gap(ranks * shared, whole) <= TOLERANCE
        if unaware and whole.any() and declared.accumulate != "mean":
            target = target.called_with(reduce="sum")
            note = (
                "The ranks' gradients are summed, as its pieces add up to the whole. DDP and FSDP average "
                f"them, which gives 1/{ranks} of this unless your loop multiplies by the world size. "
                "Pass --reduce mean to hold it to that."
            )
    return FunctionTarget(target.call, target.traits, replace(target.description, limits=(note,)))


def _cannot_run(target: FunctionTarget, crash: Crash) -> UsageError:
    reason = str(crash)
    if isinstance(crash.__cause__, ModuleNotFoundError):
        reason += stub_hint(crash.__cause__)
    elif isinstance(crash.__cause__, RuntimeError | IndexError | ValueError | AssertionError):
        shape = "packed end to end" if target.call.names("cu_seqlens") else "as rows x tokens"
        reason += (
            ". `rewards` and `advantages` come one per row, and log-probabilities, `mask` and "
            f"`token_advantages` {shape}"
        )
        if target.call.names("logits"):
            reason += f". The vocabulary has {_VOCAB} tokens"
    shape = f"{crash.script.rows} rows and {crash.script.width} tokens"
    return UsageError(f"{target.description.name} cannot run on a batch of {shape}: {reason}")


def _require_repeatable(target: FunctionTarget) -> None:
    script = Bench(target).batch(3)
    reseeded = target.called_with(seed=1)
    first, second = (np.nan_to_num(Bench(each).weights(script)) for each in (target, reseeded))
    if gap(second, first) > 1e-9:
        raise UsageError(
            f"{target.description.name} gives two results on one batch, so no comparison would mean "
            "anything: reset its running statistics or switch off its noise in a wrapper"
        )
