"""A critic's loss must pull each value towards its own return. Here a weight is minus d loss / d value."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

from rl4llm.audit.bench import TOLERANCE, Bench, remembered
from rl4llm.audit.bench.declared import never
from rl4llm.audit.checks import batch_split, masked_rows, padding, tokens
from rl4llm.audit.results.findings import STATUSES, Check, Skip, example, gap, scale
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

KIND = "the critic's loss"
_ERRORS = np.array([-3.0, 0.02, -0.3, 1.5, 0.1, -0.7, 6.0, -0.05])
_FORM = "PPO's form is `max((value - return)², (old + (value - old).clamp(-ε, ε) - return)²)`."
_BESIDE = {
    **dict.fromkeys((padding.extra_columns, padding.masked_values, padding.masked_gradient)),
    **dict.fromkeys((tokens.sampled, tokens.prompt_and_tools)),
    masked_rows.trained: never("masked-rows"),
    **dict.fromkeys((batch_split.equal_lengths, batch_split.unequal_lengths), never("micro-batches")),
}
"""The checks that a critic beside a policy needs too, each with the declaration that rules it out."""


@remembered
def _critic(bench: Bench) -> Bench:
    if bench.traits.kind == "critic":
        return bench
    if (part := bench.target.critic()) is None:
        raise Skip("it trains no critic")
    return Bench(part, bench.declared)


def _staged(bench: Bench, values: ArrayLike, returns: ArrayLike, old: ArrayLike | None = None) -> Script:
    """Responses of one token, so that the return is the reward however the code works it out."""
    script = bench.batch(-(-8 // bench.size()), lengths=((1,),), probability=0.3)
    now, paid, then = (
        np.resize(x, script.rows).astype(float) for x in (values, returns, values if old is None else old)
    )
    return script.but(
        values=now[:, None] * script.mask,
        rewards=paid,
        advantages=paid - then,
        extras={"old_values": then[:, None] * script.mask},
    )


def _pulls(bench: Bench, script: Script) -> Floats:
    return bench.weights(script)[:, 0]


def direction(bench: Bench) -> Check:
    bench = _critic(bench)
    if _takes_logits(bench):
        summary = "it pulls the sigmoid of each value towards its return"
        return _misaligned(bench) or Check("pass", summary, figures={"loss": "on logits"})
    for value in (4.0, -4.0, 0.5):
        script = _staged(bench, value, (1.0, 0.0))
        weights, errors = bench.weights(script), (script.rewards[:, None] - script.values) * script.mask
        if (weights * errors > 0)[script.mask].all():
            continue
        right = errors * (abs(scale(weights, errors)) or 1.0)
        shown = example(f"every value at {value:g}, with the reward as the return", script, weights, right)
        if not np.nan_to_num(weights).any():
            cause = "The values are detached, or the target is built from them and is not."
            return Check("fail", "no gradient reaches the values", cause, 1.0, shown)
        cause = (
            "The sign is wrong, values and returns are broadcast against each other, the returns are built "
            "from whitened advantages, or the policy's loss has an advantage that is not detached."
        )
        return Check(
            "fail", "it does not pull every value towards its return", cause, gap(weights, right), shown
        )
    return _misaligned(bench) or _attached(bench) or _named(bench)


def _takes_logits(bench: Bench) -> bool:
    """Whether values rest at their returns' logits, as under a cross-entropy."""
    returns = np.array([0.9, 0.2])
    low, at, high = (_pulls(bench, _staged(bench, logit(returns) + x, returns)) for x in (-0.5, 0, 0.5))
    return bool((low > 0).all() and (high < 0).all() and np.abs(at).max() < TOLERANCE * low.min())


def _attached(bench: Bench) -> Check | None:
    """A target is built from later values. So if an earlier value moves their gradient, it flows back."""
    script = bench.batch(2, 2, lengths=((4,),), probability=0.3)
    first = np.zeros(script.mask.shape)
    first[0, 0] = 0.05
    script = script.but(extras={"old_values": script.values + first / 2})
    before, after = bench.weights(script), bench.weights(script.but(values=script.values + first))
    change = np.abs(after - before)
    if not change[0, 1:].max() > max(0.02 * change[0, 0], 10 * change[1:].max(), 1e-9):
        return None
    return Check(
        "warn",
        "values are also pulled towards earlier ones, through the targets that they enter",
        "The returns are built from the values and not detached. That is a residual-gradient method, "
        "which does not converge to the policy's values when the next token is random.",
        float(change[0, 1:].max() / change.max()),
        example("the value of row 0, token 0 raised by 0.05", script, after, before),
    )


def _misaligned(bench: Bench) -> Check | None:
    if not bench.has(Feature.RETURNS):
        return None
    script = bench.batch(1, 2, lengths=((5,),), probability=0.3)
    script = script.but(extras={"returns": script.values + 0.02})
    returns = script.extras["returns"].copy()
    returns[0, 2] -= 0.3
    before, after = bench.weights(script), bench.weights(script.but(extras={"returns": returns}))
    change = np.abs(after - before)
    if change[0, 2] >= 0.5 * change.max():
        return None
    row, token = np.unravel_index(np.argmax(change), change.shape)
    return Check(
        "fail",
        f"the return of row 0, token 2 acts on the value of row {row}, token {token}",
        "The returns are shifted or reordered against the values.",
        gap(after, before),
        example("the return of row 0, token 2 lowered by 0.3", script, after, before),
    )


def _named(bench: Bench) -> Check:
    returns = np.resize([1.0, 0.0], len(_ERRORS))
    script = _staged(bench, returns - _ERRORS, returns)
    errors, pulls = script.rewards - script.values[:, 0], _pulls(bench, script)
    nearest = np.argmin(np.abs(errors))
    knee = float(np.abs(pulls).max() * errors[nearest] / pulls[nearest])
    shapes = {
        "squared error": errors,
        "absolute error": np.sign(errors),
        "Huber loss": errors.clip(-knee, knee),
    }
    for name, shape in shapes.items():
        if gap(pulls, scale(pulls, shape) * shape) < TOLERANCE:
            return Check(
                "pass", f"it pulls values towards their returns by the {name}", figures={"loss": name}
            )
    exact = _staged(bench, returns, returns)
    if (size := float(np.abs(_pulls(bench, exact)).max() / np.abs(pulls).max())) < TOLERANCE:
        return Check(
            "pass", "it pulls values towards their returns, and rests there", figures={"loss": "other"}
        )
    return Check(
        "warn",
        "a value that equals its return still has a gradient",
        "Values reach the policy's loss through an advantage that is not detached, unless the returns are "
        "rescaled on purpose.",
        size,
        example("every value at its return", exact, bench.weights(exact), 0 * exact.values),
    )


def clipping(bench: Bench) -> Check:
    """A value that has moved away from its return must keep its gradient, to be pulled back."""
    bench = _critic(bench)
    bench.need(Feature.OLD_VALUES)
    sides = np.array([1.0, -1.0])

    def moved_by(distance: float) -> tuple[Script, Floats]:
        script = _staged(bench, sides * distance, 30 * sides, old=0.0)
        return script, _pulls(bench, script) * np.sign(script.rewards)

    if not (moved_by(0.0)[1] > 0).all():
        raise Skip("it does not pull values towards their returns")
    for distance in (0.15, 0.6, 3.0, 20.0):
        script, pulls = moved_by(-distance)
        if not (pulls > 0).all():
            unclipped = bench.weights(_staged(bench, -sides * distance, 30 * sides))
            shown = example(
                f"values {distance:g} from the old ones", script, bench.weights(script), unclipped
            )
            summary = f"a value that has moved {distance:g} away from its return loses its gradient"
            cause = f"The clipped value is used alone, or `min` stands for `max`. {_FORM}"
            return Check("fail", summary, cause, 1.0, shown)
    low, high = 0.0, 25.0
    if (moved_by(high)[1] > 0).any():
        raise Skip("it does not clip its values")
    for _ in range(22):
        middle = (low + high) / 2
        low, high = (middle, high) if (moved_by(middle)[1] > 0).all() else (low, middle)
    return Check(
        "pass",
        f"it clips a value to within {high:.3g} of the old one",
        figures={"range": float(f"{high:.3g}")},
    )


def beside_policy(bench: Bench) -> Check:
    """The other checks see the policy's gradient. Where one loss trains both, the critic's needs them too."""
    critic = _critic(bench)
    if critic is bench:
        raise Skip("it trains no policy, so the other checks are of its critic")
    found = []
    for check, unless in _BESIDE.items():
        if unless in bench.declared.flags:
            continue
        with suppress(Skip):
            result = check(critic)
            found.append(replace(result, unless=result.unless or unless))
    worst = min(found, key=lambda check: STATUSES.index(check.status))
    if worst.status == "pass":
        return Check("pass", "the critic's gradient ignores masked slots, and how the batch is split")
    return replace(worst, summary=f"for the critic, {worst.summary}")


CHECKS = {"critic.direction": direction, "critic.clipping": clipping, "critic.beside-policy": beside_policy}
