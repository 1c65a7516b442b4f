"""`rl4llm audit`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from rl4llm import audit as audits
from rl4llm.audit import output
from rl4llm.cli.options import Json, Out
from rl4llm.core.disk import output_folder, write_text
from rl4llm.core.spelling import parse_settings
from rl4llm.errors import UsageError
from rl4llm.report.data import to_json
from rl4llm.report.terminal import say

_FUNCTION = Parameter(group=Group("For a function", sort_key=1))
_TRAINER = Parameter(group=Group("For a trainer", sort_key=2), show_default=False)


def audit(
    target: str | None = None,
    /,
    *overrides: Annotated[str, Parameter(allow_leading_hyphen=True)],
    set: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    diff: tuple[Path, Path] | None = None,
    ranks: int | None = None,
    accumulate: Annotated[Literal["sum", "mean"] | None, _FUNCTION] = None,
    logits: Annotated[Literal["same", "next"] | None, _FUNCTION] = None,
    config: Annotated[Path | None, _TRAINER] = None,
    trainer: Annotated[str | None, _TRAINER] = None,
    all: Annotated[bool, _TRAINER] = False,
    json: Json = False,
    out: Out = None,
) -> int:
    """Say which estimator a loss is, where it leads, and whether it has a silent bug.

    Exits with 1 if a check fails, and with 2 if the audit could not run.

    Args:
        target: file.py:function for a torch loss or advantage function, or trl, verl or openrlhf.
        overrides: After a trainer's name, options pasted from its own command line.
        ranks: Also run it on this many data-parallel ranks, and hold it to one rank's gradient.
        set: name=value for a parameter of your function or an option of the trainer. May be repeated.
        diff: Instead of auditing, say what changed between two saved JSON reports.
        accumulate: How your loop combines micro-batch losses. Without it, a split finding only warns.
        logits: Whether the logits at position t score the same token or the next.
        config: The YAML file that you train with.
        trainer: GRPOTrainer, RLOOTrainer, DPOTrainer, or file.py:Class for your subclass.
        all: Audit every loss type that the installed version offers.
    """
    if diff is not None:
        if any((target, overrides, ranks, set, accumulate, logits, config, trainer, all)):
            raise UsageError("--diff only reads two saved reports: leave out the target and its options")
        return _diff(diff, json, out)
    if target is None:
        raise UsageError("name what to audit: file.py:function, trl, verl or openrlhf")
    if all and (accumulate or logits):
        raise UsageError("--accumulate and --logits describe a function: leave them out with --all")
    settings = parse_settings(set or [])
    folder = None if out is None else output_folder(out)
    result: output.Audited
    if all:
        result = audits.audit_all(
            target,
            settings=settings,
            config=config,
            trainer=trainer,
            ranks=ranks,
            overrides=overrides,
            progress=_count,
        )
        reports = [row.report for row in result if row.report]
    else:
        result = audits.audit(
            target,
            settings=settings,
            accumulate=accumulate,
            logits=logits,
            config=config,
            trainer=trainer,
            ranks=ranks,
            overrides=overrides,
        )
        reports = [result]
    written = [] if folder is None else output.write_files(result, folder)
    if json:
        print(output.as_json(result))
    else:
        output.print_result(result)
        for path in written:
            say(f"Wrote {path}")
    return int(any(report.verdict == "fail" for report in reports))


def _count(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"auditing {done + 1} of {total}", end="\r", file=sys.stderr, flush=True)


def _diff(paths: tuple[Path, Path], json: bool, out: Path | None) -> int:
    changes = audits.diff(*paths)
    text = to_json(changes=[asdict(change) for change in changes])
    if out is not None:
        write_text(output_folder(out) / "diff.json", text + "\n")
    if json:
        print(text)
    else:
        output.print_changes(changes)
    return 0
