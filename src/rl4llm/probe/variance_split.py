"""The variance of a group's gradient, split into that between prompts and that within one.

With μ(x) the mean gradient of prompt x, Var g = Var μ(x) + E Var(g | x). A group's responses share a
baseline, so they are not independent. Its two halves are, once each has a baseline of its own: then
⟨g_A, g_B⟩ estimates ‖μ(x)‖², and ‖g‖² − ⟨g_A, g_B⟩ the variance within the prompt.

That is unbiased for advantages that are a fixed multiple of r − group mean. A division by the group's
standard deviation is kept as the trainer made it, which moves part of ‖μ(x)‖² within; docs/evidence/probe.md
says how much.
"""

import torch
from torch import Tensor


def halves_of(size: int) -> tuple[slice, slice]:
    return slice(0, size // 2), slice(size // 2, size)


def half_advantages(advantages: Tensor) -> Tensor | None:
    """Advantages, (group, member), under which each half of a group estimates the group's mean gradient.

    A baseline of h responses keeps (h − 1)/h of the gradient, so a half H gets
    (A − mean of A over H)·((G − 1)/G)/((h − 1)/h). None if a half would have one response, or if the
    baseline is not the group's mean.
    """
    size = advantages.shape[1]
    if size < 4 or not advantages.mean(1).abs().max() <= 0.01 * advantages.abs().max():
        return None
    centred = []
    for half in halves_of(size):
        part = advantages[:, half]
        count = part.shape[1]
        # Equal advantages must give exact zeros, so that the passes can be skipped.
        part = part - part[:, :1]
        centred.append((part - part.mean(1, keepdim=True)) * (size - 1) / size * count / (count - 1))
    return torch.cat(centred, 1)
