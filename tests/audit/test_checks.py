import functools

import polgrad
import pytest
import torch

from rl4llm.audit.checks import CHECKS
from tests.audit.conftest import sampled
from tests.audit.zoo import polgrad_presets, reported
from tests.audit.zoo.gates import CAUGHT
from tests.audit.zoo.load import BROKEN, BUGS, RIGHT, TEXTBOOK

TWINS = {
    "batch_split": ("batch-split.unequal-lengths", "fail"),
    "padding": ("padding.masked-values", "fail"),
    "masked_rows": ("masked-rows.counted", "fail"),
    "non_finite": ("non-finite.nan-under-mask", "assumes"),
    "wrong_tokens": ("wrong-tokens.pad-is-eos", "fail"),
    "misaligned": ("misaligned.logits", "fail"),
    "groups_mixed": ("groups-mixed.reward-shift", "fail"),
    "ties": ("ties.equal-rewards", "fail"),
    "kl_gradient": ("kl-gradient.expected-gradient", "fail"),
    "sampler": ("sampler.temperature", "fail"),
    "stop_gradient": ("stop-gradient.direction", "fail"),
    "clipping": ("clipping.sides", "fail"),
    "option_dropped": ("option-dropped.toggle", "fail"),
    "gae": ("gae.masked-tokens", "fail"),
}


def with_status(found, *statuses):
    return {name: check.summary for name, check in found.items() if check.status in statuses}


def in_float32(function):
    @functools.wraps(function)
    def lowered(**inputs):
        return function(
            **{k: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for k, x in inputs.items()}
        )

    return lowered


def test_every_check_has_a_loss_that_it_catches():
    caught = {check for _, check, _, _ in BROKEN.values()} | {check for check, _ in TWINS.values()}
    # These need --ranks or --expect, and have tests of their own.
    caught |= {check for _, check, *_ in CAUGHT.values()}
    assert caught == {name for name in CHECKS if not name.startswith(("ranks", "collectives", "expect"))}


@pytest.mark.parametrize("name", sampled(TWINS, 3))
def test_a_bug_is_caught_and_its_repair_passes(checks, name):
    check, status = TWINS[name]
    options = {"accumulate": "sum"} if name == "batch_split" else {}
    found = checks(BUGS[name], check, **options)[check]
    assert found.status == status
    assert found.cause
    assert 0 < len(found.example.rows) <= 8
    repaired = checks(BUGS[f"{name}_fixed"], **options)
    assert repaired[check].status == "pass"
    assert not with_status(repaired, "fail", "error")


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_loss_is_caught(checks, name):
    function, check, status, options = BROKEN[name]
    found = checks(function, check, **options)[check]
    assert found.status == status, found.summary
    assert found.cause
    assert found.example.rows


@pytest.mark.parametrize("name", sampled([x for x in BROKEN if hasattr(reported, f"{x}_fixed")], 4))
def test_the_repair_of_a_reported_fault_passes(checks, name):
    _, check, _, options = BROKEN[name]
    found = checks(getattr(reported, f"{name}_fixed"), **options)
    assert found[check].status == "pass", found[check].summary
    assert not with_status(found, "fail", "error")


@pytest.mark.parametrize("name", sampled(RIGHT, 8))
@pytest.mark.slow
def test_a_right_loss_fails_nothing(checks, name):
    assert not with_status(checks(RIGHT[name]), "fail", "error")


@pytest.mark.parametrize("precision", [lambda function: function, in_float32], ids=["float64", "float32"])
@pytest.mark.parametrize("name", sampled(TEXTBOOK, 3))
def test_a_textbook_loss_fails_nothing(checks, name, precision):
    accumulate = "sum" if name in ("dapo", "cispo", "ppo") else "mean"
    found = checks(precision(TEXTBOOK[name]), accumulate=accumulate)
    assert not with_status(found, "fail", "error", "warn")
    # They multiply by the mask and expect every reward, as their papers do.
    assert all(
        name.startswith(("non-finite", "masked-rows", "ties.missing"))
        for name in with_status(found, "assumes")
    )


@pytest.mark.parametrize("build", [polgrad_presets.loss_only, polgrad_presets.whole])
@pytest.mark.parametrize("name", sampled(polgrad.ALGORITHMS, 8))
def test_polgrad_presets_fail_nothing(checks, name, build):
    found = checks(build(name))
    assert not with_status(found, "fail")
    # polgrad refuses an empty row, and for GAE a mask with holes or values that are not finite.
    assert not with_status(found, "error")
    assert all("ValueError" in x for x in with_status(found, "assumes").values() if "it raised" in x)
    assert len(with_status(found, "pass")) >= 10


def test_a_split_is_an_assumption_until_accumulation_is_declared(checks):
    check = "batch-split.unequal-lengths"
    assert checks(BUGS["batch_split"], check)[check].status == "assumes"
    found = checks(BUGS["batch_split"], check, accumulate="mean")[check]
    assert found.status == "fail"
    # Lengths 1, 1, 4, 4: each token should weigh 1/10, and weighs 1/4 or 1/16.
    assert [sum(row.mask) for row in found.example.rows] == [1, 1, 4, 4]
    assert [row.got[0] / row.expected[0] for row in found.example.rows] == pytest.approx(
        [2.5, 2.5, 0.625, 0.625]
    )


@pytest.mark.parametrize(
    ("name", "follows"),
    [
        ("on_policy_trick", "per-token forward"),
        ("k2_clamped", "per-token reverse"),
        ("ratio_times_k1", "per-token reverse"),
        ("ratio_times_k3", "per-token reverse"),
        ("sequence_k3", "sequence forward"),
        ("sequence_k2", "sequence reverse"),
        ("squared_residual", "sequence reverse"),
    ],
)
def test_the_kl_that_is_followed_is_named(checks, name, follows):
    (found,) = checks(RIGHT[name], "kl-gradient.expected-gradient").values()
    assert (found.status, found.figures["kl"]) == ("pass", follows)


def test_the_clip_range_is_measured(checks):
    (found,) = checks(RIGHT["dual_clip"], "clipping.sides", settings={"clip_c": 4.5}).values()
    assert found.figures == pytest.approx({"low": 0.8, "high": 1.28, "dual": 4.5}, rel=1e-4)


def test_a_check_that_cannot_see_its_subject_is_skipped_with_a_reason(checks):
    found = checks(TEXTBOOK["reinforce"])
    unseen = ("kl-gradient", "clipping", "sampler", "misaligned", "option-dropped", "gae")
    for name, check in found.items():
        if name.startswith(unseen):
            assert check.status == "skipped"
            assert check.summary.startswith("it ")


def test_a_crash_is_reported_and_the_other_checks_still_run(checks):
    def picky(logprobs, mask, advantages):
        if not mask.any(1).all():
            raise RuntimeError("an empty row")
        if mask.shape[1] == 13:
            raise RuntimeError("no luck")
        return -(advantages[:, None] * logprobs * mask).mean()

    found = checks(picky)
    assert found["normaliser.counted-tokens"].status == "error"
    assert found["masked-rows.counted"].status == "assumes"
    assert "RuntimeError: an empty row" in found["masked-rows.counted"].summary
    assert found["padding.extra-columns"].status == "fail"
    assert found["stop-gradient.direction"].status == "pass"
