"""A comparison in plain words. Every claim is read off the figures."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rl4llm.analyses.rows import Cell, Row
from rl4llm.core.task import Task
from rl4llm.estimators.advantages.baselines import prompt_value
from rl4llm.estimators.advantages.group import Centred, Reward
from rl4llm.estimators.aggregations import TOKEN_SUM
from rl4llm.estimators.estimator import Estimator
from rl4llm.metrics import mean_length
from rl4llm.report.document import figure

if TYPE_CHECKING:
    from rl4llm.analyses.comparison import Comparison

_BEST = "It has the best useful SNR"


def pays_0_or_1(task: Task) -> bool:
    """Whether a mean reward is a pass rate."""
    return task.edge_rewards is None and bool(np.isin(task.outcomes, (0, 1)).all())


def names(several: Iterable[object]) -> str:
    """Each once, as in "a, b and c"."""
    *others, last = map(str, dict.fromkeys(several))
    return f"{', '.join(others)} and {last}" if others else last


def _slack(row: Row, name: str) -> float:
    """How far a figure may be from a value and still be said to equal it."""
    return 1e-9 + (row.rounding or 0.0) + 3.5 * row.error(name)


def _equals(row: Row, name: str, value: float) -> bool:
    found = getattr(row, name)
    return found is not None and abs(found - value) <= _slack(row, name)


def _unlike_one(value: float) -> str:
    """With enough digits not to read as 1."""
    return figure(value, digits=min(max(3, 1 - math.floor(math.log10(abs(1 - value) or 1))), 10))


def _backwards(cell: Cell) -> bool:
    """Whether it makes some prompt worse, which no number of samples would mend."""
    return any(row.scale is not None and row.scale < -_slack(row, "scale") for row in cell.prompts)


def bias(cell: Cell) -> str:
    """How the expected update differs from the true gradient, as a clause that can follow the name."""
    rows = [row for row in cell.prompts if row.scale is not None]
    if not rows:
        return (
            f"its bias is {'undefined' if cell.overall.exact else 'unknown'}, since {cell.prompts[0].reason}"
        )
    if len(rows) == len(cell.prompts):
        return _bias(rows, cell.overall)
    return f"{_bias(rows, cell.overall)} (judged on {_prompts(rows)} only)"


def _bias(rows: Sequence[Row], overall: Row) -> str:
    if all(row.exact and row.snr in (0, None) and row.scale == 0 and row.cosine is None for row in rows):
        return "its expected update is zero, so it learns nothing"
    aimed = [(row.cosine, row) for row in rows if row.cosine is not None]
    if len(aimed) < len(rows) and not overall.exact:
        shown = figure(overall.scale, overall.error("scale") or None)
        return "its direction is too noisy to judge" + f", and its scale is {shown}" * (shown != "-")
    astray = [pair for pair in aimed if not _equals(pair[1], "cosine", 1)]
    weighting = _weighting(rows)
    within = "" if overall.exact or overall.exact_mean else " within sampling error"
    if astray:
        cosine, row = min(astray, key=lambda pair: pair[0])
        how = "against" if cosine < 0 else "slightly off" if cosine > 0.99 else "away from"
        pull = f"pulls {how} the true gradient (cosine {_unlike_one(cosine)} on prompt {row.prompt})"
        clauses = [pull, *_drift(rows), *([weighting] if weighting and cosine > 0 else [])]
        return names(clauses) if len(clauses) < 3 else f"{', '.join(clauses[:-1])}, and {clauses[-1]}"
    if weighting:
        return f"right direction on each prompt{within}, but {weighting}"
    # A bias that each prompt's error hides can show in all of them together.
    shows = within and overall.scale is not None and abs(overall.scale - 1) > 2 * overall.error("scale")
    if all(_equals(row, "scale", 1) for row in rows) and not shows:
        return f"unbiased{within}"
    scale = sum(row.scale or 0.0 for row in rows) / len(rows)
    shown = _unlike_one(scale)
    if within and overall.scale is not None:
        scale, shown = overall.scale, figure(overall.scale, overall.error("scale"))
    size = f"{shown} {'of' if scale < 1 else 'times'} the size of the true gradient"
    return f"right direction{within}, {size}"


def _prompts(rows: Sequence[Row]) -> str:
    return f"prompt{'s' * (len(rows) > 1)} {names(row.prompt for row in rows)}"


def _weighting(rows: Sequence[Row]) -> str | None:
    """The hardest prompt's weight or, if that one is ordinary, the most unusual weight."""
    uneven = [
        (row.relative_weight, row)
        for row in rows
        if row.relative_weight is not None and not _equals(row, "relative_weight", 1)
    ]
    if not uneven:
        return None
    rates = [row.pass_rate for row in rows]
    hardest = [pair for pair in uneven if pair[1].pass_rate == min(rates) < max(rates) - 1e-9]
    weight, row = (hardest or [max(uneven, key=lambda pair: abs(pair[0] - 1))])[0]
    subject = "the hardest prompt" if hardest else f"one prompt ({row.prompt})"
    return f"weights {subject} {_unlike_one(weight)} times the others"


def _drift(rows: Sequence[Row]) -> list[str]:
    """Which way lengths move, beyond what the true gradient does to them. Prompts can disagree."""
    moves = []
    for kind in ("wrong", "right"):
        name = f"length_drift_{kind}"
        moved = [row for row in rows if getattr(row, name) is not None and not _equals(row, name, 0)]
        ways = sorted({"lengthens" if getattr(row, name) > 0 else "shortens" for row in moved})
        if ways:
            moves.append(f"{' or '.join(ways)} {kind} answers" + " (it varies by prompt)" * (len(ways) > 1))
    return moves


def _worth(cell: Cell, name: str = "useful_snr_per_rollout") -> float:
    """The figure to rank by, or 0 for one that cannot be ranked."""
    return 0.0 if _backwards(cell) else max(getattr(cell.overall, name) or 0.0, 0.0)


def _behind(cell: Cell, best: Cell, name: str) -> bool:
    """Whether the gap between two figures is more than rounding and sampling could make."""
    first, second = best.overall, cell.overall
    slack = (1e-9 + (first.rounding or 0.0) + (second.rounding or 0.0)) * _worth(best, name)
    return _worth(best, name) - _worth(cell, name) > slack + 2 * math.hypot(
        first.error(name), second.error(name)
    )


def _peers(cell: Cell, every: Sequence[Cell]) -> list[Cell]:
    """Those of its group size and staleness."""
    place = (cell.overall.group_size, cell.overall.staleness)
    return [each for each in every if (each.overall.group_size, each.overall.staleness) == place]


def _noise(cell: Cell, peers: Sequence[Cell]) -> str | None:
    """Its place among its peers. Those whose figures are for another batch do not count."""
    batches = Counter(each.overall.groups_per_batch for each in peers if each.overall.groups_per_batch)
    batch = cell.overall.groups_per_batch or max(
        batches, key=lambda each: (batches[each], each), default=None
    )
    rivals = [each for each in peers if each.overall.groups_per_batch in (None, batch)]
    if len(rivals) < 2 or not _worth(cell):
        return None
    best, name = max(rivals, key=_worth), "useful_snr_per_rollout"
    if _behind(cell, best, name):
        return (
            f"It is noisier: it needs {_unlike_one(_worth(best) / _worth(cell))} times as many responses as "
            f"{best.overall.estimator} for an equally accurate step"
        )
    if cell is not best and not (cell.overall.exact and best.overall.exact):
        return f"It is level with {best.overall.estimator} within sampling error"
    among = "here" if len(rivals) == len(peers) else f"in {_batch(batch)}"
    if any(_backwards(each) and (getattr(each.overall, name) or 0.0) > _worth(best) for each in rivals):
        among += ", of those that make no prompt worse"
    if any(each.overall.useful_snr_per_rollout is None for each in rivals):
        among += ", of those that have one"
    costs = len({each.overall.rollouts for each in rivals}) > 1
    return f"{_BEST} {'per rollout ' * costs}{among}"


def subject(cell: Cell, every: Sequence[Cell]) -> str:
    """The estimator, with whatever else tells this cell from the others."""
    row, parts = cell.overall, []
    if len({each.overall.group_size for each in every}) > 1:
        parts.append(f"G = {row.group_size}")
    if len({each.overall.staleness for each in every}) > 1:
        parts.append(f"staleness {row.staleness}")
    return f"{row.estimator} at {' and '.join(parts)}" if parts else row.estimator


def sentences(comparison: Comparison) -> list[tuple[str, str]]:
    """(subject, sentences) for each estimator, group size and staleness."""
    every, result = comparison.cells, []
    for cell in every:
        parts = [bias(cell), _noise(cell, _peers(cell, every)), _gain(cell.overall)]
        result.append((subject(cell, every), ". ".join(filter(None, parts)) + "."))
    return result


def _gain(row: Row) -> str | None:
    if row.draw_gain is None or row.draw_gain <= 0:
        return None
    if _equals(row, "draw_gain", 1):
        return "Independent groups do as well" + ", within sampling error" * bool(row.error("draw_gain"))
    times = _unlike_one(row.draw_gain)
    return f"{str(row.draw).title()} groups give it {times} times the useful SNR of independent ones"


def best_sizes(comparison: Comparison) -> list[str]:
    """Which group size makes the most of a fixed number of rollouts, for each estimator."""
    series: dict[str, list[Cell]] = {}
    for cell in comparison.cells:
        peers = [each for each in comparison.cells if each.overall.group_size == cell.overall.group_size]
        series.setdefault(subject(cell, peers), []).append(cell)
    said: dict[str, list[str]] = {}
    for name, own in series.items():
        if len(own) > 1 and all(_worth(cell, "efficiency") for cell in own):
            best = max(own, key=lambda cell: _worth(cell, "efficiency"))
            level = [cell.overall.group_size for cell in own if not _behind(cell, best, "efficiency")]
            verdict = f"the best is G = {level[0]}" if len(level) == 1 else f"G = {names(level)} are level"
            said.setdefault(verdict, []).append(name)
    return [f"For {names(who)}, {verdict}." for verdict, who in said.items()]


def notes(comparison: Comparison) -> list[str]:
    """What a reader needs in order not to misread the table."""
    makers = (
        _staleness,
        _batches,
        _costs,
        _draws,
        _sampled,
        _missing,
        _yardstick,
        _one_step,
        _reinforce_surprise,
    )
    found = [note for make in makers for note in make(comparison)]
    if comparison.cells[0].overall.table:
        found.append(
            '"as a table" has the same distribution, with one softmax per prefix. Its variance is in other '
            "units, so compare scale, cosine and useful SNR."
        )
    if comparison.left_out:
        found.append(f"Left out: {'; '.join(comparison.left_out)}.")
    return list(dict.fromkeys(found))


def _staleness(comparison: Comparison) -> Iterator[str]:
    moved = {cell.overall.staleness: cell.overall.staleness_kl for cell in comparison.cells}
    if any(moved):
        task = comparison.task
        length = task.prompt_weights @ mean_length(task, comparison.policies.old)
        sizes = names(f"{figure(kl, digits=2)} nats after {lag}" for lag, kl in moved.items() if lag)
        yield (
            "How stale that is: the KL from the policy that drew the samples to the one in the loss is "
            f"{sizes} update{'s' * (list(moved)[-1] != 1)}. That is for a whole response, of {length:.3g} "
            "tokens on average; divide by that to set it beside a trainer's KL per token."
        )


def _batch(groups: float | None) -> str:
    if groups == math.inf:
        return "a large batch"
    return "a batch of one group" if groups == 1 else f"a batch of {groups:g} groups"


def batches(estimators: Iterable[Estimator]) -> Iterator[str]:
    """Which batch each estimator's figures hold for, where it matters."""
    users: dict[float, list[str]] = {}
    for each in estimators:
        if each.batch_note:
            yield each.batch_note
        elif each.batch is not None:
            users.setdefault(each.batch, []).append(each.name)
    for groups, who in users.items():
        how = {
            math.inf: "the limit that a trainer's many groups come close to. --groups-per-batch sets another",
            1: "which overstates a batch's normalisers. Leave out --groups-per-batch for a large batch",
        }.get(groups, "whose prompts are drawn at random")
        yield f"The figures of {names(who)} depend on the batch. They are for {_batch(groups)}, {how}."


def _batches(comparison: Comparison) -> Iterator[str]:
    rows = [cell.overall for cell in comparison.cells]
    yield from batches(cell.estimator for cell in comparison.cells)
    if len({row.groups_per_batch for row in rows} - {None}) > 1:
        yield "Rows of different batches are not ranked together. --groups-per-batch N gives them all one."


def _costs(comparison: Comparison) -> Iterator[str]:
    for cell in comparison.cells:
        row = cell.overall
        if kept := [each.kept for each in cell.prompts if each.kept]:
            yield (
                f"{subject(cell, comparison.cells)} keeps as few as {figure(100 * min(kept))}% of a "
                "prompt's groups. Its figures are per kept group, and it is ranked with the discarded "
                "rollouts counted."
            )
        if cell.estimator.rollouts(row.group_size) > row.group_size:
            yield f"{row.estimator} also generates a greedy response for each group, counted as a rollout."


def _draws(comparison: Comparison) -> Iterator[str]:
    if draw := comparison.cells[0].overall.draw:
        yield (
            f"In a {draw} group each response follows the policy, but the others say something about it. "
            "So a baseline or control that is read from the same group adds bias, and one from elsewhere "
            "does not."
        )


def _sampled(comparison: Comparison) -> Iterator[str]:
    said: dict[str, list[str]] = {}
    for cell in comparison.cells:
        if not (row := cell.overall).exact:
            fix = "No simple change was found that makes it exact; more --samples narrow the errors"
            what = "the mean is exact, but the variance is" if row.exact_mean else "the figures are"
            note = (
                f"{what} sampled from {row.samples:,} groups per prompt (± is one standard error), since "
                f"{row.why_sampled}. {f'It is exact with {row.exact_if}' if row.exact_if else fix}."
            )
            said.setdefault(note, []).append(subject(cell, comparison.cells))
    return (f"For {names(who)}, {note}" for note, who in said.items())


def _missing(comparison: Comparison) -> Iterator[str]:
    """Why each dash is there."""
    said: dict[tuple[str, str], list[str]] = {}
    for cell in comparison.cells:
        name = subject(cell, comparison.cells)
        views = {
            name: [row.reason for row in cell.rows],
            f"the draws of {name}": [(row.sampled or {}).get("reason") for row in cell.rows],
            f"{name} as a table": [(row.table or {}).get("reason") for row in cell.rows],
        }
        for who, (*each, overall) in views.items():
            for reason in filter(None, dict.fromkeys([*each, overall])):
                rows = [row for row, own in zip(cell.prompts, each, strict=True) if own == reason]
                where = (
                    "any prompt"
                    if len(rows) == len(each)
                    else _prompts(rows)
                    if rows
                    else "all prompts together"
                )
                said.setdefault((where, reason), []).append(who)
    for (where, why), several in said.items():
        yield f"No figure (-) for {names(several)} on {where}: {why}."
    without: dict[str, list[str]] = {}
    for row in (cell.overall for cell in comparison.cells):
        if row.headroom_reason and row.headroom_reason != row.reason:
            without.setdefault(row.headroom_reason, []).append(row.estimator)
    for why, several in without.items():
        yield f"No headroom for {names(several)}: {why}."


def _yardstick(comparison: Comparison) -> Iterator[str]:
    moved = comparison.policies.current is not comparison.policies.reference
    for each in comparison.estimators:
        if (moved or any(cell.overall.staleness for cell in comparison.cells)) and (
            each.whole_loss and not each.beta and "reference" in each.structure.reads
        ):
            yield (
                f"{each.name} is measured against the reward alone. If it holds a KL term, give that term's "
                "weight as --beta."
            )


def _one_step(comparison: Comparison) -> Iterator[str]:
    """`fixed-point` follows fresh, independent groups, so this is said only of those."""
    cells = comparison.cells
    if not comparison.policies.on_policy or cells[0].overall.draw or comparison.policies.current.about:
        return
    winners = [cell for cell in cells if (_noise(cell, _peers(cell, cells)) or "").startswith(_BEST)]
    astray = [
        cell.overall.estimator
        for cell in winners
        if not cell.overall.staleness
        and any(row.cosine is not None and not _equals(row, "cosine", 1) for row in cell.prompts)
    ]
    if astray:
        yield (
            f"Useful SNR describes one step. Since {names(astray)} pulls off the true gradient, training may "
            "still end in the wrong place: `rl4llm fixed-point` shows where."
        )


def _reinforce_surprise(comparison: Comparison) -> Iterator[str]:
    first = comparison.cells[0]
    if not pays_0_or_1(comparison.task) or first.overall.draw:
        return
    easiest = max(range(len(first.prompts)), key=lambda prompt: first.prompts[prompt].pass_rate)
    plain, means = [], []
    for cell in _peers(first, comparison.cells):
        row, estimator = cell.prompts[easiest], cell.estimator
        if estimator.aggregation == TOKEN_SUM and not (
            estimator.beta or estimator.control or estimator.whiten or estimator.whole_loss
        ):
            if estimator.advantage == Reward():
                plain.append(row.useful_snr or 0.0)
            elif isinstance(estimator.advantage, Centred) or estimator.advantage == Reward(prompt_value):
                means.append(row.useful_snr or 0.0)
    if plain and means and min(plain) > max(means) > 0 and first.prompts[easiest].pass_rate > 0.5:
        yield (
            f"Plain REINFORCE beats the mean baselines on the easiest prompt ({easiest}). Wrong answers "
            "there are unlikely, so their gradients are large. A reward of 0 leaves them out, while a mean "
            "baseline gives them weight. This depends on where zero lies: --reward-offset 8 reverses it."
        )
