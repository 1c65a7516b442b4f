"""Credit along a response, and the critic that it comes from.

Advantages must credit the right token and step over masked ones. A critic's loss must pull each value
towards its own return; there a weight is minus d loss / d value.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit

from rl4llm.audit.checks import batch_split, masks, tokens
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import SINGLE_TURN, never
from rl4llm.audit.findings import STATUSES, Check, Skip, example, gap, moved, scale
from rl4llm.audit.subject import POLICY_GRADIENTS, TOLERANCE, Subject, remembered
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

_UNCHANGED = "masked tokens inside a response leave the others' advantages unchanged"


def _with_holes(script: Script, holes: int) -> Script:
    """In group 0, spare padding moved to just after the first token, with junk values in it."""
    first, columns = script.group_ids == 0, np.arange(script.width)
    turned = np.r_[0, columns[-holes:], columns[1:-holes]]
    order = np.arange(script.rows)[:, None], np.where(first[:, None], turned, columns)
    tokens, lengths = script.token_ids[order], script.lengths + holes * first
    tokens[first, 1 : 1 + holes] = tokens[first, :1]
    inside = columns < lengths[:, None]
    return script.but(
        token_ids=tokens,
        lengths=lengths,
        mask=script.mask[order],
        values=script.values[order],
        tables={role: table[order] for role, table in script.tables.items()},
        junk={"values": np.where(inside, 7.0, 0.0)},
    )


def _across_holes(subject: Subject) -> Check | None:
    for lengths, holes in (((2, 2), 1), ((4, 3), 2)):
        # For a target that pads by itself, a second group holds the width.
        groups, longest = 1 if subject.has(Feature.PADDING) else 2, lengths[0] + holes
        script = subject.batch(groups, 2, lengths=(lengths, (longest,)), width=longest + 1)
        script = script.but(values=batches.noise(script, 0.5, 4))
        holed = _with_holes(script, holes)
        before, after = subject.weights(script), subject.weights(holed)
        if (size := gap(after[holed.mask], before[script.mask])) > TOLERANCE:
            expected = np.zeros_like(after)
            expected[holed.mask] = before[script.mask]
            return Check(
                "fail",
                f"with masked tokens inside a response, the real tokens' gradient {moved(size)}",
                "The backward recursion reads values at masked tokens, or decays or resets there. "
                "Carry the next value and the running advantage over them unchanged.",
                size,
                example("masked tokens after the first, with a value of 7", holed, after, expected),
                unless=SINGLE_TURN,
            )
    return None


@check(
    "gae.masked-tokens",
    "carries credit over masked tokens unchanged",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
    weights=True,
)
def masked_tokens(subject: Subject) -> Check:
    if not subject.has(Feature.VALUES):
        return _without_critic(subject)
    subject.need(Feature.HOLES)
    # At λ = 1 the junk can telescope away, so other values of a λ option are tried too.
    lambdas = [o.variants[0] for o in subject.target.options() if "lam" in o.name.lower() and o.variants]
    for each in (subject, *(Subject(variant()) for variant in lambdas)):
        if (finding := _across_holes(each)) is not None:
            return finding
    return Check("pass", _UNCHANGED)


def _credit_cut(subject: Subject) -> Check | None:
    """A token's credit is how much more it is pushed in a rewarded response than in its unrewarded twin."""
    groups = 1 if subject.has(Feature.PADDING) else 2
    script = subject.batch(groups, 2, lengths=((3,), (4,)), width=5, probability=0.3)
    holed = _with_holes(script, 1)
    before, weights = subject.signal(script), subject.signal(holed)
    credit, left = (before[0] - before[1])[script.mask[0]], (weights[0] - weights[1])[holed.mask[0]]
    if not ((np.abs(left) < 1e-4 * np.abs(credit)) & (np.abs(credit) > 1e-3 * np.abs(credit).max())).any():
        return None
    expected = np.zeros_like(weights)
    expected[holed.mask] = before[script.mask]
    return Check(
        "fail",
        "credit is cut at a masked token: with one inside a response, a real token gets none of the reward",
        "The running return is multiplied by the mask, or the reward is placed by counting the mask. "
        "Carry the return over masked tokens unchanged.",
        gap(weights, expected),
        example("a masked token after the first, as a tool's output would be", holed, weights, expected),
        unless=SINGLE_TURN,
    )


def _without_critic(subject: Subject) -> Check:
    """A plain return may count a tool's tokens as time that passes, so a discount over them only warns."""
    if subject.has(Feature.HOLES) and (finding := _across_holes(subject)) is not None:
        cause = "The return is discounted at masked tokens, or they count in a length or a statistic."
        return _credit_cut(subject) or replace(finding, status="warn", cause=cause)
    weights = subject.signal(subject.batch(1, 2, lengths=((3,),), probability=0.3))[:, :3]
    if not (weights != 0).all() or gap(weights[:, 0], weights[:, 2]) <= TOLERANCE:
        raise Skip("it has no critic, and its advantages do not vary along a response")
    subject.need(Feature.HOLES)
    return Check("pass", _UNCHANGED)


@check(
    "gae.credit",
    "credits the token that decides the reward, given an exact critic",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS, Feature.VALUES],
    weights=True,
)
def credit(subject: Subject) -> Check:
    """The second of three tokens decides the reward, and the critic is exact.

    Its values are 0, 0 and the reward. So the second token earns the whole advantage, the first λ of
    it, and the third nothing. A baseline that is the same along the response gives all three the same.
    """
    blind = subject.batch(1, 2, lengths=((3,),), rewards=((1.0, -1.0),), probability=0.3)
    script = blind.but(values=blind.rewards[:, None] * (np.arange(blind.width) == 2))
    weights = subject.signal(script)
    if not np.isfinite(weights).all() or gap(weights, subject.signal(blind)) <= TOLERANCE:
        raise Skip("its advantages do not follow the critic's values along a response")
    first, deciding, last = credits = weights[0, :3] - weights[1, :3]
    slack = 0.05 * np.abs(credits).max()
    if not deciding > slack:
        summary = "with an exact critic, the token that decides the reward gets no credit"
        cause = "A token's baseline is the value after it: `values[:, t]` is the estimate before token t."
    elif last > 1.3 * max(min(first, deciding), 0) + slack:
        summary = "with an exact critic, credit goes to a token after the one that decides the reward"
        cause = "The recursion runs forwards, the values are shifted, or a sign in r + γ V' - V is wrong."
    else:
        return Check("pass", "with an exact critic, credit goes to the token that decides the reward")
    return Check("fail", summary, cause, 1.0, example("values of 0, 0 and the reward", script, weights))


_ERRORS = np.array([-3.0, 0.02, -0.3, 1.5, 0.1, -0.7, 6.0, -0.05])
_FORM = "PPO's form is `max((value - return)², (old + (value - old).clamp(-ε, ε) - return)²)`."
_BESIDE = {
    **dict.fromkeys((masks.extra_columns, masks.masked_values, masks.masked_gradient)),
    **dict.fromkeys((tokens.sampled, tokens.prompt_and_tools)),
    masks.trained: never("masked-rows"),
    **dict.fromkeys((batch_split.equal_lengths, batch_split.unequal_lengths), never("micro-batches")),
}
"""The checks that a critic beside a policy needs too, each with the declaration that rules it out."""


@remembered
def _critic(subject: Subject) -> Subject:
    if subject.traits.kind == "critic":
        return subject
    if (part := subject.target.critic()) is None:
        raise Skip("it trains no critic")
    critic = Subject(part, subject.declared)
    critic.policy = subject
    return critic


def _staged(subject: Subject, values: ArrayLike, returns: ArrayLike, old: ArrayLike | None = None) -> Script:
    """Responses of one token, so that the return is the reward however the code works it out."""
    script = subject.batch(-(-8 // subject.size()), lengths=((1,),), probability=0.3)
    now, paid, then = (
        np.resize(x, script.rows).astype(float) for x in (values, returns, values if old is None else old)
    )
    return script.but(
        values=now[:, None] * script.mask,
        rewards=paid,
        advantages=paid - then,
        extras={"old_values": then[:, None] * script.mask},
    )


def _pulls(subject: Subject, script: Script) -> Floats:
    return subject.weights(script)[:, 0]


@check("critic.direction", "pulls each value towards its own return")
def direction(subject: Subject) -> Check:
    subject = _critic(subject)
    if _takes_logits(subject):
        summary = "it pulls the sigmoid of each value towards its return"
        return _misaligned(subject) or Check("pass", summary, figures={"loss": "on logits"})
    for value in (4.0, -4.0, 0.5):
        script = _staged(subject, value, (1.0, 0.0))
        weights, errors = subject.weights(script), (script.rewards[:, None] - script.values) * script.mask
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
    return _misaligned(subject) or _attached(subject) or _named(subject)


def _takes_logits(subject: Subject) -> bool:
    """Whether values rest at their returns' logits, as under a cross-entropy."""
    returns = np.array([0.9, 0.2])
    low, at, high = (_pulls(subject, _staged(subject, logit(returns) + x, returns)) for x in (-0.5, 0, 0.5))
    return bool((low > 0).all() and (high < 0).all() and np.abs(at).max() < TOLERANCE * low.min())


def _attached(subject: Subject) -> Check | None:
    """A target is built from later values. So if an earlier value moves their gradient, it flows back."""
    script = subject.batch(2, 2, lengths=((4,),), probability=0.3)
    first = np.zeros(script.mask.shape)
    first[0, 0] = 0.05
    script = script.but(extras={"old_values": script.values + first / 2})
    before, after = subject.weights(script), subject.weights(script.but(values=script.values + first))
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


def _misaligned(subject: Subject) -> Check | None:
    if not subject.has(Feature.RETURNS):
        return None
    script = subject.batch(1, 2, lengths=((5,),), probability=0.3)
    script = script.but(extras={"returns": script.values + 0.02})
    returns = script.extras["returns"].copy()
    returns[0, 2] -= 0.3
    before, after = subject.weights(script), subject.weights(script.but(extras={"returns": returns}))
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


def _named(subject: Subject) -> Check:
    returns = np.resize([1.0, 0.0], len(_ERRORS))
    script = _staged(subject, returns - _ERRORS, returns)
    errors, pulls = script.rewards - script.values[:, 0], _pulls(subject, script)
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
    exact = _staged(subject, returns, returns)
    if (size := float(np.abs(_pulls(subject, exact)).max() / np.abs(pulls).max())) < TOLERANCE:
        return Check(
            "pass", "it pulls values towards their returns, and rests there", figures={"loss": "other"}
        )
    return Check(
        "warn",
        "a value that equals its return still has a gradient",
        "Values reach the policy's loss through an advantage that is not detached, unless the returns are "
        "rescaled on purpose.",
        size,
        example("every value at its return", exact, subject.weights(exact), 0 * exact.values),
    )


@check("critic.clipping", "pulls a value back from outside the clip range")
def clipping(subject: Subject) -> Check:
    """A value that has moved away from its return must keep its gradient, to be pulled back."""
    subject = _critic(subject)
    subject.need(Feature.OLD_VALUES)
    sides = np.array([1.0, -1.0])

    def moved_by(distance: float) -> tuple[Script, Floats]:
        script = _staged(subject, sides * distance, 30 * sides, old=0.0)
        return script, _pulls(subject, script) * np.sign(script.rewards)

    if not (moved_by(0.0)[1] > 0).all():
        raise Skip("it does not pull values towards their returns")
    for distance in (0.15, 0.6, 3.0, 20.0):
        script, pulls = moved_by(-distance)
        if not (pulls > 0).all():
            unclipped = subject.weights(_staged(subject, -sides * distance, 30 * sides))
            shown = example(
                f"values {distance:g} from the old ones", script, subject.weights(script), unclipped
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


@check(
    "critic.beside-policy",
    "has a critic's gradient that ignores padding and micro-batches, as the policy's does",
)
def beside_policy(subject: Subject) -> Check:
    """The other checks see the policy's gradient. Where one loss trains both, the critic's needs them too."""
    critic = _critic(subject)
    if critic is subject:
        raise Skip("it trains no policy, so the other checks are of its critic")
    found = []
    for run, unless in _BESIDE.items():
        if unless in subject.declared.flags:
            continue
        with suppress(Skip):
            result = run(critic)
            found.append(replace(result, unless=result.unless or unless))
    worst = min(found, key=lambda check: STATUSES.index(check.status))
    if worst.status == "pass":
        return Check("pass", "the critic's gradient ignores masked slots, and how the batch is split")
    return replace(worst, summary=f"for the critic, {worst.summary}")
