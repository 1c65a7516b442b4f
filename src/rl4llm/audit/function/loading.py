"""Making a target of a function. What its signature does not say is found out by calling it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rl4llm.audit.declared import Declared, never
from rl4llm.audit.findings import Skip, gap
from rl4llm.audit.function.discovery import DISCOVERIES, built_in_temperature, traced
from rl4llm.audit.function.options import is_read, may_cut, own_parameters
from rl4llm.audit.function.target import FunctionTarget
from rl4llm.audit.function.watching import DRAWS
from rl4llm.audit.subject import TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import Rl4llmError, UsageError, number, whole
from rl4llm.losses.binding import EOS_NAMES, PAD_NAMES, UnknownNames
from rl4llm.losses.call import Call
from rl4llm.losses.conventions import SHIFTS, working_call
from rl4llm.losses.script import Layout
from rl4llm.losses.target import Description, Feature, Traits
from rl4llm.usercode.calling import FAILURES
from rl4llm.usercode.chance import Dice
from rl4llm.usercode.state import Snapshot
from rl4llm.usercode.stubs import stub_hint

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
    try:
        call = Call.of(function, name, settings)
    except UnknownNames as error:
        advice = (
            "Or save this wrapper beside it and audit `wrapped`. Replace each `...` by a value, or by an "
            "input such as mask or token_advantages that you add to its parameters:"
        )
        raise UnknownNames(f"{error}\n{advice}\n\n{error.wrapper}") from None
    shown = {key: repr(value) for key, value in {**own_parameters(call), **settings}.items()}
    shown |= {
        slot.name: f"<{slot.input}>"
        for slot in call.binding.slots
        if slot.key in call.supplied and slot.key != slot.name
    }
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
    start = Snapshot(call.function)
    target = _first_that_runs(target, declared.logits)
    target = target.having(float32=target.call.conventions.float32)
    try:
        target = _with_habits(target, start)
        target = target.having(**built_in_temperature(Subject(target)))
        if call.names("values") and not call.names("logprobs", "logits") and _returns_a_loss(target):
            target = target.as_critic()
        target = _lifted(target)
        for discover in DISCOVERIES:
            target = target.having(**discover(Subject(target, declared), target.call))
        target = _with_cuts(target)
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
        ids_differ=pad_id != eos_id and call.given(*EOS_NAMES) is not None,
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
        return (eos_id - (never("pad-is-eos") in declared.flags)) % _VOCAB, eos_id
    if isinstance(pad, int) and 0 <= pad < _VOCAB and (eos is None or pad != eos_id):
        return pad, eos_id
    return (eos_id - 1) % _VOCAB, eos_id


def _first_that_runs(target: FunctionTarget, logits: str | None) -> FunctionTarget:
    """With the conventions that suit it, on groups of the first size that it accepts."""
    if logits is not None and not target.call.names("logits"):
        raise UsageError(f"{target.description.name} takes no `logits`: leave out --logits")
    shifts = {"same": SHIFTS[:1], "next": SHIFTS[1:], None: SHIFTS}[logits]
    crashes = []
    for size in [target.traits.group_size] if target.traits.group_size else (None, 8, 16, 5, 7, 32, 64):
        script = Subject(trial := target.having(group_size=size)).batch(3)
        try:
            call = working_call(target.call, script, shifts)
        except FAILURES as error:
            crashes.append(Crash(error, script))
            crashes[-1].__cause__ = error
            continue
        # A causal model's logits score the next token, so with a model it is the other way that is a guess.
        guessed = logits is None and (call.conventions.shift == "none") == call.has_model
        return trial.calling(call).having(logits_guessed=guessed, has_model=call.has_model)
    raise _cannot_run(target, crashes[0])


def _with_habits(target: FunctionTarget, start: Snapshot) -> FunctionTarget:
    """Whether it draws random numbers, and whether it keeps state that reaches its gradient.

    Other state, such as a list of logged values, is left to grow. `start` is from before its first call.
    """
    subject = Subject(target)
    script = subject.batch(3, rewards=((1.0, 0.0, 0.3), (0.2, 0.9)))
    script = batches.shifted(script, ref=batches.noise(script, 0.5, 1), old=batches.noise(script, 0.2, 2))
    torch.default_generator.manual_seed(0)  # as each run leaves it, if it draws nothing
    dice = Dice(target.call.function)
    between = batches.with_rewards(script, 3 * script.rewards + 1)
    first, _, second = (np.nan_to_num(subject.weights(each)) for each in (script, between, script))
    draws = dice.rolled or any(map(DRAWS.fullmatch, target.call.binding.body.words))
    target = target.with_habits(draws=draws)
    if gap(second, first) > 1e-9 and (remembered := start.remembered) is not None:
        start.restore()
        target = target.having(no_estimator=f"it keeps state between calls, in {remembered}")
        target = target.with_limit(f"It keeps state, in {remembered}. Every batch was run as its first call.")
        target = target.with_habits(stateful=True)
    again = (np.nan_to_num(Subject(target).weights(script)) for _ in range(2))
    if not draws and gap(*again) > 1e-9:
        raise UsageError(
            f"{target.description.name} gives two results on one batch, so no comparison would mean "
            "anything: in a wrapper, reset what it keeps between calls"
        )
    return target


def _with_cuts(target: FunctionTarget) -> FunctionTarget:
    """Tells the options that cut a batch up from those that only divide the loss, for a loop outside it."""
    script, cuts, occurs = Subject(target).batch(4, lengths=((3,),)), [], dict(target.traits.occurs)

    def run(name: str, value: int) -> Any:
        return Subject(target.calling(target.call.with_settings(**{name: value}))).weights(script)

    for name in may_cut(target.call):
        with suppress(*FAILURES):
            if target.call.conventions.backward:
                one, two = (traced(target.call.with_settings(**{name: x}), script) for x in (2, 4))
                if one.pieces != two.pieces:
                    cuts += [name] * (one.steps == two.steps)
                    continue
            elif gap(run(name, 2000), run(name, 1000)) < TOLERANCE and not re.search("chunk_", name):
                cuts.append(name)
                continue
            if "accum" in name and target.call.given(name) > 1:
                occurs["micro-batches"] = f"its {name} is {target.call.given(name)}"
    return target.having(occurs=occurs).with_habits(cuts=tuple(cuts))


def _returns_a_loss(target: FunctionTarget) -> bool:
    return Subject(target).run(Subject(target).batch(3)).loss is not None


def _lifted(target: FunctionTarget) -> FunctionTarget:
    """With its casts to half precision lifted, if it has any: only then does lifting change a digit."""
    subject, lifted = Subject(target), target.called_with(lifted=True).having(half=True)
    # bfloat16 counts exactly up to 256.
    script = subject.batch(3, lengths=((2, 5, 61, 47),), rewards=((1.0, 0.0, 0.3), (0.2, 0.9)))
    script = batches.shifted(
        script.but(values=batches.noise(script, 0.5, 4)), old=batches.noise(script, 0.1, 2)
    )
    with suppress(Crash):
        if not np.array_equal(Subject(lifted).weights(script), subject.weights(script), equal_nan=True):
            return lifted
    return target


def _reduced(target: FunctionTarget, declared: Declared) -> FunctionTarget:
    """Ranks are averaged, as DDP does it, unless the code is plainly one that leaves ranks to its loop.

    Such code does on a rank just what it does on a micro-batch, and its pieces add up to the whole.
    """
    ranks = declared.ranks or 1
    if ranks == 1 or target.traits.kind == "advantage" or declared.reduce is not None:
        return target
    subject = Subject(target.called_with(accumulate="mean"))
    script = subject.batch(ranks, lengths=((3,),), probability=0.3)
    note = (
        "The ranks' gradients are averaged, as DDP and FSDP do it. If your loop sums them, pass --reduce sum."
    )
    with suppress(Crash, Skip):
        layouts = (Layout(), Layout(micro_batches=ranks), Layout(ranks=ranks))
        whole, pieces, shared = (subject.weights(script.but(layout=layout)) for layout in layouts)
        unaware = gap(shared, pieces) <= TOLERANCE and gap(ranks * shared, whole) <= TOLERANCE
        if unaware and whole.any() and declared.accumulate != "mean":
            target = target.called_with(reduce="sum")
            note = (
                "The ranks' gradients are summed, as its pieces add up to the whole. DDP and FSDP average "
                f"them, which gives 1/{ranks} of this unless your loop multiplies by the world size. "
                "Pass --reduce mean to hold it to that."
            )
    return target.with_limit(note)


def _cannot_run(target: FunctionTarget, crash: Crash) -> UsageError:
    reason = str(crash)
    if isinstance(crash.__cause__, Rl4llmError):
        return UsageError(str(crash.__cause__))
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
