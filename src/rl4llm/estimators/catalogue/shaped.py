"""Reshaped advantages.

Changes to GRPO's advantage that trainers ship, each under a token mean and PPO's clip.
"""

from rl4llm.estimators.advantages.group import BestOnly, LeaveOneOutStandardised, Overlong, Standardised
from rl4llm.estimators.advantages.stepwise import OptimalToken, TopEntropy
from rl4llm.estimators.aggregations import BATCH_MEAN
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.ratios.trust_regions import Clip

_DAPO = Clip(high=0.28)

ENTRIES = {
    "optimal-token-baseline": Entry(
        lambda eps=1e-8: Estimator(OptimalToken(eps), BATCH_MEAN, Clip()),
        "(R_t − its mean weighted by Σ ‖s‖² so far)/(batch's mean len)",
        "arXiv:2602.07078",
        "",
        notes="The mean is over the responses that reach the position, with scores under the old policy. A "
        "response that is left alone has no baseline. verl also weights by a squared correction, if "
        "there is one. It reads the whole group's tokens, so it is exact only on tiny tasks.",
    ),
    "leave-one-out-deviation": Entry(
        lambda ddof=1, eps=1e-6: Estimator(LeaveOneOutStandardised(ddof, eps), BATCH_MEAN, Clip()),
        "(r − others' mean)/(others' σ)/(batch's mean len)",
        "NeMo-RL",
        "aligned shift",
        notes="Where the others all tie it is not divided. NeMo-RL means the same, but in its float32 the "
        "deviation can be rounding dust there: seven rewards of 0.3 and one of 1 gave an advantage of "
        "7,428. This entry does not model that fault.",
    ),
    "top-entropy": Entry(
        lambda share=0.2, ddof=1, eps=1e-4: Estimator(
            TopEntropy(Standardised(ddof, eps), share), BATCH_MEAN, _DAPO
        ),
        "dapo on the share of tokens with most entropy",
        "arXiv:2506.01939",
        "shift scale",
        notes="It keeps the tokens whose entropy is at or above the batch's 1 − share quantile, with all "
        "ties. TRL's top_entropy_quantile is taken over a micro-batch. It has DAPO's clip.",
    ),
    "dapo-overlong": Entry(
        lambda buffer=None, limit=None, penalty=1.0, ddof=1, eps=1e-4: Estimator(
            Overlong(Standardised(ddof, eps), buffer, limit, penalty), BATCH_MEAN, _DAPO
        ),
        "dapo on r less a cost for lengths near the limit",
        "arXiv:2503.14476",
        "shift",
        notes="The cost grows from 0 to the penalty over the last `buffer` tokens before `limit`. These "
        "default to a fifth of the task's longest length, and to that length. It has DAPO's clip.",
    ),
    "grpo-passk": Entry(
        lambda ddof=1, eps=1e-4: Estimator(BestOnly(ddof, eps), BATCH_MEAN, Clip()),
        "(r − best of the others)⁺/σ/(batch's mean len)",
        "arXiv:2503.19595",
        "aligned shift scale",
        notes="As in verl, the best response gets its lead over the second best, and the others get 0.",
    ),
}
ALIASES = {
    "otb": "optimal-token-baseline",
    "tir-optimal-token-baseline": "optimal-token-baseline",
    "loo-deviation": "leave-one-out-deviation",
    "loo-std": "leave-one-out-deviation",
    "nemo-rl": "leave-one-out-deviation",
    "top-entropy-mask": "top-entropy",
    "top-entropy-quantile": "top-entropy",
    "overlong": "dapo-overlong",
    "overlong-penalty": "dapo-overlong",
}
