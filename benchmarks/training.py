"""64 seeds of 1,000 steps: `train` against a plain NumPy loop that takes one seed at a time."""

from collections.abc import Callable
from statistics import median

import numpy as np

import rl4llm
from benchmarks.harness import Result, best_time

SEEDS, STEPS, GROUP, BETA = 64, 1000, 8, 0.5
TARGET = 10
# These need a pass over every state at every step, in a plain loop too.
WITH_A_PASS = (
    "value-baseline", "optimal-baseline", "state-value-baseline", "state-optimal-baseline", "exact-advantage",
    "gae",
)  # fmt: skip
REDRAWS = "dapo-dynamic"
# These read nothing but their own rollouts.
OTHERS = (
    "reinforce", "group-mean", "grpo", "dr-grpo", "dapo", "maxrl", "reward-to-go", "remax", "reinforce++",
    "reinforce++-baseline", "opo", "pass@k", "gspo", "cispo", "sapo",
)  # fmt: skip

Advantage = Callable[[rl4llm.Task, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rloo(task: rl4llm.Task, probs: np.ndarray, reference: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    return (rewards - rewards.mean(-1, keepdims=True)) * GROUP / (GROUP - 1)


def value_baseline(
    task: rl4llm.Task, probs: np.ndarray, reference: np.ndarray, rewards: np.ndarray
) -> np.ndarray:
    values, costs = task.outcomes[..., 0], BETA * (np.log(probs) - reference)
    for layer in reversed(task.language.layers):
        values = (probs[:, layer] * (values.reshape(probs[:, layer].shape) - costs[:, layer])).sum(-1)
    return rewards - values


def plain_loop(task: rl4llm.Task, advantage: Advantage, seed: int, steps: int = STEPS) -> np.ndarray:
    """Training with k1 in the reward as one would write it by hand, vectorised over prompts and the group.

    It makes the same updates from the same random draws as `train`, up to rounding.
    """
    rng = np.random.default_rng(seed)
    logits = task.ref_logits
    reference = np.log(softmax(logits))
    successors, (n_prompts, n_states, _) = task.language.successors[0], logits.shape
    prompts = np.arange(n_prompts)[:, None]
    first, second = np.zeros_like(logits), np.zeros_like(logits)
    for step in range(steps):
        probs = softmax(logits)
        draws = rng.random((n_prompts, GROUP, task.language.length))
        states, path, penalty = np.zeros((n_prompts, GROUP), dtype=int), [], 0.0
        for draw in np.moveaxis(draws, -1, 0):
            tokens = (probs[prompts, states].cumsum(-1)[..., :-1] <= draw[..., None]).sum(-1)
            path.append((prompts, states, tokens))
            penalty = penalty + (np.log(probs[path[-1]]) - reference[path[-1]])
            states = successors[states, tokens]
        rewards = task.outcomes[prompts, states - n_states, 0] - BETA * penalty
        weights = advantage(task, probs, reference, rewards) / GROUP / n_prompts
        gradient = np.zeros_like(logits)
        for edges in path:
            np.add.at(gradient, edges, weights)
        gradient -= probs * gradient.sum(-1, keepdims=True)
        first = 0.9 * first + 0.1 * gradient
        second = 0.999 * second + 0.001 * gradient**2
        size = np.sqrt(second / (1 - 0.999 ** (step + 1))) + 1e-8
        logits += 0.05 * (1 - step / steps) * first / (1 - 0.9 ** (step + 1)) / size
    return logits


def run() -> list[Result]:
    task, size = rl4llm.default_testbed(), f"{SEEDS} seeds × {STEPS:,} steps"

    def ours(method: str, repeats: int = 1) -> float:
        def train(steps: int) -> None:
            rl4llm.train(method, task, steps=steps, seeds=SEEDS, records=1, variance=False)

        train(1)
        return best_time(lambda: train(STEPS), repeats, warm_up=False)

    def plain(advantage: Advantage) -> float:
        return best_time(
            lambda: [plain_loop(task, advantage, seed) for seed in range(SEEDS)], 1, warm_up=False
        )

    def family(name: str, methods: list[str], baseline: float, which: str) -> Result:
        gains = {method: baseline / ours(method) for method in methods}
        slowest, middle = min(gains, key=gains.__getitem__), median(gains.values())
        return Result(
            f"train {name}, {size}",
            f"median {middle:.1f} times faster; least {gains[slowest]:.1f} ({slowest})",
            f"the plain loop of {which}: {baseline:.1f} s",
        )

    slow, fast = plain(rloo), ours("rloo", 3)
    return [
        Result(
            f"train rloo, {size}",
            f"{fast:.2f} s ({slow / fast:.1f} times faster)",
            f"plain NumPy, a seed at a time: {slow:.1f} s",
            f"{TARGET} times faster",
            slow / fast >= TARGET,
        ),
        family(f"{len(OTHERS)} more estimators", [*OTHERS], slow, "rloo"),
        family(
            f"the {len(WITH_A_PASS)} with exact values",
            [*WITH_A_PASS],
            plain(value_baseline),
            "value-baseline",
        ),
        *(Result(f"train {method}, {size}", f"{ours(method):.2f} s") for method in (REDRAWS, "ppo")),
    ]
