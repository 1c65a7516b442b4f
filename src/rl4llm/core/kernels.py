"""Compiled twins of the passes, for long languages. Each fills its last argument in place.

Where only the result is wanted, one prompt's node values are kept at a time, so that they stay in the cache.
Links are cast to unsigned, which spares every lookup the check for a negative index.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from rl4llm.core.arrays import Array

Tokens: TypeAlias = tuple[int, ...] | Array


def tokens_of(vocab: int) -> Tokens:
    """Only its length is used. A tuple's is known when compiling, so loops over a few tokens are unrolled."""
    return tuple(range(vocab)) if vocab <= 8 else np.arange(vocab)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the result on disk wherever Numba finds a writable folder."""
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:
        return numba.njit(nogil=True, error_model="numpy")(function)


@compiled
def _copy(source: Array, target: Array) -> None:
    """Numba takes seconds to compile an assignment to a slice."""
    for index in range(len(source)):
        target[index] = source[index]


@compiled
def backward(tokens: Tokens, successors: Array, weights: Array, nodes: Array) -> None:
    for prompt in range(len(nodes)):
        links, weight, value = successors[prompt % len(successors)], weights[prompt], nodes[prompt]
        for state in range(len(links) - 1, -1, -1):
            total = value[state]
            for token in range(len(tokens)):
                total += weight[state, token] * value[np.uint32(links[state, token])]
            value[state] = total


@compiled
def forward(tokens: Tokens, successors: Array, weights: Array, source: Array | None, nodes: Array) -> None:
    for prompt in range(len(nodes)):
        links, weight, value = successors[prompt % len(successors)], weights[prompt], nodes[prompt]
        for state in range(len(links)):
            here = value[state]
            for token in range(len(tokens)):
                arriving = here * weight[state, token]
                if source is not None:
                    arriving += source[prompt, state, token]
                value[np.uint32(links[state, token])] += arriving


@compiled
def gradient(
    tokens: Tokens, successors: Array, probs: Array, reach: Array, terminal: Array, result: Array
) -> None:
    value = np.empty(reach.shape[1])
    for prompt in range(len(probs)):
        links, prob, out = successors[prompt % len(successors)], probs[prompt], result[prompt]
        _copy(terminal[prompt], value[len(links) :])
        for state in range(len(links) - 1, -1, -1):
            total, top = 0.0, 0
            for token in range(len(tokens)):
                total += prob[state, token] * value[np.uint32(links[state, token])]
                top += token * (prob[state, token] > 0.5)
            value[state] = total
            chance, others = reach[prompt, state], 0.0
            for token in range(len(tokens)):
                gain = value[np.uint32(links[state, token])] - total
                term = chance * prob[state, token] * gain * (token != top)
                out[state, token] = term
                others += term
            out[state, top] = -others


@compiled
def score_energy(tokens: Tokens, successors: Array, probs: Array, reach: Array, endings: Array) -> None:
    for prompt in range(len(probs)):
        links, prob, value = successors[prompt % len(successors)], probs[prompt], np.zeros(reach.shape[1])
        for state in range(len(links)):
            squares, rest, rest_squares = 0.0, 0.0, 0.0
            for token in range(len(tokens)):
                p = prob[state, token]
                squares += p * p
                small = p * (p <= 0.5)
                rest += small
                rest_squares += small * small
            here, chance = value[state], reach[prompt, state]
            for token in range(len(tokens)):
                p = prob[state, token]
                norm = rest * rest + rest_squares if p > 0.5 else 1 - 2 * p + squares
                value[np.uint32(links[state, token])] += p * (here + chance * norm)
        _copy(value[len(links) :], endings[prompt])


@compiled
def derivative(
    tokens: Tokens, successors: Array, probs: Array, reach: Array, direction: Array, endings: Array
) -> None:
    for prompt in range(len(probs)):
        links, prob, value = successors[prompt % len(successors)], probs[prompt], np.zeros(reach.shape[1])
        move = direction[prompt]
        for state in range(len(links)):
            mean = 0.0
            for token in range(len(tokens)):
                mean += prob[state, token] * move[state, token]
            here, chance = value[state], reach[prompt, state]
            for token in range(len(tokens)):
                value[np.uint32(links[state, token])] += prob[state, token] * (
                    here + chance * (move[state, token] - mean)
                )
        _copy(value[len(links) :], endings[prompt])
