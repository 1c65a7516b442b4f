"""verl and OpenRLHF: their options, and our join of their functions."""

import numpy as np
import pytest

pytest.importorskip("torch")

from rl4llm.audit.checks import run_check
from rl4llm.audit.run import opened
from rl4llm.errors import UsageError
from rl4llm.losses.script import Layout
from rl4llm.losses.trainers import all_settings
from tests.audit.trainers import tiny_task as task


@pytest.mark.parametrize("name", ["verl", "openrlhf"])
def test_every_listed_loss_gives_a_gradient(target, name):
    for row in all_settings(name, settings={}):
        gradient = task.table_gradient(target(name, **row), [(0, 1, 4), (3, 2, 5)], reference=task.REFERENCE)
        assert 0 < np.abs(gradient).max() < np.inf, row


def test_verls_choices_come_from_its_registries():
    rows = all_settings("verl", settings={})
    counts = [
        len({row[key] for row in rows if key in row})
        for key in ("adv_estimator", "loss_mode", "loss_agg_mode")
    ]
    assert counts == [14, 12, 5]


@pytest.mark.parametrize(
    ("name", "settings"), [("verl", {"adv_estimator": "grpo"}), ("openrlhf", {"estimator": "rloo"})]
)
def test_micro_batches_are_joined_as_the_trainer_joins_them(target, name, settings):
    assert task.moved_by_split(target(name, **settings), Layout(4)) < 1e-6


def test_a_verl_file_is_read_by_its_dotted_names(target, tmp_path):
    (tmp_path / "ppo.yaml").write_text(
        "defaults: [ppo_trainer, _self_]\n"
        "algorithm: {adv_estimator: grpo, filter_groups: {enable: true}}\n"
        "actor_rollout_ref:\n"
        "  actor: {kl_loss_coef: 1e-2, use_kl_loss: True, optim: {lr: 1e-6}}\n"
        "  rollout: {n: '8', temperature: 1, top_p: 0.9}\n"
        "my_section: {trick: 1}\n"
    )
    loaded = target("verl", tmp_path / "ppo.yaml", **{"+actor.clip_ratio_high": 0.28})
    assert loaded.settings["actor_rollout_ref.actor.kl_loss_coef"] == 0.01
    assert loaded.traits.trained_group_size == 8
    assert {key.name.rpartition(".")[2]: key.use for key in loaded.description.keys} == {
        **dict.fromkeys(
            ["defaults", "adv_estimator", "kl_loss_coef", "use_kl_loss", "clip_ratio_high"], "used"
        ),
        **dict.fromkeys(["enable", "top_p", "trick"], "not covered"),
        **dict.fromkeys(["lr", "temperature"], "irrelevant"),
        "n": "scaled down",
    }


def test_hydras_plus_adds_a_key_that_is_not_covered(target):
    (key,) = target("verl", **{"+reward.reward_kwargs.overlong": True}).description.keys
    assert (key.name, key.use) == ("reward.reward_kwargs.overlong", "not covered")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "warn"), ({"use_dynamic_bsz": False}, "warn"), ({"ppo_micro_batch_size_per_gpu": 4}, "fail")],
)
def test_a_split_fails_only_for_a_user_who_asks_for_micro_batches(settings, expected):
    """verl's geo_mean loss averages over each micro-batch, and its engine then sums them."""
    with opened("verl", {"adv_estimator": "grpo", "loss_mode": "geo_mean", **settings}) as bench:
        check = run_check(bench, "batch-split.equal-lengths")
    assert (check.status, check.figures["scale"]) == (expected, pytest.approx(2))


def test_openrlhf_takes_its_flags_with_or_without_their_sections(target):
    flags = {
        "--algo.advantage.estimator": "rloo",
        "eps_clip_low_high": "0.2 0.28",
        "is_correction_level": False,
    }
    settings = target("openrlhf", **flags).settings
    assert settings["algo.advantage.estimator"] == "rloo"
    assert settings["actor.eps_clip_low_high"] == [0.2, 0.28]
    assert settings["algo.advantage.is_correction_level"] == "off"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("verl", {"adv_estimater": "grpo"}, "did you mean adv_estimator"),
        ("verl", {"algorithm.adv_estimater": "grpo"}, r"did you mean algorithm\.adv_estimator"),
        ("verl", {"loss_mode": "gpso"}, "did you mean .*gspo"),
        ("verl", {"+actor.clip_ratio_hihg": 1}, "did you mean actor.clip_ratio_high"),
        ("verl", {"rollout.n": 0}, "at least 1"),
        ("verl", {"lr": 1}, "write more of its name"),
        ("verl", {"clip_ratio_c": 0.5}, "cannot run .*clip_ratio_c"),
        ("verl", {"trainer": "GRPOTrainer"}, "picks a TRL trainer"),
        ("openrlhf", {"estimator": "drgrpo"}, "did you mean dr_grpo"),
        ("openrlhf", {"eps_clp": 0.1}, "did you mean eps_clip"),
        ("openrlhf", {"eps_clip_low_high": 0.1}, "a low and a high value"),
    ],
)
def test_a_mistake_gets_the_nearest_option(target, name, settings, message):
    with pytest.raises(UsageError, match=message):
        target(name, **settings)
