"""A comparison as tables, and as the files of `--out`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.analyses import verdicts
from rl4llm.analyses.comparison import Comparison
from rl4llm.analyses.rows import Row
from rl4llm.core.network import NetworkPolicy
from rl4llm.core.task import Task
from rl4llm.exact.figures import COST, HEADLINE
from rl4llm.report.data import to_json, write_csv
from rl4llm.report.summary import Summary
from rl4llm.report.terminal import Table, bullets, figure, say, show

MAX_PROMPT_COLUMNS = 6
MAX_POSITION_COLUMNS = 6
BESIDE = "  as a table"
KEY = (
    "scale 1 and cosine 1 mean unbiased. Useful SNR is the squared signal along the true gradient over the "
    "variance: higher is better."
)
COLUMNS = " The prompt columns give it for each prompt, with its mean reward r."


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


def heading(comparison: Comparison) -> str:
    sizes = ", ".join(map(str, dict.fromkeys(row.group_size for row in comparison.rows)))
    parts = [describe(comparison.task), f"G = {sizes}", comparison.conditions]
    if len(terms := {each.kl for each in comparison.estimators}) == 1 and (kl := terms.pop()):
        parts.append(f"{kl.kind} with β = {kl.beta:g}")
    elif len(betas := {each.beta for each in comparison.estimators}) == 1 and (beta := betas.pop()):
        parts.append(f"measured against β = {beta:g}")
    if len(bonuses := {each.entropy_bonus for each in comparison.estimators}) == 1 and (
        bonus := bonuses.pop()
    ):
        parts.append(f"entropy bonus {bonus:g}")
    if isinstance(network := comparison.policies.current, NetworkPolicy):
        return f"{', '.join(parts)}. Gradients are in {network.about}"
    return ", ".join(parts)


def _shown(values: Mapping[str, Any], name: str, digits: int = 3) -> str:
    return figure(values.get(name), (values.get("stderr") or {}).get(name), digits)


def noise(values: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """variance/scale², and an upper bound on its standard error if it was sampled."""
    scale, variance, errors = values["scale"], values["variance"], values.get("stderr")
    if not scale or variance is None or abs(scale) < 1e-150:
        return None, None
    error = errors and (errors["variance"] + 2 * variance * errors.get("scale", 0) / abs(scale)) / scale**2
    return variance / scale**2, error or None


def _in(precision: str | None) -> str:
    return "" if precision in (None, "float64") else f" in {precision}"


def _rollouts(values: Mapping[str, Any]) -> str:
    count = values.get("rollouts")
    return (
        f"{count:,.0f}"
        if count is not None and count.is_integer() and count < 1e9
        else _shown(values, "rollouts")
    )


def _headline(values: Mapping[str, Any]) -> list[str]:
    return [_shown(values, "scale"), _shown(values, "cosine", 4), figure(*noise(values))]


def summary(comparison: Comparison) -> Table:
    """One line per estimator and group size, and others for `--samples` and for a network's table."""
    every = verdicts.cells(comparison)
    by_rate = sorted(range(comparison.task.n_prompts), key=lambda prompt: every[0].prompts[prompt].pass_rate)
    prompts = sorted(by_rate) if len(by_rate) <= MAX_PROMPT_COLUMNS else [by_rate[0], by_rate[-1]]
    sized = len({cell.overall.group_size for cell in every}) > 1
    clips = any(cell.overall.clipped is not None for cell in every)
    header = ["estimator", *["G"] * sized, "scale", "cosine", "variance\n/scale²", "useful\nSNR"]
    header += [f"prompt {x}\nr={figure(every[0].prompts[x].pass_rate, digits=2)}" for x in prompts]
    costs = len({cell.overall.rollouts for cell in every}) > 1
    header += [*["rollouts", "useful SNR\nper rollout"] * costs, *["clipped"] * clips, "how"]
    lines = []
    for cell in every:
        rows = [cell.overall, *(cell.prompts[x] for x in prompts)]
        views = [
            (
                cell.overall.estimator,
                [row.to_dict() for row in rows],
                ("exact" if cell.overall.exact else "exact mean" if cell.overall.exact_mean else "sampled")
                + _in(cell.overall.precision),
            )
        ]
        if cell.overall.sampled:
            views.append(
                (
                    f"  {cell.overall.sampled['samples']:,} draws",
                    [dict(row.sampled or {}) for row in rows],
                    "sampled",
                )
            )
        if table := cell.overall.table:
            how = "exact" if table["exact"] else "sampled"
            views.append((BESIDE, [dict(row.table or {}) for row in rows], how))
        for name, values, how in views:
            share = values[0].get("clipped")
            lines.append(
                [
                    name,
                    *[str(cell.overall.group_size)] * sized,
                    *_headline(values[0]),
                    *(_shown(each, "useful_snr") for each in values),
                    *[_rollouts(values[0]), _shown(values[0], "useful_snr_per_rollout")] * costs,
                    *["-" if share is None else f"{share:.2%}"] * clips,
                    how,
                ]
            )
    return Table(header, lines, (0, len(header) - 1))


def details(comparison: Comparison) -> Table:
    """One line per row, with every figure that applies to some."""
    rows: list[dict[str, Any]] = []
    for row in (each.to_dict() for each in comparison.rows):
        shared = {name: row[name] for name in ("group_size", "prompt", "pass_rate")}
        rows += [row, {"estimator": BESIDE, **shared, **row["table"]}] if "table" in row else [row]
    optional = ("relative_weight", "length_drift_right", "length_drift_wrong", "clipped", "kept", "transfer")
    names = ["pass_rate", *HEADLINE, *COST, *(name for name in optional if any(name in row for row in rows))]
    lines = [
        [
            row["estimator"],
            str(row["group_size"]),
            str(row["prompt"]),
            *(_shown(row, name, 4) for name in names),
            row["route"],
        ]
        for row in rows
    ]
    return Table(
        ["estimator", "G", "prompt", *(name.replace("_", "\n") for name in names), "route"],
        lines,
        (0, len(names) + 3),
    )


def positions(rows: Sequence[Row]) -> Table:
    """Each figure by position, or by turn on a task with turns; summed into a few spans on a long task."""
    unit = "turn" if all(row.turns for row in rows) else "token"
    views = [(row.turns if unit == "turn" else row.positions) or {} for row in rows]
    length = len(views[0]["signal"])
    spans = np.array_split(np.arange(length), min(length, MAX_POSITION_COLUMNS))
    header = [
        f"{unit} {span[0] + 1}" if len(span) == 1 else f"{span[0] + 1}-{span[-1] + 1}" for span in spans
    ]
    lines = []
    for row, view in zip(rows, views, strict=True):
        for index, (name, values) in enumerate(view.items()):
            sums = [np.sum(values[span[0] : span[-1] + 1]) for span in spans] + [np.sum(values)]
            subject = ["", ""] if index else [row.estimator, str(row.group_size)]
            lines.append([*subject, name, *(figure(each if np.isfinite(each) else None) for each in sums)])
    return Table(["estimator", "G", "figure", *header, "total"], lines, (0, 2))


def _by_position(comparison: Comparison) -> list[Row]:
    return [row for row in comparison.rows if row.prompt == "all" and row.positions]


def _transfer(comparison: Comparison) -> Table | None:
    """Under shared parameters: how the update of all training prompts moves each prompt's objective."""
    if not comparison.policies.current.shares_prompts or comparison.task.n_prompts == 1:
        return None
    held = comparison.task.prompt_weights == 0
    header = ["transfer to", "G", *(f"prompt {x}" + "\nheld out" * int(out) for x, out in enumerate(held))]
    lines = [
        [
            cell.overall.estimator,
            str(cell.overall.group_size),
            *(_shown(row.to_dict(), "transfer") for row in cell.prompts),
        ]
        for cell in verdicts.cells(comparison)
    ]
    return Table(header, lines)


def as_json(comparison: Comparison) -> str:
    return to_json(rows=[row.to_dict() for row in comparison.rows])


def flat_rows(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in row.to_dict().items() if key not in ("positions", "turns")}
        for row in comparison.rows
    ]


def _tables(comparison: Comparison, per_prompt: bool = False) -> list[Table]:
    placed = _by_position(comparison)
    first = details(comparison) if per_prompt else summary(comparison)
    return [each for each in (first, _transfer(comparison), placed and positions(placed)) if each]


def summarised(comparison: Comparison) -> Summary:
    said = [f"{subject}: {sentence}" for subject, sentence in verdicts.sentences(comparison)]
    return Summary(
        heading(comparison), _tables(comparison), [*said, *verdicts.notes(comparison)], KEY + COLUMNS
    )


def print_comparison(comparison: Comparison, *, per_prompt: bool = False) -> None:
    say(heading(comparison), "bold")
    for table in _tables(comparison, per_prompt):
        say()
        show(table)
    say()
    say(KEY if per_prompt else KEY + COLUMNS, "dim")
    say()
    for subject, sentence in verdicts.sentences(comparison):
        say(f"{subject}: {sentence}")
    if notes := verdicts.notes(comparison):
        say()
        bullets(notes)


def write_comparison(comparison: Comparison, folder: Path) -> list[Path]:
    """compare.html, .png, .csv and .json."""
    from rl4llm.analyses.comparison_figure import comparison_figure, position_figure
    from rl4llm.plumbing.disk import write_text
    from rl4llm.report import style
    from rl4llm.report.page import write_page

    drawn, placed = comparison_figure(comparison), _by_position(comparison)
    page = write_page(
        folder / "compare.html",
        "compare.html",
        title="What each estimator optimises, and how noisily",
        heading=heading(comparison),
        key=KEY,
        svg=style.inline_svg(drawn),
        summary=summary(comparison),
        sentences=verdicts.sentences(comparison),
        notes=verdicts.notes(comparison),
        transfer=_transfer(comparison),
        positions=placed and (style.inline_svg(position_figure(placed)), positions(placed)),
        by_turn=all(row.turns for row in placed),
        details=details(comparison),
    )
    return [
        page,
        style.save(drawn, folder / "compare.png"),
        write_csv(folder / "compare.csv", flat_rows(comparison)),
        write_text(folder / "compare.json", as_json(comparison) + "\n"),
    ]
