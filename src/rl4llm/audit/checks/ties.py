"""Equal, nearly equal and missing rewards must give finite advantages of an ordinary size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, Crash, batches, draws
from rl4llm.audit.bench.declared import never
from rl4llm.audit.results.findings import Check, Skip, Status, example, gap
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature

KIND = "ties and gaps"
_BLOWN_UP = 30.0
"""Times an ordinary advantage. Normalising one outlier in a group of G gives at most about G."""
_REAL_GAP = 1e-4
"""Rewards closer than this take a continuous reward or rounding, which a user may not have."""
_AWKWARD = (0.35, 0.1, 0.7, 0.3, 0.9, 1 / 3)
"""Rewards whose mean rounds to something else."""


def _batch(bench: Bench, size: int, *rewards: tuple[float, ...]) -> Script:
    return bench.batch(len(rewards), size, lengths=((2,),), rewards=rewards, probability=0.3)


def _excess(bench: Bench, script: Script) -> tuple[float, np.ndarray]:
    """The largest weight, over the largest with ordinary rewards in the same batch."""
    ordinary = batches.with_rewards(script, np.resize([1.0, 0.0, 0.6, 0.2], script.rows))
    typical = np.abs(bench.weights(ordinary)).max()
    if not np.isfinite(typical) or typical == 0:
        raise Skip("it has no finite, non-zero gradient with ordinary rewards")
    weights = bench.weights(script)
    return float(np.abs(weights).max() / typical), weights


def _blown_up(bench: Bench, script: Script, what: str, cause: str) -> Check | None:
    excess, weights = _excess(bench, script)
    if excess < _BLOWN_UP:
        return None
    what += " in float32" * script.float32
    if np.isfinite(excess):
        summary = f"{what} give an advantage {excess:.3g} times the usual"
        return Check("fail", summary, cause, excess, example(what, script, weights))
    return Check("fail", f"{what} make the gradient NaN", cause, None, example(what, script, weights))


def _mild(finding: Check) -> Check:
    return replace(finding, status="warn", unless=never("near-ties"))


def _precisions(bench: Bench, script: Script) -> Iterator[Script]:
    yield script
    if not bench.traits.float32 and bench.takes_float32:
        yield script.but(float32=True)


def equal_rewards(bench: Bench) -> Check:
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS, Feature.ADVANTAGES)
    cause = (
        "It divides by a standard deviation, mean or count that is 0 when all rewards tie. "
        "Add an epsilon, or give such groups an advantage of 0."
    )
    awkward = _batch(bench, 8, *((x,) for x in _AWKWARD))
    simple = [_batch(bench, 2, (1.0,)), _batch(bench, 2, (0.0,)), _batch(bench, 2, (1.0,), (1, 0))]
    for script in (*simple, *_precisions(bench, awkward)):
        if (finding := _blown_up(bench, script, "equal rewards", cause)) is not None:
            # An epsilon that suits float64 is a fault only if the rewards come in float32.
            return _mild(finding) if script.float32 and finding.size else finding
    bench.need(Feature.REWARDS)
    if not bench.weights(_batch(bench, 8, (1.0,), (0.5,))).any():
        script = list(_precisions(bench, awkward))[-1]
        excess, weights = _excess(bench, script)
        if excess > 0.05:
            return Check(
                "warn",
                f"equal rewards such as 0.35 get up to {excess:.2g} of a usual advantage, not 0",
                "Their mean rounds to a slightly different number, and the epsilon is too small to "
                "keep that from being normalised up. Use 1e-6 or more in float32.",
                excess,
                example("equal rewards" + " in float32" * script.float32, script, weights),
                unless=never("near-ties"),
            )
    return Check("pass", "groups whose rewards all tie have finite, ordinary advantages")


def one_outlier(bench: Bench) -> Check:
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    cause = (
        "The spread that it divides by is that of the other rewards, or is lost to rounding as in "
        "E[r²] - E[r]², so it is nearly 0. Use the whole group's, from centred rewards."
    )
    size = bench.size(8)
    one = [(0.35,) * (size - 1) + (1.0,)]
    many = [(x,) * (size - 1) + (y,) for x in _AWKWARD for y in (0.0, x + 1e-4, x + 1e-6)]
    for rewards in (one, many):
        for script in _precisions(bench, _batch(bench, size, *rewards)):
            what = f"{size - 1} equal rewards and one other"
            if (finding := _blown_up(bench, script, what, cause)) is not None:
                return finding
    nearly = _batch(bench, size, (*(0.35,) * (size - 2), 0.35 + 1e-6, 1.0))
    if finding := _blown_up(bench, nearly, f"{size - 1} nearly equal rewards and one other", cause):
        return _mild(finding)
    return Check("pass", f"{size - 1} rewards of 0.35 and one other give ordinary advantages")


def any_gaps(bench: Bench) -> Check:
    """Drawn rewards between 0 and 1, whose gaps range over seven orders of magnitude."""
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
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
        finding = _blown_up(bench, plain, f"rewards as close as {_smallest_gap(script):.1g}", cause)
        if finding is None or finding.size is None:
            return None
        return finding if _smallest_gap(script) > _REAL_GAP else _mild(finding)

    def fault(script: Script) -> Check | None:
        finding = blown_up(script)
        return finding if finding is not None and finding.status == "fail" else None

    scripts = draws.clustered(bench)
    found = draws.search(bench, fault, scripts) or draws.search(bench, blown_up, scripts)
    return found or Check("pass", "rewards from 1e-7 to 1 apart give ordinary advantages")


def _smallest_gap(script: Script) -> float:
    groups = (np.sort(script.rewards[script.group_ids == group]) for group in np.unique(script.group_ids))
    return float(min(np.diff(rewards).min() for rewards in groups))


def short_group(bench: Bench) -> Check:
    """A rollout that fails or is filtered out leaves code that is told a group size with too few rows."""
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    bench.need(Feature.SHORT_GROUP)
    cause = (
        "A loop over `rows // group_size` groups never reaches the last rows, so their mean and deviation "
        "stay 0 and the reward is divided by the epsilon alone. Group by id, or refuse such a batch."
    )
    shown = False
    for size, left in dict.fromkeys(
        (bench.size(n), min(left, bench.size(n) - 1)) for n, left in ((2, 1), (4, 3))
    ):
        whole = _batch(bench, size, (1.0, 0.0))
        script = batches.reordered(_batch(bench, size, (1.0, 0.0), (1.0, 0.0)), np.arange(size + left))
        try:
            typical, weights = np.abs(bench.weights(whole)).max(), bench.weights(script)
        except Crash:
            continue
        shown, what = True, f"a last group with {left} of its {size} responses"
        if typical > 0 and (excess := float(np.nanmax(np.abs(weights), initial=0) / typical)) > _BLOWN_UP:
            summary = f"{what} gets an advantage {excess:.3g} times the usual"
            return Check("fail", summary, cause, excess, example(what, script, weights))
    if not shown:
        raise Skip("it refuses a batch whose last group is short")
    return Check("pass", "a last group that is short gets ordinary advantages")


def lone_response(bench: Bench) -> Check:
    """With no peers there is no group baseline. Centring on the response itself leaves nothing to learn."""
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    always = bench.traits.trained_group_size == 1
    if bench.traits.trainer and not always:
        raise Skip("it samples several responses to each prompt")
    if not always:
        bench.need(Feature.UNEVEN_GROUPS)
    script = batches.build(bench.traits, [[2], [2]], [[1.0], [0.0]], probability=0.3)
    try:
        weights = bench.signal(script)
    except Crash:
        raise Skip("it refuses a group of one") from None
    if np.isfinite(weights).all() and np.abs(weights).max() > 1e-9:
        return Check("pass", "prompts with one response each still give a gradient")
    result = "is 0" if np.isfinite(weights).all() else "is NaN"
    return Check(
        "fail" if always else "warn",
        f"with one response to each prompt the gradient {result}",
        "A response is its own baseline, and one reward has no deviation. For a group of one, use the "
        "reward as it is or a baseline over the batch.",
        1.0,
        example("two prompts, one response each", script, weights),
    )


def missing_reward(bench: Bench) -> Check:
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    bench.need(Feature.MISSING_REWARDS)
    if bench.has(Feature.ADVANTAGES):
        raise Skip("its advantages are worked out elsewhere")
    full = _batch(bench, 4, (0.5, 1.0, 0.25, 0.75))
    script = full.but(rewards=np.where(np.arange(full.rows) == 0, np.nan, full.rewards))
    weights = bench.weights(script)
    if not np.isfinite(weights).all():
        return Check(
            "warn",
            "a missing (NaN) reward makes the gradient NaN",
            "Nothing handles NaN. That matters if a reward function can fail or abstain.",
            example=example("the first reward is missing", script, weights),
        )
    side = np.nan_to_num(bench.weights(batches.without_signal(full)))
    weights, usual = weights - side, bench.weights(full) - side
    if not usual.any():
        raise Skip("it has no gradient with ordinary rewards")
    # A function that replaces NaN expects it. One that only compares rewards lets it through unawares,
    # and a trainer's user may never leave a reward out.
    nudged = full.but(rewards=full.rewards - 0.01 * (np.arange(full.rows) == 1))
    unaware = bench.traits.trainer or np.array_equal(bench.weights(nudged), bench.weights(full))
    status: Status = "warn" if unaware else "fail"
    cause = "The missing reward is counted as 0. Leave it out of the group, with an advantage of 0."
    size = float(np.abs(weights[0]).max() / np.abs(usual).max())
    shown = example("the first reward is missing", script, weights)
    if size > TOLERANCE:
        summary = f"a response whose reward is missing gets {size:.3g} of a usual advantage"
        return Check(status, summary, cause, size, shown)

    def raised(plain: Script) -> np.ndarray:
        return bench.weights(plain.but(rewards=plain.rewards + 5)) - side

    size = gap(raised(script), weights)
    if size > TOLERANCE >= gap(raised(full), usual):
        summary = "a missing reward still enters the baseline of the rest of its group"
        return Check(status, summary, cause, size, shown)
    return Check("pass", "a response whose reward is missing gets no advantage")


CHECKS = {
    "ties.equal-rewards": equal_rewards,
    "ties.one-outlier": one_outlier,
    "ties.missing-reward": missing_reward,
    "ties.any-gaps": any_gaps,
    "ties.short-group": short_group,
    "ties.lone-response": lone_response,
}
