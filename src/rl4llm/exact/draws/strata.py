"""Routes for stratified groups, whose members are independent but each have a distribution of their own."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, combinations_with_replacement

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.estimators.batch import Batch
from rl4llm.exact.draws.intervals import strata
from rl4llm.exact.draws.listed import Dependent, by_classes
from rl4llm.exact.group.linear import Linear
from rl4llm.exact.group.weighing import Sums, stacked, unstacked
from rl4llm.exact.response.geometry import Weights, response_inner, summed_gradient
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import NoRoute, TooMany
from rl4llm.plumbing.progress import working

MAX_MIXES = 5_000
# Of (gradient, case, position) in the strata's gradients, and of the entries of those held at once.
MAX_WORK, MAX_HELD = 1_500_000_000, 60_000_000
# Further groups of each mix, drawn by their chances, on which the weights must come out the same.
_DRAWN = 16


def _check_gradients(responses: Listed, held: int, times: int) -> None:
    work = held * times * responses.every.mask.size
    if (
        work > MAX_WORK
        or held * max(responses.chances.size, responses.policies.current.probs.size) > MAX_HELD
    ):
        raise TooMany("there are too many strata to keep a gradient for each")


def _flat(responses: Listed, weights: Weights, chances: Array) -> Array:
    """Σ chance·u over the cases, (prompt, parameter). One with no chance adds 0, even if u is infinite."""
    drawn = responses.every.mask & (chances != 0)[..., None]
    terms = weights.times(chances[..., None])
    terms = Weights(np.where(drawn, terms.tokens, 0.0), terms.states, terms.logits)
    return summed_gradient(responses.bound, responses.every, terms).reshape(len(chances), -1)


class StrataMixes(Dependent):
    """For weights that depend on the others only through the *mix* n: how many of each class the group holds.

    With M[i, c] = E[u(y_i, n)·1(y_i is of class c)] in stratum i, and P the chances of the others' mixes,

        E‖ĝ‖² = Σ_n Σ_i Σ_c P_{−i}(n − c)·E[‖u‖²·1(c)]
               + Σ_n Σ_{i≠j} Σ_{c,d} P_{−ij}(n − c − d)·⟨M[i, c], M[j, d]⟩

    where each P is a convolution over the strata.
    """

    name = "strata"

    def __init__(self, responses: Listed, size: int) -> None:
        super().__init__(responses, size)
        keys = np.stack(np.broadcast_arrays(0 * responses.chances, *self._seen_by_others()), axis=-1)
        self.labels = np.full(responses.chances.shape, -1)
        for labels, own, drawn in zip(self.labels, keys, responses.chances > 0, strict=True):
            labels[drawn] = np.unique(own[drawn], axis=0, return_inverse=True)[1].ravel()
        self.count = int(self.labels.max()) + 1
        mixes = math.comb(size + self.count - 1, size)
        if mixes > MAX_MIXES or size**3 * mixes * self.count * len(self.prompts) > MAX_WORK:
            raise NoRoute("a stratified group has too many possible mixes of rewards and lengths")
        if not by_classes(responses, size):
            raise NoRoute(self.estimator.structure.entangled)
        _check_gradients(responses, size * min(self.count, size), mixes)
        self.within = self.labels[:, None] == np.arange(self.count)[:, None]
        # levels[n] numbers the mixes of n responses, each written as its members' classes in order.
        self.levels = [
            {mix: row for row, mix in enumerate(combinations_with_replacement(range(self.count), n))}
            for n in range(size + 1)
        ]
        self._afford(len(self.prompts) * sum(self._groups_to_seat(mix) + _DRAWN for mix in self.levels[-1]))

    def _seen_by_others(self) -> list[Array]:
        """What a response's class is made of: all that can reach the weights of the rest of its group."""
        responses, estimator = self.responses, self.estimator
        own, aggregation = estimator.advantage.structure, estimator.aggregation.structure
        seen, whole_group = (
            [],
            bool(
                estimator.whole_loss
                or estimator.without_control.structure.opaque
                or not (own.group_free or own.classes)
            ),
        )
        # These normalisers are taken over the group, or over a batch whose make-up depends on the draw.
        spanned = estimator.spans_batch and (self._mix_fills_batch or estimator.groups_per_batch == 1)
        pooled = aggregation.reads_group or spanned
        if whole_group or not own.group_free or (pooled and estimator.whiten):
            seen.append(responses.rewards)
        if whole_group or estimator.dynamic or estimator.control is not None:
            seen.append(responses.every.rewards)
        if whole_group or pooled or "lengths" in own.classes or getattr(estimator.control, "length", None):
            seen.append(responses.lengths)
        if "reward_parts" in own.classes and responses.task.parts is not None:
            seen += list(np.moveaxis(responses.every.at_end(responses.task.parts), -1, 0))
        return seen

    @property
    def _mix_fills_batch(self) -> bool:
        """Whether what a group adds to a large batch is more than a sum over its responses."""
        return bool(self.estimator.whiten or self.estimator.dynamic)

    def _groups_to_seat(self, mix: tuple[int, ...]) -> int:
        classes, counts = np.unique(mix, return_counts=True)
        return math.ceil((self.within.sum(-1).max(0)[classes] / counts).max())

    @cached_property
    def _steps(self) -> list[Array]:
        """steps[n][c] is the mix that each mix of n responses becomes with one more of class c."""
        return [
            np.array([[above[tuple(sorted((*mix, c)))] for mix in below] for c in range(self.count)])
            for below, above in zip(self.levels, self.levels[1:], strict=False)
        ]

    def _convolved(self, p: Array, left_out: int) -> Array:
        """The chances of the others' mixes, (who is left out, prompt, mix), from (member, prompt, class)."""
        members = range(self.size)
        rest = [[i for i in members if i not in out] for out in combinations(members, left_out)]
        found = np.ones((len(rest), len(self.prompts), 1))
        for n, drawn in enumerate(zip(*rest, strict=True)):
            more, own = np.zeros((*found.shape[:2], len(self.levels[n + 1]))), p[list(drawn)]
            for c, rows in enumerate(self._steps[n]):
                more[..., rows] += found * own[..., c, None]
            found = more
        return found

    def _without(self, chances: Array, mix: tuple[int, ...], *classes: int) -> Array:
        """The entry of `_convolved` for the rest of this mix, once members of these classes are taken out."""
        rest = list(mix)
        for c in classes:
            if c not in rest:
                return np.zeros(chances.shape[:2])
            rest.remove(c)
        return chances[..., self.levels[len(rest)][tuple(rest)]]

    @cached_property
    def _strata(self) -> tuple[Array, Array]:
        """The chance of each case, (member, prompt, case), and of each class."""
        chances = strata(self.responses, self.size)
        return chances, np.einsum("ipy,pcy->ipc", chances, self.within)

    def _groups(self) -> Iterator[tuple[Batch, Array]]:
        """A group of each mix or, where that adds the same to the batch, a group of each response alone."""
        if self._mix_fills_batch:
            (mixes,) = self._convolved(self._strata[1], 0)
            return self._batches(self.within.argmax(-1)[:, np.array(list(self.levels[-1]))], mixes)
        cases = np.indices(self.labels.shape)[1]
        return self._batches(cases[..., None].repeat(self.size, -1), self.responses.chances)

    def _sum(self, squares: bool) -> Sums:
        responses, rng = self.responses, np.random.default_rng(0)
        chances, p = self._strata
        (mixes,), but_one = self._convolved(p, 0), self._convolved(p, 1)
        but_two = self._convolved(p, 2) if squares and self.size > 1 else None
        table, (square, kept, clipped, tokens) = np.zeros(1), np.zeros((4, len(self.prompts)))
        with working("Weighing each response in each mix of rewards and lengths", len(mixes[0])) as advance:
            for mix, chance in zip(self.levels[-1], mixes.T, strict=True):
                advance()
                if not chance.any():
                    continue
                found, keeps = self._weights(mix, chance > 0, rng)
                weights = unstacked(found[..., :-1])
                around = np.stack([self._without(but_one, mix, c) for c in range(self.count)], axis=-1)
                # How many times each case is expected in the group, counting groups of this mix alone.
                seats = (np.take_along_axis(around, self.labels[None], -1) * chances).sum(0)
                columns = np.concatenate([found[..., :-1], np.abs(found[..., :1])], axis=-1)
                table = table + divide(seats, responses.chances)[..., None, None] * columns
                kept += keeps * chance
                clipped += keeps * dots(seats, found[..., -1].sum(-1))
                tokens += keeps * (seats @ responses.lengths)
                if squares:
                    square += dots(
                        seats, response_inner(self.bound, responses.every, weights, weights).sum(-1)
                    )
                    square += 0.0 if but_two is None else self._crossed(mix, weights, chances, but_two)
        return Sums(unstacked(table[..., :-1]), table[..., -1], square, kept, clipped, tokens)

    def _crossed(self, mix: tuple[int, ...], weights: Weights, chances: Array, but_two: Array) -> Array:
        """What pairs of members add to E‖ĝ‖² in this mix."""
        classes = sorted(set(mix))
        means = [_flat(self.responses, weights, own * self.within[:, c]) for own in chances for c in classes]
        basis = np.stack(means, axis=1)
        gram = (basis @ basis.swapaxes(1, 2)).reshape(len(basis), *(self.size, len(classes)) * 2)
        first, second = np.triu_indices(self.size, 1)
        rest = np.array([[self._without(but_two, mix, c, d) for d in classes] for c in classes])
        return np.asarray(2 * np.einsum("kpcd,cdkp->p", gram[:, first, :, second], rest))

    def _weights(self, mix: tuple[int, ...], occurs: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Each case's `stacked` weights in this mix, then whether it is clipped; and if the mix is kept."""
        groups, chances = self._groups_to_seat(mix), self.responses.chances
        members = np.tile(chances.argmax(-1)[:, None, None], (1, groups + _DRAWN, self.size))
        for prompt in np.flatnonzero(occurs):
            for c in set(mix):
                places, cases = np.flatnonzero(np.equal(mix, c)), np.flatnonzero(self.within[prompt, c])
                odds = chances[prompt, cases] / chances[prompt, cases].sum()
                members[prompt][:groups, places] = np.resize(rng.permutation(cases), (groups, len(places)))
                members[prompt][groups:, places] = rng.choice(cases, (_DRAWN, len(places)), p=odds)
        members, parts = rng.permuted(members, axis=-1), []
        for chunk in self._chunks(groups + _DRAWN):
            weighed = self._weigh(batch := self._batch(members[:, chunk], self._large_batch), twice=False)
            clipped = self.estimator.clipped(batch, np.sign(weighed.advantages))
            parts.append(np.concatenate([stacked(weighed), clipped[..., None]], axis=-1)[:, :, 0])
        found = np.where(occurs[:, None, None, None, None], np.concatenate(parts, axis=1), 0.0)
        table, prompts = np.zeros((*chances.shape, *found.shape[3:])), self.prompts[:, None, None]
        table[prompts, members[:, :groups]] = found[:, :groups]
        if not self._alike(found[..., :-1], table[prompts, members][..., :-1]):
            self._weigh(self._batch(members[:, groups:], self._large_batch), twice=True)
            raise NoRoute("a response's weights change with the other responses' tokens or order")
        return table, self.estimator.keeps(batch)[:, -1, 0]


class LinearStrata(Dependent):
    """For an advantage that is linear in the group's rewards, however many values they take.

    As in `Linear`, G·ĝ = Σ_i [f(y_i) − κ·u(y_i)·Σ_{j≠i} ρ_j], with ρ = r − E r. In stratum j, ρ has mean
    μ_j, and what is left, ε_j, has variance v_j. Write a_i = f − κ·u·Σ_{j≠i} μ_j and B_i = Σ_{j≠i} E_j u.
    Terms in one member and terms in two are uncorrelated:

        G²·Var ĝ = Σ_i Var(a_i − κ·ε_i·B_i) + κ²·Σ_{i≠j} (v_j·Var_i u + ⟨E_i[ε·u], E_j[ε·u]⟩)
    """

    name, weighed = "strata", 0

    def __init__(self, responses: Listed, size: int) -> None:
        super().__init__(responses, size)
        estimator = self.estimator
        if estimator.structure.opaque or estimator.advantage.structure.contrasted:
            raise NoRoute("its weights are not linear in the rewards")
        self.linear = Linear(responses, size)
        _check_gradients(responses, 2 * size, 3)

    def _sum(self, squares: bool) -> Sums:
        responses, linear, size = self.responses, self.linear, self.size
        chances, unit, pull = strata(responses, size), responses.unit(1), linear.other
        centred = responses.rewards - responses.reward_moments()[0][:, None]
        means = np.vecdot(chances, centred)
        others = means.sum(0) - means

        def term(offset: Array) -> Weights:
            return Weights(linear.own.tokens - pull * offset[..., None] * unit.tokens, linear.own.states)

        # What the others are expected to earn, given that some member is this case.
        offset = divide((chances * others[..., None]).sum(0), chances.sum(0))
        averaged, square = term(offset).times(np.full(1, linear.scale)), np.zeros(len(self.prompts))
        if squares:
            errors = chances * (centred - means[..., None])
            noise = np.vecdot(errors, centred - means[..., None])
            drifts, ties = (
                np.array([_flat(responses, unit, each) for each in of]) for of in (chances, errors)
            )
            energy = np.vecdot(chances, self._norms(unit)) - np.vecdot(drifts, drifts)
            pairs = ((noise.sum(0) - noise) * energy + np.vecdot(ties.sum(0) - ties, ties)).sum(0)
            square, total = pull**2 * pairs, np.zeros(drifts.shape[1:])
            for i, rest in enumerate(pull * (drifts.sum(0) - drifts)):
                own = term(others[i][:, None])
                mean, tied = _flat(responses, own, chances[i]), _flat(responses, own, errors[i])
                square += dots(chances[i], self._norms(own)) - dots(mean, mean)
                square += noise[i] * dots(rest, rest) - 2 * dots(tied, rest)
                total += mean
            square = (square + dots(total, total)) * (linear.scale / size) ** 2
        spread = np.sqrt(responses.reward_moments()[1])[:, None, None] * pull * (size - 1)
        absolute = linear.scale * (np.abs(linear.own.tokens) + spread * np.abs(unit.tokens))
        ones = np.ones(len(self.prompts))
        return Sums(averaged, absolute, square, ones, linear.clipped(), ones)

    def _groups(self) -> Iterator[tuple[Batch, Array]]:
        """None: `Linear.scale` holds all that the batch does."""
        return iter(())

    def _norms(self, weights: Weights) -> Array:
        return np.asarray(response_inner(self.bound, self.responses.every, weights, weights).sum(-1))
