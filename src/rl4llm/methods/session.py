"""The one training loop, which saves as it goes and hands over what it has when it is stopped."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rl4llm.errors import Rl4llmError
from rl4llm.methods.results import Run, Training
from rl4llm.methods.trainer import Trainer
from rl4llm.plumbing.progress import working

# Between checkpoints: this many seconds, and this many times what the last one took.
SAVE_SECONDS, SAVE_SHARE = 5.0, 20


class Session:
    """Trains the methods one after another. `runs` has what there is of each, by name."""

    def __init__(
        self,
        blank: Training,
        trainers: list[Trainer],
        runs: dict[str, Run],
        save: Callable[[Training], object] | None,
    ) -> None:
        self.blank, self.runs, self.save = blank, runs, save
        self.names = [each.recorder.name for each in trainers]
        self.waiting = [
            each
            for each, name in zip(trainers, self.names, strict=True)
            if name not in runs or runs[name].state is not None
        ]

    def training(self, complete: bool) -> Training:
        runs = tuple(self.runs[name] for name in self.names if name in self.runs)
        steps = max(int(run.steps[-1]) for run in runs) if self.blank.budget else self.blank.steps
        return replace(self.blank, steps=steps, runs=runs, complete=complete)

    def run(
        self, progress: Callable[[int], object] | None, rescue: Callable[[Training], object] | None
    ) -> Training:
        with working("training", len(self.waiting)) as advance:
            while self.waiting:
                trainer = self.waiting.pop(0)
                try:
                    self._train(trainer, advance, progress)
                except (KeyboardInterrupt, Rl4llmError) as cause:
                    if rescue:
                        self._salvage(trainer, isinstance(cause, KeyboardInterrupt))
                    if rescue and self.runs:
                        rescue(self.training(complete=False))
                    raise
        return self.training(complete=True)

    def _train(
        self, trainer: Trainer, advance: Callable[[float], None], progress: Callable[[int], object] | None
    ) -> None:
        trainer.start(self.runs.get(trainer.recorder.name))
        due, done = time.monotonic() + SAVE_SECONDS, trainer.done
        # What is left of a resumed method counts as one whole.
        left = 1 - done
        while not trainer.finished:
            trainer.advance()
            before, done = done, trainer.done
            advance((done - before) / left if left else 0)
            if progress:
                progress(1)
            if (now := time.monotonic()) > due and not trainer.finished:
                trainer.checkpoint()
                self._keep(trainer)
                due = time.monotonic() + max(SAVE_SECONDS, SAVE_SHARE * (time.monotonic() - now))
        self._keep(trainer)

    def _keep(self, trainer: Trainer) -> None:
        self.runs[trainer.recorder.name] = trainer.run()
        if self.save and (self.waiting or not trainer.finished):
            self.save(self.training(complete=False))

    def _salvage(self, trainer: Trainer, interrupted: bool) -> None:
        """A method that fails at once has nothing to show. Ctrl-C keeps the steps since the last record."""
        if interrupted and trainer.recorder.last_step >= 0:
            # A second Ctrl-C gives them up.
            with suppress(Rl4llmError, KeyboardInterrupt):
                trainer.record_where_stopped()
        if trainer.recorder.last_step >= (0 if interrupted else 1):
            self.runs[trainer.recorder.name] = trainer.run()
