"""From groups' losses to the mean and variance of their gradients, in one gradient-sized buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rl4llm.probe.layouts import Gradient, Layout


class GradientMoments:
    """Welford's update, keeping three numbers per group for the standard errors.

    With m the mean of the k groups before g, independence gives two unbiased estimates:
    k/(k+1)·‖g − m‖² of the variance, and ⟨g, m⟩ of the squared mean. The plain mean of the first
    is the sample variance. The k-weighted mean of the second is the mean of ⟨g_i, g_j⟩ over all
    pairs, which equals ‖ḡ‖² − variance/n without that subtraction's loss of precision.

    Where `parameters` are one rank's slices, `total` adds sums over them up over the ranks.
    """

    def __init__(self, parameters: Sequence[Tensor], total: Callable[[Tensor], Tensor] = torch.clone) -> None:
        self._total = total
        self.mean = [
            torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in parameters
        ]
        self.groups = 0
        self.reached = False  # Whether any loss so far depended on any parameter.
        self._norms: list[float] = []
        self._spreads: list[float] = []
        self._overlaps: list[float] = []

    @torch.no_grad()
    def add(self, gradient: Iterable[Tensor | None], scale: float = 1.0) -> None:
        """Take in `scale` times one group's gradient, where None stands for zeros."""
        seen = self.groups
        sums: dict[torch.device, list[Tensor]] = {}
        for mean, part in zip(self.mean, gradient, strict=True):
            value = torch.zeros_like(mean) if part is None else part.to_dense().to(mean) * scale
            overlap, norm = (value * mean).sum(), value.square().sum()
            value -= mean
            mean.add_(value, alpha=1 / (seen + 1))
            sums.setdefault(mean.device, []).append(torch.stack([value.square_().sum(), overlap, norm]))
        # One transfer per device, not one per parameter: each makes the host wait for the GPU.
        totals = torch.cat([torch.stack(rows).cpu().double() for rows in sums.values()]).sum(0)
        totals = self._total(totals)
        self.groups += 1
        self._norms.append(totals[2].item())
        if seen:
            self._spreads.append(totals[0].item() * seen / (seen + 1))
            self._overlaps.append(totals[1].item())

    @property
    def finite(self) -> bool:
        """False once a gradient has held an infinity or a NaN."""
        return all(map(math.isfinite, self._spreads + self._overlaps))

    def variance(self) -> tuple[float, float | None]:
        """The trace of the covariance, from two groups on, and its standard error, from three."""
        return _weighted_mean(self._spreads, np.ones(self.groups - 1))

    def squared_mean(self) -> tuple[float, float | None]:
        """The squared norm of the mean, and a standard error that errs on the high side.

        The overlaps share their running mean. Treating them as independent is right when there is
        no signal, and gives a third of the true variance when signal dominates: hence √3.
        Where no two gradients overlap, as when only one is not zero, there is no error to estimate.
        """
        value, stderr = _weighted_mean(self._overlaps, np.arange(1.0, self.groups))
        return value, math.sqrt(3) * stderr if stderr is not None and any(self._overlaps) else None

    def split(self, overlaps: Sequence[float]) -> dict[str, float | None]:
        """The variance between prompts and within one, from each group's ⟨g_A, g_B⟩: see variance_split.py.

        The first is the mean overlap less the squared mean. Their errors are added as if independent, which
        errs on the high side.
        """
        equal = np.ones(self.groups)
        within, within_stderr = _weighted_mean(np.subtract(self._norms, overlaps).tolist(), equal)
        errors = (_weighted_mean(overlaps, equal)[1] or 0.0, self.squared_mean()[1] or 0.0)
        return {
            "grad_variance_between": self.variance()[0] - within,
            "grad_variance_between_stderr": math.hypot(*errors) if self.groups > 2 and any(errors) else None,
            "grad_variance_within": within,
            "grad_variance_within_stderr": within_stderr if self.groups > 2 else None,
        }


def _weighted_mean(values: Sequence[float], weights: np.ndarray) -> tuple[float, float | None]:
    shares = weights / weights.sum()
    mean = float(shares @ values)
    if len(values) < 2:
        return mean, None
    residuals = shares * (np.asarray(values) - mean)
    # Dividing by 1 − share undoes each value's pull on the mean that it is compared with.
    return mean, math.sqrt((residuals**2 / (1 - shares)).sum())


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
