"""`rl4llm train`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from rl4llm.cli.options import GROUPS, OUTPUT, Json, Out, announce, keywords, users_output_aside, with_options
from rl4llm.core.disk import output_folder
from rl4llm.core.options import TRAINING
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
    **flags: Any,
) -> None:
    """Train from the reference policy, with exact figures along the way.

    Estimators get the KL term k1-reward with beta 0.5 unless told otherwise; --kl none leaves it out.

    Args:
        methods: Methods or estimators from `rl4llm list`, such as "dpo(online=true)", or file.py:function.
        seeds: How many runs of each method. Their seeds count up from --seed.
        per_prompt: Also show each prompt's figures.
        keep_policies: Save the policy at every record, not only the last.
    """
    count = whole("--seeds", seeds, 1, MAX_SEEDS)
    folder = None if out is None else output_folder(out)
    partial: list[Training] = []
    try:
        with users_output_aside():
            options = keywords(flags)
            first = options.pop("seed", 0)
            training = train_methods(
                methods,
                seeds=range(first, first + count),
                keep_policies=keep_policies,
                rescue=partial.append,
                **options,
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
