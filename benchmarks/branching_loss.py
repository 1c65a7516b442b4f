"""GRPO's loss with a branch on a tensor, as code that logs its metrics has."""

import rl4llm


@rl4llm.separable
def grpo(logprobs, old_logprobs, mask, advantages):
    ratio, advantages = (logprobs - old_logprobs).exp(), advantages[:, None]
    objective = (ratio * advantages).minimum(ratio.clamp(0.8, 1.2) * advantages)
    loss = -((objective * mask).sum(1) / mask.sum(1)).mean()
    return loss, {"ratio": ratio.mean().item()}
