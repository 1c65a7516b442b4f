"""`rl4llm train`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rl4llm.cli.options import (
    GROUPS,
    OUTPUT,
    Drawn,
    Json,
    announce,
    keywords,
    users_output_aside,
    with_options,
)
from rl4llm.errors import Rl4llmError, UsageError, whole
from rl4llm.files.runs import find_run, load_training, save_over, save_training
from rl4llm.methods import Training
from rl4llm.methods import train as train_methods
from rl4llm.methods.loop import MAX_SEEDS
from rl4llm.methods.report import training_json, training_summary, write_training_report
from rl4llm.options import TRAINING
from rl4llm.plumbing.disk import names_a_figure, output_place
from rl4llm.plumbing.progress import working

_TRAINING = Parameter(group=GROUPS[TRAINING])
_OUTPUT = Parameter(group=OUTPUT)
_SWITCH = Parameter(show_default=False)


@with_options("train", train_methods)
def train(
    *methods: str,
    seeds: Annotated[int, _TRAINING] = 8,
    per_prompt: Annotated[bool, _OUTPUT, _SWITCH] = False,
    keep_policies: Annotated[bool, _OUTPUT, _SWITCH] = False,
    json: Json = False,
    out: Drawn = None,
    resume: Annotated[bool, _OUTPUT, _SWITCH] = False,
    **flags: Any,
) -> None:
    """Train from the reference policy, with exact figures along the way.

    Estimators get the KL term k1-reward with beta 0.5 unless told otherwise; --kl none leaves it out.

    Args:
        methods: Methods or estimators from `rl4llm list`, such as "dpo(online=true)", or file.py:function.
        seeds: How many runs of each method. Their seeds count up from --seed.
        per_prompt: Also show each prompt's figures.
        keep_policies: Save the policy at every record, not only the last.
        resume: Go on with the unfinished run in --out. Repeat its command, and the result is the same.
    """
    count = whole("--seeds", seeds, 1, MAX_SEEDS)
    place = out and output_place(out)
    if resume and (place is None or names_a_figure(place)):
        raise UsageError("--resume goes on with the run in a folder: add the --out DIR that it was given")
    keeper = _Keeper(place, resume) if place and not names_a_figure(place) else None
    partial: list[Training] = []
    try:
        with users_output_aside(), working("train"):
            options = keywords(flags)
            first = options.pop("seed", 0)
            training = train_methods(
                methods,
                seeds=range(first, first + count),
                keep_policies=keep_policies,
                rescue=partial.append,
                save=keeper.try_to_save if keeper else None,
                resume=keeper.found if keeper else None,
                **options,
            )
    finally:
        if partial:
            _report(partial[0], keeper, place, json, per_prompt)
    _report(training, keeper, place, json, per_prompt)


class _Keeper:
    """One training's file: a new one, or the one that is resumed."""

    def __init__(self, folder: Path, resume: bool) -> None:
        self.folder, self.path = folder, find_run(folder) if resume else None
        self.found = load_training(self.path) if self.path else None
        self.request, self.failed = self.found and self.found.request, False
        if resume and (self.found is None or self.found.complete):
            print(f"{folder} holds no unfinished run", file=sys.stderr)

    def save(self, training: Training) -> Path:
        if self.path and self.request == training.request:
            return save_over(training, self.path)
        self.path, self.request = save_training(training, self.folder), training.request
        return self.path

    def try_to_save(self, training: Training) -> None:
        """A full disk is no reason to stop: the table can still be printed."""
        try:
            self.save(training)
        except Rl4llmError as error:
            if not self.failed:
                print(f"{error}. Training goes on", file=sys.stderr)
            self.failed = True


def _report(
    training: Training, keeper: _Keeper | None, place: Path | None, json: bool, per_prompt: bool
) -> None:
    try:
        # The run is saved first: a second Ctrl-C then costs only what can be drawn again.
        saved = keeper.save(training) if keeper else None
    finally:
        print(training_json(training)) if json else training_summary(training, per_prompt=per_prompt).show()
    if saved:
        announce([saved, *write_training_report(training, saved)])
    elif place:
        from rl4llm.report.style import save

        announce([save(training.figure(), place)])
