"""Figures with intervals, from the inner products of weighted sums of a pool's gradients.

An estimator's mean and the true gradient share a prompt's responses, so their product would be biased.
Different prompts are independent, so every product is taken over pairs of different prompts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.exact.figures import from_inner_products
from rl4llm.planning.intervals import MIN_PROMPTS, Blocks, Interval, Statistic
from rl4llm.planning.pool import Pool
from rl4llm.planning.weights import View, Weighing
from rl4llm.plumbing.progress import working

# The numbers that are held of all blocks' sums at a time.
_HELD = 20_000_000
# With fewer prompts whose responses differ, the spread between prompts says nothing about the error.
MIN_VARYING = 3
_FIGURES = ("scale", "cosine", "variance", "useful_snr")


class Products:
    """Means over pairs of prompts. Ask with `pair`, then call `compute` once, before any is evaluated."""

    def __init__(self, pool: Pool, blocks: Blocks) -> None:
        self.pool, self.blocks = pool, blocks
        self._vectors: dict[bytes, int] = {}
        self._means: dict[tuple[int, int], Statistic | None] = {}

    def pair(self, left: Array, right: Array) -> Statistic:
        """⟨a, b⟩, for the means over prompts of the scores under these weights, (prompt, rollout)."""
        low, high = sorted(
            self._vectors.setdefault(each.astype("f8").tobytes(), len(self._vectors))
            for each in (left, right)
        )
        self._means[low, high] = None
        return lambda changes: self._means[low, high](changes)  # type: ignore[misc]

    def compute(self) -> None:
        """One pass over the pool's gradients, a band of their columns at a time."""
        pool, count, width = self.pool, self.blocks.count, self.pool.origin.width
        weights = np.array([np.frombuffer(each) for each in self._vectors]).reshape(
            -1, len(pool), pool.rollouts
        )
        # Each vector is brought to about unit size, so that float32 neither overflows nor underflows.
        sizes = np.abs(weights).max((1, 2)) * np.sqrt(pool.grams.max())
        sizes[sizes == 0] = 1.0
        weights = (weights / sizes[:, None, None]).astype("f4")
        products = {pair: np.zeros((count, count)) for pair in self._means}
        band = max(_HELD // (len(weights) * count), 1)
        with working("multiplying the gradients", width) as advance:
            for start in range(0, width, band):
                sums = np.zeros((len(weights), count, min(band, width - start)), dtype="f4")
                for prompt, block in enumerate(self.blocks.of):
                    sums[:, block] += weights[:, prompt] @ pool.gradients(prompt, slice(start, start + band))
                for (left, right), product in products.items():
                    product += sums[left] @ sums[right].T
                advance(band)
        for (left, right), product in products.items():
            self._means[left, right] = self.blocks.pair_mean(product * sizes[left] * sizes[right])


class Target:
    """The gradient of the mean of some quantity of a response."""

    def __init__(self, products: Products, view: View, values: Array) -> None:
        self.weights = view.gradient_of(values)
        self.square = products.pair(self.weights, self.weights)
        self.blocks = products.blocks
        self.varying = int((np.fmax.reduce(values * 1.0, 1) > np.fmin.reduce(values * 1.0, 1)).sum())

    @cached_property
    def size(self) -> Interval | None:
        """Its squared norm, not yet held at 0 or above."""
        return self.blocks.interval(self.square, squared=True) if self.varying >= MIN_VARYING else None

    @property
    def found(self) -> bool:
        """Whether it can be told from zero."""
        return _positive(self.size)

    def share_of(self, product: Statistic) -> Interval | None:
        """Another gradient's product with this one, over this one's squared norm."""
        if not self.found:
            return None
        return self.blocks.interval(lambda changes: product(changes) / self.square(changes))


class Truth:
    """The true gradients of a view: `total` is g, and `measures` are what drifts are taken along."""

    def __init__(self, products: Products, view: View) -> None:
        self.view = view
        self.total = Target(products, view, view.total)
        self.measures = {name: Target(products, view, values) for name, values in view.measures.items()}


@dataclass(frozen=True)
class Figures:
    """Each figure or drift that could be given, and for each that could not, why."""

    values: dict[str, Interval | None]
    drift: dict[str, Interval | None]
    reasons: dict[str, str]


class Estimate:
    """One estimator at one group size, against a truth."""

    def __init__(self, products: Products, truth: Truth, weighing: Weighing) -> None:
        self.truth, self.weighing, self.blocks = truth, weighing, products.blocks
        self._origin, self._factor = products.pool.origin, self.blocks.factor(weighing.without)
        self._along = products.pair(weighing.mean, truth.total.weights)
        self._signal, self._square = (
            products.pair(weighing.mean, weighing.mean),
            self.blocks.mean(weighing.square),
        )
        self._drifts = {
            name: products.pair(weighing.mean, each.weights) for name, each in truth.measures.items()
        }

    def statistic(self, name: str) -> Statistic:
        """One of the figures of `from_inner_products`."""

        def figure(changes: Array) -> Array:
            factor, signal = self._factor(changes), self._signal(changes)
            return from_inner_products(
                square=self.truth.total.square(changes),
                along=factor * self._along(changes),
                signal=factor**2 * signal,
                variance=factor**2 * (self._square(changes) - signal),
            )[name]

        return figure

    @cached_property
    def figures(self) -> Figures:
        if (prompts := len(self.weighing.square)) < MIN_PROMPTS:
            few = f"errors come from the spread between at least {MIN_PROMPTS} prompts, and it has {prompts}"
            keys = [*_FIGURES, *(f"drift.{name}" for name in self._drifts)]
            return Figures(dict.fromkeys(_FIGURES), dict.fromkeys(self._drifts), dict.fromkeys(keys, few))
        reasons, values = {}, {}
        active = int((self.weighing.square > 0).sum())
        for name in _FIGURES:
            why = self._why_not(name, active)
            values[name] = found = (
                None if why else self.blocks.interval(self.statistic(name), name == "useful_snr")
            )
            if found is None:
                reasons[name] = why or "its divisor cannot be told from zero"
            elif name in ("cosine", "variance"):
                values[name] = found.within(-1, 1) if name == "cosine" else found.within(0)
        drift: dict[str, Interval | None] = dict.fromkeys(self._drifts)
        for name, target in self.truth.measures.items():
            if target.varying < MIN_VARYING:
                reasons[f"drift.{name}"] = f"it {_differs(target.varying)}"
            elif active < MIN_VARYING:
                reasons[f"drift.{name}"] = _inactive(active)
            else:
                drift[name] = self._drift(name)
        return Figures(values, drift, reasons)

    def _why_not(self, name: str, active: int) -> str | None:
        total = self.truth.total
        if name != "variance" and total.varying < MIN_VARYING:
            return f"the reward {_differs(total.varying)}"
        if name != "variance" and not total.found:
            return "the true gradient cannot be told from zero in this pool"
        if active < MIN_VARYING:
            return _inactive(active)
        if name == "cosine" and not _positive(self.blocks.interval(self._signal, squared=True)):
            return "the estimator's mean cannot be told from zero in this pool"
        if name in ("variance", "useful_snr") and self.truth.view.limit < self._origin.max_tokens:
            return "the noise under a shorter limit needs a pool drawn with that limit"
        if name == "useful_snr" and not _positive(self.blocks.interval(self.statistic("variance"))):
            return "the variance cannot be told from zero in this pool"
        return None

    def _drift(self, name: str) -> Interval | None:
        found = self.blocks.interval(lambda changes: self._factor(changes) * self._drifts[name](changes))
        if found is None or self._origin.width == self._origin.parameters:
            return found
        # The sketch's own error is the same in every pool, so no spread between prompts shows it.
        squares = [
            each(np.zeros((1, self.blocks.count)))[0]
            for each in (self._signal, self.truth.measures[name].square)
        ]
        return found.widened(np.sqrt((np.prod(np.maximum(squares, 0)) + found.value**2) / self._origin.width))

    @property
    def useful(self) -> bool:
        """Whether its useful SNR is known to be above zero."""
        return _positive(self.figures.values["useful_snr"])

    def over(self, other: "Estimate", times: float = 1.0) -> Interval | None:
        """Its useful SNR over the other's. They share responses, so this is known better than either."""
        if not (other.useful and self.figures.values["useful_snr"]):
            return None
        own, theirs = self.statistic("useful_snr"), other.statistic("useful_snr")
        return self.blocks.interval(lambda changes: times * own(changes) / theirs(changes))

    def least_prompts(self) -> float | None:
        """A lower bound on 1/useful SNR, which needs no signal to have been found."""
        snr = (
            self.blocks.interval(self.statistic("snr"), squared=True)
            if self.figures.values["variance"]
            else None
        )
        return 1 / snr.high if snr and snr.high > 0 else None


def quietest(estimates: Sequence[Estimate]) -> Estimate | None:
    """The one with the highest useful SNR, among those that are known to have one."""
    useful = [each for each in estimates if each.useful]
    return max(useful, key=lambda each: each.figures.values["useful_snr"].value, default=None)  # type: ignore[union-attr]


def _positive(interval: Interval | None) -> bool:
    return interval is not None and interval.sign > 0


def _differs(prompts: int) -> str:
    if not prompts:
        return "is the same for all of a prompt's responses, on every prompt"
    return f"differs between responses on only {prompts} prompt{'s' * (prompts > 1)}"


def _inactive(prompts: int) -> str:
    return f"the estimator gives a gradient on {f'only {prompts}' if prompts else 'none'} of the prompts"
