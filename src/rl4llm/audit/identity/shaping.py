"""What a target does to its rewards or its tokens around the advantage. Neither needs a model to be read."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.optimize import brentq

from rl4llm.audit.findings import Skip
from rl4llm.audit.identity.model import Observed, observe, shortest
from rl4llm.audit.subject import Crash, Subject, remembered
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Bools, Floats, Script
from rl4llm.losses.target import Feature

LONGEST = 130
"""A cost that starts beyond this length is not looked for."""
_SHORT = 2


def top_share(subject: Subject, observed: list[Observed]) -> float | None:
    """The share of tokens that it trains on, if those are the ones with most entropy."""
    trains_all = all(_live(weights)[script.mask].all() for script, weights in observed)
    if trains_all or not subject.has(Feature.LOGITS, Feature.ENTROPIES):
        return None
    with suppress(Skip, Crash):
        rewards = np.random.default_rng(0).uniform(size=(8, 8)).tolist()
        script = subject.batch(8, 8, lengths=((9, 12, 7),), rewards=rewards)
        observed = [*observed, *observe(subject, [script.but(advantages=script.rewards + 0.1)])]
    low, high = 0.0, 1.0
    for script, weights in observed:
        entropies, kept = script.entropies()[script.mask], _live(weights)[script.mask]
        if not kept.any() or (entropies[~kept] > entropies[kept].min()).any():
            return None
        # Of n tokens it keeps 1 + ⌊share·(n − 1)⌋.
        low, high = max(low, (kept.sum() - 1) / (len(kept) - 1)), min(high, kept.sum() / (len(kept) - 1))
    shares = (math.ceil(low * 10**digits - 1e-9) / 10**digits for digits in range(1, 6))
    return next((share for share in shares if share < high), None)


def _live(weights: Floats) -> Bools:
    return np.abs(weights) > 1e-6 * np.abs(weights).max()


def cut_short(subject: Subject) -> Script:
    """A batch whose first response fills the width and has no EOS."""
    script = subject.batch(lengths=((5, 3, 2, 4),), rewards=((1.0, 0.0, 0.3), (0.2, 0.9)), width=5)
    tokens = script.token_ids.copy()
    tokens[0, -1] = tokens[0, 1]
    cut = script.but(token_ids=tokens)
    return batches.with_tables(cut, batches.rescored(script.tables["current"], tokens, script.logprobs()))


@remembered
def masks_truncated(subject: Subject) -> bool | None:
    """Whether it gives a response that was cut off no gradient. None if it cannot tell one."""
    if subject.traits.masks_truncated:
        return True
    with suppress(Skip, Crash):
        subject.need(Feature.TOKEN_IDS)
        trained = _live(subject.signal(cut_short(subject)))
        return bool(not trained[0].any() and trained[1:].any())
    return False if subject.traits.trainer else None


def overlong(subject: Subject) -> dict[str, float | None] | None:
    """The options of DAPO's overlong penalty, if a long response loses to short ones that earn the same."""
    if not subject.has(Feature.REWARDS) or subject.has(Feature.ADVANTAGES):
        return None
    longest = min(subject.traits.max_length or LONGEST, LONGEST)

    def push(length: int, reward: float = 0.0, width: int = longest + 1) -> float:
        """On the first of a group, whose other responses are short and earn 0."""
        rest = subject.size() - 1
        lengths, rewards = [[length] + [_SHORT] * rest], [[reward] + [0.0] * rest]
        return float(
            subject.weights(subject.batch(1, lengths=lengths, rewards=rewards, width=width))[0].sum()
        )

    with suppress(Skip, Crash, ValueError):
        if push(longest) < -1e-9 and abs(push(_SHORT + 1)) < 1e-12:
            return _ramp(push, longest)
    return None


def _ramp(push: Callable[..., float], longest: int) -> dict[str, float | None]:
    def cost(length: int) -> float:
        """The reward that makes up for this length."""
        return float(brentq(lambda reward: push(length, reward), 0, 1e4, xtol=1e-9))

    first = bisect_left(range(longest), True, _SHORT, key=lambda length: push(length) < -1e-9)
    step, most = cost(min(first + 1, longest)) - cost(first), cost(longest)
    # With a buffer of one token, the first step is the whole penalty.
    slope = max(step, cost(first))
    start = first - cost(first) / slope
    # A ramp that has not ended by the longest length is taken to end at 1, as DAPO's does.
    penalty = most if most < slope * (longest - start) - 1e-6 else max(most, 1.0)
    found = {"buffer": penalty / slope, "limit": start + penalty / slope, "penalty": penalty}
    options: dict[str, float | None] = {key: shortest(x, 1e-5 * x) for key, x in found.items()}
    # The limit may be the batch's width.
    return options | {"limit": None} if push(first, 0.0, 2 * longest) > -1e-9 else options
