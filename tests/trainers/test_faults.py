"""Each fault that docs/evidence/faults.md lists in a trainer: its command finds it, and it is real.

The confirmations run the trainer around a transformer, and use neither a target nor a check.
"""

from importlib import import_module, metadata

import numpy as np
import pytest

pytest.importorskip("transformers")

import torch

from rl4llm.audit.checks import run_check
from rl4llm.audit.run import opened
from tests.trainers import network as net
from tests.trainers.conftest import need
from tests.trainers.faults_page import PAGE, listed
from tests.trainers.tiny_task import distance

SAME = 1e-5
ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"


def plain(name):
    need(name)
    return import_module(f"tests.trainers.plain_{name}")


def test_every_row_about_a_trainer_is_read():
    rows = [line for line in PAGE.read_text("utf-8").splitlines() if line.startswith("| ")]
    assert len(listed()) == sum(row.split()[1] in ("TRL", "verl", "OpenRLHF") for row in rows) > 0


@pytest.mark.parametrize("fault", [fault for fault in listed() if not fault.fixed_in], ids=str)
@pytest.mark.slow
def test_the_command_fails_that_check(fault):
    need(fault.trainer)
    assert metadata.version(fault.trainer) == fault.version
    with opened(fault.trainer, {}, overrides=fault.overrides) as subject:
        assert run_check(subject, fault.check).status == "fail"


@pytest.mark.slow
def test_trl_averages_bnpo_and_the_entropy_bonus_in_each_micro_batch():
    gradient = plain("trl").gradient
    assert distance(gradient(2), gradient()) < SAME
    assert distance(gradient(2, loss_type="bnpo"), gradient(loss_type="bnpo")) > 0.05
    bonus = {"entropy_coef": 0.1, "rewards": [0.0] * 8}
    assert distance(gradient(2, **bonus), gradient(**bonus)) > 0.05


@pytest.fixture(scope="module")
def verl(tmp_path_factory):
    module = plain("verl")
    folder = module.save_networks(tmp_path_factory.mktemp("networks"))
    return lambda options, rows=8: module.gradient(
        folder, {"algorithm.adv_estimator": "grpo"} | options, rows
    )


def test_verl_ignores_the_corrections_in_bypass_mode(verl):
    asked = {f"{CORRECTION}.rollout_is": "sequence", f"{CORRECTION}.loss_type": "reinforce"}
    asked |= {f"{CORRECTION}.rollout_rs": "token_k1", f"{CORRECTION}.rollout_rs_threshold": "0.8_1.25"}
    bypass = {f"{CORRECTION}.bypass_mode": True}
    assert distance(verl(bypass | asked), verl(bypass)) == 0
    assert distance(verl(asked), verl({})) > 0.1


def test_neither_of_verls_trainers_hands_the_bypass_options_to_the_actor(target):
    """The deprecated one copies them into the driver's configuration, after the workers have theirs."""

    def weights(**settings):
        return target("verl", adv_estimator="grpo", bypass_mode=True, **settings).run(net.SCRIPT).weights

    for use_v1 in (True, False):
        assert distance(weights(use_v1=use_v1, loss_type="reinforce"), weights(use_v1=use_v1)) == 0
    for_the_actor = {"loss_mode": "bypass_mode", "policy_loss.rollout_correction.loss_type": "reinforce"}
    assert distance(weights(**for_the_actor), weights()) > 0.1


def test_verl_sums_the_micro_batches_of_geo_mean(verl):
    options = {f"{ACTOR}.policy_loss.loss_mode": "geo_mean"}
    assert distance(verl(options, 2), 4 * verl(options)) < SAME


def test_verl_divides_by_each_micro_batchs_width(verl):
    options = {f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}
    assert distance(verl(options, 2), verl(options)) > 0.2
    options[f"{ACTOR}.loss_scale_factor"] = 8
    assert distance(verl(options, 2), verl(options)) < SAME


def test_verls_k1_loss_does_not_see_the_reference(verl, monkeypatch, tmp_path):
    options = {"algorithm.adv_estimator": "grpo", f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 1.0}
    monkeypatch.setitem(net.ROLES, "ref", 0.1)
    far = plain("verl").save_networks(tmp_path)
    for kind, sees in (("k1", False), ("k3", True)):
        options[f"{ACTOR}.kl_loss_type"] = kind
        assert (distance(plain("verl").gradient(far, options), verl(options)) > SAME) == sees


@pytest.mark.parametrize(
    ("estimator", "more", "message"),
    [
        ("remax", {}, "reward_baselines"),
        ("gdpo", {"algorithm.gdpo_reward_keys": ["score"]}, '"prompts" not found'),
        ("optimal_token_baseline", {f"{ACTOR}.calculate_sum_pi_squared": True}, "sum_pi_squared"),
        ("tir_optimal_token_baseline", {f"{ACTOR}.calculate_sum_pi_squared": True}, "sum_pi_squared"),
    ],
)
def test_verls_default_trainer_never_fetches_some_estimators_inputs(verl, estimator, more, message):
    with pytest.raises((AssertionError, KeyError, TypeError), match=message):
        verl({"algorithm.adv_estimator": estimator} | more)


def test_openrlhfs_k1_loss_does_not_see_the_reference(monkeypatch):
    def gradients():
        options = {"algo.advantage.estimator": "rloo", "algo.kl.use_loss": True, "algo.kl.init_coef": 1.0}
        return [plain("openrlhf").gradient(options | {"algo.kl.estimator": kind}) for kind in ("k1", "k3")]

    near = gradients()
    monkeypatch.setitem(net.ROLES, "ref", 0.1)
    assert [distance(a, b) > SAME for a, b in zip(gradients(), near, strict=True)] == [False, True]


@pytest.mark.parametrize(("kind", "follows"), [("k1", True), ("k2", False), ("k3", False)])
def test_only_k1_in_openrlhfs_reward_follows_a_kl(kind, follows):
    """For responses of one token, where there are just two KLs, and every response is listed."""
    code = plain("openrlhf").code

    logits = torch.tensor([0.0, 1.0, -1.0], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([1.0, 0.0, 0.5]).log_softmax(0)
    penalty = code.ppo_actor.compute_approx_kl(policy.detach(), reference, kl_estimator=kind)
    objectives = policy.exp() @ penalty, policy.exp() @ (policy - reference), reference.exp() @ -policy
    found, *kls = (torch.autograd.grad(each, logits, retain_graph=True)[0] for each in objectives)
    assert any(torch.cosine_similarity(found, kl, dim=0) > 1 - 1e-6 for kl in kls) == follows


@pytest.mark.parametrize(("gamma", "lam", "moves"), [(1.0, 0.95, True), (0.9, 1.0, True), (1.0, 1.0, False)])
def test_openrlhfs_gae_does_not_step_over_masked_tokens(gamma, lam, moves):
    maker = plain("openrlhf").code.BasePPOTrainer.__init__.__globals__["RemoteExperienceMaker"]

    def advantages(mask):
        mask = torch.tensor([mask])
        rewards = torch.zeros(mask.shape).index_fill(1, torch.tensor(-1), 1.0)
        found, _ = maker.get_advantages_and_returns(None, 0.5 * mask, rewards, mask, gamma, lam)
        return found[mask > 0].numpy()

    assert np.allclose(advantages([1, 0, 0, 1]), advantages([1, 1])) != moves
