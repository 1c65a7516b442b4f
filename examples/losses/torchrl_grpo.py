"""TorchRL's losses for language models, as in `--set name=CISPOLoss` or `--set kl_to_ref_coeff=0.1`."""

from types import SimpleNamespace

from tensordict import TensorDict
from torchrl.objectives.llm import grpo


def loss(logprobs, old_logprobs, ref_logprobs, token_advantages, mask, name="GRPOLoss", kl_to_ref_coeff=None):
    dist = SimpleNamespace(mask=mask > 0, log_prob=lambda tokens: logprobs)
    actor = SimpleNamespace(get_dist=lambda *_, **__: dist)
    module = getattr(grpo, name)(actor, entropy_bonus=False, kl_to_ref_coeff=kl_to_ref_coeff)
    full = {"tokens.full": mask, "log_probs.full": old_logprobs, "next.ref_log_probs.full": ref_logprobs}
    batch = TensorDict(full | {"advantage": token_advantages[..., None]}, len(mask)).unflatten_keys()
    return sum(term for key, term in module(batch).items() if key.startswith("loss_"))
