"""A sweep in sentences and tables."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from rl4llm.report.document import Block, Bullets, Chart, Details, Document, Paragraph, Table, figure
from rl4llm.sweep.ranking import FIGURES, Standing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rl4llm.sweep.result import Sweep

# The terminal shows this many errors, and an axis of at most this many values; the files have all.
_SHOWN_ERRORS, _SHOWN_VALUES = 5, 8
_MEANINGS = {
    "efficiency": "efficiency is the useful SNR per rollout of a step whose prompts are drawn at random, so "
    "it counts the variance between prompts.",
}


def sweep_document(sweep: Sweep) -> Document:
    every, errors = tables(sweep), failures(sweep)
    blocks: list[Block] = [table for table in every if len(table.header) <= 1 + _SHOWN_VALUES]
    blocks += map(Paragraph, notes(sweep))
    blocks += [Paragraph(error, "bad") for error in errors[:_SHOWN_ERRORS]]
    if more := errors[_SHOWN_ERRORS:]:
        blocks += [
            Paragraph(f"{len(more):,} more errors are in sweep.csv."),
            Details("More errors", [Bullets(more)]),
        ]
    if key := swept_number(sweep):
        blocks.append(
            Chart(lambda: _drawn(sweep, key), f"{sweep.judged_by} against {key}, for each estimator")
        )
    blocks.append(
        Chart(lambda: _drawn(sweep, None), f"How often each {sweep.rank} is best by {sweep.judged_by}")
    )
    if wide := [table for table in every if len(table.header) > 1 + _SHOWN_VALUES]:
        blocks.append(Details("Keys with many values", wide))
    return Document(heading(sweep), blocks)


def _drawn(sweep: Sweep, key: str | None) -> Figure:
    from rl4llm.sweep.figure import curves_figure, standings_figure  # Matplotlib is slow to import.

    return curves_figure(sweep, key, varied(sweep)) if key else standings_figure(sweep)


def varied(sweep: Sweep) -> dict[str, list[Any]]:
    """The values of each key that has several among the cells with a figure, but seeds and estimators."""
    keys = [key for each in sweep.entries[:1] for key in each.labels if key != "estimator"]
    found = {key: list(dict.fromkeys(each.labels[key] for each in sweep.entries)) for key in keys}
    return {key: values for key, values in found.items() if len(values) > 1 and not key.endswith("seed")}


def swept_number(sweep: Sweep) -> str | None:
    """The key to draw the figure against: the ranked one if it is numeric, or that with the most numbers."""
    counts = {
        key: sum(value is not None for value in values)
        for key, values in varied(sweep).items()
        if all(value in (None, "inf") or type(value) in (int, float) for value in values)
    }
    numeric = [key for key in counts if counts[key] > 1]
    return sweep.rank if sweep.rank in numeric else max(numeric, key=counts.__getitem__, default=None)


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
            figure(each.median),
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
        *([_MEANINGS[sweep.judged_by]] if sweep.judged_by in _MEANINGS else []),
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
