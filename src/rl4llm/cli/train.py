"""`rl4llm train`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rl4llm.cli.options import GROUPS, OUTPUT, Json, announce, users_output_aside, with_options
from rl4llm.cli.output import Out, deliver
from rl4llm.errors import Rl4llmError, UsageError
from rl4llm.files.runs import find_run, load_training
from rl4llm.methods import Training, archive
from rl4llm.methods import train as train_methods
from rl4llm.options import TRAINING
from rl4llm.plumbing.progress import working
from rl4llm.report.result import destination, names_a_file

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
    out: Out = None,
    resume: Annotated[bool, _OUTPUT, _SWITCH] = False,
    **flags: Any,
) -> None:
    """Train from the reference policy, with exact figures along the way.

    Estimators get the KL term k1-reward with beta 0.5 unless told otherwise; --kl none leaves it out.
    --out DIR saves the run every few seconds, as run.npz; a later run there becomes run-2.npz.

    Args:
        methods: Methods or estimators from `rl4llm list`, such as "dpo(online=true)", or file.py:function.
        seeds: How many runs of each method. Their seeds count up from --seed.
        per_prompt: Also show each prompt's figures.
        keep_policies: Save the policy at every record, not only the last.
        resume: Go on with the unfinished run in --out. Repeat its command, and the result is the same.
    """
    place = out and destination(out)
    if resume and (place is None or names_a_file(place)):
        raise UsageError("--resume goes on with the run in a folder: add the --out DIR that it was given")
    keeper = _Keeper(place, resume) if place and not names_a_file(place) else None
    partial: list[Training] = []
    try:
        with users_output_aside(), working("train"):
            training = train_methods(
                methods,
                seeds=seeds,
                keep_policies=keep_policies,
                rescue=partial.append,
                save=keeper.try_to_save if keeper else None,
                resume=keeper.found if keeper else None,
                say=lambda message: print(message, file=sys.stderr),
                **flags,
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
            return archive.write_over(training, self.path)
        self.path, self.request = archive.write_new(training, self.folder), training.request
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
        shown = None if json else training.document(per_prompt)
        deliver(training, json=json, out=None if keeper else place, shown=shown)
    if saved:
        announce([saved, *training.write_beside(saved)])
