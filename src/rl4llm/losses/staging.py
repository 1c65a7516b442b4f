"""Batches as the scripts that a user's function is run on, and made-up ones to try it with."""

from collections.abc import Iterator

import numpy as np

from rl4llm.core.arrays import Array, log_softmax
from rl4llm.estimators.batch import POLICIES, Batch
from rl4llm.losses.script import ROLES, Script

# The log-probability of a token that cannot be drawn. In float32 it is finite, and its exponential is 0.
NEVER = -1000.0
_POLICY_OF = tuple("reference" if role == "ref" else role for role in ROLES)


def script_of(batch: Batch, advantages: Array, own_pad: bool = False) -> Script:
    """Batches of shape (batch, group, member, ...) as rows, with 0 in every slot of padding.

    Token ids are padded with the end token or, with `own_pad`, with a further one that is never drawn.
    """

    def rows(array: Array) -> Array:
        return array.reshape(-1, *array.shape[3:])

    mask, (batches, groups, size) = rows(batch.mask), batch.rewards.shape
    picked = {
        f"{role}_logprobs": rows(batch.logprobs_of(name))
        for role, name in zip(ROLES, _POLICY_OF, strict=True)
    }
    extras = picked | {
        "logprobs": picked["current_logprobs"],
        "token_advantages": rows(advantages * batch.mask),
        "token_rewards": rows(batch.paid),
    }
    tables = dict.fromkeys(ROLES, np.broadcast_to(0.0, (*mask.shape, 1)))
    tokens = ids = np.zeros(mask.shape, dtype=int)
    if batch.tokens is not None:
        ids = extras["tokens"] = rows(batch.tokens)
    # Two ids that never occur follow the vocabulary.
    vocab = int(ids.max()) + 1 if batch.distributions is None else batch.distributions.shape[-1]
    spare = max(vocab, (batch.eos or 0) + 1)
    eos = spare + 1 if batch.eos is None else batch.eos
    pad = spare if own_pad else batch.eos or 0
    extras["token_ids"] = np.where(mask, ids, pad)
    if batch.distributions is not None:
        every = np.pad(rows(batch.distributions), [(0, 0)] * 3 + [(0, int(own_pad))], constant_values=NEVER)
        tables = {
            role: every[..., POLICIES.index(name), :] for role, name in zip(ROLES, _POLICY_OF, strict=True)
        }
        tokens = extras["token_ids"]
    for name in ("turns", "states", "observations"):
        if (array := getattr(batch, name, None)) is not None:
            extras[name] = rows(array)
    return Script(
        token_ids=tokens,
        lengths=rows(batch.lengths),
        mask=mask,
        tables=tables,
        rewards=rows(batch.rewards),
        advantages=rows(advantages[..., 0]),
        group_ids=np.arange(batches * groups).repeat(size),
        values=np.zeros(mask.shape) if batch.values is None else rows(batch.values),
        eos_id=eos,
        pad_id=pad,
        junk={"entropies": np.zeros(mask.shape)},
        extras=extras,
    )


def trial_script(size: int, seed: int) -> Script:
    """One group in which everything varies."""
    rng, shape, vocab = np.random.default_rng(seed), (1, 1, size, 5), 12
    lengths = 5 - np.arange(size) % 3
    mask, tokens = np.broadcast_to(np.arange(5) < lengths[:, None], shape), rng.integers(10, size=shape)
    tokens[0, 0, np.arange(size), lengths - 1] = vocab - 1
    # The policies are close enough that no clip takes away the whole gradient.
    tables = log_softmax(
        rng.normal(size=(*shape, 1, vocab))
        + 1e-4 * rng.normal(size=(*shape, 4, vocab)) * [[0], [1], [1], [3e3]]
    )
    picked = np.take_along_axis(tables, tokens[..., None, None], -1)[..., 0] * mask[..., None]
    rewards = rng.permutation(np.arange(size) % 2)[None, None].astype(float)
    batch = Batch(
        mask,
        rewards,
        logprobs=picked[..., 0],
        old_logprobs=picked[..., 1],
        sampler_logprobs=picked[..., 2],
        ref_logprobs=picked[..., 3],
        values=rng.random(shape) * mask,
        tokens=np.where(mask, tokens, -1),
        distributions=tables,
        eos=vocab - 1,
    )
    return script_of(batch, rewards[..., None] - rng.uniform(0.3, 0.7))


def variations(trial: Script, other: Script) -> Iterator[Script]:
    """With other rewards and staler samples, as a loss may learn from only some kinds of group."""
    yield from (trial, other)
    for rewards in (0 * trial.rewards, 0 * trial.rewards + 1, np.sin(np.arange(trial.rows))):
        stale = {f"{role}_logprobs": 1.3 * other.extras["logprobs"] for role in ("old", "sampler")}
        yield trial.but(rewards=rewards, extras={**trial.extras, **stale})
