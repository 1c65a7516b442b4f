"""Each response's gradient as a short vector with the same inner products, in a chosen geometry.

A parameter is seen as a matrix: its first axis against all the others. Entry (i, j) of a gradient is
multiplied by a factor of its row and one of its column, and added to the place that its index gives modulo a
prime. The factors hold random signs, which makes inner products unbiased, with an error of about
‖a‖·‖b‖/√WIDTH (a count sketch; Charikar, Chen and Farach-Colton, 2002). Up to WIDTH parameters nothing is
folded, and inner products are exact.

The factors also hold the geometry. Adam divides a coordinate by the root of its second moment v, so its inner
product is the plain one after scaling by v^(−1/4). Here v is a row's mean times a column's over the matrix's,
as in Adafactor (arXiv:1804.04235), which a few responses can estimate and a small file can hold.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rl4llm.core.arrays import Array
from rl4llm.networks.runner import Weights, wide

WIDTH = 32_771
# The entries of gradient that are written out at a time, on a CPU and on a GPU.
_CHUNK = {True: 1_000_000, False: 64_000_000}
# No row or column counts as quieter than this share of the mean, since a few responses cannot show that.
_FLOOR = 1e-3

# For each parameter, by name: the factors of its rows and of its columns.
Scales: TypeAlias = Mapping[str, tuple[Array, Array]]


class Sink(Protocol):
    """Takes parts of each response's gradient, as a backward pass finds them."""

    def outer(self, name: str, left: Tensor, right: Tensor) -> None:
        """Σ_t left_t·right_tᵀ, from (response, position, row) and (response, position, column)."""

    def rows(self, name: str, ids: Tensor, values: Tensor) -> None:
        """`values`, (response, position, column), in the rows `ids`, (response, position)."""

    def whole(self, name: str, gradients: Tensor) -> None:
        """(response, *the parameter's shape)."""


def _sides(weight: Tensor) -> tuple[int, int]:
    rows = len(weight) if weight.ndim else 1
    return rows, weight.numel() // max(rows, 1)


def _written_out(left: Tensor, right: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Σ_t left_t·right_tᵀ in blocks: their responses, their rows and their entries."""
    chunk, rows, columns = _CHUNK[left.device.type == "cpu"], left.shape[-1], right.shape[-1]
    responses, height = max(chunk // (rows * columns), 1), max(chunk // columns, 1)
    for some in (slice(start, start + responses) for start in range(0, len(left), responses)):
        for band in (slice(start, start + height) for start in range(0, rows, height)):
            yield some, band, left[some, :, band].mT @ right[some]


class Sketcher:
    """The map from gradients to sketches. The same names and shapes give the same map on any machine."""

    def __init__(self, weights: Weights, scales: Scales | None = None) -> None:
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        self.starts: dict[str, int] = {}
        self.count = 0
        for name, weight in weights.items():
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            sizes = (1.0, 1.0) if scales is None else scales[name]
            rows, columns = (
                torch.tensor(size * np.where(rng.random(side) < 0.5, 1.0, -1.0), dtype=wide(weight.dtype))
                for side, size in zip(_sides(weight), sizes, strict=True)
            )
            self.factors[name] = rows.to(weight.device), columns.to(weight.device)
            self.starts[name], self.count = self.count, self.count + weight.numel()
        self.width = min(self.count, WIDTH)

    def blank(self, responses: int) -> "Sketches":
        like = next(iter(self.factors.values()))[0]
        return Sketches(self, like.new_zeros(responses, self.width))


class Sketches:
    """A `Sink` that adds up `values`, (response, width)."""

    def __init__(self, sketcher: Sketcher, values: Tensor) -> None:
        self.sketcher, self.values = sketcher, values

    def outer(self, name: str, left: Tensor, right: Tensor) -> None:
        rows, columns = self.sketcher.factors[name]
        for some, band, block in _written_out(left * rows, right * columns):
            self._fold(some, self.sketcher.starts[name] + band.start * len(columns), block.flatten(1))

    def rows(self, name: str, ids: Tensor, values: Tensor) -> None:
        rows, columns = self.sketcher.factors[name]
        places = ids[..., None] * len(columns) + torch.arange(len(columns), device=ids.device)
        places = (places + self.sketcher.starts[name]) % self.sketcher.width
        scaled = (values * rows[ids][..., None] * columns).to(self.values)
        self.values.scatter_add_(1, places.flatten(1).to(scaled.device), scaled.flatten(1))

    def whole(self, name: str, gradients: Tensor) -> None:
        rows, columns = self.sketcher.factors[name]
        scaled = gradients.reshape(-1, len(rows), len(columns)) * rows[:, None] * columns
        self._fold(slice(None), self.sketcher.starts[name], scaled.flatten(1))

    def _fold(self, some: slice, start: int, entries: Tensor) -> None:
        target, width = self.values[some], self.sketcher.width
        start %= width
        first, rest = entries[:, : width - start], entries[:, width - start :]
        rounds, left_over = divmod(rest.shape[1], width)
        target[:, start : start + first.shape[1]] += first.to(target)
        if rounds:
            target += rest[:, : rounds * width].unflatten(1, (rounds, width)).sum(1).to(target)
        target[:, :left_over] += rest[:, rounds * width :].to(target)


class Moments:
    """A `Sink` that sums squared gradients over responses, by row and by column."""

    def __init__(self, weights: Weights) -> None:
        self.sums = {
            name: tuple(weight.new_zeros(side, dtype=wide(weight.dtype)) for side in _sides(weight))
            for name, weight in weights.items()
        }

    def outer(self, name: str, left: Tensor, right: Tensor) -> None:
        dtype = self.sums[name][0].dtype
        for _, band, block in _written_out(left.to(dtype), right.to(dtype)):
            self.add(name, block.square_().sum(0), band)

    def rows(self, name: str, ids: Tensor, values: Tensor) -> None:
        rows, columns = self.sums[name]
        for own, value in zip(ids, values.to(rows.dtype), strict=True):
            touched, place = own.unique(return_inverse=True)
            squares = value.new_zeros(len(touched), len(columns)).index_add_(0, place, value).square_()
            self.add(name, squares, touched)

    def whole(self, name: str, gradients: Tensor) -> None:
        self.add(name, gradients.to(self.sums[name][0].dtype).square().sum(0))

    def add(self, name: str, squares: Tensor, band: slice | Tensor = slice(None)) -> None:
        """Add the squares of some rows, or of the whole parameter."""
        rows, columns = self.sums[name]
        squares = squares.reshape(-1, len(columns)).to(rows)
        rows[band] += squares.sum(1)
        columns += squares.sum(0)

    def scales(self, count: int, tables: Collection[str] = (), tokens: int = 1) -> Scales:
        """The factors of v^(−1/4), where v is these sums over `count`.

        Args:
            count: how many gradients were added.
            tables: the parameters with a row for each token. Most tokens were never met, so each row counts
                as met once more.
            tokens: how many tokens those gradients came from.
        """
        sums = {
            name: [each.cpu().double().numpy() / count for each in pair] for name, pair in self.sums.items()
        }
        means = {name: rows.sum() / (len(rows) * len(columns)) for name, (rows, columns) in sums.items()}
        usual = np.median([each for each in means.values() if each > 0] or [1.0])
        found = {}
        for name, (rows, columns) in sums.items():
            if not means[name] > 0:
                # As for LoRA's A while B is zero, or an expert that no token reached.
                found[name] = np.full(len(rows), usual**-0.25), np.ones(len(columns))
                continue
            floor = rows.sum() / tokens if name in tables else _FLOOR * rows.mean()
            relative = columns / columns.mean()
            found[name] = ((rows + floor) / len(columns)) ** -0.25, (relative + _FLOOR) ** -0.25
        return {name: (rows.astype("f4"), columns.astype("f4")) for name, (rows, columns) in found.items()}
