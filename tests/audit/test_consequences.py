import itertools

import numpy as np
import pytest

import rl4llm
from rl4llm.audit import audit, small_task
from rl4llm.audit.consequences import consequences
from rl4llm.audit.identity import identify
from rl4llm.audit.run import opened
from tests.audit.conftest import sampled
from tests.audit.zoo.load import BUGS, RIGHT, TEXTBOOK

REWARDS = np.array([1.0, 0.0, 0.0, 1.0])


def test_an_identified_loss_gets_the_exact_engines_figures():
    found = audit(TEXTBOOK["grpo"], settings={"beta": 0.5}).consequences
    assert found.source == "exact engine"
    for row in found.bias:
        expected = rl4llm.compare("grpo", row.task).row("grpo")
        assert (row.scale, row.cosine, row.variance) == pytest.approx(
            (expected.scale, expected.cosine, expected.variance)
        )
    rest = rl4llm.fixed_point("grpo", kl="k3-loss", beta=0.5).rows[-1]
    assert found.fixed_point.kl_to_optimal == pytest.approx(rest.kl_to_optimal)
    text = " ".join(found.sentences)
    assert f"rests {rest.kl_to_optimal:.2g} nats from π*" in text
    assert "loss is 0 at the first step while its gradient is not: that is normal" in text


def test_a_factor_scales_the_figures_and_leaves_the_fixed_point():
    def tripled(logprobs, ref_logprobs, mask, rewards, group_size):
        return 3 * TEXTBOOK["rloo"](logprobs, ref_logprobs, mask, rewards, group_size)

    found, plain = audit(tripled).consequences, rl4llm.compare("rloo").row("rloo")
    assert (found.bias[0].scale, found.bias[0].variance) == pytest.approx((3, 9 * plain.variance))
    assert found.fixed_point.beta == 0.05
    assert found.fixed_point.kl_to_optimal < 1e-9


def test_a_kl_term_averaged_apart_acts_with_another_beta():
    def summed_beside_a_mean(logprobs, ref_logprobs, mask, rewards):
        k2 = ((logprobs - ref_logprobs) ** 2 / 2 * mask).sum() / mask.sum()
        return TEXTBOOK["reinforce"](logprobs, mask, rewards) + 0.8 * k2

    found = audit(summed_beside_a_mean).consequences
    expected = rl4llm.fixed_point("reinforce", kl="k2-loss", beta=0.8 / 4).rows[-1]
    assert (found.fixed_point.beta, found.fixed_point.reward) == pytest.approx((0.2, expected.reward))


@pytest.mark.slow
def test_a_kl_term_with_no_pull_has_no_fixed_point():
    found = audit(BUGS["kl_gradient"]).consequences
    assert found.fixed_point is None
    assert "nothing holds it" in " ".join(found.sentences)


def test_an_unidentified_loss_is_run_on_every_group():
    found = audit(RIGHT["median_baseline"]).consequences
    assert found.source == "the target itself"
    # The small task again, from scratch: three states, each with logits for a and b.
    chances, scores = np.zeros(4), np.zeros((4, 3, 2))
    for response, (first, second) in enumerate(itertools.product(range(2), repeat=2)):
        start, then = (np.array([p, 1 - p]) for p in small_task.CHANCES[[0, 1 + first]])
        chances[response] = start[first] * then[second]
        scores[response, 0], scores[response, 1 + first] = np.eye(2)[first] - start, np.eye(2)[second] - then
    scores, groups = scores.reshape(4, -1), np.array(list(itertools.product(range(4), repeat=4)))
    rewards, weights = REWARDS[groups], chances[groups].prod(1)
    estimates = ((rewards - np.median(rewards, 1, keepdims=True))[..., None] * scores[groups]).mean(1)
    mean, true = weights @ estimates, (chances * REWARDS) @ scores
    (row,) = found.bias
    assert row.scale == pytest.approx(mean @ true / (true @ true))
    assert row.variance == pytest.approx(weights @ (estimates**2).sum(1) - mean @ mean)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scale"), [("python_loops", 1), ("names_everything_and_uses_rewards", 3 / 4)]
)
def test_listing_gives_the_known_scales(name, scale):
    with opened(RIGHT[name], {}) as subject:
        row = small_task.measured(subject)[0].rows[-1]
    assert (row.scale, row.cosine) == pytest.approx((scale, 1))


def worked_out(function):
    with opened(function, {}) as subject, np.errstate(all="ignore"):
        identity, model = identify(subject)
        return identity, consequences(subject, identity, model)


def test_a_slow_target_is_run_once_for_all_the_orders_of_a_group():
    with opened(RIGHT["median_baseline"], {}) as subject:
        ordered = small_task.measured(subject)[0].rows[-1]
        subject.slow, run, calls = True, subject.target.run, []
        subject.target.run = lambda script: calls.append(script) or run(script)
        compared, how = small_task.measured(subject)
    row = compared.rows[-1]
    # The rest find out that its groups do not depend on each other.
    assert 35 < len(calls) < 35 + 100
    assert "assuming that the order within a group does not matter" in how
    assert (row.scale, row.cosine, row.variance) == pytest.approx(
        (ordered.scale, ordered.cosine, ordered.variance)
    )


@pytest.mark.parametrize("seed", sampled(range(8), 8))
def test_no_rounding_is_shown_at_a_tiny_beta_or_a_large_scale(seed):
    """RLOO with k1 in the reward is unbiased and rests at π*, whose figures have a closed form."""
    rng = np.random.default_rng(seed)
    beta = float(f"{10 ** rng.uniform(*[(-12, -4), (-4, -1), (2, 8)][seed % 3]):.1g}")
    factor = float(f"{10 ** rng.uniform(-12, 12):.1g}")

    def scaled(logprobs, ref_logprobs, mask, rewards, group_size):
        return factor * TEXTBOOK["rloo"](logprobs, ref_logprobs, mask, rewards, group_size, beta)

    identity, found = worked_out(scaled)
    plain = {row.task: rl4llm.compare("rloo", row.task).rows[-1] for row in found.bias if row.task != "small"}
    by_length = "use each task's own" in found.sentences[0]
    for row in found.bias:
        times = 1 / rl4llm.make_task(row.task).language.length if by_length else factor
        assert (row.scale, row.cosine) == pytest.approx((times, 1), rel=1e-4, abs=0)
        if row.task in plain:
            assert row.variance == pytest.approx(times**2 * plain[row.task].variance, rel=1e-4, abs=0)
    text = " ".join(found.sentences)
    assert "pulls" not in text
    assert "nothing holds" not in text
    assert "no KL term" not in text
    if "beta" in identity.constants:
        assert identity.constants["beta"] == pytest.approx(beta, rel=1e-3, abs=0)
    if rest := found.fixed_point:
        rates = np.array([row.pass_rate for row in rl4llm.compare("rloo").rows[:-1]], dtype=np.longdouble)
        normaliser = rates + (1 - rates) * np.exp(np.longdouble(-1) / beta)
        solved = rates / normaliser
        to_ref = np.mean((solved - 1) / beta - np.log(normaliser))
        assert (rest.reward, rest.kl_to_optimal) == (pytest.approx(solved.mean()), 0)
        assert rest.kl_to_ref == pytest.approx(to_ref if to_ref > 1e-12 else 0, rel=1e-3, abs=0)
        assert "rests at π*" in text


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1e6, 1e12, 1e15])
def test_a_figure_that_rounding_swamps_is_null_with_its_reason(offset):
    def shifted(logprobs, mask, rewards):
        return -((rewards + offset) * (logprobs * mask).sum(1)).mean()

    with opened(shifted, {}) as subject:
        found = consequences(subject, identify(subject)[0], None)
    (row,) = found.bias
    if offset == 1e6:
        assert (row.scale, row.cosine) == pytest.approx((1, 1))
        assert ": unbiased." in found.sentences[1]
    else:
        assert (row.scale, row.cosine, row.useful_snr) == (None, None, None)
        assert "lost to rounding" in row.reason
        assert found.sentences[1].endswith(f"its direction is not known: {row.reason}.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("beta", "factor", "words"),
    [(1e-13, 1, "KL term is too small to measure"), (0.05, 1e-13, "scale 1.00e-13")],
)
def test_a_kl_term_below_the_audits_resolution_is_not_denied(beta, factor, words):
    def scaled(logprobs, ref_logprobs, mask, rewards, group_size):
        return factor * TEXTBOOK["rloo"](logprobs, ref_logprobs, mask, rewards, group_size, beta)

    text = " ".join(worked_out(scaled)[1].sentences)
    assert words in text
    assert "no KL term" not in text


def test_a_division_by_the_share_of_rewarded_responses_is_a_constant_in_a_large_batch():
    def gpg(logprobs, mask, rewards, group_size):
        groups = rewards.view(-1, group_size)
        advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
        return -(advantages * logprobs * mask).sum() / (rewards != 0).sum().clamp(min=1)

    found = audit(gpg).consequences
    assert [each.task for each in found.bias] == ["default", "eos"]
    for each in found.bias:
        rate = rl4llm.compare("rloo", each.task).rows[-1].pass_rate
        assert (each.scale, each.cosine) == pytest.approx((7 / 8 / rate, 1.0))
