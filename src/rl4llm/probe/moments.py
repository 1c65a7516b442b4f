"""The mean and variance of a stream of group gradients, in one gradient-sized buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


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
        """The variance between prompts and within one, from each group's ⟨g_A, g_B⟩: see halves.py.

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
