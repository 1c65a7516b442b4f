"""The probe for a hand-written torch training loop."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor, nn

from rl4llm.errors import UsageError, whole
from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.gradients import Passes
from rl4llm.probe.layouts import borrowed
from rl4llm.probe.log import Measurement
from rl4llm.probe.loop_step import GroupLoss, Step, share_of
from rl4llm.probe.moments import GradientMoments
from rl4llm.probe.recorder import DEFAULT_EVERY, Recorder


class Probe:
    """Measures the gradient of `model`'s trainable parameters across groups.

    Under DDP or FSDP2 every rank makes one, and calls `step` with its own groups.

    Args:
        model: The policy.
        run_dir: Where `probe.jsonl` goes, for `rl4llm plot`. None writes no file.
        every: Measure the first step and every step that is a multiple of this.
        log: Called with each measurement's `probe/...` figures, such as `wandb.log`, on the first rank.
        scaler: The loop's `GradScaler`, if it trains in float16.
        steps_done: The steps that a resumed run has already taken.
    """

    def __init__(
        self,
        model: nn.Module,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        every: int = DEFAULT_EVERY,
        log: Callable[[dict[str, float]], object] | None = None,
        scaler: Any = None,
        steps_done: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        self._model, self._log, self._scaler = model, log, scaler
        self._step = whole("steps_done", steps_done, 0)
        self._recorder = Recorder(run_dir, every)
        with self._recorder.guard():
            self._recorder.start(model, self._step)

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """Everything measured so far."""
        return tuple(self._recorder.measurements)

    def step(
        self,
        group_loss: GroupLoss,
        rewards: Tensor | ArrayLike,
        *,
        entropy: Tensor | float | None = None,
        advantages: Tensor | ArrayLike | None = None,
        group_ids: Tensor | ArrayLike | None = None,
    ) -> Measurement | None:
        """Call once per optimizer step, before the weights change. It never raises.

        Args:
            group_loss: Computes group i's loss, scaled so that the step's loss is the mean over
                groups. For a group too large for one pass, it yields parts that add up to it.
            rewards: One row per group, one column per response.
            entropy: The mean entropy per token, which only the loop can know.
            advantages: Shaped like `rewards`. With them the variance is also split into that between
                prompts and that within one, and the loss is called as `group_loss(i, advantages_of_i)`.
            group_ids: One for each row. Rows with one id, on any ranks, are parts of one group, and
                their losses add up to its loss.

        Returns:
            The measurement, on the steps that have one.
        """
        self._step += 1
        recorder, measurement = self._recorder, None
        if recorder.stopped and recorder.ranks.size > 1:
            return None
        with recorder.guard():
            with recorder.together(self._model):
                shares = recorder.ranks.gather(
                    share_of(rewards, advantages, group_ids, entropy, recorder.ranks.rank)
                )
                step = Step(shares, recorder.ranks.rank, group_loss, advantages)
                partial = step.measurement(self._step)
                recorder.record_progress(self._step, {"reward": partial.reward, "entropy": partial.entropy})
                if not recorder.due(self._step):
                    return None
                gradients = self._gradients(step, all_tied=partial.no_signal_share == 1)
            measurement = recorder.record(partial, *gradients)
            if self._log is not None and recorder.ranks.rank == 0:
                self._log(measurement.metrics())
        return measurement

    def _gradients(self, step: Step, *, all_tied: bool) -> tuple[GradientMoments | None, list[float] | None]:
        groups = len(step.groups)
        if groups < 2:
            self._recorder.say("a step has one group, and a variance needs two or more")
            return None, None
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        with borrowed(self._model, self._recorder.ranks) as layout:
            # The graph is retained because it may be the one that the loop is about to use.
            passes = Passes(layout, groups, loss_scale=scale / groups, retain_graph=True)
            moments = passes.moments(step.group_losses(layout))
            if not moments.reached and not all_tied:
                raise CannotMeasureError(
                    "no group's loss depends on the model's trainable parameters; "
                    "compute it inside group_loss, without detach or no_grad"
                )
            halves = step.half_losses(layout)
            return moments, None if halves is None else passes.overlaps(halves)
