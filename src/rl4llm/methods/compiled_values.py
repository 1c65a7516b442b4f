"""Compiled twins of the baselines that need the policy, for all of a cohort's seeds at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.core.kernels import compiled
from rl4llm.core.rollouts import Rollouts
from rl4llm.core.task import Task
from rl4llm.estimators.advantages import baselines
from rl4llm.estimators.advantages.stepwise import NO_SURPRISE, exact_advantages
from rl4llm.estimators.estimator import Estimator
from rl4llm.methods.compiled import CompiledCohort, Tables, softmax


class Payments(NamedTuple):
    """A token pays along − beta·(log π − reference), each (cell, token), and an ending pays `final`."""

    successors: Array
    along: Array
    final: Array
    beta: float
    reference: Array


Twin = Callable[[CompiledCohort, Payments, Rollouts], Array]


def values_twin(
    estimator: Estimator, task: Task, cohort: CompiledCohort
) -> Callable[[Rollouts], Array] | None:
    """What gives `Batch.values` under the cohort's policies as they then are; None if it has no twin."""
    source, kl = estimator.advantage.structure.source, estimator.reward_kl
    if source is None or source[0] not in _TWINS or task.language.branches > 1:
        return None
    if kl and (kl.structure.on_edges is None or kl.structure.exponential or kl.frozen):
        return None
    twin, noise = _TWINS[source[0]], source[1] and source[1](task.reference.probs.shape[:2])
    reference = cohort.evaluated(task.reference).logprobs
    along = np.zeros(reference.shape) + (0.0 if task.edge_rewards is None else task.edge_rewards)
    payments = Payments(
        task.language.successors,
        along.reshape(-1, task.language.vocab),
        np.array(task.over_outcomes(task.outcomes), dtype=float, order="C"),
        float(kl.beta) if kl else 0.0,
        reference.reshape(-1, task.language.vocab),
    )

    def values(rollouts: Rollouts) -> Array:
        found = twin(cohort, payments, rollouts)
        return np.where(rollouts.mask, found if noise is None else found + rollouts.gather(noise), 0.0)

    return values


def _pass(cohort: CompiledCohort, payments: Payments, sums: int) -> Array:
    """The first so many of `_backward`'s sums, each (seed, prompt, state)."""
    result = np.empty((sums, len(cohort), len(payments.final), payments.successors.shape[1]))
    _backward(cohort.filled(), payments, result)
    return result


def _at_start(per_prompt: Array) -> Array:
    return per_prompt[..., None, None, None]


def _at_states(table: Array, rollouts: Rollouts) -> Array:
    first = np.arange(0, table.size, table[0].size).reshape(-1, 1, 1, 1, 1)
    return table.take(first + rollouts.edges // rollouts.task.language.vocab)


def _prompt_optimal(cohort: CompiledCohort, payments: Payments, rollouts: Rollouts) -> Array:
    _, energy, weighted, _ = _pass(cohort, payments, 4)[..., 0]
    return _at_start(divide(weighted, energy))


def _greedy_reward(cohort: CompiledCohort, payments: Payments, rollouts: Rollouts) -> Array:
    rewards = np.zeros((len(cohort), len(payments.final)))
    _greedy(cohort.tables, payments, rewards)
    return _at_start(rewards)


def _surprises(cohort: CompiledCohort, payments: Payments, rollouts: Rollouts) -> Array:
    before = _at_states(_pass(cohort, payments, 1)[0], rollouts)
    after = np.roll(before, -1, axis=-1)
    final = payments.final[rollouts.prompts, rollouts.endings]
    np.put_along_axis(after, rollouts.lengths[..., None] - 1, final[..., None], axis=-1)
    gap = cohort.logprobs(rollouts) - payments.reference.take(rollouts.edges)
    paid = payments.along.take(rollouts.edges) - payments.beta * gap
    gain = after + paid - before
    # As in `surprises`, a difference of rounding error alone is none.
    return gain * (np.abs(gain) > NO_SURPRISE * (np.abs(before) + np.abs(paid)))


_TWINS: dict[object, Twin] = {
    baselines.prompt_value: lambda cohort, payments, _: _at_start(_pass(cohort, payments, 1)[0, ..., 0]),
    baselines.prompt_optimal: _prompt_optimal,
    baselines.greedy_reward: _greedy_reward,
    exact_advantages: _surprises,
    baselines.state_value: lambda cohort, payments, at: _at_states(_pass(cohort, payments, 1)[0], at),
    baselines.state_optimal: lambda cohort, payments, at: _at_states(_pass(cohort, payments, 4)[3], at),
}


@numba.njit(inline="always", error_model="numpy")
def _paid(payments: Payments, logprobs: Array, seed: int, cell: Any, token: int) -> float:
    gap = logprobs[seed, cell, token] - payments.reference[cell, token]
    return payments.along[cell, token] - payments.beta * gap


@compiled
def _backward(tables: Tables, payments: Payments, sums: Array) -> None:
    """With R the rewards and s the score from a state on: E[R]; then, if `sums` has room for four, E‖s‖²,
    E[R·‖s‖²], and the mean of Q weighted by the next token's ‖score‖².
    """
    successors, logprobs, probs = payments.successors, tables.logprobs, tables.probs
    states, vocab, weighs = successors.shape[1], len(tables.tokens), len(sums) > 1
    value, energy, weighted = np.zeros((3, states + payments.final.shape[1]))
    for prompt in range(sums.shape[2]):
        graph = np.uint32(prompt % len(successors))
        value[states:] = payments.final[prompt]
        for seed in range(sums.shape[1]):
            for back in range(states):
                state = np.uint32(states - 1 - back)
                cell, total = np.uint32(prompt * states + state), 0.0
                for token in range(vocab):
                    ahead = value[np.uint32(successors[graph, state, token])]
                    total += probs[seed, cell, token] * (_paid(payments, logprobs, seed, cell, token) + ahead)
                sums[0, seed, prompt, state] = value[state] = total
                if not weighs:
                    continue
                # As in `Policy.score_norms`, the likeliest token's norm comes from the other tokens.
                top, rest, squares = tables.likeliest[seed, cell], 0.0, 0.0
                for token in range(vocab):
                    other = probs[seed, cell, token] * (token != top)
                    rest, squares = rest + other, squares + other * other
                own, own_worth, later, later_worth = 0.0, 0.0, 0.0, 0.0
                for token in range(vocab):
                    chance, node = probs[seed, cell, token], np.uint32(successors[graph, state, token])
                    paid = _paid(payments, logprobs, seed, cell, token)
                    norm = squares + (
                        rest**2 if token == top else 1 - 2 * chance + probs[seed, cell, top] ** 2
                    )
                    own += chance * norm
                    own_worth += chance * norm * (paid + value[node])
                    later += chance * energy[node]
                    later_worth += chance * (paid * energy[node] + weighted[node])
                sums[1, seed, prompt, state] = energy[state] = own + later
                sums[2, seed, prompt, state] = weighted[state] = own_worth + later_worth
                sums[3, seed, prompt, state] = own_worth / own if own else 0.0


@compiled
def _greedy(tables: Tables, payments: Payments, rewards: Array) -> None:
    successors, states = payments.successors, payments.successors.shape[1]
    for seed in range(rewards.shape[0]):
        for prompt in range(rewards.shape[1]):
            node = 0
            while node < states:
                cell = np.uint32(prompt * states + node)
                if tables.likeliest[seed, cell] < 0:
                    softmax(tables, seed, cell)
                token = tables.likeliest[seed, cell]
                rewards[seed, prompt] += _paid(payments, tables.logprobs, seed, cell, token)
                node = successors[prompt % len(successors), node, token]
            rewards[seed, prompt] += payments.final[prompt, node - states]
