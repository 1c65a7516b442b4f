"""verl and OpenRLHF: their options."""

import re
from importlib import import_module

import pytest

pytest.importorskip("torch")

from rl4llm.audit.checks import run_check
from rl4llm.audit.run import opened
from rl4llm.errors import UsageError
from rl4llm.trainers import all_settings
from tests.trainers import tiny_task as task
from tests.trainers.conftest import need


def test_verls_choices_come_from_its_registries():
    need("verl")
    rows = all_settings("verl", settings={})
    counts = [
        len({row[key] for row in rows if key in row})
        for key in ("adv_estimator", "loss_mode", "loss_agg_mode")
    ]
    assert counts == [14, 12, 5]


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
        **dict.fromkeys(["temperature", "top_p"], "used"),
        **dict.fromkeys(["enable", "trick"], "not covered"),
        "lr": "irrelevant",
        "n": "scaled down",
    }


def test_hydras_plus_adds_a_key_that_is_not_covered(target):
    (key,) = target("verl", **{"+algorithm.my_trick": True}).description.keys
    assert (key.name, key.use) == ("algorithm.my_trick", "not covered")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "assumes"), ({"use_dynamic_bsz": False}, "assumes"), ({"ppo_micro_batch_size_per_gpu": 4}, "fail")],
)
@pytest.mark.slow
def test_a_split_fails_only_for_a_user_who_asks_for_micro_batches(settings, expected):
    """verl's geo_mean loss averages over each micro-batch, and its engine then sums them."""
    need("verl")
    with opened("verl", {"adv_estimator": "grpo", "loss_mode": "geo_mean", **settings}) as subject:
        check = run_check(subject, "batch-split.equal-lengths")
    assert (check.status, check.figures["scale"]) == (expected, pytest.approx(2))


def test_a_loss_that_picks_tokens_in_each_micro_batch_is_never_failed_for_it(target):
    loaded = target("verl", adv_estimator="grpo", loss_mode="clip_cov", use_dynamic_bsz=True, ranks=2)
    assert not any(layout.declared for layout in loaded.traits.layouts)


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
        ("verl", {"rollout.temperature": 0}, "above 0"),
        ("verl", {"adv_estimator": "remax"}, "reward_baselines.*trainer.use_v1=false"),
        ("openrlhf", {"estimator": "rloo", "n_samples_per_prompt": 1}, "requires n_samples_per_prompt > 1"),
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


UNSAFE = (
    "profiler|critic_warmup|freezing_steps|full_determinism|use_ms|max_images|fsdp_size|checkpointing_en"
    "|enable_ema|enable_sleep|offload|colocate"
)


def _another(value):
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else value


@pytest.mark.parametrize("name", ["verl", "openrlhf"])
def test_no_irrelevant_option_moves_the_gradient(target, name):
    """Every such switch and number is changed at once, and handed to the trainer after all."""
    loaded = target(name, **({"adv_estimator": "grpo", "use_kl_loss": True} if name == "verl" else {}))
    accounts = import_module(f"rl4llm.trainers.{name}.keys")
    defaults = loaded.settings.values
    used = [key for key in defaults if re.fullmatch(accounts.USED, key)]
    changed = {key: _another(value) for key, value in defaults.items() if _another(value) != value}
    changed = {
        key: value
        for key, value in changed.items()
        if accounts.ACCOUNTS.key(key, value, defaults, used).use == "irrelevant"
    }
    # These would delay the first update, seed the process, be refused, or need a real model or a GPU.
    changed = {key: value for key, value in changed.items() if not re.search(UNSAFE, key)}
    assert len(changed) > 50
    groups = [(0, 1, 4), (3, 2, 5)]
    before, after = (
        task.table_gradient(each, groups, reference=task.REFERENCE) for each in (loaded, loaded.but(changed))
    )
    assert before.any()
    assert (before == after).all()


def test_an_option_that_nobody_has_looked_at_is_not_covered(target):
    settings = {"use_prefix_grouper": True, "actor.strategy": "megatron", "trainer.v1.trainer_mode": "sync"}
    assert [key.use for key in target("verl", **settings).description.keys] == [
        "not covered",
        "not covered",
        "irrelevant",
    ]


GRPO = {"adv_estimator": "grpo"}
NARROW = {"rollout_rs": "seq_mean_k1", "rollout_rs_threshold": "0.995_1.005"}


@pytest.mark.parametrize(
    ("name", "settings", "status", "dead"),
    [
        ("verl", GRPO | {"bypass_mode": True, "loss_type": "reinforce", "rollout_is": "sequence"}, "fail", 2),
        (
            "verl",
            GRPO | {"bypass_mode": True, "rollout_rs": "token_k1", "rollout_rs_threshold": "0.5_2"},
            "fail",
            2,
        ),
        ("verl", GRPO | {"rollout_is": "token", "calculate_log_probs": False}, "fail", 1),
        ("verl", GRPO | {"rollout_rs": "seq_sum_k3", "rollout_rs_threshold": 1e9}, "pass", 0),
        ("verl", GRPO | NARROW | {"clip_ratio_low": 3e-4, "loss_mode": "gspo"}, "pass", 0),
        ("verl", GRPO | {"clip_ratio": 0.1}, "warn", 1),
        ("verl", GRPO | {"kl_loss_coef": 0.1}, "warn", 1),
        ("verl", GRPO | {"use_kl_loss": False, "kl_loss_coef": 0.1, "clip_ratio_c": 10}, "pass", 0),
        ("openrlhf", {"estimator": "group_norm", "no_std_norm": True, "eps_clip": 0.1}, "warn", 1),
    ],
)
@pytest.mark.slow
def test_an_option_that_the_trainer_ignores_is_a_finding(name, settings, status, dead):
    need(name)
    with opened(name, settings) as subject:
        check = run_check(subject, "option-dropped.toggle")
    assert (check.status, list(check.figures.values()).count("dead")) == (status, dead)
