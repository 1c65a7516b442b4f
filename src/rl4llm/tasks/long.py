"""Finite-state tasks whose size grows linearly with length.

In `chain` only the last dozen tokens matter; in `steps` every token does. A conclusion about length
needs both.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rl4llm.core.arrays import Array, log_softmax
from rl4llm.core.language import END, Language, check_size
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import whole
from rl4llm.toy_language import DEFAULT_TARGETS, EOS_TARGETS, checked_targets, content_tokens, markov_chain

_SMALLER = "lower --length or --vocab, or give fewer --targets"


def chain(
    *,
    vocab: int = 5,
    length: int = 256,
    targets: Sequence[int] | None = None,
    seed: int = 1,
    concentration: float = 0.3,
    share_positions: bool = False,
) -> Task:
    """The default task's reward, for a policy that sees the position, the previous token and the sum."""
    goals = checked_targets(targets, DEFAULT_TARGETS, content_tokens(vocab, length, eos=False))
    return _chain("chain", vocab, vocab, length, goals, seed, concentration, share_positions)


def chain_eos(
    *,
    vocab: int = 5,
    length: int = 256,
    targets: Sequence[int] | None = None,
    seed: int = 4,
    concentration: float = 0.6,
    share_positions: bool = False,
) -> Task:
    """The eos task's reward on the chain's states. A response ends at each position with chance 2/length."""
    content = content_tokens(vocab, length, eos=True)
    goals = checked_targets(targets, EOS_TARGETS, content)
    return _chain("chain-eos", vocab, content, length, goals, seed, concentration, share_positions)


def _chain(
    name: str,
    vocab: int,
    content: int,
    length: int,
    goals: Array,
    seed: int,
    concentration: float,
    shared: bool,
) -> Task:
    states = 1 + content * (length > 1) + content**2 * max(length - 2, 0)
    check_size(states * vocab * len(goals), _SMALLER)
    language, previous, total = _chain_graph(vocab, content, length)
    rng = np.random.default_rng(whole("--task-seed", seed, 0))
    rows = np.empty((len(goals), content + 1, vocab))
    for row in rows:
        first, transitions = markov_chain(rng, content, concentration)
        hazard = min(0.5, 2 / length) if content < vocab else 0.0
        row[:, :content] = (1 - hazard) * (0.9 * np.vstack([transitions, first]) + 0.1 / content)
        row[:, content:] = hazard
    state, token = language.endings
    right = ((total[state] + token) % content == goals[:, None]) & ((state > 0) | (token < content))
    logprobs = log_softmax(np.log(rows)).take(previous, axis=1)
    reference = (
        Policy.sharing(logprobs, previous * content + total) if shared else Policy.from_logprobs(logprobs)
    )
    return Task(name, language, reference, right[..., None].astype(float))


def _chain_graph(vocab: int, content: int, length: int) -> tuple[Language, Array, Array]:
    """The language, with each state's previous token (`content` at the start) and running sum."""
    tokens, repeats = np.arange(content), max(length - 2, 0)
    sizes = np.concatenate([[1, content], np.full(repeats, content**2)])[:length]
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    previous = np.concatenate([[content], tokens, np.tile(tokens.repeat(content), repeats)])[: offsets[-1]]
    total = np.concatenate([[0], tokens, np.tile(tokens, content * repeats)])[: offsets[-1]]
    next_state = np.full((1, offsets[-1], vocab), END, dtype=np.int32)
    inner = offsets[-2]
    within = tokens * content + (total[:inner, None] + tokens) % content
    within[:1] = tokens
    next_state[0, :inner, :content] = offsets[1:-1].repeat(sizes[:-1])[:, None] + within
    return Language(next_state, offsets, content if content < vocab else None), previous, total


def steps(
    *, vocab: int = 5, length: int = 32, targets: Sequence[int] | None = None, share_positions: bool = False
) -> Task:
    """Right only if every token is. Pass rates are 1/2, 1/4, ... at any length.

    With `share_positions` the policy sees which token is due in place of the position.
    """
    return _steps(vocab, length, targets, share_positions)[0]


def steps_dense(
    *, vocab: int = 5, length: int = 32, targets: Sequence[int] | None = None, share_positions: bool = False
) -> Task:
    """`steps`, paying 1/length for each right token as it is written."""
    task, right = _steps(vocab, length, targets, share_positions)
    return replace(
        task, name="steps-dense", outcomes=np.zeros_like(task.outcomes), edge_rewards=right / length
    )


def _steps(vocab: int, length: int, targets: Sequence[int] | None, shared: bool) -> tuple[Task, Array]:
    """The sparse task, and which edges write the right token."""
    goals = checked_targets(targets, DEFAULT_TARGETS, content_tokens(vocab, length, eos=False))
    check_size((2 * length - 1) * vocab * len(goals), _SMALLER)
    # After the start, position t has state 2t − 1 (all right so far) and state 2t (not).
    state = np.arange(2 * length - 1)
    position, flawless = (state + 1) // 2, (state % 2 == 1) | (state == 0)
    right = (goals[:, None, None] + position[:, None]) % vocab == np.arange(vocab)
    stays = right & flawless[:, None]
    next_state = np.where(position[:, None] < length - 1, 2 * position[:, None] + 2 - stays, END)
    language = Language(next_state.astype(np.int32), np.concatenate([[0], 2 * np.arange(length) + 1]))
    log_right = -np.log(2) * (np.arange(len(goals))[:, None, None] + 1) / length
    logprobs = np.where(right, log_right, np.log(-np.expm1(log_right) / (vocab - 1)))
    outcomes = stays[:, *language.endings][..., None].astype(float)
    reference = (
        Policy.sharing(logprobs, 2 * (position % vocab) + flawless)
        if shared
        else Policy.from_logprobs(logprobs)
    )
    return Task("steps", language, reference, outcomes), right
