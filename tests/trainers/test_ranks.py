"""The checks whose ids start with `ranks`, on the real trainers."""

import threading
from pathlib import Path

import pytest

pytest.importorskip("torch")

from rl4llm.audit.checks import CHECKS, run_check
from rl4llm.audit.run import opened
from tests.trainers.conftest import need

SUBCLASSES = Path(__file__).with_name("subclasses.py")
NAMES = [name for name in CHECKS if name.startswith("ranks")]
GRPO = {"adv_estimator": "grpo"}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def statuses(name, settings, **options):
    need(name)
    with opened(name, settings, **options) as subject:
        return " ".join(run_check(subject, check).status for check in NAMES)


@pytest.mark.parametrize(
    ("name", "settings", "ranks", "expected"),
    [
        slow("trl", {"beta": 0.1}, 3, "pass pass skipped"),
        ("trl", {"loss_type": "bnpo"}, 2, "fail pass skipped"),
        ("trl", {"loss_type": "sigmoid"}, 2, "pass skipped skipped"),
        slow("verl", GRPO | {"use_kl_loss": True, "entropy_coeff": 0.01}, 2, "pass pass pass"),
        slow("verl", GRPO | {"use_v1": False, "use_dynamic_bsz": True}, 3, "pass pass pass"),
        ("verl", GRPO | {"loss_agg_mode": "seq-mean-token-sum-norm"}, 2, "fail pass assumes"),
        ("verl", GRPO | {"loss_mode": "geo_mean", "use_dynamic_bsz": True}, None, "skipped skipped fail"),
        ("openrlhf", {}, 2, "pass pass pass"),
    ],
)
def test_trainers_are_held_to_one_ranks_gradient(name, settings, ranks, expected):
    assert statuses(name, settings, ranks=ranks) == expected
    assert not [thread for thread in threading.enumerate() if "rank" in thread.name]


def test_a_baseline_taken_on_each_rank_is_caught_only_by_groups_that_span_them():
    assert statuses("trl", {}, trainer=f"{SUBCLASSES}:CentresOnEachRank", ranks=2) == "pass fail skipped"
