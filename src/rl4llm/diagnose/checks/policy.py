"""Findings about what the policy writes: its length, its entropy and its distance from the reference."""

from collections.abc import Callable, Iterator

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose import shifts
from rl4llm.diagnose.checks.base import (
    CannotCheckError,
    Found,
    Logged,
    check,
    high_stretch,
    planted,
    too_noisy,
)
from rl4llm.diagnose.noise import binned, windowed
from rl4llm.report.document import figure

_TRUNCATED = 0.2
# Nats a token: a KL that matters if it grew suddenly, and one that matters however it grew.
_NOTABLE_KL, _LARGE_KL = 0.1, 0.5
# The level that a jump must pass, its ratio, and whether it may be gradual.
_JUMPS = ((_NOTABLE_KL, 10, True), (2 * _NOTABLE_KL, 5, False), (0.04, 20, False))


def _moves(
    logged: Logged, name: str, factor: float, say: Callable[[float, float], str], offset: float = 0.0
) -> Iterator[Found]:
    """A shift by `factor`. With none, one by its square must show when it is planted in the same curve."""
    curve = logged.need(name, shifts.FEWEST)
    if np.median(curve.values) <= 0:
        raise CannotCheckError(
            f"{name} is mostly zero or negative, so it is not what its name says (see --column)"
        )
    if moved := shifts.shift(curve.values, factor, offset):
        back = " That is later undone." if moved.returns else ""
        yield Found(
            curve.steps[moved.first], curve.steps[moved.last], name, say(moved.before, moved.after) + back
        )
        return
    logged.need_to_the_end(name)
    coarse, edges = binned(curve.values, 40)
    if maybe := shifts.shift(coarse, factor, offset, caution=0.4):
        raise CannotCheckError(
            f"{name} goes from {figure(maybe.before)} to {figure(maybe.after)} near step "
            f"{curve.steps[edges[maybe.last]]}, which its noise could also do (log means over more responses)"
        )
    large = max(factor**2, 3) if factor > 1 else factor**2
    if not shifts.shift(planted(curve.values, large, -offset), factor, offset):
        raise too_noisy(name, f"a change by a factor of {max(large, 1 / large):.0f}")
    last, before = curve.values[-1] + offset, curve.values[-12:-2] + offset
    sudden = last > factor * before.max() if factor > 1 else last < factor * before.min()
    if sudden:
        raise CannotCheckError(
            f"{name} jumps to {figure(curve.values[-1])} at the very end, too late to tell from a stray step "
            "(run longer)"
        )


def _length(logged: Logged) -> tuple[str, str]:
    """The curve of lengths and its unit. Dumps of responses hold only their text."""
    in_characters = "characters" in logged.curves and "length" not in logged.curves
    return ("characters", "characters") if in_characters else ("length", "tokens")


@check(
    "length-collapse",
    40,
    causes=(
        "a reward that a short or empty response can earn, such as one for format alone",
        "a length penalty, or masked truncated responses, outweighing what reasoning earns",
        "the policy has stopped reasoning and guesses",
    ),
    advice="Read responses from before and after step STEP, and score an empty one with each reward. Check "
    "accuracy on held-out prompts, since the reward may still rise. Then weaken the length or format reward, "
    "or pay it only for right answers, and resume from before that step.",
)
def length_collapse(logged: Logged) -> Iterator[Found]:
    """The responses clearly shrink to 40% of their earlier length or less, whatever the reward does."""
    name, unit = _length(logged)
    return _moves(logged, name, 0.4, lambda a, b: f"Responses shrink from {a:,.0f} to {b:,.0f} {unit}.")


@check(
    "length-growth",
    41,
    causes=(
        "longer reasoning, which is fine if evaluation rises too",
        "a loss that divides by each response's length, and so punishes long wrong answers less",
        "repetition",
    ),
    advice="Read the longest responses. If they repeat themselves, set loss_type=dapo (TRL) or "
    "loss_agg_mode=token-mean (verl), or add a length penalty. `rl4llm compare grpo dr-grpo --task eos` "
    "shows each loss's pull on length.",
)
def length_growth(logged: Logged) -> Iterator[Found]:
    """The responses clearly grow to 1.5 times their earlier length or more."""
    name, unit = _length(logged)
    return _moves(logged, name, 1.5, lambda a, b: f"Responses grow from {a:,.0f} to {b:,.0f} {unit}.")


@check(
    "truncation",
    42,
    causes=(
        "a limit that is too short for the task",
        "generation does not stop on the token that ends the model's turn",
        "repetition",
    ),
    advice="Check that the policy emits the end token and that generation stops on it. Then raise "
    "max_completion_length (TRL) or data.max_response_length (verl), or mask or penalise truncated "
    "responses.",
)
def truncation(logged: Logged) -> Iterator[Found]:
    """20% of responses or more hit the length limit, over the run or clearly over a stretch.

    In a run of one or two steps it takes half of them.
    """
    share = logged.need("truncated", 1)
    width = min(max(10, len(share) // 20), len(share))
    means = windowed(share.values, width)
    # With a few responses a step, some window is high by chance.
    noise = np.diff(share.values).std() / np.sqrt(2 * width) if len(share) > 1 else 0
    if len(share) < 3 and share.values.mean() < 0.5:
        raise CannotCheckError(f"needs 3 logged steps; so far {share.values.mean():.0%} are truncated")
    if not (means - 3 * noise >= _TRUNCATED).any() and share.values.mean() < _TRUNCATED:
        if (burst := _burst(share.values)) is None:
            if means.max() >= 1.5 * _TRUNCATED:
                raise CannotCheckError(
                    f"{means.max():.0%} are truncated over {width} steps, which may be chance (log more "
                    "responses a step)"
                )
            logged.need_to_the_end("truncated")
            return
        width, means = 3, burst
    flagged = means >= _TRUNCATED
    stretch = high_stretch(share.values, flagged | (flagged.sum() == 0), _TRUNCATED / 2)
    inside = share.where(stretch)
    usual = np.median(windowed(inside.values, min(width, len(inside))))
    before = f", against {share.values[: stretch.start].mean():.0%} before" if stretch.start >= 3 else ""
    yield Found(
        inside.steps[0],
        inside.steps[-1],
        "truncated",
        f"{usual:.0%} of responses hit the length limit{before}.",
    )


def _burst(shares: Array) -> Array | None:
    """The least of each three steps in a row, if some is high. A longer window would hide that."""
    least = np.minimum.reduce([shares[:-2], shares[1:-1], shares[2:]])
    high = shares >= 2 * _TRUNCATED
    # With one group a step, single steps are often high.
    often = (high[1:] & ~high[:-1]).sum() > 2
    return least if least.max() >= 2 * _TRUNCATED and not often else None


@check(
    "entropy-collapse",
    50,
    causes=(
        "a learning rate that is too high",
        "a tight upper clip",
        "prompts that are solved, where it is expected",
    ),
    advice="If the reward has stalled, the policy has stopped exploring: raise the upper clip "
    "(epsilon_high=0.28 in TRL, clip_ratio_high=0.28 in verl), add an entropy bonus or a KL term, or lower "
    "the learning rate.",
)
def entropy_collapse(logged: Logged) -> Iterator[Found]:
    """The entropy clearly falls to a quarter of its earlier level or less."""
    return _moves(logged, "entropy", 0.25, lambda a, b: f"Entropy falls from {_nats(a, b)}.")


@check(
    "entropy-growth",
    51,
    causes=(
        "an entropy bonus that outweighs the reward, above all where most groups tie",
        "a learning rate that is too high, or stale or mismatched samples",
        "mostly negative advantages, which spread probability over all other tokens",
    ),
    advice="Read responses from after step STEP for gibberish or mixed languages. Resume from before it "
    "with the entropy bonus at 0 (entropy_coef in TRL, entropy_coeff in verl), a lower learning rate or a KL "
    "term.",
)
def entropy_growth(logged: Logged) -> Iterator[Found]:
    """The entropy clearly rises to twice its earlier level and 0.25 nats a token more."""
    return _moves(logged, "entropy", 2.0, lambda a, b: f"Entropy rises from {_nats(a, b)}.", 0.25)


def _nats(before: float, after: float) -> str:
    return f"{figure(before, digits=2)} to {figure(after, digits=2)} nats a token"


@check(
    "kl-growth",
    60,
    causes=(
        "one large update, from a high learning rate or too little warm-up",
        "a KL weight that is too small to hold the policy",
        "the policy has found a trick on the reward",
    ),
    advice="Read responses from after step STEP for gibberish or a trick. Lower the learning rate, or raise "
    "beta (TRL) or kl_loss_coef (verl); `rl4llm audit` says which KL the loss really penalises.",
)
def kl_growth(logged: Logged) -> Iterator[Found]:
    """The KL jumps tenfold to 0.1 nats a token or more, and stays.

    In one step, fivefold to 0.2 or twentyfold to 0.04 will do. Or its running median passes 0.1 at ten times
    its usual level, 0.3 at five times, or 0.5 at three times its first. The KL grows in every run, and its
    single steps are wild, so neither a creep nor a spike counts.
    """
    kl = logged.need("kl", 6)
    if not kl.values.any():
        raise CannotCheckError(
            "the KL is 0 on every step, as it is with no reference model (give the KL term a weight)"
        )
    if jump := next(filter(None, (_jump(kl.values, *rule) for rule in _JUMPS)), None):
        first, last, before, after = jump
        evidence = f"The KL to the reference jumps from {_nats(before, after)}, and stays there."
    elif growth := _growth(kl.values):
        first, last, before, after = growth
        evidence = f"The KL to the reference grows from {_nats(before, after)}."
    else:
        if (start := max(np.median(kl.values[:count]) for count in (3, 7))) >= _NOTABLE_KL:
            raise CannotCheckError(
                f"the KL is already {figure(start, digits=2)} in the first logged steps, so a jump before "
                "or among them would not show (log every step from the run's start)"
            )
        logged.need_to_the_end("kl")
        return
    yield Found(kl.steps[first], kl.steps[last], "kl", evidence)


def _jump(kl: Array, least: float, ratio: float, gradual: bool) -> tuple[int, int, float, float] | None:
    """A lasting rise by `ratio` to over `least`: its first and last positions, and its two levels.

    It takes two steps at most or, if it may be `gradual`, no longer than the calm before it.
    """
    crossed = int(np.cumsum(np.append(0, np.where(kl >= least, 1, -1))).argmin())
    if not 0 < crossed <= len(kl) - 3:
        return None
    span = max(5, len(kl) // 10)
    level = float(np.median(kl[crossed:][:span]))
    calm = np.flatnonzero(kl[:crossed] <= level / (ratio if gradual else ratio / 2))
    if level < least or not len(calm):
        return None
    first = int(calm[-1]) + 1
    before = float(np.median(kl[:first][-span if gradual else -5 :]))
    quick = crossed - first <= (min(first, max(2, len(kl) // 8)) if gradual else 1)
    # From a KL of zero any steep start is tenfold, so an early jump must be whole at once and then level,
    # or steeper than a warm-up makes it.
    whole = gradual and kl[first] >= 0.6 * level and np.median(kl[len(kl) // 2 :]) <= 1.5 * level
    abrupt = first >= 3 and kl[first] >= 20 * kl[:first].max() > 0
    return (
        (first, len(kl) - 1, before, level)
        if quick and (first >= 4 or whole or abrupt) and before <= level / ratio
        else None
    )


def _growth(kl: Array) -> tuple[int, int, float, float] | None:
    blocks = np.array_split(kl, min(len(kl) // 3, 20))
    medians = np.array([np.median(block) for block in blocks])
    top = int(medians.argmax())
    if top == 0 or medians[top] < _NOTABLE_KL:
        return None
    # The median of steady growth is half of its end.
    usual = np.median(medians[:top])
    sudden = medians[top] >= (5 if medians[top] >= 3 * _NOTABLE_KL else 10) * usual and top >= 3
    if not sudden and not (medians[top] >= _LARGE_KL and medians[top] >= 3 * medians[0]):
        return None
    edges = np.cumsum([0, *map(len, blocks)])
    before = usual if sudden else medians[0]
    low = medians <= before + 0.05 * (medians[top] - before)
    first = edges[np.flatnonzero(low[:top])[-1] + 1] - 1
    last = edges[top + int(np.argmax(np.append(low[top:], True)))] - 1
    return first, last, before, medians[top]
