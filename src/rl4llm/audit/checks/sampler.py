"""Tokens must be scored under the distribution that sampled them, or be reweighted to it."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.checks.invariance import unweighted
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Skip, cosine, example, gap, moved, percent, scale
from rl4llm.audit.subject import TOLERANCE, Subject
from rl4llm.audit.trials import batches, ratios
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature


@check(
    "sampler.temperature",
    "scores tokens at the temperature that sampled them",
    kinds=("loss",),
    needs=[Feature.LOGITS],
)
def temperature(subject: Subject) -> Check:
    """The same distribution, reached from logits at another temperature, has the same weights."""
    traits = subject.traits
    if traits.temperature is not None:
        if traits.temperature == 1:
            raise Skip("it is told of no temperature, so it is right only when sampling at 1")
        return _fixed_temperature(subject, traits.temperature)
    subject.need_weights()
    own = traits.trained_temperature
    usual = (0.6,) if traits.trainer else (0.6, 1.5)
    tried = [t for t in dict.fromkeys((own, *usual)) if t is not None and t != 1]
    for value in tried:
        for condition, script in subject.conditions(next(subject.small_batches())):
            if (finding := _at_temperature(subject, script, value, condition)) is not None:
                return finding
    names = " and ".join(f"{value:g}" for value in tried)
    return Check("pass", f"it scores tokens at the sampling temperature ({names} tried)")


def _at_temperature(subject: Subject, script: Script, value: float, condition: str) -> Check | None:
    def measured(staged: Script) -> Floats:
        # Which distribution an entropy bonus should use is a matter of taste, so it is left out.
        return subject.gradient(staged)[0] - _entropy_part(subject, staged)

    tempered = script.but(temperature=value)
    expected, got = measured(script) / value, measured(tempered)
    factor = scale(got, expected)
    if not expected.any() or gap(got, factor * expected) <= TOLERANCE < factor:
        return None
    size, own = gap(got, expected), subject.traits.trained_temperature
    description = f"sampled at temperature {value:g}, {condition}"
    return Check(
        "assumes" if own is not None and value != own and subject.traits.trainer else "fail",
        f"at temperature {value:g} the gradient {moved(size)} from the sampler's own (scale {factor:.3g})",
        _TEMPERATURE_CAUSE,
        size,
        example(description, script, subject.weights(tempered), subject.weights(script)),
        {"temperature": value, "scale": factor, "cosine": cosine(got, expected)},
        unless=None if value == own else never("other-temperatures"),
    )


def _entropy_part(subject: Subject, script: Script) -> Floats | float:
    if not subject.has_side_terms:
        return 0.0
    quiet = batches.with_tables(batches.without_signal(script), script.tables["current"])
    return subject.gradient(quiet)[0] if _has_entropy_term(subject, quiet) else 0.0


def _has_entropy_term(subject: Subject, quiet: Script) -> bool:
    return bool(np.abs(subject.gradient(quiet.but(temperature=1.0))[0]).max() > 1e-7)


_TEMPERATURE_CAUSE = (
    "Logits must be divided by the sampling temperature, once, before log_softmax, for the current, "
    "old and reference policies alike. Otherwise a constant reward has a non-zero gradient."
)


def _fixed_temperature(subject: Subject, value: float) -> Check:
    if subject.traits.temperature_guessed:
        summary = f"it always scores tokens at temperature {value:g}, and was audited on that footing"
        cause = "That is right only if you sample there. Take `temperature` instead."
        return Check("assumes", summary, cause, unless=never("other-temperatures"))
    if subject.misread <= TOLERANCE:
        return Check("pass", f"it scores tokens at the sampling temperature of {value:g}")
    script = next(subject.small_batches())
    summary = f"its gradient is not made of the scores of a sampler at temperature {value:g}"
    shown = example(f"sampled at temperature {value:g}", script, subject.weights(script))
    return Check("fail", summary, _TEMPERATURE_CAUSE, subject.misread, shown)


def _three_tokens(subject: Subject, sampler: Floats, top_k: int | None = None) -> tuple[Script, float]:
    """A first token with three choices, and the norm of a constant advantage's expected gradient
    under `sampler`, relative to the norm of one sample's."""
    policy = np.array([0.45, 0.33, 0.22])
    count = top_k or 3
    script = subject.batch(count, lengths=((2,),), rewards=((1.0, 0.0),), probability=0.3)
    content = batches.content_ids(subject.traits)
    heads = np.flatnonzero(np.diff(script.group_ids, prepend=-1))
    tokens = script.token_ids.copy()
    tokens[:, 0] = content[3 + (np.arange(script.rows) % script.group_size) % (len(content) - 3)]
    tokens[heads, 0] = content[:count]
    script = script.but(token_ids=tokens, top_k=top_k)
    leading = np.where(np.arange(script.vocab) == tokens[..., None], 1.0, -1.0)
    plain = batches.normalised(4 * leading + np.linspace(0, 1, script.vocab))

    def table(chances: Floats) -> Floats:
        found = plain.copy()
        found[heads, 0] = batches.IMPOSSIBLE
        found[heads[:, None], 0, content[:3]] = np.log(np.maximum(chances, 1e-13))
        return batches.normalised(found)

    script = batches.with_tables(script, table(policy), sampler=table(sampler))
    pushes = subject.signal_gradient(script)[heads, 0]
    typical = float(np.linalg.norm(pushes, axis=1).mean())
    if not np.isfinite(typical) or typical == 0:
        raise Skip("it has no finite, non-zero gradient on this batch")
    return script, float(np.linalg.norm(sampler[:count] @ pushes)) / typical


@check(
    "sampler.correction",
    "reweights by policy / sampler, if it is given the sampler's scores",
    kinds=("loss",),
    needs=[Feature.SAMPLER],
    weights=True,
)
def correction(subject: Subject) -> Check:
    """Given the sampler's log-probabilities, a weight of policy / sampler undoes the mismatch."""
    slope = ratios.measure_slope(subject, "sampler")
    sharper = np.array([0.45, 0.33, 0.22]) ** (1 / 0.6)
    script, bias = _three_tokens(subject, sharper / sharper.sum())
    power = (slope.positive + slope.negative) / 2
    figures = {"power": round(power, 2), "level": slope.level, "bias": bias}
    shown = example("a sampler at temperature 0.6", script, subject.weights(script))
    left = f"a constant advantage has an expected gradient {percent(bias)} of one sample's"
    if abs(power - 1) < 0.1:
        summary = f"it reweights by policy / sampler, with a {slope.level} ratio"
        return Check("pass", summary, figures=figures)
    if abs(slope.positive - slope.negative) > 0.2:
        return Check("pass", "it reweights by a reshaped ratio to the sampler", figures=figures)
    if -0.5 < power < 1.5:
        summary = f"it does not reweight for the sampler: at temperature 0.6, {left}"
        cause = "The sampler's log-probabilities are unused, or only mask or damp outliers."
        status = unweighted(subject, "sampler")
        return Check(status, summary, cause, bias, shown, figures, unless=never("sampler-mismatch"))
    summary = f"it reweights by (policy / sampler)^{power:.2g}: at temperature 0.6, {left}"
    cause = "The importance weight is upside down, applied twice, or not detached."
    return Check("fail", summary, cause, bias, shown, figures)


@check(
    "sampler.truncation",
    "scores tokens under the top-k or top-p distribution that sampled them",
    kinds=("loss",),
    about="truncated-sampling",
)
def truncation(subject: Subject) -> Check:
    if subject.traits.top_k is None:
        raise Skip("it is told of no top-k or top-p sampling")
    subject.need_weights()
    script, bias = _three_tokens(subject, np.array([0.45, 0.33, 0.0]) / 0.78, top_k=2)
    if bias <= 10 * TOLERANCE:
        return Check("pass", "it scores tokens under the truncated distribution")
    return Check(
        "warn" if subject.traits.trainer else "fail",
        f"sampling the top 2 of 3 tokens, a constant advantage has an expected gradient "
        f"{percent(bias)} of one sample's",
        "Tokens are sampled from a truncated distribution and scored under the full one. "
        "Renormalise over the kept tokens, or sample without truncation.",
        bias,
        example("each group's first token is one of the top 2", script, subject.weights(script)),
    )
