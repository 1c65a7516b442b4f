"""Shares of the advantages, silent groups and wasted prompts, against counts by hand."""

import json

import numpy as np
import pytest

from rl4llm.teaching import main_reward, passes, solved, teaching, tied, without_signal

NAN = np.nan


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_shares_are_those_of_a_loop_over_responses(scaled, seed):
    rng = np.random.default_rng(seed)
    rewards = {"correct": 1.0 * (rng.random((40, 6)) < 0.2), "format": rng.integers(0, 3, (40, 6)) / 2}
    weights, masked = {"correct": 2.0, "format": 0.5}, rng.random((40, 6)) < 0.3
    sums = dict.fromkeys(rewards, 0.0)
    for group in range(40):
        parts = {name: weights[name] * (r[group] - r[group].mean()) for name, r in rewards.items()}
        whole = sum(parts.values())
        scale = 1 / (whole.std(ddof=1) + 1e-4) if scaled else 1
        for member in np.flatnonzero(~masked[group]):
            for name in sums:
                sums[name] += scale * parts[name][member] * scale * whole[member]
    found = teaching(rewards, weights, masked=masked, scaled=scaled)
    assert [each.share for each in found.rewards] == pytest.approx(
        [s / sum(sums.values()) for s in sums.values()]
    )
    assert found.minor_share == pytest.approx(found.rewards[1].share)


def test_a_rare_right_answer_leaves_most_groups_to_the_format():
    rng = np.random.default_rng(0)
    rewards = {"format": 1.0 * (rng.random((4000, 8)) < 0.5), "correct": 1.0 * (rng.random((4000, 8)) < 0.03)}
    found = teaching(rewards)
    assert (found.main, found.tied) == ("correct", pytest.approx(2 / 256 * 0.97**8, abs=0.004))
    assert found.rewards[0].alone == pytest.approx(0.97**8 * (1 - 2 / 256), abs=0.02)
    assert found.minor_share == pytest.approx(0.25 / (0.25 + 0.03 * 0.97), abs=0.01)


def test_a_masked_response_is_in_the_baseline_and_an_unscored_one_is_not():
    rewards = np.array([[1, 1, 0], [1, 0, 0], [0, 0.5, 1], [1, 1, NAN], [NAN] * 3])
    masked = np.array([[0, 0, 1], [1, 1, 1], [1, 0, 1], [0, 0, 0], [0, 0, 0]], bool)
    assert tied(rewards).tolist() == [False, False, False, True, True]
    assert without_signal(rewards, masked).tolist() == [False, True, True, True, True]
    assert teaching({"r": np.ones((3, 4))}).rewards[0].share is None


@pytest.mark.parametrize(
    ("sizes", "main"),
    [
        ({"format_reward": 1, "accuracy_reward": 0}, "accuracy_reward"),
        ({"answer_format": 1, "judge": 1}, "judge"),
        ({"a": 1, "b": 0.2}, "a"),
        ({"a": 1, "b": 1}, None),
    ],
)
def test_the_main_reward(sizes, main):
    assert main_reward({name: np.array([0, size]) for name, size in sizes.items()}) == main


def test_prompts_are_judged_over_all_their_groups_and_written_as_given(tmp_path):
    chat = [{"role": "user", "content": "=1+1"}]
    passed, level = passes(np.array([[2, 2], [0, 0], [2, 2], [0, 0], [0, NAN]]))
    found = solved([chat, "mixed", "hard", "once"], passed, np.array([0, 1, 1, 2, 3]))
    assert (level, found.prompts) == (2, 3)
    rows = [json.loads(line) for line in found.write(tmp_path / "a.jsonl").read_text().splitlines()]
    assert rows == [{"prompt": chat, "solved": "always"}, {"prompt": "hard", "solved": "never"}]
    assert not passes(np.zeros((2, 2)))[0].any()
    assert passes(np.random.default_rng(0).random((20, 4))) is None
