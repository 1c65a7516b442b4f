"""The plain ways to get an estimator's moments, which the exact engine is timed against."""

import math
from functools import cache

import numpy as np

from rl4llm import Task, estimator
from rl4llm.core.arrays import Array

CHUNK = 4096


@cache
def _baselines(task: Task, name: str) -> Array:
    """Handed to Monte Carlo for free."""
    values = estimator(name).advantage.values(task, task.reference)
    return np.zeros(task.n_prompts) if values is None else values[:, 0]


def _advantages(task: Task, name: str, prompt: int, rewards: Array) -> Array:
    """Of a task of fixed length, per response and divided by G; `rewards` is (group, member)."""
    size, length = rewards.shape[1], task.language.length
    if name in ("reinforce", "value-baseline", "optimal-baseline"):
        return (rewards - _baselines(task, name)[prompt]) / size
    mean = rewards.mean(1, keepdims=True)
    if name in ("grpo", "dapo"):
        return (rewards - mean) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4) / (length * size)
    if name == "maxrl":
        return (rewards - mean) / (np.maximum(mean, 1e-300) * size)
    return (rewards - mean) / {"group-mean": size, "rloo": size - 1, "dr-grpo": size * length}[name]


def monte_carlo_mean(task: Task, name: str, prompt: int, size: int, groups: int, seed: int = 0) -> Array:
    """One prompt's mean gradient from responses drawn token by token, many groups at a time."""
    rng, language = np.random.default_rng(seed), task.language
    probs, successors = task.reference.probs[prompt], language.successors[0]
    thresholds = np.ascontiguousarray(probs.cumsum(-1)[:, :-1].T)
    totals = np.zeros(probs.size)
    for start in range(0, groups, CHUNK):
        nodes, edges = np.zeros(min(CHUNK, groups - start) * size, dtype=np.intp), []
        for _ in range(language.length):
            tokens = (thresholds.take(nodes, axis=1) < rng.random(len(nodes))).sum(0)
            edges.append(nodes * language.vocab + tokens)
            nodes = successors.take(edges[-1])
        rewards = task.outcomes[prompt].take(nodes - language.n_states).reshape(-1, size)
        weights = _advantages(task, name, prompt, rewards).ravel()
        for used in edges:
            totals += np.bincount(used, weights, probs.size)
    totals = totals.reshape(probs.shape) / groups
    return totals - probs * totals.sum(-1, keepdims=True)


def plain_passes(task: Task, name: str, prompt: int, size: int) -> tuple[float, float, float]:
    """One prompt's exact scale, cosine and variance on a chain task, with one NumPy step per position."""
    language = task.language
    probs, successors, states = task.reference.probs[prompt], language.successors[0], language.n_states
    right, lengths = task.outcomes[prompt, :, 0], language.ending_lengths
    share = {"rloo": 1.0, "grpo": 1 / lengths, "dr-grpo": 1 / language.length}[name]
    reach, energy = np.zeros(language.n_nodes), np.zeros(language.n_nodes)
    reach[0] = 1.0
    for layer in language.layers:
        p = probs[layer]
        flow = reach[layer, None] * p
        norms = 1 - 2 * p + (p**2).sum(-1, keepdims=True)
        np.add.at(reach, successors[layer], flow)
        np.add.at(energy, successors[layer], energy[layer, None] * p + flow * norms)

    def gradient_of(terminal: Array) -> Array:
        values, gradient = np.concatenate([np.zeros(states), terminal]), np.empty_like(probs)
        for layer in reversed(language.layers):
            ahead = values[successors[layer]]
            values[layer] = (probs[layer] * ahead).sum(-1)
            gradient[layer] = reach[layer, None] * probs[layer] * (ahead - values[layer, None])
        return gradient.ravel()

    means, squares = [], []
    for member in (1 - right, right):
        chance = reach[states:] @ member
        means.append(gradient_of(member * share) / chance)
        squares.append(energy[states:] @ (member * share**2) / chance)
    gram = np.array([[left @ other for other in means] for left in means])
    pulls, second = np.zeros(2), 0.0
    for wins in range(1, size):
        counts, centred = np.array([size - wins, wins]), np.array([0, 1]) - wins / size
        if name == "grpo":
            centred = centred / (np.sqrt(counts @ centred**2 / (size - 1)) + 1e-4)
        weights = centred / (size - (name == "rloo"))
        mix = math.comb(size, wins) * chance**wins * (1 - chance) ** (size - wins)
        pulls += mix * counts * weights
        second += mix * (counts * weights @ gram @ (counts * weights))
        second += mix * (counts * weights**2) @ (squares - gram.diagonal())
    mean, truth = pulls @ means, gradient_of(right) if name == "grpo" else means[1] * chance / share
    along, signal = mean @ truth, mean @ mean
    return along / (truth @ truth), along / np.sqrt(signal * (truth @ truth)), second - signal
