"""Tasks that add one thing to the testbed: a proxy reward, shared parameters, random or several rewards."""

from dataclasses import replace

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import LOG_ZERO, Array
from rl4llm.core.language import list_responses
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import sample
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, unknown, whole
from rl4llm.toy_language import default_testbed, eos_testbed

__all__ = [
    "calibration_task",
    "loglinear_task",
    "reward_model_task",
    "shared_policy_task",
    "two_rewards_task",
]

SHARPNESS = 3.0
PENALTY = 0.01
CONFIDENCES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
OVERCONFIDENT = np.array([0.05, 0.05, 0.10, 0.25, 0.55])
EASE = np.array([-2.6, -1.6, -0.6, 0.8])
FREQUENCIES = np.array([0.40, 0.30, 0.15, 0.10, 0.05])
BREVITY_BONUS = 0.25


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


def loglinear_task(base: Task | None = None, *, share_prompts: bool = False) -> Task:
    """A task under a log-linear policy on (position, token) indicators, so that responses share parameters.

    π(y) ∝ exp(Σ_t θ[t, y_t]) is one softmax per position, so the maximum-likelihood fit is the reference's
    marginal at each position. That fit is the new task's reference.

    Args:
        base: the task that it is made from; by default `default_testbed()`.
        share_prompts: each prompt starts from its own fit, and all train one table of offsets. What is learnt
            on one prompt then moves the others: see `Task.holding_out`.

    Returns:
        The `Task`.
    """
    base = base or default_testbed()
    language = base.language
    flows = passes.flows(language, base.reference, passes.forward(language, base.reference.probs))
    marginals = np.add.reduceat(flows, language.layer_offsets[:-1], axis=1)
    fit = np.log(marginals, out=np.full(marginals.shape, LOG_ZERO), where=marginals > 0)
    if share_prompts:
        shared = Policy(np.zeros_like(fit[:1]), language.positions, base=fit[:, language.positions])
        return replace(base, name="loglinear-shared", reference=shared)
    return replace(base, name="loglinear", reference=Policy(fit, language.positions))


def calibration_task(reward: str = "both", *, seed: int = 1, concentration: float = 0.6) -> Task:
    """Three tokens answer and the fourth states a confidence c; the answer's outcome Y is 0 or 1.

    The confidence is 0.1, 0.3, 0.5, 0.7 or 0.9. Answers succeed at random, with chances that the policy never
    sees.

    Args:
        reward: "binary" pays Y, "brier" pays −(c − Y)², and "both" their sum, as two `reward_parts`.
        seed: of the reference, as for `default_testbed`.
        concentration: likewise.

    Returns:
        The `Task`. Its `.gold` is the binary task, whose expected reward is the accuracy.
    """
    paid = {"binary": [0], "brier": [1], "both": [0, 1]}
    if reward not in paid:
        raise unknown("calibration reward", reward, paid)
    base = default_testbed(seed=seed, concentration=concentration)
    language, responses = base.language, base.responses()
    logits = base.ref_logits
    logits[:, language.layers[-1]] = np.log(OVERCONFIDENT)
    reference = Policy(logits)

    effects = np.random.default_rng(0).normal(0, 0.7, (len(EASE), 3, language.vocab))
    success = 1 / (1 + np.exp(-EASE[:, None] - effects[:, np.arange(3), responses[:, :3]].sum(-1)))
    chances = np.stack([1 - success, success], axis=-1)
    outcome = np.broadcast_to([0.0, 1.0], chances.shape).copy()
    gold = Task("calibration-binary", language, reference, outcome, chances)
    parts = np.stack([outcome, -((CONFIDENCES[responses[:, 3], None] - outcome) ** 2)], axis=-1)[
        ..., paid[reward]
    ]
    name = "calibration" if reward == "both" else f"calibration-{reward}"
    return Task(name, language, reference, parts.sum(-1), chances, parts=parts, gold=gold)


def shared_policy_task(*, length: int = 4, seed: int = 1, concentration: float = 0.6) -> Task:
    """One distribution that has to serve five prompts with competing right answers.

    Prompt k wants token sum k modulo 5, and the policy cannot tell the prompts apart. They come with
    frequencies 0.40, 0.30, 0.15, 0.10 and 0.05.

    Args:
        length: the tokens in a response.
        seed: of the reference, as for `default_testbed`.
        concentration: likewise.

    Returns:
        The `Task`.
    """
    base = default_testbed(
        length=length, targets=range(len(FREQUENCIES)), seed=seed, concentration=concentration
    )
    logits = base.ref_logits
    reference = Policy(logits[:1], base=np.zeros_like(logits))
    return Task("shared-policy", base.language, reference, base.outcomes, frequencies=FREQUENCIES)


def two_rewards_task(base: Task | None = None) -> Task:
    """A task with a second reward: 0.25 for using at most half the length.

    Args:
        base: a task that pays only at the end; by default `eos_testbed()`.

    Returns:
        The `Task`. An estimator can read its rewards apart, as `reward_parts`.
    """
    base = base or eos_testbed()
    if base.edge_rewards is not None:
        raise UsageError(f"reward parts are paid at the end, and {base.name} pays along the way")
    brief = base.language.ending_lengths <= base.language.length / 2
    parts = np.stack(np.broadcast_arrays(base.outcomes, BREVITY_BONUS * brief[:, None]), axis=-1)
    return replace(base, name="two-rewards", outcomes=parts.sum(-1), parts=parts)
