"""Baselines and weights that aim at less variance."""

from rl4llm.estimators.advantages.across import JamesStein, OtherPrompts
from rl4llm.estimators.advantages.baselines import parameter_optimal
from rl4llm.estimators.advantages.group import InverseLength, LeaveOneOutOptimal, Reward, Standardised
from rl4llm.estimators.aggregations import MAX_LENGTH
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.ratios.trust_regions import Clip

ENTRIES = {
    "parameter-optimal-baseline": Entry(
        lambda: Estimator(Reward(parameter_optimal)),
        "optimal-baseline with ‖s‖² in the parameters, not the logits",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
        "It differs from optimal-baseline only where a response's tokens share parameters.",
    ),
    "leave-one-out-optimal": Entry(
        lambda: Estimator(LeaveOneOutOptimal()),
        "r − Σ r·‖s‖²/Σ ‖s‖² over the others",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
        "It estimates optimal-baseline from the other responses, with ‖s‖² in the logits. It reads their "
        "tokens, so it is exact only on tiny tasks.",
    ),
    "other-prompts": Entry(
        lambda: Estimator(OtherPrompts()),
        "r − the mean reward of the batch's other groups",
        "arXiv:2511.03710",
        "unbiased aligned shift",
        "It needs only one response to a prompt. In a batch of one group it is reinforce.",
    ),
    "james-stein": Entry(
        lambda: Estimator(JamesStein()),
        "r − (1 − λ)·(others' mean) − λ·(other groups' mean)",
        "arXiv:2511.03710",
        "unbiased aligned shift",
        "In a batch of n groups, λ = (n − 1)/n·v/(v + s). Over the other groups, v is the mean squared "
        "standard error of a group's mean reward, and s the variance of those means. In a batch of one group "
        "it is rloo.",
    ),
    "vl-norm": Entry(
        lambda alpha=1.0, ddof=1, eps=1e-4: Estimator(
            InverseLength(Standardised(ddof, eps), alpha), MAX_LENGTH, Clip()
        ),
        "(r − r̄)/σ·len^−α/(group's mean len^−α)/L",
        "arXiv:2509.07558",
        "shift scale",
        "The weights are normalised within the group, and multiply the advantage and not a KL term. "
        "The paper "
        "calls it unbiased by treating lengths as fixed. They depend on the response, so it is biased.",
    ),
}
ALIASES = {
    "loo-optimal": "leave-one-out-optimal",
    "leave-one-out-optimal-baseline": "leave-one-out-optimal",
    "other-prompts-mean": "other-prompts",
    "flash-reinforce": "other-prompts(aggregation=batch-mean, ratio=clip)",
    "js": "james-stein",
    "jspo": "james-stein",
    "delta-l": "vl-norm",
}
