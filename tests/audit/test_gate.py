"""The verdict must tell right code from wrong: assumptions, acceptances, and faults that once passed."""

from importlib import import_module

import pytest
import torch

import rl4llm
from rl4llm.audit import Description, Feature, Layout, Outcome, Target, Traits, audit
from tests.audit.conftest import sampled
from tests.audit.pairs import PAIRS
from tests.audit.test_checks import with_status
from tests.audit.zoo import gates
from tests.audit.zoo.load import BUGS, TEXTBOOK
from tests.audit.zoo.parts import clipped, masked_mean, z_scores

for module in ("first", "second"):
    import_module(f"tests.audit.pairs.{module}")
EVERY = PAIRS["first"] | PAIRS["second"]
FOUND = ("fail", "warn", "error")


@pytest.mark.parametrize("name", sampled(EVERY, 10))
def test_a_right_loss_does_not_fail_and_its_bug_is_not_clean(checks, name):
    pair = EVERY[name]
    right = checks(pair.right)
    assert not with_status(right, "fail", "error")
    assert (
        with_status(checks(pair.wrong, strict=not pair.ordinary), "fail", "warn").keys()
        - with_status(right, "warn").keys()
    )
    # These two have designs that are more often mistakes.
    assert bool(with_status(right, "warn")) == (name in ("paddleformers", "intuitor"))


@pytest.mark.parametrize("name", gates.CAUGHT)
def test_a_fault_is_caught_and_its_repair_is_not(checks, name):
    function, check, status, options = gates.CAUGHT[name]
    found = checks(function, check, **options)[check]
    assert (found.status, bool(found.cause)) == (status, True), found.summary
    repaired = checks(function, check, settings={"repaired": True}, **options)[check]
    assert repaired.status == ("skipped" if name == "credit_cut" else "pass"), repaired.summary


@pytest.mark.parametrize("name", sampled(gates.CAUGHT, 12))
def test_a_repair_is_clean(checks, name):
    function, *_, options = gates.CAUGHT[name]
    found = checks(function, settings={"repaired": True}, **options)
    # The switch between the fault and its repair may itself move nothing on that check's batches.
    assert with_status(found, *FOUND).keys() <= {"option-dropped.toggle"}


@pytest.mark.parametrize("name", sampled(gates.DESIGNS, 5))
def test_a_design_does_not_fail(checks, name):
    assert not with_status(checks(gates.DESIGNS[name]), "fail", "error")


def test_advantages_may_be_the_only_mask(checks):
    def loss(logprobs, sampler_logprobs, advantages):
        return -((logprobs - sampler_logprobs).exp() * advantages).sum()

    assert not with_status(checks(loss), *FOUND)


def test_a_pack_whose_boundaries_are_never_read_warns(checks):
    def loss(logprobs, token_advantages, mask, cu_seqlens):
        return -masked_mean(token_advantages * logprobs, mask)

    assert checks(loss, "packing.boundaries")["packing.boundaries"].status == "warn"


def test_noise_hides_no_bug(checks):
    def loss(logprobs, mask, advantages):
        return -((torch.rand_like(mask) > 0.1) * advantages[:, None] * logprobs * mask).mean()

    assert checks(loss, "padding.extra-columns")["padding.extra-columns"].status == "fail"


def test_strict_turns_every_assumption_into_a_failure_unless_ruled_out(checks):
    def loss(logprobs, old_logprobs, mask, rewards):
        return masked_mean(
            clipped((logprobs - old_logprobs).exp(), (rewards - rewards.mean())[:, None]), mask
        )

    assumed = with_status(checks(loss), "assumes")
    assert {name.partition(".")[0] for name in assumed} >= {"batch-split", "non-finite", "ties"}
    strict = checks(loss, strict=True, never="missing-rewards")
    assert with_status(strict, "fail").keys() == assumed.keys() - {"ties.missing-reward"}
    assert not with_status(strict, "assumes")


def test_code_that_allows_for_an_input_shows_that_it_occurs(checks):
    def loss(logprobs, entropies, mask, advantages, total_tokens):
        return -(advantages[:, None] * logprobs * mask).sum() / total_tokens - 0.1 * masked_mean(
            entropies, mask
        )

    (found,) = checks(loss, "batch-split.equal-lengths").values()
    assert (found.status, "total_tokens" in found.occurs) == ("fail", True)


@pytest.mark.parametrize(("occurs", "status"), [({}, "assumes"), ({"masked-rows": "a filter is on"}, "fail")])
def test_a_targets_configuration_may_show_it_too(checks, occurs, status):
    class Mine(Target):
        traits = Traits(frozenset({Feature.REWARDS, Feature.MASKED_ROWS}), occurs=occurs)
        description = Description("mine")

        def run(self, script):
            return Outcome(script.rewards[:, None] * script.mask / script.mask.sum(1, keepdims=True), 0.0)

    assert checks(Mine(), "masked-rows.finite")["masked-rows.finite"].status == status


def test_what_float32_leaves_of_a_term_is_no_finding(checks):
    class Dusty(Target):
        traits = Traits(frozenset({Feature.REWARDS}), float32=True, layouts=(Layout(2, declared=True),))
        description = Description("dusty")

        def run(self, script):
            dust = 2e-11 * script.layout.pieces
            return Outcome((script.rewards[:, None] / script.rows + dust) * script.mask, 0.0)

    assert checks(Dusty(), "batch-split.equal-lengths")["batch-split.equal-lengths"].status == "pass"


@pytest.mark.parametrize("ids", [{}, {"pad_id": 151643, "eos_id": 151643}])
def test_eos_left_out_warns_and_only_for_a_shared_id_fails(checks, ids):
    def by_design(logprobs, token_ids, mask, advantages, eos_id):
        return -masked_mean(advantages[:, None] * logprobs, mask * (token_ids != eos_id))

    def by_pad_id(logprobs, token_ids, advantages, pad_id):
        return -masked_mean(advantages[:, None] * logprobs, token_ids != pad_id)

    names = ("wrong-tokens.sampled-tokens", "wrong-tokens.pad-is-eos")
    assert [x.status for x in checks(by_design, *names, **ids).values()] == ["warn", "pass"]
    assert [x.status for x in checks(by_pad_id, *names, **ids).values()] == ["pass", "fail"]


def test_an_accepted_design_is_clean_and_named():
    report = audit(gates.eos_left_out, accept={"wrong-tokens": "EOS is forced", "gae": "gone"})
    check = report.check("wrong-tokens.sampled-tokens")
    assert (report.verdict, check.status, check.reason) == ("clean", "accepted", "EOS is forced")
    assert report.identity.matches == ("grpo with the EOS token left out",)
    assert report.unused_acceptances == {"gae": "gone"}


def test_code_that_parts_from_an_estimator_is_not_named_after_it():
    broken, repaired = (audit(gates.credit_cut, settings={"repaired": x}).identity for x in (False, True))
    assert repaired.matches[0].startswith("reinforce++")
    assert (broken.matches, broken.nearest) == ((), repaired.matches[0])


def test_state_is_undone_and_no_estimator_is_named():
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.baseline = 0.0

        def forward(self, logprobs, mask, rewards):
            advantages, self.baseline = (
                rewards - self.baseline,
                0.9 * self.baseline + 0.1 * float(rewards.mean()),
            )
            return -(advantages * (logprobs * mask).sum(1)).mean()

    report = audit(loss := Running())
    assert (report.verdict, report.identity.matches, loss.baseline) == ("clean", (), 0.0)
    assert "keeps state" in report.identity.summary


def test_masking_truncated_responses_is_named_with_its_exact_consequences(checks):
    def loss(logprobs, old_logprobs, token_ids, mask, rewards, group_size, eos_id):
        ended = mask * ((token_ids == eos_id) * mask).any(1, keepdim=True)
        return masked_mean(
            clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size), hi=0.28), ended
        )

    report = audit(loss, expect="dapo")
    assert (report.identity.matches, report.identity.exceptions) == (("dapo(mask_truncated=true)",), ())
    assert report.check("expect.estimator").summary.endswith("it masks truncated responses")
    row, eos = rl4llm.compare("dapo(mask_truncated=true)", "eos").rows[-1], report.consequences.bias[1]
    assert (eos.scale, eos.cosine, eos.variance) == pytest.approx((row.scale, row.cosine, row.variance))


def test_consequences_are_for_the_large_batch():
    eos = audit(TEXTBOOK["dapo"]).consequences.bias[1]
    large, one = (rl4llm.compare("dapo", "eos", groups_per_batch=x).rows[-1] for x in ("inf", 1))
    assert eos.useful_snr == pytest.approx(large.useful_snr)
    assert eos.useful_snr != pytest.approx(one.useful_snr, rel=0.05)


def port(
    log_probs, old_log_probs, ref_log_probs, action_mask, rewards, num_generations, high=0.2, factor=1.0
):
    gap = (ref_log_probs - log_probs).float()
    each = clipped((log_probs - old_log_probs).exp(), z_scores(rewards, num_generations), hi=high)
    return factor * masked_mean(each + 0.04 * (gap.exp() - gap - 1), action_mask, 1).mean()


def test_a_port_is_held_to_a_reference_on_the_smallest_batch(checks):
    def against(**settings):
        return checks(port, "expect.estimator", expect=TEXTBOOK["grpo"], settings=settings)[
            "expect.estimator"
        ]

    assert against().status == "pass"
    assert "2 times that one's" in against(factor=2.0).summary
    found = against(high=0.21)
    assert (found.status, len(found.example.rows)) == ("fail", 2)
    assert "stale samples" in found.example.description
    (row,) = [row for row in found.example.rows if row.got != pytest.approx(row.expected, rel=1e-3)]
    ratios = (torch.tensor(row.inputs["logprobs"]) - torch.tensor(row.inputs["old_logprobs"])).exp()
    assert ((ratios > 1.2) & (ratios < 1.21)).any()


def test_a_reference_may_be_a_file_and_gets_the_settings_that_it_has(checks):
    expect = f"{BUGS['clipping'].__code__.co_filename}:option_dropped_fixed"
    for high, status in ((0.28, "fail"), (0.2, "pass")):
        found = checks(
            BUGS["option_dropped"], "expect.estimator", expect=expect, settings={"clip_high": high}
        )
        assert found["expect.estimator"].status == status
