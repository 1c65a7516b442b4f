"""A user's own tasks: any reward of the tokens, or a finite-state machine with rewards along the way."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.arrays import LOG_ZERO, Array
from rl4llm.core.language import END, MAX_RESPONSES, PAD, Language, check_size, prefix_tree
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.usercode import describe
from rl4llm.errors import TooLargeError, UsageError, whole
from rl4llm.toy_language import MAX_PROMPTS, content_tokens

MAX_CALLS = 5_000_000
Tokens = tuple[int, ...]


def custom_task(
    reward: Callable[[int, Tokens], ArrayLike],
    *,
    vocab: int = 5,
    length: int = 4,
    prompts: int = 1,
    eos: int | None = None,
    reference: Callable[[int, Tokens], ArrayLike] | Policy | Array | None = None,
    name: str = "custom",
) -> Task:
    """A task with one softmax per prefix and any reward.

    Args:
        reward: `reward(prompt, tokens)` returns a number, or several that are summed and that an
            estimator may see as `reward_parts`. The tokens include the end token. It must not be random.
        eos: the token that ends a response, if any.
        reference: `reference(prompt, prefix)` returns the next token's probabilities. It may instead be a
            policy or logits of shape (prompt, state, token). None is uniform.
    """
    _check_sizes(vocab, length, prompts, eos)
    language = prefix_tree(vocab, length, eos, prompts, "use finite_state_task for long responses")
    responses = [tuple(t for t in row if t != PAD) for row in language.responses(MAX_RESPONSES).tolist()]
    scores = [_numbers("reward", reward, x, tokens) for x in range(prompts) for tokens in responses]
    if len({score.shape for score in scores}) > 1 or scores[0].ndim > 1 or not scores[0].size:
        raise UsageError("reward must return one number, or the same count of numbers for every response")
    parts = np.reshape(scores, (prompts, len(responses), 1, -1))
    if callable(reference):
        prefixes: list[Tokens] = [()]
        for parent in range(language.layer_offsets[-2]):
            prefixes += [(*prefixes[parent], token) for token in range(vocab) if token != eos]
        reference = np.array(
            [[_logprobs(reference, vocab, x, prefix) for prefix in prefixes] for x in range(prompts)]
        )
    uniform = Policy(np.zeros((prompts, language.n_states, vocab)))
    outcomes = parts.sum(-1)
    policy = Task(name, language, uniform, outcomes).policy(reference)
    return Task(name, language, policy, outcomes, parts=parts if parts.shape[-1] > 1 else None)


def finite_state_task(
    step: Callable[[int, int, Any, int], tuple[Hashable, float]],
    *,
    start: Hashable = 0,
    vocab: int = 5,
    length: int = 32,
    prompts: int = 1,
    eos: int | None = None,
    reference: Callable[[int, int, Any], ArrayLike] | None = None,
    name: str = "finite-state",
) -> Task:
    """A task of any length, with one softmax per (position, state).

    Args:
        step: `step(prompt, position, state, token)` returns the next state (anything hashable) and the
            reward paid for that token. A response ends with `eos`, or at position `length - 1`.
        start: the state before the first token.
        reference: `reference(prompt, position, state)` returns the next token's probabilities. None is
            uniform.
    """
    _check_sizes(vocab, length, prompts, eos)
    _check_calls(length * vocab * prompts)
    states: list[list[Hashable]] = [[start] for _ in range(prompts)]
    offsets, links, paid, logits = [0], [], [], []
    for position in range(length):
        width = max(map(len, states))
        offsets.append(offsets[-1] + width)
        _check_calls(offsets[-1] * vocab * prompts)
        # A prompt with fewer states is padded with copies of its first, which nothing leads to.
        states = [own + own[:1] * (width - len(own)) for own in states]
        logits.append(
            [
                [_logprobs(reference, vocab, x, position, state) for state in own]
                for x, own in enumerate(states)
            ]
        )
        ending = [token == eos or position == length - 1 for token in range(vocab)]
        layers = [_advance(step, x, position, own, ending) for x, own in enumerate(states)]
        targets = np.array([layer[0] for layer in layers])
        links.append(np.where(targets == END, END, targets + offsets[-1]))
        paid.append([layer[1] for layer in layers])
        states = [layer[2] for layer in layers]
    language = Language(np.concatenate(links, axis=1).astype(np.int32), np.array(offsets), eos)
    rewards: Array = np.concatenate(paid, axis=1)
    outcomes = rewards[:, *language.endings][..., None]
    rewards[:, *language.endings] = 0.0
    return Task(name, language, Policy(np.concatenate(logits, axis=1)), outcomes).paying(rewards)


def _advance(
    step: Callable[..., Any], prompt: int, position: int, states: list[Hashable], ending: list[bool]
) -> tuple[Array, Array, list[Hashable]]:
    """One layer's links and rewards, and the states of the next."""
    found: dict[Hashable, int] = {}

    def move(state: Hashable, token: int) -> tuple[int, float]:
        after, reward = step(prompt, position, state, token)
        return END if ending[token] else found.setdefault(after, len(found)), float(reward)

    moves = np.array(
        [
            [
                _numbers("step", move, state, token, shown=(prompt, position), source=step)
                for token in range(len(ending))
            ]
            for state in states
        ]
    )
    return moves[..., 0].astype(int), moves[..., 1], list(found)


def _check_sizes(vocab: int, length: int, prompts: int, eos: int | None) -> None:
    content_tokens(vocab, length, eos=eos is not None)
    whole("prompts", prompts, 1, MAX_PROMPTS)
    if eos is not None:
        whole("eos", eos, 0, vocab - 1)


def _check_calls(edges: int) -> None:
    fix = "merge states that behave alike, or lower the length"
    check_size(edges, fix)
    if edges > MAX_CALLS:
        raise TooLargeError(f"this task would call step more than {MAX_CALLS:,} times, the limit: {fix}")


def _numbers(
    role: str, function: Callable[..., Any], *args: Any, shown: tuple[Any, ...] = (), source: Any = None
) -> Array:
    """What a user's function returns, as finite floats."""
    try:
        result = np.asarray(function(*args), dtype=float)
    except Exception as error:
        code = getattr(source or function, "__code__", None)
        raise UsageError(
            f"{role}{(*shown, *args)} failed: {describe(error, code and code.co_filename)}"
        ) from error
    if not np.isfinite(result).all():
        raise UsageError(f"{role}{(*shown, *args)} returned None, NaN or infinity: return finite numbers")
    return result


def _logprobs(reference: Callable[..., Any] | None, vocab: int, *args: Any) -> Array:
    if reference is None:
        return np.zeros(vocab)
    probs = _numbers("reference", reference, *args)
    if probs.shape != (vocab,) or (probs < 0).any() or abs(probs.sum() - 1) > 1e-6:
        raise UsageError(
            f"reference{args} must return {vocab} probabilities that sum to 1, not {probs.tolist()}"
        )
    return np.log(probs, out=np.full(vocab, LOG_ZERO), where=probs > 0)
