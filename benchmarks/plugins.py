"""What training through `trl_trainer` or `register_verl` adds to a step.

The plug-in's own code is timed, as the difference of two runs would bury a percent in the machine's noise.
The model is a Llama of 7 million weights, and the plug-in's share falls as a model grows.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import Result, best_time

VOCAB, PROMPT, LENGTH, ROWS, GROUP, MICRO = 8192, 16, 64, 32, 8, 8
LOSS = f"{Path(__file__).parents[1] / 'examples' / 'plug_in_loss.py'}:loss"
ESTIMATORS = {"grpo(control=learned)": "grpo(control=learned)", "a torch loss": LOSS}


def _model() -> Any:
    import transformers

    transformers.set_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 640, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, pad_token_id=2, **shape))


def _trl(estimator: str) -> tuple[float, float]:
    """Seconds a step in the plug-in, and in all the rest."""
    import datasets
    import transformers
    import trl

    from rl4llm.trainers.plugin import trl_trainer
    from rl4llm.trainers.table_model import table_tokenizer

    kind, own, steps = trl_trainer(estimator), [0.0], 2

    def timed(method: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*args: Any, **named: Any) -> Any:
            start, result = time.perf_counter(), method(*args, **named)
            own[0] += sign * (time.perf_counter() - start)
            return result

        return call

    generate = "_generate_and_score_completions"
    methods = [(kind, generate, 1), (trl.GRPOTrainer, generate, -1)]
    methods += [(kind, "compute_loss", 1), (trl.GRPOTrainer, "_compute_loss", -1)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sizes = {"per_device_train_batch_size": MICRO, "gradient_accumulation_steps": ROWS // MICRO}
        sizes |= {"num_generations": GROUP, "max_completion_length": LENGTH, "max_steps": steps}
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
        prompts = [" ".join(f"<t{3 + start + i}>" for i in range(PROMPT)) for start in range(ROWS)]
        trainer = kind(
            model=_model(),
            reward_funcs=lambda completion_ids, **_: [float(sum(ids) % 2) for ids in completion_ids],
            args=trl.GRPOConfig(folder, save_strategy="no", report_to="none", **sizes, **plain),
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            processing_class=table_tokenizer(VOCAB, 0, eos=2, pad=2),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        for owner, name, sign in methods:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), sign)))
        trainer.train()
    return own[0] / steps, trainer.state.log_history[-1]["step_time"] - own[0] / steps


def _verl(estimator: str) -> tuple[float, float]:
    """The two registered functions, against the update's passes alone: sampling is not counted."""
    from types import SimpleNamespace

    import numpy as np
    import torch

    from rl4llm.trainers.plugin import register_verl
    from rl4llm.trainers.verl import code, config

    options = dict(each.split("=") for each in register_verl(estimator))
    sizes = {
        "data.train_batch_size": 256,
        "data.max_response_length": LENGTH,
        "trainer.resume_mode": "disable",
    }
    tree, model = config.tree(options | sizes), _model()
    ids, mask = torch.randint(VOCAB, (MICRO, PROMPT + LENGTH)), torch.ones(ROWS, LENGTH)
    rewards, old = torch.rand(ROWS, LENGTH) / LENGTH, -torch.rand(MICRO, LENGTH)
    totals = {"global_batch_size": ROWS, "batch_num_tokens": ROWS * LENGTH, "dp_size": 1}

    def own() -> None:
        advantages, _ = code.core_algos.get_adv_estimator_fn("rl4llm")(
            rewards, mask, np.arange(ROWS) // GROUP, tree.algorithm
        )
        for part in advantages.split(MICRO):
            arrays = old, old.clone().requires_grad_(), part, mask[:MICRO]
            loss, _ = code.core_algos.get_policy_loss_fn("rl4llm")(
                *arrays, SimpleNamespace(global_batch_info=totals)
            )
            loss.backward()

    def passes() -> None:
        with torch.no_grad():
            model(ids, labels=ids)
        model(ids, labels=ids).loss.backward()

    return best_time(own), best_time(passes, 2) * ROWS / MICRO


def run() -> list[Result]:
    results = []
    for trainer, measure in (("trl", _trl), ("verl", _verl)):
        for label, estimator in ESTIMATORS.items() if find_spec(trainer) else ():
            own, rest = measure(estimator)
            measured, baseline = f"{own / rest:.2%} ({own * 1e3:.1f} ms)", f"{rest:.2f} s a step"
            results.append(
                Result(f"{trainer} with {label}", measured, baseline, "under 2%", own < 0.02 * rest)
            )
    return results
