"""Bias and variance from the target itself, by running it on every group of a small task."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl4llm.audit.bench import Bench, batches
from rl4llm.audit.results.findings import Skip, cosine, scale
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

# The small task: two free tokens a or b; after a second token of b come two forced ones; then EOS.
CHANCES = np.array([0.6, 0.3, 0.55])
"""Of token a at the start, after a, and after b."""
REWARDS = np.array([1.0, 0.0, 0.0, 1.0])
LENGTHS = np.array([3, 5, 3, 5])
"""Of the responses aa, ab, ba and bb."""
_MOST_CALLS = 300


@dataclass(frozen=True)
class Bias:
    """Against the true gradient, on policy, with the figures that `rl4llm compare` defines."""

    task: str
    group_size: int
    scale: float | None
    cosine: float | None
    variance: float | None
    useful_snr: float | None
    exact: bool = True


def _script(bench: Bench, responses: tuple[int, ...]) -> Script:
    picked = np.array(responses)
    script = batches.build(bench.traits, [LENGTHS[picked].tolist()], [REWARDS[picked].tolist()], width=6)
    pair = batches.content_ids(bench.traits)[:2]
    tokens = np.where(np.arange(script.width) < script.lengths[:, None] - 1, pair[0], script.token_ids)
    tokens[:, 0], tokens[:, 1] = pair[picked // 2], pair[picked % 2]
    table = np.where(np.arange(script.vocab) == tokens[..., None], 0.0, batches.IMPOSSIBLE)
    of_a = np.stack([np.full(len(picked), CHANCES[0]), CHANCES[1 + picked // 2]], axis=1)
    table[:, :2, pair[0]], table[:, :2, pair[1]] = np.log(of_a), np.log1p(-of_a)
    return batches.with_tables(script.but(token_ids=tokens), batches.normalised(table))


def _in_states(script: Script, responses: tuple[int, ...], gradient: Floats) -> Floats:
    """A gradient per position, summed into the logits of the three states that have a choice."""
    total = np.zeros((3, script.vocab))
    total[0] = gradient[:, 0].sum(0)
    np.add.at(total, 1 + np.array(responses) // 2, gradient[:, 1])
    return total * script.temperature


def _groups(size: int, ordered: bool) -> Iterator[tuple[tuple[int, ...], float]]:
    """Each group, and how many orderings it stands for."""
    if ordered:
        yield from ((group, 1.0) for group in itertools.product(range(4), repeat=size))
        return
    for group in itertools.combinations_with_replacement(range(4), size):
        yield group, math.factorial(size) / math.prod(map(math.factorial, Counter(group).values()))


def bias_and_variance(bench: Bench) -> tuple[Bias, str]:
    size = bench.size(4)
    ordered = 4**size <= _MOST_CALLS and not bench.slow
    if math.comb(size + 3, 3) > 4 * _MOST_CALLS:
        raise Skip(f"groups of {size} are too many to list")
    each = _script(bench, (0, 1, 2, 3))
    chances = np.exp((each.logprobs() * each.mask).sum(1))
    true = _in_states(each, (0, 1, 2, 3), (chances * REWARDS)[:, None, None] * each.scores())
    mean, square, count = np.zeros_like(true), 0.0, 0
    for group, orderings in _groups(size, ordered):
        script = _script(bench, group)
        estimate = _in_states(script, group, bench.run(script).gradient(script))
        estimate = estimate / (size if bench.traits.kind == "advantage" else 1)
        if not np.isfinite(estimate).all():
            raise Skip(f"its gradient is not finite on rewards {REWARDS[list(group)].tolist()}")
        chance = orderings * float(np.prod(chances[list(group)]))
        mean, square, count = (
            mean + chance * estimate,
            square + chance * float(np.sum(estimate**2)),
            count + 1,
        )
    signal = float(np.sum(mean**2))
    variance, angle = max(square - signal, 0.0), cosine(mean, true)
    useful = np.sign(angle) * angle**2 * signal / variance if variance else None
    row = Bias("small", size, scale(mean, true), angle if signal > 1e-24 else None, variance, useful)
    how = f"It was run on all {count} groups of {size} from a small task of four responses"
    how += "" if ordered else ", assuming that the order within a group does not matter"
    how += "" if bench.has(Feature.REWARDS) else ", with each reward less its group's mean as the advantage"
    return row, how + "."
