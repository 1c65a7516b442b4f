"""The probe as a callback for TRL's GRPOTrainer and RLOOTrainer."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from transformers import Trainer, TrainerCallback

from rl4llm.errors import UsageError
from rl4llm.probe.failure import AllStopError, CannotMeasureError
from rl4llm.probe.gradients import GradientMoments, Passes
from rl4llm.probe.layouts import Layout, borrowed
from rl4llm.probe.log import Measurement, finite_or_none
from rl4llm.probe.recorder import DEFAULT_EVERY, Recorder
from rl4llm.probe.replay import FORWARD, ROW_KEY, Generation, Replay, forwards_kept
from rl4llm.teaching import total

_GENERATE = "_generate_and_score_completions"
_NEEDED = (_GENERATE, FORWARD, "_buffered_inputs", "num_generations")
# The copy of the trainer would inherit these from the instance, still bound to the original.
_LOSS_METHODS = {"compute_loss", "_compute_loss"}


class ProbeCallback(TrainerCallback):
    """Logs the gradient's variance across groups: `trainer.add_callback(ProbeCallback(trainer))`.

    The figures go to the trainer's own logger, and to `probe.jsonl`. Under DDP or FSDP2, add it on every
    rank.

    A loss that normalises over the whole batch, as DAPO's token count and `scale_rewards="batch"` do, ties
    the groups together a little. The probe takes that normaliser as fixed, so its estimates are then unbiased
    only as the number of groups grows. With `steps_per_generation` above the accumulation steps, it counts
    all the groups generated together, not one step's part of them.

    It never raises during training. In these set-ups it says why once, through the `rl4llm.probe` logger and
    in its file, and measures nothing: DeepSpeed; FSDP1; tensor, pipeline or context parallelism; one process
    on several GPUs; prompts with images; a loss that reaches the weights other than through TRL's
    log-probabilities and entropies, or is patched onto the trainer object; a mixture of experts whose
    `router_aux_loss_coef` is not 0; gradient hooks on the parameters. FSDP2 needs
    `FSDPModule.reset_iter_state`, which torch 2.13 has.

    Args:
        trainer: A GRPOTrainer or RLOOTrainer, or a subclass of one.
        run_dir: Where `probe.jsonl` goes. The default is the trainer's `output_dir`.
        every: Measure the first step and every step that is a multiple of this. A step that
            reuses earlier responses hands its turn to the next one that generates.
    """

    def __init__(
        self,
        trainer: Trainer,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        every: int = DEFAULT_EVERY,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise UsageError(
                f"ProbeCallback takes the trainer, not a {type(trainer).__name__}: "
                "write trainer.add_callback(ProbeCallback(trainer))"
            )
        self._trainer: Any = trainer
        run_dir = trainer.args.output_dir if run_dir is None else run_dir
        self._recorder = Recorder(run_dir, every)
        self._generations: list[Generation] = []
        self._unlogged: Measurement | None = None
        self._watching = self._generated = False
        self._keeping = ExitStack()
        self._generate = getattr(trainer, _GENERATE, None)
        if self._generate is not None:
            setattr(trainer, _GENERATE, self._generate_and_keep)

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """Everything measured so far."""
        return tuple(self._recorder.measurements)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Record the date, device and driver, and check the set-up."""
        with self._recorder.guard():
            self._recorder.start(self._trainer.model, state.global_step)
            try:
                _check_trainer(self._trainer)
            except CannotMeasureError as error:
                # Every rank has the same set-up, so each stops by itself.
                raise AllStopError(str(error)) from None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Decide whether this step's responses are kept."""
        self._generations, self._generated = [], False
        self._watching = self._recorder.due(state.global_step + 1)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Keep the micro-batches now: a step can generate more than once."""
        if self._generations:
            self._generations[-1].micro_batches = self._trainer._buffered_inputs

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Measure, while the weights are still those that wrote the responses."""
        self._keeping.close()
        self.on_substep_end(args, state, control)
        generations, self._generations, self._watching = self._generations, [], False
        recorder, model = self._recorder, self._trainer.model
        if self._generated and not recorder.stopped:
            with recorder.guard():
                with recorder.together(model), borrowed(model, recorder.ranks) as layout:
                    measured = self._measure(state.global_step + 1, generations, layout)
                self._unlogged = recorder.record(*measured)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Log an entry of our own. TRL's `log` would flush the averages that it is collecting."""
        measurement, self._unlogged = self._unlogged, None
        if measurement is not None:
            should_log = control.should_log
            with self._recorder.guard():
                Trainer.log(self._trainer, measurement.metrics())
            control.should_log = should_log

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Copy the trainer's own reward, loss and entropy into the probe's file."""
        with self._recorder.guard():
            self._recorder.record_progress(state.global_step, kwargs.get("logs") or {})

    def _generate_and_keep(self, *args: Any, **kwargs: Any) -> Any:
        assert self._generate is not None
        self._keeping.close()
        watching = self._watching and self._trainer.model.training
        scores: list[torch.Tensor] = []
        with _scores_kept(self._trainer, scores) if watching else nullcontext():
            batch = self._generate(*args, **kwargs)
        if watching:
            self._generated = True
            with self._recorder.guard():
                ids = batch["completion_ids"]
                batch[ROW_KEY] = torch.arange(len(ids), device=ids.device)
                rewards = self._trainer._metrics["train"].get("reward") or [None]
                kept = Generation(copy.copy(self._trainer), dict(batch), finite_or_none(rewards[-1]))
                if scores:
                    kept.rewards = _before_kl(self._trainer, scores[-1])
                self._generations.append(kept)
                self._keeping.enter_context(forwards_kept(self._trainer, kept.forwards))
        return batch

    def _measure(
        self, step: int, generations: list[Generation], layout: Layout
    ) -> tuple[Measurement, GradientMoments | None, list[float] | None]:
        replay = Replay(generations, layout)
        rewards = [g.reward for g in generations if g.reward is not None]
        measurement = Measurement(
            step,
            len(replay.groups),
            reward=fmean(rewards) if rewards else None,
            entropy=finite_or_none(replay.entropy),
            no_signal_share=fmean(group.without_signal for group in replay.groups),
        )
        if len(replay.groups) < 2:
            self._recorder.say(
                "a step has one group, and a variance needs two or more: raise "
                "gradient_accumulation_steps or per_device_train_batch_size"
            )
            return measurement, None, None
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        micro_batches = layout.ranks.size * sum(len(generation.micro_batches) for generation in generations)
        passes = Passes(
            layout,
            len(replay.groups),
            loss_scale=1.0 if scaler is None else scaler.get_scale(),
            # From a group's share of these micro-batches to a gradient whose mean is one step's.
            gradient_scale=len(replay.groups) * trainer.current_gradient_accumulation_steps / micro_batches,
        )
        moments = passes.moments(replay.group_losses())
        return measurement, moments, passes.overlaps(replay.half_losses()) if replay.halved else None


@contextmanager
def _scores_kept(trainer: Any, kept: list[torch.Tensor]) -> Iterator[None]:
    """Append the scores, (row, reward function), if the trainer will take a KL penalty off them."""
    if not getattr(trainer, "beta", 0) or "RLOOTrainer" not in (
        kind.__name__ for kind in type(trainer).mro()
    ):
        yield
        return
    score = trainer._calculate_rewards

    def keep(*args: Any, **kwargs: Any) -> torch.Tensor:
        kept.append(score(*args, **kwargs))
        return kept[-1]

    with mock.patch.object(trainer, "_calculate_rewards", keep):
        yield


def _before_kl(trainer: Any, scores: torch.Tensor) -> torch.Tensor:
    """RLOOTrainer's total rewards, (row,), as they are before its KL penalty."""
    weighted = (scores.detach().cpu() * trainer.reward_weights.cpu()).double().numpy()
    rewards = torch.from_numpy(total({str(at): column for at, column in enumerate(weighted.T)}))
    return rewards.clamp(*trainer.reward_clip_range) if trainer.reward_clip_range else rewards


def _check_trainer(trainer: Any) -> None:
    if not all(hasattr(trainer, name) for name in _NEEDED):
        raise CannotMeasureError(
            f"{type(trainer).__name__} is not a GRPOTrainer or RLOOTrainer of TRL 1.0 or later"
        )
    if trainer.is_deepspeed_enabled:
        raise CannotMeasureError("DeepSpeed holds the gradients itself; DDP and FSDP2 are supported")
    if trainer.args.n_gpu > 1:
        raise CannotMeasureError(
            "one process drives several GPUs; start one for each, with accelerate launch"
        )
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        raise CannotMeasureError("the model or the sequences are split over ranks, and not only the batch")
    if _LOSS_METHODS & vars(trainer).keys():
        raise CannotMeasureError("the loss is patched on the trainer object; use a subclass")
