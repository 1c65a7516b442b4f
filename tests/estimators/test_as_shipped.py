"""The catalogue's newer pieces against the functions that TRL and verl ship, on random batches."""

from types import SimpleNamespace

import numpy as np
import pytest

import rl4llm
from rl4llm.estimators.batch import Batch
from tests.trainers.conftest import need

torch = pytest.importorskip("torch")
GROUPS, SIZE, WIDTH = 3, 5, 7


@pytest.fixture(params=range(3))
def batch(request):
    rng = np.random.default_rng(request.param)
    logits = rng.normal(size=(GROUPS, SIZE, WIDTH, 1, 3)) + rng.normal(0, 0.7, (GROUPS, SIZE, WIDTH, 4, 3))
    tables = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    tokens = rng.integers(3, size=(GROUPS, SIZE, WIDTH))
    now, old, sampler, _ = np.moveaxis(np.take_along_axis(tables, tokens[..., None, None], -1)[..., 0], -1, 0)
    return Batch(
        mask=np.arange(WIDTH) < rng.integers(1, WIDTH + 1, (GROUPS, SIZE, 1)),
        rewards=rng.choice([0, 0.3, 1, 2.5], (GROUPS, SIZE)),
        logprobs=now,
        old_logprobs=old,
        sampler_logprobs=sampler,
        entropies=rng.uniform(size=tokens.shape),
        tokens=tokens,
        distributions=tables,
    )


def rows(array):
    return torch.tensor(np.array(array, dtype=float)).flatten(0, 1)


def advantages(spelling, batch):
    return rows(rl4llm.estimator(spelling).advantage(batch) * batch.mask)


def assert_gradient(spelling, batch, loss):
    logprobs = rows(batch.logprobs).requires_grad_()
    loss(logprobs, rows(batch.old_logprobs), advantages(spelling, batch), rows(batch.mask)).backward()
    torch.testing.assert_close(
        rows(rl4llm.estimator(spelling).weigh(batch).tokens), -logprobs.grad, rtol=1e-6, atol=1e-9
    )


class Options(dict):
    __getattr__ = dict.get


@pytest.fixture
def verl():
    need("verl")
    from rl4llm.trainers.verl import code  # noqa: F401, I001  (stands in for its GPU packages)
    from verl.trainer.ppo import core_algos

    return core_algos


@pytest.fixture
def trl():
    need("trl")
    from trl import GRPOTrainer

    return GRPOTrainer


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("dppo_tv", "(low=0.1, high=0.15, cap=3)"),
        ("dppo_kl", "(low=0.1, high=0.15, cap=3)"),
        ("geo_mean", "(low=0.1, high=0.15)"),
        ("dro", "(tau=0.3)"),
    ],
)
def test_verls_losses_by_its_own_names(verl, batch, mode, options):
    config = Options(clip_ratio_low=0.1, clip_ratio_high=0.15, clip_ratio_c=3.0, global_batch_info={})
    config["policy_loss"] = Options(dro_beta=0.3)
    shipped = verl.get_policy_loss_fn(mode)
    assert_gradient(mode + options, batch, lambda now, old, *rest: shipped(old, now, *rest, config=config)[0])


@pytest.mark.parametrize("name", ["optimal_token_baseline", "grpo_passk"])
def test_verls_advantages_by_its_own_names(verl, batch, name):
    shipped, _ = verl.get_adv_estimator_fn(name)(
        token_level_rewards=rows(batch.paid),
        response_mask=rows(batch.mask),
        index=np.arange(GROUPS).repeat(SIZE),
        old_log_probs=rows(batch.old_logprobs),
        sum_pi_squared=rows(np.exp(2 * batch.distributions[..., 1, :]).sum(-1)),
        epsilon=1e-6,
        config={},
    )
    torch.testing.assert_close(advantages(f"{name}(eps=1e-6)", batch), shipped)


def test_trls_vespo(trl, batch):
    def loss(now, old, gains, mask):
        mismatch = (old - rows(batch.sampler_logprobs)).exp()
        weights = trl.get_gamma_weights(gains[:, :1], now - old, mask, mismatch)
        return -(weights * gains * now).sum() / mask.sum()

    assert_gradient("vespo", batch, loss)


def test_trls_off_policy_mask(trl, batch):
    def loss(now, old, gains, mask):
        kept = trl.get_off_policy_mask(gains[:, :1], now, rows(batch.sampler_logprobs), mask, 0.1)
        assert 0 < kept.mean() < 1
        return -(kept * gains * now).sum() / mask.sum()

    assert_gradient("off-policy-mask(delta=0.1, rule=none)", batch, loss)


@pytest.mark.parametrize("share", [0.2, 0.5, 1.0])
def test_trls_top_entropy_mask(trl, batch, share):
    alone = SimpleNamespace(pad_across_processes=lambda local, **_: local, gather=lambda local: local)
    kept = trl.get_high_entropy_mask(
        SimpleNamespace(accelerator=alone), rows(batch.entropies).float(), rows(batch.mask), 1 - share
    )
    torch.testing.assert_close(
        advantages(f"top-entropy(share={share})", batch), kept * advantages("dapo", batch)
    )


def test_trls_overlong_penalty(trl, batch):
    from trl.rewards import get_soft_overlong_punishment

    costs = get_soft_overlong_punishment(6, 3)([[0] * length for length in batch.lengths.ravel()])
    shaped = Batch(batch.mask, batch.rewards + np.reshape(costs, batch.rewards.shape))
    torch.testing.assert_close(
        advantages("dapo-overlong(limit=6, buffer=3)", batch), advantages("dapo", shaped)
    )


def test_kimi_is_its_regression(batch):
    def loss(now, old, gains, mask):
        return ((gains[:, 0] - 0.3 * ((now - old) * mask).sum(1)) ** 2).mean() / (2 * 0.3)

    assert_gradient("kimi(tau=0.3)", batch, loss)


def test_a_leave_one_out_deviation_keeps_its_digits_beside_an_outlier():
    rewards = np.array([[0.3] * 7 + [1.0], [0.0] * 6 + [1e-9, 1.0]])
    found = rl4llm.estimator("leave-one-out-deviation(eps=0)").advantage(
        Batch(np.ones((2, 8, 1)) > 0, rewards)
    )
    assert found[:, -1, 0] == pytest.approx([0.7, (1 - 1e-9 / 7) / (1e-9 / np.sqrt(7))], rel=1e-12)
