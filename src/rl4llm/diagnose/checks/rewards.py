"""Findings about the training reward and its components."""

from collections.abc import Iterator

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose import falls
from rl4llm.diagnose.checks.base import (
    CannotCheckError,
    Found,
    Logged,
    check,
    high_stretch,
    planted,
    too_noisy,
)
from rl4llm.diagnose.columns import PART, PART_STD
from rl4llm.diagnose.noise import windowed
from rl4llm.diagnose.results import Curve
from rl4llm.diagnose.trend import change, ramp
from rl4llm.report.document import figure
from rl4llm.teaching import named_for_correctness

_TIED_SHARE = 0.7
_ALPHA = 0.01
# A fall that noise would make this often is neither found nor ruled out.
_DOUBTFUL = 0.5
_FEWEST_UNTIED_GROUPS = 20


def _subject(name: str) -> str:
    return "The reward" if name == "reward" else f"The reward {name.removeprefix(PART)}"


@check(
    "collapse",
    10,
    causes=(
        "one large update, which the gradient's norm or the KL would show at the same step",
        "the policy gave up one reward for another, or its answers no longer parse",
        "the data, the reward code or a service that it calls changed",
    ),
    advice="Read responses from just before and after step STEP. If the data and the reward code did not "
    "change there, resume from before it with a lower learning rate or a KL term (beta in TRL, use_kl_loss "
    "in verl).",
)
def collapse(logged: Logged) -> Iterator[Found]:
    """For four or more steps the reward or a component loses 30% of its level, or half of a large gain.

    The fall must be beyond what the curve's own noise would do anywhere in the run, and far beyond if it
    keeps half. It may recover. A steady fall of the total is a verdict and not a collapse; a component that
    steadily loses half is one.
    """
    total = logged.named("reward").get("reward")
    parts = {
        name: curve
        for name, curve in logged.named(PART).items()
        if len(curve) >= falls.FEWEST and np.ptp(curve.values) and not (total and curve.equals(total))
    }
    watched = parts if parts and not total else {"reward": logged.need("reward", falls.FEWEST), **parts}
    for name, curve in watched.items():
        for fall in (
            falls.collapses(curve.values) if name == "reward" else _part_falls(curve, total, len(parts))
        ):
            yield _collapsed(name, curve, fall, total)
    for name, curve in watched.items():
        _rule_out(name, curve.values, vital=name == "reward" or named_for_correctness(name))
    logged.need_to_the_end(next(iter(watched)))


def _part_falls(part: Curve, total: Curve | None, parts: int) -> list[falls.Fall]:
    """No verdict watches a component, so a steady fall counts. A penalty's must be felt in the total."""
    found = falls.collapses(part.values, _ALPHA / parts, steady=True)
    moved = change(part.values)
    if not found and moved.end < moved.start / 2 and moved.error.tail(-moved.size) < _ALPHA / 2 / parts:
        found = [falls.Fall(0, max(ramp(part.values).first, 1), len(part), moved.start, moved.end)]
    felt = 0.1 * np.abs(total.values).mean() if total else 0.0
    return [fall for fall in found if fall.high - fall.low >= felt or fall.low >= 0]


def _collapsed(name: str, curve: Curve, fall: falls.Fall, total: Curve | None) -> Found:
    evidence, last = f"{_subject(name)} falls from {figure(fall.high)} to {figure(fall.low)}", fall.stop - 1
    if (recovery := fall.recovery(curve.values)) is not None:
        evidence += f", and recovers to {figure(recovery)} after step {curve.steps[last]}."
    else:
        evidence, last = f"{evidence}, and does not recover.", len(curve) - 1
    if name != "reward" and total:
        before, during = (
            total.at(curve.steps[each]).mean()
            for each in (slice(fall.reference, fall.start), slice(fall.start, fall.stop))
        )
        evidence += f" The total goes from {figure(before)} to {figure(during)}."
    return Found(curve.steps[fall.start], curve.steps[last], name, evidence)


def _rule_out(name: str, values: Array, *, vital: bool) -> None:
    """Raise unless a collapse would have shown, and nothing like one is there."""
    words = _subject(name).replace("The", "the", 1)
    for fall in falls.collapses(values, _DOUBTFUL):
        if fall.high - fall.low >= abs(fall.high) / 2:
            raise CannotCheckError(
                f"{words} dips from {figure(fall.high)} to {figure(fall.low)} for {fall.stop - fall.start} "
                "logged steps, which its noise could also do (log means over more responses)"
            )
    if not vital:
        return
    level = values[-23:-3].mean()
    if values[-1] < min(level - abs(level) / 2, values[:-3][-50:].min(), level - 5 * values[-23:-3].std()):
        raise CannotCheckError(
            f"{words} drops to {figure(values[-1])} at the very end, too late to tell from a stray step (run "
            "longer)"
        )
    # A reward that can be negative is made to lose all of its size.
    floor = 0.0 if values.min() >= 0 else min(values.min(), values.mean() - np.abs(values).mean())
    if not np.ptp(values) and values[0] <= 0:
        raise CannotCheckError(f"{words} never leaves {values[0]:.4g}, so it has nothing to lose")
    if not falls.collapses(planted(values, 0.1, floor), steady=True):
        raise too_noisy(words, "a fall to a tenth")


@check(
    "constant-reward",
    20,
    causes=(
        "the reward's parsing never matches what the policy writes",
        "the policy never does what it pays for",
    ),
    advice="Call it on a few logged responses. If it should have paid, mend its parsing; if not, the policy "
    "needs easier prompts, partial credit or examples of the format.",
)
def constant_reward(logged: Logged) -> Iterator[Found]:
    """A reward function, or the total, has one value on every step, or the total has on the last 20 or more.

    Four steps in five will do, with the rest within 2%. Not if it still differs within steps, as a rank does.
    """
    rewards = {name: curve for name, curve in logged.named(PART).items() if len(curve) >= 5}
    if not rewards or len(logged.named("reward").get("reward", ())) >= 5:
        rewards["reward"] = logged.need("reward", 5)
    found = [each for name, curve in rewards.items() if (each := _constant(logged, name, curve))]
    # The total of constant parts says nothing more.
    yield from [each for each in found if each.figure != "reward"] or found
    if "reward" in rewards and not any(each.figure == "reward" for each in found):
        yield from _goes_constant(logged, rewards["reward"])


def _constant(logged: Logged, name: str, curve: Curve) -> Found | None:
    usual = float(np.median(curve.values))
    same = np.isclose(curve.values, usual, rtol=1e-6, atol=0)
    if same.mean() < 0.8 or np.abs(curve.values - usual).max() > 0.02 * abs(usual):
        return None
    if _differs_within_steps(logged, name, curve.where(same)):
        return None
    evidence = f"{_subject(name)} is {usual:.4g} on all {len(curve):,} logged steps"
    if not same.all():
        exactly = f"{same.sum():,} of {len(curve):,} logged steps"
        evidence = f"{_subject(name)} is about {usual:.4g} throughout, and exactly that on {exactly}"
    found = Found(curve.steps[0], curve.steps[-1], name, f"{evidence}, so it ranks no response.")
    if usual <= 0:
        return found
    return found._replace(
        causes=("every response deserves it, which is harmless", "it pays whatever the response is"),
        advice="Call it on a response that should fail.",
    )


def _differs_within_steps(logged: Logged, name: str, constant: Curve) -> bool:
    """A reward that is a rank or is normalised has a constant mean, and still tells responses apart."""
    spread = logged.curves.get("reward_std" if name == "reward" else PART_STD + name.removeprefix(PART))
    if spread is not None:
        return bool((spread.values[np.isin(spread.steps, constant.steps)] > 1e-5).mean() > 0.5)
    tied = all_tied(logged) if name == "reward" else None
    return tied is not None and bool(tied.values[np.isin(tied.steps, constant.steps)].mean() < 0.5)


def _goes_constant(logged: Logged, reward: Curve) -> Iterator[Found]:
    """The last 20 steps or more are all alike, which is far longer than any such stretch before."""
    changes = np.flatnonzero(np.diff(reward.values)) + 1
    stretches = np.diff([0, *changes, len(reward)])
    if len(changes) and stretches[-1] >= max(20, 5 * stretches[:-1].max()):
        tail = reward.where(slice(changes[-1], None))
        if not _differs_within_steps(logged, "reward", tail):
            yield Found(
                tail.steps[0],
                tail.steps[-1],
                "reward",
                f"The reward is {tail.values[0]:.4g} on each of the last {len(tail):,} logged steps.",
                "Read a few responses from after step STEP, and call the reward on one that should score "
                "otherwise.",
                ("the prompts are solved", "the policy gives one answer to everything", "the reward broke"),
            )


@check(
    "no-signal",
    30,
    causes=(
        "prompts that are too hard or already solved",
        "responses that are all alike, if entropy is near zero",
    ),
    advice="Drop the prompts that are always or never solved: `--out FOLDER` lists them if responses were "
    "logged. Or add partial credit, or raise num_generations (TRL) or rollout.n (verl).",
)
def no_signal(logged: Logged) -> Iterator[Found]:
    """Over a stretch, 70% of groups or more give no gradient, and clearly more than half.

    It goes by means, not medians: with one group a step, a step's share is 0 or 1.
    """
    bound = (
        None
        if "no_signal_share" in logged.curves
        else logged.named("tied_at_least").get("tied_at_least") or all_tied(logged)
    )
    stretch = _mostly_tied(bound.values) if bound else None
    tied = bound if bound and stretch else logged.need("no_signal_share", 1)
    if stretch := stretch or _mostly_tied(tied.values):
        inside = tied.where(stretch)
        share = f"{'At least ' * (tied is bound)}{inside.values.mean():.0%}"
        shown = next(
            name
            for name in ("no_signal_share", "tied_at_least", "reward", *logged.curves)
            if name in logged.curves
        )
        yield Found(
            inside.steps[0],
            inside.steps[-1],
            shown,
            f"{share} of groups give all their responses one reward, and so teach nothing.",
        )
    elif len(tied) < 3 or tied.values[-max(10, len(tied) // 3) :].mean() >= _TIED_SHARE:
        raise CannotCheckError(
            f"{tied.values[-max(10, len(tied) // 3) :].mean():.0%} of the latest groups tie, but in too few "
            "steps to judge (run longer)"
        )
    else:
        logged.need_to_the_end("no_signal_share")


def _mostly_tied(shares: Array) -> slice | None:
    """Where a window's mean is at least 70%, and above a half by three standard errors."""
    if len(shares) < 3:
        # A share of exactly 1 may be that of a single group.
        return slice(0, len(shares)) if 0.85 <= shares.mean() < 1 else None
    for width in sorted(
        {min(max(10, len(shares) // 10), len(shares)), max(len(shares) // 3, 3), len(shares)}
    ):
        if width < min(10, len(shares)):
            continue
        means = windowed(shares, width)
        errors = np.maximum(np.sqrt(np.maximum(windowed(shares**2, width) - means**2, 0)), shares.std())
        flagged = (means >= _TIED_SHARE) & (means - 3 * errors / np.sqrt(width) > 0.5)
        if flagged.any():
            return high_stretch(shares, flagged, 0.6)
    return None


def all_tied(logged: Logged) -> Curve | None:
    """1 on the steps on which every group ties: a lower bound of the share of tied groups."""
    curves = logged.curves
    if "no_signal_share" in curves:
        share = curves["no_signal_share"].finite()
        return Curve(share.steps, 1.0 * (share.values == 1))
    if "reward_std" in curves:
        spread = curves["reward_std"].finite()
        return Curve(spread.steps, 1.0 * (spread.values == 0))
    if "reward_max" in curves and "reward_min" in curves:
        highest, lowest = curves["reward_max"], curves["reward_min"]
        steps, one, other = np.intersect1d(highest.steps, lowest.steps, return_indices=True)
        return Curve(steps, 1.0 * (highest.values[one] == lowest.values[other]))
    return None


@check(
    "minor-reward",
    35,
    causes=(
        "the main reward is the same for a whole group, being rarely earned or always, so any other decides",
        "dividing by the group's spread gives a small reward a full-sized advantage",
        "the minor reward's weight is too large",
    ),
    advice="Pay the minor reward only for right answers, or drop it once it is learned. A lower weight "
    "helps only "
    "without the division: scale_rewards=none (TRL), norm_adv_by_std_in_grpo=False (verl). Use prompts that "
    "are solved sometimes; `rl4llm plan` tries other weights before a run.",
)
def minor_reward(logged: Logged) -> Iterator[Found]:
    """Minor rewards give clearly more than half of the advantages, over the run or a third of it.

    All are minor but the main reward: the one named for correctness, or else the one that can pay most.
    """
    taught = logged.groups.teaching if logged.groups else None
    if taught is None or len(taught.rewards) < 2:
        raise CannotCheckError(
            "needs each response's rewards, two or more (log_completions in TRL; in verl, "
            "trainer.rollout_data_dir with the parts as extra fields of the reward)"
        )
    if taught.main is None:
        names = " or ".join(each.name for each in taught.rewards)
        raise CannotCheckError(f"the main reward could be {names} (say which with `--column main=NAME`)")
    shares = (
        logged.curves["minor_share"] if "minor_share" in logged.curves else Curve(np.zeros(0), np.zeros(0))
    )
    untied = taught.groups * (1 - taught.no_signal)
    if taught.minor_share is None or untied < _FEWEST_UNTIED_GROUPS:
        raise CannotCheckError(f"needs {_FEWEST_UNTIED_GROUPS} untied groups (log more steps)")
    minor = max(
        (each for each in taught.rewards if each.name != taught.main), key=lambda each: each.share or 0
    )
    main = next(each for each in taught.rewards if each.name == taught.main)
    # A group's own share is near 0 or 1, so its standard deviation is at most about a half.
    if taught.minor_share - 1 / np.sqrt(untied) > 0.5:
        evidence = (
            f"The reward {minor.name} gives {minor.share:.0%} of the advantages and {main.name} "
            f"{main.share:.0%}. In {minor.alone:.0%} of groups it is the only reward that differs."
        )
        yield Found(shares.steps[0], shares.steps[-1], "minor_share", evidence)
        return
    width = max(len(shares) // 3, 1)
    flagged = windowed(shares.values, width) - 1.5 / np.sqrt(untied * width / len(shares)) > 0.5
    if flagged.any():
        inside = shares.where(high_stretch(shares.values, flagged, 0.5))
        evidence = (
            f"Rewards other than {main.name} give {inside.values.mean():.0%} of the advantages, above all "
            f"{minor.name}."
        )
        yield Found(inside.steps[0], inside.steps[-1], "minor_share", evidence)
    elif taught.minor_share > 0.5:
        raise CannotCheckError(
            f"rewards other than {main.name} give {taught.minor_share:.0%} of the advantages, in too few "
            "groups to say that it is most (log more steps)"
        )
