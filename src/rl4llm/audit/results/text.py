"""An audit in the terminal and as files. `data` is one report's JSON form, or `rows` of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from rl4llm.audit.results import tables as views
from rl4llm.audit.results.tables import Data
from rl4llm.plumbing.disk import write_text
from rl4llm.report.data import to_json
from rl4llm.report.page import render, write_page
from rl4llm.report.terminal import Table, as_text, bullets, printable_lines, say, show

_STYLES = {"fail": "bold red", "error": "bold magenta", "warn": "bold yellow", "clean": "bold green"}
Block = Table | str | tuple[str, str]
"""A table, a line, or a line and its style."""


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
        _print(_report(data, verbose))
        if not verbose:
            say("\n--verbose adds every check, each warning's cause and batch, and the figures.", "dim")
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
        _print(_section(row["label"], views.checks_table(row["checks"])))


def print_changes(changes: Sequence[Data]) -> None:
    if not changes:
        say("Nothing changed.")
        return
    rows = [(change["what"], change["before"] or "-", change["after"] or "-") for change in changes]
    show(Table(("what", "before", "after"), rows, (0, 1, 2)))


def audit_text(report: Data) -> str:
    blocks = (block[0] if isinstance(block, tuple) else block for block in _report(report, verbose=False))
    return "\n".join(
        as_text(block) if isinstance(block, Table) else printable_lines(block) for block in blocks
    )


def audit_fragment(report: Data) -> str:
    """For a notebook."""
    return render("audit_report.html", report=report, views=views)


def _print(blocks: Iterator[Block]) -> None:
    for block in blocks:
        if isinstance(block, Table):
            show(block)
        elif isinstance(block, tuple):
            say(*block)
        else:
            say(block)


def _section(title: str, *body: Block) -> Iterator[Block]:
    if body:
        yield from ("", (title, "bold"), *body)


def _report(report: Data, verbose: bool) -> Iterator[Block]:
    target, mild = report["target"], views.conditional(report)
    yield views.verdict(report), _STYLES.get(report["verdict"], "bold")
    about = views.about(target)
    yield f"Audit of {target['name']}" + (f" ({about})" if about else "")
    for check in views.pressing(report):
        yield from _finding(check, with_example=verbose or check["status"] != "warn")
    if mild:
        yield from _section(views.MAY_NEVER, *(f"- {check['id']}: {check['summary']}" for check in mild))
        yield f"Rule out those that you never have: {views.declaration(mild)}"
    for check in mild if verbose else ():
        yield from _finding(check, with_example=True)
    yield from _section("Identity", *views.identity(report))
    if verbose and report["identity"]["open"]:
        yield f"Left open: {'; '.join(report['identity']['open'])}"
    figures = [views.bias_table(report)] if verbose and report["consequences"]["bias"] else []
    yield from _section("Consequences", *figures, *(f"- {x}" for x in report["consequences"]["sentences"]))
    if keys := [key for key in target["keys"] if verbose or key["use"] not in views.SETTLED]:
        yield from _section("Configuration", views.keys_table(keys))
    yield from _section("Not covered", *(f"- {limit}" for limit in target["limits"]))
    if verbose:
        yield from _section("Checks", views.checks_table(report["checks"]))


def _finding(check: Data, with_example: bool) -> Iterator[Block]:
    yield ""
    yield f"{check['status'].upper()} {check['id']}: {check['summary']}", _STYLES[check["status"]]
    if check["cause"]:
        yield f"Likely cause: {check['cause']}"
    if check["unless"] and not views.is_conditional(check):
        yield f"If you never have this input, say so with {check['unless']}."
    if with_example and check["example"] is not None:
        yield f"Seen on: {check['example']['description']}"
        yield views.example_table(check["example"])
