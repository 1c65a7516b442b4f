"""Every sampled token must be trained, EOS included, and no other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rl4llm.audit.bench import LOSSES, Bench, batches
from rl4llm.audit.bench.declared import SINGLE_TURN, never
from rl4llm.audit.results.findings import Check, Skip, example
from rl4llm.losses.script import Bools, Floats, Script
from rl4llm.losses.target import Feature

KIND = "wrong tokens trained"
_EOS_CAUSE = (
    "The mask stops short of EOS: it is built as `ids != pad_id` while the two ids are equal, or "
    "it ends before the first EOS rather than after it. The model then never learns to stop. "
    "If your two ids differ, give them with --pad-id and --eos-id."
)


def _live(weights: Floats) -> Bools:
    return np.abs(np.nan_to_num(weights)) > 1e-6 * np.abs(np.nan_to_num(weights)).max()


def _probes(bench: Bench, width: int = 6) -> list[Script]:
    """Code may rightly train only tokens chosen by entropy or probability, so a class of tokens
    counts as dropped only if none is trained in many rows, both alike and unalike."""
    bench.need_kind(*LOSSES)
    bench.need_weights()
    groups = -(-32 // bench.size())
    lengths = ((3, 5, 4, 4), (5, 3, 5, 4))
    rewards = (((1.0, 0.0), (0.0, 1.0)), ((1.0, 0.2), (0.3, 0.9), (-0.5, 1.0)))
    scripts = [
        bench.batch(groups, lengths=lengths, rewards=rewards[n], width=width, probability=p, seed=n)
        for n, p in enumerate((None, 0.3))
    ]
    if bench.has(Feature.VALUES):  # with no critic and λ = 0 only the last token has an advantage
        rng = np.random.default_rng(0)
        scripts = [s.but(values=rng.uniform(-1, 1, s.mask.shape)) for s in scripts]
    return scripts


def _classes(script: Script) -> Iterator[tuple[str, Bools]]:
    position = np.arange(script.width)
    last = position == script.lengths[:, None] - 1
    yield "the EOS token", last
    yield "a response's first token", script.mask & (position == 0)
    yield "the tokens inside a response", script.mask & ~last & (position > 0)
    yield "the batch's last column", script.mask & (position == script.width - 1)


def _dropped(bench: Bench, scripts: list[Script]) -> tuple[str, Script, Floats] | None:
    """The first class of tokens with no gradient in any row that has some."""
    weights = [bench.signal(script) for script in scripts]
    if not any(_live(w).any() for w in weights):
        raise Skip("it has no gradient anywhere")
    present: dict[str, bool] = {}
    for script, found in zip(scripts, weights, strict=True):
        live = _live(found)
        for name, members in _classes(script):
            members = members & live.any(axis=1, keepdims=True)
            if members.any():
                present[name] = present.get(name, False) or bool(live[members].any())
    dropped = next((name for name, trained in present.items() if not trained), None)
    if dropped is None:
        return None
    rows = np.flatnonzero(scripts[0].group_ids == 0)
    return dropped, scripts[0].take(rows), bench.signal(scripts[0].take(rows))


def _finding(name: str, script: Script, weights: Floats, note: str = "", warn: bool = False) -> Check:
    shifted = "The mask or the log-probabilities are sliced or shifted by one position."
    share = float(np.sum(script.mask & ~_live(weights)) / script.mask.sum())
    return Check(
        "warn" if warn else "fail",
        f"{note}no gradient reaches {name}",
        _EOS_CAUSE if "EOS" in name else shifted,
        share,
        example(f"{note}every token inside the mask should have a weight", script, weights),
        {"share of tokens untrained": share},
    )


def sampled(bench: Bench) -> Check:
    found = _dropped(bench, _probes(bench))
    if found is None and bench.has(Feature.PADDING):
        found = _dropped(bench, _probes(bench, width=5))
    if found is not None:
        return _finding(*found)
    return Check("pass", "first, inner and EOS tokens all have a gradient")


def pad_is_eos(bench: Bench) -> Check:
    bench.need(Feature.PAD_IS_EOS)
    traits = bench.traits

    def shared(script: Script) -> Script:
        # A function may have its pad id built in, and a trainer's tokenizer its EOS id.
        kept = traits.eos_id if traits.trainer else traits.pad_id
        ends = np.arange(script.width) >= script.lengths[:, None] - 1
        return script.but(token_ids=np.where(ends, kept, script.token_ids), eos_id=kept, pad_id=kept)

    scripts = [shared(script) for script in _probes(bench)]
    own_ids_differ = traits.pad_id != traits.eos_id and not traits.trainer
    unless = never("pad-is-eos")
    note = "with the pad id equal to the EOS id, "
    if (found := _dropped(bench, scripts)) is not None:
        return replace(_finding(*found, note=note, warn=own_ids_differ), unless=unless)
    script = scripts[0].take(np.flatnonzero(scripts[0].group_ids == 0))
    weights = bench.run(script).weights
    if (_live(weights) & ~script.mask).any():
        cause = "The mask does not end at the first EOS, so the padding after it is trained too."
        shown = example(note + "padding follows EOS", script, weights, weights * script.mask)
        return Check(
            "warn" if own_ids_differ else "fail",
            note + "padding is trained",
            cause,
            example=shown,
            unless=unless,
        )
    return Check("pass", note + "EOS is trained and padding is not")


def unfinished(bench: Bench) -> Check:
    """A response cut short has no EOS. Training all of it or none of it are both designs."""
    bench.need(Feature.TOKEN_IDS)
    bench.need_kind("loss")
    bench.need_weights()
    script = bench.batch(1, 2, lengths=((5, 3),), width=5, probability=0.3)
    tokens = script.token_ids.copy()
    tokens[0, -1] = tokens[0, 1]
    cut = script.but(token_ids=tokens)
    weights = bench.signal(cut)
    live, before = _live(weights)[0, :4], _live(bench.signal(script))[0, :4]
    if not before.any():
        raise Skip("it gives no gradient to a response that fills the width")
    if not live.any() or (live == before).all():
        return Check("pass", f"a response with no EOS is {'trained' if live.any() else 'left out'}")
    cause = "argmax over `ids == eos_id` gives 0 when there is no EOS, so the mask ends at once."
    shown = example("the first response has no EOS", cut, weights)
    return Check("fail", "a response with no EOS is trained only in part", cause, example=shown)


def prompt_and_tools(bench: Bench) -> Check:
    bench.need_kind(*LOSSES)
    bench.need_weights()
    script = bench.batch(1, 2, lengths=((6, 5),), probability=0.3)
    if not bench.has(Feature.HOLES):
        return _prompt(bench, script)
    position = np.arange(script.width)
    whole, script = script, batches.holed(script, (0, 2))
    cause = (
        "The mask is rebuilt from lengths or token ids, or one term of the loss uses another "
        "mask, so prompt and tool tokens are treated as the model's own."
    )
    for condition, staged in bench.conditions(script, stale=False):
        outcome = bench.run(staged)
        live = _live(np.abs(outcome.gradient(staged)).sum(-1))
        if (live & ~staged.mask & (position < staged.lengths[:, None])).any():
            description = f"a masked prompt token and tool token in each row, {condition}"
            shown = example(description, staged, outcome.weights, outcome.weights * staged.mask)
            return Check(
                "fail", "masked prompt or tool tokens are trained", cause, example=shown, unless=SINGLE_TURN
            )
    before, after = bench.signal(whole), bench.signal(script)
    if _live(before)[:, 3:].any() and not _live(after)[:, 3:].any():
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


def _prompt(bench: Bench, script: Script) -> Check:
    outcome = bench.run(script)
    if outcome.outside is None:
        bench.need(Feature.HOLES)
    size = (outcome.outside or 0.0) / max(float(np.linalg.norm(outcome.gradient(script))), 1e-12)
    if size < 1e-5:
        return Check("pass", "the prompt's tokens have no gradient")
    cause = "The loss's mask covers the prompt, or the logits are shifted against the tokens."
    shown = example("any batch", script, outcome.weights)
    return Check("fail", "the prompt's tokens are trained", cause, size, shown)


CHECKS = {
    "wrong-tokens.sampled-tokens": sampled,
    "wrong-tokens.pad-is-eos": pad_is_eos,
    "wrong-tokens.no-eos": unfinished,
    "wrong-tokens.prompt-and-tools": prompt_and_tools,
}
