"""Estimators that differ from another only where a response's tokens share parameters."""

from rl4llm.estimators.advantages.baselines import parameter_optimal
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import Estimator

ENTRIES = {
    "parameter-optimal-baseline": Entry(
        lambda: Estimator(Reward(parameter_optimal)),
        "optimal-baseline with ‖s‖² in the parameters, not the logits",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
    ),
}
