"""`rl4llm audit`."""

import sys
from dataclasses import asdict, dataclass, fields, replace
from inspect import signature
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from rl4llm import audit as audits
from rl4llm.audit.changes import Changes
from rl4llm.audit.report import AuditReport, EveryLoss
from rl4llm.cli.options import OUTPUT, Json
from rl4llm.cli.output import Out, deliver
from rl4llm.errors import UsageError, unknown
from rl4llm.losses.binding import UnknownNames
from rl4llm.plumbing.spelling import parse_settings
from rl4llm.report.document import Paragraph, printable_lines
from rl4llm.usercode.loading import names_a_file

Words = Annotated[list[str] | None, Parameter(json_list=False)]
_TRAINER = Parameter(group=Group("For a trainer", sort_key=3), show_default=False)


@Parameter(name="*", group=Group("About your training", sort_key=1), show_default=False)
@dataclass(frozen=True)
class TrainingFlags:
    """
    Args:
        ranks: Also run it on this many data-parallel ranks, and hold it to one rank's gradient.
        single_turn: No token inside a response is ever masked.
        has: Inputs that you do have, as in masked-rows,non-finite. A fault on one of them then fails.
        strict: You have every input that --never does not name, so each assumption becomes a failure.
        never: Inputs that you never have. Findings about them are skipped. The report names the words.
    """

    ranks: int | None = None
    single_turn: bool = False
    has: Words = None
    strict: bool = False
    never: Words = None


@Parameter(name="*", group=Group("For a function", sort_key=2))
@dataclass(frozen=True)
class FunctionFlags:
    """
    Args:
        accumulate: How your loop combines micro-batch losses. It also says that you have them.
        reduce: How your loop combines the ranks' gradients.
        logits: Whether the logits at position t score the same token or the next.
        padding: On which side its rows are padded; right unless given.
        pad_id: Your tokenizer's pad id. Without it, batches pad with EOS.
        eos_id: Your tokenizer's EOS id.
        precision: In which it gets its inputs.
        stub: A module to stand in for, which the file imports and the loss never calls. May be repeated.
    """

    accumulate: Literal["sum", "mean"] | None = None
    reduce: Literal["sum", "mean"] | None = None
    logits: Literal["same", "next"] | None = None
    padding: Literal["left", "right"] | None = None
    pad_id: Annotated[int | None, Parameter(allow_leading_hyphen=True)] = None
    eos_id: int | None = None
    precision: Literal["float64", "float32", "bfloat16", "float16"] | None = None
    stub: Words = None


def audit(
    target: str | None = None,
    /,
    *overrides: Annotated[str, Parameter(allow_leading_hyphen=True)],
    set: Words = None,
    expect: str | None = None,
    accept: Words = None,
    diff: tuple[Path, Path] | None = None,
    training: TrainingFlags | None = None,
    function: FunctionFlags | None = None,
    config: Annotated[Path | None, _TRAINER] = None,
    trainer: Annotated[str | None, _TRAINER] = None,
    all: Annotated[bool, _TRAINER] = False,
    verbose: Annotated[bool, Parameter(group=OUTPUT, show_default=False)] = False,
    json: Json = False,
    out: Out = None,
) -> int:
    """Say whether a loss has a silent bug, which estimator it is, and where it leads.

    Exits with 1 if a check fails, and with 2 if the audit could not run.

    Args:
        target: file.py:name for a torch loss, loss class, update or advantage function, or
            trl, verl or openrlhf.
        overrides: After a trainer's name, options pasted from its own command line.
        set: name=value for a parameter of your function or an option of the trainer. May be repeated.
        expect: Fail unless it is this estimator, as in "grpo(kl=k3-loss, beta=0.04)", or has the gradient
            of your own reference, file.py:loss.
        accept: CHECK=REASON, for a check's id or family whose finding is meant. May be repeated.
        diff: Instead of auditing, say what changed between two saved JSON reports.
        config: The YAML file or launch script that you train with.
        trainer: GRPOTrainer, RLOOTrainer, DPOTrainer, or file.py:Class for your subclass.
        all: Audit every loss type that the installed version offers.
        verbose: Add every check, each warning's cause and batch, and the figures.
    """
    given = {**asdict(training or TrainingFlags()), **asdict(function or FunctionFlags())}
    given |= {"expect": expect, "config": config, "trainer": trainer, "overrides": overrides or None}
    given["accept"] = accept and dict(text.partition("=")[::2] for text in accept)
    options = {name: value for name, value in given.items() if value is not None and value is not False}
    if diff is not None:
        if target or set or all or options:
            raise UsageError("--diff only reads two saved reports: leave out the target and its options")
        deliver(Changes(tuple(audits.diff(*diff))), json=json, out=out)
        return 0
    if target is None:
        raise UsageError("name what to audit: file.py:function, trl, verl or openrlhf")
    if overrides and overrides[0].startswith("--") and names_a_file(target):
        raise unknown("option", overrides[0], _flags(), "A function's own options go in --set name=value.")
    settings = parse_settings(set or [])
    result: AuditReport | EveryLoss
    try:
        if all:
            result = EveryLoss(tuple(audits.audit_all(target, settings=settings, **options)))
        else:
            result = audits.audit(target, settings=settings, **options)
    except UnknownNames as error:  # Its wrapper needs its lines kept.
        print(f"error: {printable_lines(str(error))}", file=sys.stderr)
        return 2
    shown = result.document(verbose)
    if not (verbose or all):
        more = Paragraph(
            "--verbose adds every check, the batch behind each finding, and the figures.", "quiet"
        )
        shown = replace(shown, blocks=[*shown.blocks, more])
    deliver(result, json=json, out=out, shown=shown)
    reports = [row.report for row in result.rows] if isinstance(result, EveryLoss) else [result]
    return int(any(report is not None and report.verdict == "fail" for report in reports))


def _flags() -> list[str]:
    grouped = [field.name for flags in (TrainingFlags, FunctionFlags) for field in fields(flags)]
    own = [
        name
        for name in signature(audit).parameters
        if name not in ("target", "overrides", "training", "function")
    ]
    return [f"--{name.replace('_', '-')}" for name in (*own, *grouped)]
