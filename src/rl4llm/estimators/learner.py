"""Learning a control's table from batches, with only what a real trainer has.

The variance of a group's ĝ is mostly Σ_i (a_i − b_i)²·‖s_i‖²/G², for weights a_i. So the table is a least
squares fit of a_i to the others' rewards, with ‖s_i‖² as the weight. What this leaves out, the overlap of two
responses' scores, is small wherever the gradient is small beside its noise.

A token's squared score in its logits lies between (1 − π)² and twice that, with π its probability. So
Σ_t (1 − π_t)² stands in for ‖s_i‖², or the length where there are no log-probabilities.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import UsageError, whole
from rl4llm.estimators.batch import POLICIES, Batch, Group
from rl4llm.estimators.control import Best, Learned, Table, control_weights, knots, spread_out, terms
from rl4llm.estimators.estimator import Estimator, Weighed

MAX_GROUP = 512
# How hard the table is pulled towards a straight line, towards 0, and its slopes in length towards 0. Each is
# the worth of that many responses, and decides only where few have been seen.
_STRAIGHT, _SMALL, _LEVEL = 30.0, 0.3, 30.0


class Learner:
    """The table of `control=learned`. It is learned from earlier batches alone, so it adds no bias.

    Each step is `batch = learner.supply(batch)`, `weighed = estimator.weigh(batch)` and
    `learner.learn(batch, weighed)`.

    Args:
        estimator: whose control gives the options; the defaults if it has none.
        size: the group size.
        shape: that of several independent learners, such as (seeds,). It leads the shape of every batch, and
            any further axes are pooled.

    Attributes:
        state: all that it has learned, as arrays of fixed shapes that are updated in place.
    """

    def __init__(self, estimator: Estimator, size: int, shape: tuple[int, ...] = ()) -> None:
        given = estimator.control
        self.options = given if isinstance(given, Learned) else Learned(lengths=given == Best(lengths=True))
        self.size = whole("--group-size, under control=learned,", size, 1, MAX_GROUP)
        self.shape, self.dynamic, width = shape, estimator.dynamic, size * (1 + self.options.lengths)
        self.state = {
            "gram": np.zeros((*shape, width, width)),
            "moments": np.zeros((*shape, width)),
            "values": np.zeros((*shape, width)),
            **{name: np.zeros(shape) for name in ("low", "high", "length", "responses", "norms")},
        }

    def load(self, state: Mapping[str, Array]) -> None:
        """Go on from a saved `state`."""
        for name, array in self.state.items():
            if name not in state or np.shape(state[name]) != array.shape:
                raise UsageError(
                    "the saved table was learned for another group size or other options of the control: "
                    "use the same ones, or start afresh"
                )
        for name, array in self.state.items():
            array[...] = state[name]

    def table(self, index: int | tuple[int, ...] = ()) -> Table:
        """The table as it now stands, for the learner at `index` of `shape`."""
        low, high, length = (float(self.state[name][index]) for name in ("low", "high", "length"))
        values = tuple(self.state["values"][index].tolist())
        return Table(values, low, high, (length or 1.0) if self.options.lengths else None)

    def supply(self, batch: Batch) -> Batch:
        """The batch with the baselines that the estimator will subtract."""
        return replace(batch, baselines=self.baselines(batch.rewards, batch.lengths))

    def baselines(self, rewards: Array, lengths: Array) -> Array:
        """Each response's b, for arrays of shape (..., group, member)."""
        places, amounts = self._terms(rewards, lengths)
        values = np.take_along_axis(self.state["values"], places.reshape(*self.shape, -1), -1)
        return np.vecdot(values.reshape(places.shape), amounts).reshape(np.shape(rewards))

    def learn(self, batch: Batch, weighed: Weighed, importance: Array | float = 1.0) -> None:
        """Take in a batch that has been weighed.

        Args:
            batch: as it was given to `weigh`.
            weighed: what `weigh` returned.
            importance: of each response's noise, such as its prompt's squared weight in the step.
        """
        weights, norms = evidence(batch, weighed, self.dynamic)
        self.update(batch.rewards, batch.lengths, weights, norms * importance)

    def update(self, rewards: Array, lengths: Array, weights: Array, norms: Array | None = None) -> None:
        """Take in a batch as bare arrays of shape (..., group, member).

        Args:
            rewards: each response's, before any KL term.
            lengths: in tokens.
            weights: a_i, on each response's score in ĝ = (1/G)·Σ a_i·s_i, without the control.
            norms: the stand-in for each ‖s_i‖²; the lengths by default.
        """
        state, decay = self.state, self.options.decay
        norms = np.broadcast_to(lengths if norms is None else norms, np.shape(rewards))
        usable = np.isfinite(weights) & np.isfinite(norms)
        weights, norms = (np.where(usable, each, 0.0).reshape(*self.shape, -1) for each in (weights, norms))
        self._widen(*(np.reshape(each, (*self.shape, -1)) for each in (rewards, lengths)))
        features = spread_out(*self._terms(rewards, lengths), state["values"].shape[-1])
        features = features.reshape(*norms.shape, -1)
        weighted = (features * norms[..., None]).mT
        seen = {
            "gram": weighted @ features,
            "moments": np.vecdot(weighted, weights[..., None, :]),
            "responses": norms.shape[-1],
            "norms": norms.sum(-1),
        }
        for name, more in seen.items():
            state[name][...] = decay * state[name] + more
        usual = divide(state["norms"], state["responses"])[..., None, None]
        system = divide(state["gram"], usual) + self._prior()
        state["values"][...] = np.linalg.solve(system, divide(state["moments"][..., None], usual))[..., 0]

    def _prior(self) -> Array:
        bends = np.diff(np.eye(self.size), 2, axis=0)
        # These keep the pull on a curve the same however many knots it is drawn through.
        straight, spacing = bends.T @ bends * (self.size / 8) ** 3, 8 / self.size
        blocks = [_SMALL, _LEVEL][: 1 + self.options.lengths]
        return np.kron(np.eye(len(blocks)), _STRAIGHT * straight) + spacing * np.diag(
            np.repeat(blocks, self.size)
        )

    def _terms(self, rewards: Array, lengths: Array) -> tuple[Array, Array]:
        rewards, lengths = (np.reshape(each, (*self.shape, -1, self.size)) for each in (rewards, lengths))
        low, high, length = (self.state[name][..., None, None] for name in ("low", "high", "length"))
        usual = np.maximum(length, 1.0) if self.options.lengths else None
        return terms(Group(rewards, lengths, np.ones(1), self.size), low, high, usual, self.dynamic)

    def _widen(self, rewards: Array, lengths: Array) -> None:
        """Move the knots to span these rewards too. What was learned at the old ones is shared out."""
        state, fresh = self.state, self.state["responses"] == 0
        low = np.where(fresh, rewards.min(-1), np.minimum(state["low"], rewards.min(-1)))
        high = np.where(fresh, rewards.max(-1), np.maximum(state["high"], rewards.max(-1)))
        if ((low != state["low"]) | (high != state["high"])).any():
            old = np.linspace(state["low"], state["high"], self.size, axis=-1)
            moves = spread_out(*knots(old - low[..., None], (high - low)[..., None], self.size), self.size)
            moves = np.kron(np.eye(1 + self.options.lengths), moves)
            state["gram"][...] = moves.mT @ state["gram"] @ moves
            state["moments"][...] = np.vecdot(moves.mT, state["moments"][..., None, :])
        state["low"][...], state["high"][...] = low, high
        state["length"][...] = np.where(fresh, lengths.mean(-1), state["length"])


def evidence(batch: Batch, weighed: Weighed, dynamic: bool = False) -> tuple[Array, Array]:
    """The `weights` and `norms` of `Learner.update`. A response's weight is the mean of its tokens'."""
    kept = np.broadcast_to(batch.group.informative if dynamic else True, batch.rewards.shape)
    tokens = weighed.tokens
    if weighed.logits is not None and batch.distributions is not None and batch.tokens is not None:
        probs = np.exp(batch.distributions[..., POLICIES.index("current"), :])
        scores = (np.arange(probs.shape[-1]) == batch.tokens[..., None]) - probs
        tokens = tokens + divide(np.vecdot(weighed.logits, scores), np.vecdot(scores, scores))
    tokens = tokens * kept.sum((-2, -1))[..., None, None, None]
    if batch.baselines is not None:
        tokens = tokens + control_weights(batch.baselines, batch)
    sizes = batch.mask if batch.logprobs is None else np.expm1(batch.logprobs_of("current")) ** 2
    ratios = control_weights(np.ones(kept.shape), batch)
    norms = np.vecdot(sizes * ratios, ratios)
    return divide(np.vecdot(sizes * ratios, tokens), norms), norms * kept


def fitted(estimator: Estimator, batch: Batch, norms: Array | None = None) -> Table:
    """The table learned from one batch. It adds no bias on any other batch.

    Args:
        estimator: whose weights it is fitted to.
        batch: groups of shape (..., group, member).
        norms: each response's ‖s‖², where that is known; otherwise the stand-in is used.
    """
    learner, batch = Learner(estimator, batch.rewards.shape[-1]), replace(batch, baselines=None)
    weights, stand_ins = evidence(batch, estimator.without_control.weigh(batch), estimator.dynamic)
    known = stand_ins if norms is None else norms * estimator.keeps(batch)[..., None]
    learner.update(batch.rewards, batch.lengths, weights, known)
    return learner.table()
