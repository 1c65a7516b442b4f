"""Liger's fused GRPO loss. Options go to its constructor, as in `--set loss_type=luspo`."""

import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss


def loss(logits, token_ids, mask, advantages, ref_logprobs, old_logprobs, total_tokens, **options):
    liger = LigerFusedLinearGRPOLoss(compiled=False, **options)
    head = torch.eye(logits.shape[-1], dtype=logits.dtype)  # so that logits can pass as hidden states
    others = {"ref_per_token_logps": ref_logprobs, "old_per_token_logps": old_logprobs}
    return liger(logits, head, token_ids, mask, advantages, **others, num_items_in_batch=total_tokens)
