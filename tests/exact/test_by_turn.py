"""The view by turn, fixed points and training on tasks with turns."""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import rl4llm
from rl4llm import metrics
from rl4llm.core.policy import Policies
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.engine import find_route, setting_at
from rl4llm.exact.response.base import TaskPolicies
from tests.episodes import METHODS, Machine, Prompt, World, in_a_large_batch, policies, steps_of
from tests.exact.tiers import mostly_slow

MESSAGES, MACHINE = World(25, turn_length=2, end_of_turn=1), Machine(28, turns=3)


def split_by_turn(brute, method, size):
    """Each turn's variance, and what replies add: the squared changes in a weight's forecast."""
    turn_of = {step[0]: k for each in brute.episodes for k, turn in enumerate(each) for step in turn.steps}
    entries = brute.moments(method, size)[1].reshape(len(brute.places), -1).sum(-1)
    variance, luck = np.zeros((2, brute.world.turns))
    for state, k in turn_of.items():
        variance[k] += entries[brute.places[state]]
    # The mean weight of each token given its episode, and then given each history.
    forecasts, masses = defaultdict(float), defaultdict(float)
    for own in brute.episodes:
        chance = brute.chance(own, brute.old)
        weights = sum(
            odds * np.array([w for _, w, _ in brute.weighted(method, (own, *others), own)])
            for odds, others in brute.groups(size - 1)
        )
        for k, replied in itertools.product(range(len(own)), (False, True)):
            history = (own[:k], own[k] if replied else own[k].steps)
            forecasts[history] += chance * weights[: len(steps_of(own[: k + 1]))]
            masses[history] += chance
    for (before, turn), mass in masses.items():
        if not isinstance(turn, tuple):
            change = (
                forecasts[before, turn] / mass - forecasts[before, turn.steps] / masses[before, turn.steps]
            )
            for step, amount in zip(steps_of((*before, turn)), change, strict=True):
                luck[turn_of[step[0]]] += mass * amount**2 * (brute.score(step) ** 2).sum() / size
    return variance, luck


@pytest.mark.parametrize("world", [MESSAGES, MACHINE], ids=["messages", "machine"])
@pytest.mark.parametrize(
    "spec",
    mostly_slow([
        "reinforce", "rloo(aggregation=response-mean)", "grpo", "turn-reward-to-go(gamma=0.6)",
        "turn-gae(gamma=0.8, lam=0.5, aggregation=response-mean)", "gigpo", "rows-stats",
    ], "reinforce"),
)  # fmt: skip
def test_the_split_by_turn(spec, world):
    task, at = policies(world, "new", "old")
    found = rl4llm.by_position(
        task, rl4llm.estimator(spec, kl="k3-loss", beta=0.2), group_size=3, at=at, turns=True
    )
    for x in range(world.prompts):
        method = in_a_large_batch(replace(METHODS[spec], k3_loss=0.2), world, current="new", old="old")
        variance, luck = split_by_turn(Prompt(world, x, "new", "old"), method, 3)
        np.testing.assert_allclose(found.variance[x], variance, rtol=1e-9, atol=1e-14)
        np.testing.assert_allclose(found.environment[x], luck, rtol=1e-9, atol=1e-14)
    assert min(found.follow.min(), found.choice.min()) >= 0
    np.testing.assert_allclose(
        found.choice + found.environment + found.follow + found.coupling, found.variance
    )


@pytest.mark.parametrize("spec", ["rloo", "grpo", "turn-gae(gamma=0.7)"])
def test_the_graph_and_the_listing_agree_on_what_replies_add(spec):
    task, at = policies(MACHINE, "new", "old")
    chosen = rl4llm.estimator(
        spec,
        ratio="sequence",
        aggregation="response-mean",
        kl="k3-sequence-loss",
        beta=0.3,
        entropy_bonus=0.1,
    )
    routes = [
        find_route(setting_at(task, at), BoundEstimator(chosen, task, at), 3, by_position=True, listed=listed)
        for listed in (False, True)
    ]
    graph, listing = (route.responses.luck(route.expected_channels()) for route in routes)
    np.testing.assert_allclose(graph, listing, atol=1e-13)


def test_replies_add_nothing_without_chance_or_to_the_exact_advantage():
    assert not rl4llm.by_position(World(4, turns=3, outcomes=1).task(), "rloo", turns=True).environment.any()
    tool = rl4llm.make_task("tool")
    assert not rl4llm.by_position(tool, "exact-advantage", turns=True).environment.any()
    assert rl4llm.by_position(tool, "rloo", turns=True).environment.min() > 0


@pytest.mark.parametrize("task", ["guess", "tool"])
def test_the_command_shows_turns(cli, task, tmp_path):
    for row in cli("compare", "rloo", "grpo", "--task", task, "--by-position", "--json").json["rows"]:
        assert len(row["turns"]["environment"]) == 3
        for view in (row["turns"], row["positions"]):
            assert sum(view["variance"]) == pytest.approx(row["variance"])
            assert sum(view["signal"]) == pytest.approx(row["snr"] * row["variance"])
    shown = cli("compare", "rloo", "--task", task, "--by-position", "--out", tmp_path).out
    assert "turn 3" in shown
    assert "environment" in shown


@pytest.mark.parametrize("spec", ["rloo", "grpo", "turn-gae(gamma=0.5)", "gigpo", "rows-copy"])
@pytest.mark.parametrize("world", [MESSAGES, MACHINE], ids=["messages", "machine"])
def test_the_weights_that_the_solver_levels_give_the_mean(spec, world):
    task, at = policies(world, "new")
    setting = TaskPolicies(task, Policies.fresh(at.current, task.reference))
    route = find_route(setting, BoundEstimator(rl4llm.estimator(spec), task, setting.policies), 3)
    flows = setting.reach[:, : task.language.n_states, None] * at.current.probs
    with np.errstate(invalid="ignore"):
        weights, _ = route.token_means()
    np.testing.assert_allclose(at.current.score(flows * weights), route.mean(), atol=1e-13)


@pytest.mark.parametrize(
    "task", [("guess", {}), ("tool", {}), ("trail", {"length": 8})], ids=lambda task: task[0]
)
def test_unbiased_methods_rest_at_the_optimal_policy(task):
    found = rl4llm.fixed_point(
        ["rloo", "turn-reward-to-go", "turn-gae"], rl4llm.make_task(task[0], **task[1]), beta=0.2
    )
    for row in found.rows:
        assert row.converged
        assert row.kl_to_optimal < 1e-12


@pytest.mark.parametrize(
    "spec",
    mostly_slow(["grpo(kl=k3-loss)", "gigpo(kl=k1-reward)", "rows-copy(kl=k3-loss)"], "grpo(kl=k3-loss)"),
)
def test_biased_methods_rest_elsewhere(spec):
    task = rl4llm.make_task("guess")
    found = rl4llm.fixed_point(spec, task, group_size=4)
    assert found.row(spec).converged
    assert found.row(spec).kl_to_optimal > 1e-5
    update = rl4llm.moments(
        task, rl4llm.estimator(spec, beta=0.5), group_size=4, at=found.policies[spec]
    ).mean
    assert np.abs(update.sum(0)).max() < 1e-8


@pytest.mark.slow
def test_training_learns_to_use_the_hints_and_not_the_secret():
    task = rl4llm.make_task("guess")
    best = metrics.expected_reward(task, rl4llm.optimal_policy(task, 1e-6)).mean()
    for run in rl4llm.train(["gigpo", "turn-gae"], task, steps=400, seeds=2, beta=0, variance=False).runs:
        rewards = run.curve("reward")[:, -1]
        assert ((best - 0.1 < rewards) & (rewards <= best)).all()


def test_a_torch_loss_names_turns_and_trains(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "own.py").write_text(
        "def loss(logprobs, mask, turns, token_rewards):\n"
        "    gap = turns[:, None, :] - turns[:, :, None]\n"
        "    returns = ((gap >= 0) * 0.5 ** gap.clamp(min=0) * token_rewards[:, None, :]).sum(-1)\n"
        "    return -(logprobs * mask * returns).sum(-1).mean()\n"
    )
    own, twin = f"{tmp_path / 'own.py'}:loss", "turn-reward-to-go(gamma=0.5)"
    found, expected = (rl4llm.moments(MESSAGES.task(), each, group_size=2) for each in (own, twin))
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-12)
    np.testing.assert_allclose(found.variance, expected.variance)
    runs = rl4llm.train([own, twin], "tool", steps=5, seeds=1, beta=0, variance=False).runs
    np.testing.assert_allclose(runs[0].params, runs[1].params, atol=1e-6)
