"""A diagnosis in the terminal and as plain text."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from rl4llm.diagnose.report import words
from rl4llm.diagnose.report.results import Difference, RunDiagnosis
from rl4llm.report.terminal import printable, say, show

_STYLES = {"rising": "bold green", "falling": "bold red", "unclear": "bold"}


def print_diagnosis(runs: Sequence[RunDiagnosis], differences: Sequence[Difference]) -> None:
    for index, run in enumerate(runs):
        if index:
            say()
        _print_run(run)
    if differences:
        say()
        for line in words.comparisons(differences):
            say(printable(line))


def as_text(runs: Sequence[RunDiagnosis], differences: Sequence[Difference], unread: Sequence[str]) -> str:
    with redirect_stdout(io.StringIO()) as text:
        print_diagnosis(runs, differences)
        for reason in unread:
            say(printable(f"Not read: {reason}"))
    return text.getvalue().rstrip()


def _print_run(run: RunDiagnosis) -> None:
    for line, style in _lines(run):
        say(printable(line), style)
    if run.groups and run.groups.pass_rates:
        show(words.forecast_table(run.groups.pass_rates))
    for paragraph in (words.coverage(run), run.audit.summary if run.audit else ()):
        if paragraph:
            say()
        for line in paragraph:
            say(printable(line))


def _lines(run: RunDiagnosis) -> Iterator[tuple[str, str]]:
    yield run.path, "bold"
    yield words.source(run), "dim"
    yield words.verdict(run), _STYLES[run.verdict]
    for finding, following in zip(run.findings, [*run.findings[1:], None], strict=False):
        if finding is run.findings[0]:
            yield "", ""
        yield f"{finding.id}, {words.steps(finding)}: {finding.evidence}", "yellow"
        if following is None or following.advice != finding.advice:
            yield f"  Try: {finding.advice}", ""
    for paragraph in (run.notes, words.groups(run)):
        if paragraph:
            yield "", ""
        yield from ((line, "") for line in paragraph)
