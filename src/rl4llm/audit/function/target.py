"""A function as a target. What its signature does not say is found out by calling it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rl4llm.audit.bench import TOLERANCE, Bench, Crash
from rl4llm.audit.function.discovery import DISCOVERIES, built_in_temperature
from rl4llm.audit.function.options import is_read, options_of, own_parameters
from rl4llm.audit.results.findings import gap
from rl4llm.core.usercode import describe
from rl4llm.errors import UsageError, number, whole
from rl4llm.losses.call import EOS_NAMES, PAD_NAMES, Call, Conventions, conventions_of
from rl4llm.losses.script import Layout, Outcome, Script
from rl4llm.losses.target import Description, Feature, Option, Target, Traits

_VOCAB = 12
_KL_WEIGHT = re.compile(r"^(kl_)?beta$|^beta_kl$|^kl_(loss_)?(coef|weight|penalty)")
_FEATURES = {
    Feature.REWARDS: ("rewards", "token_rewards"),
    Feature.MISSING_REWARDS: ("rewards",),
    Feature.ADVANTAGES: ("advantages", "token_advantages"),
    Feature.GROUPS: ("group_ids", "group_size"),
    Feature.TOKEN_IDS: ("token_ids",),
    Feature.PAD_IS_EOS: ("token_ids",),
    Feature.OLD: ("old_logprobs",),
    Feature.REF: ("ref_logprobs",),
    Feature.SAMPLER: ("sampler_logprobs",),
    Feature.LOGITS: ("logits",),
    Feature.VALUES: ("values",),
    Feature.MASKED_ROWS: ("mask",),
    Feature.HOLES: ("mask",),
    Feature.UNEVEN_GROUPS: ("group_ids",),
}


class FunctionTarget(Target):
    def __init__(self, call: Call, traits: Traits, description: Description) -> None:
        self.call, self.traits, self.description = call, traits, description

    def run(self, script: Script) -> Outcome:
        return self.call.run(script)

    def options(self) -> Sequence[Option]:
        return options_of(self.call, lambda call: FunctionTarget(call, self.traits, self.description))

    def having(self, **traits: Any) -> FunctionTarget:
        return FunctionTarget(self.call, replace(self.traits, **traits), self.description)

    def called_with(self, conventions: Conventions) -> FunctionTarget:
        return FunctionTarget(replace(self.call, conventions=conventions), self.traits, self.description)


def function_target(
    function: Any,
    name: str,
    settings: Mapping[str, Any],
    accumulate: Any = None,
    logits: str | None = None,
) -> FunctionTarget:
    call = Call.of(function, name, settings)
    shown = {key: repr(value) for key, value in own_parameters(call).items()}
    shown |= {k: repr(settings[k]) for k in settings} | ({"accumulate": accumulate} if accumulate else {})
    description = Description(name, {"torch": str(torch.__version__)}, shown)
    target = FunctionTarget(call, _declared_traits(call, accumulate), description)
    target = _first_that_runs(target.called_with(Conventions(accumulate=accumulate or "mean")), logits)
    try:
        _require_repeatable(target)
        for discover in DISCOVERIES:
            target = target.having(**discover(Bench(target), target.call))
    except Crash as crash:
        raise _cannot_run(target, crash) from crash
    return target


def _declared_traits(call: Call, accumulate: str | None) -> Traits:
    features = {feature for feature, names in _FEATURES.items() if call.names(*names)}
    why_not = {f: f"it takes no `{names[0]}`" for f, names in _FEATURES.items() if f not in features}
    if call.names("group_size") and is_read(call, "group_size") and Feature.UNEVEN_GROUPS in features:
        features.remove(Feature.UNEVEN_GROUPS)
        why_not[Feature.UNEVEN_GROUPS] = "it takes one `group_size` for all groups"
    size = call.settings.get("group_size")
    tempered = "temperature" in call.supplied and call.names("logits")
    if tempered and "temperature" in call.settings:
        number("temperature", call.settings["temperature"], 0, above=True)
    own = call.given("temperature") if tempered else None
    pad_id, eos_id = _declared_ids(call)
    declared = accumulate is not None
    kl_weights = [x for name, x in own_parameters(call).items() if _KL_WEIGHT.search(name)]
    return Traits(
        features=frozenset({*features, Feature.PADDING, Feature.JUNK}),
        group_size=None if size is None else whole("group_size", size, 2, 64),
        temperature=None if tempered else 1.0,
        trained_temperature=own if isinstance(own, float) and own != 1 else None,
        top_k=2 if "top_k" in call.supplied else None,
        layouts=tuple(Layout(n, declared=declared, rule_known=declared) for n in (2, 4)),
        expects_kl=any(isinstance(x, float) and x > 0 for x in kl_weights),
        vocab=_VOCAB,
        pad_id=pad_id,
        eos_id=eos_id,
        why_not=why_not,
    )


def _declared_ids(call: Call) -> tuple[int, int]:
    """Pad and EOS ids within the scripts' vocabulary, equal unless the user's own differ."""
    pad, eos = (call.given(*names) if call.names("token_ids") else None for names in (PAD_NAMES, EOS_NAMES))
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
            trial = target.called_with(conventions).having(group_size=target.traits.group_size or size)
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
    if first.call.conventions.shift == "none":
        bench = Bench(first)
        if len(working) == 1 or bench.misread <= TOLERANCE or _trains_first_token(bench):
            return first
    for trial in working:
        if trial.call.conventions.shift == "none" or Bench(trial).misread > TOLERANCE:
            continue
        if not (guess and first.call.conventions.shift == "none" and _mask_is_late(Bench(trial))):
            return trial.having(logits_guessed=guess)
    return first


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


def _cannot_run(target: FunctionTarget, crash: Crash) -> UsageError:
    code = getattr(target.call.function, "__code__", None)
    reason = describe(crash.__cause__ or crash, code.co_filename if code else None)
    if isinstance(crash.__cause__, RuntimeError | IndexError | ValueError | AssertionError):
        reason += (
            ". `rewards` and `advantages` come one per row, and log-probabilities, `mask` and "
            "`token_advantages` as rows x tokens"
        )
    shape = f"{crash.script.rows} rows and {crash.script.width} tokens"
    return UsageError(f"{target.description.name} cannot run on a batch of {shape}: {reason}")


def _require_repeatable(target: FunctionTarget) -> None:
    script = Bench(target).batch(3)
    reseeded = target.called_with(replace(target.call.conventions, seed=1))
    first, second = (np.nan_to_num(Bench(each).weights(script)) for each in (target, reseeded))
    if gap(second, first) > 1e-9:
        raise UsageError(
            f"{target.description.name} gives two results on one batch, so no comparison would mean "
            "anything: reset its running statistics or switch off its noise in a wrapper"
        )
