"""Fixed points as a table, sentences, a figure and the files of `--out`."""

from pathlib import Path
from typing import TYPE_CHECKING

from rl4llm.analyses.comparison_report import describe
from rl4llm.analyses.fixed_points import FixedPoint, FixedPoints
from rl4llm.report.data import to_json, write_csv
from rl4llm.report.summary import Summary
from rl4llm.report.terminal import Table, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A distance below this many nats is the solver's rounding.
SAME = 1e-10


def heading(found: FixedPoints) -> str:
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


def table(found: FixedPoints) -> Table:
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


def sentences(found: FixedPoints) -> list[tuple[str, str]]:
    return [
        (row.estimator, "; ".join(filter(None, [_verdict(row, found), row.note])) + ".")
        for row in found.rows
        if row.prompt == "all"
    ]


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
        f"{distance}, and no rescaling of β explains it: the nearest, β = {figure(row.nearest_beta)}, "
        f"leaves {figure(row.kl_to_nearest, digits=2)} nats"
    )


def as_json(found: FixedPoints) -> str:
    return to_json(rows=[row.to_dict() for row in found.rows])


def summarised(found: FixedPoints) -> Summary:
    return Summary(heading(found), [table(found)], [f"{name}: {said}" for name, said in sentences(found)])


def print_fixed_points(found: FixedPoints) -> None:
    summarised(found).show()


def fixed_point_figure(found: FixedPoints) -> "Figure":
    """Each resting point against the frontier of π*, as means over prompts."""
    from rl4llm.report import style

    overall = [row for row in found.rows if row.prompt == "all" and row.reward is not None]
    looks = style.looks(row.estimator for row in overall)
    with style.canvas(size=(7, 4.6)) as (drawn, axis):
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
        drawn.legend(loc="outside lower center", ncols=2)
    return drawn


def write_fixed_points(found: FixedPoints, folder: Path) -> list[Path]:
    """fixed-point.html, .png, .csv and .json."""
    from rl4llm.plumbing.disk import write_text
    from rl4llm.report import style
    from rl4llm.report.page import write_page

    drawn = fixed_point_figure(found)
    page = write_page(
        folder / "fixed-point.html",
        "fixed-point.html",
        title="Where each estimator comes to rest",
        heading=heading(found),
        svg=style.inline_svg(drawn),
        sentences=sentences(found),
        rows=table(found),
    )
    return [
        page,
        style.save(drawn, folder / "fixed-point.png"),
        write_csv(folder / "fixed-point.csv", [row.to_dict() for row in found.rows]),
        write_text(folder / "fixed-point.json", as_json(found) + "\n"),
    ]
