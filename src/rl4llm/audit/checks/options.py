"""An option that is accepted must do something to the gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from rl4llm.audit.bench import Bench, Crash, batches
from rl4llm.audit.results.findings import Check, Skip, example, gap
from rl4llm.errors import Rl4llmError
from rl4llm.losses.script import ROLES, Floats, Script
from rl4llm.losses.target import Feature, Option

KIND = "option dropped"
Effect = Literal["moves", "crashes", "refused", "dead"]
_THOROUGH = 8
"""How many of an option's variants are tried on every batch."""


def _scripts(bench: Bench) -> Iterator[Script]:
    """Batches on which every usual option matters: stale, far from the reference, with ties."""
    rewards = ((1.0, 0.0, 0.2, -0.7), (1.0,), (0.0, 1.0, 0.0, 0.0), (0.5, 0.501, 0.5, 0.499))
    lengths = ((2, 12, 3, 5), (6, 2, 4, 7), (3, 9, 8, 2))
    script = bench.batch(4, lengths=lengths, rewards=rewards, probability=None)
    script = script.but(values=batches.noise(script, 0.5, 4))
    for seed, spread in enumerate((0.4, 3.0, 0.02)):
        drift = batches.noise(script, spread, seed)
        drift = drift + batches.noise(script, spread, seed + 5)[:, :1]
        offsets = {"ref": batches.noise(script, 1 + spread, 1), "current": np.minimum(drift, 0)}
        if bench.has(Feature.OLD, Feature.SAMPLER):
            offsets["old"] = np.minimum(-drift, 0)
            offsets["sampler"] = offsets["old"] + batches.noise(script, spread, 3)
        else:
            offsets["old"] = offsets["sampler"] = offsets["current"]
        yield batches.shifted(script, **offsets)
        if seed == 0 and bench.has(Feature.OLD) and bench.has(Feature.SAMPLER):
            # A tight bound on the sampler's ratio may reject every row of the others.
            yield batches.shifted(script, **offsets | {"sampler": offsets["old"]})
    if bench.slow:
        return
    yield batches.with_rewards(script, 100 * script.rewards)
    yield batches.without_signal(batches.shifted(script, ref=batches.noise(script, 1, 1)))
    if bench.traits.trainer:
        return
    # What guards are for: huge ratios, a missing reward, an empty row, junk, a response cut short.
    far = np.minimum(batches.noise(script, 40, 7), 0)
    yield batches.shifted(script, old=far, ref=far[::-1], sampler=far[:, ::-1], current=np.roll(far, 1))
    yield script.but(rewards=np.where(np.arange(script.rows) == 1, np.nan, script.rewards))
    yield script.but(mask=script.mask & (np.arange(script.rows) > 0)[:, None])
    yield script.but(junk={role: np.full(script.mask.shape, np.nan) for role in ROLES})
    ends = script.token_ids == script.eos_id
    yield script.but(token_ids=np.where(ends, script.token_ids[:, :1], script.token_ids))


def _effect(bench: Bench, variant: Bench, base: Bench, scripts: list[Script]) -> Effect | None:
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
        if gap(got, expected) > _noise(bench):
            return "moves"
        seen = "dead"
    return seen


def _gradient(bench: Bench, script: Script) -> Floats:
    if script not in bench.measured:
        bench.measured[script] = np.nan_to_num(bench.run(script).gradient(script), nan=1.0)
    found = bench.measured[script]
    return np.where(script.mask[..., None], found, 0.0) if bench.traits.kind == "advantage" else found


def _noise(bench: Bench) -> float:
    return 1e-6 if bench.traits.float32 else 1e-12


def _overall(bench: Bench, option: Option, scripts: list[Script]) -> Effect | None:
    """Crashing on a value shows that an option is used. Refusing some does not, if others do nothing."""
    effects = set()
    own = Bench(bench.target)
    for place, variant in enumerate(option.variants):
        try:
            base = Bench(option.baselines[place]()) if option.baselines else own
            effect = _effect(bench, Bench(variant()), base, scripts[: 4 if place >= _THOROUGH else None])
        except Rl4llmError:
            effect = "refused"
        if effect in ("moves", "crashes"):
            return effect
        effects.add(effect)
    return "dead" if "dead" in effects else "refused" if "refused" in effects else None


def toggled(bench: Bench) -> Check:
    options, scripts = bench.target.options(), list(_scripts(bench))
    effects = {option.name: _overall(bench, option, scripts) for option in options}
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
        example=example("the same weights at every value tried", script, bench.weights(script)),
        figures=figures,
    )


CHECKS = {"option-dropped.toggle": toggled}
