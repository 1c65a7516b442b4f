"""What each trainer is known to compute, measured against autograd on a task with every group listed."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("trl")

from rl4llm.losses.script import Layout  # noqa: E402
from tests.trainers import tiny_task as task  # noqa: E402

FLOAT32 = 2e-5
KLS = ("forward", "reverse", "sequence")


def assert_follows(gradient, kind):
    distances = {name: task.distance(gradient, task.kl_gradient(name)) for name in KLS}
    assert distances.pop(kind) < FLOAT32
    assert min(distances.values()) > 0.01


@pytest.mark.parametrize("size", [2, 3])
def test_trl_dr_grpo_is_the_true_gradient_times_g_minus_1_over_g(target, size):
    trainer = target("trl", loss_type="dr_grpo", scale_rewards="none", max_completion_length=2048)
    expected = task.true_gradient() * (size - 1) / size / 2048
    assert task.distance(task.expected_gradient(trainer, size), expected) < FLOAT32


@pytest.mark.parametrize("size", [2, 3])
def test_trl_rloo_is_unbiased(target, size):
    trainer = target("trl", trainer="RLOOTrainer", beta=0)
    assert task.distance(task.expected_gradient(trainer, size), task.true_gradient()) < FLOAT32


def test_trl_dpo_has_the_exact_dpo_gradient(target):
    pairs = [(0, 1), (3, 2), (4, 0), (1, 5)]

    def log_likelihood(table):
        ratios = task.response_logprobs(table) - task.response_logprobs(torch.tensor(task.REFERENCE))
        margins = torch.stack([ratios[chosen] - ratios[rejected] for chosen, rejected in pairs])
        return torch.nn.functional.logsigmoid(0.3 * margins).mean()

    measured = task.table_gradient(
        target("trl", trainer="DPOTrainer", beta=0.3), pairs, reference=task.REFERENCE
    )
    assert task.distance(measured, task.gradient_of(log_likelihood)) < FLOAT32


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"use_bias_correction_kl": False}, "forward"),
        ({"use_bias_correction_kl": True}, "reverse"),
        ({}, "reverse"),
        ({"importance_sampling_level": "sequence"}, "reverse"),
    ],
)
def test_trl_grpo_follows_a_per_token_kl(target, settings, kind):
    trainer = target("trl", loss_type="dr_grpo", max_completion_length=16, beta=0.5, **settings)
    assert_follows(task.expected_kl_gradient(trainer) * 16 / 0.5, kind)


def test_trl_rloo_follows_the_sequence_kl(target):
    assert_follows(
        task.expected_kl_gradient(target("trl", trainer="RLOOTrainer", beta=0.5)) / 0.5, "sequence"
    )


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("settings", [{"loss_type": "bnpo"}, {"entropy_coef": 0.5}])
def test_trl_micro_batches_move_bnpo_and_the_entropy_bonus(target, settings, count):
    assert 0.005 < task.moved_by_split(target("trl", **settings), Layout(count)) < 0.35


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"])
def test_trl_micro_batches_move_no_other_loss_type(target, loss_type):
    trainer = target("trl", loss_type=loss_type)
    assert max(task.moved_by_split(trainer, Layout(count)) for count in (2, 4, 8)) < FLOAT32


def verl_kl(target, kind):
    settings = {"use_kl_loss": True, "kl_loss_coef": 1, "loss_agg_mode": "seq-mean-token-sum"}
    return task.expected_kl_gradient(target("verl", adv_estimator="grpo", kl_loss_type=kind, **settings))


def test_verl_k1_loss_has_no_expected_gradient(target):
    assert np.abs(verl_kl(target, "k1")).max() < 1e-10


@pytest.mark.parametrize(("name", "kind"), [("k3", "forward"), ("k2", "reverse"), ("k3+", "reverse")])
def test_verl_kl_losses_follow_per_token_kls(target, name, kind):
    assert_follows(verl_kl(target, name), kind)


def test_verl_computes_in_float64(target):
    trainer = target("verl", adv_estimator="rloo", loss_agg_mode="seq-mean-token-sum")
    assert task.distance(task.expected_gradient(trainer, 3), task.true_gradient()) < 1e-10


@pytest.mark.parametrize(("estimator", "scale"), [("rloo", 1), ("dr_grpo", 2 / 3)])
def test_openrlhf_scales(target, estimator, scale):
    """Its token mean divides by the batch's mean length, which is 8/3 when every group is listed."""
    measured = task.expected_gradient(target("openrlhf", estimator=estimator), 3) * 8 / 3
    assert task.distance(measured, scale * task.true_gradient()) < FLOAT32
