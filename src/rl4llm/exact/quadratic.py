"""An estimator's variance as a quadratic in its control's baselines.

A control takes C = (1/G)·Σ_i b(o_i)·s_i off ĝ, where o_i is what the other G − 1 responses add up to. C has
mean zero, so with one entry of b for each such *case* o,

    Var(ĝ − C) = Var ĝ − 2·v·b + bᵀ·A·b,     v·b = E⟨ĝ, C⟩,     bᵀ·A·b = E‖C‖².

A does not depend on the estimator: `Cases` holds it. `crossed` finds v from the estimator's exact route.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.ties import settled
from rl4llm.estimators.advantages.base import Sums
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.batch import Group
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.control import Control, others_tie
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.group.batches import PromptGroups
from rl4llm.exact.group.classes import MAX_BASIS, ClassSums, Sorted, sort_cases
from rl4llm.exact.group.linear import Linear
from rl4llm.exact.group.separable import Separable
from rl4llm.exact.group.tables import Counts, Table, convolved, lattice_keys
from rl4llm.exact.response.base import Responses, TaskPolicies
from rl4llm.exact.response.geometry import Weights, response_inner, summed_gradient
from rl4llm.exact.response.graph import Graph
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.response.tallied import Tallied
from rl4llm.exact.results import NoRoute, Unfactored

# The most mixes of three or more rewards that are told apart; past it, a case is the others' total reward.
MAX_MIXES = 500
# Of all prompts' matrices A together, and of the terms that one is summed from.
MAX_ENTRIES, MAX_TERMS = 8_000_000, 20_000_000
_TOO_MANY = "the other responses of a group add up in too many ways"
_PLAIN = Estimator(Reward())


@dataclass(frozen=True)
class Coding:
    """Gives a response a whole number, so that the sum over the others says which case they are.

    Attributes:
        levels: the rewards that can occur, in order.
        codes: one for each level.
        per_token: what each token adds to the code; 0 if lengths are not read.
        sums: the sums over a group that fix its code; None if it takes the whole mix.
    """

    levels: tuple[float, ...]
    codes: tuple[int, ...]
    per_token: int
    sums: Sums | None

    @classmethod
    def of(cls, levels: Array, size: int, lengths: bool) -> "Coding":
        count, sums = len(levels), frozenset({(1, 0), (0, 1)} if lengths else {(1, 0)})
        if count <= 2 or size <= 2:
            codes, by_mix = np.arange(count), count > 2
        elif by_mix := Counts.rows(count, size - 1) <= MAX_MIXES:
            codes = np.append(0, size ** np.arange(count - 1))
        else:
            try:
                codes = lattice_keys(levels, np.ones(count), frozenset({(1, 0)}), size)
            except NoRoute:
                raise NoRoute(_TOO_MANY) from None
        per_token = lengths * (size * int(codes.max()) + 1)
        return cls(tuple(levels.tolist()), tuple(codes.tolist()), per_token, None if by_mix else sums)

    @cached_property
    def _bounds(self) -> Array:
        return np.add(self.levels[1:], self.levels[:-1]) / 2

    def __call__(self, rewards: Array, lengths: Array) -> Array:
        codes = np.array(self.codes)[self._bounds.searchsorted(rewards)]
        return codes + self.per_token * np.asarray(lengths, dtype=int) if self.per_token else codes


@dataclass(frozen=True)
class Lookup(Control):
    """b for each case of the others, where rewards take more than two values or lengths are read.

    Attributes:
        keys: the cases' codes, in order.
        values: b for each.
    """

    coding: Coding
    keys: tuple[int, ...]
    values: tuple[float, ...]

    def of_group(self, group: Group, dynamic: bool = False) -> Array:
        codes = self.coding(group.rewards, group.lengths)
        total = (group.counts.astype(int) * codes).sum(-1, keepdims=True)
        found = np.take(self.values, np.searchsorted(self.keys, total - codes), mode="clip")
        return found * ~others_tie(group) if dynamic else found


@lru_cache(maxsize=8)
def arrangements(codes: tuple[int, ...], size: int) -> tuple[Table | None, Array, Array, Array]:
    """For classes with these codes: the table of G − 2 responses, and the cases' codes. Then the case that
    each row reaches with one more of each class, (row, class), and a mix that makes each case.
    """
    count, own = len(codes), np.array(codes)
    if size == 1:
        return None, np.zeros(1, dtype=int), np.zeros((0, count), dtype=int), np.zeros((1, count), dtype=int)
    few = Counts.rows(count, size - 2) <= 4 * MAX_MIXES or count <= 2
    rest = Counts(count, size - 2) if few else convolved(own - own.min(), size - 2)
    keys, first, steps = np.unique((rest.counts @ own)[:, None] + own, return_index=True, return_inverse=True)
    return rest, keys, steps, rest.counts[first // count] + (first[:, None] % count == np.arange(count))


class Cases:
    """The cases of a group's other responses on a task, and what all estimators' controls share.

    A *class* is a reward, with a length if those are read. Arrays have a first axis of prompts.

    Attributes:
        rewards, lengths, codes: of each class, with no axis of prompts.
        keys: the code of each case, in order, likewise.
        p: the classes' chances.
        given: the chance of each case when one of the others is of a class, (prompt, class, case).
        chances: of each case.
        directions, amounts: E[s·1(class c)] = Σ_d amounts[:, c, d]·directions[d].
        gram: the inner products of those, (prompt, class, class).
        energies, energy: E[‖s‖²·1(class)], (prompt, class), and their sum.
    """

    def __init__(self, setting: TaskPolicies, size: int, lengths: bool) -> None:
        responses, self.size = _plain_responses(setting), size
        rows, labels, chances = sort_cases(responses, lengths)
        if setting.task.edge_rewards is not None:
            # Totals that tie may have been rounded differently on different prompts.
            totals = [row[0] for own in rows for row in own]
            same = dict(zip(totals, settled(np.array(totals)).tolist(), strict=True))
            rows = [[(same[reward], length) for reward, length in own] for own in rows]
        classes = sorted({row for own in rows for row in own})
        self.rewards, self.lengths = np.array(classes).T
        self.coding = Coding.of(np.array(sorted({row[0] for row in classes})), size, lengths)
        self.codes = self.coding(self.rewards, self.lengths)
        try:
            rest, self.keys, self._steps, self._mixes = arrangements(tuple(self.codes.tolist()), size)
        except NoRoute:
            raise NoRoute(_TOO_MANY) from None
        prompts, count, width = len(rows), len(classes), len(self.keys)
        if (prompts + 1) * width**2 > MAX_ENTRIES or prompts * self._steps.size * count > MAX_TERMS:
            raise NoRoute(_TOO_MANY)
        places = [[classes.index(row) for row in own] for own in rows]
        self.p = np.zeros((prompts, count))
        for p, own, each in zip(self.p, places, chances, strict=True):
            p += np.bincount(own, each, count)
        self._rest = np.zeros((prompts, 0)) if rest is None else rest.chances_of_each(self.p)
        cells = self._steps + width * np.arange(count)
        self.given = _summed(cells, self._rest[..., None].repeat(count, -1), count * width)
        self.given = self.given.reshape(prompts, count, width)
        self.chances = (self.p[:, None] @ self.given)[:, 0] if size > 1 else np.ones((prompts, 1))
        self._find_scores(responses, labels, places)
        self._inverses: dict[bool, Array] = {}

    def _find_scores(self, responses: Responses[Any], labels: Array, places: list[list[int]]) -> None:
        score, count, current = responses.score(), len(self.codes), responses.policies.current
        if any(own != list(range(count)) for own in places):
            labels = np.array([np.take(own, each) for own, each in zip(places, labels, strict=True)])
        if count > 6 and count * current.probs.size > MAX_BASIS:
            raise NoRoute("there are too many rewards to keep a gradient for each")
        self.energies = np.hstack([responses.inner(score, score, labels == each) for each in range(count)])
        self.energy = self.energies.sum(-1)
        if count == 2 and not (self.coding.per_token or responses.drifts) and current.tabular:
            # The two classes' mean scores are opposite, and along the reward's gradient.
            self.directions, square = [responses.setting.reward_gradient], responses.setting.reward_square
            self.amounts = np.array([[[-1.0], [1.0]]]) / (self.rewards[1] - self.rewards[0])
            self.gram = square[:, None, None] * self.amounts * self.amounts.mT
            return
        self.directions = [responses.mean(score, labels == each) for each in range(count)]
        self.amounts, self.gram = np.eye(count)[None], _inner_products(self.directions, self.directions)

    @cached_property
    def matrix(self) -> Array:
        """A, (prompt, case, case)."""
        width, steps, size = len(self.keys), self._steps, self.size
        pairs = self._rest[..., None, None] * ((1 - 1 / size) * self.gram[:, None])
        matrix = _summed(steps[:, :, None] * width + steps[:, None], pairs, width**2)
        matrix[:, :: width + 1] += self.chances * (self.energy[:, None] / size)
        return matrix.reshape(-1, width, width)

    @cached_property
    def covariance(self) -> Array:
        """E[⟨s₁, s₁⟩·ρ₂·1(o)] + E[⟨s₂, s₁⟩·ρ₁·1(o)] for each case o of response 1's others; ρ = r − E r."""
        above = self.rewards - self.rewards[self.p.argmax(-1), None]
        centred = above - np.vecdot(self.p, above)[:, None]
        per_class = self.energy[:, None] * self.p * centred + (self.gram @ above[..., None])[..., 0]
        return (per_class[:, None] @ self.given)[:, 0]

    def kept(self, dynamic: bool) -> Array:
        """The chance that a group is trained on, (prompt,)."""
        if not dynamic:
            return np.ones(len(self.p))
        if len(self.coding.levels) > 2 and self.coding.sums is not None:
            raise NoRoute(f"{_TOO_MANY} to tell when they tie")
        # The others differ, or they tie and the response differs from them.
        differs = self._mixes @ (self.rewards[:, None] != self.rewards) > 0
        return np.vecdot(self.chances @ differs, self.p)

    def baselines(self, control: Control, dynamic: bool) -> Array:
        """A control's b in each case."""
        rewards, lengths = (np.append(each, each[0]) for each in (self.rewards, self.lengths))
        counts = np.column_stack([self._mixes, np.ones(len(self._mixes), dtype=int)])
        rewards, lengths, counts = np.broadcast_arrays(rewards, lengths, counts)
        group = Group(rewards, lengths, counts, self.size)
        return control.of_group(group, dynamic)[:, -1]

    def solve(self, crossed: Array, weights: Array, dynamic: bool) -> tuple[Array, Array]:
        """The best b for each prompt and then for all, (prompt + 1, case), and the variance that each saves.

        Args:
            crossed: v, as `crossed` gives it.
            weights: the prompts' shares of training.
            dynamic: b is held at 0 where the others tie.
        """
        if dynamic not in self._inverses:
            self._inverses[dynamic] = self._inverted(weights, dynamic)
        pulls = np.concatenate([crossed, weights[None] ** 2 @ crossed])
        best = (self._inverses[dynamic] @ pulls[..., None])[..., 0]
        return best, np.vecdot(best, pulls)

    def _inverted(self, weights: Array, dynamic: bool) -> Array:
        each = divide(self.matrix, self.kept(dynamic)[:, None, None]) if dynamic else self.matrix
        matrices = np.concatenate([each, (weights**2 @ each.swapaxes(0, 1))[None]])
        # The cases' chances span hundreds of digits, so each is scaled to 1. One that never occurs gets b =
        # 0.
        diagonal = matrices.diagonal(axis1=1, axis2=2)
        free = diagonal > 1e-280
        if dynamic:
            free &= (self._mixes @ (self.rewards[:, None] == self.rewards)).max(-1) < self.size - 1
        scale = free / np.sqrt(np.where(free, diagonal, 1.0))
        scales = scale[:, :, None] * scale[:, None]
        if not np.isfinite(matrices).all():
            raise NoRoute("the scores' weights are too large for float64")
        return np.linalg.inv(matrices * scales + 1e-14 * np.eye(len(self.keys))) * scales

    def places(self, codes: Array) -> Array:
        """The index of the case with each of these codes."""
        return np.minimum(self.keys.searchsorted(codes), len(self.keys) - 1)


def cases_in(setting: TaskPolicies, size: int, lengths: bool = False) -> Cases:
    """Those that all estimators share. Raises NoRoute where there are too many."""
    if (key := (Cases, size, lengths)) not in setting.sorted:
        try:
            setting.sorted[key] = Cases(setting, size, lengths)
        except NoRoute as reason:
            setting.sorted[key] = str(reason)
    if isinstance(found := setting.sorted[key], str):
        raise NoRoute(found)
    return found


def _plain_responses(setting: TaskPolicies) -> Responses[Any]:
    bound = BoundEstimator(_PLAIN, setting.task, setting.policies)
    for backend in (Graph if setting.task.edge_rewards is None else Tallied, Listed):
        with suppress(NoRoute):
            return backend(setting, bound)
    raise NoRoute("the rewards take too many values")


def _summed(cells: Array, values: Array, width: int) -> Array:
    """Each prompt's values added up by cell, (prompt, width). All prompts have the same `cells`."""
    prompts = len(values)
    flat = cells.ravel() + width * np.arange(prompts)[:, None]
    return np.bincount(flat.ravel(), values.ravel(), prompts * width).reshape(prompts, width).astype(float)


def _inner_products(left: list[Array], right: list[Array]) -> Array:
    """Of two lists of gradients, (prompt, left, right)."""
    if len(left) * len(right) <= 16:
        return np.array([[dots(one, other) for other in right] for one in left]).transpose(2, 0, 1)
    one, other = (np.stack([each.reshape(len(each), -1) for each in side], 1) for side in (left, right))
    return one @ other.mT


def crossed(setting: TaskPolicies, route: object, cases: Cases) -> Array:
    """v, (prompt, case), for the estimator of an exact route. Raises NoRoute if the route cannot give it."""
    if isinstance(route, ClassSums):
        return _of_classes(setting, route, cases)
    if isinstance(route, Separable):
        return _of_mixes(route, cases)
    if not isinstance(route, Linear):
        raise NoRoute("the weights depend on the other responses' tokens or turns")
    with suppress(Unfactored):
        return _of_moments(setting, route, cases)
    for backend in (Tallied, Listed):
        with suppress(NoRoute):
            return _of_moments(setting, Linear(backend(setting, route.responses.given), route.size), cases)
    raise NoRoute("the rewards take too many values")


def _offsets(setting: TaskPolicies, responses: Responses[Any]) -> Array | None:
    """What the engine has taken off each prompt's rewards, which a control reads as they were paid."""
    task = responses.given.task
    return None if task is setting.task else (setting.task.outcomes - task.outcomes)[:, 0, :1]


def _of_moments(setting: TaskPolicies, route: Linear, cases: Cases) -> Array:
    """With `Linear`'s f, u and κ, ⟨ĝ, C⟩ has a mean only where a baseline meets its own response's score, or
    where the response under one baseline is the other's in a κ term.
    """
    responses, size = route.responses, route.size
    score = responses.score()
    total = responses.inner(route.own, score) * cases.chances
    if route.other and size > 1:
        if responses.even_share is not None and responses.bound.penalised is responses.task:
            tied = responses.even_share * cases.covariance
        else:
            unit, offsets = responses.unit(1), _offsets(setting, responses)
            energy = responses.inner(unit, score)
            codes = cases.coding(responses.paid + (0.0 if offsets is None else offsets), responses.lengths)
            members, along = [codes == code for code in cases.codes], responses.reward_covariance(score)
            per_class = [
                energy[:, 0] * responses.centred_reward(each) + dots(responses.mean(unit, each), along)
                for each in members
            ]
            tied = np.einsum("cp,pco->po", per_class, cases.given)
        total -= route.other * (size - 1) * tied
    return total * (route.scale / size)


def _of_classes(setting: TaskPolicies, route: ClassSums, cases: Cases) -> Array:
    responses, coding, width = route.responses, cases.coding, len(cases.keys)
    if responses.bound.penalised is not responses.task:
        raise NoRoute("a KL term in the reward hides the rewards that were paid")
    route = route.telling(coding.sums, bool(coding.per_token))
    offsets, (own, cross) = _offsets(setting, responses), _with_scores(route.sorted, cases)
    found, together = np.zeros((len(own), width)), route.together
    parts: list[tuple[Any, PromptGroups]] = list(enumerate(route.prompts))
    if together is not None and offsets is None:
        parts = [(slice(None), together)]
    for index, prompt in parts:
        table, group, count = prompt.filled.table, prompt.filled.group, prompt.p.shape[-1]
        codes = coding(group.rewards if offsets is None else group.rewards + offsets[index], group.lengths)
        places = cases.places((table.counts * codes).sum(-1, keepdims=True) - codes)
        inner = own[index][..., :count, :], cross[index][..., :count, :, :count]
        for each in prompt.scenarios(route.others):
            weights = route.coefficients(each.advantages) * (each.chance * each.share[:, None, None])
            terms = table.against(prompt.p, weights, *inner)
            found[index] += _summed(places, terms.reshape(-1, places.size), width).reshape(found[index].shape)
    return found if route.kept is None else divide(found, route.kept[:, None])


def _with_scores(kinds: Sorted, cases: Cases) -> tuple[Array, Array]:
    """`Table.against`'s `own` and `cross`, each with a first axis of prompts."""
    responses, count = kinds.responses, kinds.count
    # Whether each prompt's classes are those of the cases: all of the task's rewards, each once.
    alike = not cases.coding.per_token and all(
        len(each.rows) == len(cases.codes) == len({row[0] for row in each.rows}) for each in kinds.classes
    )
    share = responses.even_share if len(kinds.channels) == 1 else None
    if alike and share is not None:
        return share * cases.energies[..., None], share * cases.gram[:, :, None]
    score, members = responses.score(), [kinds.labels == label for label in range(count)]
    own = np.array([[responses.inner(u, score, each)[:, 0] for u in kinds.channels] for each in members])
    if share is not None:
        cross = divide(kinds.gram, share)
    elif alike:
        cross = _inner_products(kinds.basis, cases.directions) @ cases.amounts.mT
    else:
        cross = _inner_products(kinds.basis, [responses.mean(score, each) for each in members])
    return own.transpose(2, 0, 1), cross.reshape(len(cross), count, -1, count)


def _of_mixes(route: Separable, cases: Cases) -> Array:
    """Given the mix, the members are independent, and each one's weights are known."""
    responses, given, score = route.responses, route.given, route.responses.score()
    every, prompts = responses.every, np.arange(len(given))[:, None]
    firsts = route.within.argmax(-1)
    codes = cases.coding(every.rewards[prompts, firsts], responses.lengths[firsts])

    def class_means(weights: Weights, labels: Array) -> list[Array]:
        return [
            summed_gradient(responses.bound, every, weights.times(given[:, label, :, None]))
            for label in labels
        ]

    scores, found = class_means(score, route.mixes.classes), np.zeros((len(given), len(cases.keys)))
    for counts, chances, weights in route.by_mix():
        held = np.flatnonzero(counts)
        own = np.vecdot(
            given[:, held], response_inner(responses.bound, every, weights, score).sum(-1)[:, None]
        )
        cross = _inner_products(class_means(weights, held), [scores[label] for label in held])
        along = own + counts[held] @ cross - cross.diagonal(axis1=1, axis2=2)
        places = cases.places((codes @ counts)[:, None] - codes[:, held])
        np.add.at(found, (prompts, places), chances[:, None] * counts[held] / route.size * along)
    return divide(found, cases.kept(responses.estimator.dynamic)[:, None])
