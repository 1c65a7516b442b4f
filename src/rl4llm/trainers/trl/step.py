"""One scripted batch through a real `trainer.train()`, with the gradient read before each update."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import PrinterCallback, TrainerCallback

from rl4llm.losses.ranks import on_ranks
from rl4llm.losses.script import Outcome, Script
from rl4llm.losses.target import CannotShow
from rl4llm.trainers.table_model import save_as_reference
from rl4llm.trainers.trl.config import ON_CPU, Setup
from rl4llm.trainers.trl.isolation import launched
from rl4llm.trainers.trl.stage import Stage
from rl4llm.trainers.versions import release

#: The loop is made to change nothing, write nothing and print nothing.
_STILL = {
    **ON_CPU,
    "learning_rate": 0.0,
    "max_grad_norm": 0.0,
    "optim": "sgd",
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
    "logging_strategy": "no",
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
    "ddp_find_unused_parameters": False,
}
LIGER = ("use_liger_kernel", "use_liger_loss")
_SIZES = ("generation_batch_size", "steps_per_generation", "max_length")


class _Recorder(TrainerCallback):
    """Keeps each step's gradient. For a stale script it moves the weights after the first pass."""

    def __init__(self, stage: Stage, warm_up_steps: int) -> None:
        self.stage, self.warm_up_steps = stage, warm_up_steps
        self.gradients: list[torch.Tensor] = []

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        table = parts["model"].table
        if state.global_step >= self.warm_up_steps:
            self.gradients.append(torch.zeros_like(table) if table.grad is None else table.grad.clone())

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.global_step == self.warm_up_steps:
            self.stage.load(parts["model"], "current")


class Step:
    def __init__(self, setup: Setup, script: Script, workdir: Path) -> None:
        self.setup, self.script, self.workdir, self.stage = setup, script, workdir, Stage(script)
        self.passes = 2 if script.stale and setup.has("num_iterations") else 1
        self.keeps_dropout = False
        """Whether the trainer left the model's dropout on."""
        self.beta = 0.0
        """The weight of the KL term, once the trainer's constructor has had its say."""

    def run(self) -> Outcome:
        ranks, options = self.script.layout.ranks, self._options(self.workdir)
        with _cheap_collection(), self._scripted_vllm(), self._liger():
            if ranks == 1:
                gradients, loss = self._train(options)
            else:
                with launched(ranks):
                    gradients, loss = on_ranks(ranks, lambda _: self._train(options))[0]
        self._confirm(gradients)
        ascent, outside = self.stage.by_row(-torch.stack(gradients).mean(dim=0))
        return Outcome.from_logits(self.script, ascent, loss if self.passes == 1 else None, outside)

    def _train(self, options: dict[str, Any]) -> tuple[list[torch.Tensor], float]:
        recorder = _Recorder(self.stage, self.script.layout.steps * (self.passes - 1))
        args = self.setup.config_class(**options)
        pairs = self.setup.family == "DPO"
        trainer = self._pair_trainer(args) if pairs else self._group_trainer(args, self.workdir)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(recorder)
        self.keeps_dropout, self.beta = trainer.model.dropout.p > 0, getattr(trainer, "beta", 0.0)
        return recorder.gradients, float(trainer.train().training_loss)

    def _options(self, workdir: Path) -> dict[str, Any]:
        script, layout, setup = self.script, self.script.layout, self.setup
        # A batch's size counts responses, except for pairs, and for prompts in GRPO's first release.
        by_prompt = setup.family == "DPO" or release("trl") < (0, 15)
        examples = self.stage.prompts if by_prompt else script.rows
        if examples % (layout.pieces * layout.ranks) or (layout.rounds > 1 and self.passes > 1):
            raise CannotShow("TRL cannot cut this batch up in that way")
        ours = {
            **_STILL,
            "output_dir": str(workdir / "trl"),
            "max_steps": layout.steps * self.passes,
            "per_device_train_batch_size": examples // (layout.pieces * layout.ranks),
            "gradient_accumulation_steps": layout.micro_batches,
            "steps_per_generation": layout.pieces // layout.rounds,
            "num_generations": script.group_size,
            "num_iterations": self.passes,
            "vllm_mode": "colocate",  # the mode that opens no connection
        }
        if script.width > script.lengths.max():
            ours["pad_to_multiple_of"] = script.width
        if setup.family == "DPO":  # where it cuts responses, and is no constant of the loss
            ours["max_completion_length"] = None
        theirs = {name: value for name, value in setup.values.items() if name not in _SIZES}
        return {name: value for name, value in {**theirs, **ours}.items() if setup.has(name)}

    def _pair_trainer(self, args: Any) -> Any:
        return self.setup.trainer_class(
            model=self.stage.model("current"),
            ref_model=self.stage.model("ref"),
            args=args,
            train_dataset=self.stage.pair_dataset(),
            processing_class=self.stage.tokenizer(),
            **self.setup.arguments,
        )

    def _group_trainer(self, args: Any, workdir: Path) -> Any:
        model = self.stage.model("old" if self.passes > 1 else "current")
        # TRL loads or copies its reference. Whatever it gets is then given the script's weights.
        reference = workdir / "reference"
        if not reference.exists():
            save_as_reference(model, str(reference))
        model.config._name_or_path = str(reference)
        trainer = self.setup.trainer_class(
            model=model,
            reward_funcs=self.stage.reward_functions(self.setup.get("reward_weights") or [1.0]),
            args=args,
            train_dataset=self.stage.prompt_dataset(),
            processing_class=self.stage.tokenizer(),
            **self.setup.arguments,
        )
        if trainer.ref_model is not None:
            self.stage.load(trainer.ref_model, "ref")
        return trainer

    def _scripted_vllm(self) -> AbstractContextManager[Any]:
        """Only the client that talks to vLLM is replaced: all that TRL does with its answers is real."""
        if not self.setup.get("use_vllm"):
            return nullcontext()
        module = import_module(f"trl.trainer.{self.setup.family.lower()}_trainer")
        fields = 4 + ("return_sampling_mask" in inspect.signature(module.VLLMGeneration).parameters)
        return mock.patch.object(module, "VLLMGeneration", self.stage.vllm(fields))

    @contextmanager
    def _liger(self) -> Iterator[None]:
        """Liger's loss runs, uncompiled. Its GPU kernels for a model's layers have no layer to replace."""
        with ExitStack() as stack:
            if any(self.setup.get(name) for name in LIGER):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(_without_layer_kernels())
            yield

    def _confirm(self, gradients: list[torch.Tensor]) -> None:
        """A trainer that strays from the script must not be judged by it."""
        served = [self.stage.served[group] for group in range(self.stage.prompts)]
        if self.setup.family != "DPO" and set(served) != {self.script.group_size}:
            raise CannotShow("the trainer did not sample each prompt's group exactly once")
        if len(gradients) != self.script.layout.steps:
            raise CannotShow("the trainer did not take the optimiser steps that it was asked to")


@contextmanager
def _without_layer_kernels() -> Iterator[None]:
    name = "liger_kernel.transformers"
    real = sys.modules.get(name)
    sys.modules[name] = mock.Mock()
    try:
        with ExitStack() as stack:
            for module in filter(
                None, map(sys.modules.get, ("transformers.trainer", "transformers.integrations.liger"))
            ):
                stack.enter_context(
                    mock.patch.object(module, "is_liger_kernel_available", return_value=True, create=True)
                )
            yield
    finally:
        del sys.modules[name]
        if real is not None:
            sys.modules[name] = real


@contextmanager
def _cheap_collection() -> Iterator[None]:
    """`train()` starts with a full garbage collection, which would take nine tenths of its time."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
