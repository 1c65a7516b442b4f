"""Code with no bug of any known kind may still not do what its author meant.

An option that it accepts must move the gradient, and it must be what `--expect` names.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np

from rl4llm.audit.checks import distillation
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Skip, example, gap, moved, scale
from rl4llm.audit.identity.expectation import difference
from rl4llm.audit.subject import TOLERANCE, Crash, Subject, remembered
from rl4llm.audit.trials import batches, divergences, draws, ratios
from rl4llm.errors import Rl4llmError, UsageError, number, unknown
from rl4llm.losses.script import ROLES, Floats, Script
from rl4llm.losses.target import Feature, Option
from rl4llm.plumbing.spelling import canonical, parse_call

Effect = Literal["moves", "crashes", "refused", "dead"]
_OF_THE_BATCH = (Feature.HOLES, Feature.MASKED_ROWS, Feature.UNEVEN_GROUPS, Feature.PADDING)
"""Features that a batch may have only if both of two functions can take them."""
_THOROUGH = 8
"""How many of an option's variants are tried on every batch."""


def _scripts(subject: Subject) -> Iterator[Script]:
    """Batches on which every usual option matters: stale, far from the reference, with ties."""
    rewards = ((1.0, 0.0, 0.2, -0.7), (1.0,), (0.0, 1.0, 0.0, 0.0), (0.5, 0.501, 0.5, 0.499))
    lengths = ((2, 12, 3, 5), (6, 2, 4, 7), (3, 9, 8, 2))
    script = subject.batch(4, lengths=lengths, rewards=rewards, probability=None)
    script = script.but(values=batches.noise(script, 0.5, 4))
    for seed, spread in enumerate((0.4, 3.0, 0.02)):
        drift = batches.noise(script, spread, seed)
        drift = drift + batches.noise(script, spread, seed + 5)[:, :1]
        offsets = {"ref": batches.noise(script, 1 + spread, 1), "current": np.minimum(drift, 0)}
        if subject.has(Feature.OLD, Feature.SAMPLER):
            offsets["old"] = np.minimum(-drift, 0)
            offsets["sampler"] = offsets["old"] + batches.noise(script, spread, 3)
        else:
            offsets["old"] = offsets["sampler"] = offsets["current"]
        yield batches.shifted(script, **offsets)
        if seed == 0 and subject.has(Feature.OLD) and subject.has(Feature.SAMPLER):
            # A tight bound on the sampler's ratio may reject every row of the others.
            yield batches.shifted(script, **offsets | {"sampler": offsets["old"]})
    if subject.slow:
        return
    yield batches.with_rewards(script, 100 * script.rewards)
    yield batches.without_signal(batches.shifted(script, ref=batches.noise(script, 1, 1)))
    if subject.traits.trainer:
        return
    # What guards are for: huge ratios, a missing reward, an empty row, junk, a response cut short.
    far = np.minimum(batches.noise(script, 40, 7), 0)
    yield batches.shifted(script, old=far, ref=far[::-1], sampler=far[:, ::-1], current=np.roll(far, 1))
    yield script.but(rewards=np.where(np.arange(script.rows) == 1, np.nan, script.rewards))
    yield script.but(mask=script.mask & (np.arange(script.rows) > 0)[:, None])
    yield script.but(junk={role: np.full(script.mask.shape, np.nan) for role in ROLES})
    ends = script.token_ids == script.eos_id
    yield script.but(token_ids=np.where(ends, script.token_ids[:, :1], script.token_ids))


def _effect(subject: Subject, variant: Subject, base: Subject, scripts: list[Script]) -> Effect | None:
    seen: Effect | None = None
    for script in scripts:
        try:
            expected = _gradient(base, script)
        except (Crash, Skip):
            continue
        try:
            got = _gradient(variant, script)
        except Crash as crash:
            checked = isinstance(crash.__cause__, AssertionError | ValueError | KeyError)
            return "refused" if checked else "crashes"
        if gap(got, expected) > _noise(subject):
            return "moves"
        seen = "dead"
    return seen


def _gradient(subject: Subject, script: Script) -> Floats:
    if script not in subject.measured:
        subject.measured[script] = np.nan_to_num(subject.run(script).gradient(script), nan=1.0)
    found = subject.measured[script]
    return np.where(script.mask[..., None], found, 0.0) if subject.traits.kind == "advantage" else found


def _noise(subject: Subject) -> float:
    return 1e-6 if subject.traits.float32 else 1e-12


def _overall(subject: Subject, option: Option, scripts: list[Script]) -> Effect | None:
    """Crashing on a value shows that an option is used. Refusing some does not, if others do nothing."""
    effects = set()
    own = Subject(subject.target)
    for place, variant in enumerate(option.variants):
        try:
            base = Subject(option.baselines[place]()) if option.baselines else own
            effect = _effect(subject, Subject(variant()), base, scripts[: 4 if place >= _THOROUGH else None])
        except Rl4llmError:
            effect = "refused"
        if effect in ("moves", "crashes"):
            return effect
        effects.add(effect)
    return "dead" if "dead" in effects else "refused" if "refused" in effects else None


@check("option-dropped.toggle", "has a gradient that each of its options moves")
def toggled(subject: Subject) -> Check:
    options, scripts = subject.target.options(), list(_scripts(subject))
    effects = {option.name: _overall(subject, option, scripts) for option in options}
    dead = [option for option in options if effects[option.name] == "dead"]
    live = [name for name, effect in effects.items() if effect == "moves"]
    figures = dict.fromkeys(live, "moves") | {option.name: "dead" for option in dead}
    if not figures:
        raise Skip("it has no option with another value to try")
    if not dead:
        return Check("pass", f"each option moves the gradient: {', '.join(live)}", figures=figures)
    inputs = {option.name for option in options if option.unset and option.name not in live}
    script = scripts[0].take(np.flatnonzero(scripts[0].group_ids == 0))
    return Check(
        "fail" if any(option.certain and inputs <= {option.name} for option in dead) else "warn",
        f"no value of {' or '.join(option.name for option in dead)} moves the gradient",
        "The option is never passed on, is overwritten by a constant, or feeds only a term that is "
        "detached or left out of the returned loss.",
        example=example("the same weights at every value tried", script, subject.weights(script)),
        figures=figures,
    )


@check(
    "expect.estimator",
    "is the estimator, or has the gradient of the function, that --expect names",
    as_written=True,
)
def estimator(subject: Subject) -> Check:
    spelling, kind = subject.declared.expect, subject.traits.kind
    if spelling is None:
        raise Skip("no estimator was named with --expect")
    if subject.reference is not None:
        return _against_reference(subject, subject.reference)
    if kind == "critic":
        raise UsageError(
            "--expect names an estimator or a divergence, and this is a critic's loss: leave it out"
        )
    try:
        differs = (_other_divergence if kind == "distillation" else difference)(subject, spelling)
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


def _other_divergence(subject: Subject, spelling: str) -> str | None:
    name, options = parse_call(spelling)
    if (name := canonical(name)) not in divergences.NAMES:
        raise unknown("divergence", name, divergences.NAMES)
    for option, value in options.items():
        if option not in ("beta", "temperature"):
            raise unknown(f"option of {name},", option, ("beta", "temperature"))
        number(option, value, 0)
    found = distillation.measured(subject).divergence
    if found is None:
        return "it follows no divergence that the audit knows"
    own = {"temperature": found.temperature, "beta": found.weights[0] if found.weights else np.nan}
    same = found.name == name and all(np.isclose(own[key], x, rtol=0.01) for key, x in options.items())
    return None if same else f"it follows {found}"


def _against_reference(subject: Subject, reference: Subject) -> Check:
    """Both are run on every batch that suits both. Here an overall factor is a difference too."""
    name = reference.target.description.name
    shared = replace(
        subject.traits,
        features=frozenset(
            each
            for each in subject.traits.features | reference.traits.features
            if each not in _OF_THE_BATCH or (subject.has(each) and reference.has(each))
        ),
        group_size=subject.traits.group_size or reference.traits.group_size,
    )
    maker = Subject(subject.target, subject.declared)
    maker.traits, compared = shared, []

    def differs(script: Script) -> Check | None:
        expected, wanted = _whole(reference, script)
        if not np.isfinite(expected).all():
            return None
        compared.append(bool(expected.any()))
        found, got = _whole(subject, script)
        size = gap(found, expected)
        if size < np.inf and not draws.is_real(reference, script, size):
            return None
        factor = scale(found, expected)
        summary = f"it is not {name}: against that, its gradient {moved(size)}"
        if size < np.inf and gap(found, factor * expected) < TOLERANCE:
            summary = f"it is not {name}: on the batch below its gradient is {factor:.4g} times that one's"
        needs = draws.describe(script).removeprefix("in a drawn batch, shrunk")
        cause = "Whatever this batch still has is needed to show the difference: " + (
            needs.removeprefix(", with ") or "only its rewards and lengths"
        )
        shown = example(
            f"the smallest batch found on which they differ{needs}", script, got, wanted, inputs=True
        )
        found_here = Check("fail", summary, f"{cause}.", size, shown, {"expected": name, "scale": factor})
        if script.mask.any(1).all():
            return found_here
        return replace(found_here, status="assumes", unless=never("masked-rows"))

    small = [staged for script in maker.small_batches() for _, staged in maker.conditions(script)]
    every = [*small, *draws.drawn(maker), *_far_apart(maker)]
    every.sort(key=lambda script: not script.mask.any(1).all())
    if (finding := draws.search(maker, differs, every)) is not None:
        return finding
    if not any(compared):
        return Check("fail", f"it could not be compared with {name}, which has no gradient on any batch")
    return Check(
        "pass", f"it has the gradient of {name}, on {len(compared)} batches", figures={"expected": name}
    )


def _whole(subject: Subject, script: Script) -> tuple[Floats, Floats]:
    """With what reaches masked slots, unless it returns advantages, which a loss then masks."""
    if subject.traits.kind == "advantage":
        return subject.gradient(script)
    outcome = subject.run(script)
    gradient = outcome.gradient(script)
    if (critic := _critic_of(subject)) is not None:
        gradient = np.concatenate([gradient, critic.weights(script)[..., None]], axis=-1)
    return gradient, outcome.weights


@remembered
def _critic_of(subject: Subject) -> Subject | None:
    return None if (critic := subject.target.critic()) is None else Subject(critic)


def _far_apart(subject: Subject) -> Iterator[Script]:
    """Ties, and a ladder of ratios for both signs of advantage, so that any bound on them is crossed."""
    yield from islice(_scripts(subject), 3)
    if subject.has(Feature.OLD, Feature.SAMPLER):
        for side, chance in ratios.CHANCES.items():
            for farthest in (0.002, 0.4, 2.9):
                script = subject.batch(-(-64 // subject.size()), lengths=((6,),), probability=chance)
                ladder = np.linspace(0, farthest, script.mask.size).reshape(script.mask.shape)
                yield batches.with_ratios(script, side * ladder)
