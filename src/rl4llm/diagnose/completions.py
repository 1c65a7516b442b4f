"""TRL's table of completions, which has neither a group id nor a total reward."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.advantages import fitted_weights, name_formula, split_total
from rl4llm.diagnose.columns import PART
from rl4llm.diagnose.readers import Known
from rl4llm.diagnose.responses import CHARACTERS, Collected, Responses, run_lengths, text_of
from rl4llm.diagnose.table import RunLog, as_step, means_by_step
from rl4llm.teaching import total

_NOT_REWARDS = ("step", "prompt", "completion", "advantage", "image")
_TOTALS = ("reward", "total", "total_reward", "reward_total", "score")
_TRUNCATED = ("truncated", "is_truncated", "clipped", "masked")
# Not the name of any reward function.
_TEXT = " text"
_FITTED_ON = 200_000


def fill(log: RunLog, rows: Iterable[Mapping[str, Any]], known: Known) -> RunLog:
    """Take in the table's rows, in their order. A reward is a float or None; an extra may be anything."""
    collected, whole_numbers = Collected(), set()
    for row in rows:
        prompt = text_of(row["prompt"])
        figures = {_TEXT: float(hash((prompt, text_of(row["completion"]))) % 2**31)}
        for name, value in row.items():
            if name != "step" and (type(value) is float or (isinstance(value, int) and abs(value) < 2**53)):
                figures[name] = value
                if type(value) is not float:
                    whole_numbers.add(name)
        collected.add(as_step(row.get("step")) or 0, prompt, row["prompt"], row["completion"], figures)
    if len(collected):
        _fill(log, collected, whole_numbers, known)
    return log


def _fill(log: RunLog, collected: Collected, whole_numbers: set[str], known: Known) -> None:
    figures = collected.figures()
    order = _training_rows(collected, figures.pop(_TEXT), known.evaluated, log)
    if not len(order):
        return
    steps, figures = collected.steps[order], {name: column[order] for name, column in figures.items()}
    characters, advantages = figures.pop(CHARACTERS), figures.get("advantage")
    truncated = next((figures.pop(name) == 1 for name in _TRUNCATED if name in figures), None)
    parts = {name: column for name, column in figures.items() if name not in _NOT_REWARDS}
    if not parts:
        log.note("The completions have no column of rewards.")
        return
    main = known.names.main(parts)
    sizes = _group_sizes(run_lengths(steps, collected.keys[order]), advantages)
    starts = np.cumsum(sizes) - sizes
    logged, weights = _logged_total(parts, main)
    weights = weights or _weights(Responses(steps[starts], sizes, steps, advantages, parts), whole_numbers)
    if logged is None and len(parts) > 1:
        terms = [name if weight == 1 else f"{weight:.3g}·{name}" for name, weight in weights.items()]
        log.note(f"The completions hold no total reward; it is taken as {' + '.join(terms)}.")
    parts = {name: parts[name] for name in weights}
    rewards = total(parts, weights) if logged is None else logged
    log.curves = {PART + name: means_by_step(steps, part) for name, part in parts.items()}
    log.curves |= {"reward": means_by_step(steps, rewards), "characters": means_by_step(steps, characters)}
    if truncated is not None:
        log.curves["truncated"] = means_by_step(steps, 1.0 * truncated)
    as_read = np.full(len(collected), np.nan)
    as_read[order] = rewards
    fresh = _fresh(steps, collected.figures()[_TEXT][order] + np.nan_to_num(rewards))
    log.responses = Responses(
        steps[starts][fresh[starts]],
        sizes[fresh[starts]],
        rewards[fresh],
        None if advantages is None else advantages[fresh],
        {name: part[fresh] for name, part in parts.items()},
        weights,
        main if main in parts else None,
        None if truncated is None else truncated[fresh],
        collected.prompts,
        collected.prompt_of[order][starts][fresh[starts]],
        collected.examples(as_read),
    )


def _training_rows(collected: Collected, texts: Array, evaluated: set[int], log: RunLog) -> Array:
    """The rows in order of step, less those of steps whose table an evaluation wrote over.

    Until the next generation, later steps log that evaluation's rows again.
    """
    order = np.argsort(collected.steps, kind="stable")
    steps, lengths = collected.steps[order], run_lengths(collected.steps[order])
    fresh = _fresh(steps, texts[order])
    evaluated = evaluated or _evaluation_steps(steps[fresh], collected.keys[order][fresh])
    firsts = np.cumsum(lengths) - lengths
    source = np.maximum.accumulate(np.where(fresh[firsts], np.arange(len(firsts)), 0))
    dropped = np.isin(steps[firsts], list(evaluated))
    dropped |= dropped[source]
    if dropped.any():
        log.note(
            f"The completions of {dropped.sum():,} of {len(dropped):,} steps are left out, since an "
            f"evaluation wrote over them. The first is step {steps[firsts][dropped][0]}."
        )
    return order[~np.repeat(dropped, lengths)]


def _evaluation_steps(steps: Array, prompts: Array) -> set[int]:
    """From the tables alone: evenly spaced steps that end with one prompt, which no other step holds.

    Training's own prompts come back only once an epoch, and then each as often as any other.
    """
    ends = np.cumsum(run_lengths(steps)) - 1
    (last, count), *others = Counter(prompts[ends].tolist()).most_common()
    if (
        count < 2
        or not others
        or 2 * sum(seen >= count - 1 > 1 or seen == count for _, seen in others) > len(others)
    ):
        return set()
    found = steps[ends][prompts[ends] == last]
    # An evaluation may also come at the run's last step.
    regular = found[:-1] if found[-1] == steps[-1] and len(found) > 2 else found
    gap = regular[1] - regular[0]
    if (
        gap < 2
        or (np.diff(regular) != gap).any()
        or regular[0] % gap
        or (prompts[~np.isin(steps, found)] == last).any()
    ):
        return set()
    return set(found.tolist())


def _logged_total(parts: Mapping[str, Array], main: str | None) -> tuple[Array | None, dict[str, float]]:
    """A table that is not TRL's own may hold the total beside its parts. Then that, and their weights."""
    for name in (name for name in parts if name.lower() in _TOTALS and len(parts) > 1):
        weights, rest = split_total(parts[name], {n: part for n, part in parts.items() if n != name}, main)
        if weights and rest is None:
            return parts[name], weights
    return None, {}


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
        rewards = grouped.of_usual_size(total({n: grouped.parts[n] for n in weights}, weights))[:_FITTED_ON]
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


def _fresh(steps: Array, marks: Array) -> Array:
    """False for a step that logs the step before's responses again, as TRL does between generations."""
    lengths = run_lengths(steps)
    batches = np.split(marks, np.cumsum(lengths)[:-1])
    repeated = [False, *map(np.array_equal, batches[1:], batches[:-1])]
    return ~np.repeat(repeated, lengths)
