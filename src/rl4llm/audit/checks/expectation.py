"""Code with no bug of any known kind may still not be the estimator that its author meant."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import Bench, divergences
from rl4llm.audit.checks import distillation
from rl4llm.audit.identity.expectation import difference
from rl4llm.audit.results.findings import Check, Skip
from rl4llm.errors import UsageError, number, unknown
from rl4llm.plumbing.spelling import canonical, parse_call

KIND = "not what the author meant"


def estimator(bench: Bench) -> Check:
    spelling, kind = bench.declared.expect, bench.traits.kind
    if spelling is None:
        raise Skip("no estimator was named with --expect")
    if kind == "critic":
        raise UsageError(
            "--expect names an estimator or a divergence, and this is a critic's loss: leave it out"
        )
    try:
        differs = (_other_divergence if kind == "distillation" else difference)(bench, spelling)
    except Skip as reason:
        # Whoever gates on this must not take "could not tell" for "yes".
        differs = f"it could not be compared with that, as {reason}"
    figures = {"expected": spelling}
    if differs is None:
        return Check("pass", f"it is {spelling}", figures=figures)
    cause = (
        "The code computes another estimator than was meant, or the spelling leaves out one of its pieces."
    )
    return Check("fail", f"it is not {spelling}: {differs}", cause, figures=figures)


def _other_divergence(bench: Bench, spelling: str) -> str | None:
    name, options = parse_call(spelling)
    if (name := canonical(name)) not in divergences.NAMES:
        raise unknown("divergence", name, divergences.NAMES)
    for option, value in options.items():
        if option not in ("beta", "temperature"):
            raise unknown(f"option of {name},", option, ("beta", "temperature"))
        number(option, value, 0)
    found = distillation.measured(bench).divergence
    if found is None:
        return "it follows no divergence that the audit knows"
    own = {"temperature": found.temperature, "beta": found.weights[0] if found.weights else np.nan}
    same = found.name == name and all(np.isclose(own[key], x, rtol=0.01) for key, x in options.items())
    return None if same else f"it follows {found}"


CHECKS = {"expect.estimator": estimator}
