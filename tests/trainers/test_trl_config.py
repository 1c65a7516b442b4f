import codecs
import dataclasses
import re
from pathlib import Path

import pytest

trl = pytest.importorskip("trl")

from rl4llm.errors import UsageError  # noqa: E402
from rl4llm.losses.script import Layout  # noqa: E402
from rl4llm.trainers import all_settings  # noqa: E402
from rl4llm.trainers.request import Request  # noqa: E402
from rl4llm.trainers.trl import keys  # noqa: E402
from rl4llm.trainers.trl.config import ON_CPU, resolve  # noqa: E402
from tests.trainers import tiny_task as task  # noqa: E402

#: These would be refused, or need a GPU, a server, data to evaluate on or worker processes.
UNSAFE = (
    "push|eval|best_model|compile|dataloader|use_transformers|adam_beta|full_determinism|fp16|local_rank"
    "|offloading|checkpointing|cast_lm_head|jit|log_completions|precompute|auto_find"
)
RECIPE = Path(__file__).parents[2] / "examples" / "grpo_recipe.yaml"
CLEAN = "run_name: café\nbeta: 0.0001\nnum_generations: 4\nuse_vllm: true\nreward_weights: [1.0, 0.5]\n"


def uses(target):
    return {key.name: key.use for key in target.description.keys}


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "recipe.yaml"

    return write


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16"),
        "# réglages\n" + CLEAN.rstrip(),
        *(CLEAN.replace("0.0001", number) for number in ("1e-4", "1E-4", "1.0e-4", '"0.0001"', "'1e-4'")),
        CLEAN.replace("4\n", '"4"\n').replace("true", '"True"').replace("0.5", "5e-1"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(file, content):
    assert resolve(Request({}, file(content))) == resolve(Request({}, file(CLEAN)))
    assert resolve(Request({}, file(content))).values["beta"] == 1e-4


def test_every_key_of_a_recipe_is_accounted_for(target):
    found = uses(target("trl", RECIPE))
    assert len(found) == sum(line[:1].isalpha() for line in RECIPE.read_text().splitlines())
    assert "not covered" not in found.values()
    assert {name for name, use in found.items() if use == "used"} == {
        *("use_vllm", "temperature", "reward_weights", "beta")
    }
    assert found["max_completion_length"] == found["num_generations"] == "scaled down"


@pytest.mark.parametrize(
    ("line", "use"),
    [
        ("sync_ref_model: true", "not covered"),
        ("sync_ref_model: 'false'", "irrelevant"),
        ("use_liger_kernel: true", "used"),
        ("router_aux_loss_coef: null", "not covered"),
        ("router_aux_loss_coef: 0", "irrelevant"),
        ("average_tokens_across_devices: false", "used"),
        ("deepspeed: zero3.json", "scaled down"),
        ("accelerator_config: {split_batches: true}", "not covered"),
        ("use_liger_loss: true", "not covered"),
        ("use_liger_loss: 'no'", "irrelevant"),
        ("repetition_penalty: 1.1", "not covered"),
        ("repetition_penalty: '1.0'", "irrelevant"),
        ("generation_kwargs: {num_beams: 2}", "not covered"),
        ("generation_kwargs: {top_k: 2}", "used"),
        ("multi_objective_aggregation: normalize_then_sum", "not covered"),
        ("my_advantage_trick: 3", "not covered"),
        ("log_ratio_clip: 3", "not covered"),
        ("grpo: {beta: 0.1}", "not covered"),
        ("rpo_alpha: null", "irrelevant"),
        ("top_k: null", "used"),
        ("wandb_run_name: x", "irrelevant"),
        ("dataset_names: [a, b]", "irrelevant"),
    ],
)
def test_what_the_audit_cannot_show_is_not_covered(target, file, line, use):
    assert uses(target("trl", file(line))) == {line.partition(":")[0]: use}


def test_an_older_dpo_file_goes_through(file):
    setup = resolve(Request({}, file("max_length: 64\nmax_completion_length: 32\nrpo_alpha: 1")))
    assert setup.family == "DPO"
    assert [key.use for key in setup.keys] == ["scaled down", "irrelevant", "not covered"]


def test_settings_override_the_file(file):
    assert resolve(Request({"beta": 0.5}, file(CLEAN))).values["beta"] == 0.5


def test_a_config_object_gives_what_its_options_give(target):
    config = trl.GRPOConfig(**ON_CPU, loss_type="grpo", beta=0.2, steps_per_generation=4)
    loaded = target("trl", config)
    assert loaded.setup.values == {"loss_type": "grpo", "beta": 0.2, "steps_per_generation": 4}
    assert loaded.traits.layouts[0] == Layout(1, 4, declared=True)


def test_a_saved_config_is_read_back(target, tmp_path):
    (tmp_path / "args.json").write_text(trl.GRPOConfig(**ON_CPU, steps_per_generation=4).to_json_string())
    loaded = target("trl", tmp_path / "args.json")
    assert loaded.traits.layouts[0] == Layout(1, 4, declared=True)
    assert [name for name, use in uses(loaded).items() if use == "not covered"] == []


@pytest.mark.parametrize("family", ["GRPO", "RLOO", "DPO"])
def test_a_config_object_picks_its_trainer_and_its_defaults_are_covered(target, family):
    loaded = target("trl", getattr(trl, f"{family}Config")(**ON_CPU))
    assert loaded.description.name == f"trl {family}Trainer"
    assert "not covered" not in uses(loaded).values()


@pytest.mark.parametrize("family", ["GRPO", "RLOO", "DPO"])
def test_every_option_written_out_at_its_default_is_covered(target, family):
    fields = dataclasses.fields(getattr(trl, f"{family}Config"))
    written = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    assert "not covered" not in uses(target("trl", written, family)).values()


@pytest.mark.parametrize(
    ("content", "family"),
    [
        ("beta: 0.1\nmax_length: 1024\nmax_prompt_length: 512", "DPO"),
        ("loss_type: ipo", "DPO"),
        ("num_generations: 4\nnormalize_advantages: true", "RLOO"),
        ("beta: 0.1\ndataset_num_proc: 4", "GRPO"),
    ],
)
def test_a_file_picks_the_trainer_that_knows_its_keys(file, content, family):
    assert resolve(Request({}, file(content))).family == family


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"gradient_accumulation_steps": 64}, (8, 1)),
        ({"steps_per_generation": 4}, (1, 4)),
        ({"steps_per_generation": 64, "gradient_accumulation_steps": 32}, (4, 2)),
        ({"generation_batch_size": 32, "per_device_train_batch_size": 8}, (1, 4)),
        ({"steps_per_generation": 2, "gradient_accumulation_steps": 4}, (4, 1)),
    ],
)
def test_the_users_batching_is_shrunk_but_kept(target, settings, layout):
    own = target("trl", **settings).traits.layouts[0]
    assert (own.micro_batches, own.steps, own.declared) == (*layout, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"los_type": "grpo"}, "did you mean loss_type"),
        ({"loss_type": "dr-grpo"}, "did you mean dr_grpo"),
        ({"trainer": "GRPO", "max_length": 5}, "belongs to --trainer DPOTrainer"),
        ({"trainer": "GROPTrainer"}, "did you mean grpo"),
        ({"trainer": dict}, "not a subclass"),
        ({"trainer": object()}, "a class or its name"),
        ({"config": 3}, "YAML file's path"),
        ({"config": "missing.yaml"}, "cannot read missing.yaml"),
        ({"importance_sampling_level": "seq"}, "'token' and 'sequence'"),
        ({"num_generations": 1}, "at least 2"),
        ({"gradient_accumulation_steps": 0}, "at least 1"),
        ({"beta": "inf"}, "finite"),
        ({"generation_batch_size": 8, "steps_per_generation": 4}, "disagree"),
        ({"temperature": 0}, "above 0"),
        ({"reward_weights": [0, 0]}, "no weight but 0"),
    ],
)
def test_a_mistake_gets_one_line(target, settings, message):
    with pytest.raises(UsageError, match=message) as caught:
        target("trl", **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [("epsilon_hihg: 0.28", "did you mean epsilon_high"), ("scale_rewards:", "scale_rewards has no value")],
)
def test_a_slip_in_a_file_is_named(file, line, message):
    with pytest.raises(UsageError, match=message):
        resolve(Request({}, file(line)))


@pytest.mark.parametrize(("family", "some"), [("GRPO", {"dapo", "vespo"}), ("DPO", {"ipo", "udpo"})])
def test_every_listed_loss_type_runs(target, family, some):
    rows = all_settings("trl", settings={}, trainer=family)
    assert some < {
        target("trl", trainer=family, **row).description.settings["loss_type"].strip("[]") for row in rows
    }


@pytest.mark.parametrize(
    ("more", "use"),
    [
        ({"num_iterations": 2}, "not covered"),
        ({"steps_per_generation": 2}, "not covered"),
        ({"trainer": "RLOO"}, "not covered"),
        ({"num_iterations": 2, "disable_dropout": True}, "irrelevant"),
        ({"num_iterations": 2, "use_peft": False}, "irrelevant"),
        ({}, "irrelevant"),
    ],
)
def test_dropout_matters_where_two_passes_are_compared(target, more, use):
    assert uses(target("trl", lora_dropout=0.05, **more))["lora_dropout"] == use


def test_lora_has_dropout_by_default(target):
    assert uses(target("trl", use_peft=True, num_iterations=2))["use_peft"] == "not covered"


def test_options_can_be_pasted_as_trls_scripts_take_them(file):
    words = "--beta 0.2 --use_vllm --reward_weights 1 0.5 --loss-type=grpo epsilon=0.1".split()  # noqa: SIM905
    setup = resolve(Request({"epsilon": 0.3}, file("beta: 0.1"), words))
    assert setup.values == {
        **{"beta": 0.2, "use_vllm": True, "reward_weights": [1, 0.5], "loss_type": "grpo", "epsilon": 0.3}
    }


AXOLOTL = """
base_model: Qwen/Qwen2.5-1.5B-Instruct
rl: grpo
trl:
  beta: 0.001
  loss_type: dr_grpo
  num_generations: 4
  epsilon_high:
  reward_funcs: [rewards.correct]
vllm: {port: 8000}
datasets: [{path: openai/gsm8k, type: rewards.transform}]
sequence_len: 800
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 1
optimizer: adamw_torch
lr_scheduler: cosine
learning_rate: 5e-6
bf16: auto
flash_attention: true
sample_packing: false
wandb_project:
"""


def test_axolotls_trl_block_is_read(target, file):
    loaded = target("trl", file(AXOLOTL))
    assert loaded.setup.values == {
        **{"beta": 0.001, "loss_type": "dr_grpo", "num_generations": 4},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    }
    assert "not covered" not in uses(loaded).values()


def test_a_loss_option_outside_axolotls_block_is_not_taken_for_trls(target, file):
    loaded = target("trl", file(AXOLOTL + "temperature: 0.5"))
    assert uses(loaded)["temperature"] == "not covered"
    assert "temperature" not in loaded.setup.values


def test_axolotl_names_its_method(file):
    setup = resolve(Request({}, file("base_model: x\nrl: ipo\nrl_beta: 0.3")))
    assert (setup.family, setup.values) == ("DPO", {"loss_type": ["ipo"], "beta": 0.3})
    with pytest.raises(UsageError, match="rl: kto cannot be audited"):
        resolve(Request({}, file("base_model: x\nrl: kto")))


@pytest.mark.parametrize("family", ["GRPO", "RLOO", "DPO"])
def test_no_irrelevant_option_moves_the_gradient(target, family):
    """Every such switch and number is changed at once, and handed to the trainer after all."""
    loaded = target("trl", trainer=family, beta=0.1)
    defaults = {field.name: field.default for field in dataclasses.fields(loaded.setup.config_class)}
    changed = {
        name: not value if isinstance(value, bool) else value + 1
        for name, value in defaults.items()
        if isinstance(value, int | float) and keys.why_irrelevant(name) and not re.search(UNSAFE, name)
    }
    assert len(changed) > 25
    before, after = (
        task.table_gradient(each, [(0, 1), (3, 2)], reference=task.REFERENCE)
        for each in (loaded, loaded._but(**changed))
    )
    assert task.distance(after, before) < 1e-6


def test_the_rloo_trainer_that_skips_micro_batches_is_refused(target, monkeypatch):
    monkeypatch.setattr("rl4llm.trainers.trl.config.release", lambda _: (0, 26, 2))
    with pytest.raises(UsageError, match="counts each micro-batch twice"):
        target("trl", trainer="RLOO")
