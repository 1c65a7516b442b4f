"""`rl4llm diagnose`."""

import sys
from dataclasses import replace
from typing import Annotated

from cyclopts import Group, Parameter

from rl4llm import diagnose as diagnoses
from rl4llm.cli.options import Json, users_output_aside, whole_numbers
from rl4llm.cli.output import Out, deliver
from rl4llm.diagnose.groups import ESTIMATORS
from rl4llm.diagnose.results import Audited, RunDiagnosis
from rl4llm.errors import Rl4llmError, unknown
from rl4llm.report.document import Document, Paragraph, printable

_FLAGS = ("--column", "--audit", "--group-size", "--estimator", "--json", "--out")
_GROUPS = Group("Where groups of rewards were logged", sort_key=1)


def diagnose(
    *paths: Annotated[str, Parameter(allow_leading_hyphen=True)],
    column: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    audit: Annotated[bool, Parameter(show_default=False)] = False,
    group_size: Annotated[str | None, Parameter(group=_GROUPS)] = None,
    estimator: Annotated[list[str] | None, Parameter(group=_GROUPS, json_list=False)] = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Say whether a real run is learning and what went wrong, from the files that it wrote.

    Exits with 0 whatever it finds, and with 2 if nothing could be read.

    Args:
        paths: Each is one run: an output, checkpoint or wandb folder, a trainer state, TensorBoard events, a
            console log (- for standard input), TRL's completions, verl's rollout dumps, the probe's log, or
            any table of numbers by step, as CSV, JSON, JSON Lines or key=value lines.
        column: Which column holds what, as in reward=NAME. May be repeated. The roles are step, run, reward,
            evaluation, component, length, truncated, entropy, kl, grad_norm, loss and no_signal_share, and
            main for the reward that the run is for among those of logged responses.
        audit: Also audit the configuration, where the files hold it. This needs the trainer installed.
        group_size: The sizes to forecast, as in 8,16,64. The default is half, twice and four times the run's.
        estimator: Whose weight on hard and easy prompts to forecast. May be repeated. The default is rloo,
            grpo and maxrl.
    """
    if flags := [path for path in paths if path.startswith("-") and path != "-"]:
        raise unknown("option", flags[0], _FLAGS)
    sizes = None if group_size is None else whole_numbers("--group-size", group_size)
    with users_output_aside():
        result = diagnoses.diagnose(
            *paths, columns=column, group_sizes=sizes, estimators=estimator or ESTIMATORS
        )
        if audit:
            result = replace(result, runs=tuple(replace(run, audit=_audited(run)) for run in result.runs))
    for reason in result.unread:
        print(f"not read: {printable(reason)}", file=sys.stderr)
    hints = []
    if not audit and any(run.configuration for run in result.runs):
        hints.append("The files hold the run's configuration, which --audit audits.")
    if out is None:
        hints.append("--out FOLDER writes a page with the curves.")
    read = replace(result, unread=()).document(sketches=True)
    shown = Document(read.title, [*read.blocks, *(Paragraph(hint, "quiet") for hint in hints)])
    deliver(result, json=json, out=out, shown=shown)


def _audited(run: RunDiagnosis) -> Audited:
    from rl4llm.audit import audit

    if run.configuration is None:
        reason = (
            "Not audited: these files hold no configuration. TRL writes it to TensorBoard and verl to its "
            "console; training_args.bin is a pickle, which is never opened. `rl4llm audit --config` takes a "
            "YAML file."
        )
        return Audited(None, (reason,))
    trainer, settings = run.configuration.trainer, run.configuration.settings
    try:
        report = audit(trainer, config=settings)
    except Rl4llmError as error:
        return Audited(None, (f"Not audited: {error}",))
    summary = [f"Audit of {report.target.name}: {report.verdict}. {report.identity.summary}"]
    summary += [
        f"{c.status.upper()} {c.id}: {c.summary}"
        for c in report.checks
        if c.status in ("fail", "warn", "error")
    ]
    if report.not_covered:
        summary.append(f"Options not covered: {', '.join(report.not_covered)}.")
    summary.append(
        f"This is the installed {trainer} {report.target.versions.get(trainer, '')}, with its own defaults "
        "for options that the files do not name. If the run used another release, install that one."
    )
    return Audited(report.verdict, tuple(summary), report.to_dict())
