"""The route for weights that depend on the other responses only through their rewards and lengths.

Responses with the same reward and length form a *class*, and a *mix* n says how many of each class a group
holds. A response's term u of ĝ is then a function of itself and the mix, so each response is weighed once per
mix. Given the mix the members are independent. With μ_c = E[u | class c, n], by the law of total variance,

    E ĝ    = Σ_n P(n)·Σ_c n_c·μ_c
    E‖ĝ‖² = Σ_n P(n)·(‖Σ_c n_c·μ_c‖² + Σ_c n_c·(E[‖u‖² | c, n] − ‖μ_c‖²))

Most responses are weighed more than once, in other company and other places. Weights that then differ refute
the declaration. Some of that company is chosen from all responses alike, and some is drawn as the sampler
draws it, since a few responses may hold nearly all of the chance.
"""

import math
from collections.abc import Iterator

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.exact.group.tables import Counts
from rl4llm.exact.group.weighing import (
    CHUNK,
    MAX_SECONDS,
    Sums,
    Weighing,
    seconds_per_group,
    stacked,
    trial_groups,
    unstacked,
)
from rl4llm.exact.response.geometry import Weights, response_inner, summed_gradient
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import NoRoute
from rl4llm.plumbing.progress import working

MAX_MIXES, MAX_ENTRIES = 5_000, 400_000_000
# Further groups of each mix: chosen from all responses alike, with one response for all of a class, and
# drawn by the responses' chances. The likely mixes get more of the last.
_CHOSEN, _ALIKE, _DRAWN = 2, 2, 2
# Below this, the chances within a class no longer add up to 1.
_LEAST = 1e-290
# Weights that differ by less than this share of the largest are the same, even in float32.
_SAME = {"float64": 1e-6, "float32": 1e-4}


class Separable(Weighing):
    name = "mixes"

    def __init__(self, responses: Listed, size: int) -> None:
        super().__init__(responses, size)
        estimator, language = self.estimator, responses.task.language
        if estimator.structure.entangled:
            raise NoRoute(estimator.structure.entangled)
        if estimator.others_shown or (estimator.spans_batch and 1 < estimator.groups_per_batch < math.inf):
            raise NoRoute("the rest of the batch enters its weights")
        if estimator.dynamic and estimator.mask_truncated:
            raise NoRoute("a group that is kept cannot be told from one that is wholly masked")
        # Dynamic sampling looks at the rewards before a KL term, and an advantage at those after it.
        keys = np.stack(
            np.broadcast_arrays(responses.rewards, responses.every.rewards, responses.lengths), -1
        )
        self.labels = np.array([np.unique(each, axis=0, return_inverse=True)[1].ravel() for each in keys])
        self.labels[~responses.drawn[..., 0]] = -1
        count, refusal = (
            int(self.labels.max()) + 1,
            "a group has too many possible mixes of rewards and lengths",
        )
        if Counts.rows(count, size) > MAX_MIXES:
            raise NoRoute(refusal)
        self.mixes = Counts(count, size)
        self.members = [[np.flatnonzero(own == label) for label in range(count)] for own in self.labels]
        sizes, counts = np.array([list(map(len, own)) for own in self.members])[:, None], self.mixes.counts
        # How many groups it takes to seat every response, (prompt, mix); none if the mix cannot occur.
        seats = np.ceil(divide(sizes, counts)).max(-1).astype(int)
        self.groups = seats * ((sizes > 0) | (counts == 0)).all(-1)
        self.within = self.labels[:, None] == self.mixes.classes[:, None]
        self.p = (responses.chances[:, None] * self.within).sum(-1)
        # Each response's chance within each class, (prompt, class, response), and each mix's, (prompt, mix).
        self.given = divide(responses.chances[:, None] * self.within, self.p[..., None])
        self.chances = np.array([self.mixes.chances(each) for each in self.p]) * (self.groups > 0)
        self.drawn = _DRAWN + (self.chances * trial_groups(self.bound, size)).round().astype(int)
        self.work = self.groups + (self.groups > 0) * (_CHOSEN + _ALIKE + self.drawn)
        self.weighed = int(self.work.sum())
        rows = self.weighed * size + np.count_nonzero(counts) * self.labels.size
        if rows * language.length * language.vocab > MAX_ENTRIES:
            raise NoRoute(refusal)
        if self.weighed * seconds_per_group(estimator) > MAX_SECONDS:
            raise NoRoute(f"it would be run on {self.weighed:,} groups, which takes too long")

    def _groups(self) -> Iterator[tuple[Batch, Array]]:
        """One group for each mix, since a normaliser reads only rewards and lengths."""
        firsts, counts = self.within.argmax(-1), self.mixes.counts
        classes = np.tile(self.mixes.classes, len(counts)).repeat(counts.ravel()).reshape(-1, 1, self.size)
        prompts = np.arange(len(firsts))[:, None, None, None]
        yield self.bound.batch(self.responses.every[prompts, firsts[prompts, classes]]), self.chances

    def _sum(self, squares: bool) -> Sums:
        responses, rng = self.responses, np.random.default_rng(0)
        within, p, given, chances = self.within, self.p, self.given, self.chances
        # The chance of the others' classes, (prompt, mix, class): no division by a class's own tiny chance.
        around = np.array([self.mixes.given_one(each) for each in p]) * (self.groups > 0)[..., None]
        table, (square, kept, clipped, tokens) = np.zeros(1), np.zeros((4, len(p)))
        with working("Weighing each response in each mix of rewards and lengths", self.weighed) as advance:
            for mix in np.flatnonzero(self.groups.any(0)).tolist():
                counts, found = self.mixes.counts[mix], self._table(mix, rng)
                weights, seats = unstacked(found[..., :-1]), np.einsum("c,pcy->py", counts, given)
                company = self.size * np.einsum("pc,pcy->py", around[:, mix], within)
                table = table + company[..., None, None] * np.concatenate(
                    [found[..., :-1], np.abs(found[..., :1])], axis=-1
                )
                keeps = chances[:, mix] * (found[..., 1].any((1, 2)) | (not self.estimator.dynamic))
                kept += keeps
                clipped += keeps * dots(seats, found[..., -1].sum(-1))
                tokens += keeps * (seats @ responses.lengths)
                if squares:
                    square += chances[:, mix] * self._square(weights, counts, given)
                advance(self.work[:, mix].sum())
        return Sums(unstacked(table[..., :-1]), table[..., -1], square, kept, clipped, tokens)

    def by_mix(self) -> Iterator[tuple[Array, Array, Weights]]:
        """Each mix that can occur: its counts, each prompt's chance of it, and the responses' weights."""
        rng = np.random.default_rng(0)
        for mix in np.flatnonzero(self.groups.any(0)).tolist():
            yield self.mixes.counts[mix], self.chances[:, mix], unstacked(self._table(mix, rng)[..., :-1])

    def _square(self, weights: Weights, counts: Array, given: Array) -> Array:
        """E[‖ĝ‖² | the mix]. `given` is (prompt, class, response): its chance within the class."""
        every = self.responses.every
        own = response_inner(self.bound, every, weights, weights).sum(-1)
        second, total = np.einsum("c,pcy,py->p", counts, given, own), np.zeros(1)
        for label in np.flatnonzero(counts):
            mean = summed_gradient(self.bound, every, weights.times(given[:, label, :, None]))
            second -= counts[label] * dots(mean, mean)
            total = total + counts[label] * mean
        return second + dots(total, total)

    def _seated(self, prompt: int, mix: int, rng: np.random.Generator) -> Array:
        """Groups of this mix that hold every response of its classes between them, (group, member)."""
        groups, blocks = self.groups[prompt, mix], []
        for label in np.flatnonzero(counts := self.mixes.counts[mix]):
            members, count = self.members[prompt][label], counts[label]
            chances = self.given[prompt, label, members] if self.p[prompt, label] > _LEAST else None
            company = (
                np.resize(rng.permutation(members), (groups, count)),
                rng.choice(members, (_CHOSEN, count)),
                rng.choice(members, (_ALIKE, 1)).repeat(count, axis=1),
                rng.choice(members, (self.drawn[prompt, mix], count), p=chances),
            )
            blocks.append(np.concatenate(company))
        return rng.permuted(np.concatenate(blocks, axis=1), axis=1)

    def _table(self, mix: int, rng: np.random.Generator) -> Array:
        """Each response's `stacked` weights in this mix, then whether it is clipped; 0 if it is not in it."""
        seated = {
            prompt: self._seated(prompt, mix, rng) for prompt in map(int, np.flatnonzero(self.groups[:, mix]))
        }
        prompts = np.concatenate([np.full(each.shape, prompt) for prompt, each in seated.items()])
        members, language = np.concatenate(list(seated.values())), self.responses.task.language
        pieces = math.ceil(members.size * language.length * language.vocab / CHUNK)
        found = np.concatenate(
            [
                self._weights(prompts[part], members[part])
                for part in np.array_split(np.arange(len(members)), pieces)
            ]
        )
        table = np.zeros((*self.labels.shape, *found.shape[2:]))
        table[prompts, members] = found
        gaps, finite = np.abs(table[prompts, members] - found)[..., :-1], np.isfinite(found[..., :-1])
        # Equal rewards leave weights of pure rounding, which is small beside a token's share.
        largest = np.abs(found[..., :-1]).max((1, 2, 3), keepdims=True, where=finite, initial=0.0)
        if (differ := (gaps > _SAME[self.estimator.structure.precision] * largest).any((1, 2, 3))).any():
            rows = np.flatnonzero(differ)[:64]
            self._weights(prompts[rows], members[rows], twice=True)
            raise UsageError(
                f"{self.estimator.name} is marked separable, but a response's weights change with the other "
                "responses' tokens or order: remove the mark"
            )
        return table

    def _weights(self, prompts: Array, members: Array, twice: bool = False) -> Array:
        batch = self.bound.batch(self.responses.every[prompts[:, None], members[:, None]], self._large_batch)
        found = self._weigh(batch, twice)
        clipped = self.estimator.clipped(batch, np.sign(found.advantages))
        return np.concatenate([stacked(found), clipped[..., None]], axis=-1)[:, 0]
