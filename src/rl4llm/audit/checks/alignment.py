"""Each token must be scored by its own position's logits, and compared with its own old scores."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, batches
from rl4llm.audit.results.findings import Check, Skip, example, percent
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

KIND = "log-probs misaligned"


def logits(bench: Bench) -> Check:
    """The gradient of log softmax(z)[y] is onehot(y) - softmax(z), and of nothing else."""
    bench.need(Feature.LOGITS)
    if not bench.traits.logits_guessed:
        bench.need_kind("loss", "pairs")
    if bench.misread > TOLERANCE:
        script = next(s for s in (*bench.small_batches(), bench.batch()) if _off(bench, s))
        size = bench.misreading(script)
        return Check(
            "fail",
            f"{percent(size)} of the gradient is along no sampled token's score",
            _diagnosis(script, bench.signal_gradient(script)),
            size,
            example("a different distribution at every position", script, bench.weights(script)),
        )
    if not bench.signal_gradient(bench.batch()).any():
        raise Skip("no gradient reaches the logits")
    if bench.traits.logits_guessed:
        return Check(
            "warn",
            "it scores token t+1 with the logits at t, and was audited on that footing",
            "That is right for a model's raw output, and off by one for logits already aligned "
            "with their tokens. Say which with --logits next or --logits same.",
        )
    return Check("pass", "its log-probabilities are those of the sampled tokens")


def _off(bench: Bench, script: Script) -> bool:
    return bench.misreading(script) > TOLERANCE


def _diagnosis(script: Script, gradient: Floats) -> str:
    live = np.abs(gradient).max(-1) > 1e-6 * np.abs(gradient).max()
    if np.abs(gradient.sum(-1)).max() > 1e-3 * np.abs(gradient).max():
        return "The logits are not normalised over the vocabulary: no log_softmax, or a wrong dim."
    pushed = np.abs(gradient).argmax(-1)
    for offset, which in ((1, "next"), (-1, "previous")):
        if (pushed == np.roll(script.token_ids, -offset, axis=1))[live].mean() > 0.7:
            return (
                f"Each position's logits score the {which} token: an off-by-one shift. "
                "(For a function, --logits says whether logits arrive aligned with their tokens.)"
            )
    if (pushed == script.token_ids)[live].mean() > 0.9:
        return "The softmax is not the sampler's: another temperature, or softmax applied twice."
    return "Logits are gathered at other tokens than those sampled: check the rows and the index."


def other_policies(bench: Bench) -> Check:
    """Move one token's old, reference or sampler score: if any weight responds, its own must."""
    bench.need(Feature.OLD, Feature.REF, Feature.SAMPLER)
    bench.need_kind("loss")
    bench.need_weights()
    script = bench.batch(1, 2, lengths=((5,),), probability=0.3)
    before = bench.weights(script)
    step = np.zeros(script.mask.shape)
    step[0, 2] = 0.05
    seen = []
    for role, feature in (("old", Feature.OLD), ("ref", Feature.REF), ("sampler", Feature.SAMPLER)):
        if not bench.has(feature) or before[0, 2] == 0:
            continue
        # The sampler moves with the old policy, or a sequence-level correction would answer too.
        moves = {role: step} | ({"sampler": step} if role == "old" else {})
        after = bench.weights(batches.shifted(script, **moves))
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


CHECKS = {"misaligned.logits": logits, "misaligned.other-policies": other_policies}
