"""Building scripts, and changing one thing about them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.losses.script import ROLES, Floats, Ints, Role, Script
from rl4llm.losses.target import Traits

IMPOSSIBLE = -30.0
"""The log-probability of a token that is never sampled. Finite, so that 0 * log 0 stays 0."""


def content_ids(traits: Traits) -> Ints:
    return np.setdiff1d(np.arange(traits.vocab), [traits.eos_id, traits.pad_id])


def build(
    traits: Traits,
    lengths: Sequence[Sequence[int]],
    rewards: Sequence[Sequence[float]],
    *,
    seed: int = 0,
    width: int | None = None,
    probability: float | None = None,
) -> Script:
    """An on-policy script at the reference, from each group's lengths and rewards.

    Every position has its own random distribution, unless `probability` gives each sampled token
    the same chance and each position the same entropy. By default every row has some padding, as
    code may rightly treat a row that fills the width as cut short.
    """
    rng = np.random.default_rng(seed)
    per_row = np.concatenate([np.asarray(group, dtype=np.int64) for group in lengths])
    width = width or int(per_row.max()) + 1
    if width == len(per_row):  # a square batch would hide a mix-up of rows and tokens
        width += 1
    content = content_ids(traits)
    tokens = rng.choice(content, size=(len(per_row), width))
    place = np.concatenate([np.arange(len(group)) for group in lengths])
    tokens[:, 0] = content[place % len(content)]
    tokens[:, 1] = np.where(place < len(content), tokens[:, 1], content[-1])
    tokens[np.arange(len(per_row)), per_row - 1] = traits.eos_id
    mask = np.arange(width) < per_row[:, None]
    tokens[~mask] = traits.pad_id
    table = _table(tokens, traits.vocab, probability, rng)
    script = Script(
        token_ids=tokens,
        lengths=per_row,
        mask=mask,
        tables=dict.fromkeys(ROLES, table),
        rewards=np.zeros(len(per_row)),
        advantages=np.zeros(len(per_row)),
        group_ids=np.repeat(np.arange(len(lengths)), [len(group) for group in lengths]),
        values=np.full(mask.shape, 0.4 if traits.kind == "critic" else 0.0),
        eos_id=traits.eos_id,
        pad_id=traits.pad_id,
        temperature=traits.temperature or 1.0,
    )
    return with_rewards(script, np.concatenate([np.asarray(r, dtype=float) for r in rewards]))


def _table(tokens: Ints, vocab: int, probability: float | None, rng: np.random.Generator) -> Floats:
    # The other tokens are never equally likely: a token's score would then be parallel to the
    # entropy's gradient, and the two could not be told apart.
    if probability is None:
        others = rng.uniform(-1.5, 1.5, size=(*tokens.shape, vocab))
        chosen = np.log(rng.uniform(0.1, 0.5, size=tokens.shape))
    else:
        others = np.linspace(-1.5, 1.5, vocab)[(np.arange(vocab) - tokens[..., None]) % vocab]
        chosen = np.full(tokens.shape, np.log(probability))
    return rescored(others, tokens, chosen)


def rescored(table: Floats, tokens: Ints, logprobs: Floats) -> Floats:
    """The table with these log-probabilities at the sampled tokens, the others in proportion."""
    chosen = np.arange(table.shape[-1]) == tokens[..., None]
    rest = np.log(np.where(chosen, 0.0, np.exp(table)).sum(-1, keepdims=True))
    logprobs = np.minimum(logprobs, -1e-3)[..., None]
    return np.where(chosen, logprobs, table - rest + np.log1p(-np.exp(logprobs)))


def with_rewards(script: Script, rewards: ArrayLike) -> Script:
    """New rewards, and for targets that take advantages, the rewards less their group's mean."""
    values = np.broadcast_to(np.asarray(rewards, dtype=float), (script.rows,)).copy()
    known = np.nan_to_num(values)
    means = np.bincount(script.group_ids, known) / np.maximum(np.bincount(script.group_ids), 1)
    return script.but(rewards=values, advantages=known - means[script.group_ids])


def without_signal(script: Script) -> Script:
    """No rewards and no advantages: what remains of the gradient is KL and entropy terms."""
    return with_rewards(script, 0.0).but(values=np.zeros_like(script.values))


def shifted(script: Script, **offsets: ArrayLike) -> Script:
    """Add to the sampled tokens' log-probabilities under the named roles, inside the mask."""
    tables = dict(script.tables)
    plain = script.but(junk={})
    for role in ROLES:
        if role in offsets:
            moved = plain.logprobs(role) + np.asarray(offsets[role], dtype=float)
            table = rescored(tables[role], script.token_ids, moved)
            tables[role] = np.where(script.mask[..., None], table, tables[role])
    return script.but(tables=tables)


def with_ratios(script: Script, log_ratios: ArrayLike, anchor: Role = "current") -> Script:
    """Make the samples stale. The reference stays equal to the `anchor` policy."""
    back = -np.asarray(log_ratios, dtype=float)
    moved = shifted(script, old=back, sampler=back)
    return moved.but(tables={**moved.tables, "ref": moved.tables[anchor]})


def noise(script: Script, size: float, seed: int) -> Floats:
    return np.random.default_rng(seed).uniform(-size, size, script.mask.shape)


def padded(script: Script, columns: int) -> Script:
    """The same responses with more padding after them."""
    spec = ((0, 0), (0, columns))
    return script.but(
        token_ids=np.pad(script.token_ids, spec, constant_values=script.pad_id),
        mask=np.pad(script.mask, spec),
        values=np.pad(script.values, spec),
        tables={r: np.pad(t, (*spec, (0, 0)), mode="edge") for r, t in script.tables.items()},
    )


def holed(script: Script, positions: Sequence[int]) -> Script:
    """The same responses with these positions masked, as a prompt's or a tool's tokens are."""
    return script.but(mask=script.mask & ~np.isin(np.arange(script.width), positions))


def reordered(script: Script, order: Ints) -> Script:
    """These rows in this order, with the groups numbered afresh."""
    turned = script.take(order)
    return turned.but(group_ids=np.concatenate([[0], np.cumsum(np.diff(turned.group_ids) != 0)]))


def choosing(script: Script, chances: Floats) -> Floats:
    """A table that gives the rows' first tokens, in order of id, these chances, and then ends."""
    table = np.full(script.tables["current"].shape, IMPOSSIBLE)
    table[:, 0, np.unique(script.token_ids[:, 0])] = np.log(chances)
    table[:, 1:, script.eos_id] = 0.0
    return normalised(table)


def with_tables(script: Script, current: Floats, **others: Floats) -> Script:
    """Whole distributions for the current policy, and for any role that differs from it."""
    return script.but(tables={role: others.get(role, current) for role in ROLES})


def normalised(logits: Floats) -> Floats:
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
