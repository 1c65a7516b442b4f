"""Equal, nearly equal and missing rewards must give ordinary advantages, also in half precision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Skip, Status, example, gap, moved, percent
from rl4llm.audit.subject import POLICY_GRADIENTS, TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches, draws
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature

_BLOWN_UP = 30.0
"""Times an ordinary advantage. Normalising one outlier in a group of G gives at most about G."""
_REAL_GAP = 1e-4
"""Rewards closer than this take a continuous reward or rounding, which a user may not have."""
_FLOOR = 5e-4
"""Just above the 1e-4 that a variance plus 1e-8, the usual guard, gives the deviation."""
_AWKWARD = (0.35, 0.1, 0.7, 0.3, 0.9, 1 / 3)
"""Rewards whose mean rounds to something else."""


def _batch(subject: Subject, size: int, *rewards: tuple[float, ...]) -> Script:
    return subject.batch(len(rewards), size, lengths=((2,),), rewards=rewards, probability=0.3)


def _excess(subject: Subject, script: Script) -> tuple[float, np.ndarray]:
    """The largest weight, over the largest with ordinary rewards in the same batch."""
    ordinary = batches.with_rewards(script, np.resize([1.0, 0.0, 0.6, 0.2], script.rows))
    typical = np.abs(subject.weights(ordinary)).max()
    if not np.isfinite(typical) or typical == 0:
        raise Skip("it has no finite, non-zero gradient with ordinary rewards")
    weights = subject.weights(script)
    return float(np.abs(weights).max() / typical), weights


def _blown_up(subject: Subject, script: Script, what: str, cause: str) -> Check | None:
    excess, weights = _excess(subject, script)
    if excess < _BLOWN_UP:
        return None
    what += " in float32" * script.float32
    if np.isfinite(excess):
        summary = f"{what} give an advantage {excess:.3g} times the usual"
        return Check("fail", summary, cause, excess, example(what, script, weights))
    return Check("fail", f"{what} make the gradient NaN", cause, None, example(what, script, weights))


def _mild(finding: Check) -> Check:
    return replace(finding, status="assumes", unless=never("near-ties"))


def _precisions(subject: Subject, script: Script) -> Iterator[Script]:
    yield script
    if not subject.traits.float32 and subject.takes_float32:
        yield script.but(float32=True)


@check(
    "ties.equal-rewards",
    "gives ordinary advantages when all of a group's rewards tie",
    kinds=POLICY_GRADIENTS,
    needs=[(Feature.REWARDS, Feature.ADVANTAGES)],
)
def equal_rewards(subject: Subject) -> Check:
    cause = (
        "It divides by a standard deviation, mean or count that is 0 when all rewards tie. "
        "Add an epsilon, or give such groups an advantage of 0."
    )
    awkward = _batch(subject, 8, *((x,) for x in _AWKWARD))
    simple = [_batch(subject, 2, (1.0,)), _batch(subject, 2, (0.0,)), _batch(subject, 2, (1.0,), (1, 0))]
    for script in (*simple, *_precisions(subject, awkward)):
        if (finding := _blown_up(subject, script, "equal rewards", cause)) is not None:
            # An epsilon that suits float64 is a fault only if the rewards come in float32.
            return _mild(finding) if script.float32 and finding.size else finding
    subject.need(Feature.REWARDS)
    if not subject.weights(_batch(subject, 8, (1.0,), (0.5,))).any():
        script = list(_precisions(subject, awkward))[-1]
        excess, weights = _excess(subject, script)
        if excess > 0.05:
            return Check(
                "assumes",
                f"equal rewards such as 0.35 get up to {excess:.2g} of a usual advantage, not 0",
                "Their mean rounds to a slightly different number, and the epsilon is too small to "
                "keep that from being normalised up. Use 1e-6 or more in float32.",
                excess,
                example("equal rewards" + " in float32" * script.float32, script, weights),
                unless=never("near-ties"),
            )
    return Check("pass", "groups whose rewards all tie have finite, ordinary advantages")


@check(
    "ties.one-outlier",
    "gives ordinary advantages when all rewards but one tie",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
)
def one_outlier(subject: Subject) -> Check:
    cause = (
        "The spread that it divides by is that of the other rewards, or is lost to rounding as in "
        "E[r²] - E[r]², so it is nearly 0. Use the whole group's, from centred rewards."
    )
    size = subject.size(8)
    one = [(0.35,) * (size - 1) + (1.0,)]
    many = [(x,) * (size - 1) + (y,) for x in _AWKWARD for y in (0.0, x + 1e-4, x + 1e-6)]
    for rewards in (one, many):
        for script in _precisions(subject, _batch(subject, size, *rewards)):
            what = f"{size - 1} equal rewards and one other"
            if (finding := _blown_up(subject, script, what, cause)) is not None:
                return finding
    nearly = _batch(subject, size, (*(0.35,) * (size - 2), 0.35 + 1e-6, 1.0))
    if finding := _blown_up(subject, nearly, f"{size - 1} nearly equal rewards and one other", cause):
        return _mild(finding)
    return Check("pass", f"{size - 1} rewards of 0.35 and one other give ordinary advantages")


@check(
    "ties.any-gaps",
    "gives ordinary advantages to rewards from 1e-7 to 1 apart",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
)
def any_gaps(subject: Subject) -> Check:
    """Drawn rewards between 0 and 1, whose gaps range over seven orders of magnitude."""
    cause = (
        "It divides by a spread that is small when some rewards are close and that does not bound the "
        "numerator, as the other responses' deviation does not. Use the whole group's."
    )

    def blown_up(script: Script) -> Check | None:
        plain = batches.with_tables(script, script.tables["current"]).but(values=0 * script.values)
        in_range = script.rewards.min() >= 0 and script.rewards.max() <= 1
        # Exact ties, empty rows and groups of one have their own checks.
        if not in_range or not script.mask.any(1).all() or _smallest_gap(script) == 0:
            return None
        finding = _blown_up(subject, plain, f"rewards as close as {_smallest_gap(script):.1g}", cause)
        if finding is None or finding.size is None:
            return None
        return finding if _smallest_gap(script) > _REAL_GAP else _mild(finding)

    def fault(script: Script) -> Check | None:
        finding = blown_up(script)
        return finding if finding is not None and finding.status == "fail" else None

    scripts = draws.clustered(subject)
    found = draws.search(subject, fault, scripts) or draws.search(subject, blown_up, scripts)
    return found or Check("pass", "rewards from 1e-7 to 1 apart give ordinary advantages")


def _smallest_gap(script: Script) -> float:
    groups = (np.sort(script.rewards[script.group_ids == group]) for group in np.unique(script.group_ids))
    return float(min(np.diff(rewards).min() for rewards in groups))


@check(
    "ties.short-group",
    "gives ordinary advantages to a last group that is short",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS, Feature.SHORT_GROUP],
    about="uneven-groups",
)
def short_group(subject: Subject) -> Check:
    """A rollout that fails or is filtered out leaves code that is told a group size with too few rows."""
    cause = (
        "A loop over `rows // group_size` groups never reaches the last rows, so their mean and deviation "
        "stay 0 and the reward is divided by the epsilon alone. Group by id, or refuse such a batch."
    )
    shown = False
    for size, left in dict.fromkeys(
        (subject.size(n), min(left, subject.size(n) - 1)) for n, left in ((2, 1), (4, 3))
    ):
        whole = _batch(subject, size, (1.0, 0.0))
        script = batches.reordered(_batch(subject, size, (1.0, 0.0), (1.0, 0.0)), np.arange(size + left))
        try:
            typical, weights = np.abs(subject.weights(whole)).max(), subject.weights(script)
        except Crash:
            continue
        shown, what = True, f"a last group with {left} of its {size} responses"
        if typical > 0 and (excess := float(np.nanmax(np.abs(weights), initial=0) / typical)) > _BLOWN_UP:
            summary = f"{what} gets an advantage {excess:.3g} times the usual"
            return Check("fail", summary, cause, excess, example(what, script, weights))
    if not shown:
        raise Skip("it refuses a batch whose last group is short")
    return Check("pass", "a last group that is short gets ordinary advantages")


@check(
    "ties.lone-response",
    "still learns from groups of one",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
    about="lone-responses",
)
def lone_response(subject: Subject) -> Check:
    """With no peers there is no group baseline. Centring on the response itself leaves nothing to learn."""
    always = subject.traits.trained_group_size == 1
    if subject.traits.trainer and not always:
        raise Skip("it samples several responses to each prompt")
    if not always:
        subject.need(Feature.UNEVEN_GROUPS)
    script = batches.build(subject.traits, [[2], [2]], [[1.0], [0.0]], probability=0.3)
    try:
        weights = subject.signal(script)
    except Crash:
        raise Skip("it refuses a group of one") from None
    if np.isfinite(weights).all() and np.abs(weights).max() > 1e-9:
        return Check("pass", "prompts with one response each still give a gradient")
    result = "is 0" if np.isfinite(weights).all() else "is NaN"
    return Check(
        "fail" if always else "assumes",
        f"with one response to each prompt the gradient {result}",
        "A response is its own baseline, and one reward has no deviation. For a group of one, use the "
        "reward as it is or a baseline over the batch.",
        1.0,
        example("two prompts, one response each", script, weights),
    )


@check(
    "ties.missing-reward",
    "gives no advantage to a response whose reward is missing",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS, Feature.MISSING_REWARDS],
    about="missing-rewards",
)
def missing_reward(subject: Subject) -> Check:
    if subject.has(Feature.ADVANTAGES):
        raise Skip("its advantages are worked out elsewhere")
    full = _batch(subject, 4, (0.5, 1.0, 0.25, 0.75))
    script = full.but(rewards=np.where(np.arange(full.rows) == 0, np.nan, full.rewards))
    weights = subject.weights(script)
    if not np.isfinite(weights).all():
        return Check(
            "assumes",
            "a missing (NaN) reward makes the gradient NaN",
            "Nothing handles NaN. That matters if a reward function can fail or abstain.",
            example=example("the first reward is missing", script, weights),
        )
    side = np.nan_to_num(subject.weights(batches.without_signal(full)))
    weights, usual = weights - side, subject.weights(full) - side
    if not usual.any():
        raise Skip("it has no gradient with ordinary rewards")
    # A function that replaces NaN expects it. One that only compares rewards lets it through unawares,
    # and a trainer's user may never leave a reward out.
    nudged = full.but(rewards=full.rewards - 0.01 * (np.arange(full.rows) == 1))
    unaware = subject.traits.trainer or np.array_equal(subject.weights(nudged), subject.weights(full))
    status: Status = "assumes" if unaware else "fail"
    cause = "The missing reward is counted as 0. Leave it out of the group, with an advantage of 0."
    size = float(np.abs(weights[0]).max() / np.abs(usual).max())
    shown = example("the first reward is missing", script, weights)
    if size > TOLERANCE:
        summary = f"a response whose reward is missing gets {size:.3g} of a usual advantage"
        return Check(status, summary, cause, size, shown)

    def raised(plain: Script) -> np.ndarray:
        return subject.weights(plain.but(rewards=plain.rewards + 5)) - side

    size = gap(raised(script), weights)
    if size > TOLERANCE >= gap(raised(full), usual):
        summary = "a missing reward still enters the baseline of the rest of its group"
        return Check(status, summary, cause, size, shown)
    return Check("pass", "a response whose reward is missing gets no advantage")


_ROUNDING = 0.05
"""bfloat16 rounds each number by up to 0.4%, and a loss takes a dozen steps."""


@check("precision.rounding", "moves by at most 5% in half precision")
def rounding(subject: Subject) -> Check:
    if not subject.traits.half:
        raise Skip("it does not compute in half precision")
    short = subject.batch(rewards=((1.0, 0.0, 0.25, 0.0), (0.0, 1.0, 1.0, 0.5)))
    staged = {
        "on policy": short,
        "on responses of some hundred tokens": subject.batch(1, 2, lengths=((700, 400),)),
    }
    if subject.has(Feature.OLD, Feature.SAMPLER):
        staged["with slightly stale samples"] = batches.with_ratios(short, batches.noise(short, 0.02, 2))
    worst = 0.0
    for what, script in staged.items():
        exact, expected = subject.gradient(script)
        if not np.isfinite(exact).all() or not exact.any():
            continue
        rounded, got = subject.gradient(script.but(half=True))
        worst = max(worst, size := gap(rounded, exact))
        if size > _ROUNDING:
            cause = (
                "A long sum, a count, or a ratio that is compared with a narrow clip range is kept in half "
                "precision. Cast the log-probabilities to float32 first."
            )
            shown = example(what, script, got, expected)
            return Check("warn", f"in half precision, {what}, the gradient {moved(size)}", cause, size, shown)
    return Check("pass", f"half precision moves the gradient by {percent(worst)} at most", size=worst)


@check(
    "ties.variance-floor",
    "normalises a nearly tied group as it does any other, down to a deviation of 0.0005",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
    weights=True,
)
def variance_floor(subject: Subject) -> Check:
    """An epsilon under the root acts as its own square root. One added to σ fades more slowly as σ grows."""

    def staged(deviation: float) -> Script:
        return _batch(subject, 4, (2 * deviation, 0.0), (0.0, 2 * deviation))

    def push(deviation: float) -> float:
        return float(np.abs(subject.signal(staged(deviation))).sum())

    full = push(50.0)
    if not (0 < full < np.inf and push(0.5) > 0.5 * full):
        raise Skip("it does not divide by the rewards' deviation")
    if (
        not 0 < (share := push(1e-6) / full) < 1e-6 / _FLOOR
        or push(3 * (floor := 1e-6 / share)) < 0.85 * full
    ):
        return Check("pass", "no floor under the variance shrinks nearly tied groups")
    script = staged(floor / 10)
    weights, share = subject.signal(script), push(floor / 10) / full
    return Check(
        "warn",
        f"its deviation has a floor of about {floor:.1g}: rewards {floor / 5:.1g} apart get {share:.2g} of "
        "their advantage",
        f"An epsilon of {floor**2:.1g} bounds the variance, or is added under the root, so it acts as its "
        "square root. Add it to the deviation instead, unless such groups are meant to be damped.",
        1 - share,
        example("nearly tied groups", script, weights, weights / share),
        {"floor": float(f"{floor:.2g}")},
    )


@check(
    "precision.rewards",
    "works out advantages in float32, also from rewards in half precision",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
)
def rewards_in_half(subject: Subject) -> Check:
    """The rewards are one step of the format apart, so they are exact and only their mean is rounded."""
    if not subject.traits.half:
        raise Skip("it does not compute in half precision")
    size = subject.size()
    for step in (2.0**-7, 2.0**-10)[: 1 + (subject.declared.precision == "float16")]:
        script = _batch(subject, size, (1.0,) * (size - 1) + (1 + step,))
        usual = _batch(subject, size, (0.0,) * (size - 1) + (1.0,))
        exact, rounded, typical = (subject.weights(x) for x in (script, script.but(half=True), usual))
        error = gap(rounded, exact)
        if np.linalg.norm(rounded - exact) > _ROUNDING * np.linalg.norm(typical) > 0:
            return Check(
                "fail",
                f"in half precision, with rewards of 1 and {1 + step}, the gradient {moved(error)}",
                "The rewards' mean is rounded to half precision, and dividing by their deviation blows the "
                "error up. Cast the rewards to float32 before any statistic is taken.",
                error,
                example("rewards that half precision holds exactly", script, rounded, exact),
            )
    return Check("pass", "half precision does not reach its advantages")
