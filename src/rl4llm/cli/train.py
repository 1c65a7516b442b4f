"""`rl4llm train`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from rl4llm.cli.options import OUTPUT, Json, LossFlags, Out, TaskFlags, announce, users_output_aside
from rl4llm.core.adam import LEARNING_RATE
from rl4llm.core.disk import output_folder
from rl4llm.errors import whole
from rl4llm.files.runs import save_training
from rl4llm.methods import Training
from rl4llm.methods import train as train_methods
from rl4llm.methods.loop import MAX_SEEDS
from rl4llm.report import terminal
from rl4llm.report.training import (
    training_heading,
    training_json,
    training_notes,
    training_table,
    write_training_report,
)

_TRAINING = Parameter(group=Group("Training", sort_key=0))
_OUTPUT = Parameter(group=OUTPUT)
_SWITCH = Parameter(show_default=False)


def train(
    *methods: str,
    steps: Annotated[int, _TRAINING] = 1000,
    seeds: Annotated[int, _TRAINING] = 8,
    seed: Annotated[int, _TRAINING] = 0,
    group_size: Annotated[int, _TRAINING] = 8,
    learning_rate: Annotated[float, _TRAINING, Parameter(alias="--lr")] = LEARNING_RATE,
    decay: Annotated[str, _TRAINING] = "linear",
    epochs: Annotated[int | None, _TRAINING] = None,
    expected: Annotated[bool, _TRAINING, _SWITCH] = False,
    task: TaskFlags | None = None,
    loss: LossFlags | None = None,
    records: Annotated[int, _OUTPUT] = 50,
    no_variance: Annotated[bool, _OUTPUT, _SWITCH] = False,
    per_prompt: Annotated[bool, _OUTPUT, _SWITCH] = False,
    keep_policies: Annotated[bool, _OUTPUT, _SWITCH] = False,
    json: Json = False,
    out: Out = None,
) -> None:
    """Train from the reference policy, with exact figures along the way.

    Estimators get the KL term k1-reward with beta 0.5 unless told otherwise; --beta 0 leaves it out.

    Args:
        methods: Methods or estimators from `rl4llm list`, such as "dpo(online=true)", or file.py:function.
        steps: How many batches to train on.
        seeds: How many runs of each method.
        seed: The first run's seed; the others follow it.
        group_size: Responses per prompt and step.
        learning_rate: Adam's, at the first step.
        decay: How the learning rate falls to 0: linear, cosine or none.
        epochs: Updates on each batch; 1 unless given, and 4 for ppo.
        expected: Follow the exact mean of each update, with no sampling.
        records: At how many steps to measure.
        no_variance: Skip the gradient's variance, the slowest figure.
        per_prompt: Also show each prompt's figures.
        keep_policies: Save the policy at every record, not only the last.
    """
    task, loss = task or TaskFlags(), loss or LossFlags()
    first, count = whole("--seed", seed, 0), whole("--seeds", seeds, 1, MAX_SEEDS)
    folder = None if out is None else output_folder(out)
    partial: list[Training] = []
    try:
        with users_output_aside():
            training = train_methods(
                methods,
                task.build(),
                steps=steps,
                seeds=range(first, first + count),
                group_size=group_size,
                learning_rate=learning_rate,
                decay=decay,
                epochs=epochs,
                expected=expected,
                records=records,
                variance=not no_variance,
                keep_policies=keep_policies,
                settings=loss.settings(),
                rescue=partial.append,
                **loss.pieces(),
            )
    finally:
        if partial:
            _report(partial[0], folder, json, per_prompt)
    _report(training, folder, json, per_prompt)


def _report(training: Training, folder: Path | None, json: bool, per_prompt: bool) -> None:
    # The run is saved first: a closed pipe or a second Ctrl-C then costs only what can be drawn again.
    written = [] if folder is None else [save_training(training, folder)]
    written += write_training_report(training, written[0]) if written else []
    if json:
        print(training_json(training))
    else:
        terminal.say(training_heading(training), "bold")
        terminal.show(training_table(training, per_prompt=per_prompt))
        terminal.say()
        terminal.bullets(training_notes(training))
    if written:
        announce(written)
