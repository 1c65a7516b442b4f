"""From groups' losses to the moments of their gradients, on one rank or several."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from rl4llm.probe.layouts import Gradient, Layout
from rl4llm.probe.moments import GradientMoments

Losses = Iterable[Tensor]


@dataclass(frozen=True)
class Passes:
    """Backward passes over a step's `groups` groups. Each is given as losses that add up to its own.

    Losses are multiplied by `loss_scale` only while they pass through the model, so that float16 neither
    overflows nor underflows. Gradients are multiplied by `gradient_scale`.
    """

    layout: Layout
    groups: int
    loss_scale: float = 1.0
    gradient_scale: float = 1.0
    retain_graph: bool = False

    def moments(self, own: Iterable[tuple[int, Losses]]) -> GradientMoments:
        """From this rank's losses of each group that it has a part in, in order.

        A rank computes its next group before it joins the sums of the groups before, so ranks work at once.
        """
        layout, scale = self.layout, self.gradient_scale / self.loss_scale
        moments = GradientMoments([layout.local(p) for p in layout.parameters], layout.total)
        nothing: Gradient = [None] * len(layout.parameters)
        reached = False
        for group, losses in own:
            gradient = self._gradient(losses)
            reached |= any(part is not None for part in gradient)
            while moments.groups < group:
                moments.add(layout.summed(nothing), scale)
            moments.add(layout.summed(gradient), scale)
            del gradient
        while moments.groups < self.groups:
            moments.add(layout.summed(nothing), scale)
        moments.reached = any(layout.ranks.gather(reached))
        moments.mean.clear()  # The halves need its memory.
        return moments

    def overlaps(self, own: Iterable[tuple[int, Losses, Losses]]) -> list[float]:
        """⟨g_A, g_B⟩ for each group, from the losses of its halves, and 0 for a group that no rank gives.

        Unless the layout is in lockstep, one rank gives the whole of both halves.
        """
        overlaps = torch.zeros(self.groups, dtype=torch.float64)
        for group, first, second in own:
            overlaps[group] = self._overlap(self._gradient(first), self._gradient(second))
        return (self.layout.weight * torch.stack(self.layout.ranks.gather(overlaps)).sum(0)).tolist()

    def _gradient(self, losses: Losses) -> Gradient:
        return self.layout.gradient(losses, self.loss_scale, self.retain_graph)

    def _overlap(self, first: Gradient, second: Gradient) -> float:
        scale = self.gradient_scale / self.loss_scale
        products = [
            (one.to_dense().float() * scale * (other.to_dense().float() * scale)).sum()
            for one, other in zip(first, second, strict=True)
            if one is not None and other is not None
        ]
        return float(sum(product.to(products[0].device) for product in products))
