"""TRL's table of completions, which has neither a group id nor a total reward."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.advantages import fitted_weights, name_formula
from rl4llm.diagnose.keys import PART
from rl4llm.diagnose.responses import Columns, Responses, means_by_step, run_lengths
from rl4llm.diagnose.table import RunLog, as_step

_NOT_REWARDS = ("step", "prompt", "completion", "advantage", "image")
# Not the name of any reward function.
_CHARACTERS, _TEXT = " characters", " text"
_FITTED_ON = 200_000


def fill(log: RunLog, rows: Iterable[Mapping[str, Any]]) -> RunLog:
    """Take in the table's rows, in their order. A reward is a float or None; an extra may be anything."""
    columns, whole_numbers = Columns(), set()
    for row in rows:
        prompt, completion = _text(row["prompt"]), _text(row["completion"])
        figures = {_CHARACTERS: float(len(completion)), _TEXT: float(hash((prompt, completion)) % 2**31)}
        for name, value in row.items():
            if type(value) in (float, int) and name != "step":
                figures[name] = value
                if type(value) is int:
                    whole_numbers.add(name)
        columns.add(as_step(row.get("step")) or 0, prompt, prompt, completion, figures)
    if len(columns):
        _fill(log, columns, whole_numbers)
    return log


def _text(value: object) -> str:
    """A text, or the texts of a conversation's messages."""
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if isinstance(value, dict) and ("content" in value or "text" in value):
        return _text(value.get("content") or value.get("text") or "")
    return str(value)


def _fill(log: RunLog, columns: Columns, whole_numbers: set[str]) -> None:
    order = np.argsort(columns.steps, kind="stable")
    figures = {name: column[order] for name, column in columns.figures().items()}
    steps, advantages = columns.steps[order], figures.get("advantage")
    characters, texts = figures.pop(_CHARACTERS), figures.pop(_TEXT)
    parts = {name: column for name, column in figures.items() if name not in _NOT_REWARDS}
    if not parts:
        log.note("The completions have no column of rewards.")
        return
    sizes = _group_sizes(run_lengths(steps, columns.keys[order]), advantages)
    grouped = Responses(steps[np.cumsum(sizes) - 1], sizes, steps, advantages, parts)
    weights = _weights(grouped, whole_numbers)
    parts = {name: parts[name] for name in weights}
    rewards = _total(parts, weights)
    if len(figures) > 1 + (advantages is not None):
        terms = [name if weight == 1 else f"{weight:.3g}·{name}" for name, weight in weights.items()]
        log.note(f"The completions hold no total reward; it is taken as {' + '.join(terms)}.")
    log.figures = {PART + name: means_by_step(steps, part) for name, part in parts.items()}
    log.figures |= {"reward": means_by_step(steps, rewards), "characters": means_by_step(steps, characters)}
    fresh = _fresh(steps, texts + np.nan_to_num(rewards))
    groups = fresh[grouped.starts]
    log.responses = Responses(
        grouped.steps[groups],
        sizes[groups],
        rewards[fresh],
        None if advantages is None else advantages[fresh],
        {name: part[fresh] for name, part in parts.items()},
        columns.examples(rewards[np.argsort(order)]),
    )


def _group_sizes(runs: Array, advantages: Array | None) -> Array:
    """A group's rows are adjacent and share a prompt, but so may the next group's.

    The size divides nearly every run of one prompt. It is the largest such, unless the advantages add up
    to zero within shorter stretches.
    """
    common = int(np.bincount(runs).argmax())
    fitting = [
        size for size in range(1, common + 1) if common % size == 0 and (runs % size == 0).mean() >= 0.9
    ]
    size = fitting[-1]
    if advantages is not None:
        values = np.nan_to_num(advantages[np.repeat(runs % size == 0, runs)])
        for smaller in (each for each in fitting[1:] if size % each == 0):
            blocks = values.reshape(-1, smaller)
            mass = np.abs(blocks).sum(1)
            if (mass > 0).sum() >= 10 and (np.abs(blocks.sum(1)) <= 1e-2 * mass + 1e-5).all():
                size = smaller
                break
    copies = np.where(runs % size == 0, runs // size, 1)
    return np.repeat(runs // copies, copies)


def _weights(grouped: Responses, whole_numbers: set[str]) -> dict[str, float]:
    """The rewards' weights: those under which a known formula gives the advantages, or else all 1."""
    candidates = _candidates(grouped, whole_numbers)
    plain = next(candidates)
    if grouped.advantages is None or grouped.usual_size < 2:
        return plain
    advantages = grouped.of_usual_size(grouped.advantages)[:_FITTED_ON]
    batches = np.unique(grouped.steps[grouped.sizes == grouped.usual_size][:_FITTED_ON], return_inverse=True)[
        1
    ]

    def fits(weights: dict[str, float]) -> bool:
        rewards = grouped.of_usual_size(_total(grouped.parts, weights))[:_FITTED_ON]
        return name_formula(rewards, advantages, batches).status != "differs"

    return plain if fits(plain) else next(filter(fits, candidates), plain)


def _candidates(grouped: Responses, whole_numbers: set[str]) -> Iterator[dict[str, float]]:
    """TRL writes rewards as floats, so whole numbers are at first taken for the user's extra columns."""
    names = list(grouped.parts)
    yield dict.fromkeys([name for name in names if name not in whole_numbers] or names, 1.0)
    yield dict.fromkeys(names, 1.0)
    assert grouped.advantages is not None
    parts = np.stack([grouped.of_usual_size(part)[:_FITTED_ON] for part in grouped.parts.values()], -1)
    advantages = grouped.of_usual_size(grouped.advantages)[:_FITTED_ON]
    weights = fitted_weights(parts, advantages)
    # With no positive weight, advantages of the wrong sign would be explained away.
    if weights is None or weights.max() <= 1e-5:
        return
    constant = [n for n in names if n not in whole_numbers and np.ptp(np.nan_to_num(grouped.parts[n])) == 0]
    for scale in _scales(np.nan_to_num(parts) @ weights, advantages):
        for digits in (2, 4):
            rounded = dict(zip(names, (float(f"{scale * each:.{digits}g}") for each in weights), strict=True))
            kept = {name: weight for name, weight in rounded.items() if abs(weight) > 1e-3 * scale}
            yield kept | dict.fromkeys(constant, 1.0)


def _scales(rewards: Array, advantages: Array) -> list[float]:
    """Multiples of the rewards, (group, member), that could have given the advantages.

    Dividing by std + 1e-4 hides the multiple s but for that constant: a group's spread of rewards over its
    spread of advantages is std + 1e-4/s. Without a division it is 1/s.
    """
    spreads, logged = rewards.std(1, ddof=1), advantages.std(1, ddof=1)
    untied = logged > 1e-6
    if not untied.any():
        return []
    ratios = spreads[untied] / logged[untied]
    excess, plain = np.median(ratios - spreads[untied]), np.median(ratios)
    return [*([1e-4 / excess] if 1e-6 < excess < 1e-2 else []), 1.0, *([1 / plain] if plain > 0 else [])]


def _total(parts: Mapping[str, Array], weights: Mapping[str, float]) -> Array:
    """As in TRL, a reward function that returns None adds nothing, and NaN means that all did."""
    weighted = np.array([weight * parts[name] for name, weight in weights.items()])
    return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))


def _fresh(steps: Array, marks: Array) -> Array:
    """False for a step that logs the step before's responses again, as TRL does between generations."""
    lengths = run_lengths(steps)
    batches = np.split(marks, np.cumsum(lengths)[:-1])
    repeated = [False, *map(np.array_equal, batches[1:], batches[:-1])]
    return ~np.repeat(repeated, lengths)
