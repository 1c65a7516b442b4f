"""Fixed points as a document: a table, sentences and a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl4llm.analyses.comparison_report import describe
from rl4llm.report.document import Bullets, Chart, Document, Paragraph, Table, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rl4llm.analyses.fixed_points import FixedPoint, FixedPoints

# A distance below this many nats is the solver's rounding.
SAME = 1e-10
KEY = (
    "π* is the policy that maximises the reward less β times the KL to the reference. KLs are in nats. The "
    "nearest β is the one whose π* is closest to where training ends. The residual is what is left of the "
    "update there."
)


def fixed_points_document(found: FixedPoints) -> Document:
    overall = [row for row in found.rows if row.prompt == "all"]
    return Document(
        "Where training with each estimator ends",
        [
            Paragraph(_heading(found)),
            _table(found),
            Paragraph(KEY, "quiet"),
            *(Paragraph(f"{row.estimator}: {_sentence(row, found)}") for row in overall),
            Bullets(found.notes),
            Chart(
                lambda: _figure(found),
                "Reward against KL to the reference where each ends, beside those of π*",
            ),
        ],
    )


def _heading(found: FixedPoints) -> str:
    terms = dict.fromkeys(
        f"{row.kl} with β = {row.beta:g}"
        if row.kl
        else f"π* at β = {row.beta:g}"
        if row.beta
        else "no KL term"
        for row in found.rows
    )
    return f"{describe(found.task)}, G = {found.rows[0].group_size}, {' or '.join(terms)}"


def _nats(value: float | None) -> str:
    return figure(0.0 if value is not None and value < SAME else value, digits=4)


def _table(found: FixedPoints) -> Table:
    lines = []
    for row in found.rows:
        state = "converged" if row.converged else "boundary" if row.boundary else "failed"
        lines.append(
            [
                row.estimator if row.prompt == 0 else "",
                str(row.prompt),
                figure(row.reward, digits=4),
                _nats(row.kl_to_ref),
                _nats(row.kl_to_optimal),
                figure(row.nearest_beta),
                _nats(row.kl_to_nearest),
                figure(row.residual, digits=1),
                state,
            ]
        )
        for root in row.other_roots:
            distances = (_nats(root.get(name)) for name in ("kl_to_ref", "kl_to_optimal"))
            lines.append(
                ["", str(row.prompt), figure(root["reward"], digits=4), *distances, "", "", "", "other root"]
            )
    header = [
        "estimator",
        "prompt",
        "reward",
        "KL to\nreference",
        "KL to\nπ*",
        "nearest\nβ",
        "KL to\nits π*",
        "residual",
        "state",
    ]
    return Table(header, lines, (0, 8))


def _sentence(row: FixedPoint, found: FixedPoints) -> str:
    return "; ".join(filter(None, [_verdict(row, found), row.note])) + "."


def _verdict(row: FixedPoint, found: FixedPoints) -> str | None:
    if not row.converged or row.kl_to_optimal is None:
        return None
    if row.kl_to_optimal < SAME:
        return "rests at π*"
    distance = f"rests {figure(row.kl_to_optimal, digits=2)} nats from π*"
    if row.kl_to_nearest is not None and row.kl_to_nearest < SAME:
        return f"{distance}, but only because it rescales β: it is the π* of β = {figure(row.nearest_beta)}"
    each = [
        other.kl_to_nearest
        for other in found.rows
        if other.estimator == row.estimator and other.prompt != "all"
    ]
    if all(value is not None and value < SAME for value in each):
        return f"{distance}, but only because it rescales β for each prompt"
    if not found.task.expresses_optimum:
        return f"{distance}, which these shared parameters may be unable to express"
    if row.kl_to_nearest is None:
        return distance
    return (
        f"{distance}, and no rescaling of β explains it: the closest π*, at β = {figure(row.nearest_beta)}, "
        f"is still {figure(row.kl_to_nearest, digits=2)} nats away"
    )


def _figure(found: FixedPoints) -> Figure:
    """Each resting point against the frontier of π*, as means over prompts."""
    from rl4llm.report import style  # Matplotlib is slow to import.

    overall = [row for row in found.rows if row.prompt == "all" and row.reward is not None]
    looks = style.looks(row.estimator for row in overall)
    with style.canvas(size=(7, 4.2)) as (drawn, axis):
        axis.plot(*found.frontier(), color="#000000", linewidth=1, label="π* as β falls")
        for beta in {row.beta for row in overall if row.kl_to_optimal is not None}:
            axis.plot(
                *found.frontier([beta]),
                "o",
                color="#000000",
                mfc="none",
                markersize=16,
                label=f"π* at β = {beta:g}",
            )
        for row in overall:
            look = looks[row.estimator] | {"linestyle": "", "markersize": 7}
            if not row.converged:
                look |= {"mfc": "none", "label": f"{look['label']} (not at rest)"}
            axis.plot(row.kl_to_ref, row.reward, **look)
        axis.set(
            xlabel="KL to the reference (nats)",
            ylabel="expected reward",
            title="Where each update comes to rest",
        )
        style.legend_below(drawn)
    return drawn
