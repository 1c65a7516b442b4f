"""Concrete responses: drawing them, listing them, scoring them, and the gradient of their likelihood."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.arrays import Array, PerEdge
from rl4llm.core.language import MAX_RESPONSES, PAD, Language
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import UsageError


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Responses with the path each took. `prompts`, `endings` and `outcomes` have any one shape.

    `edges` and `mask` add a position axis to it. An edge is an index into a flattened (prompt, state,
    token) table, and means nothing where the mask is off.
    """

    task: Task
    prompts: Array
    edges: Array
    mask: Array
    endings: Array
    outcomes: Array

    def __getitem__(self, index: Array | int | slice | tuple[Array | int | slice | None, ...]) -> "Rollouts":
        """Select along the leading axes."""
        fields = (self.prompts, self.edges, self.mask, self.endings, self.outcomes)
        return Rollouts(self.task, *(field[index] for field in fields))

    @property
    def responses(self) -> Array:
        """The tokens, padded with -1."""
        return np.where(self.mask, self.edges % self.task.language.vocab, PAD)

    @property
    def lengths(self) -> Array:
        return self.task.language.ending_lengths[self.endings]

    def gather(self, table: Array) -> Array:
        """A per-edge or per-state table at each token, and 0 after the end."""
        index = self.edges if table.ndim == 3 else self.edges // self.task.language.vocab
        return np.where(self.mask, np.ravel(table).take(index), 0.0)

    def scatter(self, weights: Array) -> PerEdge:
        """The sum of per-token weights on each edge."""
        shape = (self.task.n_prompts, *self.task.language.next_state.shape[1:])
        weights = np.where(self.mask, weights, 0.0)
        return np.bincount(self.edges.ravel(), weights.ravel(), np.prod(shape)).reshape(shape)

    def at_end(self, table: Array) -> Array:
        """A (prompt, ending, outcome, ...) table at each response's end."""
        return table[self.prompts, self.endings, self.outcomes]

    @cached_property
    def rewards(self) -> Array:
        total = self.at_end(self.task.outcomes)
        if self.task.edge_rewards is None:
            return total
        # Summed in sorted order, the same payments give the same float, so ties stay ties.
        return total + np.sort(self.gather(self.task.edge_rewards)).sum(-1)

    def probs(self, policy: Policy) -> Array:
        """The chance of each response together with its outcome."""
        chances = 1.0 if self.task.chances is None else self.at_end(self.task.chances)
        return chances * np.exp(self.gather(policy.logprobs).sum(-1))


def _walk(task: Task, prompts: Array, tokens: Array, cumulative: Array | None = None) -> tuple[Array, ...]:
    """Edges, mask and endings of given tokens or, with cumulative probabilities, of uniform draws."""
    language = task.language
    states, vocab = language.n_states, language.vocab
    successors = language.successors.ravel()
    first_state = prompts * states
    first_link = prompts % len(language.successors) * states
    nodes = np.zeros(prompts.shape, dtype=np.intp)
    edges = np.empty((language.length, *prompts.shape), dtype=np.intp)
    for position in range(language.length):
        alive = nodes < states
        state = nodes * alive
        token = tokens[..., position]
        if cumulative is not None:
            token = (cumulative.take(first_state + state, axis=1) <= token).sum(0)
        edges[position] = (first_state + state) * vocab + token
        nodes = np.where(alive, successors.take((first_link + state) * vocab + token), nodes)
    endings = nodes - states
    mask = np.arange(language.length) < language.ending_lengths[endings][..., None]
    return np.ascontiguousarray(np.moveaxis(edges, 0, -1)), mask, endings


def _thresholds(probs: Array) -> Array:
    """A uniform draw's choice is the number of these at or below it. What has chance 0 is never drawn."""
    cumulative = probs.cumsum(-1)
    return cumulative[..., :-1] / cumulative[..., -1:]


def sample(task: Task, policy: Policy, prompts: ArrayLike, rng: np.random.Generator) -> Rollouts:
    """One response for each entry of `prompts`, from one uniform draw per position and one per outcome."""
    prompts = _checked_prompts(prompts, task.n_prompts)
    draws = rng.random((*prompts.shape, task.language.length))
    cumulative = np.ascontiguousarray(_thresholds(policy.probs).reshape(-1, task.language.vocab - 1).T)
    edges, mask, endings = _walk(task, prompts, draws, cumulative)
    outcomes = np.zeros_like(endings)
    if task.chances is not None:
        outcomes = (_thresholds(task.chances[prompts, endings]) <= rng.random((*prompts.shape, 1))).sum(-1)
    return Rollouts(task, prompts, edges, mask, endings, outcomes)


def trace(task: Task, prompts: ArrayLike, responses: ArrayLike) -> Rollouts:
    """Given responses as rollouts, each with its first outcome. What follows an end is ignored."""
    language = task.language
    responses = np.asarray(responses)
    if responses.dtype.kind not in "iu" or responses.shape[-1:] != (language.length,):
        raise UsageError(f"responses must be rows of {language.length} whole-number tokens, padded with -1")
    prompts = _broadcast("prompts", _checked_prompts(prompts, task.n_prompts), responses.shape[:-1])
    tokens = responses.clip(0, language.vocab - 1).astype(np.intp)
    edges, mask, endings = _walk(task, prompts, tokens)
    if (tokens != responses)[mask].any():
        raise UsageError(f"tokens run from 0 to {language.vocab - 1}, and padding may only follow the end")
    return Rollouts(task, prompts, edges, mask, endings, np.zeros_like(endings))


def listing(task: Task, limit: int = MAX_RESPONSES, *, outcomes: bool = False) -> Rollouts:
    """Every response, as (prompt, response). With `outcomes`, each is repeated once per outcome."""
    repeats = task.outcomes.shape[-1] if outcomes else 1
    responses = task.responses(limit // repeats).repeat(repeats, axis=0)
    every = trace(task, np.arange(task.n_prompts)[:, None], np.tile(responses, (task.n_prompts, 1, 1)))
    outcome = np.broadcast_to(np.arange(len(responses)) % repeats, every.endings.shape)
    return Rollouts(task, every.prompts, every.edges, every.mask, every.endings, outcome)


def grad_log_likelihood(
    lang: Task | Language,
    logits: Policy | Array,
    prompts: ArrayLike,
    responses: ArrayLike | Rollouts,
    weights: ArrayLike,
) -> PerEdge:
    """Σ_i Σ_t weights[i, t] · ∇ log π(responses[i, t] | prompts[i], prefix), in the logits.

    Args:
        lang: the task, or its language.
        logits: (prompt, state, token), or a policy.
        prompts: the prompt of each response.
        responses: rows of tokens, padded with -1.
        weights: one per response, or one per token.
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
