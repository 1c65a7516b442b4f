"""REINFORCE on a contextual bandit, with four baselines. Meant to be read top to bottom.

A context stands for a prompt and an action for a one-token response. One action per context is right
and pays 1; the others pay 0. Adding the same offset to every reward leaves the best policy as it was, and
shows what a baseline is for.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array

RIGHT_ACTIONS = (0, 2, 4, 1)
CONTEXTS, ACTIONS = len(RIGHT_ACTIONS), 5
BATCH = 32
LEARNING_RATE = 0.5
MEAN_RATE = 0.05  # how far each sample pulls the running mean
LAST_STEPS = 50  # the final reward is the mean over these
BASELINES = ("none", "running-mean", "value-baseline", "optimal-baseline")


@dataclass(frozen=True, eq=False)
class Curves:
    """One training run, step by step.

    Attributes:
        baseline: none; running-mean, which starts at 0 and moves 5% of the way to each reward after that
            sample has used it; value-baseline, the exact E[r]; or optimal-baseline, E[r·‖s‖²]/E[‖s‖²].
        offset: what was added to every reward.
        reward: the batch's mean reward, offset included.
        variance: the trace of the covariance of the batch's per-sample gradients, dividing by the batch size.
        exact_variance: the trace of a sample's true covariance, given the policy and the baseline that it
            met, as the mean over the batch.
    """

    baseline: str
    offset: float
    reward: Array
    variance: Array
    exact_variance: Array

    @property
    def final_reward(self) -> float:
        """The mean reward of the last 50 batches."""
        return float(self.reward[-LAST_STEPS:].mean())


def reinforce(baseline: str, offset: float, steps: int, seed: int, advance: Callable[[], None]) -> Curves:
    """Plain gradient ascent from the uniform policy."""
    rng = np.random.default_rng(seed)
    payoff = np.eye(ACTIONS)[list(RIGHT_ACTIONS)] + offset  # (context, action)
    logits = np.zeros((CONTEXTS, ACTIONS))
    running_mean = np.zeros(CONTEXTS)
    history = np.empty((3, steps))

    for step in range(steps):
        # The policy, and the score ∇ log π(a | c) = onehot(a) − π(· | c) of every context and action.
        policy = np.exp(logits - logits.max(1, keepdims=True))
        policy /= policy.sum(1, keepdims=True)
        scores = np.eye(ACTIONS) - policy[:, None, :]
        energy = policy * (scores**2).sum(2)

        # Any number per context leaves the gradient's mean alone, because the score's mean is 0.
        # The variance is least for the mean reward weighted by ‖score‖², not for the plain mean.
        per_context = {
            "none": np.zeros(CONTEXTS),
            "running-mean": running_mean,
            "value-baseline": (policy * payoff).sum(1),
            "optimal-baseline": (energy * payoff).sum(1) / energy.sum(1).clip(1e-300),
        }[baseline]

        # Draw a batch: a context for each sample, then its action by inverting the cumulative policy.
        contexts = rng.integers(CONTEXTS, size=BATCH)
        actions = (policy.cumsum(1)[contexts, :-1] <= rng.random((BATCH, 1))).sum(1)
        rewards = payoff[contexts, actions]

        # A sample's gradient is (reward − baseline)·score, in its own context's logits. The running mean
        # moves only after a sample has used it, so that the baseline never depends on the action.
        gradients, in_force = np.zeros((BATCH, CONTEXTS, ACTIONS)), np.empty((BATCH, CONTEXTS))
        for i, (context, action, reward) in enumerate(zip(contexts, actions, rewards, strict=True)):
            in_force[i] = per_context
            gradients[i, context] = (reward - per_context[context]) * scores[context, action]
            running_mean[context] += MEAN_RATE * (reward - running_mean[context])

        # The bandit is small enough to sum over: Var = E‖gradient‖² − ‖E gradient‖².
        true_gradient = np.einsum("ca,cab->cb", policy * (payoff - offset), scores) / CONTEXTS
        second_moment = (energy * (payoff - in_force[..., None]) ** 2).sum(2).mean()
        exact_variance = second_moment - (true_gradient**2).sum()

        history[:, step] = rewards.mean(), gradients.var(0).sum(), exact_variance
        logits += LEARNING_RATE * gradients.mean(0)
        advance()

    return Curves(baseline, offset, *history)
