"""The conclusions of the experiments with turns, and their own arithmetic against the library's."""

import numpy as np
import pytest

import rl4llm
from rl4llm.core.rollouts import listing
from rl4llm.experiments import environment_tokens, turn_bias
from rl4llm.tasks.agents import CALL, FAILURE
from tests.experiments.measured import answer, data, swapped

pytestmark = pytest.mark.slow


def test_which_methods_pull_towards_tool_calls():
    tool = data("turn-bias").where(task="tool")
    calls = {method: rows.value("calls") for method, rows in tool.by("method").items()}
    assert calls["rloo"] == calls["turn-gae"] == calls["turn-reward-to-go"] == 0
    assert max(calls[name] for name in ("mt-grpo", "turn-sample", "rows-split")) < -3
    assert (
        min(calls[name] for name in ("void-filter", "rows-copy", "rows-stats", "rows-vote"))
        > turn_bias.SLIGHT
    )
    assert "fewer: mt-grpo" in answer("turn-bias")
    assert "fewer: mt-grpo" not in answer("turn-bias", swapped("turn-bias", "method", "mt-grpo", "grpo"))


def test_the_gradient_of_a_count_is_its_finite_difference():
    task = rl4llm.make_task("tool")
    every, step = listing(task), 1e-6 * np.random.default_rng(0).normal(size=task.ref_logits.shape)
    after, before = (
        (every.probs(task.policy(task.ref_logits + sign * step)) * (every.responses == CALL).sum(-1)).sum()
        / 3
        for sign in (1, -1)
    )
    slope = turn_bias.count_gradient(task, np.arange(3) == CALL)
    assert (after - before) / 2 == pytest.approx(slope @ step.ravel(), rel=1e-6)


def test_a_critic_gains_on_a_long_horizon_and_a_discount_loses():
    def snr(method, turns):
        part = "exact" if method in ("rloo", "turn-gae") else "sampled"
        return data("turn-horizon").value("useful_snr", part=part, method=method, turns=turns)

    assert snr("turn-gae", 100) > 2.5 * snr("rloo", 100) > 7 * snr("gigpo", 100)
    assert snr("gigpo(gamma=1)", 100) > 3 * snr("gigpo", 100)
    assert snr("gigpo", 10) > 0.6 * snr("rloo", 10)
    assert max(snr("turn-sample", 100), snr("mt-grpo", 100)) < -0.02


def test_unmasked_replies_teach_wishful_forecasts_and_cost_reward_once_shared():
    end = data("environment-tokens").where(step=environment_tokens.STEPS).by("treatment")
    masked, unmasked, writing, shared, *spelled = (rows.rows[0] for rows in end.values())
    assert masked["forecast"] == pytest.approx(1 - FAILURE)
    assert unmasked["forecast"] > 0.99
    assert unmasked["reward"] == masked["reward"]
    assert max(each["reward"] for each in spelled) < shared["reward"] - 0.01
    assert spelled[0]["calls"] > shared["calls"] > spelled[1]["calls"]
    task = rl4llm.make_task("tool")
    best = rl4llm.metrics.expected_reward(task, rl4llm.optimal_policy(task, 1e-6)).mean()
    assert writing["reward"] < best < writing["seen_reward"] - 0.04


@pytest.mark.parametrize("treatment", [(False, (0, 1)), (True, (1, 0), True), (True, None, True)])
def test_an_update_from_the_models_own_draws_is_the_gradient_of_what_it_sees(treatment):
    every, rng = listing(rl4llm.make_task("tool")), np.random.default_rng(0)
    model = environment_tokens.Model(every, environment_tokens.Treatment(*treatment))
    params, step = rng.normal(0, 0.3, (2, *environment_tokens.start(every).shape))
    if model.treatment.spelling is None:
        params[:, 0] = step[:, 0] = 0.0
    after, before = (model.figures(params + sign * 1e-5 * step)["seen_reward"] for sign in (1, -1))
    assert (after - before) / 2e-5 == pytest.approx((model.update(params) * step).sum() / 3, rel=1e-6)
