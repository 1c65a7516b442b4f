"""A run's groups of rewards: what they teach, their advantages' formula, and their prompts' pass rates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.advantages import name_formula, standardised
from rl4llm.diagnose.noise import binned
from rl4llm.diagnose.pass_rates import EASY, HARD, RATES, Spread
from rl4llm.diagnose.responses import PROMPT_CHARACTERS, Responses
from rl4llm.diagnose.results import Advantages, Configuration, Curve, Groups, NotChecked, PassRates
from rl4llm.diagnose.table import RunLog, means_by_step
from rl4llm.teaching import Solved, Teaching, named_for_correctness, passes, solved, teaching, without_signal

ESTIMATORS = ("rloo", "grpo", "maxrl")
LARGEST_GROUP = 512
FEWEST_GROUPS = 20
# Pass rates move as the policy learns, so they are taken from the latest groups.
LATEST_GROUPS = 5000
_COMPARED_RESPONSES = 500_000
_EACH_STANDARDISED = ", where r sums the rewards each standardised within its group"


def describe_groups(
    log: RunLog, sizes: Sequence[int] | None, estimators: Sequence[str]
) -> tuple[Groups | None, list[NotChecked]]:
    """The groups' figures, and why any is missing. Their curves and notes are added to `log`."""
    responses = log.responses
    if responses is None or responses.usual_size < 2:
        reason = "no groups of rewards (TRL's log_completions and verl's rollout_data_dir write them)"
        if responses is not None:
            reason = "most prompts have one response, so there are no groups"
        return None, [NotChecked(name, reason) for name in ("pass-rates", "advantages")]
    advantages, masked = _advantages(responses), _masked(log, responses)
    taught = _teaching(log, responses, advantages, masked)
    steps = responses.steps[responses.grouped]
    silent = without_signal(responses.padded(responses.rewards), masked)
    shares, logged = means_by_step(steps, 1.0 * silent), log.curves.get("no_signal_share", ())
    if len(shares) > len(logged) or masked is not None:
        log.curves["no_signal_share"] = shares
        log.columns.pop("no_signal_share", None)
    rates, prompts = _pass_rates(responses, sizes, estimators), _prompts(responses, taught)
    missing = [each for each in (rates, prompts) if isinstance(each, NotChecked)]
    if advantages is None or advantages.status == "undecided":
        missing.append(NotChecked("advantages", "every group is tied" if advantages else "none are logged"))
    groups = Groups(
        len(silent),
        responses.usual_size,
        float(silent.mean()),
        None if isinstance(rates, NotChecked) else rates,
        advantages,
        responses.examples,
        taught,
        None if isinstance(prompts, NotChecked) else prompts,
    )
    return groups, missing


def _masked(log: RunLog, responses: Responses) -> Array | None:
    """(group, member), true where the trainer gives no gradient. A note says when that cannot be known."""
    masks = log.configuration.get("mask_truncated_completions") if log.configuration else None
    share = log.curves["truncated"].finite().values if "truncated" in log.curves else np.zeros(0)
    if masks and responses.truncated is not None:
        return responses.padded(responses.truncated) == 1
    if masks and (share.any() or not len(share)):
        amount = f" ({share.mean():.0%} of all)" if len(share) else ""
        log.note(
            f"The trainer masks truncated responses{amount}, but the completions do not say which they are. "
            "They count here as if they taught, so the probe and `plan` can find more groups without signal. "
            "An extra column `truncated` settles it."
        )
    elif log.configuration is None and len(share) and share.mean() >= 0.05:
        log.note(
            f"{share.mean():.0%} of responses are truncated, and the files do not say whether the trainer "
            "masks them. They count here as if it does not. If it does, the probe and `plan` find more "
            "groups without signal."
        )
    return None


def _teaching(
    log: RunLog, responses: Responses, advantages: Advantages | None, masked: Array | None
) -> Teaching:
    """With the trainer's advantages. If the files do not say, they are divided by the group's spread."""
    parts = {name: responses.padded(part) for name, part in responses.parts.items()}
    parts = parts or {"reward": responses.padded(responses.rewards)}
    formula = advantages.formula if advantages else None
    scaled = "/(group" in formula or "/group" in formula if formula else _scales_groups(log.configuration)
    found = teaching(parts, responses.weights, masked=masked, scaled=scaled)
    main = responses.main or found.main
    if formula and formula.endswith(_EACH_STANDARDISED):
        parts = {name: standardised(part) for name, part in parts.items()}
        shares = teaching(parts, responses.weights, masked=masked).rewards
        found = replace(
            found,
            rewards=tuple(replace(a, share=b.share) for a, b in zip(found.rewards, shares, strict=True)),
        )

    def minor_share(groups: Array) -> float:
        own = {name: part[groups] for name, part in parts.items()}
        taught = teaching(
            own, responses.weights, masked=None if masked is None else masked[groups], scaled=scaled
        )
        share = replace(taught, main=main).minor_share
        return np.nan if share is None else share

    if main and len(parts) > 1:
        steps = responses.steps[responses.grouped]
        starts = np.searchsorted(steps, (distinct := np.unique(steps))[binned(distinct, 200)[1][:-1]])
        by_step = [minor_share(groups) for groups in np.split(np.arange(len(steps)), starts[1:])]
        if curve := Curve(steps[starts], np.array(by_step)).finite():
            log.curves["minor_share"] = curve
    return replace(found, main=main)


def _scales_groups(options: Configuration | None) -> bool:
    """Whether the trainer is set to divide by a group's spread, as TRL and verl's GRPO are by default."""
    if options is None:
        return True
    trl = (
        options.get("scale_rewards") not in ("none", "batch", False)
        and options.get("normalize_advantages") is None
    )
    verl = options.get("algorithm.norm_adv_by_std_in_grpo") is not False
    return trl and verl and options.get("algorithm.adv_estimator") in (None, "grpo")


def _prompts(responses: Responses, taught: Teaching) -> Solved | NotChecked:
    if responses.prompts is None or responses.prompt_of is None:
        return NotChecked(
            "prompts", f"the prompts hold over {PROMPT_CHARACTERS:,} characters (give fewer steps' files)"
        )
    passed = passes(responses.padded(responses.parts.get(taught.main or "", responses.rewards)))
    if passed is None:
        return NotChecked("prompts", "the rewards do not divide into passing and failing")
    return solved(responses.prompts, passed[0], responses.prompt_of[responses.grouped])


def _pass_rates(
    responses: Responses, sizes: Sequence[int] | None, estimators: Sequence[str]
) -> PassRates | NotChecked:
    size = responses.usual_size
    if size > LARGEST_GROUP:
        return NotChecked("pass-rates", f"the groups have over {LARGEST_GROUP} responses")
    passing = _passing(responses)
    if passing is None:
        return NotChecked("pass-rates", "the rewards do not divide into passing and failing")
    words, scores, binary = passing
    table, steps = responses.of_usual_size(scores), responses.steps[responses.sizes == size]
    kept = ~np.isnan(table).any(1) & (steps >= steps[-LATEST_GROUPS:][0])
    if kept.sum() < FEWEST_GROUPS:
        return NotChecked("pass-rates", f"fewer than {FEWEST_GROUPS} whole groups")
    counts = np.bincount((table[kept] == np.nanmax(scores)).sum(1), minlength=size + 1)
    spread = Spread(counts)
    if not spread.fits:
        return NotChecked(
            "pass-rates", "a group's responses do not pass independently, as when they are ranked"
        )
    usual = {size // 2, size, 2 * size, 4 * size} & set(range(2, LARGEST_GROUP + 1))
    return PassRates(
        words,
        binary,
        int(steps[kept][0]),
        int(steps[kept][-1]),
        int(kept.sum()),
        tuple(counts.tolist()),
        spread.share(RATES),
        spread.std(),
        spread.share(HARD * 1.0),
        spread.share(EASY * 1.0),
        tuple(spread.forecast(each, estimators) for each in sorted({size, *(sizes or usual)})),
    )


def _passing(responses: Responses) -> tuple[str, Array, bool] | None:
    """What counts as a pass, the scores whose highest it is, and whether the reward is nothing else."""
    levels = _levels(responses.rewards)
    named = [responses.main] if responses.main else list(filter(named_for_correctness, responses.parts))
    for name in named if len(responses.parts) > 1 else ():
        if len(own := _levels(responses.parts[name])) == 2:
            return f"{own[-1]:.4g} from {name}", responses.parts[name], len(levels) == 2
    # If correctness never differs, what does differ is no pass.
    if named and all(len(_levels(responses.parts[name])) < 2 for name in named):
        return None
    if len(levels) == 2:
        return f"a reward of {levels[-1]:.4g}", responses.rewards, True
    if len(levels) > 2 and (responses.rewards == levels[-1]).sum() >= max(len(responses.rewards) / 50, 10):
        return f"the highest reward, {levels[-1]:.4g}", responses.rewards, False
    return None


def _levels(values: Array) -> Array:
    return np.unique(values[~np.isnan(values)])


def _advantages(responses: Responses) -> Advantages | None:
    if responses.advantages is None:
        return None
    steps = responses.steps[responses.sizes == responses.usual_size]
    latest = steps >= steps[-(_COMPARED_RESPONSES // responses.usual_size + 1) :][0]
    batches = np.unique(steps[latest], return_inverse=True)[1]
    rewards, logged = (
        responses.of_usual_size(each)[latest] for each in (responses.rewards, responses.advantages)
    )
    found = name_formula(rewards, logged, batches)
    if found.status == "differs" and responses.parts:
        parts = [standardised(responses.of_usual_size(part)[latest]) for part in responses.parts.values()]
        apart = name_formula(np.nansum(parts, 0), logged, batches)
        if apart.status == "matches":
            return replace(apart, formula=f"{apart.formula}{_EACH_STANDARDISED}", estimator=None)
    return found
