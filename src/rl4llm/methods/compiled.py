"""The compiled twin of `Cohort`, around any method's weights.

A step visits few of a task's states, so a softmax is taken only where a response passes. That takes a
softmax, a walk and a score of its own, which tests hold to `Cohort`'s at each step. Adam is `core`'s.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np

from rl4llm.core import adam
from rl4llm.core.arrays import LOG_ZERO, Array
from rl4llm.core.draws import GRAIN, points
from rl4llm.core.kernels import Tokens, compiled, tokens_of
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.estimators.estimator import Estimator
from rl4llm.methods.cohort import Cohort, Source, Streams, Update, uniforms

# Momentum that has decayed below this moves nothing, and would soon be subnormal and slow.
NEGLIGIBLE = 1e-200
# An unsigned index spares the check for a negative one.
_index: Any = np.uint32
_update = numba.njit(inline="always", error_model="numpy")(adam.update)


class Tables(NamedTuple):
    """Policies whose softmaxes are filled in on demand. A *cell* is a flattened (prompt, state).

    Attributes:
        params: (seed, slot, token), a slot being a flattened (prompt, row). One seed can serve all.
        slots: the slot that each cell reads.
        base: fixed logits, (cell, token); empty if there are none.
        logprobs, probs: (seed, cell, token), valid where `likeliest` is not -1.
        likeliest: each cell's likeliest token, (seed, cell).
        tokens: as long as the vocabulary; see `tokens_of`.
    """

    params: Array
    slots: Array
    base: Array
    logprobs: Array
    probs: Array
    likeliest: Array
    tokens: Tokens


class Replies(NamedTuple):
    """The language's `thresholds`, a uniform draw for each token, and room for the branch that it picks."""

    thresholds: Array
    luck: Array
    branches: Array


def _slots(policy: Policy, task: Task, shared: bool) -> Array:
    rows = np.arange(task.language.n_states) if policy.rows is None else policy.rows
    first = np.arange(task.n_prompts) * (0 if shared else policy.params.shape[1])
    return (first[:, None] + rows).ravel()


def _tables(policy: Policy, params: Array, task: Task) -> Tables:
    slots, vocab = _slots(policy, task, policy.shares_prompts), task.language.vocab
    base = np.empty(0) if policy.base is None else np.array(policy.base, dtype=float, order="C")
    shape = (len(params), len(slots), vocab)
    return Tables(
        params.reshape(len(params), -1, vocab),
        slots,
        base.reshape(-1, vocab),
        np.empty(shape),
        np.empty(shape),
        np.full(shape[:2], -1, dtype=np.int32),
        tokens_of(vocab),
    )


class CompiledCohort(Cohort):
    def __init__(self, task: Task, size: int) -> None:
        super().__init__(task, size)
        self.params = np.ascontiguousarray(self.params)
        self.tables = _tables(task.reference, self.params, task)
        self.first, self.second = np.zeros((2, size, self.params[0].size))
        self.sources: dict[Policy, Tables] = {}
        self.passing: dict[tuple[Policy, ...], Tables] = {}
        # Whether every softmax was asked for since the last update, and so is worth keeping if it holds.
        self.whole = False

    def state(self) -> dict[str, Array]:
        return super().state() | {"first": self.first, "second": self.second}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.params[...], self.updates = state["params"], int(state["updates"])
        self.first[...], self.second[...] = state["first"], state["second"]
        self.tables.likeliest.fill(-1)

    def _of(self, source: Source | None) -> Tables:
        if source is None:
            return self.tables
        if isinstance(source, tuple):
            if source not in self.passing:
                params = np.array([policy.params for policy in source], float, order="C")
                self.passing[source] = _tables(source[0], params, self.task)
            return self.passing[source]
        if source not in self.sources:
            self.sources[source] = _tables(source, np.array(source.params[None], float, order="C"), self.task)
        return self.sources[source]

    def filled(self) -> Tables:
        """The seeds' tables, with every softmax taken."""
        _fill(self.tables)
        self.whole = True
        return self.tables

    def policies(self) -> list[Policy]:
        tables = self.filled()
        return [self._filled(policy, tables, i) for i, policy in enumerate(super().policies())]

    def values_of(self, estimator: Estimator, task: Task) -> Callable[[Rollouts], Array] | None:
        from rl4llm.methods.compiled_values import values_twin

        return values_twin(estimator, task, self)

    def evaluated(self, source: Policy) -> Policy:
        _fill(self._of(source))
        return self._filled(replace(source), self._of(source), 0)

    def _filled(self, policy: Policy, tables: Tables, index: int) -> Policy:
        """The policy with its cached softmaxes already in place."""
        shape = self.task.reference.probs.shape
        vars(policy).update(
            logprobs=tables.logprobs[index].reshape(shape).copy(),
            probs=tables.probs[index].reshape(shape).copy(),
        )
        return policy

    def draw(
        self,
        shape: tuple[int, ...],
        streams: Streams,
        source: Policy | None = None,
        among: Array | None = None,
        draw: str = "independent",
    ) -> Rollouts:
        task, language = self.task, self.task.language
        among = np.arange(len(self)) if among is None else among
        lead = (len(among), task.n_prompts, *shape)
        streams = streams if len(among) == len(self) else [streams[seed] for seed in among.tolist()]
        draws = uniforms(streams, (task.n_prompts, math.prod(shape), language.length))
        edges, mask = np.zeros(draws.shape, dtype=np.intp), np.zeros(draws.shape, dtype=bool)
        nodes = np.zeros(draws.shape[:-1], dtype=np.intp)
        replies = starts = None
        if draw != "independent":
            starts = np.stack([points(draw, lead[1:], stream) for stream in streams]).reshape(nodes.shape)
        if language.chances is not None:
            replies = Replies(language.thresholds, uniforms(streams, draws.shape[1:]), np.zeros_like(edges))
        tables = self._of(source or self.sampler)
        _walk(tables, among, language.successors, draws, edges, mask, nodes, replies, starts)
        prompts, outcomes = _blank(lead)
        endings = nodes.reshape(lead) - language.n_states
        if task.chances is not None:
            upto = task.chances[prompts, endings].cumsum(-1)
            outcomes = (upto[..., :-1] / upto[..., -1:] <= uniforms(streams, (*lead[1:], 1))).sum(-1)
        edges, mask = edges.reshape(*lead, -1), mask.reshape(*lead, -1)
        branches = None if replies is None else replies.branches.reshape(edges.shape)
        return Rollouts(task, prompts, edges, mask, endings, outcomes, branches)

    def logprobs(self, rollouts: Rollouts, source: Source | None = None) -> Array:
        edges, mask = _flat(rollouts.edges), _flat(rollouts.mask)
        result = np.zeros(edges.shape)
        _gather(self._of(source), edges, mask, result)
        return result.reshape(rollouts.edges.shape)

    def gradients(self, update: Update) -> Array:
        task = self.task
        gradients = np.zeros((len(self), task.n_prompts, *self.params.shape[2:]))
        flat = gradients.reshape(len(self), -1, task.language.vocab)
        _gradients(self.tables, *self._weighted(update), _slots(task.reference, task, shared=False), flat)
        return gradients if update.extra is None else gradients + update.extra

    def ascend(self, update: Update, learning_rate: Array | float) -> None:
        task, extra = self.task, np.empty((0, 0))
        if update.extra is not None:
            extra = task.reference.combine(update.extra, task.prompt_weights).reshape(len(self), -1)
        edges, weights = self._weighted(update)
        weights *= task.prompt_weights[:, None]
        self.updates += 1
        rates, unbias = adam.corrections(np.full(len(self), learning_rate), self.updates)
        self.passing.clear()
        _ascend(self.tables, edges, weights, extra, rates, unbias, self.first, self.second, self.whole)
        self.whole = False

    def _weighted(self, update: Update) -> tuple[Array, Array]:
        """The update's edges and their weights, each (seed, prompt, token)."""
        assert update.rollouts is not None, "only sampled updates are compiled"
        assert update.weights is not None
        return _flat(update.rollouts.edges), _flat(np.where(update.rollouts.mask, update.weights, 0.0))


@lru_cache(maxsize=8)
def _blank(lead: tuple[int, ...]) -> tuple[Array, Array]:
    """The prompts, and the first outcome, of responses of shape (seed, prompt, ...). Both are read-only."""
    return np.broadcast_to(np.indices(lead, sparse=True)[1], lead), np.broadcast_to(0, lead)


def _flat(per_token: Array) -> Array:
    return np.ascontiguousarray(per_token).reshape(*per_token.shape[:2], -1)


@compiled
def _split(edge: int, vocab: int) -> tuple[Any, Any]:
    """An edge's cell and token. Unsigned 32-bit division is several times faster than `divmod`."""
    cell = _index(_index(edge) // _index(vocab))
    return cell, _index(edge - cell * vocab)


@numba.njit(inline="always", error_model="numpy")
def softmax(tables: Tables, seed: Any, cell: Any) -> None:
    params, slots, base, logprobs, probs, likeliest, tokens = tables
    top, highest, others, vocab = 0, -math.inf, 0.0, len(tokens)
    seed, cell, slot = _index(seed), _index(cell), _index(slots[cell])
    for token in range(vocab):
        logit = params[seed, slot, token] + (base[cell, token] if len(base) else 0.0)
        logprobs[seed, cell, token] = logit
        top, highest = token if logit > highest else top, max(logit, highest)
    logprobs[seed, cell, top], probs[seed, cell, top] = 0.0, 1.0
    for place in range(vocab - 1):
        token = _index(place + (place >= top))
        shifted = logprobs[seed, cell, token] = max(logprobs[seed, cell, token] - highest, LOG_ZERO)
        chance = probs[seed, cell, token] = math.exp(shifted)
        others += chance
    # log1p(others), from the faster log and what the sum rounded away.
    total = 1 + others
    share = 1 / total
    log_total = math.log(total) + (others - (total - 1)) * share
    for token in range(vocab):
        logprobs[seed, cell, token] -= log_total
        probs[seed, cell, token] *= share
    likeliest[seed, cell] = top


@compiled
def _fill(tables: Tables) -> None:
    likeliest = tables.likeliest
    for seed in range(likeliest.shape[0]):
        for cell in range(likeliest.shape[1]):
            if likeliest[seed, cell] < 0:
                softmax(tables, seed, cell)


@compiled
def _pick(point: float, probs: Array, fresh: float) -> tuple[int, float]:
    token, low, upto, total = 0, 0.0, probs[0], probs.sum()
    while token < len(probs) - 1 and upto / total <= point:
        token, low, upto = token + 1, upto / total, upto + probs[token + 1]
    return token, (point - low + GRAIN * fresh) / (upto / total - low) % 1.0


@compiled
def _walk(
    tables: Tables,
    among: Array,
    successors: Array,
    draws: Array,
    edges: Array,
    mask: Array,
    nodes: Array,
    replies: Replies | None,
    starts: Array | None,
) -> None:
    """With `starts`, each response follows a point as in `core.draws.pick`, with `draws` for fresh bits."""
    states, vocab = successors.shape[1], len(tables.tokens)
    probs, likeliest = tables.probs, tables.likeliest
    for seed in range(draws.shape[0]):
        own = _index(among[seed] % len(probs))
        for prompt in range(draws.shape[1]):
            graph = _index(prompt % len(successors))
            # Position by position, so that the processor can overlap the responses' chains of look-ups.
            for position in range(draws.shape[3]):
                for response in range(draws.shape[2]):
                    node = nodes[seed, prompt, response]
                    if node >= states:
                        continue
                    cell = _index(prompt * states + node)
                    if likeliest[own, cell] < 0:
                        softmax(tables, own, cell)
                    token, upto = 0, 0.0
                    uniform = draws[seed, prompt, response, position]
                    if starts is None:
                        for candidate in range(vocab - 1):
                            upto += probs[own, cell, candidate]
                            token += upto <= uniform
                    else:
                        token, point = _pick(starts[seed, prompt, response], probs[own, cell], uniform)
                        starts[seed, prompt, response] = point
                    edges[seed, prompt, response, position] = cell * vocab + token
                    mask[seed, prompt, response, position] = True
                    move = token
                    if replies is not None:
                        branch, luck = 0, replies.luck[seed, prompt, response, position]
                        for other in range(len(replies.thresholds)):
                            branch += replies.thresholds[other, cell * vocab + token] <= luck
                        replies.branches[seed, prompt, response, position] = branch
                        move = token * (len(replies.thresholds) + 1) + branch
                    nodes[seed, prompt, response] = successors[graph, _index(node), _index(move)]


@compiled
def _gather(tables: Tables, edges: Array, mask: Array, result: Array) -> None:
    logprobs, likeliest = tables.logprobs, tables.likeliest
    for seed in range(edges.shape[0]):
        own = _index(seed % len(logprobs))
        for prompt in range(edges.shape[1]):
            for place in range(edges.shape[2]):
                if mask[seed, prompt, place]:
                    cell, token = _split(edges[seed, prompt, place], len(tables.tokens))
                    if likeliest[own, cell] < 0:
                        softmax(tables, own, cell)
                    result[seed, prompt, place] = logprobs[own, cell, token]


@compiled
def _add_scores(
    tables: Tables, seed: int, edges: Array, weights: Array, slots: Array, gradient: Array
) -> None:
    """`grad_log_likelihood` for one seed, added to `gradient`, (slot, token)."""
    probs, likeliest = tables.probs, tables.likeliest
    vocab = len(tables.tokens)
    for prompt in range(edges.shape[1]):
        for place in range(edges.shape[2]):
            weight = weights[seed, prompt, place]
            if weight == 0:
                continue
            cell, written = _split(edges[seed, prompt, place], vocab)
            if likeliest[seed, cell] < 0:
                softmax(tables, seed, cell)
            # As in `Policy.score`, the likeliest token's entry is minus the sum of the others.
            top, slot, total = _index(likeliest[seed, cell]), _index(slots[cell]), 0.0
            for token in range(vocab):
                part = weight * (token != top) * ((token == written) - probs[seed, cell, token])
                gradient[slot, token] += part
                total += part
            gradient[slot, top] -= total


@compiled
def _gradients(tables: Tables, edges: Array, weights: Array, slots: Array, gradients: Array) -> None:
    for seed in range(len(gradients)):
        _add_scores(tables, seed, edges, weights, slots, gradients[seed])


@compiled
def _adam(rate: float, unbias: float, gradient: Array, first: Array, second: Array, params: Array) -> None:
    """One update in place, which leaves each parameter's change where its gradient was."""
    for i in range(len(params)):
        moved, mean, second[i] = _update(params[i], first[i], second[i], gradient[i], rate, unbias)
        first[i] = 0.0 if abs(mean) < NEGLIGIBLE else mean
        gradient[i], params[i] = moved - params[i], moved


@compiled
def _ascend(
    tables: Tables,
    edges: Array,
    weights: Array,
    extra: Array,
    rates: Array,
    unbias: float,
    first: Array,
    second: Array,
    keep: bool,
) -> None:
    """A seed at a time, so that its gradient never leaves the processor's cache.

    With `keep`, only the softmaxes whose parameters changed are forgotten.
    """
    slots, likeliest = tables.slots, tables.likeliest
    gradient = np.zeros(tables.params.shape[1:])
    flat = gradient.reshape(-1)
    for seed in range(len(first)):
        _add_scores(tables, seed, edges, weights, slots, gradient)
        if len(extra):
            flat += extra[seed]
        _adam(rates[seed], unbias, flat, first[seed], second[seed], tables.params[seed].reshape(-1))
        for cell in range(len(slots) * keep):
            slot, changed = _index(slots[cell]), False
            for token in range(len(tables.tokens)):
                changed |= gradient[slot, token] != 0
            likeliest[seed, cell] |= -np.int32(changed)
        flat.fill(0.0)
    if not keep:
        likeliest.fill(-1)
