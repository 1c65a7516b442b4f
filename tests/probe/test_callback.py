"""The callback inside real TRL trainers: what it logs, and that training does not notice it."""

import pytest

from rl4llm.errors import UsageError
from rl4llm.probe.log import read_probe_log

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")

from rl4llm.probe import ProbeCallback  # noqa: E402

REENTRANT = {"activation_checkpointing_kwargs": {"use_reentrant": True}}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9.0}


def train(trainer, every=1, **options):
    probe = ProbeCallback(trainer, every=every)
    trainer.add_callback(probe)
    trainer.train(**options)
    return probe.measurements


def own_logs(trainer):
    entries = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{key: value for key, value in e.items() if "time" not in key} for e in entries]


def same_weights(first, second):
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo"},
        *(
            pytest.param({"loss_type": name}, marks=pytest.mark.slow)
            for name in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo")
        ),
        {"kind": "RLOO"},
        {"kind": "RLOO", "lora": True, "beta": 0.1},
        {"lora": True, "beta": 0.1, "temperature": 0.7},
        {"lora": True, **REENTRANT},
        {"activation_checkpointing": False},
        {"top_entropy_quantile": 0.5, "importance_sampling_level": "sequence"},
        {"mask_truncated_completions": True, "scale_rewards": "batch"},
        ADAPTIVE,
        {"per_device_train_batch_size": 3},
        {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1},
        {"steps_per_generation": 2},
        {"family": "Mixtral", "router_aux_loss_coef": 0.0},
    ],
    ids=str,
)
@pytest.mark.slow
def test_groups_add_up_to_the_trainers_own_gradient(make_trainer, notices, settings):
    trainer = make_trainer(max_steps=2, max_grad_norm=0.01, **settings)
    measurements = train(trainer)
    assert notices() == []
    assert len(measurements) == 2
    for m, logged in zip(measurements, own_logs(trainer), strict=True):
        squared_norm = m.grad_squared_mean + m.grad_variance / m.groups
        assert squared_norm == pytest.approx(logged["grad_norm"] ** 2, rel=1e-4)
        assert m.reward == pytest.approx(logged["reward"])


def gradients_by_hand(model, batch, group_size, token_weight):
    """Each group's gradient from the model's plain logits, with nothing of TRL's loss."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    attended = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
    mask = batch["completion_mask"]
    logits = model(input_ids=ids, attention_mask=attended).logits[:, -mask.shape[1] - 1 : -1]
    tokens = torch.distributions.Categorical(logits=logits)
    terms = tokens.log_prob(batch["completion_ids"]) * mask * batch["advantages"][:, None]
    losses = -(terms * token_weight(mask)).sum(1).view(-1, group_size).mean(1)
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    gradients = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    return gradients.double(), ((tokens.entropy() * mask).sum() / mask.sum()).item()


@pytest.mark.parametrize(
    "schedule",
    [
        {"per_device_train_batch_size": 6},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 12},
    ],
    ids=["groups straddle micro-batches", "groups straddle optimizer steps"],
)
@pytest.mark.parametrize(
    ("settings", "token_weight"),
    [
        ({"kind": "RLOO"}, lambda mask: 1.0),
        ({"loss_type": "grpo"}, lambda mask: 1 / mask.sum(1, keepdim=True)),
        ({"loss_type": "dapo", "lora": True}, lambda mask: len(mask) / mask.sum()),
    ],
    ids=["rloo", "grpo", "dapo"],
)
@pytest.mark.slow
def test_the_unit_is_the_group(make_trainer, schedule, settings, token_weight):
    trainer = make_trainer(max_steps=1, learning_rate=0.0, **settings, **schedule)
    batches, generate = [], trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda x: batches.append(generate(x)) or batches[-1]
    (m,) = train(trainer)
    gradients, entropy = gradients_by_hand(trainer.model, batches[0], 4, token_weight)
    pairs = (gradients @ gradients.T).fill_diagonal_(0).sum() / (6 * 5)
    assert m.groups == len(gradients) == 6
    assert m.grad_variance == pytest.approx(gradients.var(0).sum().item(), rel=1e-4)
    assert m.grad_squared_mean == pytest.approx(pairs.item(), rel=1e-3)
    assert m.entropy == pytest.approx(entropy, rel=1e-5)
    assert m.no_signal_share == pytest.approx(own_logs(trainer)[0]["frac_reward_zero_std"])


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2},
        {"kind": "RLOO", "dropout": 0.2, "logging_steps": 2},
        {"lora": True, "dropout": 0.2, "beta": 0.1, "bf16": True, **REENTRANT},
        {"num_iterations": 2, "max_steps": 4},
        {"steps_per_generation": 8, "max_steps": 4},
        ADAPTIVE,
    ],
    ids=str,
)
def test_weights_and_logs_are_identical_with_and_without(make_trainer, settings):
    without = make_trainer(**settings)
    without.train()
    probed = make_trainer(**settings)
    assert not same_weights(without, probed)
    measurements = train(probed)
    assert len(measurements) >= 2
    assert all(m.grad_variance > 0 for m in measurements)
    assert same_weights(without, probed)
    assert own_logs(without) == own_logs(probed)


@pytest.mark.parametrize(("per_generation", "repeated"), [(4, 0), (8, 4)])
def test_the_trainers_own_forward_passes_are_not_repeated(make_trainer, per_generation, repeated):
    class Counting(trl.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            without_graph.append(kwargs.get("compute_entropy", False) and not torch.is_grad_enabled())
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    without_graph = []
    trainer = make_trainer(subclass=Counting, max_steps=1, steps_per_generation=per_generation)
    (m,) = train(trainer)
    assert m.grad_variance > 0
    assert sum(without_graph) == repeated
    assert "_get_per_token_logps_and_entropies" not in vars(trainer)


def test_figures_reach_the_trainers_logger_and_the_file(make_trainer, tmp_path):
    trainer = make_trainer(max_steps=5, logging_steps=5)
    measurements = train(trainer, every=2)
    entries = [entry for entry in trainer.state.log_history if "probe/groups" in entry]
    assert [entry["step"] for entry in entries] == [1, 2, 4]
    assert all(m.metrics().items() <= e.items() for m, e in zip(measurements, entries, strict=True))
    log = read_probe_log(tmp_path / "probe.jsonl")
    assert log.measurements == measurements
    assert [(p.step, p.reward) for p in log.progress] == [(5, own_logs(trainer)[0]["reward"])]
    assert {"date", "device", "driver", "trl"} <= log.environment.keys()


def test_a_step_on_old_responses_hands_its_turn_on(make_trainer):
    measurements = train(make_trainer(max_steps=6, num_iterations=2), every=4)
    assert [m.step for m in measurements] == [1, 5]


def test_evaluation_is_not_measured(make_trainer, notices):
    trainer = make_trainer(max_steps=2, per_device_eval_batch_size=16)
    trainer.eval_dataset = trainer.train_dataset.select(range(4))
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 1
    assert [m.groups for m in train(trainer)] == [4, 4]
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2
    assert notices() == []


def test_a_resumed_run_continues_its_log(make_trainer, tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    first = train(make_trainer(**settings))
    second = train(make_trainer(**settings), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert read_probe_log(tmp_path / "probe.jsonl").measurements == first[:2] + second


def test_equal_rewards_are_no_signal(make_trainer):
    (m,) = train(make_trainer(max_steps=1, reward=lambda prompts, **_: [1.0] * len(prompts)))
    assert (m.no_signal_share, m.grad_variance, m.grad_squared_mean) == (1, 0, 0)
    assert "probe/groups_needed" not in m.metrics()


def test_ties_are_counted_before_rloos_kl_penalty(make_trainer):
    def tied_on_one_prompt(prompts, completion_ids, **_):
        return [0.5 if prompt == "<p0>" else at for at, prompt in enumerate(prompts)]

    settings = {"beta": 0.5, "lora": True, "shuffle_dataset": False, "max_steps": 2}
    trainer = make_trainer("RLOO", reward=tied_on_one_prompt, **settings)
    probe = ProbeCallback(trainer, every=1)
    trainer.add_callback(probe)
    trainer.train()
    logged = [row["frac_reward_zero_std"] for row in trainer.state.log_history if "reward" in row]
    assert ([each.no_signal_share for each in probe.measurements], logged) == ([0.25, 0.25], [0, 0])


def test_one_group_a_step_gets_no_variance(make_trainer, notices):
    measurements = train(make_trainer(gradient_accumulation_steps=1))
    assert [set(m.metrics()) for m in measurements] == 3 * [
        {"probe/groups", "probe/entropy", "probe/no_signal_share"}
    ]
    (notice,) = notices()
    assert "gradient_accumulation_steps" in notice


class WeightPenalty(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs) + model.lm_head.weight.square().sum()


class OutOfMemory(trl.GRPOTrainer):
    """Fails in the probe's second group, with the training gradient set aside."""

    calls = 0

    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        if torch.is_grad_enabled() and "compute_aux_loss" not in kwargs:
            OutOfMemory.calls += 1
            if OutOfMemory.calls == 2:
                raise torch.OutOfMemoryError("out of memory\nand much advice")
        return super()._get_per_token_logps_and_entropies(*args, **kwargs)


def add_gradient_hook(trainer):
    def step_in_backward(parameter):
        parameter.data.mul_(0.9)

    trainer.model.lm_head.weight.register_post_accumulate_grad_hook(step_in_backward)


def patch_loss(trainer):
    original = trainer._compute_loss
    trainer._compute_loss = lambda model, inputs: 2 * original(model, inputs)


@pytest.mark.parametrize(
    ("subclass", "prepare", "cause"),
    [
        (WeightPenalty, id, "cannot be split by group"),
        (OutOfMemory, id, "OutOfMemoryError: out of memory"),
        (None, add_gradient_hook, "gradient hooks"),
        (None, patch_loss, "use a subclass"),
    ],
)
@pytest.mark.slow
def test_says_once_logs_nothing_and_trains_on(make_trainer, notices, subclass, prepare, cause):
    without = make_trainer(subclass=subclass, dropout=0.2)
    prepare(without)
    without.train()
    probed = make_trainer(subclass=subclass, dropout=0.2)
    prepare(probed)
    assert train(probed) == ()
    (notice,) = notices()
    assert cause in notice
    assert not any("probe" in key for entry in probed.state.log_history for key in entry)
    assert same_weights(without, probed)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_load_balancing_loss_is_not_silently_left_out(make_trainer, notices, kind):
    assert train(make_trainer(kind, family="Mixtral", max_steps=1, router_aux_loss_coef=1.0)) == ()
    (notice,) = notices()
    assert "router_aux_loss_coef" in notice


def test_bad_arguments_are_refused_before_training(make_trainer):
    with pytest.raises(UsageError, match="takes the trainer"):
        ProbeCallback("runs/a")
    with pytest.raises(UsageError, match="every must be"):
        ProbeCallback(make_trainer(), every=0)
