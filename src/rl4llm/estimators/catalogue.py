"""The named estimators: each a short composition, with its source and the properties it claims.

Every claim is measured by one parametrised test. On policy and on any task:
  unbiased   E ĝ is the true gradient.
  aligned    on rewards of 0 or 1, E ĝ has the true gradient's direction on each prompt.
  shift      adding a constant to every reward changes nothing.
  scale      multiplying every reward by a constant changes nothing, epsilon aside.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rl4llm.core.spelling import defaults
from rl4llm.estimators import baselines
from rl4llm.estimators.advantages import (
    BestOfK,
    Centred,
    LengthWeighted,
    MeanNormalised,
    Reward,
    Standardised,
)
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.normalisers import Whiten
from rl4llm.estimators.ratios import Clip, ratio_rule
from rl4llm.estimators.stepwise import ExactAdvantage, Gae


@dataclass(frozen=True)
class Entry:
    build: Callable[..., Estimator]
    formula: str
    source: str
    claims: str = ""

    @cached_property
    def options(self) -> dict[str, Any]:
        return defaults(self.build)


def _standardised(aggregation: str, ratio: str, dynamic: bool = False) -> Callable[..., Estimator]:
    return lambda ddof=1, eps=1e-4: Estimator(
        Standardised(ddof, eps), aggregation, ratio_rule(ratio), dynamic=dynamic
    )


CATALOGUE = {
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
    ),
    "group-mean": Entry(lambda: Estimator(Centred()), "r − r̄", "arXiv:2402.14740", "aligned shift"),
    "rloo": Entry(
        lambda: Estimator(Centred(leave_one_out=True)),
        "(r − r̄)·G/(G − 1)",
        "arXiv:2402.14740",
        "unbiased aligned shift",
    ),
    "grpo": Entry(_standardised("response-mean", "clip"), "(r − r̄)/σ/len", "arXiv:2402.03300", "shift scale"),
    "dr-grpo": Entry(
        lambda: Estimator(Centred(), "max-length", Clip()), "(r − r̄)/L", "arXiv:2503.20783", "aligned shift"
    ),
    "dapo": Entry(
        _standardised("batch-mean", "clip(high=0.28)"),
        "(r − r̄)/σ/(batch's mean len)",
        "arXiv:2503.14476",
        "shift scale",
    ),
    "maxrl": Entry(
        lambda eps=0.0: Estimator(MeanNormalised(eps)), "(r − r̄)/r̄", "arXiv:2602.02710", "aligned scale"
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
    ),
    "remax": Entry(
        lambda: Estimator(Reward(baselines.greedy_reward)),
        "r − r(greedy response)",
        "arXiv:2310.10505",
        "unbiased aligned shift",
    ),
    "reinforce++": Entry(
        lambda: Estimator(Gae(), "batch-mean", Clip(), whiten=Whiten()),
        "R_t whitened over the batch's tokens/(batch's mean len)",
        "arXiv:2501.03262",
        "shift scale",
    ),
    "reinforce++-baseline": Entry(
        lambda: Estimator(Centred(), "batch-mean", Clip(), whiten=Whiten()),
        "r − r̄ whitened over the batch's tokens/(batch's mean len)",
        "arXiv:2501.03262",
        "shift scale",
    ),
    "opo": Entry(lambda: Estimator(LengthWeighted()), "r − Σ len·r/Σ len", "arXiv:2505.23585", "shift"),
    "pass@k": Entry(
        lambda k=4: Estimator(BestOfK(k)),
        "k·mean of (r − best of k − 1 others)⁺",
        "arXiv:2505.15201",
        "aligned shift",
    ),
    "dapo-dynamic": Entry(
        _standardised("batch-mean", "clip(high=0.28)", dynamic=True),
        "dapo, drawn again until rewards differ",
        "arXiv:2503.14476",
        "shift scale",
    ),
    "gspo": Entry(
        _standardised("response-mean", "gspo"),
        "grpo, clipping the geometric-mean ratio",
        "arXiv:2507.18071",
        "shift scale",
    ),
    "cispo": Entry(
        _standardised("batch-mean", "cispo"),
        "dapo with a capped ratio and no clip",
        "arXiv:2506.13585",
        "shift scale",
    ),
    "sapo": Entry(
        _standardised("response-mean", "sapo"),
        "grpo with a smooth gate for a clip",
        "arXiv:2511.20347",
        "shift scale",
    ),
}

# What `compare` shows when it is given no estimator.
BASIC = tuple(CATALOGUE)[:9]
ALIASES = {"pass-at-k": "pass@k", "reinforce-plus-plus": "reinforce++", "reinforce-pp": "reinforce++"}
