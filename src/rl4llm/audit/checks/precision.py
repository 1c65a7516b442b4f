"""Half precision must round the gradient, not change it.

The other checks see such code with its casts lifted to float32. This one runs it as it is written.
"""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import Bench, batches
from rl4llm.audit.results.findings import Check, Skip, example, gap, moved, percent
from rl4llm.losses.target import Feature

KIND = "precision"
_ROUNDING = 0.05
"""bfloat16 rounds each number by up to 0.4%, and a loss takes a dozen steps."""


def rounding(bench: Bench) -> Check:
    if not bench.traits.half:
        raise Skip("it does not compute in half precision")
    short = bench.batch(rewards=((1.0, 0.0, 0.25, 0.0), (0.0, 1.0, 1.0, 0.5)))
    staged = {
        "on policy": short,
        "on responses of some hundred tokens": bench.batch(1, 2, lengths=((700, 400),)),
    }
    if bench.has(Feature.OLD, Feature.SAMPLER):
        staged["with slightly stale samples"] = batches.with_ratios(short, batches.noise(short, 0.02, 2))
    worst = 0.0
    for what, script in staged.items():
        exact, expected = bench.gradient(script)
        if not np.isfinite(exact).all() or not exact.any():
            continue
        rounded, got = bench.gradient(script.but(half=True))
        worst = max(worst, size := gap(rounded, exact))
        if size > _ROUNDING:
            cause = (
                "A long sum, a count, or a ratio that is compared with a narrow clip range is kept in half "
                "precision. Cast the log-probabilities to float32 first."
            )
            shown = example(what, script, got, expected)
            return Check("warn", f"in half precision, {what}, the gradient {moved(size)}", cause, size, shown)
    return Check("pass", f"half precision moves the gradient by {percent(worst)} at most", size=worst)


CHECKS = {"precision.rounding": rounding}
