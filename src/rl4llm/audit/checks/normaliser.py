"""A loss must be divided once, and by the number of things that it adds up."""

from __future__ import annotations

import numpy as np

from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import SINGLE_TURN
from rl4llm.audit.findings import Check, Skip, Status, example, gap
from rl4llm.audit.subject import LOSSES, NO_ADVANTAGES, TOLERANCE, Subject
from rl4llm.audit.trials import batches
from rl4llm.audit.untrained import Without
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

_A_QUARTER = 0.33
"""Below this share, four times as much data has given a quarter of the gradient."""
_TWICE = (
    "It is divided twice: a mean is divided again by the batch's size or tokens, or a helper has already "
    "averaged. The step then shrinks as the batch grows, and other terms outweigh this one."
)


def _of_length(subject: Subject, length: int, size: int = 4) -> Script:
    return subject.batch(2, size, lengths=((length,),), width=13, probability=0.3)


@check(
    "normaliser.divided-twice", "has no smaller a gradient on more responses, or on longer ones", kinds=LOSSES
)
def divided_twice(subject: Subject) -> Check:
    seen = False
    for condition, once in subject.conditions(subject.batch(), stale=False):
        before, weights = subject.gradient(once)
        if not np.isfinite(before).all() or not before.any():
            continue
        seen, places = True, np.tile(np.arange(once.rows), 4)
        copies = once.take(places).but(group_ids=np.arange(len(places)) // once.group_size)
        after, got = (x.reshape(4, once.rows, *x.shape[1:]) for x in subject.gradient(copies))
        share = float(np.linalg.norm(after.sum(0)) / np.linalg.norm(before))
        # Code that picks a fixed number of tokens from the batch treats the copies unalike.
        if 0 < share < _A_QUARTER and gap(after[0], after[-1]) < 0.1:
            what = "KL or entropy gradient" if condition == NO_ADVANTAGES else "gradient"
            shown = example(
                "the batch four times over, with the copies' weights added", once, got.sum(0), weights
            )
            summary = f"the same batch four times over has {share:.2g} of the {what}"
            return Check("fail", summary, _TWICE, 1 - share, shown, {"scale": share})
    if not seen:
        raise Skip("it has no finite, non-zero gradient to compare with")
    return (
        _by_length(subject) or _by_group(subject) or Check("pass", "more data does not shrink its gradient")
    )


def _pushes(subject: Subject, script: Script) -> Floats:
    """The size of each token's gradient."""
    return np.asarray(np.linalg.norm(subject.signal_gradient(script), axis=-1))


def _by_length(subject: Subject) -> Check | None:
    scripts = _of_length(subject, 3), _of_length(subject, 12)
    short, long = (_pushes(subject, script) for script in scripts)
    # Discounted credit stays near the end of a response, however long that is.
    even = subject.traits.kind == "distillation" or np.ptp(long[0, :12]) < 0.01 * long[0, 0]
    if not (even and 0 < long.sum() < _A_QUARTER * short.sum()):
        return None
    share = float(long.sum() / short.sum())
    own_rewards = subject.follows_rewards and subject.has(Feature.REWARDS)
    status: Status = "warn" if own_rewards else "fail"
    cause = "It is divided by the length twice" + ", unless the reward is meant to be." * own_rewards
    weights = subject.signal(scripts[1])
    shown = example("responses of 12 tokens, against 3", scripts[1], weights, weights / share)
    summary = f"responses four times as long have {share:.2g} of the gradient in all"
    return Check(status, summary, cause.rstrip(".") + ".", 1 - share, shown, {"scale": share})


def _by_group(subject: Subject) -> Check | None:
    if subject.traits.group_size or subject.traits.trainer or not subject.has(Feature.GROUPS):
        return None
    scripts = _of_length(subject, 3, 4), _of_length(subject, 3, 16)
    small, large = (subject.signal(script)[:, 0] for script in scripts)
    share = float(np.abs(large).sum() / np.abs(small).sum())
    if not (share < _A_QUARTER and large.min() < 0 < large.max() and large.all()):
        return None
    cause = "A mean over responses is divided by the group size again, unless weights are meant to sum to 1."
    shown = example("groups of 16, against 4", scripts[1], subject.signal(scripts[1]))
    return Check(
        "warn", f"groups four times as large have {share:.2g} of the gradient", cause, 1 - share, shown
    )


@check("normaliser.counted-tokens", "counts in a mean the tokens that it trains, and no others", kinds=LOSSES)
def counted_tokens(subject: Subject) -> Check:
    """Under any mean, one over a token's weight is linear in the length. Its intercept is the excess."""
    scripts = [_of_length(subject, length) for length in (2, 4, 6)]
    pushes = [_pushes(subject, script) for script in scripts]
    two, four, six = (1 / each[0, 0] for each in pushes)
    if not np.isfinite([two, four, six]).all():
        raise Skip("it has no finite, non-zero gradient to compare with")
    if subject.has(Feature.HOLES) and (finding := _holes(subject, scripts[2], pushes)) is not None:
        return finding
    if not (four - two > TOLERANCE * two and abs(six - four - (four - two)) < 0.01 * (four - two)):
        raise Skip("it takes no mean over tokens")
    excess = float(2 * two / (four - two) - 2)
    left_out = subject.target.names if isinstance(subject.target, Without) else ()
    if abs(excess) < 0.8 or abs(excess - round(excess)) > 0.2:
        return Check("pass", "its mean counts the tokens that it trains")
    weights, counted = subject.signal(scripts[0]), 2 + round(excess)
    shown = example("responses with two trained tokens", scripts[0], weights, weights * counted / 2)
    result = f"two trained tokens weigh 1/{counted} each, not 1/2"
    if left_out and excess > 0:
        summary = f"{' and '.join(left_out)} is left out of the sum but not of the count: {result}"
        cause = "The mean divides by another mask than the one that selects the tokens. Use one for both."
        return Check("fail", summary, cause, abs(1 - 2 / counted), shown)
    cause = "The count includes a prompt token or misses one, or 1 is added where a clamp was meant."
    return Check("warn", f"its count of tokens is off: {result}", cause, abs(1 - 2 / counted), shown)


def _holes(subject: Subject, six: Script, pushes: list[Floats]) -> Check | None:
    """With two of six tokens masked, the last one must weigh as it does in a response of four."""
    holed = batches.holed(six, (1, 2))
    found, of_four, of_six = _pushes(subject, holed)[0, 5], pushes[1][0, 3], pushes[2][0, 5]
    if not (abs(found / of_six - 1) < TOLERANCE and abs(found / of_four - 2 / 3) < 0.01):
        return None
    weights = subject.signal(holed)
    return Check(
        "fail",
        "masked tokens inside a response are left out of the sum but not of the count",
        "The mean divides by the response's length or the attention mask, not by the loss mask.",
        1 / 3,
        example("two of six tokens masked", holed, weights, 1.5 * weights),
        unless=SINGLE_TURN,
    )
