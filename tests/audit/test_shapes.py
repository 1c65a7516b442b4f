"""One loss in every shape that people write has one gradient, in the audit and in `compare`."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rl4llm
from rl4llm.audit.run import opened
from rl4llm.audit.trials import batches
from rl4llm.losses.binding import inputs_named, meaning
from tests.audit.zoo.parts import clipped, masked_mean, scores_of


def plain(logprobs, old_logprobs, advantages, mask, clip=0.2):
    gains = advantages if advantages.ndim == 2 else advantages[:, None]
    return masked_mean(clipped((logprobs - old_logprobs).exp(), gains, clip, clip), mask)


class Module(torch.nn.Module):
    def __init__(self, clip=0.2):
        super().__init__()
        self.clip = clip

    def forward(self, log_probs, old_log_probs, advantages, action_mask=None):
        return plain(log_probs, old_log_probs, advantages, action_mask, self.clip)


class Trainer:
    def __init__(self, num_generations, clip=0.2):
        self.clip = clip

    def compute_loss(self, per_token_logps, inputs):
        return self._loss(per_token_logps, inputs)

    def _loss(self, logps, batch):
        return plain(
            logps, batch.get("old_per_token_logps"), batch["advantages"], batch["completion_mask"], self.clip
        )


@dataclass
class Rollouts:
    logprobs: torch.Tensor
    adv: torch.Tensor
    response_mask: torch.Tensor
    prompts: list[str]
    ref_logprobs: torch.Tensor
    values: torch.Tensor | None = None
    notes: list = field(default_factory=list)


@dataclass(frozen=True)
class Config:
    clip: float = 0.2
    learning_rate: float = 1e-6
    gamma: float = 1.0


class Pair(NamedTuple):
    new_logprobs: torch.Tensor
    old_logprobs: torch.Tensor


class Extras(TypedDict):
    advantages: torch.Tensor
    loss_mask: torch.Tensor


def in_dataclasses(new_logprobs, batch: "Rollouts", config: Config = Config()):
    return plain(new_logprobs, batch.logprobs, batch.adv, batch.response_mask, config.clip)


def in_tuples(scores_: Pair, extras: Extras, /, clip=0.2):
    return plain(*scores_, extras["advantages"], extras["loss_mask"], clip)


def in_an_object(batch, clip=0.2):
    return plain(batch.log_probs, batch.old_log_probs, batch.advantages, batch.mask, clip)


def with_a_padding_mask(logp, logp_old, advs, padding_mask, clip=0.2):
    return plain(logp, logp_old, advs, ~padding_mask, clip)


def with_labels(logits, labels, old_logprobs, advantages, clip=0.2):
    logprobs = -F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return plain(logprobs, old_logprobs[:, 1:], advantages, labels[:, 1:] != -100, clip)


def with_a_prompt_in_the_mask(logits, input_ids, old_log_probs, advantages, loss_mask, clip=0.2):
    return plain(
        scores_of(logits[:, :-1], input_ids[:, 1:]), old_log_probs, advantages, loss_mask[:, 1:], clip
    )


def runs_backward(logprobs, old_logprobs, advantages, mask, clip=0.2):
    (loss := plain(logprobs, old_logprobs, advantages, mask, clip)).backward()
    return {"loss": loss.item()}


def update(policy, optimizer, batch, clip=0.2):
    mask = batch["completion_mask"]
    for rows in torch.randperm(len(mask)).split(2):
        piece = {key: value[rows] for key, value in batch.items()}
        ids = piece["input_ids"].to("cpu")
        logits = policy(input_ids=ids, attention_mask=piece["attention_mask"]).logits
        loss = plain(
            scores_of(logits[:, :-1], ids[:, 1:]), piece["old_logps"], piece["advantages"], mask[rows], clip
        )
        (loss * mask[rows].sum() / mask.sum()).backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1e-3)
    optimizer.step()
    optimizer.zero_grad()


SHAPES = [
    *(Module, Module(), Module().forward, Trainer, Trainer.compute_loss, partial(plain, clip=0.3)),
    *(in_dataclasses, in_tuples, in_an_object, with_a_padding_mask, with_labels, runs_backward, update),
    with_a_prompt_in_the_mask,
]


@pytest.mark.parametrize("code", SHAPES, ids=lambda code: getattr(code, "__name__", type(code).__name__))
def test_every_shape_has_the_plain_functions_gradient(code):
    settings = {} if getattr(code, "__name__", "") == "forward" else {"clip": 0.05}
    found = []
    for each in (plain, code):
        with opened(each, settings) as subject:
            script = subject.batch(3, 4)
            script = batches.with_ratios(script, batches.noise(script, 0.3, 0))
            found.append(subject.run(script).gradient(script))
    np.testing.assert_allclose(*found, atol=1e-9)


@pytest.mark.parametrize("code", [Module, in_dataclasses, runs_backward])
def test_compare_takes_the_same_shapes(code):
    ours, theirs = (
        rl4llm.compare(x, vocab=2, targets=[0], length=2, group_size=2).rows[-1] for x in (plain, code)
    )
    assert (theirs.scale, theirs.variance) == pytest.approx((ours.scale, ours.variance))


def test_a_shared_configuration_is_not_held_to_fields_that_the_loss_never_reads(checks):
    (found,) = checks(in_dataclasses, "option-dropped.toggle").values()
    assert (found.status, found.figures) == ("pass", {"clip": "moves"})
    assert inputs_named(in_dataclasses) == {"logprobs", "old_logprobs", "advantages", "mask"}


def test_an_objects_own_token_ids_are_replaced_by_the_batchs(checks):
    class Loss:
        def __init__(self):
            self.pad_token_id, self.eos_token_id = 151643, 151645

        def __call__(self, logprobs, token_ids, advantages):
            return -masked_mean(advantages[:, None] * logprobs, token_ids != self.pad_token_id)

    found = checks(Loss(), "padding.masked-gradient", "wrong-tokens.pad-is-eos")
    assert [check.status for check in found.values()] == ["pass", "assumes"]


def test_group_ids_may_key_a_dict(checks):
    def advantage(token_level_rewards, response_mask, index):
        scores, groups = token_level_rewards.sum(-1), {}
        for row, score in enumerate(scores):
            groups.setdefault(index[row], []).append(score)
        means = torch.stack([torch.stack(groups[key]).mean() for key in index])
        return (scores - means)[:, None] * response_mask, scores

    assert (
        checks(advantage, "groups-mixed.reward-shift")["groups-mixed.reward-shift"].figures["baseline"]
        == "group"
    )


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        ("log_prob logps policy_log_probs per_token_logps pi_logprobs new_logp", "logprobs"),
        ("old_log_prob logp_old prev_logprobs old_action_log_probs", "old_logprobs"),
        ("ref_per_token_logps base_action_log_probs reference_policy_logprobs", "ref_logprobs"),
        ("rollout_log_probs sampling_per_token_logps vllm_logprobs", "sampler_logprobs"),
        ("action_mask completion_mask response_masks mb_loss_mask", "mask"),
        ("model policy student_logits", "logits"),
        ("beta clip_eps kl_coef reward_model chosen_logps old log_ratio policy_loss", None),
    ],
)
def test_spellings(names, meant):
    assert {meaning(name) for name in names.split()} == {meant}
