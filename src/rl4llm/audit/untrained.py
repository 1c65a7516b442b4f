"""Tokens that a loss never trains, and how to audit the rest of it all the same.

Code that leaves out EOS, or a response's first token, would trip or blind most checks. So they see it
through `Without`, which gives every response such a token to leave out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rl4llm.audit.findings import Skip
from rl4llm.audit.subject import LOSSES, Crash, Subject, remembered
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Bools, Floats, Outcome, Script
from rl4llm.losses.target import Feature, Option, Target

EOS, FIRST = "the EOS token", "a response's first token"


def live(weights: Floats) -> Bools:
    """The tokens that have a weight to speak of."""
    return np.abs(np.nan_to_num(weights)) > 1e-6 * np.abs(np.nan_to_num(weights)).max()


def probes(subject: Subject, width: int = 6) -> list[Script]:
    """Code may rightly train only tokens chosen by entropy or probability, so a class of tokens
    counts as dropped only if none is trained in many rows, both alike and unalike."""
    subject.need_kind(*LOSSES)
    subject.need_weights()
    groups = -(-32 // subject.size())
    lengths = ((3, 5, 4, 4), (5, 3, 5, 4))
    rewards = (((1.0, 0.0), (0.0, 1.0)), ((1.0, 0.2), (0.3, 0.9), (-0.5, 1.0)))
    scripts = [
        subject.batch(groups, lengths=lengths, rewards=rewards[n], width=width, probability=p, seed=n)
        for n, p in enumerate((None, 0.3))
    ]
    if subject.has(Feature.VALUES):  # with no critic and λ = 0 only the last token has an advantage
        rng = np.random.default_rng(0)
        scripts = [s.but(values=rng.uniform(-1, 1, s.mask.shape)) for s in scripts]
    return scripts


def _classes(script: Script) -> Iterator[tuple[str, Bools]]:
    position = np.arange(script.width)
    last = position == script.lengths[:, None] - 1
    yield FIRST, script.mask & (position == 0)
    yield "the tokens inside a response", script.mask & ~last & (position > 0)
    yield EOS, last
    yield "the batch's last column", script.mask & (position == script.width - 1)


def dropped(subject: Subject, scripts: list[Script]) -> list[str]:
    """The classes of tokens with no gradient in any row that has some."""
    trained = [live(subject.signal(script)) for script in scripts]
    if not any(each.any() for each in trained):
        raise Skip("it has no gradient anywhere")
    present: dict[str, bool] = {}
    for script, found in zip(scripts, trained, strict=True):
        for name, members in _classes(script):
            members = members & found.any(axis=1, keepdims=True)
            if members.any():
                present[name] = present.get(name, False) or bool(found[members].any())
    return [name for name, any_trained in present.items() if not any_trained]


@remembered
def untrained(subject: Subject) -> list[str]:
    """Those that it drops under its own pad and EOS ids."""
    return dropped(subject, probes(subject))


@remembered
def as_designed(subject: Subject) -> Subject:
    """The subject, or if it leaves out the ends of responses, its view in which it trains every token."""
    with suppress(Skip, Crash), np.errstate(all="ignore"):
        if (names := untrained(subject)) and set(names) <= {FIRST, EOS}:
            return Subject(Without(subject.target, tuple(names)), subject.declared)
    return subject


class Without(Target):
    """Adds to each response the tokens that a target leaves out, and takes them out of the outcome."""

    def __init__(self, inner: Target, names: tuple[str, ...]) -> None:
        self.inner, self.names, self.description = inner, names, inner.description
        longest = inner.traits.max_length and inner.traits.max_length - len(names)
        self.traits = replace(inner.traits, max_length=longest)

    def run(self, script: Script) -> Outcome:
        rows, before, after = (
            np.arange(script.rows)[:, None],
            int(FIRST in self.names),
            int(EOS in self.names),
        )
        lengths = script.lengths[:, None]
        place = np.arange(script.width + before + after) - before
        source = np.where(place < lengths, place, place - after).clip(0)
        added = (place < 0) | ((place == lengths) & bool(after))

        def longer(array: Any) -> Any:
            return array[rows, source] if array.ndim > 1 else array

        tokens, tables = longer(script.token_ids), {role: longer(x) for role, x in script.tables.items()}
        extras = {name: longer(x) for name, x in script.extras.items()}
        # The response's own EOS is to be trained, so it trades ids with another token.
        ended = (place == lengths - 1) & (tokens == script.eos_id) & bool(after)
        swap = np.arange(script.vocab)
        other = batches.content_ids(self.traits)[-1]
        swap[[script.eos_id, other]] = other, script.eos_id

        def swapped(table: Floats) -> Floats:
            return np.where(ended[..., None], table[..., swap], table)

        staged = script.but(
            token_ids=np.where(ended, other, tokens),
            lengths=script.lengths + before + after,
            mask=np.where(added, script.mask.any(1, keepdims=True), longer(script.mask)),
            values=longer(script.values),
            tables={role: swapped(table) for role, table in tables.items()},
            junk={name: longer(x) for name, x in script.junk.items()},
            extras=extras | {"teacher": swapped(longer(script.teacher()))} if self._taught else extras,
        )
        found = self.inner.run(staged)

        def shorter(array: Any) -> Any:
            return None if array is None else array[~added].reshape(*script.mask.shape, *array.shape[2:])

        logits = None if found.logit_gradient is None else shorter(swapped(found.logit_gradient))
        weights, entropies = shorter(found.weights), shorter(found.entropy_weights)
        return replace(found, weights=weights, entropy_weights=entropies, logit_gradient=logits)

    @property
    def _taught(self) -> bool:
        return Feature.TEACHER in self.traits.features

    def _alike(self, build: Callable[[], Target | None]) -> Any:
        return (target := build()) and Without(target, self.names)

    def options(self) -> Sequence[Option]:
        def alike(builders: Sequence[Callable[[], Target]]) -> list[Callable[[], Target]]:
            return [partial(self._alike, build) for build in builders]

        every = self.inner.options()
        return [replace(x, variants=alike(x.variants), baselines=alike(x.baselines)) for x in every]

    def with_kl(self) -> Target | None:
        return self._alike(self.inner.with_kl)

    def critic(self) -> Target | None:
        return self._alike(self.inner.critic)

    def over_draws(self) -> Target | None:
        return self._alike(self.inner.over_draws)

    def in_pieces(self, count: int, rows: int) -> dict[str, Target]:
        return {name: Without(x, self.names) for name, x in self.inner.in_pieces(count, rows).items()}
