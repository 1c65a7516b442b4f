"""Run as a program: a real GRPO run of 12 steps that dies at step 9 and resumes from step 6."""

import contextlib
import sys

import datasets
import transformers
import trl

from rl4llm.trainers.table_model import table_tokenizer

CURRENT = hasattr(trl.GRPOConfig, "loss_type")


def correct(completions, **_):
    return [float(text.count("<t1>") > 0) for text in completions]


def short(completions, **_):
    return [1 / (1 + len(text) / 8) for text in completions]


def well_formed(completions, **_):
    return [0.0] * len(completions)


class Crash(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 9:
            raise KeyboardInterrupt


def trainer(folder, seed):
    transformers.set_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=10, bos_token_id=None, eos_token_id=5, pad_token_id=5, **sizes
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["<p0>", "<p1>", "<p2>", "<p3>"] * 8})
    arguments = trl.GRPOConfig(
        output_dir=folder,
        max_steps=12,
        save_steps=6,
        logging_steps=1,
        num_generations=4,
        per_device_train_batch_size=16,
        max_completion_length=5,
        # The resumed run has another temperature, and so other rewards.
        temperature=1.0 - 0.4 * seed,
        reward_weights=[2.0, 0.5, 1.0],
        learning_rate=0.01,
        beta=0.0 if CURRENT else 0.04,
        log_completions=CURRENT,
        report_to="tensorboard",
        use_cpu=True,
        bf16=False,
    )
    built = trl.GRPOTrainer(
        model=transformers.LlamaForCausalLM(config),
        args=arguments,
        processing_class=table_tokenizer(6, 4, eos=5, pad=5),
        train_dataset=prompts,
        reward_funcs=[correct, short, well_formed],
    )
    if CURRENT:
        from rl4llm.probe import ProbeCallback

        built.add_callback(ProbeCallback(built, every=3))
    return built


if __name__ == "__main__":
    first = trainer(sys.argv[1], 0)
    first.add_callback(Crash())
    with contextlib.suppress(KeyboardInterrupt):
        first.train()
    for callback in first.callback_handler.callbacks:
        callback.on_train_end(first.args, first.state, first.control)
    trainer(sys.argv[1], 1).train(resume_from_checkpoint=True)
