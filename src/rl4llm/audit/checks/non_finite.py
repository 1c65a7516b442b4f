"""NaN or an overflow, under the mask or of the loss's own making, must not reach the gradient.

These only warn: multiplying by the mask is right as long as masked slots hold ordinary numbers.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from rl4llm.audit.bench import LOSSES, Bench, Crash, batches, draws
from rl4llm.audit.bench.declared import SINGLE_TURN, never
from rl4llm.audit.results.findings import Check, Skip, example, gap
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature

KIND = "non-finite values in masked slots"
Trials = dict[str, dict[str, float]]
"""For each trial's name, what the masked slots of which arrays hold."""
_CAUSE = (
    "The mask is applied by multiplying, or after exp(), and 0 times NaN or infinity is NaN, in the "
    "backward pass too. Replace masked inputs first: `torch.where(mask > 0, log_ratio, 0.0)`."
)


def nan(bench: Bench) -> Check:
    return _survives(bench, _nans(bench), "NaN under the mask changes nothing")


def _nans(bench: Bench) -> Trials:
    bench.need(Feature.JUNK)
    takes = {
        "old_logprobs": ("old", Feature.OLD),
        "ref_logprobs": ("ref", Feature.REF),
        "sampler_logprobs": ("sampler", Feature.SAMPLER),
        "values": ("values", Feature.VALUES),
        "old_values": ("old_values", Feature.OLD_VALUES),
        "returns": ("returns", Feature.RETURNS),
        "teacher_logprobs": ("teacher", Feature.TEACHER),
    }
    trials = {f"NaN in {name}": {key: np.nan} for name, (key, f) in takes.items() if bench.has(f)}
    if bench.traits.kind != "advantage" and not bench.has(Feature.LOGITS):
        rest = ("current", "entropies", "token_advantages")
        trials["NaN in logprobs, entropies or token_advantages"] = dict.fromkeys(rest, np.nan)
    return trials


def overflow(bench: Bench) -> Check:
    bench.need(Feature.JUNK)
    bench.need(Feature.OLD, Feature.REF, Feature.SAMPLER)
    return _survives(bench, _overflows(bench), "huge log-ratios under the mask change nothing")


def _overflows(bench: Bench) -> Trials:
    """exp(200) overflows float32, in which models train; exp(800) stands in for it in float64."""
    trials: Trials = {}
    for size in (200, 800):
        trials[f"a log-ratio of {size} to the old policy"] = {"old": -size, "sampler": -size}
        trials[f"a log-ratio of {size} to the sampler"] = {"sampler": -size}
        trials[f"a log-ratio of {size} to the reference"] = {"ref": -size}
        if not bench.has(Feature.LOGITS):
            trials[f"a log-ratio of -{size}"] = {"current": -size}
    return trials


def loss_value(bench: Bench) -> Check:
    """The value is what a run logs, and what a guard against NaN looks at before it skips a step."""
    bench.need_kind(*LOSSES)
    plain = _script(bench)
    if bench.run(plain).loss is None:
        raise Skip("it reports no loss")
    staged: list[tuple[str, Script, str | None]] = [("an ordinary batch", plain, None)]
    if bench.has(Feature.JUNK) and never("non-finite") not in bench.declared.flags:
        trials = _nans(bench) | _overflows(bench)
        staged += [(f"{k} under the mask", _with(plain, x), never("non-finite")) for k, x in trials.items()]
    if bench.has(Feature.MASKED_ROWS) and bench.traits.kind != "pairs":
        both = bench.batch(2, 2, lengths=((2, 3),))
        emptied = both.but(mask=both.mask & (both.group_ids == 0)[:, None])
        staged.append(("a wholly masked row", emptied, never("masked-rows")))
    for name, script, unless in staged:
        with suppress(Crash, Skip):  # the checks of the gradient report those
            outcome = bench.run(script)
            if not np.isfinite(outcome.loss or 0.0) and np.isfinite(outcome.gradient(script)).all():
                summary = f"{name} makes the loss {outcome.loss}, though its gradient is finite"
                cause = (
                    "A masked slot or a detached term enters the value: 0 times NaN is NaN. The logs are "
                    "then useless, and a guard against NaN skips the step. Select with `torch.where`."
                )
                return Check(
                    "warn", summary, cause, None, example(name, script, outcome.weights), unless=unless
                )
    return Check("pass", "its value is finite wherever its gradient is")


def drawn_batches(bench: Bench) -> Check:
    """Tied rewards and wholly masked rows have checks of their own, and are left out."""
    if bench.traits.trainer:
        raise Skip("a trainer's steps are too slow to search")

    def overflows(drawn: Script) -> Check | None:
        script = drawn
        if bench.traits.kind != "pairs":
            script = batches.with_rewards(drawn, np.linspace(1, 0, drawn.rows))
        gradient, weights = bench.gradient(script)
        if np.isfinite(gradient).all() or not script.mask.any(1).all():
            return None
        cause = (
            "A deviation is taken over one token, a root or a log meets 0, or a long response's "
            "log-ratios overflow when summed."
        )
        shown = example(draws.describe(script), script, weights)
        unless = SINGLE_TURN if draws.has_holes(script) else None
        return Check("warn", "finite inputs make the gradient NaN", cause, None, shown, unless=unless)

    return draws.search(bench, overflows) or Check("pass", "its gradient is finite on every drawn batch")


def _script(bench: Bench) -> Script:
    small = next(bench.small_batches())
    if bench.has(Feature.PACKED) and bench.has(Feature.HOLES):
        small = batches.holed(small, (0,))
    return next(bench.conditions(small))[1].but(float32=bench.takes_float32)


def _with(script: Script, values: dict[str, float]) -> Script:
    return script.but(junk={name: np.full(script.mask.shape, x) for name, x in values.items()})


def _survives(bench: Bench, trials: Trials, passed: str) -> Check:
    if not trials:
        raise Skip("it is given nothing that has masked slots")
    script = _script(bench)
    before, expected = bench.gradient(script)
    if not np.isfinite(before).all():
        raise Skip("its gradient is not finite to begin with")
    for name, values in trials.items():
        staged = _with(script, values)
        outcome = bench.run(staged)
        gradient = outcome.gradient(staged)
        if bench.traits.kind == "advantage":  # a loss masks what it returns for padding
            gradient = np.where(script.mask[..., None], gradient, 0.0)
        if not np.isfinite(gradient).all():
            shown = example(f"{name} under the mask", staged, outcome.weights, expected)
            return Check("warn", f"{name} under the mask makes the gradient NaN", _CAUSE, None, shown)
        if (size := gap(gradient[script.mask], before[script.mask])) > 1e-3:
            shown = example(f"{name} under the mask", staged, outcome.weights, expected)
            cause = "Masked slots enter a sum along the row or over the batch."
            return Check("warn", f"{name} under the mask changes the gradient", cause, size, shown)
    return Check("pass", passed)


CHECKS = {
    "non-finite.nan-under-mask": nan,
    "non-finite.overflow-under-mask": overflow,
    "non-finite.loss-value": loss_value,
    "non-finite.drawn-batches": drawn_batches,
}
