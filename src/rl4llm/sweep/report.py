"""A sweep as sentences, tables, JSON, CSV and a page."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rl4llm.plumbing.disk import write_text
from rl4llm.report import terminal
from rl4llm.report.data import flatten, to_json, write_csv
from rl4llm.report.summary import Summary, data_frame
from rl4llm.report.terminal import Table
from rl4llm.sweep.ranking import FIGURES
from rl4llm.sweep.result import Standing, Sweep

_REPORTS = ("sweep.csv", "summary.csv", "sweep.json", "sweep.png", "sweep.html")
# The terminal shows this many errors, and an axis of at most this many values; the files have all.
_SHOWN_ERRORS, _SHOWN_VALUES = 5, 8


def heading(sweep: Sweep) -> str:
    missing = sweep.cells - sweep.computed - sweep.reused - sweep.failed
    counts = {"computed": sweep.computed, "reused": sweep.reused, "failed": sweep.failed, "not run": missing}
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "computed")
    return f"{sweep.command} in {sweep.cells:,} cell{'s' * (sweep.cells > 1)}: {parts}"


def _out_of(each: Standing) -> str:
    return f"{each.best}/{each.settings}" if each.settings else "-"


def tables(sweep: Sweep) -> list[Table]:
    """The standings over all settings, then by each axis."""
    order = sweep.leaders
    rows = [
        [
            each.label,
            _out_of(each),
            "-" if each.share is None else f"{each.share:.0%}",
            str(each.alone),
            terminal.figure(each.median),
        ]
        for each in order
    ]
    result = [Table([sweep.rank, "best in settings", "share", "alone", f"median {sweep.judged_by}"], rows)]
    for axis in dict.fromkeys(each.axis for each in sweep.summary if each.axis):
        cells = {(each.choice, each.value): _out_of(each) for each in sweep.summary if each.axis == axis}
        values = list(dict.fromkeys(value for _, value in cells))
        rows = [[each.label, *(cells[each.choice, value] for value in values)] for each in order]
        result.append(Table([f"best, by {axis}", *map(str, values)], rows))
    return result


def notes(sweep: Sweep) -> list[str]:
    lines = [
        *sweep.notes,
        f"Best is the {FIGURES[sweep.command][sweep.judged_by]} {sweep.judged_by} over all prompts. "
        f"A setting is one value of every key but {sweep.rank}.",
        "Figures that differ by rounding, or by under two standard errors where sampled, tie. A tie counts "
        "for each, but not under 'alone'.",
    ]
    if unranked := sweep.computed + sweep.reused - sum(map(len, sweep.values.values())):
        why = (
            "it is undefined, or the solver found no rest,"
            if sweep.command == "fixed-point"
            else "it is undefined"
        )
        lines.append(f"{sweep.judged_by} ranks nothing in {unranked:,} of the cells, as {why} there.")
    if sweep.failed:
        lines.append("A failed cell has one row, with its error. The next run tries it again.")
    return lines


def failures(sweep: Sweep) -> list[str]:
    counts = Counter((row["estimator"], row["error"]) for row in sweep.rows if row["error"])
    return [
        f"{name} failed in {count:,} cell{'s' * (count > 1)}: {error}"
        for (name, error), count in counts.items()
    ]


def sweep_summary(sweep: Sweep) -> Summary:
    errors = failures(sweep)
    if len(errors) > _SHOWN_ERRORS:
        errors[_SHOWN_ERRORS:] = [f"{len(errors) - _SHOWN_ERRORS:,} more errors are in sweep.csv."]
    shown = [table for table in tables(sweep) if len(table.header) <= 1 + _SHOWN_VALUES]
    return Summary(heading(sweep), shown, [*notes(sweep), *errors])


def _summary_rows(sweep: Sweep) -> list[dict[str, Any]]:
    return [
        {"figure": sweep.judged_by, **asdict(each), "share": each.share, "rank": sweep.rank}
        for each in sweep.summary
    ]


def as_json(sweep: Sweep) -> str:
    facts = (
        "command",
        "complete",
        "cells",
        "computed",
        "reused",
        "failed",
        "changed",
        "notes",
        "rank",
        "unequal_cost",
    )
    return to_json(
        **{name: getattr(sweep, name) for name in facts},
        figure=sweep.judged_by,
        summary=_summary_rows(sweep),
        rows=sweep.rows,
    )


def _table_rows(sweep: Sweep) -> list[Mapping[str, Any]]:
    """Flat, with `error` as the last column whichever cells failed."""
    rows = [flatten(row) for row in sweep.rows]
    columns = dict.fromkeys(key for row in rows for key in row if key != "error")
    return [columns | rows[0], *rows[1:]]


def sweep_frame(sweep: Sweep) -> Any:
    return data_frame(_table_rows(sweep))


def remove_reports(folder: Path) -> None:
    for name in _REPORTS:
        if (folder / name).is_file():
            (folder / name).unlink()


def write_reports(sweep: Sweep, folder: Path) -> tuple[Path, ...]:
    from rl4llm.report.page import write_page
    from rl4llm.report.style import inline_svg, save

    table, summary, data, picture, page = (folder / name for name in _REPORTS)
    write_csv(table, _table_rows(sweep))
    write_csv(summary, _summary_rows(sweep))
    write_text(data, as_json(sweep))
    save(drawing := sweep.figure(), picture)
    write_page(
        page,
        "sweep.html",
        title=f"How often each {sweep.rank} is best by {sweep.judged_by}",
        heading=heading(sweep),
        tables=tables(sweep),
        notes=notes(sweep),
        failures=failures(sweep),
        svg=inline_svg(drawing),
    )
    return table, summary, data, picture, page
