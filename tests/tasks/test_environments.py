"""Tasks with turns: what they hold, what can be measured on them, and what they refuse."""

import random
import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import minimize

import rl4llm
from rl4llm import metrics
from rl4llm.core.rollouts import listing, sample
from rl4llm.errors import TooLargeError, UsageError
from tests.episodes import Machine, Prompt, World, assert_alike, policies, steps_of, total

WORLDS = [
    World(1, turns=3),
    World(2, vocab=3, turn_length=2, end_of_turn=2, rewards=()),
    World(3, turns=3, hidden=True),
    World(4, turns=3, outcomes=1),
    World(5, turns=1, turn_length=2, outcomes=3),
    Machine(6, turns=4),
    Machine(7, turns=3, shared=True),
]


@pytest.mark.parametrize("world", WORLDS, ids=repr)
@pytest.mark.parametrize("x", [0, 1])
def test_metrics_match_a_sum_over_episodes(world, x):
    task, at = policies(world, "trained")
    brute = Prompt(world, x, "trained")
    for found, of in [
        (metrics.expected_reward, total),
        (metrics.mean_length, lambda each: len(steps_of(each))),
        (metrics.kl_to_ref, lambda each: sum(map(brute.gap, steps_of(each)))),
        (metrics.entropy, lambda each: -sum(np.log(brute.p("trained", s)) for s in steps_of(each))),
    ]:
        assert found(task, at.current)[x] == pytest.approx(brute.expect(of), abs=1e-12)
    totals = {round(total(each), 9) for each in brute.episodes}
    tied = sum(brute.expect(lambda each, r=r: round(total(each), 9) == r) ** 3 for r in totals)
    assert metrics.no_signal_rate(task, at.current, 3)[x] == pytest.approx(tied)
    assert_alike(metrics.true_gradient(task, at.current, beta=0.3)[x], brute.gradient(0.3))


@pytest.mark.parametrize("world", WORLDS, ids=repr)
def test_listed_and_drawn_episodes_have_their_chances(world):
    task = world.task()
    every, truth = listing(task), metrics.expected_reward(task)
    chances = every.probs(task.reference)
    np.testing.assert_allclose(chances.sum(-1), 1)
    np.testing.assert_allclose((chances * every.rewards).sum(-1), truth, atol=1e-12)
    for x in range(world.prompts):
        brute = Prompt(world, x)
        assert chances[x] @ (every.turns[x].max(-1) + 1) == pytest.approx(brute.expect(len))
        assert chances[x] @ every.void[x].sum(-1) == pytest.approx(
            brute.expect(lambda each: sum(turn.void for turn in each))
        )
    prompts = np.arange(world.prompts)[:, None].repeat(20_000, axis=1)
    rewards = sample(task, task.reference, prompts, np.random.default_rng(0)).rewards
    assert (np.abs(rewards.mean(-1) - truth) <= 4 * rewards.std(-1) / np.sqrt(20_000) + 1e-12).all()


@pytest.mark.parametrize("world", [WORLDS[0], WORLDS[2], WORLDS[5]], ids=repr)
def test_no_policy_beats_the_optimal_one(world):
    task, beta = world.task(), 0.3

    def objective(policy):
        return task.prompt_weights @ (
            metrics.expected_reward(task, policy) - beta * metrics.kl_to_ref(task, policy)
        )

    def loss(params):
        policy = task.reference.with_params(params.reshape(task.reference.params.shape))
        slope = policy.combine(metrics.true_gradient(task, policy, beta=beta), task.prompt_weights)
        return -objective(policy), -slope.ravel()

    climbed = minimize(loss, task.reference.params.ravel(), jac=True, method="L-BFGS-B", tol=1e-12).fun
    ours, slope = loss(rl4llm.optimal_policy(task, beta).params)
    assert climbed - 1e-3 < ours <= climbed + 1e-13
    assert np.abs(slope).max() < 1e-13


def test_the_optimal_policy_does_not_count_on_luck():
    def gamble(prompt, history):
        return [(1.0, (), 0.5, True)] if history[-1] == (0,) else [(0.1, (), 4.0, True), (0.9, (), 0.0, True)]

    task = rl4llm.multi_turn_task(gamble, vocab=2, turn_length=1, turns=1)
    safe = rl4llm.optimal_policy(task, 0.1).probs[0, 0, 0]
    assert safe == pytest.approx(1 / (1 + np.exp(-(0.5 - 0.4) / 0.1)))


def build(respond, **options):
    return rl4llm.multi_turn_task(respond, **{"vocab": 2, "turn_length": 1, "turns": 2, **options})


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (lambda x, h: [(0.5, (0,), 0, False), (0.4, (1,), 0, False)], "add to 0.9, not 1"),
        (lambda x, h: [(1.5, (0,), 0, False), (-0.5, (1,), 0, False)], "a chance of -0.5"),
        (lambda x, h: [(1.0, (2,), 0, False)], "token 2, outside the vocabulary"),
        (lambda x, h: [(1.0, "ok", 0, False)], "whole-number tokens"),
        (lambda x, h: [(1.0, (0,), float("nan"), False)], "NaN"),
        (lambda x, h: (1.0, (0,), 0, False), r"a list of \(chance, reply, reward, done\)"),
        (lambda x, h: [], "a list of"),
        (lambda x, h: 1 / 0, "ZeroDivisionError"),
        (lambda x, h: [(1.0, (random.randrange(2),), 0, False)], "is random.*every outcome"),
        (lambda x, h: [(1.0, (), float(np.random.random() < 1e-9), False)], "is random"),  # noqa: NPY002
        (lambda x, h: [(1.0, (), float(OWN.random() < 1e-9), False)], "is random"),
        (lambda x, h: [(1.0, (), float(np.random.default_rng().random() < 1e-9), False)], "is random"),
    ],
)
def test_a_bad_environment_gets_one_line(respond, cause):
    with pytest.raises(UsageError, match=cause) as error:
        build(respond)
    assert str(error.value).startswith("respond(0, ((")
    assert "\n" not in str(error.value)


def test_a_random_step_or_reward_is_refused_with_a_pointer():
    with pytest.raises(UsageError, match=r"step\(.* is random.*list of \(chance, state, reward\)"):
        rl4llm.finite_state_task(lambda x, t, s, a: (s, float(t == 2 and random.random() < 0.5)), length=3)
    with pytest.raises(UsageError, match=r"reward\(.* is random.*multi_turn_task"):
        rl4llm.custom_task(lambda x, y: float(y == (4, 4, 4, 4) and OWN.random() < 1e-6))


def test_a_function_that_seeds_itself_from_its_arguments_is_not_random():
    task = rl4llm.custom_task(lambda x, y: np.random.default_rng(y).random(), vocab=2, length=2)
    assert task.outcomes[0, 0, 0] == np.random.default_rng((0, 0)).random()


def test_a_hidden_prompt_cannot_reach_the_reference():
    with pytest.raises(UsageError, match="hidden, but reference depends on it"):
        build(
            World(0).respond,
            prompts=2,
            hidden_prompt=True,
            reference=lambda x, h, p: [[0.5, 0.5], [0.1, 0.9]][x],
        )


def test_a_tree_past_the_limit_is_refused_without_listing_it():
    calls = []

    def respond(prompt, history):
        calls.append(history)
        return [(0.5, (0,), 0, False), (0.5, (1,), 0, False)]

    with pytest.raises(TooLargeError, match="finite_state_task"):
        build(respond, vocab=4, turns=40)
    assert len(calls) < 50_000


@pytest.mark.parametrize("shape", ["vocab=5, turn_length=30, turns=2", "vocab=50, turn_length=1, turns=1000"])
def test_a_tree_past_the_limit_is_refused_under_a_memory_cap(shape):
    program = f"""
import resource, rl4llm
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
try:
    rl4llm.multi_turn_task(lambda x, h: [(0.5, (0,), 0, False), (0.5, (1,), 0, False)], {shape})
except rl4llm.errors.TooLargeError as error:
    print(error)
"""
    assert (
        "the limit" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    )


def test_rewards_that_tie_up_to_rounding_are_tied():
    dusty, clean = (
        rl4llm.custom_task(lambda x, y, r=r: [0.3, r, 1.0][y[0]], vocab=3, length=1) for r in (0.1 + 0.2, 0.3)
    )
    np.testing.assert_array_equal(dusty.outcomes, clean.outcomes)
    # Two ways to 0.3, and so no group has anything to learn from.
    pays = {(0, 0): 0.1, (1, 0): 0.2, (0, 1): 0.3, (1, 1): 0.0}
    along = rl4llm.finite_state_task(lambda x, t, s, a: (a, pays[t, s if t else a]), vocab=2, length=2)
    assert metrics.no_signal_rate(along, None, 4) == pytest.approx(1)
    for route in ("auto", "all-groups", "sampled"):
        assert not rl4llm.moments(along, "grpo(eps=0)", group_size=3, route=route, samples=8).variance.any()


@pytest.mark.parametrize("name", ["guess", "tool", "trail"])
def test_the_built_in_tasks_have_turns_chance_and_room_to_learn(name):
    task = rl4llm.make_task(name)
    assert task.language.turns.count == (50 if name == "trail" else 3)
    assert task.language.branches > 1
    best = rl4llm.optimal_policy(task, 1e-3)
    assert task.prompt_weights @ (metrics.expected_reward(task, best) - metrics.expected_reward(task)) > 0.05
