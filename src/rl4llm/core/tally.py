"""The same task on a graph that suits a sum over groups better.

`compact` joins the endings that no estimator can tell apart. `tallied` moves rewards along the way to the
end, by letting each state carry the sum so far. A state that can be reached with k different sums becomes k
states that share its softmax. The ending then fixes the total, which is what a sum over groups needs, at a
cost of k times the graph.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.language import END, Language
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.ties import slack, tied_totals

MAX_SUMS = 256
MAX_MOVES = 12_000_000


@dataclass(frozen=True, eq=False)
class Tally:
    """A task that pays only at the end, and the original of each of its states."""

    task: Task
    origins: Array

    def policy(self, policy: Policy) -> Policy:
        """A policy of the original task, on this one's states and with the same parameters."""
        return _spread(policy, self.origins)


_known: WeakKeyDictionary[Task, Tally | None] = WeakKeyDictionary()


def tallied(task: Task) -> Tally | None:
    """A task with rewards along the way as one without; None if their sums take too many values."""
    if task not in _known:
        _known[task] = _tally(task)
    return _known[task]


_compacted: WeakKeyDictionary[Task, Task] = WeakKeyDictionary()


def compact(task: Task) -> Task:
    """The task with one ending for all that have the same length and rewards, if it pays only there."""
    language, unshifted = task.language, task.unshifted or task
    more = (task.edge_rewards, task.chances, task.parts, language.turns, language.joined)
    if len(language.next_state) > 1 or any(each is not None for each in more):
        return task
    if task not in _compacted:
        ended = language.endings[1] == language.eos
        keys = np.vstack([task.outcomes[..., 0], unshifted.outcomes[..., 0], ended, language.ending_lengths])
        order = np.lexsort(keys)
        new = np.append(True, np.diff(keys[:, order]).any(0))
        joined = np.empty(len(order), dtype=np.intp)
        joined[order] = new.cumsum() - 1
        language = replace(language, joined=joined)
        own, before = (
            replace(each, language=language, outcomes=each.outcomes.take(order[new], axis=1), gold=None)
            for each in (task, unshifted)
        )
        _compacted[task] = replace(own, unshifted=task.unshifted and before)
    return _compacted[task]


def _spread(policy: Policy, origins: Array) -> Policy:
    if len(origins) == policy.probs.shape[1]:
        return policy
    rows = origins if policy.rows is None else policy.rows[origins]
    spread = Policy(policy.params, rows, None if policy.base is None else policy.base.take(origins, axis=1))
    vars(spread).update(
        logprobs=policy.logprobs.take(origins, axis=1), probs=policy.probs.take(origins, axis=1)
    )
    return spread


def _tally(task: Task) -> Tally | None:
    language, rewards = task.language, task.edge_rewards
    assert rewards is not None
    graphs = np.broadcast_to(language.next_state, rewards.shape)
    # A layer's originals and, per (prompt, state): the sum so far, the summed sizes of its terms, and 1 if
    # the prompt can be there.
    origins, carried = np.zeros(1, dtype=np.intp), np.zeros((3, task.n_prompts, 1))
    carried[2] = 1.0
    layers, offsets = [], [0]
    for following in [*language.layers[1:], None]:
        links = graphs.take(origins, axis=1)
        layers.append((origins, carried, links))
        offsets.append(offsets[-1] + len(origins))
        if following is None:
            break
        prompts, states, moves = np.nonzero((links >= 0) & (carried[2, ..., None] > 0))
        paid, targets = (
            rewards[prompts, origins[states], moves],
            links[prompts, states, moves] - following.start,
        )
        sums, sizes = carried[0, prompts, states] + paid, carried[1, prompts, states] + np.abs(paid)
        copies = _rank(targets * task.n_prompts + prompts, sums, sizes)
        widths = np.ones(following.stop - following.start, dtype=np.intp)
        np.maximum.at(widths, targets, copies + 1)
        if widths.max() > MAX_SUMS or (offsets[-1] + widths.sum()) * rewards[:, 0].size > MAX_MOVES:
            return None
        places = (widths.cumsum() - widths)[targets] + copies
        links[links >= 0] = offsets[-1]
        links[prompts, states, moves] = offsets[-1] + places
        origins = np.arange(following.start, following.stop).repeat(widths)
        carried = np.zeros((3, task.n_prompts, len(origins)))
        carried[:, prompts, places] = sums, sizes, np.ones(len(sums))
    origins, carried, links = (
        np.concatenate(each, axis) for each, axis in zip(zip(*layers, strict=True), (0, 2, 1), strict=True)
    )
    return _paid_at_the_end(task, _language(language, origins, links, offsets), origins, carried)


def _rank(cells: Array, sums: Array, sizes: Array) -> Array:
    """The place of each sum among the different ones of its cell."""
    order = np.lexsort((sums, cells))
    room = slack(sizes[order])
    new_cell = np.diff(cells[order], prepend=-1) != 0
    counted = (new_cell | (np.diff(sums[order], prepend=0.0) > room + np.roll(room, 1))).cumsum()
    ranks = np.empty(len(order), dtype=np.intp)
    ranks[order] = counted - np.maximum.accumulate(counted * new_cell)
    return ranks


def _language(language: Language, origins: Array, links: Array, offsets: list[int]) -> Language:
    turns, chances = language.turns, language.chances
    if turns is not None:
        turns = replace(
            turns,
            numbers=turns.numbers[origins],
            opens=turns.opens[origins],
            observations=turns.observations.take(origins, axis=1),
            void=turns.void.take(origins, axis=1),
        )
    chances = None if chances is None else chances.take(origins, axis=1)
    return replace(language, next_state=links, layer_offsets=np.array(offsets), chances=chances, turns=turns)


def _paid_at_the_end(task: Task, language: Language, origins: Array, carried: Array) -> Tally:
    assert task.edge_rewards is not None
    states, moves = language.ending_moves
    prompts = np.arange(task.n_prompts)[:, None]
    # An ending that a prompt cannot reach copies one that it can, and so adds no value of its own.
    real = (carried[2][:, states] > 0) & (language.next_state[:, states, moves] == END)
    shown = np.where(real, np.arange(len(states)), real.argmax(-1)[:, None])
    states, moves = states[shown], moves[shown]
    successors = task.language.successors
    endings = successors[prompts % len(successors), origins[states], moves] - task.language.n_states
    paid, final = task.edge_rewards[prompts, origins[states], moves], task.outcomes[prompts, endings]
    sums, sizes = carried[0, prompts, states] + paid, carried[1, prompts, states] + np.abs(paid)
    flat = (
        np.broadcast_to(each, final.shape).reshape(len(final), -1)
        for each in (sums[..., None], sizes[..., None], final)
    )
    moved = Task(
        task.name,
        language,
        _spread(task.reference, origins),
        tied_totals(*flat).reshape(final.shape),
        None if task.chances is None else task.chances[prompts, endings],
        parts=None if task.parts is None else task.parts[prompts, endings],
        frequencies=task.frequencies,
    )
    return Tally(moved, origins)
