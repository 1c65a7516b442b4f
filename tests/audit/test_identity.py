from dataclasses import replace

import numpy as np
import polgrad
import pytest
import torch

import rl4llm
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.ratios.base import NO_RATIO
from tests.audit.conftest import sampled
from tests.audit.test_checks import in_float32
from tests.audit.zoo import composed, polgrad_presets, recent
from tests.audit.zoo.load import BUGS, RIGHT, TEXTBOOK

CLIPPED = {"clip_range": [0.8, 1.2]}
STANDARDISED = {"ddof": 1, "epsilon": 1e-4}
EXPECTED = {
    "reinforce": ("reinforce", {"scale": 1, "aggregation": "token-sum"}),
    "rloo": ("rloo(kl=k1-reward, beta=0.05)", {"scale": 1, "kl": "k1-reward", "beta": 0.05}),
    "grpo": ("grpo(kl=k3-loss, beta=0.04)", {"aggregation": "response-mean", **STANDARDISED, **CLIPPED}),
    "dr_grpo": ("dr-grpo", {"aggregation": "max-length", "max_length": 1024, **CLIPPED}),
    "dapo": ("dapo", {"aggregation": "batch-mean", "clip_range": [0.8, 1.28], **STANDARDISED}),
    "gspo": ("gspo", {"clip_range": [0.9997, 1.0004]}),
    "cispo": ("cispo", {"cap_range": [0, 5]}),
    "ppo": ("dapo(ratio=clip, entropy_bonus=0.01)", {"entropy_bonus": 0.01, **CLIPPED}),
}


def assert_constants(found, expected):
    for key, value in expected.items():
        assert found.constants.get(key) == (
            value if isinstance(value, str) else pytest.approx(value, rel=1e-4)
        ), key


@pytest.mark.parametrize("precision", [lambda function: function, in_float32], ids=["float64", "float32"])
@pytest.mark.parametrize("name", sampled(TEXTBOOK, 3))
def test_textbook_losses(identity, name, precision):
    found = identity(precision(TEXTBOOK[name]))
    assert found.matches == (EXPECTED[name][0],)
    assert not found.exceptions
    assert_constants(found, EXPECTED[name][1])


@pytest.mark.parametrize("seed", sampled(range(14), 4))
def test_constants_of_a_random_composition_are_recovered(identity, seed):
    loss, constants = composed.draw(seed)
    found = identity(loss)
    assert found.matches, found.summary
    assert_constants(found, constants)
    assert ("kl" in found.constants) == ("kl" in constants)


def test_a_match_is_a_spelling_with_the_same_gradient(identity):
    settings = {"clip": 0.13, "beta": 0.3}
    (spelling,) = identity(TEXTBOOK["grpo"], **settings).matches
    rng = np.random.default_rng(7)
    now, old, ref = rng.uniform(-1.5, -1, (3, 2, 5, 6))
    mask, rewards = np.arange(6) < rng.integers(1, 7, (2, 5, 1)), rng.normal(size=(2, 5))
    batch = Batch(mask=mask, rewards=rewards, logprobs=now, old_logprobs=old, ref_logprobs=ref)
    inputs = [torch.tensor(x).flatten(0, 1) for x in (now, old, ref, mask, rewards)]
    TEXTBOOK["grpo"](inputs[0].requires_grad_(), *inputs[1:], 5, **settings).backward()
    weights = rl4llm.estimator(spelling).weigh(batch).tokens
    np.testing.assert_allclose(weights.reshape(10, 6), -inputs[0].grad, atol=1e-12)


def test_names_and_options_do_not_count(identity):
    def grpo(logprobs, ref_logprobs, mask, rewards, group_size, loss_type="grpo", beta=0.5):
        return 3 * TEXTBOOK["rloo"](logprobs, ref_logprobs, mask, rewards, group_size, beta=0.2)

    assert identity(grpo).summary == "3 times rloo(kl=k1-reward, beta=0.2)"


@pytest.mark.parametrize(
    ("name", "match"),
    sampled(
        [
            ("python_loops", "rloo"),
            ("length_weighted_baseline", "opo"),
            ("dynamic_sampling", "dapo-dynamic(eps=1e-06)"),
            ("reinforce_plus_plus", "reinforce++(kl=k1-reward, beta=0.01)"),
            ("row_by_row_softmax", "grpo(eps=1e-06, kl=k3-loss, beta=0.04)"),
            ("ratio_times_k3", "dapo(ratio=clip, kl=k3-ratio-loss, beta=0.05)"),
            ("truncated_correction", "dapo(ratio=clip, correction=truncated)"),
            ("sapo", "sapo"),
            ("off_policy_sequence_mask", "off-policy-mask(delta=0.1)"),
            ("probability_trust_region", "dppo-tv(low=0.2, high=0.2, cap=inf)"),
            ("gae_over_kept_tokens", "gae(lam=0.9)"),
            ("offline_dpo", "dpo(beta=0.1)"),
            ("names_everything_and_uses_rewards", "group-mean"),
            ("scatter_sums", "grpo(ddof=0, eps=0) with the divisor √(σ² + 1e-06)"),
            (
                "entropy_averaged_by_itself",
                "reinforce(entropy_bonus=0.01) with the entropy under its own batch-mean",
            ),
            (
                "kl_averaged_by_itself",
                "dapo(eps=1e-06, ratio=clip, kl=k3-loss, beta=0.01) "
                "with the KL term under its own response-mean",
            ),
        ],
        5,
    ),
)
def test_losses_in_other_styles(identity, name, match):
    assert identity(RIGHT[name]).matches == (match,)


@pytest.mark.parametrize("function", sampled(recent.SPELLINGS, 6))
def test_recent_losses(identity, function):
    found = identity(function)
    assert found.matches == (recent.SPELLINGS[function],)
    assert not found.exceptions


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [recent.dppo_kl, recent.prime_rl, recent.vespo, recent.kimi, recent.overlong]
)
def test_recent_losses_in_float32(identity, function):
    assert identity(in_float32(function)).matches == (recent.SPELLINGS[function],)


@pytest.mark.parametrize("name", ["other-prompts", "james-stein", "vl-norm"])
def test_entries_that_read_other_groups_or_lengths(identity, name):
    def loss(logprobs, mask, rewards, group_size):
        shape = (-1, group_size, mask.shape[1])
        batch = Batch(mask=mask.bool().numpy().reshape(shape), rewards=rewards.numpy().reshape(shape[:2]))
        weights = replace(rl4llm.estimator(name), ratio=NO_RATIO).weigh(batch).tokens
        return -(torch.tensor(weights).view_as(mask) * logprobs).sum()

    assert identity(loss).matches == (name,)


def test_a_loss_in_bfloat16(identity):
    def ppo(logprobs, old_logprobs, mask, advantages):
        ratio, gain = (logprobs.bfloat16() - old_logprobs.bfloat16()).exp(), advantages.bfloat16()[:, None]
        return -(torch.minimum(ratio * gain, ratio.clamp(0.8, 1.28) * gain) * mask).sum() / mask.sum()

    assert identity(ppo).matches == ("dapo",)


def test_losses_that_agree_on_policy_are_all_listed(identity):
    found = identity(RIGHT["numpy_advantages"])
    assert [match.partition("(")[0] for match in found.matches] == ["grpo", "gspo", "sapo"]
    assert any("clip range" in line for line in found.open)


@pytest.mark.parametrize(
    "name",
    sampled(
        [
            "clamped_at_two",
            "root_length",
            "constant_baseline",
            "z_loss",
            "median_baseline",
        ],
        3,
    ),
)
def test_a_near_miss_is_no_match(identity, name):
    found = identity(RIGHT[name])
    assert not found.matches
    assert found.summary.startswith(f"no match. The nearest is {found.nearest}")


def test_a_broken_loss_is_not_taken_for_its_repair(identity):
    broken, repaired = identity(BUGS["clipping"]), identity(BUGS["clipping_fixed"])
    assert broken.matches == ("reinforce(ratio=clip(low=1, dual=1.2))",)
    assert repaired.matches == ("reinforce(ratio=clip)",)
    assert ["PPO" in each.summary for each in (broken, repaired)] == [False, True]
    assert identity(BUGS["kl_gradient"]).constants["kl"] == "k1-loss"


def test_a_clamp_that_acts_only_at_extremes_is_an_exception(identity):
    found = identity(RIGHT["nan_to_num_and_clamp"])
    assert found.exceptions == ("with one success in a large group",)
    assert found.summary.endswith(", except with one success in a large group")


def test_a_guard_on_the_log_ratio_is_an_exception(identity):
    assert identity(RIGHT["guarded_log_ratio"]).exceptions == ("at a ratio of about 0.05",)


@pytest.mark.parametrize("name", sampled(["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "grpo_tis"], 7))
def test_polgrad_presets_are_what_their_names_say(identity, name):
    found, spec = identity(polgrad_presets.whole(name)), polgrad.get_algorithm(name)
    assert found.matches[0].partition("(")[0] == name.removesuffix("_tis").replace("_", "-")
    kl = spec.kl_reward or spec.loss.kl
    assert found.constants.get("beta") == (kl and kl.coef)
