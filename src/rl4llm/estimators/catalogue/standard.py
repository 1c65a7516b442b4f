"""Standard estimators.

The baselines, group normalisers and clipped losses that most papers compare with.
"""

from collections.abc import Callable

from rl4llm.estimators.advantages import baselines
from rl4llm.estimators.advantages.group import (
    BestOfK,
    Centred,
    LengthWeighted,
    MeanNormalised,
    Reward,
    Standardised,
)
from rl4llm.estimators.advantages.stepwise import ExactAdvantage, Gae
from rl4llm.estimators.aggregations import BATCH_MEAN, MAX_LENGTH, RESPONSE_MEAN, Aggregation
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.ratios import ratio_rule
from rl4llm.estimators.ratios.trust_regions import Clip
from rl4llm.estimators.whitening import Whiten


def standardised(aggregation: Aggregation, ratio: str, dynamic: bool = False) -> Callable[..., Estimator]:
    return lambda ddof=1, eps=1e-4: Estimator(
        Standardised(ddof, eps), aggregation, ratio_rule(ratio), dynamic=dynamic
    )


ENTRIES = {
    "reinforce": Entry(lambda: Estimator(Reward()), "r", "Williams 1992", "unbiased aligned"),
    "value-baseline": Entry(
        lambda: Estimator(Reward(baselines.prompt_value)),
        "r − E[r]",
        "Williams 1992",
        "unbiased aligned shift",
    ),
    "optimal-baseline": Entry(
        lambda: Estimator(Reward(baselines.prompt_optimal)),
        "r − E[r·‖s‖²]/E[‖s‖²]",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
        notes="It is optimal for a table of logits. Under shared parameters it keeps that formula, and "
        "parameter-optimal-baseline is the optimal one.",
    ),
    "group-mean": Entry(lambda: Estimator(Centred()), "r − r̄", "arXiv:2402.14740", "aligned shift"),
    "rloo": Entry(
        lambda: Estimator(Centred(leave_one_out=True)),
        "(r − r̄)·G/(G − 1)",
        "arXiv:2402.14740",
        "unbiased aligned shift",
    ),
    "grpo": Entry(
        standardised(RESPONSE_MEAN, "clip"),
        "(r − r̄)/σ/len",
        "arXiv:2402.03300",
        "shift scale",
        notes="σ has ddof 1, and eps is added to it. Equal rewards give advantages of exactly 0. The clip "
        "is 0.2.",
    ),
    "dr-grpo": Entry(
        lambda: Estimator(Centred(), MAX_LENGTH, Clip()),
        "(r − r̄)/L",
        "arXiv:2503.20783",
        "aligned shift",
        notes="L is the task's longest length.",
    ),
    "dapo": Entry(
        standardised(BATCH_MEAN, "clip(high=0.28)"),
        "(r − r̄)/σ/(batch's mean len)",
        "arXiv:2503.14476",
        "aligned shift scale",
        notes="The clip is 0.2 below and 0.28 above. It has no dynamic sampling and no overlong penalty: "
        "see dapo-dynamic and dapo-overlong.",
    ),
    "maxrl": Entry(
        lambda eps=0.0: Estimator(MeanNormalised(eps)),
        "(r − r̄)/r̄",
        "arXiv:2602.02710",
        "aligned scale",
        notes="This is the centred form. It is 0 where the group's mean is 0.",
    ),
    "reward-to-go": Entry(
        lambda: Estimator(Gae()), "R_t, the rewards from token t on", "Williams 1992", "unbiased aligned"
    ),
    "state-value-baseline": Entry(
        lambda: Estimator(Gae(baselines.state_value)),
        "R_t − V(state)",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
    ),
    "state-optimal-baseline": Entry(
        lambda: Estimator(Gae(baselines.state_optimal)),
        "R_t − E[R_t·‖s_t‖² | state]/E[‖s_t‖² | state]",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
    ),
    "exact-advantage": Entry(
        lambda: Estimator(ExactAdvantage()),
        "Q(state, token) − V(state)",
        "arXiv:1506.02438",
        "unbiased aligned shift",
    ),
    "gae": Entry(
        lambda lam=0.95, noise=0.0, seed=0: Estimator(Gae(baselines.state_value, lam, noise, seed)),
        "Σ_k λ^k·δ_(t+k), critic V + noise",
        "arXiv:1506.02438",
        "unbiased aligned shift",
        notes="There is no discount. The critic is the exact value plus noise, which is drawn once per "
        "state from the seed and then frozen.",
    ),
    "remax": Entry(
        lambda: Estimator(Reward(baselines.greedy_reward)),
        "r − r(greedy response)",
        "arXiv:2310.10505",
        "unbiased aligned shift",
        notes="The baseline is the expected reward of the greedy response, and tied tokens go to the "
        "lowest. That response is one more rollout for each group.",
    ),
    "reinforce++": Entry(
        lambda: Estimator(Gae(), BATCH_MEAN, Clip(), whiten=Whiten()),
        "R_t whitened over the batch's tokens/(batch's mean len)",
        "arXiv:2501.03262",
        "aligned shift scale",
        notes="Whitening has ddof 1 and 1e-8 under the root, as in verl. OpenRLHF calls this reinforce.",
    ),
    "reinforce++-baseline": Entry(
        lambda: Estimator(Centred(), BATCH_MEAN, Clip(), whiten=Whiten()),
        "r − r̄ whitened over the batch's tokens/(batch's mean len)",
        "arXiv:2501.03262",
        "aligned shift scale",
    ),
    "opo": Entry(
        lambda: Estimator(LengthWeighted()),
        "r − Σ len·r/Σ len",
        "arXiv:2505.23585",
        "shift",
        notes="It sums over tokens, and the baseline includes the response itself.",
    ),
    "pass@k": Entry(
        lambda k=4: Estimator(BestOfK(k)),
        "k·mean of (r − best of k − 1 others)⁺",
        "arXiv:2505.15201",
        "aligned shift",
        notes="It is the unbiased estimator of the gradient of the best of k. verl's grpo-passk is another "
        "estimator.",
    ),
    "dapo-dynamic": Entry(
        standardised(BATCH_MEAN, "clip(high=0.28)", dynamic=True),
        "dapo, drawn again until rewards differ",
        "arXiv:2503.14476",
        "aligned shift scale",
        notes="The same prompt is drawn again, so figures are per kept group. A prompt that is never or "
        "always solved gets no update.",
    ),
    "gspo": Entry(
        standardised(RESPONSE_MEAN, "gspo"),
        "grpo, clipping the geometric-mean ratio",
        "arXiv:2507.18071",
        "shift scale",
    ),
    "cispo": Entry(
        standardised(BATCH_MEAN, "cispo"),
        "dapo with a capped ratio and no clip",
        "arXiv:2506.13585",
        "aligned shift scale",
    ),
    "sapo": Entry(
        standardised(RESPONSE_MEAN, "sapo"),
        "grpo with a smooth gate for a clip",
        "arXiv:2511.20347",
        "shift scale",
    ),
}
# With the names that TRL's `loss_type`, verl's `adv_estimator` and `loss_mode`, and OpenRLHF's estimators
# have.
ALIASES = {
    "bnpo": "dapo",
    "luspo": "gspo(aggregation=token-sum)",
    "grpo-vectorized": "grpo",
    "rloo-vectorized": "rloo",
    "ppo": "gae(aggregation=batch-mean, ratio=clip)",
    "vanilla": "dapo(ratio=dual-clip)",
    "group-norm": "dapo(ratio=clip)",
    "reinforce-baseline": "reinforce++-baseline",
    "pass-at-k": "pass@k",
    "reinforce-plus-plus": "reinforce++",
    "reinforce-pp": "reinforce++",
    "reinforce-plus-plus-baseline": "reinforce++-baseline",
}
