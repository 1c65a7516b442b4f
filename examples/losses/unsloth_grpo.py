"""unsloth-zoo's GRPO loss. Options go to it, as in `--set importance_sampling_level=sequence`."""

import os

os.environ["UNSLOTH_ZOO_DISABLE_GPU_INIT"] = "1"
from unsloth_zoo.rl_replacements import grpo_compute_loss


def loss(logprobs, old_logprobs, ref_logprobs, token_ids, mask, advantages, total_tokens, beta=0.04, **more):
    arguments = ref_logprobs, logprobs, old_logprobs, None, token_ids, mask, beta, advantages
    return grpo_compute_loss(*arguments, num_items_in_batch=total_tokens, **more)
