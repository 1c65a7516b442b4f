"""A learned proxy reward: a Bradley–Terry model that is linear in (position, token) indicators.

The true reward depends on the sum of the tokens, which no such model can express, so optimising the
proxy helps at first and then hurts.
"""

from dataclasses import replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.language import list_responses
from rl4llm.core.rollouts import sample
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, whole
from rl4llm.toy_language import default_testbed

SHARPNESS = 3.0
PENALTY = 0.01


def reward_model_task(base: Task | None = None, *, pairs: int = 2000, seed: int = 0) -> Task:
    """A task whose reward is a learned proxy: a Bradley–Terry model, linear in (position, token) indicators.

    The true reward depends on the sum of the tokens, which no such model can express, so optimising the proxy
    helps at first and then hurts. The first of a pair wins with chance sigmoid(3·(r₁ − r₂)), and the fit
    minimises the mean log loss plus 0.01·‖w‖².

    Args:
        base: a task with one state per prefix; by default `default_testbed()`.
        pairs: how many each prompt draws from the reference.
        seed: of those pairs and their winners.

    Returns:
        The `Task`, whose `.gold` has the true reward.
    """
    gold = base or default_testbed()
    language = gold.language
    if len(language.ending_lengths) != language.n_responses:
        raise UsageError(f"a proxy reward needs one state per prefix, which {gold.name} does not have")
    if whole("pairs", pairs, 1) * language.length * language.vocab > 2e7:
        raise TooLargeError("the proxy's fit is limited to 20,000,000 pairs × features: use fewer pairs")
    rng = np.random.default_rng(whole("seed", seed, 0))
    responses = list_responses(language.vocab, language.length, language.eos)
    scores = []
    for prompt in range(gold.n_prompts):
        drawn = sample(gold, gold.reference, np.full((2, pairs), prompt), rng)
        first_wins = rng.random(pairs) < _sigmoid(SHARPNESS * (drawn.rewards[0] - drawn.rewards[1]))
        features = (drawn.responses[..., None] == np.arange(language.vocab)).reshape(2, pairs, -1)
        gaps = (features[0].astype(float) - features[1]) * np.where(first_wins, 1, -1)[:, None]
        weights = fit_bradley_terry(gaps).reshape(language.length, language.vocab)
        scores.append(np.where(responses >= 0, weights[np.arange(language.length), responses], 0).sum(-1))
    outcomes = np.array(scores)[..., None]
    return replace(
        gold, name="reward-model", outcomes=outcomes, chances=None, edge_rewards=None, parts=None, gold=gold
    )


def fit_bradley_terry(gaps: Array) -> Array:
    """The weights, from each pair's winning features minus its losing ones, by Newton's method."""
    weights = np.zeros(gaps.shape[1])
    for _ in range(50):
        wrong = _sigmoid(-gaps @ weights)
        slope = 2 * PENALTY * weights - wrong @ gaps / len(gaps)
        if np.abs(slope).max() < 1e-14:
            break
        curvature = (gaps.T * wrong * (1 - wrong)) @ gaps / len(gaps) + 2 * PENALTY * np.eye(len(weights))
        weights -= np.linalg.solve(curvature, slope)
    return weights


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)
