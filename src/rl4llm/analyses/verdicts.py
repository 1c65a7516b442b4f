"""A comparison in plain words. Every claim is read off the figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl4llm.analyses.comparison import Comparison
from rl4llm.analyses.rows import Row
from rl4llm.estimators.advantages.baselines import prompt_value
from rl4llm.estimators.advantages.group import Centred, Reward
from rl4llm.estimators.aggregations import TOKEN_SUM
from rl4llm.report.terminal import figure


@dataclass(frozen=True)
class Cell:
    """One estimator at one group size."""

    prompts: Sequence[Row]
    overall: Row

    @property
    def worth(self) -> float | None:
        """Useful SNR per rollout: groups that dynamic sampling throws away are paid for too."""
        return self.overall.useful_snr_per_rollout

    @property
    def backwards(self) -> bool:
        """Whether it makes some prompt worse, which no number of samples would mend."""
        return any(row.scale is not None and row.scale < -_slack(row, "scale") for row in self.prompts)


def cells(comparison: Comparison) -> list[Cell]:
    step = comparison.task.n_prompts + 1
    rows = comparison.rows
    return [
        Cell(rows[start : start + step - 1], rows[start + step - 1]) for start in range(0, len(rows), step)
    ]


def _slack(row: Row, name: str) -> float:
    """How far a figure may be from a value and still be said to equal it."""
    return 1e-9 + (row.rounding or 0.0) + 3.5 * ((row.stderr or {}).get(name) or 0.0)


def _equals(row: Row, name: str, value: float) -> bool:
    found = getattr(row, name)
    return found is not None and abs(found - value) <= _slack(row, name)


def _unlike_one(value: float) -> str:
    """With enough digits not to read as 1."""
    return figure(value, digits=min(max(3, 1 - math.floor(math.log10(abs(1 - value) or 1))), 10))


def _size(scale: float) -> str:
    return f"{_unlike_one(scale)} {'of' if scale < 1 else 'times'} the size"


def _bias(cell: Cell) -> str:
    rows = [row for row in cell.prompts if row.scale is not None]
    if not rows:
        return f"its bias is undefined, since {cell.prompts[0].reason}"
    if all(row.exact and row.snr in (0, None) and row.scale == 0 and row.cosine is None for row in rows):
        return "its expected update is zero, so it learns nothing"
    aimed = [(row.cosine, row) for row in rows if row.cosine is not None]
    if len(aimed) < len(rows) and not cell.overall.exact:
        scale = figure(cell.overall.scale, (cell.overall.stderr or {}).get("scale"))
        return f"moves along the true gradient at {scale} of its size, in a direction too noisy to judge"
    astray = [pair for pair in aimed if not _equals(pair[1], "cosine", 1)]
    weighting = _weighting(rows)
    within = "" if cell.overall.exact or cell.overall.exact_mean else " within sampling error"
    if astray:
        cosine, row = min(astray, key=lambda pair: pair[0])
        how = "against" if cosine < 0 else "slightly off" if cosine > 0.99 else "away from"
        clauses = [f"pulls {how} the true gradient (cosine {_unlike_one(cosine)} on prompt {row.prompt})"]
        return ", ".join([*clauses, *_drift(rows), *([weighting] if weighting and cosine > 0 else [])])
    if weighting:
        return f"right direction on each prompt{within}, but {weighting}"
    if all(_equals(row, "scale", 1) for row in rows):
        return f"unbiased{within}"
    return f"right direction{within}, {_size(sum(row.scale or 0.0 for row in rows) / len(rows))}"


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
    subject = "the hardest prompt" if hardest else f"prompt {row.prompt}"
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


def _noise(cell: Cell, rivals: Sequence[Cell]) -> str | None:
    ranked = [(each.worth, each) for each in rivals if each.worth and each.worth > 0 and not each.backwards]
    if len(rivals) < 2 or not ranked or not cell.worth or cell.worth < 0 or cell.backwards:
        return None
    most, best = max(ranked, key=lambda pair: pair[0])
    if most - cell.worth <= (1e-9 + (cell.overall.rounding or 0.0) + (best.overall.rounding or 0.0)) * most:
        outdone = any(each.backwards and (each.worth or 0.0) > most for each in rivals)
        return "the best useful SNR " + ("of those that point forwards" if outdone else "here")
    if not (cell.overall.exact and best.overall.exact):
        errors = [(each.overall.stderr or {}).get("useful_snr_per_rollout") or 0.0 for each in (cell, best)]
        if most - cell.worth <= 2 * math.hypot(*errors):
            return f"level with {best.overall.estimator} within sampling error"
    return f"needs {_unlike_one(most / cell.worth)} times the samples of {best.overall.estimator}"


def sentences(comparison: Comparison) -> list[tuple[str, str]]:
    """(subject, sentence) for each estimator and group size."""
    every = cells(comparison)
    several = len({cell.overall.group_size for cell in every}) > 1
    result = []
    for cell in every:
        row = cell.overall
        rivals = [each for each in every if each.overall.group_size == row.group_size]
        parts = [_bias(cell), _noise(cell, rivals)]
        result.append(
            (row.estimator + f" at G = {row.group_size}" * several, "; ".join(filter(None, parts)) + ".")
        )
    return result


def notes(comparison: Comparison) -> list[str]:
    """What a reader needs in order not to misread the table."""
    found = [
        *_reinforce_surprise(comparison),
        *_batches(comparison),
        *_sizes(comparison),
        *_yardstick(comparison),
    ]
    reasons: dict[tuple[str, str], list[str]] = {}
    for cell in cells(comparison):
        row = cell.overall
        if not row.exact:
            found.append(
                f"{row.estimator}{' has an exact mean, but its variance' if row.exact_mean else ''} "
                f"is sampled from {row.samples:,} groups per prompt (± is one standard "
                f"error): {row.why_sampled}."
            )
        if kept := [each.kept for each in cell.prompts if each.kept]:
            found.append(
                f"{row.estimator}'s figures are per kept group. At G = {row.group_size} it keeps as few as "
                f"{min(kept):.1%} of a prompt's groups, and its sentence counts the discarded ones too."
            )
        for reason in dict.fromkeys(each.reason for each in cell.prompts if each.reason):
            where = ", ".join(str(each.prompt) for each in cell.prompts if each.reason == reason)
            reasons.setdefault((f"prompt {where}", reason), []).append(row.estimator)
        if row.reason and not any(each.reason for each in cell.prompts):
            reasons.setdefault(("all prompts together", row.reason), []).append(row.estimator)
    found += [f"No figure (-) for {_names(who)} on {where}: {why}." for (where, why), who in reasons.items()]
    if comparison.rows[0].table:
        found.append(
            '"as a table" has the same distribution, with one softmax per prefix. Its variance is in other '
            "units, so compare scale, cosine and useful SNR."
        )
    if comparison.left_out:
        found.append(f"Left out: {'; '.join(comparison.left_out)}.")
    return list(dict.fromkeys(found))


def _sizes(comparison: Comparison) -> list[str]:
    """A larger group has the higher useful SNR because it draws more, so sizes are ranked per rollout."""
    every, best = cells(comparison), dict[int, list[str]]()
    if len({cell.overall.group_size for cell in every}) == 1:
        return []
    for name in dict.fromkeys(cell.overall.estimator for cell in every):
        own = [cell for cell in every if cell.overall.estimator == name]
        if len(own) < 2 or any(cell.worth is None or cell.backwards for cell in own):
            continue
        first, second = sorted(own, key=lambda cell: -(cell.worth or 0.0))[:2]
        gap, name = (first.worth or 0.0) - (second.worth or 0.0), "useful_snr_per_rollout"
        noise = math.hypot(*((cell.overall.stderr or {}).get(name) or 0.0 for cell in (first, second)))
        if gap > 2 * noise + 1e-6 * (first.worth or 0.0):
            best.setdefault(first.overall.group_size, []).append(first.overall.estimator)
    winners = "; ".join(f"G = {size} for {_names(names)}" for size, names in best.items())
    advice = "Group sizes cost different numbers of rollouts, so compare them per rollout"
    return [f"{advice}. The best is {winners}." if winners else f"{advice}."]


def _yardstick(comparison: Comparison) -> list[str]:
    if comparison.policies.current is comparison.policies.reference:
        return []
    names = [
        each.name
        for each in comparison.estimators
        if each.whole_loss and not each.beta and "reference" in each.structure.reads
    ]
    advice = "is measured against the reward alone. If it holds a KL term, give that term's weight as --beta."
    return [f"{name} {advice}" for name in names]


def _names(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _batches(comparison: Comparison) -> list[str]:
    users: dict[float, list[str]] = {}
    for row in comparison.rows:
        if row.groups_per_batch is not None:
            users.setdefault(row.groups_per_batch, []).append(row.estimator)
    wording = {
        1: "the one group, which overstates the effect of a batch's normalisers; try --groups-per-batch inf",
        math.inf: "the large-batch limit",
    }
    return [
        f"The batch of {_names(names)} is {wording.get(groups, f'{groups} groups, on random prompts')}."
        for groups, names in users.items()
    ]


def _reinforce_surprise(comparison: Comparison) -> list[str]:
    task = comparison.task
    if task.edge_rewards is not None or not np.isin(task.outcomes, (0, 1)).all():
        return []
    simple = [each for each in comparison.estimators if each.aggregation == TOKEN_SUM and not each.beta]
    bare = {each.name for each in simple if each.advantage == Reward()}
    centred = {
        each.name
        for each in simple
        if isinstance(each.advantage, Centred) or each.advantage == Reward(prompt_value)
    }
    first = comparison.rows[0].group_size
    easiest = max(comparison.rows[: task.n_prompts], key=lambda row: row.pass_rate)
    there = [row for row in comparison.rows if (row.prompt, row.group_size) == (easiest.prompt, first)]
    plain, means = (
        [row.useful_snr or 0.0 for row in there if row.estimator in names] for names in (bare, centred)
    )
    if not (plain and means and min(plain) > max(means) > 0 and easiest.pass_rate > 0.5):
        return []
    return [
        f"Plain REINFORCE beats the mean baselines on the easiest prompt ({easiest.prompt}). Failures there "
        "are unlikely responses with large scores: a reward of 0 silences them, while a mean baseline gives "
        "them weight. That is luck about where zero lies, as --reward-offset 8 shows."
    ]
