"""The compiled passes against their NumPy twins, and the long tasks against a list of their responses."""

import numpy as np
import pandas
import pytest

import rl4llm
from rl4llm import metrics
from rl4llm.core import passes
from rl4llm.core.tally import compact


@pytest.mark.parametrize("name", ["chain", "chain-eos", "steps", "steps-dense"])
@pytest.mark.parametrize("sharpness", [1, 30])
@pytest.mark.parametrize("vocab", [5, 9], ids=["unrolled", "looped"])
def test_compiled_passes_equal_numpys(name, sharpness, vocab, monkeypatch):
    task, rng = rl4llm.make_task(name, length=9, vocab=vocab), np.random.default_rng(0)
    language, policy = task.language, task.policy(sharpness * rng.normal(size=task.ref_logits.shape))
    terminal, along = rng.normal(size=task.outcomes.shape[:2]), rng.normal(size=policy.probs.shape)

    def everything():
        reach = passes.forward(language, policy.probs)
        return [
            reach,
            passes.forward(language, policy.probs, along),
            passes.backward(language, policy.probs, terminal, along[..., 0]),
            passes.gradient(language, policy, reach, terminal),
            passes.score_energy(language, policy, reach),
            passes.derivative(language, policy, reach, along),
        ]

    plain = everything()
    monkeypatch.setattr(passes, "COMPILED_FROM", 1)
    for compiled, expected in zip(everything(), plain, strict=True):
        np.testing.assert_allclose(compiled, expected, rtol=1e-9, atol=1e-14)


def test_long_responses_do_not_underflow():
    task = rl4llm.make_task("steps", length=4096)
    assert metrics.expected_reward(task) == pytest.approx([1 / 2, 1 / 4, 1 / 8, 1 / 16], rel=1e-10)
    best = rl4llm.optimal_policy(task, 1e-4)
    assert metrics.kl_to_ref(task, best) == pytest.approx(np.log([2, 4, 8, 16]), rel=1e-8)


def test_length_drift_is_the_change_in_the_mean_length_of_right_and_wrong_answers():
    task = rl4llm.eos_testbed(length=4, targets=[2])
    lengths, right = (task.responses() >= 0).sum(1), task.outcomes[0, :, 0] == 1

    def slopes(direction):
        ahead, behind = (
            np.exp(rl4llm.response_logprobs(task, task.ref_logits + h * direction))[0] for h in (1e-5, -1e-5)
        )
        return (
            np.array(
                [
                    np.average(lengths[kind], weights=ahead[kind])
                    - np.average(lengths[kind], weights=behind[kind])
                    for kind in (right, ~right)
                ]
            )
            / 2e-5
        )

    row = rl4llm.compare("grpo", task).rows[0]
    expected = slopes(rl4llm.moments(task, "grpo").mean / row.scale) - slopes(rl4llm.true_gradient(task))
    assert (row.length_drift_right, row.length_drift_wrong) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"staleness": 2}, {"mask_truncated": True}])
def test_joining_endings_changes_no_figure(options, monkeypatch):
    task = rl4llm.make_task("chain-eos", length=6, reward_offset=2)
    assert compact(task).outcomes.size < task.outcomes.size / 2

    def rows():
        found = rl4llm.compare(
            ["rloo", "grpo", "dapo", "gae", "grpo(control=best)"], task, samples=64, **options
        )
        return pandas.json_normalize([row.to_dict() for row in found.rows]).drop(columns="rounding")

    plain = rows()
    monkeypatch.setattr(passes, "COMPILED_FROM", 1)
    pandas.testing.assert_frame_equal(rows(), plain, rtol=1e-8, atol=1e-12)
