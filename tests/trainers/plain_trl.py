"""TRL's GRPOTrainer around a transformer, in any release, with none of the audit's stand-ins.

Only `generate` is replaced, so that every run learns from the same responses.
"""

import tempfile
from collections import Counter

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests.trainers import network as net

STILL = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
STILL |= {"learning_rate": 0.0, "max_grad_norm": 0.0, "gradient_checkpointing": False}


def _text(tokens):
    return " ".join(f"t{token}" for token in tokens if token != net.EOS)


def _tokenizer():
    words = Tokenizer(models.WordLevel({f"t{token}": token for token in range(net.VOCAB)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token=f"t{net.EOS}",
        pad_token=f"t{net.PAD}",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


def _scripted_generate():
    served = Counter()

    def generate(input_ids, **_):
        responses = []
        for prompt in input_ids.tolist():
            first = net.PROMPTS.index([token for token in prompt if token != net.PAD])
            responses.append(torch.tensor(net.RESPONSES[first + served[first]]))
            served[first] += 1
        padded = torch.nn.utils.rnn.pad_sequence(responses, batch_first=True, padding_value=net.PAD)
        return torch.cat([input_ids, padded], dim=1)

    return generate


def gradient(micro_batch=8, steps=1, rewards=net.REWARDS, trainer_class=GRPOTrainer, **options):
    """The gradient in the network's weights, averaged over the steps that the eight responses feed."""
    seen = []

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            seen.append(net.flat(weights.grad for weights in model.parameters()))

    def reward(prompts, completions, **_):
        rows = zip(map(_text, net.PROMPTS), map(_text, net.RESPONSES), strict=True)
        earned = dict(zip(rows, rewards, strict=True))
        return [earned[row] for row in zip(prompts, map(str.strip, completions), strict=True)]

    with tempfile.TemporaryDirectory() as folder:
        net.network("ref").save_pretrained(folder)
        model = net.network("current")
        model.config._name_or_path, model.generate = folder, _scripted_generate()
        model.config.architectures = [type(model).__name__]
        sizes = {"per_device_train_batch_size": micro_batch, "num_generations": net.SIZE, "max_steps": steps}
        sizes["gradient_accumulation_steps"] = 8 // micro_batch // steps
        trainer_class(
            model=model,
            reward_funcs=reward,
            args=GRPOConfig(output_dir=folder, **STILL, **sizes, **options),
            train_dataset=Dataset.from_dict({"prompt": list(map(_text, net.PROMPTS[:: net.SIZE]))}),
            processing_class=_tokenizer(),
            callbacks=[Record()],
        ).train()
    return sum(seen) / len(seen)


def sampling_trainer(trainer_class, folder, **options):
    """One that samples for itself, learns, and evaluates and saves every two steps."""
    prompts = Dataset.from_dict({"prompt": list(map(_text, net.PROMPTS))})
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": net.SIZE}
    every = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    return trainer_class(
        model=net.network("current"),
        reward_funcs=lambda completion_ids, **_: [float(ids[0] % 2) for ids in completion_ids],
        args=GRPOConfig(
            str(folder), max_completion_length=6, **STILL | sizes | every | {"learning_rate": 0.01} | options
        ),
        train_dataset=prompts,
        eval_dataset=prompts.select([0]),
        processing_class=_tokenizer(),
    )
