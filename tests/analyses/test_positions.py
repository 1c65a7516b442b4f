import numpy as np
import pytest

import rl4llm
from rl4llm.core.rollouts import listing
from rl4llm.errors import UsageError

EOS = rl4llm.eos_testbed(vocab=3, length=3)


@pytest.mark.parametrize(
    "name", ["reinforce", "rloo", "grpo", "dapo", "gae(noise=0.2)", "rloo(kl=full-loss)"]
)
def test_positions_add_up_to_the_whole(name):
    at = rl4llm.optimal_policy(EOS, 2.0)
    whole, parts = rl4llm.moments(EOS, name, at=at), rl4llm.by_position(EOS, name, at=at)
    assert parts.variance.sum(1) == pytest.approx(whole.variance, rel=1e-11)
    assert parts.signal.sum(1) == pytest.approx((whole.mean**2).sum((1, 2)), rel=1e-11)
    assert min(parts.choice.min(), parts.follow.min()) >= 0


def test_the_split_against_a_list_of_responses():
    every, found = listing(EOS), rl4llm.by_position(EOS, "reinforce", group_size=1)
    chance, vocab = every.probs(EOS.reference), EOS.language.vocab
    for x, t in np.ndindex(found.choice.shape):
        there = every.mask[x, :, t]
        edges, p, r = every.edges[x, there, t], chance[x, there], every.rewards[x, there]
        states, tokens = np.divmod(edges, vocab)
        scores = np.zeros((len(p), states.max() + 1, vocab))
        scores[np.arange(len(p)), states] = (
            np.eye(vocab)[tokens] - EOS.reference.probs.reshape(-1, vocab)[states]
        )
        worth = np.array([np.average(r[edges == edge], weights=p[edges == edge]) for edge in edges])
        energy, signal = (scores**2).sum((1, 2)), (np.tensordot(p * r, scores, 1) ** 2).sum()
        assert found.signal[x, t] == pytest.approx(signal)
        assert found.choice[x, t] == pytest.approx(p @ (worth**2 * energy) - signal)
        assert found.follow[x, t] == pytest.approx(p @ ((r - worth) ** 2 * energy), abs=1e-15)
    assert not found.coupling.any()


def test_the_exact_advantage_removes_all_that_follows():
    exact, sampled = (rl4llm.by_position(EOS, name) for name in ("exact-advantage", "state-value-baseline"))
    assert not exact.follow.any()
    assert sampled.follow[:, 0].min() > 0
    assert exact.choice == pytest.approx(sampled.choice)


def test_without_a_route_it_says_why():
    with pytest.raises(UsageError, match="no exact figures by position"):
        rl4llm.by_position(rl4llm.make_task("reward-model"), "grpo")
