"""Concrete responses: drawing them, listing them, scoring them, and the gradient of their likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, thresholds
from rl4llm.core.draws import pick, points
from rl4llm.core.language import END, MAX_RESPONSES, PAD, UNUSED, Language
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.ties import tied_totals
from rl4llm.errors import UsageError

# The outcome of a listed episode that only fills up its prompt's row, and has no chance.
FILLER = -1


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Responses with the path each took. `prompts`, `endings` and `outcomes` have any one shape.

    `edges` and `mask` add a position axis to it. An edge is an index into a flattened (prompt, state,
    token) table, and means nothing where the mask is off. The positions are the policy's tokens alone;
    `branches` says what the environment did after each, and is None where it has no choice.
    """

    task: Task
    prompts: Array
    edges: Array
    mask: Array
    endings: Array
    outcomes: Array
    branches: Array | None = None

    @property
    def fields(self) -> tuple[Array, ...]:
        """The arrays, in the order in which they are given."""
        fields = (self.prompts, self.edges, self.mask, self.endings, self.outcomes)
        return fields if self.branches is None else (*fields, self.branches)

    def __getitem__(self, index: Array | int | slice | tuple[Array | int | slice | None, ...]) -> "Rollouts":
        """Select along the leading axes."""
        return Rollouts(self.task, *(field[index] for field in self.fields))

    @property
    def responses(self) -> Array:
        """The tokens, padded with -1."""
        return np.where(self.mask, self.edges % self.task.language.vocab, PAD)

    @property
    def lengths(self) -> Array:
        return self.task.language.ending_lengths[self.endings]

    @property
    def states(self) -> Array:
        """The state in which each token was written, padded with -1."""
        language = self.task.language
        return np.where(self.mask, self.edges // language.vocab % language.n_states, PAD)

    @property
    def turns(self) -> Array:
        """The turn of each token, from 0 and padded with -1."""
        turns = self.task.language.turns
        return np.where(self.mask, 0 if turns is None else turns.numbers[self.states], PAD)

    @property
    def observations(self) -> Array:
        """A number for what the policy saw last, the same wherever it saw the same; padded with -1."""
        turns = self.task.language.turns
        return np.where(self.mask, 0 if turns is None else self.gather(turns.observations), PAD).astype(
            np.intp
        )

    @property
    def void(self) -> Array:
        """True on the last token of a turn that got neither a reply nor `done`."""
        turns = self.task.language.turns
        return np.zeros(self.mask.shape, dtype=bool) if turns is None else self.gather(turns.void) > 0

    @property
    def moves(self) -> Array:
        """As `edges`, into a (prompt, state, move) table."""
        return (
            self.edges if self.branches is None else self.edges * self.task.language.branches + self.branches
        )

    def gather(self, table: Array) -> Array:
        """A per-move, per-edge or per-state table at each token, and 0 after the end."""
        vocab = self.task.language.vocab
        index = (
            self.edges // vocab if table.ndim < 3 else self.edges if table.shape[2] == vocab else self.moves
        )
        return np.where(self.mask, np.ravel(table).take(index), 0.0)

    def scatter(self, weights: Array) -> PerEdge:
        """The sum of per-token weights on each edge."""
        shape = (self.task.n_prompts, self.task.language.n_states, self.task.language.vocab)
        weights = np.where(self.mask, weights, 0.0)
        return np.bincount(self.edges.ravel(), weights.ravel(), np.prod(shape)).reshape(shape)

    def at_end(self, table: Array) -> Array:
        """A (prompt, ending, outcome, ...) table at each response's end."""
        return table[self.prompts, self.endings, self.outcomes]

    @cached_property
    def rewards(self) -> Array:
        """Totals along the last axis that differ by rounding alone are made equal."""
        final = self.at_end(self.task.outcomes)
        if self.task.edge_rewards is None:
            return final
        along = self.gather(self.task.edge_rewards)
        return tied_totals(along.sum(-1), np.abs(along).sum(-1), final)

    @property
    def paid(self) -> Array:
        """The reward at each token. What a reply pays is on the token before it."""
        last = np.arange(self.task.language.length) == self.lengths[..., None] - 1
        final = last * self.at_end(self.task.outcomes)[..., None]
        return final if self.task.edge_rewards is None else self.gather(self.task.edge_rewards) + final

    @property
    def log_chances(self) -> Array | float:
        """The log of the chance that the environment did as it did along the way."""
        language = self.task.language
        if not language.episodic:
            return 0.0
        logs = 0.0 if language.chances is None else self.gather(np.asarray(language.log_chances)).sum(-1)
        return np.where(self.outcomes == FILLER, LOG_ZERO, logs)

    def probs(self, policy: Policy) -> Array:
        """The chance of each response together with all that the environment did."""
        chances = 1.0 if self.task.chances is None else self.at_end(self.task.chances)
        return chances * np.exp(self.gather(policy.logprobs).sum(-1) + self.log_chances)


def _walk(
    task: Task,
    prompts: Array,
    tokens: Array,
    choose: Callable[[Array, Array], Array] | None = None,
    luck: Array | None = None,
) -> Rollouts:
    """The paths of given tokens, or of those that `choose(flat states, uniform draws)` makes of them.

    `luck` holds the uniform draws that choose the branches.
    """
    language = task.language
    states, vocab = language.n_states, language.vocab
    successors = language.successors.ravel()
    first_state = prompts * states
    first_link = prompts % len(language.successors) * states
    nodes = np.zeros(prompts.shape, dtype=np.intp)
    edges = np.empty((language.length, *prompts.shape), dtype=np.intp)
    branches = None if luck is None else np.empty(luck.shape, dtype=np.intp)
    for position in range(language.length):
        alive = nodes < states
        state = nodes * alive
        token = tokens[..., position]
        if choose is not None:
            token = choose(first_state + state, token)
        edges[position] = (first_state + state) * vocab + token
        move = (first_link + state) * vocab + token
        if luck is not None and branches is not None:
            branches[..., position] = (language.thresholds.take(move, axis=1) <= luck[..., position]).sum(0)
            move = move * language.branches + branches[..., position]
        nodes = np.where(alive, successors.take(move), nodes)
    endings = nodes - states
    mask = np.arange(language.length) < language.ending_lengths[endings][..., None]
    edges = np.ascontiguousarray(np.moveaxis(edges, 0, -1))
    return Rollouts(task, prompts, edges, mask, endings, np.zeros_like(endings), branches)


def sample(
    task: Task, policy: Policy, prompts: ArrayLike, rng: np.random.Generator, draw: str = "independent"
) -> Rollouts:
    """One response for each entry of `prompts`, from one uniform draw per position and one per outcome.

    Args:
        task: whose language and environment the responses follow.
        policy: writes the tokens.
        prompts: the prompt of each response, of any shape. The last axis is a group.
        rng: the source of the draws.
        draw: how a group's members depend on each other: see `core.draws`.

    Returns:
        Rollouts of the shape of `prompts`.
    """
    prompts, vocab = _checked_prompts(prompts, task.n_prompts), task.language.vocab
    draws = rng.random((*prompts.shape, task.language.length))
    if draw == "independent":
        cumulative = np.ascontiguousarray(thresholds(policy.probs).reshape(-1, vocab - 1).T)

        def choose(states: Array, uniform: Array) -> Array:
            return (cumulative.take(states, axis=1) <= uniform).sum(0)
    else:
        point = points(draw, prompts.shape, rng)

        def choose(states: Array, uniform: Array) -> Array:
            tokens, point[...] = pick(point, policy.probs.reshape(-1, vocab).take(states, axis=0), uniform)
            return tokens

    luck = None if task.language.chances is None else rng.random(draws.shape)
    drawn = _walk(task, prompts, draws, choose, luck)
    if task.chances is None:
        return drawn
    upto = thresholds(task.chances[prompts, drawn.endings])
    return replace(drawn, outcomes=(upto <= rng.random((*prompts.shape, 1))).sum(-1))


def trace(task: Task, prompts: ArrayLike, responses: ArrayLike) -> Rollouts:
    """Given responses as rollouts, each with its first outcome. What follows an end is ignored."""
    language = task.language
    language.check_plain()
    responses = np.asarray(responses)
    if responses.dtype.kind not in "iu" or responses.shape[-1:] != (language.length,):
        raise UsageError(f"responses must be rows of {language.length} whole-number tokens, padded with -1")
    prompts = _broadcast("prompts", _checked_prompts(prompts, task.n_prompts), responses.shape[:-1])
    tokens = responses.clip(0, language.vocab - 1).astype(np.intp)
    traced = _walk(task, prompts, tokens)
    if (tokens != responses)[traced.mask].any():
        raise UsageError(f"tokens run from 0 to {language.vocab - 1}, and padding may only follow the end")
    return traced


def listing(task: Task, limit: int = MAX_RESPONSES, *, outcomes: bool = False) -> Rollouts:
    """Every response, as (prompt, response). With `outcomes`, each is repeated once per outcome."""
    if task.language.episodic:
        return _episodes(task, limit)
    repeats = task.outcomes.shape[-1] if outcomes else 1
    responses = task.responses(limit // repeats).repeat(repeats, axis=0)
    every = trace(task, np.arange(task.n_prompts)[:, None], np.tile(responses, (task.n_prompts, 1, 1)))
    outcome = np.broadcast_to(np.arange(len(responses)) % repeats, every.endings.shape)
    return replace(every, outcomes=outcome)


def _episodes(task: Task, limit: int) -> Rollouts:
    """Every episode, shortest first. A column has one length, so a prompt with fewer of it gets fillers."""
    language = task.language
    language.check_listable(limit)
    width = language.next_state.shape[2]
    paths = np.zeros((task.n_prompts, language.n_responses, language.length), dtype=np.intp)
    endings, outcomes = np.zeros(paths.shape[:2], dtype=np.intp), np.full(paths.shape[:2], FILLER)
    prompts, states = np.arange(task.n_prompts), np.zeros(task.n_prompts, dtype=np.intp)
    so_far, column = np.zeros((task.n_prompts, 0), dtype=np.intp), 0
    for length in range(1, language.length + 1):
        parents, moves = np.nonzero(language.next_state[prompts, states] != UNUSED)
        prompts, states = prompts[parents], states[parents]
        so_far = np.column_stack([so_far[parents], states * width + moves])
        over = language.next_state[prompts, states, moves] == END
        states = language.successors[prompts, states, moves]
        if over.any():
            counts = np.bincount(prompts[over], minlength=task.n_prompts)[:, None]
            places = np.arange(counts.max())
            first = (counts.cumsum() - counts[:, 0])[:, None]
            chosen = np.flatnonzero(over).take(first + places * (places < counts), mode="clip")
            block = slice(column, column := column + len(places))
            paths[:, block, :length], endings[:, block] = so_far[chosen], states[chosen] - language.n_states
            outcomes[:, block] = np.where(places < counts, 0, FILLER)
        prompts, states, so_far = prompts[~over], states[~over], so_far[~over]
    prompts = np.broadcast_to(np.arange(task.n_prompts)[:, None], endings.shape)
    edges, branches = np.divmod(paths + prompts[..., None] * language.n_states * width, language.branches)
    mask = np.arange(language.length) < language.ending_lengths[endings][..., None]
    return Rollouts(
        task, prompts, edges, mask, endings, outcomes, branches if language.branches > 1 else None
    )


def grad_log_likelihood(
    lang: Task | Language,
    logits: Policy | Array,
    prompts: ArrayLike,
    responses: ArrayLike | Rollouts,
    weights: ArrayLike,
) -> PerEdge:
    """Σ_i Σ_t weights[i, t] · ∇ log π(responses[i, t] | prompts[i], prefix): the gradient of a policy loss.

    Args:
        lang: the task, or its `.language`.
        logits: (prompt, state, token), or a `Policy`.
        prompts: the prompt of each response, (response,), or one for all.
        responses: rows of tokens, padded with -1, (response, position).
        weights: one per response, (response,), or one per token, (response, position).

    Returns:
        The gradient in the logits, (prompt, state, token).
    """
    if isinstance(lang, Language):
        table = logits.logits if isinstance(logits, Policy) else np.asarray(logits)
        lang = Task("this language", lang, Policy(table), np.zeros((len(table), 0, 1)))
    rollouts = responses if isinstance(responses, Rollouts) else trace(lang, prompts, responses)
    weights = np.asarray(weights, dtype=float)
    if weights.ndim < rollouts.mask.ndim:
        weights = weights[..., None]
    return lang.policy(logits).score(rollouts.scatter(_broadcast("weights", weights, rollouts.mask.shape)))


def _checked_prompts(prompts: ArrayLike, n_prompts: int) -> Array:
    prompts = np.asarray(prompts)
    if prompts.dtype.kind not in "iu" or ((prompts < 0) | (prompts >= n_prompts)).any():
        raise UsageError(f"prompts are whole numbers from 0 to {n_prompts - 1}")
    return prompts.astype(np.intp)


def _broadcast(name: str, values: Array, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise UsageError(f"{name} of shape {values.shape} do not fit responses of shape {shape}") from None
