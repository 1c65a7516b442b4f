"""`rl4llm diagnose`."""

import sys
from dataclasses import replace
from typing import Annotated

from cyclopts import Group, Parameter

from rl4llm import diagnose as diagnoses
from rl4llm.cli.options import Json, Out, announce, users_output_aside, whole_numbers
from rl4llm.diagnose.groups import ESTIMATORS
from rl4llm.diagnose.report.results import Audited, RunDiagnosis
from rl4llm.diagnose.report.views import print_diagnosis
from rl4llm.errors import Rl4llmError, unknown
from rl4llm.plumbing.disk import output_folder, write_text
from rl4llm.report.data import to_json
from rl4llm.report.terminal import printable, say

_GROUPS = Group("Where groups of rewards were logged", sort_key=1)


def diagnose(
    *paths: Annotated[str, Parameter(allow_leading_hyphen=True)],
    audit: Annotated[bool, Parameter(show_default=False)] = False,
    group_size: Annotated[str | None, Parameter(group=_GROUPS)] = None,
    estimator: Annotated[list[str] | None, Parameter(group=_GROUPS, json_list=False)] = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Say whether a real run is learning and what went wrong, from the files that it wrote.

    Exits with 0 whatever it finds, and with 2 if nothing could be read.

    Args:
        paths: Each is one run: an output or checkpoint folder, a trainer state, TensorBoard events, a console
            log of TRL or verl (- for standard input), TRL's completions, verl's rollout dumps, a CSV from
            W&B, or the probe's log.
        audit: Also audit the configuration, where the files hold it. This needs the trainer installed.
        group_size: The sizes to forecast, as in 8,16,64.
        estimator: Whose weight on hard and easy prompts to forecast. May be repeated.
    """
    if flags := [path for path in paths if path.startswith("-") and path != "-"]:
        raise unknown("option", flags[0], ("--audit", "--group-size", "--estimator", "--json", "--out"))
    folder = None if out is None else output_folder(out)
    sizes = None if group_size is None else whole_numbers("--group-size", group_size)
    with users_output_aside():
        result = diagnoses.diagnose(*paths, group_sizes=sizes, estimators=estimator or ESTIMATORS)
        if audit:
            result = replace(result, runs=tuple(replace(run, audit=_audited(run)) for run in result.runs))
    for reason in result.unread:
        print(f"not read: {printable(reason)}", file=sys.stderr)
    text = to_json(**result.to_dict())
    if json:
        print(text)
    else:
        print_diagnosis(result.runs, result.comparisons)
        if not audit and any(run.configuration for run in result.runs):
            say("The files hold the run's configuration, which --audit audits.", "dim")
        if folder is None:
            say("--out FOLDER writes a page with the curves.", "dim")
    if folder is not None:
        from rl4llm.diagnose.report.page import write_diagnosis

        page = write_diagnosis(folder / "diagnose.html", result.runs, result.comparisons, result.unread)
        announce([page, write_text(folder / "diagnose.json", text + "\n")])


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
