"""A user's finite-state machine as a task: any length, with rewards and chance along the way."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.language import Turns, check_size
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, flag
from rl4llm.tasks.calls import Checked, Reference, finite, outcomes
from rl4llm.tasks.custom import check_sizes
from rl4llm.tasks.unrolling import OVER, Branch, Rules, unroll

MAX_CALLS = 5_000_000
_FORM = "(state, reward), or a list of (chance, state, reward) or of (chance, state, reward, done)"


def finite_state_task(
    step: Callable[[int, int, Any, int], Any],
    *,
    start: Hashable = 0,
    vocab: int = 5,
    length: int = 32,
    prompts: int = 1,
    eos: int | None = None,
    reference: Callable[[int, int, Any], ArrayLike] | None = None,
    share_positions: bool = False,
    name: str = "finite-state",
) -> Task:
    """A task of any length, with one softmax per (position, state). `step` may be called on 5 million inputs.

    Rewards along the way keep GRPO and its kin exact where each state can be reached with at most 256
    different sums. Totals that differ by less than 1e-13 of their terms count as equal.

    Args:
        step: `step(prompt, position, state, token)` returns the next state (anything hashable) and the reward
            paid for that token. It must not be random. For chance it lists outcomes instead, each `(chance,
            state, reward)` or `(chance, state, reward, done)`; each token is then a turn, and the state is
            its observation.
        start: the state before the first token.
        vocab: the number of tokens.
        length: the most tokens in a response.
        prompts: how many there are. Functions get their number, from 0.
        eos: the token that ends a response, if any.
        reference: `reference(prompt, position, state)` returns the next token's probabilities, (vocab,). None
            is uniform.
        share_positions: one softmax per state, whatever the position.
        name: what tables call it.

    Returns:
        The `Task`.
    """
    check_sizes(vocab, length, prompts, eos)
    machine = _Machine(
        step, reference, start, vocab, length, prompts, eos, flag("share_positions", share_positions)
    )
    graph = unroll(machine)
    machine.step.confirm()
    observations, turns = graph.labels[..., 0], None
    if machine.lists_outcomes:
        positions = np.arange(length).repeat(np.diff(graph.offsets))
        opens = np.ones(len(positions), dtype=bool)
        turns = Turns(length, positions, opens, observations, tuple(machine.seen), graph.void)
    if not share_positions:
        return graph.task(name, Policy(machine.reference.logits(graph.probs)), eos, turns)
    probs = np.ones((prompts, max(map(len, machine.rows)), vocab))
    for (prompt, row), own in machine.shared.items():
        probs[prompt, row] = own
    rows = graph.common(graph.labels[..., 1]).astype(np.intp)
    return graph.task(name, Policy(machine.reference.logits(probs), rows), eos, turns)


class _Machine(Rules):
    def __init__(
        self,
        step: Callable[..., Any],
        reference: Callable[..., Any] | None,
        start: Hashable,
        vocab: int,
        length: int,
        prompts: int,
        eos: int | None,
        share_positions: bool,
    ) -> None:
        if not isinstance(start, Hashable):
            raise UsageError(
                f"start is an unhashable {type(start).__name__}: use a number, a string or a tuple"
            )
        self.step, self.reference = Checked("step", step, self._read), Reference(reference, vocab)
        self.start, self.vocab, self.length, self.prompts, self.eos = start, vocab, length, prompts, eos
        self.share_positions, self.lists_outcomes = share_positions, False
        self.seen: dict[Hashable, int] = {}
        # Under shared positions: each prompt's row for each state, and the reference of each (prompt, row).
        self.rows: list[dict[Hashable, int]] = [{} for _ in range(prompts)]
        self.shared: dict[tuple[int, int], Sequence[float]] = {}

    def _read(self, result: Any) -> tuple[tuple[float, Any, float, bool], ...]:
        if isinstance(result, tuple | list | np.ndarray) and len(result) == 2 and not _is_outcome(result[1]):
            return ((1.0, result[0], finite(result[1]), False),)
        self.lists_outcomes = True
        listed = outcomes(result, _FORM, (3, 4))
        return tuple((chance, after, finite(reward), any(done)) for chance, after, reward, *done in listed)

    def branches(self, prompt: int, position: int, state: Any, token: int) -> Sequence[Branch]:
        last, found = token == self.eos or position == self.length - 1, []
        for chance, after, reward, done in self.step(prompt, position, state, token):
            found.append((chance, OVER if last or done else after, reward, False))
            try:
                hash(found[-1][1])
            except TypeError as error:
                raise UsageError(
                    f"step{(prompt, position, state, token)} returned a state of {error}: "
                    "use a number, a string or a tuple"
                ) from None
        return found

    def probs(self, prompt: int, position: int, state: Any) -> Sequence[float]:
        probs = self.reference(prompt, position, state)
        if self.share_positions:
            first = self.shared.setdefault((prompt, self.kind(prompt, state)), probs)
            if first != probs and not np.allclose(first, probs, rtol=1e-12, atol=0):
                raise UsageError(
                    f"with shared positions a state has one softmax, but reference{prompt, position, state} "
                    "differs from an earlier position's: put what it needs of the position into the state"
                )
        return probs

    def labels(self, prompt: int, state: Any) -> tuple[int, ...]:
        return self.seen.setdefault(state, len(self.seen)), self.kind(prompt, state)

    def kind(self, prompt: int, state: Any) -> int:
        rows = self.rows[prompt]
        return rows.setdefault(state, len(rows)) if self.share_positions else 0

    def check_size(self, edges: int) -> None:
        if edges > MAX_CALLS:
            fix = "merge states that behave alike, or lower the length"
            check_size(edges, fix)
            raise TooLargeError(
                f"this task would call step on more than {MAX_CALLS:,} inputs, the limit: {fix}"
            )


def _is_outcome(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
