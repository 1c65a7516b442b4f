"""The one training loop, which saves as it goes, hands over what it has when it is stopped, and resumes."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from rl4llm.errors import Rl4llmError, UsageError
from rl4llm.methods.method import Context
from rl4llm.methods.results import Run, Training, signature_of
from rl4llm.methods.trainer import Plan, Trainer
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
        # Code with nowhere in memory to keep state is not called before its turn.
        for trainer in self.waiting:
            if trainer.method.code and trainer.method.code.copies.start.may_remember:
                trainer.rehearse()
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


def request_of(methods: Sequence[str], context: Context, plan: Plan, others: Mapping[str, Any]) -> str:
    """All that a training's result depends on, users' files aside, as JSON."""
    task = context.task
    paid = (
        task.outcomes,
        task.prompt_weights,
        np.zeros(1) if task.edge_rewards is None else task.edge_rewards,
    )
    numbers = (*signature_of(task), *(np.ravel(each) @ np.cos(np.arange(each.size)) for each in paid))
    request = {
        "methods": methods,
        "task": [task.name, task.reference.params.shape, *(f"{each:.10g}" for each in numbers)],
        "seeds": list(context.seeds),
        **{name: getattr(context, name) for name in ("group_size", "expected", "epochs")},
        **({} if context.draw == "independent" else {"draw": context.draw}),
        **asdict(plan),
        **others,
    }
    return json.dumps(request, sort_keys=True, default=lambda value: getattr(value, "__name__", repr(value)))


def resumable(
    saved: Training | None, asked: Training, trainers: Sequence[Trainer], say: Callable[[str], object]
) -> dict[str, Run]:
    """The saved runs that an unbroken training would repeat. One whose code was edited starts again."""
    if saved is None or (saved.complete and saved.request != asked.request):
        return {}
    was, now = json.loads(saved.request), json.loads(asked.request)
    if not was:
        raise UsageError("this run was saved without what it takes to go on: leave out --resume")
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            detail = "" if name == "task" else f" ({_shown(was.get(name))}, not {_shown(now.get(name))})"
            raise UsageError(
                f"the unfinished run differs in {name.replace('_', '-')}{detail}: repeat its command with "
                "--resume, or leave out --resume"
            )
    origins = {each.recorder.name: each.origin for each in trainers}
    kept = {run.method: run for run in saved.runs if run.origin == origins.get(run.method)}
    for run in (run for run in saved.runs if run.method not in kept):
        say(f"{run.method} starts again: its code or its data has changed since the run was saved")
    return kept


def _shown(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) < 120 else f"{text[:117]}..."
