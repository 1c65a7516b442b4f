"""NaN or an overflow under the mask must not reach the gradient.

These only warn: multiplying by the mask is right as long as masked slots hold ordinary numbers.
"""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import Bench
from rl4llm.audit.results.findings import Check, Skip, example, gap
from rl4llm.losses.target import Feature

KIND = "non-finite values in masked slots"
_CAUSE = (
    "The mask is applied by multiplying, or after exp(), and 0 times NaN or infinity is NaN, in the "
    "backward pass too. Replace masked inputs first: `torch.where(mask > 0, log_ratio, 0.0)`."
)


def nan(bench: Bench) -> Check:
    bench.need(Feature.JUNK)
    takes = {
        "old_logprobs": ("old", Feature.OLD),
        "ref_logprobs": ("ref", Feature.REF),
        "sampler_logprobs": ("sampler", Feature.SAMPLER),
        "values": ("values", Feature.VALUES),
    }
    trials = {f"NaN in {name}": {key: np.nan} for name, (key, f) in takes.items() if bench.has(f)}
    if bench.traits.kind != "advantage" and not bench.has(Feature.LOGITS):
        rest = ("current", "entropies", "token_advantages")
        trials["NaN in logprobs, entropies or token_advantages"] = dict.fromkeys(rest, np.nan)
    return _survives(bench, trials, "NaN under the mask changes nothing")


def overflow(bench: Bench) -> Check:
    """exp(200) overflows float32, in which models train; exp(800) stands in for it in float64."""
    bench.need(Feature.JUNK)
    bench.need(Feature.OLD, Feature.REF, Feature.SAMPLER)
    trials: dict[str, dict[str, float]] = {}
    for size in (200, 800):
        trials[f"a log-ratio of {size} to the old policy"] = {"old": -size, "sampler": -size}
        trials[f"a log-ratio of {size} to the sampler"] = {"sampler": -size}
        trials[f"a log-ratio of {size} to the reference"] = {"ref": -size}
        if not bench.has(Feature.LOGITS):
            trials[f"a log-ratio of -{size}"] = {"current": -size}
    return _survives(bench, trials, "huge log-ratios under the mask change nothing")


def _survives(bench: Bench, trials: dict[str, dict[str, float]], passed: str) -> Check:
    if not trials:
        raise Skip("it is given nothing that has masked slots")
    _, script = next(bench.conditions(next(bench.small_batches())))
    script = script.but(float32=bench.takes_float32)
    before, expected = bench.gradient(script)
    if not np.isfinite(before).all():
        raise Skip("its gradient is not finite to begin with")
    for name, values in trials.items():
        staged = script.but(junk={k: np.full(script.mask.shape, x) for k, x in values.items()})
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


CHECKS = {"non-finite.nan-under-mask": nan, "non-finite.overflow-under-mask": overflow}
