"""What a run's groups of rewards show."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.advantages import name_formula, standardised_sum
from rl4llm.diagnose.pass_rates import EASY, HARD, RATES, Spread
from rl4llm.diagnose.report.results import Advantages, Groups, NotChecked, PassRates
from rl4llm.diagnose.responses import Responses

ESTIMATORS = ("rloo", "grpo", "maxrl")
LARGEST_GROUP = 512
FEWEST_GROUPS = 20
# Pass rates move as the policy learns, so they are taken from the latest groups.
LATEST_GROUPS = 5000
_COMPARED_RESPONSES = 500_000
_CORRECTNESS = re.compile("acc|correct|answer|equation|exact|pass", re.I)


def describe_groups(
    responses: Responses | None, sizes: Sequence[int] | None, estimators: Sequence[str]
) -> tuple[Groups | None, list[NotChecked]]:
    """The groups' figures, and the reason for each that is missing."""
    if responses is None or responses.usual_size < 2:
        reason = "no groups of rewards (TRL's log_completions and verl's rollout_data_dir write them)"
        if responses is not None:
            reason = "most prompts have one response, so there are no groups"
        return None, [NotChecked(name, reason) for name in ("pass-rates", "advantages")]
    missing = []
    rates = _pass_rates(responses, sizes, estimators)
    if isinstance(rates, NotChecked):
        missing.append(rates)
    advantages = _advantages(responses)
    if advantages is None or advantages.status == "undecided":
        missing.append(NotChecked("advantages", "every group is tied" if advantages else "none are logged"))
    tied = responses.tied()[responses.sizes > 1]
    groups = Groups(
        len(tied),
        responses.usual_size,
        float(tied.mean()),
        None if isinstance(rates, NotChecked) else rates,
        advantages,
        responses.examples,
    )
    return groups, missing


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
    if len(levels) == 2:
        return f"a reward of {levels[-1]:.4g}", responses.rewards, True
    for name, part in responses.parts.items():
        if _CORRECTNESS.search(name) and len(own := _levels(part)) == 2:
            return f"{own[-1]:.4g} from {name}", part, False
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
        parts = np.stack([responses.of_usual_size(part)[latest] for part in responses.parts.values()], -1)
        apart = name_formula(standardised_sum(parts), logged, batches)
        if apart.status == "matches":
            formula = f"{apart.formula}, where r sums the rewards each standardised within its group"
            return replace(apart, formula=formula, estimator=None)
    return found
