"""An audit in the terminal, as JSON, and as files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rl4llm.audit import views
from rl4llm.audit.results.changes import Change
from rl4llm.audit.results.findings import Check
from rl4llm.audit.results.report import AuditReport, AuditRow
from rl4llm.core.disk import write_text
from rl4llm.report.data import to_json
from rl4llm.report.page import write_page
from rl4llm.report.terminal import Table, bullets, say, show

Audited = AuditReport | Sequence[AuditRow]
_STYLES = {"fail": "bold red", "error": "bold magenta", "warn": "bold yellow", "clean": "bold green"}


def as_json(result: Audited) -> str:
    if isinstance(result, AuditReport):
        return to_json(**result.to_dict())
    return to_json(rows=[row.to_dict() for row in result])


def write_files(result: Audited, folder: Path) -> list[Path]:
    if isinstance(result, AuditReport):
        title, table, sections = f"Audit of {result.target.name}", None, [("", result)]
    else:
        sections = [(row.label, row.report) for row in result if row.report]
        title, table = f"Audit of every loss of {sections[0][1].target.name}", views.all_table(result)
    page = write_page(
        folder / "audit.html", "audit.html", title=title, summary=table, sections=sections, views=views
    )
    return [write_text(folder / "audit.json", as_json(result) + "\n"), page]


def print_result(result: Audited) -> None:
    if isinstance(result, AuditReport):
        _print_report(result)
        return
    target = next(row.report for row in result if row.report).target
    say(f"Audit of every loss of {target.name}", "bold")
    say(", ".join(f"{name} {version}" for name, version in target.versions.items()))
    say()
    show(views.all_table(result))
    say()
    bullets([*target.limits, "Audit one row with --set for its constants, consequences and examples."])


def _heading(title: str) -> None:
    say()
    say(title, "bold")


def _print_report(report: AuditReport) -> None:
    say(f"Audit of {report.target.name}", "bold")
    say(views.about(report.target))
    _heading("Identity")
    say(report.identity.summary)
    if report.identity.constants:
        say(f"{'Constants' if report.identity.matches else 'Its constants'}: {views.constants(report)}")
    if report.identity.open:
        say(f"Left open: {'; '.join(report.identity.open)}")
    _heading("Consequences")
    if report.consequences.bias:
        show(views.bias_table(report))
    bullets(report.consequences.sentences)
    if report.target.keys:
        _heading("Configuration")
        show(views.keys_table(report.target))
    if report.target.limits:
        _heading("Not covered")
        bullets(report.target.limits)
    _heading("Checks")
    show(views.checks_table([check for check in report.checks if check.status in ("pass", "skipped")]))
    for check in views.findings(report):
        _print_finding(check)
    say()
    say(views.verdict(report), _STYLES.get(report.verdict, "bold"))


def _print_finding(check: Check) -> None:
    say()
    say(f"{check.status.upper()} {check.id}: {check.summary}", _STYLES[check.status])
    if check.cause:
        say(f"Likely cause: {check.cause}")
    if check.example is not None:
        say(f"Seen on: {check.example.description}")
        show(views.example_table(check.example))


def print_changes(changes: Sequence[Change]) -> None:
    if not changes:
        say("Nothing changed.")
        return
    rows = [(change.what, change.before or "-", change.after or "-") for change in changes]
    show(Table(("what", "before", "after"), rows, (0, 1, 2)))
