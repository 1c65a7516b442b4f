"""Expectations over one response by passes over the state graph, at any length.

A response visits a state at most once, so in a table the scores of its tokens are orthogonal and ⟨u, u′⟩ is
a sum over tokens, like u itself. `shared` adds the rest where a row of parameters serves several positions.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import Any, TypeAlias

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerMove, dots, row_sums
from rl4llm.estimators.advantages.stepwise import reward_steps
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import Edges
from rl4llm.estimators.ratios.base import Ratio, Tokens
from rl4llm.exact.response.base import Own, Responses, TaskPolicies
from rl4llm.exact.response.paths import Ahead, Behind, Path, edge_moment, reply_changes, reply_covariance
from rl4llm.exact.response.shared import across_positions, check_shared
from rl4llm.exact.results import Multiple, Unfactored
from rl4llm.metrics import prefix_values


@dataclass(frozen=True, eq=False)
class Term:
    """Token weights final(case)·factor(edge)·exp(log_factor(edge) + Σ_t tilt(edge t))·Π paths.

    They multiply the token's score or, if `state`, its state's own gradient. Large factors stay in logs
    until they meet the small probability that goes with them.
    """

    final: Array
    factor: PerEdge | None = None
    log_factor: PerEdge | None = None
    tilt: PerEdge | None = None
    paths: tuple[Path, ...] = ()
    state: bool = False

    @property
    def plain(self) -> bool:
        return self.factor is self.log_factor is self.tilt is None and not (self.paths or self.state)

    def __mul__(self, other: "Term") -> "Term":
        if other.plain:
            return Term(
                self.final * other.final, self.factor, self.log_factor, self.tilt, self.paths, self.state
            )
        return Term(
            self.final * other.final,
            _join(np.multiply, self.factor, other.factor),
            _join(np.add, self.log_factor, other.log_factor),
            _join(np.add, self.tilt, other.tilt),
            self.paths + other.paths,
            self.state or other.state,
        )


def _join(operation: Any, *parts: Array | None) -> Array | None:
    given = [part for part in parts if part is not None]
    return reduce(operation, given) if given else None


Terms: TypeAlias = tuple[Term, ...]
_ONE = np.ones((1, 1, 1))


class Graph(Responses[Terms]):
    """A case is an (ending, outcome) pair."""

    def __init__(self, setting: TaskPolicies, bound: BoundEstimator, by_position: bool = False) -> None:
        super().__init__(setting, bound, by_position)
        self.language, self.current, self.sampler = (
            self.task.language,
            self.policies.current,
            self.policies.sampler,
        )
        if setting.row_positions is None:
            check_shared(setting)
        if not all(_factors(rule) for rule, _ in self.rules):
            raise Unfactored("a bounded ratio of the whole response does not factor over tokens")
        if self.estimator.aggregation.structure.by_rows:
            raise Unfactored("the shares depend on the episode's turns")
        own_share = self.estimator.aggregation.ending_shares(self.language)
        self._even = bool((own_share == own_share[0]).all())
        self._share = Term((own_share[:1] if self._even else own_share)[None, :, None])

    def _per_case(self, table: Array) -> Array:
        return table.reshape(self.task.n_prompts, -1)

    def _weighted(self, term: Term, weights: Array | None) -> Term:
        return term if weights is None else term * Term(weights.reshape(self.task.outcomes.shape))

    def _per_ending(self, final: Array) -> Array:
        shape = self.task.outcomes.shape
        return self.task.over_outcomes(final if final.shape == shape else np.broadcast_to(final, shape))

    @property
    def rewards(self) -> Array:
        if self.bound.penalised.edge_rewards is not None:
            raise Unfactored("the reward takes too many values")
        return self._per_case(self.task.outcomes)

    @property
    def paid(self) -> Array:
        if self.task.edge_rewards is not None:
            raise Unfactored("the reward takes too many values")
        return self._per_case(self.task.outcomes)

    @property
    def lengths(self) -> Array:
        return self.language.ending_lengths.repeat(self.task.outcomes.shape[-1])

    @cached_property
    def chances(self) -> Array:
        reach = self.setting.reach[:, self.language.n_states :]
        return reach if self.task.chances is None else self._per_case(reach[..., None] * self.task.chances)

    @property
    def _centred(self) -> Term:
        return self._spread[0]

    @cached_property
    def _spread(self) -> tuple[Term, Array, Array]:
        """r − E r as a term, E r and Var r. Along the way it is a sum of surprises, to keep its digits."""
        outcomes, known = self.task.outcomes, self.setting.sorted
        if self.bound.penalised.edge_rewards is not None:
            steps, mean = reward_steps(self.bound.penalised, self.sampler)
            flows = self.language.with_chances(passes.flows(self.language, self.sampler, self.setting.reach))
            variance = dots(flows, steps**2) + dots(self.chances, self._luck**2)
            return Term(_ONE, paths=(Path(steps, self._luck, past=True),)), mean, variance
        if (Term, self.task) not in known:
            usual = self.rewards[np.arange(len(outcomes)), self.chances.argmax(-1)]
            above = outcomes - usual[:, None, None]
            mean = dots(self.chances, above)
            above -= mean[:, None, None]
            known[Term, self.task] = Term(above), usual + mean, dots(self.chances, above**2)
        return known[Term, self.task]

    @cached_property
    def _luck(self) -> Array:
        return self.task.outcomes - self.task.over_outcomes(self.task.outcomes)[..., None]

    def reward_moments(self) -> tuple[Array, Array]:
        return self._spread[1:]

    def centred_reward(self, weights: Array) -> Array:
        return self._on_edges(self._weighted(self._centred, weights))[:, 0].sum(-1)

    def score(self) -> Terms:
        if self.sampler is self.current:
            return (Term(_ONE),)
        return (Term(_ONE, log_factor=Edges(self.policies).log_ratio("current", "sampler")),)

    def unit(self, sign: int) -> Terms:
        term = self._share
        for rule, tokens in self.rules:
            if rule.structure.steps is not None:
                continue
            if _is_product(rule):
                term *= Term(_ONE, tilt=tokens.log_ratio)
            elif rule.structure.plain:
                term *= Term(_ONE, log_factor=tokens.log_ratio)
            else:
                term *= Term(_ONE, _where_drawn(tokens, rule.factor(tokens, sign)))
        return (term,)

    @property
    def even_share(self) -> float | None:
        plain = self._even and self.policies.on_policy and not self.rules
        return self._share.final.item() if plain else None

    def free(self) -> Terms | None:
        terms = [] if self.bound.state_weights is None else [Term(_ONE, state=True)]
        if kl := self.estimator.loss_kl:
            assert kl.structure.on_edges is not None
            for each in kl.structure.on_edges(Edges(self.policies)):
                paths = () if each.ahead is None else (Path(self.language.per_move(each.ahead)),)
                terms.append(Term(each.constant * _ONE, each.factor, each.log_factor, each.tilt, paths))
        for rule, tokens in self.rules:
            if (steps := rule.structure.steps) is not None:
                terms.append(Term(_ONE, paths=(Path(self.language.per_move(steps(tokens)), past=True),)))
            elif rule.structure.penalises:
                terms.append(Term(_ONE, _where_drawn(tokens, rule.penalty(tokens))))
        return tuple(self._share * term for term in terms) or None

    def own(self, advantage: Own) -> Terms:
        if self.signed:
            raise Unfactored("a clip needs the sign of an advantage that takes too many values")
        return (self.unit(1)[0] * self._advantage(advantage), *(self.free() or ()))

    def advantage_sums(self, advantage: Own, power: int, weights: Array | None = None) -> Array:
        term = self._advantage(advantage)
        return self._on_edges(self._weighted(term if power == 1 else term * term, weights)).sum((1, 2))

    def _advantage(self, own: Own) -> Term:
        structure, factor = self.estimator.advantage.structure, own.factor * _ONE
        if structure.recursion is not None:
            task, critic, local = self.bound.penalised, self.bound.values, -own.shift * _ONE
            along = structure.recursion(task, critic)
            if (critic is not None or own.shift) and along.luck and np.all(along.decay == 1):
                # The later values of the critic cancel, but their rounding would stay. So the sum is taken
                # with the true values, which are as small as the surprises, and the critic's gap is added.
                true = prefix_values(task, self.current)
                along = structure.recursion(task, true)
                local = local + (true if critic is None else true - critic)[..., None]
            if np.ndim(along.decay) and self.setting.row_positions is None:
                raise Unfactored("parameters are shared across positions, and the discount goes by turn")
            if not (np.any(along.decay) or along.luck):
                return Term(factor, along.steps - own.shift)
            return Term(
                factor, paths=(Path(along.steps, self._luck if along.luck else 0.0, local, along.decay),)
            )
        if structure.linear is None:
            raise Unfactored("the advantage is no sum along the response")
        centred, slope = self._centred, own.factor * own.slope
        constant = own.factor * (own.constant - own.shift)[:, None, None]
        if not centred.paths:
            final = slope * centred.final
            return Term(np.add(final, constant, out=final))
        return Term(
            _ONE, paths=(Path(slope * centred.paths[0].steps, slope * self._luck, constant, past=True),)
        )

    def _ahead(self, term: Term) -> Ahead:
        return Ahead(
            self.task, self.sampler.probs if term.tilt is None else np.exp(self.sampler.logprobs + term.tilt)
        )

    def _around(self, term: Term, given_edge: bool = False) -> tuple[Behind, Ahead, Array | float]:
        """The weights before an edge, after it, and on it."""
        ahead, logs = self._ahead(term), _join(np.add, term.log_factor, term.tilt)
        if given_edge:
            behind = np.exp(
                self._log_arrival + (0.0 if term.tilt is None else self.language.per_move(term.tilt))
            )
            here = 1.0 if logs is None else np.exp(logs)
        else:
            behind = ahead.weights
            here = self.sampler.probs if logs is None else np.exp(self.sampler.logprobs + logs)
        reach = self.setting.reach if behind is self.sampler.probs else passes.forward(self.language, behind)
        return Behind(self.task, behind, reach), ahead, here

    def _on_edges(self, term: Term, given_edge: bool = False) -> PerEdge:
        """E[weight·1(edge)] or, if `given_edge`, E[weight | edge]."""
        behind, ahead, here = self._around(term, given_edge)
        moment = here * edge_moment(
            self.task, behind.weights, ahead.weights, behind.reach, term.final, term.paths
        )
        return moment if term.factor is None else moment * term.factor

    @cached_property
    def _log_arrival(self) -> PerMove:
        """log(the chance of having come by each move, given the node it leads to, over its branch's)."""
        language = self.language
        reach = passes.log_forward(language, self.sampler.logprobs)
        leaving = language.per_move(reach[:, : language.n_states, None] + self.sampler.logprobs)
        logs = leaving - passes.on_moves(language, reach)
        return np.where(np.isnan(logs) | np.isinf(language.log_chances), -np.inf, logs)

    def mean(self, channel: Terms, weights: Array | None = None) -> Array:
        return self.current.pullback(
            reduce(np.add, (self._mean(self._weighted(term, weights)) for term in channel))
        )

    def multiple(self, channel: Terms) -> Multiple | None:
        if self.by_position or self.sampler is not self.current or not self.current.tabular:
            return None
        if len(channel) > 1 or not channel[0].plain:
            return None
        return self.setting.reward_multiple(self._per_ending(channel[0].final))

    def _mean(self, term: Term) -> PerEdge:
        if self.sampler is self.current:
            if term.plain:
                return self.setting.score_mean(self._per_ending(term.final))
            if term.factor is not None and term.factor.min() == term.factor.max():
                # The same weight on every token (k1 as a loss) has no mean, and should leave no rounding.
                return self._mean(replace(term, final=term.final * term.factor.min(), factor=None))
        if term.state:
            return row_sums(self._on_edges(term))[..., None] * self.bound.state_gradient
        return self.current.score(self._on_edges(term))

    def reward_covariance(self, channel: Terms) -> Array:
        return self.mean(tuple(term * self._centred for term in channel))

    def inner(self, left: Terms, right: Terms, weights: Array | None = None) -> Array:
        total = reduce(np.add, (self._inner(a, b, weights) for a in left for b in right))
        if self.setting.row_positions is None:
            total = total + sum(across_positions(self, a, b, weights) for a in left for b in right)
        return total

    def _inner(self, left: Term, right: Term, weights: Array | None) -> Array:
        term = self._weighted(left * right, weights)
        if term.plain and self.sampler is self.current and not self.by_position:
            return dots(self.setting.energy, self._per_ending(term.final))[:, None]
        return self._summed(self._on_edges(term), left, right)

    def _summed(self, moment: PerEdge, left: Term, right: Term) -> Array:
        """Over the edges, times the inner product of what the two terms multiply."""
        overlap, push = self.current.score_norms, self.bound.state_gradient
        if push is not None and left.state and right.state:
            overlap = row_sums(push**2)[..., None]
        elif push is not None and (left.state or right.state):
            overlap = push - row_sums(push * self.current.probs)[..., None]
        per_state = row_sums(moment * overlap)
        return self.setting.by_row(per_state) if self.by_position else per_state.sum(-1, keepdims=True)

    def luck(self, channels: list[tuple[Terms, Array | None]]) -> Array:
        terms = [self._weighted(term, weights) for channel, weights in channels for term in channel]
        paths = [term.paths[0] if term.paths else Path(0 * _ONE, local=1.0) for term in terms]
        changes = [reply_changes(self._ahead(a), a.final, path) for a, path in zip(terms, paths, strict=True)]
        parts = []
        for i, j in combinations_with_replacement(range(len(terms)), 2):
            both = terms[i] * terms[j]
            behind, ahead, here = self._around(both)
            moment = here * reply_covariance(behind, ahead, (paths[i], paths[j]), (changes[i], changes[j]))
            moment *= 1.0 if both.factor is None else both.factor
            parts.append((1 + (i < j)) * self._summed(moment, terms[i], terms[j]))
        return np.sum(parts, axis=0)

    def clipped(self, sign: int, weights: Array | None = None) -> Array:
        bounds = _join(
            np.logical_or, np.zeros(1), *(rule.clipped(tokens, sign) for rule, tokens in self.rules)
        )
        return self._on_edges(self._weighted(Term(_ONE, bounds), weights)).sum((1, 2))

    def token_means(self, channel: Terms, weights: Array | None = None) -> PerEdge:
        terms = (self._weighted(term, weights) for term in channel if not term.state)
        return sum(
            (self._on_edges(term, given_edge=True) for term in terms), np.zeros(self.current.probs.shape)
        )

    def shares(self, weights: Array | None = None) -> PerEdge:
        return self.token_means((self._share,), weights)


def _factors(rule: Ratio) -> bool:
    return rule.structure.scope == "token" or _is_product(rule) or rule.structure.steps is not None


def _is_product(rule: Ratio) -> bool:
    return rule.structure.plain and rule.level == "sequence" and not rule.structure.penalises


def _where_drawn(tokens: Tokens, values: Array | float) -> PerEdge:
    """An edge that is never drawn takes the value of one that is, so that a constant stays one."""
    every = np.broadcast_to(values, tokens.mask.shape)
    return np.where(tokens.mask, every, every.flat[tokens.mask.argmax()])
