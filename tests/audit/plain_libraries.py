"""Gradients of Liger's, TorchRL's and unsloth-zoo's own losses, with no part of the audit involved."""

import itertools
import os
from types import SimpleNamespace

import torch

POLICY, REFERENCE = torch.tensor([0.8, 0.2]), torch.tensor([0.3, 0.7])


def _liger(logits, tokens, mask, advantages, reference, **options):
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(compiled=False, **options)
    return loss(logits, torch.eye(2), tokens, mask, advantages, ref_per_token_logps=reference)[0]


def _unsloth(logits, tokens, mask, advantages, reference, beta, **options):
    os.environ["UNSLOTH_ZOO_DISABLE_GPU_INIT"] = "1"
    from unsloth_zoo.rl_replacements import grpo_compute_loss

    scores = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    return grpo_compute_loss(reference, scores, None, None, tokens, mask, beta, advantages, **options)[0]


def liger_padding(loss_type):
    """The size of the gradient at each position of one token and three pads."""
    logits, tokens = POLICY.log().repeat(1, 4, 1).requires_grad_(), torch.zeros(1, 4, dtype=torch.long)
    mask, reference = torch.tensor([[1.0, 0, 0, 0]]), REFERENCE.log()[tokens]
    options = {"loss_type": loss_type, "importance_sampling_level": "sequence"}
    _liger(logits, tokens, mask, torch.zeros(1), reference, **options).backward()
    return logits.grad[0].norm(dim=-1).tolist()


def share_of_reverse_kl(library, level, length=4):
    """The corrected KL's expected gradient on independent tokens: 0 is the forward KL's, 1 the reverse's."""
    parameters = POLICY.log().requires_grad_()
    options = {"beta": 1.0, "use_bias_correction_kl": True, "importance_sampling_level": level}
    for response in itertools.product((0, 1), repeat=length):
        tokens = torch.tensor([response])
        batch = parameters.repeat(1, length, 1), tokens, torch.ones(1, length), torch.zeros(1)
        loss = {"liger": _liger, "unsloth": _unsloth}[library](*batch, REFERENCE.log()[tokens], **options)
        (POLICY[tokens].prod() * loss).backward()
    log_ratio = (POLICY / REFERENCE).log()
    forward, reverse = POLICY - REFERENCE, POLICY * (log_ratio - POLICY @ log_ratio)
    return float((parameters.grad - forward)[0] / (reverse - forward)[0])


def torchrl_gradient(name, ratio=1.0, advantage=0.0, pads=0, **options):
    """Of one token's first logit."""
    from tensordict import TensorDict
    from torchrl.modules.distributions import LLMMaskedCategorical
    from torchrl.objectives.llm import grpo

    logits = POLICY.log().repeat(1, 1 + pads, 1).requires_grad_()
    tokens, mask = torch.zeros(1, 1 + pads, dtype=torch.long), torch.arange(1 + pads)[None] == pads
    actor = SimpleNamespace(get_dist=lambda *_, **__: LLMMaskedCategorical(logits=logits, mask=mask))
    batch = {
        "tokens": {"full": tokens},
        "log_probs": {"full": (POLICY / ratio).log()[tokens]},
        "next": {"ref_log_probs": {"full": REFERENCE.log()[tokens]}},
        "advantage": torch.full((1, 1 + pads, 1), advantage),
    }
    out = getattr(grpo, name)(actor, entropy_bonus=False, **options)(TensorDict(batch, 1))
    sum(term for key, term in out.items() if key.startswith("loss_")).backward()
    return float(logits.grad[0, pads, 0])
