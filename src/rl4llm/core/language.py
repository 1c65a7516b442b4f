"""A language is a layered graph of states: each token leads to a state one layer on, or ends the response."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array, row_sums, thresholds
from rl4llm.errors import TooLargeError, UsageError

END = -1
UNUSED = -2
PAD = -1
MAX_EDGES = 25_000_000
MAX_RESPONSES = 400_000


@dataclass(frozen=True, eq=False)
class Turns:
    """How an episode's tokens fall into turns: a message of the policy's, then the environment's reply.

    Attributes:
        count: the most turns that an episode can have.
        numbers: the turn of each state, from 0.
        opens: whether each state is the first of its turn.
        observations: what the policy saw last, (prompt, state), as an index into `seen`.
        seen: None for the prompt, then the replies; or a finite-state task's states.
        void: the moves that end a turn with neither a reply nor `done`, (prompt, state, move).
    """

    count: int
    numbers: Array
    opens: Array
    observations: Array
    seen: tuple[Hashable, ...]
    void: Array


@dataclass(frozen=True, eq=False, repr=False)
class Language:
    """The states a policy can tell apart, and how tokens and chance move between them.

    A response starts in state 0. Without turns it ends with the token `eos`, or in the last layer. With
    them it is an episode, of which only the policy's tokens count, and the environment says where it ends.
    The environment has no state and no logits of its own, so nothing done to a policy can change its chances.

    Attributes:
        next_state: (graph, state, move), with move = token·branches + branch. END where the response ends,
            and UNUSED on a move that is never made. One graph serves all prompts, or there is one per prompt.
        layer_offsets: the states of position t are `layer_offsets[t]:layer_offsets[t + 1]`.
        eos: the token that ends a response early, if there is one.
        branches: the most outcomes that a token has.
        chances: of each move given its token, (prompt, state, move); None if there is one branch.
        joined: the ending that each move ending a response leads to, where some share one; see
            `tally.compact`.
    """

    next_state: Array
    layer_offsets: Array
    eos: int | None = None
    branches: int = 1
    chances: Array | None = None
    turns: Turns | None = None
    joined: Array | None = None

    def __repr__(self) -> str:
        last = f"eos={self.eos}" if self.turns is None else f"turns={self.turns.count}"
        return f"Language(vocab={self.vocab}, length={self.length}, states={self.n_states}, {last})"

    @property
    def vocab(self) -> int:
        return self.next_state.shape[2] // self.branches

    @property
    def episodic(self) -> bool:
        """Whether the environment takes part, so that a row of tokens does not say what happened."""
        return self.turns is not None and (self.turns.count > 1 or self.branches > 1)

    def per_move(self, values: Array) -> Array:
        """A per-edge array repeated for each branch. One that is per move or per state stays as it is."""
        if self.branches == 1 or np.shape(values)[-1:] != (self.vocab,):
            return values
        return values.repeat(self.branches, axis=-1)

    def with_chances(self, values: Array) -> Array:
        """A per-edge or per-move array times each move's chance."""
        return values if self.chances is None else self.per_move(values) * self.chances

    def per_edge(self, values: Array) -> Array:
        """The mean of a per-move array over each token's branches."""
        if self.chances is None:
            return values
        weighted = np.where(self.chances > 0, self.with_chances(values), 0.0)
        return row_sums(weighted.reshape(*weighted.shape[:2], self.vocab, self.branches))

    @cached_property
    def thresholds(self) -> Array:
        """Those that turn a uniform draw into a branch, (branch − 1, flattened edge)."""
        assert self.chances is not None
        return np.ascontiguousarray(thresholds(self.chances.reshape(-1, self.branches)).T)

    @cached_property
    def log_chances(self) -> Array | float:
        with np.errstate(divide="ignore"):
            return 0.0 if self.chances is None else np.log(self.chances)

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
    def openers(self) -> Array:
        """The state in which each state's turn opened, (graph, state). 0 for one that is never reached."""
        if self.turns is None or self.turns.opens.all():
            return np.arange(self.n_states)[None] * (self.turns is not None)
        openers = np.full(self.next_state.shape[:2], -1)
        openers[:, 0] = 0
        for layer in self.layers:
            links = self.next_state[:, layer]
            graphs, states, moves = np.nonzero((links >= 0) & (openers[:, layer, None] >= 0))
            after = links[graphs, states, moves]
            openers[graphs, after] = np.where(
                self.turns.opens[after], after, openers[:, layer][graphs, states]
            )
        return openers.clip(0)

    @cached_property
    def ending_moves(self) -> tuple[Array, Array]:
        """The states and the moves that end a response, for some prompt. Of those `joined`, the first."""
        graphs = self.next_state if self.episodic else self.next_state[:1]
        states, moves = np.nonzero((graphs == END).any(0))
        firsts = slice(None) if self.joined is None else np.unique(self.joined, return_index=True)[1]
        return states[firsts], moves[firsts]

    @cached_property
    def endings(self) -> tuple[Array, Array]:
        """The state and the token of each ending."""
        states, moves = self.ending_moves
        return states, moves if self.branches == 1 else moves // self.branches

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
        if self.joined is not None:
            nodes[nodes == END] = self.n_states + self.joined
            return nodes
        links = nodes[:, *self.ending_moves]
        nodes[:, *self.ending_moves] = np.where(links == END, np.arange(self.n_states, self.n_nodes), links)
        if self.episodic:
            nodes[nodes == UNUSED] = self.n_states
        return nodes

    @cached_property
    def n_responses(self) -> int:
        """How many responses there are; 2**62 stands for any larger number."""
        if self.episodic:
            return self._n_episodes()
        content = self.vocab - (self.eos is not None)
        if self.length * math.log2(content) > 60:
            return 2**62
        early = sum(content**t for t in range(self.length)) if self.eos is not None else 0
        return content**self.length + early

    def _n_episodes(self) -> int:
        """Of each length, as many as the prompt with the most has: that is how they are listed."""
        ways, total = np.zeros((len(self.next_state), self.n_states)), 0
        ways[:, 0] = 1.0
        for layer in self.layers:
            links = self.next_state[:, layer]
            total += int((ways[:, layer] * (links == END).sum(-1)).sum(-1).max())
            prompts, states, moves = np.nonzero(links >= 0)
            np.add.at(ways, (prompts, links[prompts, states, moves]), ways[:, layer][prompts, states])
            if max(total, ways[:, layer].max()) > 2**52:
                return 2**62
        return total

    def check_listable(self, limit: int) -> None:
        if self.n_responses > limit:
            raise TooLargeError(
                f"this language has more than {limit:,} responses, too many to list: "
                "use a shorter length or a smaller vocabulary"
            )

    def check_plain(self) -> None:
        """Refuse to take rows of tokens for whole responses where the environment takes part."""
        if self.episodic:
            raise UsageError(
                "an episode is more than the policy's tokens, so this task has no plain list of responses: "
                "use the functions that take a policy, such as rl4llm.metrics and optimal_policy"
            )

    def responses(self, limit: int = MAX_RESPONSES) -> Array:
        """Every response as a row of tokens, padded with -1: those that end sooner first, then by token."""
        self.check_plain()
        self.check_listable(limit)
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
