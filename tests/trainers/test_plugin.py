"""A plugged-in estimator's gradient is that of one call on the whole batch, however a trainer cuts it up."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("trl")

import torch

import rl4llm
from rl4llm.audit import audit
from rl4llm.errors import UsageError
from rl4llm.estimators.learner import Learner
from rl4llm.losses.script import Layout
from rl4llm.trainers.plugin import register_verl, trl_trainer
from rl4llm.trainers.plugin.rounds import Rollouts, Round
from rl4llm.trainers.plugin.state import FUNCTION_FILE, TABLE_FILE, Plugin
from tests.trainers import network as net
from tests.trainers import plain_trl
from tests.trainers.conftest import need
from tests.trainers.plugged import FRESH, LIMIT, PLAIN, batch_of, expected, plugged, supported
from tests.trainers.tiny_task import distance

TEXTBOOK = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "losses" / "textbook.py"))
SAMPLE = Path(__file__).parents[1] / "formats" / "checkpoint-1"
CUT_UP = Layout(2, ranks=2)
FLOAT32 = 2e-5
HOLES = PLAIN.but(mask=net.SCRIPT.mask)
NEEDS_SAMPLER = ("prime-rl", "off-policy-mask", "vespo")


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    if algorithms := sys.modules.get("verl.trainer.ppo.core_algos"):
        for name in ("tested", "rl4llm"):
            algorithms.ADV_ESTIMATOR_REGISTRY.pop(name, None)
            algorithms.POLICY_LOSS_REGISTRY.pop(name, None)


def weights(name, estimator, folder, script=PLAIN, layout=CUT_UP, **settings):
    need(name)
    return plugged(name, estimator, folder, **settings).run(script.but(layout=layout)).weights


def check(name, entry, folder):
    script, settings = (HOLES if name == "verl" else PLAIN), {}
    if name == "verl" and entry in NEEDS_SAMPLER:
        settings = {"bypass_mode": True}
    found = weights(name, entry, folder, script, **settings)
    assert distance(found, expected(entry, script)) < FLOAT32, entry


@pytest.mark.parametrize("name", ["trl", "verl"])
@pytest.mark.parametrize("entry", ["dr-grpo", "reinforce++", "kimi", "james-stein", "rows-stats", "vespo"])
def test_accumulation_and_ranks_leave_the_gradient_as_it_is(name, entry, tmp_path):
    check(name, entry, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trl", "verl"])
def test_that_holds_for_every_supported_entry(name, tmp_path):
    need(name)
    entries = supported(name)
    assert len(entries) > 35
    for entry in entries:
        check(name, entry, tmp_path)


@pytest.mark.parametrize(
    "spelling",
    [
        "top-entropy",
        "rloo(kl=k1-reward, beta=0.3)",
        "dapo(kl=k3-loss, beta=0.3, aggregation=prompt-mean)",
        "grpo(control=[0.1, 0.4, -0.2, 0.3])",
    ],
)
def test_trl_supplies_entropies_a_reference_and_a_control(spelling, tmp_path):
    assert distance(weights("trl", spelling, tmp_path), expected(spelling, PLAIN)) < FLOAT32


@pytest.mark.parametrize("name", ["trl", "verl"])
def test_several_steps_on_one_round_average_to_its_gradient(name, tmp_path):
    assert distance(weights(name, "dapo", tmp_path, layout=Layout(2, 2)), expected("dapo", PLAIN)) < FLOAT32


@pytest.mark.parametrize(
    ("spelling", "options"),
    [
        ("grpo", {"loss_type": "grpo"}),
        ("dapo", {"beta": 0.1}),
        ("dapo(entropy_bonus=0.1)", {"entropy_coef": 0.1}),
        ("dr-grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ],
)
def test_around_a_transformer_it_is_trls_own_loss_of_that_name(spelling, options):
    kept = {name: value for name, value in options.items() if name == "beta"}
    found = plain_trl.gradient(2, trainer_class=trl_trainer(spelling), **kept)
    assert distance(found, plain_trl.gradient(**options)) < FLOAT32


def test_around_a_transformer_it_is_verls_own_loss_of_that_name(tmp_path):
    need("verl")
    from tests.trainers import plain_verl

    folder = plain_verl.save_networks(tmp_path)
    overrides = register_verl("dapo(eps=1e-6, ratio=dual-clip)", name="tested")
    found = plain_verl.gradient(folder, dict(each.split("=") for each in overrides), 2)
    assert distance(found, plain_verl.gradient(folder, {"algorithm.adv_estimator": "grpo"})) < FLOAT32


def test_verls_kl_in_the_reward_is_paid_token_by_token(target, tmp_path):
    options = {"use_kl_in_reward": True, "kl_coef": 0.3}
    own = target("verl", adv_estimator="reinforce_plus_plus", **options).run(PLAIN).weights
    assert distance(weights("verl", "reinforce++(ratio=dual-clip)", tmp_path, **options), own) < FLOAT32


def token_mean(logprobs, old_logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
    return (
        -(TEXTBOOK["clipped"]((logprobs - old_logprobs).exp(), advantages, 0.2, 0.2) * mask).sum()
        / mask.sum()
    )


def given_advantages(logprobs, old_logprobs, mask, advantages):
    gate = torch.sigmoid(3 * (logprobs - old_logprobs))
    return -(gate * advantages[:, None] * mask).sum() / mask.sum()


def by_rows(logprobs, old_logprobs, mask, advantages):
    return -((((logprobs - old_logprobs) * mask).sum(1) / mask.sum(1)).exp() * advantages).mean()


def with_entropy(logprobs, entropies, mask, rewards):
    return -((rewards[:, None] * logprobs + 0.1 * entropies) * mask).sum() / mask.sum()


def reads_the_others(logprobs, mask, rewards, group_size):
    totals = (logprobs * mask).sum(1)
    return -(totals.view(-1, group_size).softmax(1).view(-1) * rewards).mean()


def gated_by_the_others(logprobs, mask, rewards):
    totals = (logprobs * mask).sum(1)
    return -(totals * rewards).mean() * (totals.mean() < -8.0)


def on_the_whole_batch(loss, script):
    """Autograd on the loss as it is written, with nothing of ours but the advantages."""
    inputs = {
        "logprobs": script.logprobs(),
        "old_logprobs": script.logprobs("old"),
        "ref_logprobs": script.logprobs("ref"),
        "entropies": script.entropies(),
        "mask": 1.0 * script.mask,
        "rewards": script.rewards,
        "advantages": rl4llm.estimator("grpo").advantage(batch_of(script)).ravel(),
    }
    inputs = {name: torch.tensor(each, requires_grad=True) for name, each in inputs.items()}
    offered = inputs | {"group_size": net.SIZE, "total_tokens": int(script.mask.sum())}
    names = loss.__code__.co_varnames[: loss.__code__.co_argcount]
    (-loss(**{name: offered[name] for name in names if name in offered})).backward()
    tokens, entropies = (inputs[name].grad for name in ("logprobs", "entropies"))
    gradient = tokens.numpy()[..., None] * script.scores()
    return (
        gradient
        if entropies is None
        else gradient + entropies.numpy()[..., None] * script.entropy_gradients()
    )


@pytest.mark.parametrize(
    ("name", "loss", "script"),
    [
        *[("trl", loss, PLAIN) for loss in (token_mean, given_advantages, with_entropy, reads_the_others)],
        *[("trl", loss, PLAIN) for loss in (gated_by_the_others, TEXTBOOK["rloo"], TEXTBOOK["grpo"])],
        *[("verl", loss, HOLES) for loss in (given_advantages, by_rows, TEXTBOOK["reinforce"])],
        ("verl", token_mean, FRESH),
    ],
    ids=lambda each: getattr(each, "__name__", each if isinstance(each, str) else ""),
)
def test_a_torch_loss_has_the_gradient_of_one_call_on_the_whole_batch(name, loss, script, tmp_path):
    need(name)
    found = plugged(name, loss, tmp_path).run(script.but(layout=CUT_UP)).gradient(script)
    assert distance(found, on_the_whole_batch(loss, script)) < FLOAT32


def test_only_a_loss_that_reads_the_other_rows_costs_a_second_pass():
    reads = [
        Plugin(rl4llm.estimator(loss), "TRL").reads
        for loss in (token_mean, TEXTBOOK["grpo"], reads_the_others)
    ]
    assert reads == [set(), set(), {"logprobs"}]


def test_a_loss_for_one_group_is_run_on_each(tmp_path):
    def one_group(logprobs, mask, rewards):
        return -((rewards - rewards.mean()) * (logprobs * mask).sum(1)).mean()

    found = weights("trl", rl4llm.estimator(one_group, groups_per_batch=1), tmp_path, FRESH)
    assert distance(found, expected("group-mean", FRESH)) < FLOAT32


def test_a_response_with_no_reward_leaves_its_group(tmp_path):
    rewards = np.where(np.arange(8) == 1, np.nan, FRESH.rewards)
    found = weights("trl", "rloo(aggregation=batch-mean)", tmp_path, FRESH.but(rewards=rewards))
    scored = ~np.isnan(rewards)
    others = [
        np.mean([rewards[j] for j in range(8) if j // 4 == i // 4 and j != i and scored[j]]) for i in range(8)
    ]
    right = np.nan_to_num(rewards - others)[:, None] * FRESH.mask / FRESH.mask[scored].sum()
    assert distance(found, right) < FLOAT32


def test_trls_own_mask_and_correction_keep_their_meaning(target):
    cut = net.SCRIPT.but(mask=PLAIN.mask & (np.arange(8) != 2)[:, None])
    options = {"mask_truncated_completions": True, "use_vllm": True}
    ours = target("trl", trainer=trl_trainer("dapo(ratio=clip)"), **options).run(cut.but(layout=CUT_UP))
    assert distance(ours.weights, target("trl", **options).run(cut).weights) < FLOAT32


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("gae", "a critic"),
        ("remax", "a greedy response"),
        ("gigpo", "environment's reply"),
        ("optimal-token-baseline", "whole vocabulary"),
        ("rloo(kl=full-loss)", "whole vocabulary"),
        ("rloo(control=best)", "use control=learned"),
        ("dapo(groups_per_batch=4)", "sets the batch"),
        (lambda logits, token_ids, mask, rewards: -(logits[..., 0] * mask).sum(), "logits and token_ids"),
    ],
)
def test_what_trl_cannot_supply_is_refused_before_a_model_is_loaded(spelling, message):
    with pytest.raises(UsageError, match=message):
        trl_trainer(spelling)


@pytest.mark.parametrize(
    ("name", "estimator", "settings", "message"),
    [
        ("trl", "rloo", {"loss_type": "grpo"}, "loss_type is an option of TRL's own loss"),
        ("trl", "rloo(kl=k1-reward, beta=0.3)", {"beta": 0.1}, "remove beta from the config"),
        ("verl", "rloo(kl=k3-loss)", {}, "use_kl_loss"),
        ("verl", "top-entropy", {}, "whole batch's entropies"),
        ("verl", reads_the_others, {}, "whole batch's logprobs"),
        ("verl", "vespo", {}, "bypass_mode=true"),
        ("verl", "rloo", {"clip_ratio_high": 0.28}, "option of verl's own losses"),
        ("verl", "rloo", {"loss_mode": "vanilla"}, "half selected"),
        ("verl", "rloo", {"adv_estimator": "grpo"}, "half selected"),
        ("verl", "rloo(control=learned)", {"use_v1": False, "bypass_mode": True}, "default trainer"),
        ("verl", "rloo(control=learned)", {"bypass_mode": True}, "cannot weigh stale samples"),
    ],
)
def test_a_run_that_would_train_something_else_is_refused(name, estimator, settings, message, tmp_path):
    need(name)
    with pytest.raises(UsageError, match=message):
        plugged(name, estimator, tmp_path, **settings)


def trained(estimator, folder, steps, resume=None):
    """A small transformer's real run, with evaluation, and its trainer."""
    trainer = plain_trl.sampling_trainer(trl_trainer(estimator), folder, max_steps=steps)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_a_learned_table_is_saved_with_the_checkpoint_and_resumed(tmp_path):
    whole = trained("rloo(control=learned)", tmp_path / "whole", 4)
    saved = json.loads((tmp_path / "whole" / "checkpoint-4" / TABLE_FILE).read_text())
    assert saved["table"]["values"] == list(whole.plugin.learner.table().values) != [0] * 4
    # Evaluation taught it nothing.
    assert saved["learner"]["responses"] == pytest.approx(8 * sum(0.9**k for k in range(4)))
    resumed = trained("rloo(control=learned)", tmp_path / "rest", 4, str(tmp_path / "whole" / "checkpoint-2"))
    assert resumed.plugin.learner.state["responses"] == pytest.approx(saved["learner"]["responses"])
    assert any("eval_loss" in each for each in whole.state.log_history)


def test_what_a_loss_remembers_advances_once_a_step_and_is_resumed(tmp_path):
    def running():
        seen = {"calls": 0}

        def loss(logprobs, mask, rewards):
            seen["calls"] += 1
            return -((rewards - 1 / seen["calls"]) * (logprobs * mask).sum(1)).mean()

        return loss, seen

    (first, seen), (second, again) = running(), running()
    plain_trl.sampling_trainer(trl_trainer(first), tmp_path, max_steps=2, eval_strategy="no").train()
    assert seen["calls"] == 2
    assert (tmp_path / "checkpoint-2" / FUNCTION_FILE).exists()
    trainer = plain_trl.sampling_trainer(trl_trainer(second), tmp_path, max_steps=3, eval_strategy="no")
    trainer.train(resume_from_checkpoint=True)
    assert again["calls"] == 3


def test_a_round_with_nothing_to_learn_from_has_no_gradient(tmp_path):
    tied = FRESH.but(rewards=np.ones(8))
    assert not weights("trl", "dapo-dynamic", tmp_path, tied).any()
    assert not weights("trl", token_mean, tmp_path, FRESH.but(rewards=np.full(8, np.nan))).any()


def rollouts(script):
    return Rollouts(script.rewards, script.group_ids, script.mask, LIMIT)


def test_a_round_is_weighed_with_what_was_learned_before_it():
    estimator = rl4llm.estimator("rloo(control=learned)")
    plugin, learner, batch = Plugin(estimator, "TRL"), Learner(estimator, net.SIZE), batch_of(FRESH)
    plugin.expect(net.SIZE)
    first = Round(plugin, rollouts(FRESH))
    for rows in np.split(np.arange(8), 2):
        first.loss(rows, {"logprobs": torch.tensor(FRESH.logprobs()[rows])})
    first.learn(first.norms)
    learner.learn(batch, estimator.weigh(batch))
    assert not first.baselines.any()
    learned = learner.baselines(batch.rewards, batch.lengths).ravel()
    assert Round(plugin, rollouts(FRESH)).baselines * 8 == pytest.approx(learned, abs=1e-6)


def test_every_rank_learns_the_table_that_one_would(tmp_path, monkeypatch):
    target, tables, update = plugged("trl", "rloo(control=learned)", tmp_path), [], Learner.update

    def recorded(learner, *arrays):
        update(learner, *arrays)
        tables.append(learner.table().values)

    monkeypatch.setattr(Learner, "update", recorded)
    for layout in (Layout(), CUT_UP):
        target.run(FRESH.but(layout=layout))
    assert tables[1:] == [pytest.approx(tables[0], abs=1e-6)] * 2


def test_verl_saves_the_table_through_its_callback_and_resumes_it(tmp_path):
    need("verl")
    from verl.trainer.ppo import core_algos
    from verl.trainer.ppo.checkpoint_callback import build_checkpoint_callback

    from rl4llm.trainers.verl import config

    def start():
        options = dict(each.split("=") for each in register_verl("rloo(control=learned)", name="tested"))
        sizes = {"data.train_batch_size": 256, "actor_rollout_ref.rollout.n": 4, "trainer.save_freq": 1}
        return config.tree(options | sizes | {"trainer.default_local_dir": str(tmp_path)})

    def advantages(tree):
        arrays = torch.tensor(FRESH.token_rewards()), torch.tensor(FRESH.mask), FRESH.group_ids
        return core_algos.get_adv_estimator_fn("tested")(*arrays, config=tree.algorithm)[0]

    tree, folder = start(), tmp_path / "global_step_1"
    first = advantages(tree)
    folder.mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    build_checkpoint_callback(tree).on_save(trainer=None, global_step=1, checkpoint_dir=str(folder))
    second = advantages(tree)
    assert not torch.allclose(first, second)
    assert torch.allclose(advantages(start()), second)
    tree = start()
    tree.trainer.checkpoint_callback_class = None
    with pytest.raises(UsageError, match="would not be in the checkpoints"):
        advantages(tree)


def test_the_stored_sample_opens_and_a_damaged_file_is_named(tmp_path):
    plugin = Plugin(rl4llm.estimator("rloo(control=learned)"), "TRL")
    plugin.expect(4)
    plugin.load(SAMPLE)
    assert (
        list(plugin.learner.table().values)
        == json.loads((SAMPLE / TABLE_FILE).read_text())["table"]["values"]
    )
    (tmp_path / TABLE_FILE).write_text("{")
    with pytest.raises(UsageError, match="is damaged"):
        plugin.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trl", "verl"])
def test_the_audit_finds_the_estimator_and_no_failure(name):
    """audit_plugins.py does this for every supported entry."""
    need(name)
    if name == "trl":
        given = {"trainer": trl_trainer("rloo(ratio=clip)"), "settings": {"gradient_accumulation_steps": 2}}
    else:
        given = {"overrides": [*register_verl("rloo(ratio=clip)"), "ppo_micro_batch_size_per_gpu=2"]}
    report = audit(name, ranks=2, **given)
    assert "rloo(ratio=clip)" in report.identity.matches
    assert report.verdict == "clean"


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["rows-copy", "pass@k"])
def test_the_audit_blames_no_plug_in_for_its_turns_or_its_least_group(entry):
    need("verl")
    report = audit("verl", overrides=register_verl(entry))
    assert report.verdict == "clean"
    assert any("method for turns" in each for each in report.target.objective) == (entry == "rows-copy")


def test_a_verl_loss_is_taken_from_external_lib(target, tmp_path, monkeypatch):
    need("verl")
    monkeypatch.chdir(tmp_path)
    options = {"adv_estimator": "grpo", "loss_mode": "mine", "model.external_lib": "my_verl_loss"}
    found = []
    for factor in ("1.0", "2.00"):
        Path("my_verl_loss.py").write_text(
            "from verl.trainer.ppo import core_algos\n"
            "@core_algos.register_policy_loss('mine')\n"
            "def mine(**inputs):\n"
            "    loss, metrics = core_algos.compute_policy_loss_vanilla(**inputs)\n"
            f"    return {factor} * loss, metrics\n"
        )
        loaded = target("verl", **options)
        assert {key.use for key in loaded.description.keys} == {"used"}
        found.append(loaded.run(PLAIN).weights)
    assert distance(found[0], target("verl", adv_estimator="grpo").run(PLAIN).weights) < 1e-12
    assert distance(found[1], 2 * found[0]) < 1e-12
    with pytest.raises(UsageError, match=r"mine.*no_such_module was not imported"):
        target("verl", **options | {"model.external_lib": "no_such_module"})
