"""Every sampled token must be trained and no other, each scored at its own position under every policy."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import SINGLE_TURN, never
from rl4llm.audit.findings import Check, Skip, Status, example, percent
from rl4llm.audit.subject import LOSSES, TOLERANCE, Subject, remembered
from rl4llm.audit.trials import batches
from rl4llm.audit.untrained import EOS, dropped, live, probes, untrained
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

_SHIFTED = "The mask or the log-probabilities are sliced or shifted by one position."
_BY_PAD_ID = (
    "The mask is built as `ids != pad_id`, and the two ids are equal. The model then never learns to stop. "
    "If your two ids differ, give them with --pad-id and --eos-id."
)
_BY_DESIGN = (
    "The mask ends before EOS rather than after it, so nothing teaches the model when to stop. "
    'If that is meant, pass --accept "wrong-tokens=your reason".'
)


def _finding(subject: Subject, status: Status, summary: str, cause: str, scripts: list[Script]) -> Check:
    script = scripts[0].take(np.flatnonzero(scripts[0].group_ids == 0))
    weights = subject.signal(script)
    share = float(np.sum(script.mask & ~live(weights)) / script.mask.sum())
    shown = example("every token inside the mask should have a weight", script, weights)
    return Check(status, summary, cause, share, shown, {"share of tokens untrained": share})


def _with_ids(scripts: list[Script], pad_id: int, eos_id: int) -> list[Script]:
    def changed(script: Script) -> Script:
        past = np.arange(script.width) - (script.lengths[:, None] - 1)
        content = np.where(
            np.isin(script.token_ids, (pad_id, eos_id)), script.token_ids[:, :1], script.token_ids
        )
        tokens = np.where(past > 0, pad_id, np.where(past == 0, eos_id, content))
        return script.but(token_ids=tokens, pad_id=pad_id, eos_id=eos_id)

    return [changed(script) for script in scripts]


def _trains_padding(subject: Subject, script: Script) -> bool:
    return bool((live(subject.run(script).weights) & ~script.mask).any())


@remembered
def _eos_with_its_own_id(subject: Subject) -> Literal["trained", "left out", "is the pad"]:
    """What becomes of EOS when padding has another id. Code whose pad id is built in then trains padding."""
    traits = subject.traits
    if EOS not in untrained(subject):
        return "trained"
    if traits.pad_id != traits.eos_id or not subject.has(Feature.TOKEN_IDS):
        return "left out"
    apart = _with_ids(probes(subject), (traits.eos_id - 1) % traits.vocab, traits.eos_id)
    if EOS not in dropped(subject, apart):
        return "trained"
    return "is the pad" if _trains_padding(subject, apart[0]) else "left out"


@check(
    "wrong-tokens.sampled-tokens", "trains every sampled token, the first and EOS included", as_written=True
)
def sampled(subject: Subject) -> Check:
    scripts, names = probes(subject), untrained(subject)
    if not names and subject.has(Feature.PADDING):
        names = dropped(subject, scripts := probes(subject, width=5))
    if others := [name for name in names if name != EOS]:
        return _finding(subject, "fail", f"no gradient reaches {others[0]}", _SHIFTED, scripts)
    if _eos_with_its_own_id(subject) == "left out":
        return _finding(
            subject, "warn", f"no gradient reaches {EOS}, whatever the pad id", _BY_DESIGN, scripts
        )
    if names:
        return Check("pass", "first and inner tokens have a gradient")
    return Check("pass", "first, inner and EOS tokens all have a gradient")


@check(
    "wrong-tokens.pad-is-eos",
    "trains EOS and no padding when the two share an id",
    needs=[Feature.PAD_IS_EOS],
    as_written=True,
)
def pad_is_eos(subject: Subject) -> Check:
    traits = subject.traits
    # A function may have its pad id built in, and a trainer's tokenizer its EOS id.
    kept = traits.eos_id if traits.trainer else traits.pad_id
    scripts, note = _with_ids(probes(subject), kept, kept), "with the pad id equal to the EOS id, "
    status: Status = "fail"
    if traits.pad_id != traits.eos_id and not traits.trainer:
        status = "assumes" if traits.ids_differ else "warn"
    by_design = _eos_with_its_own_id(subject) == "left out"
    if not by_design and EOS in dropped(subject, scripts):
        found = _finding(subject, status, f"{note}no gradient reaches {EOS}", _BY_PAD_ID, scripts)
        return replace(found, unless=never("pad-is-eos"))
    script = scripts[0].take(np.flatnonzero(scripts[0].group_ids == 0))
    if _trains_padding(subject, script):
        cause, weights = "The mask does not end at the first EOS.", subject.run(script).weights
        shown = example(note + "padding follows EOS", script, weights, weights * script.mask)
        return Check(status, note + "padding is trained", cause, example=shown, unless=never("pad-is-eos"))
    return Check(
        "pass", note + ("no padding is trained" if by_design else "EOS is trained and padding is not")
    )


@check(
    "wrong-tokens.no-eos",
    "trains all or none of a response that was cut off",
    kinds=("loss",),
    needs=[Feature.TOKEN_IDS],
    weights=True,
)
def unfinished(subject: Subject) -> Check:
    """A response cut short has no EOS. Training all of it or none of it are both designs."""
    script = subject.batch(1, 2, lengths=((5, 3),), width=5, probability=0.3)
    tokens = script.token_ids.copy()
    tokens[0, -1] = tokens[0, 1]
    cut = script.but(token_ids=tokens)
    weights = subject.signal(cut)
    trained, before = live(weights)[0, :4], live(subject.signal(script))[0, :4]
    if not before.any():
        raise Skip("it gives no gradient to a response that fills the width")
    if not np.isfinite(weights).all() and np.isfinite(subject.signal(script)).all():
        cause = "It masks out a response that has no EOS, and then divides by that row's length of 0."
        shown = example("the first response has no EOS", cut, weights)
        return Check("fail", "a response with no EOS makes the gradient NaN", cause, example=shown)
    if not trained.any() or (trained == before).all():
        return Check("pass", f"a response with no EOS is {'trained' if trained.any() else 'left out'}")
    cause = "argmax over `ids == eos_id` gives 0 when there is no EOS, so the mask ends at once."
    shown = example("the first response has no EOS", cut, weights)
    return Check("fail", "a response with no EOS is trained only in part", cause, example=shown)


@check(
    "wrong-tokens.prompt-and-tools",
    "trains no prompt or tool token, and all that follow one",
    kinds=LOSSES,
    weights=True,
)
def prompt_and_tools(subject: Subject) -> Check:
    script = subject.batch(1, 2, lengths=((6, 5),), probability=0.3)
    if not subject.has(Feature.HOLES):
        return _prompt(subject, script)
    position = np.arange(script.width)
    whole, script = script, batches.holed(script, (0, 2))
    cause = (
        "The mask is rebuilt from lengths or token ids, or one term of the loss uses another "
        "mask, so prompt and tool tokens are treated as the model's own."
    )
    for condition, staged in subject.conditions(script, stale=False):
        outcome = subject.run(staged)
        trained = live(np.abs(outcome.gradient(staged)).sum(-1))
        if (trained & ~staged.mask & (position < staged.lengths[:, None])).any():
            description = f"a masked prompt token and tool token in each row, {condition}"
            shown = example(description, staged, outcome.weights, outcome.weights * staged.mask)
            return Check(
                "fail", "masked prompt or tool tokens are trained", cause, example=shown, unless=SINGLE_TURN
            )
    before, after = subject.signal(whole), subject.signal(script)
    if live(before)[:, 3:].any() and not live(after)[:, 3:].any():
        cause = "The mask is cut at its first 0, so all that follows a tool's output is lost."
        shown = example("a masked prompt token and tool token in each row", script, after)
        return Check(
            "fail",
            "no gradient reaches the tokens after a masked one",
            cause,
            example=shown,
            unless=SINGLE_TURN,
        )
    return Check("pass", "masked prompt and tool tokens have no gradient")


def _prompt(subject: Subject, script: Script) -> Check:
    outcome = subject.run(script)
    if outcome.outside is None:
        subject.need(Feature.HOLES)
    size = (outcome.outside or 0.0) / max(float(np.linalg.norm(outcome.gradient(script))), 1e-12)
    if size < 1e-5:
        return Check("pass", "the prompt's tokens have no gradient")
    cause = "The loss's mask covers the prompt, or the logits are shifted against the tokens."
    shown = example("any batch", script, outcome.weights)
    return Check("fail", "the prompt's tokens are trained", cause, size, shown)


@check("misaligned.logits", "scores each token with its own position's logits", needs=[Feature.LOGITS])
def logits(subject: Subject) -> Check:
    """The gradient of log softmax(z)[y] is onehot(y) - softmax(z), and of nothing else."""
    if not subject.traits.logits_guessed:
        subject.need_kind("loss", "pairs")
    if subject.misread > TOLERANCE:
        script = next(s for s in (*subject.small_batches(), subject.batch()) if _off(subject, s))
        size = subject.misreading(script)
        return Check(
            "fail",
            f"{percent(size)} of the gradient is along no sampled token's score",
            _diagnosis(script, subject.signal_gradient(script)),
            size,
            example("a different distribution at every position", script, subject.weights(script)),
        )
    if not subject.signal_gradient(subject.batch()).any():
        raise Skip("no gradient reaches the logits")
    if subject.traits.logits_guessed and subject.traits.has_model:
        return Check(
            "warn",
            "it scores token t with the model's logits at t",
            "A causal model's logits at t score token t + 1: use `logits[:, :-1]` with `token_ids[:, 1:]`. "
            "If your model shifts them itself, pass --logits same.",
        )
    if subject.traits.logits_guessed:
        return Check(
            "assumes",
            "it scores token t+1 with the logits at t, and was audited on that footing",
            "That is right for a model's raw output, and off by one for logits already aligned "
            "with their tokens. Say which with --logits next or --logits same.",
            unless=never("aligned-logits"),
        )
    return Check("pass", "its log-probabilities are those of the sampled tokens")


def _off(subject: Subject, script: Script) -> bool:
    return subject.misreading(script) > TOLERANCE


def _diagnosis(script: Script, gradient: Floats) -> str:
    moved = np.abs(gradient).max(-1) > 1e-6 * np.abs(gradient).max()
    if np.abs(gradient.sum(-1)).max() > 1e-3 * np.abs(gradient).max():
        return "The logits are not normalised over the vocabulary: no log_softmax, or a wrong dim."
    pushed = np.abs(gradient).argmax(-1)
    for offset, which in ((1, "next"), (-1, "previous")):
        if (pushed == np.roll(script.token_ids, -offset, axis=1))[moved].mean() > 0.7:
            return (
                f"Each position's logits score the {which} token: an off-by-one shift. "
                "(For a function, --logits says whether logits arrive aligned with their tokens.)"
            )
    if (pushed == script.token_ids)[moved].mean() > 0.9:
        return "The softmax is not the sampler's: another temperature, or softmax applied twice."
    return "Logits are gathered at other tokens than those sampled: check the rows and the index."


@check(
    "misaligned.other-policies",
    "compares each token with its own old, reference and sampler scores",
    kinds=("loss",),
    needs=[(Feature.OLD, Feature.REF, Feature.SAMPLER)],
    weights=True,
)
def other_policies(subject: Subject) -> Check:
    """Move one token's old, reference or sampler score: if any weight responds, its own must."""
    script = subject.batch(1, 2, lengths=((5,),), probability=0.3)
    before = subject.weights(script)
    step = np.zeros(script.mask.shape)
    step[0, 2] = 0.05
    seen = []
    for role, feature in (("old", Feature.OLD), ("ref", Feature.REF), ("sampler", Feature.SAMPLER)):
        if not subject.has(feature) or before[0, 2] == 0:
            continue
        # The sampler moves with the old policy, or a sequence-level correction would answer too.
        moves = {role: step} | ({"sampler": step} if role == "old" else {})
        after = subject.weights(batches.shifted(script, **moves))
        change = np.abs(after - before)
        if not change.max() > 1e-5 * np.abs(before).max():
            continue
        seen.append(role)
        if change[0, 2] < 0.01 * change.max():
            row, token = np.unravel_index(np.argmax(change), change.shape)
            description = f"{role} log-probability of row 0, token 2 raised by 0.05"
            return Check(
                "fail",
                f"the {role} log-probability of row 0, token 2 acts on row {row}, token {token}",
                f"The {role} log-probabilities are shifted or reordered against the current ones.",
                float(np.linalg.norm(change) / np.linalg.norm(before)),
                example(description, script, after, before),
            )
    if not seen:
        raise Skip("no other policy's log-probabilities move its gradient")
    return Check("pass", f"{' and '.join(seen)} log-probabilities act on their own tokens")
