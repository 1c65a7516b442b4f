"""The probe's share of a GRPO run's time, at its default of one measurement in 50 steps."""

from __future__ import annotations

import os
import tempfile
import time
from typing import Any

from benchmarks.harness import Result

STEPS = 100
SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def random_trainer(
    folder: str, shape: dict[str, Any], *, kind: str = "GRPO", lora: bool = True, **settings: Any
) -> Any:
    """A TRL trainer around a Llama with random weights; a coin-like reward keeps groups mixed."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from rl4llm.trainers.table_model import table_tokenizer

    def even_sum(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(sum(ids) % 2 == 0) for ids in completion_ids]

    transformers.set_seed(0)
    config = transformers.LlamaConfig(**{"num_attention_heads": 4, "pad_token_id": 2} | shape)
    dtype = torch.bfloat16 if lora and settings["bf16"] else torch.float32
    prompts = [" ".join(f"<t{3 + start + i}>" for i in range(16)) for start in range(256)]
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    trainer = getattr(trl, f"{kind}Trainer")(
        model=transformers.AutoModelForCausalLM.from_config(config, dtype=dtype),
        args=getattr(trl, f"{kind}Config")(output_dir=folder, **quiet, **settings),
        processing_class=table_tokenizer(config.vocab_size, 0, eos=2, pad=2),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        reward_funcs=even_sum,
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear") if lora else None,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def timed_probe(trainer: Any, clock: Any, **options: Any) -> Any:
    """Add a probe whose `seconds` is the time spent in all of its callback events.

    Subtracting the times of two runs would bury a few percent under the machine's noise.
    """
    from rl4llm.probe import ProbeCallback

    probe: Any = ProbeCallback(trainer, **options)
    probe.seconds = 0.0

    def timed(event: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> None:
            start = clock()
            event(*args, **kwargs)
            probe.seconds += clock() - start

        return call

    for name in vars(ProbeCallback):
        if name.startswith("on_"):
            setattr(probe, name, timed(getattr(probe, name)))
    trainer.add_callback(probe)
    return probe


def overhead(lora: bool) -> float:
    """In percent. Responses are 8 tokens: longer ones make sampling dearer and the share smaller."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = random_trainer(
            folder,
            SMALL,
            lora=lora,
            max_steps=STEPS,
            gradient_accumulation_steps=4,
            max_completion_length=8,
            bf16=False,
            use_cpu=True,
        )
        probe = timed_probe(trainer, time.process_time)
        start = time.process_time()
        trainer.train()
        total = time.process_time() - start
    assert [m.step for m in probe.measurements if m.grad_variance] == [1, 50, 100]
    return float(100 * probe.seconds / (total - probe.seconds))


def loop_overhead() -> float:
    """The same for a hand-written loop on that model: 4 groups of 8, in one backward pass."""
    import torch
    import transformers

    from rl4llm.probe import Probe

    transformers.set_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=4, eos_token_id=None, **SMALL)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

    def loss(ids: Any, advantages: Any) -> Any:
        tokens = torch.distributions.Categorical(logits=model(ids).logits[:, -9:-1])
        return -(tokens.log_prob(ids[:, -8:]).sum(1) * advantages).mean()

    with tempfile.TemporaryDirectory() as folder:
        probe, spent, start = Probe(model, folder), 0.0, time.process_time()
        for _ in range(STEPS):
            prompts = torch.randint(config.vocab_size, (4, 16)).repeat_interleave(8, 0)
            ids = model.generate(prompts, do_sample=True, max_new_tokens=8).view(4, 8, -1)
            rewards = (ids.sum(2) % 2).float()
            advantages = rewards - rewards.mean(1, keepdim=True)
            loss(ids.flatten(0, 1), advantages.flatten()).backward()
            before = time.process_time()
            probe.step(lambda i: loss(ids[i], advantages[i]), rewards)  # noqa: B023
            spent += time.process_time() - before
            optimizer.step()
            optimizer.zero_grad()
    assert [m.step for m in probe.measurements if m.grad_variance] == [1, 50, 100]
    return 100 * spent / (time.process_time() - start - spent)


def run() -> list[Result]:
    shares = {
        "GRPOTrainer with LoRA": overhead(lora=True),
        "GRPOTrainer": overhead(lora=False),
        "own loop": loop_overhead(),
    }
    return [
        Result(f"probe overhead, {STEPS} steps, {name}", f"{share:.1f}%", target="under 5%", met=share < 5)
        for name, share in shares.items()
    ]
