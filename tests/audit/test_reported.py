"""Faults from public reports, on the inputs that showed them, and right code that must not be failed."""

import numpy as np
import pytest
import torch

from rl4llm.audit import audit
from rl4llm.audit.run import opened
from rl4llm.audit.trials import draws
from tests.audit.conftest import sampled
from tests.audit.test_checks import with_status
from tests.audit.zoo import declared, reported
from tests.audit.zoo.load import BUGS, TEXTBOOK


def T(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def weight(loss, at):
    return -torch.autograd.grad(loss(leaf := at.clone().requires_grad_()), leaf)[0]


ONE = T([1])
REPORTS = {
    "kl_on_tool_tokens": (
        lambda f: f(T([0, 0, 1]), T([0, 0, 0]), T([0, -2, 0]), T([1, 0, 1]))[0, 0],
        (0.8, 1),
    ),
    "tail_left_out": (lambda f: f(T(1, 0, 1), 2)[-1], (100_000, 0)),
    "nan_value": (lambda f: f(T([0, 0]), T([0, np.nan]), T(1), T([1, 0])), (np.nan, -1)),
    "own_baseline": (lambda f: f(T(1, 0), torch.arange(2))[0], (0, 1)),
    "mixture_exchanged": (lambda f: f(T([[0.9, 0.1]]).log(), T([[0.1, 0.9]]).log(), ONE), (1.117, 0.146)),
    "k3_without_the_ratio": (
        lambda f: (
            2 * weight(lambda x: f(x, -T([1], [1]), -T([2], [2]), T([1], [1]), T(0, 0), 2), -T([1], [1]))[0]
        ),
        (-0.632, -1),
    ),
}


@pytest.mark.parametrize("name", REPORTS)
def test_the_zoo_has_the_reported_fault(name):
    measure, figures = REPORTS[name]
    found = [float(measure(getattr(reported, each))) for each in (name, f"{name}_fixed")]
    assert found == pytest.approx(figures, abs=1e-3, nan_ok=True)


def test_a_critics_micro_batches_are_summed_to_twice_the_gradient(checks):
    (found,) = checks(reported.critic_per_micro_batch, "batch-split.equal-lengths", accumulate="sum").values()
    assert found.figures["scale"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("tokens_of_one_rank", "ranks.unequal-tokens"),
        ("whitened_on_a_shard", "ranks.unequal-tokens"),
        ("group_of_one_rank", "ranks.groups-span"),
        ("early_return", "collectives.idle-rank"),
    ],
)
@pytest.mark.parametrize("ranks", sampled([3, 2], 2))
def test_a_statistic_of_one_rank_is_caught(checks, name, check, ranks):
    assert checks(getattr(reported, name), check, ranks=ranks)[check].status == "fail"
    repaired = checks(getattr(reported, f"{name}_fixed"), *([] if ranks == 2 else [check]), ranks=ranks)
    assert repaired[check].status == "pass"
    assert not with_status(repaired, "fail", "error")


def test_collectives_work_without_asking_for_ranks(checks):
    assert not with_status(checks(reported.tokens_of_one_rank_fixed), "fail", "error")


@pytest.mark.parametrize(
    ("function", "figures"),
    [
        (reported.turns_regrouped_fixed, {"baseline": "trajectory", "vote": "token"}),
        (declared.a_vote_for_each_row, {"baseline": "row", "vote": "row"}),
        (declared.a_vote_for_each_trajectory, {"baseline": "trajectory", "vote": "trajectory"}),
    ],
)
def test_it_says_who_has_one_vote(checks, function, figures):
    (found,) = checks(function, "trajectories.votes").values()
    assert figures.items() <= found.figures.items()


@pytest.mark.parametrize(
    ("function", "spelling", "status"),
    [
        (reported.mixture_exchanged_fixed, "jsd(beta=0.1)", "pass"),
        (reported.mixture_exchanged_fixed, "jsd(beta=0.9)", "fail"),
        (reported.sampled_log_ratio_fixed, "reverse-kl", "pass"),
        (reported.teacher_shifted_fixed, "forward-kl", "pass"),
        (reported.teacher_shifted_fixed, "reverse-kl", "fail"),
    ],
)
def test_the_divergence_is_named(checks, function, spelling, status):
    assert checks(function, "expect.estimator", expect=spelling)["expect.estimator"].status == status


def test_a_fault_that_needs_two_odd_things_is_drawn_and_shrunk(checks):
    def loss(logprobs, old_logprobs, mask, advantages):
        """It reads padding only in a long response that is stale."""
        long_and_stale = (mask.sum(1) > 20) & ((logprobs != old_logprobs) * mask).any(1)
        count = torch.where(long_and_stale, mask.shape[1], mask.sum(1).clamp(min=1))
        return -(advantages * (logprobs * mask).sum(1) / count).mean()

    first, second = (checks(loss, "padding.extra-columns")["padding.extra-columns"] for _ in range(2))
    assert (first.status, first) == ("fail", second)
    assert "shrunk, with stale samples" in first.example.description
    assert len(first.example.rows) == 2
    assert max(sum(row.mask) for row in first.example.rows) == 21


def test_drawn_batches_vary_what_real_ones_do():
    with opened(TEXTBOOK["grpo"], {}) as subject:
        scripts = draws.drawn(subject)
    gaps = np.concatenate([np.diff(np.unique(script.rewards)) for script in scripts])
    assert gaps.min() < 1e-5 < 10 < gaps.max()
    assert len({script.group_size for script in scripts}) > 3
    for has in (
        draws.has_holes,
        lambda s: s.stale,
        lambda s: not s.mask.any(1).all(),
        lambda s: s.width > 40,
    ):
        assert set(map(has, scripts)) == {True, False}


@pytest.mark.parametrize("name", sampled(declared.NEEDS, 3))
def test_a_declaration_clears_right_code(checks, name):
    function, options = getattr(declared, name), declared.NEEDS[name]
    assert not with_status(checks(function, **options), "fail", "error")
    failed = [check for check in checks(function).values() if check.status == "fail"]
    flag = "--" + next(iter(options)).replace("_", "-")
    assert failed
    assert any(flag in f"{check.cause} {check.unless}" for check in failed)


def test_a_term_weighted_by_its_share_of_rows(checks):
    assert not with_status(checks(declared.share_of_rows, accumulate="sum"), "fail", "error")

    def unweighted(logprobs, old_logprobs, ref_logprobs, advantages, mask, total_tokens):
        return declared.share_of_rows(**locals(), total_rows=len(mask))

    (found,) = checks(unweighted, "batch-split.equal-lengths", accumulate="sum").values()
    assert found.status == "fail"
    assert found.size < 0.01
    assert "of the whole gradient" in found.summary


@pytest.mark.parametrize("function", [reported.critic_optimistic_fixed, reported.mixture_exchanged_fixed])
def test_a_loss_that_is_no_policy_gradient_is_described(function):
    report = audit(function, never="micro-batches,non-finite")
    assert report.verdict == "clean"
    assert "does not apply" in report.check("stop-gradient.direction").summary
    assert "squared error" in report.identity.summary or "Jensen-Shannon" in report.identity.summary


@pytest.mark.parametrize("options", sampled([{}, {"precision": "bfloat16"}], 2))
def test_ppo_in_bfloat16_is_recognised(options):
    report = audit(declared.ppo_in_bfloat16, never="masked-rows,non-finite", **options)
    assert report.verdict == "clean"
    assert report.identity.constants["clip_range"] == pytest.approx([0.8, 1.2])
    assert report.check("precision.rounding").size > 1e-4


def test_a_trust_region_in_probability_has_no_clip_range(checks):
    found = checks(declared.dppo)
    assert not with_status(found, "fail", "error")
    assert found["clipping.sides"].figures == {"low": None, "high": None, "dual": None, "probability": 0.2}


def test_a_baseline_that_reads_the_old_policy_leaves_the_power_at_one(checks):
    (found,) = checks(declared.baseline_from_the_old_policy, "stop-gradient.stale-samples").values()
    assert (found.status, found.figures["power"]) == ("pass", 1)


@pytest.mark.slow
def test_no_declaration_clears_a_fault_on_ordinary_input(checks):
    never = "masked-rows,non-finite,missing-rewards,near-ties,stale-samples,kl-term,pad-is-eos"
    for name in ("padding", "groups_mixed", "ties", "kl_gradient"):
        assert with_status(checks(BUGS[name], never=never, single_turn=True), "fail")


@pytest.mark.parametrize(
    ("name", "check", "words"),
    sampled(
        [
            ("critic_of_logits", "critic.direction", "sigmoid"),
            ("advantages_as_a_list", "groups-mixed.reward-shift", "changes nothing"),
            ("loss_among_metrics", "stop-gradient.direction", "pushed up"),
            ("kl_over_the_vocabulary", "kl-gradient.expected-gradient", "per-token reverse"),
            ("shaped_by_entropy", "stop-gradient.direction", "pushed up"),
            ("entropy_held_at_a_target", "entropy.bonus", "towards a target"),
            ("hard_labels", "distillation.divergence", "likeliest token"),
            ("whole_ppo_step", "clipping.sides", "[0.8, 1.2]"),
        ],
        4,
    ),
)
def test_right_code_of_an_unusual_shape_draws_only_conditional_warnings(checks, name, check, words):
    found = checks(getattr(declared, name))
    assert words in found[check].summary
    assert not with_status(found, "fail", "error")
    assert all(found[name].unless for name in with_status(found, "warn"))


@pytest.mark.parametrize("logits", [None, "next"])
def test_a_pack_may_be_shifted_as_a_whole(checks, logits):
    assert not with_status(checks(declared.shifted_pack, logits=logits), "fail", "error")
