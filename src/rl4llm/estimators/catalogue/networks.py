"""Estimators that differ from another only where a response's tokens share parameters."""

from rl4llm.estimators.advantages import baselines
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import Estimator

ENTRIES = {
    "logit-optimal-baseline": Entry(
        lambda: Estimator(Reward(baselines.logit_optimal)),
        "optimal-baseline with ‖s‖² taken in the logits",
        "Greensmith et al. 2004",
        "unbiased aligned shift",
    ),
}
