"""A language is a layered graph of states: each token leads to a state one layer on, or ends the response."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import TooLargeError

END = -1
PAD = -1
MAX_EDGES = 25_000_000
MAX_RESPONSES = 400_000


@dataclass(frozen=True, eq=False, repr=False)
class Language:
    """The states a policy can tell apart, and how tokens move between them.

    A response starts in state 0 and ends with the token `eos`, or in the last layer.

    Attributes:
        next_state: (graph, state, token); END where the response ends. One graph serves all prompts, or
            there is one per prompt.
        layer_offsets: the states of position t are `layer_offsets[t]:layer_offsets[t + 1]`.
        eos: the token that ends a response early, if there is one.
    """

    next_state: Array
    layer_offsets: Array
    eos: int | None = None

    def __repr__(self) -> str:
        return f"Language(vocab={self.vocab}, length={self.length}, states={self.n_states}, eos={self.eos})"

    @property
    def vocab(self) -> int:
        return self.next_state.shape[2]

    @property
    def n_states(self) -> int:
        return self.next_state.shape[1]

    @property
    def length(self) -> int:
        """The longest response."""
        return len(self.layer_offsets) - 1

    @cached_property
    def layers(self) -> list[slice]:
        offsets = self.layer_offsets.tolist()
        return list(map(slice, offsets, offsets[1:]))

    @cached_property
    def positions(self) -> Array:
        """The position of each state, from 0."""
        return np.repeat(np.arange(self.length), np.diff(self.layer_offsets))

    @cached_property
    def endings(self) -> tuple[Array, Array]:
        """The states and the tokens of the edges that end a response."""
        states, tokens = np.nonzero(self.next_state[0] == END)
        return states, tokens

    @cached_property
    def ending_lengths(self) -> Array:
        return self.positions[self.endings[0]] + 1

    @property
    def n_nodes(self) -> int:
        return self.n_states + len(self.endings[0])

    @cached_property
    def successors(self) -> Array:
        """`next_state` with each END replaced by a node of its own, numbered after the states."""
        nodes = self.next_state.astype(np.int32)
        nodes[:, *self.endings] = np.arange(self.n_states, self.n_nodes)
        return nodes

    @cached_property
    def n_responses(self) -> int:
        """How many responses there are; 2**62 stands for any larger number."""
        content = self.vocab - (self.eos is not None)
        if self.length * math.log2(content) > 60:
            return 2**62
        early = sum(content**t for t in range(self.length)) if self.eos is not None else 0
        return content**self.length + early

    def responses(self, limit: int = MAX_RESPONSES) -> Array:
        """Every response as a row of tokens, padded with -1: those that end sooner first, then by token."""
        if self.n_responses > limit:
            raise TooLargeError(
                f"this language has more than {limit:,} responses, too many to list: "
                "use a shorter length or a smaller vocabulary"
            )
        return list_responses(self.vocab, self.length, self.eos)

    def show(self, response: Array) -> str:
        """A response as letters (a, b, c, ...), or as numbers past 26 tokens."""
        tokens = [int(token) for token in response if token != PAD]
        return "".join(chr(97 + t) for t in tokens) if self.vocab <= 26 else " ".join(map(str, tokens))


def list_responses(vocab: int, length: int, eos: int | None) -> Array:
    """Every response, in the order of a prefix tree's endings."""
    content = [token for token in range(vocab) if token != eos]
    prefixes, finished = np.full((1, length), PAD), []
    for position in range(length - 1):
        if eos is not None:
            finished.append(_extend(prefixes, position, [eos]))
        prefixes = _extend(prefixes, position, content)
    return np.concatenate([*finished, _extend(prefixes, length - 1, list(range(vocab)))])


def _extend(prefixes: Array, position: int, tokens: list[int]) -> Array:
    longer = np.repeat(prefixes, len(tokens), axis=0)
    longer[:, position] = np.tile(tokens, len(prefixes))
    return longer


def check_size(edges: float, fix: str) -> None:
    """Refuse a task of more than MAX_EDGES (prompt, state, token) entries."""
    if edges > MAX_EDGES:
        raise TooLargeError(f"this task would need more than {MAX_EDGES:,} logits, the limit: {fix}")


def prefix_tree(vocab: int, length: int, eos: int | None, n_prompts: int, instead: str) -> Language:
    """The language with one state per prefix. `instead` says what to use when that is too large."""
    content = vocab - (eos is not None)
    states = length if content == 1 else (content ** min(length, 64) - 1) // (content - 1)
    check_size(states * vocab * n_prompts, f"one state per prefix grows exponentially with length; {instead}")
    offsets = np.concatenate([[0], np.cumsum(content ** np.arange(length))])
    next_state = np.full((1, states, vocab), END, dtype=np.int32)
    tokens = [token for token in range(vocab) if token != eos]
    next_state[0][: offsets[-2], tokens] = np.arange(1, states).reshape(-1, content)
    return Language(next_state, offsets, eos)
