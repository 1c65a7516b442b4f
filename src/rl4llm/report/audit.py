"""An audit in the terminal and as files. `data` is one report's JSON form, or `rows` of them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rl4llm.core.disk import write_text
from rl4llm.report import audit_tables as views
from rl4llm.report.audit_tables import Data
from rl4llm.report.data import to_json
from rl4llm.report.page import write_page
from rl4llm.report.terminal import Table, bullets, say, show

_STYLES = {"fail": "bold red", "error": "bold magenta", "warn": "bold yellow", "clean": "bold green"}


def write_audit(data: Data, folder: Path) -> list[Path]:
    if "rows" in data:
        sections = [(row["label"], row) for row in data["rows"] if "error" not in row]
        title, table = (
            f"Audit of every loss of {sections[0][1]['target']['name']}",
            views.all_table(data["rows"]),
        )
    else:
        title, table, sections = f"Audit of {data['target']['name']}", None, [("", data)]
    page = write_page(
        folder / "audit.html", "audit.html", title=title, summary=table, sections=sections, views=views
    )
    return [write_text(folder / "audit.json", to_json(**data) + "\n"), page]


def print_audit(data: Data, verbose: bool = False) -> None:
    if "rows" not in data:
        _print_report(data, verbose)
        return
    reports = [row for row in data["rows"] if "error" not in row]
    target = reports[0]["target"]
    say(f"Audit of every loss of {target['name']}", "bold")
    say(", ".join(f"{name} {version}" for name, version in target["versions"].items()))
    say()
    show(views.all_table(data["rows"]))
    say()
    bullets([*target["limits"], "Audit one row with --set for its constants, consequences and examples."])
    for row in reports if verbose else ():
        _heading(row["label"])
        show(views.checks_table(row["checks"]))


def print_changes(changes: Sequence[Data]) -> None:
    if not changes:
        say("Nothing changed.")
        return
    rows = [(change["what"], change["before"] or "-", change["after"] or "-") for change in changes]
    show(Table(("what", "before", "after"), rows, (0, 1, 2)))


def _heading(title: str) -> None:
    say()
    say(title, "bold")


def _print_report(report: Data, verbose: bool) -> None:
    target, mild = report["target"], views.conditional(report)
    say(views.verdict(report), _STYLES.get(report["verdict"], "bold"))
    about = views.about(target)
    say(f"Audit of {target['name']}" + (f" ({about})" if about else ""))
    for check in views.pressing(report):
        _print_finding(check, with_example=verbose or check["status"] != "warn")
    if mild:
        _heading(views.MAY_NEVER)
        bullets(f"{check['id']}: {check['summary']}" for check in mild)
        say(f"Rule out those that you never have: {views.declaration(mild)}")
    for check in mild if verbose else ():
        _print_finding(check, with_example=True)
    _heading("Identity")
    for line in views.identity(report):
        say(line)
    if verbose and report["identity"]["open"]:
        say(f"Left open: {'; '.join(report['identity']['open'])}")
    _heading("Consequences")
    if verbose and report["consequences"]["bias"]:
        show(views.bias_table(report))
    bullets(report["consequences"]["sentences"])
    keys = [
        key for key in target["keys"] if verbose or key["use"] not in ("scaled down", "used", "irrelevant")
    ]
    if keys:
        _heading("Configuration")
        show(views.keys_table(keys))
    if target["limits"]:
        _heading("Not covered")
        bullets(target["limits"])
    if verbose:
        _heading("Checks")
        show(views.checks_table(report["checks"]))
    else:
        say()
        say("--verbose adds every check, each warning's cause and batch, and the figures.", "dim")


def _print_finding(check: Data, with_example: bool) -> None:
    say()
    say(f"{check['status'].upper()} {check['id']}: {check['summary']}", _STYLES[check["status"]])
    if check["cause"]:
        say(f"Likely cause: {check['cause']}")
    if check["unless"] and not views.is_conditional(check):
        say(f"If you never have this input, say so with {check['unless']}.")
    if with_example and check["example"] is not None:
        say(f"Seen on: {check['example']['description']}")
        show(views.example_table(check["example"]))
