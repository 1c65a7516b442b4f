"""A comparison as a document: its tables, with the sentences of `verdicts` between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.analyses import verdicts
from rl4llm.analyses.rows import Cell, Row
from rl4llm.core.task import Task
from rl4llm.exact.figures import COST, HEADLINE
from rl4llm.exact.twin import BOUND
from rl4llm.report.document import Block, Bullets, Chart, Details, Document, Heading, Paragraph, Table, figure

if TYPE_CHECKING:
    from rl4llm.analyses.comparison import Comparison

MAX_PROMPT_COLUMNS = MAX_POSITION_COLUMNS = 6
# The rollouts of the step in which group sizes are shown, unless a group is larger.
STEP_ROLLOUTS = 256
AS_A_TABLE = "  as a table"
KEY = (
    "Scale and cosine are the size and direction of the expected update, against the true gradient: both "
    "are 1 if it is unbiased. Useful SNR is the squared signal along the true gradient over the variance: "
    "higher is better."
)
_BY_PROMPT = " The prompt columns give it for each prompt, whose mean reward is r."
_OPTIONAL = (
    "headroom", "draw_gain", "relative_weight", "length_drift_right", "length_drift_wrong", "clipped", "kept",
    "transfer",
)  # fmt: skip


def comparison_document(comparison: Comparison) -> Document:
    cells, per_prompt = comparison.cells, comparison.per_prompt
    blocks: list[Block] = [
        Paragraph(_heading(comparison)),
        _details(comparison) if per_prompt else _summary(cells),
        Paragraph(KEY if per_prompt else KEY + _BY_PROMPT, "quiet"),
    ]
    if any(cell.overall.headroom for cell in cells):
        blocks.append(Paragraph(f"{BOUND} --control best gives the twin.", "quiet"))
    blocks += [
        Chart(
            lambda: _figures().comparison_figure(comparison), "Each estimator's useful SNR, scale and cosine"
        ),
        *(Paragraph(f"{subject}: {said}") for subject, said in verdicts.sentences(comparison)),
        Bullets(verdicts.notes(comparison)),
        *_group_sizes(comparison),
        *_transfer(comparison),
        *_by_position(cells),
    ]
    if not per_prompt:
        blocks.append(Details("Every figure for every prompt", [_details(comparison)]))
    return Document("What each estimator optimises, and how noisily", blocks)


def _figures() -> Any:
    from rl4llm.analyses import comparison_figure  # Matplotlib is slow to import.

    return comparison_figure


def describe(task: Task) -> str:
    language = task.language
    length = f"{'up to ' * (language.eos is not None)}{language.length:,} token{'s' * (language.length > 1)}"
    if task.n_turns > 1:
        length = f"up to {task.n_turns:,} turns"
    parts = [f"{task.n_prompts} {'hidden ' * task.hidden_prompt}prompt{'s' * (task.n_prompts > 1)}", length]
    if task.unshifted is not None:
        parts.append(f"final rewards {task.outcomes.min():g} to {task.outcomes.max():g}")
    if held := np.flatnonzero(task.prompt_weights == 0).tolist():
        parts.append(f"prompt {', '.join(map(str, held))} held out")
    return f"Task {task.name} ({', '.join(parts)})"


def _heading(comparison: Comparison) -> str:
    rows, estimators = [cell.overall for cell in comparison.cells], comparison.estimators
    sizes = ", ".join(map(str, dict.fromkeys(row.group_size for row in rows)))
    parts = [describe(comparison.task), f"G = {sizes}", *comparison.conditions]
    if any(lags := list(dict.fromkeys(row.staleness for row in rows))):
        parts.append(f"samples {verdicts.names(lags)} update{'s' * (lags != [1])} old")
    if len(terms := {each.kl for each in estimators}) == 1 and (kl := terms.pop()):
        parts.append(f"{kl.kind} with β = {kl.beta:g}")
    elif len(betas := {each.beta for each in estimators}) == 1 and (beta := betas.pop()):
        parts.append(f"measured against β = {beta:g}")
    if len(bonuses := {each.entropy_bonus for each in estimators}) == 1 and (bonus := bonuses.pop()):
        parts.append(f"entropy bonus {bonus:g}")
    about = comparison.policies.current.about
    return ", ".join(parts) + (f". Gradients are in {about}" if about else "")


def _shown(values: Mapping[str, Any], name: str, digits: int = 3) -> str:
    return figure(values.get(name), (values.get("stderr") or {}).get(name), digits)


def _noise(values: Mapping[str, Any]) -> str:
    """variance/scale², with an upper bound on its standard error if it was sampled."""
    scale, variance, errors = values["scale"], values["variance"], values.get("stderr") or {}
    if not scale or variance is None or abs(scale) < 1e-150:
        return figure(None)
    error = (errors.get("variance") or 0.0) + 2 * variance * (errors.get("scale") or 0.0) / abs(scale)
    return figure(variance / scale**2, error / scale**2 or None)


def _rollouts(values: Mapping[str, Any]) -> str:
    count = values.get("rollouts")
    return f"{count:,.0f}" if count and count.is_integer() and count < 1e9 else _shown(values, "rollouts")


def _how(values: Mapping[str, Any]) -> str:
    how = "exact" if values.get("exact") else "exact mean" if values.get("exact_mean") else "sampled"
    return how if values.get("precision", "float64") == "float64" else f"{how} in {values['precision']}"


def _labels(cells: Sequence[Cell]) -> dict[str, Callable[[Row], str]]:
    """The columns that tell one estimator's cells apart."""
    columns: dict[str, Callable[[Row], str]] = {}
    if len({cell.overall.group_size for cell in cells}) > 1:
        columns["G"] = lambda row: str(row.group_size)
    if len({cell.overall.staleness for cell in cells}) > 1:
        columns["staleness"] = lambda row: str(row.staleness)
    return columns


def _summary(cells: Sequence[Cell]) -> Table:
    """One line per cell, and others for `samples` and for a network's table."""
    rows, first, labels = [cell.overall for cell in cells], cells[0].prompts, _labels(cells)
    by_reward = sorted(range(len(first)), key=lambda prompt: first[prompt].pass_rate)
    prompts = sorted(by_reward) if len(first) <= MAX_PROMPT_COLUMNS else [by_reward[0], by_reward[-1]]
    if "staleness" in labels:
        # Each staleness has rewards of its own, which one heading could not give.
        prompts, labels["KL"] = [], lambda row: figure(row.staleness_kl, digits=2)
    columns: dict[str, Callable[[Sequence[Mapping[str, Any]]], str]] = {
        "scale": lambda view: _shown(view[-1], "scale"),
        "cosine": lambda view: _shown(view[-1], "cosine", 4),
        "variance\n/scale²": lambda view: _noise(view[-1]),
        "useful\nSNR": lambda view: _shown(view[-1], "useful_snr"),
    }
    for x in prompts:
        title = f"prompt {x}\nr={figure(first[x].pass_rate, digits=2)}"
        columns[title] = lambda view, x=x: _shown(view[x], "useful_snr")  # type: ignore[misc]
    if any(row.headroom for row in rows):
        columns["headroom"] = lambda view: _shown(view[-1], "headroom")
    if rows[0].draw:
        columns["gain over\nindependent"] = lambda view: _shown(view[-1], "draw_gain")
    if len({(row.group_size, row.rollouts) for row in rows}) > len({row.group_size for row in rows}):
        columns["rollouts"] = lambda view: _rollouts(view[-1])
        # Between group sizes this would mislead, since it leaves out the variance between prompts.
        if "G" not in labels:
            columns["useful SNR\nper rollout"] = lambda view: _shown(view[-1], "useful_snr_per_rollout")
    if any(row.clipped is not None for row in rows):
        columns["clipped"] = lambda view: f"{view[-1]['clipped']:.2%}" if "clipped" in view[-1] else "-"
    columns["how"] = lambda view: _how(view[-1])
    lines = [
        [name, *(label(cell.overall) for label in labels.values()), *(of(view) for of in columns.values())]
        for cell in cells
        for name, view in _views(cell)
    ]
    return Table(["estimator", *labels, *columns], lines, (0, len(labels) + len(columns)))


def _views(cell: Cell) -> Iterator[tuple[str, list[Mapping[str, Any]]]]:
    """The cell's own figures for each prompt and for all, then those that are set beside them."""
    yield cell.overall.estimator, [row.to_dict() for row in cell.rows]
    if sampled := cell.overall.sampled:
        yield f"  {sampled['samples']:,} draws", [row.sampled or {} for row in cell.rows]
    if cell.overall.table:
        yield AS_A_TABLE, [row.table or {} for row in cell.rows]


def _details(comparison: Comparison) -> Table:
    """One line per row, with every figure that applies to some."""
    labels = {"G": lambda row: str(row.group_size), **_labels(comparison.cells)}
    views: list[tuple[Row, str, Mapping[str, Any]]] = []
    for row in comparison.rows:
        views.append((row, row.estimator, row.to_dict()))
        if row.table:
            views.append((row, AS_A_TABLE, row.table))
    optional = (name for name in _OPTIONAL if any(own.get(name) is not None for *_, own in views))
    names = [*HEADLINE, *COST, *optional]
    reward = (
        "pass\nrate" if verdicts.pays_0_or_1(comparison.task.unshifted or comparison.task) else "mean\nreward"
    )
    lines = [
        [
            name,
            *(label(row) for label in labels.values()),
            str(row.prompt),
            figure(row.pass_rate, digits=4),
            *(_rollouts(own) if key == "rollouts" else _shown(own, key, 4) for key in names),
            own["route"],
        ]
        for row, name, own in views
    ]
    header = [
        "estimator",
        *labels,
        "prompt",
        reward,
        *(name.replace("_", "\n").replace("snr", "SNR") for name in names),
        "route",
    ]
    return Table(header, lines, (0, len(header) - 1))


def _group_sizes(comparison: Comparison) -> Iterator[Block]:
    sizes = list(dict.fromkeys(cell.overall.group_size for cell in comparison.cells))
    if len(sizes) == 1:
        return
    budget, lines = max(STEP_ROLLOUTS, *sizes), dict[str, dict[int, str]]()
    for cell in comparison.cells:
        row = cell.overall
        name = verdicts.subject(
            cell, [each for each in comparison.cells if each.overall.group_size == row.group_size]
        )
        value = None if row.efficiency is None else budget * row.efficiency
        lines.setdefault(name, {})[row.group_size] = figure(value, budget * row.error("efficiency") or None)
    yield Heading("More prompts, or more rollouts for each?")
    yield Paragraph(
        f"The useful SNR of a step of {budget:,} rollouts, whose prompts are drawn at random. A larger "
        "group is quieter, but leaves room for fewer prompts, and prompts differ in their gradients."
    )
    yield Table(
        ["estimator", *(f"G = {size}" for size in sizes)],
        [[name, *(own.get(size, "-") for size in sizes)] for name, own in lines.items()],
    )
    if said := verdicts.best_sizes(comparison):
        yield Paragraph(" ".join([*said, "This holds for one step at this policy, not for a whole run."]))


def _transfer(comparison: Comparison) -> Iterator[Block]:
    task, labels = comparison.task, _labels(comparison.cells)
    if not comparison.policies.current.shares_prompts or task.n_prompts == 1:
        return
    prompts = [
        f"prompt {x}" + "\nheld out" * int(weight == 0) for x, weight in enumerate(task.prompt_weights)
    ]
    lines = [
        [
            cell.overall.estimator,
            *(label(cell.overall) for label in labels.values()),
            *(_shown(row.to_dict(), "transfer") for row in cell.prompts),
        ]
        for cell in comparison.cells
    ]
    yield Heading("Transfer between prompts")
    yield Paragraph(
        "How fast each prompt's objective rises along the expected update of all training prompts."
    )
    yield Table(["transfer to", *labels, *prompts], lines)


def _by_position(cells: Sequence[Cell]) -> Iterator[Block]:
    placed = {verdicts.subject(cell, cells): cell.overall for cell in cells if cell.overall.positions}
    if not placed:
        return
    by_turn = all(row.turns for row in placed.values())
    yield Heading("By turn" if by_turn else "By token position")
    yield Paragraph(
        "The variance is the sum of choice (which state is reached and which token is chosen there), "
        + "environment (the replies that the episode gets), " * by_turn
        + "follow (all that is still random after the token) and coupling (between a group's responses). "
        "A critic can remove follow; only a baseline changes choice."
    )
    yield _positions(
        {name: (row.turns if by_turn else row.positions) or {} for name, row in placed.items()}, by_turn
    )
    yield Chart(lambda: _figures().position_figure(placed), "Signal and variance along the response")


def _positions(views: Mapping[str, Mapping[str, Sequence[float]]], by_turn: bool) -> Table:
    """Each figure by position or by turn, summed into a few spans on a long task."""
    length, unit = len(next(iter(views.values()))["signal"]), "turn" if by_turn else "token"
    spans = np.array_split(np.arange(length), min(length, MAX_POSITION_COLUMNS))
    header = [
        f"{unit} {span[0] + 1}" if len(span) == 1 else f"{span[0] + 1}-{span[-1] + 1}" for span in spans
    ]
    lines = []
    for subject, view in views.items():
        for index, (name, values) in enumerate(view.items()):
            sums = [np.sum(values[span[0] : span[-1] + 1]) for span in spans] + [np.sum(values)]
            lines.append(
                [
                    "" if index else subject,
                    name,
                    *(figure(each if np.isfinite(each) else None) for each in sums),
                ]
            )
    return Table(["estimator", "figure", *header, "total"], lines, (0, 1))
