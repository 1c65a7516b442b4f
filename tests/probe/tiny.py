"""A real TRL trainer around a tiny random Llama."""

import datasets
import peft
import transformers
import trl

from rl4llm.trainers.table_model import table_tokenizer

VOCAB = 6  # The last token ends a response, so lengths differ.


def even_sum(completion_ids, **_):
    return [float(sum(ids) % 2 == 0) for ids in completion_ids]


def tiny_trainer(
    folder, kind="GRPO", *, family="Llama", lora=None, dropout=0.0, reward=even_sum, subclass=None, **settings
):
    """4 groups of 4 a step, in 4 micro-batches."""
    transformers.set_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCAB + 4,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        attention_dropout=dropout,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=VOCAB - 1,
        pad_token_id=VOCAB - 1,
    )
    defaults = {
        "output_dir": str(folder),
        "max_steps": 3,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 6,
        "learning_rate": 0.01,
        "beta": 0.0,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    prompts = ["<p0>", "<p1><t2>", "<p2><t0><t1>", "<p3>"] * 8
    adapter = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
    return (subclass or getattr(trl, f"{kind}Trainer"))(
        model=getattr(transformers, f"{family}ForCausalLM")(config),
        args=getattr(trl, f"{kind}Config")(**defaults | settings),
        processing_class=table_tokenizer(VOCAB, 4, eos=VOCAB - 1, pad=VOCAB - 1),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        reward_funcs=reward,
        peft_config=peft.LoraConfig(lora_dropout=dropout, **adapter) if lora else None,
    )
