"""One round of sampling under an estimator: what the whole batch decides, and each micro-batch's part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl4llm.core.arrays import Array, divide
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.control import control_weights
from rl4llm.losses.estimator import Loss, Span
from rl4llm.trainers.plugin.state import Plugin
from rl4llm.trainers.plugin.torch_loss import BoundCall

#: Per-token arrays by the names of `Batch`'s fields, each (response, token).
Scores = Mapping[str, Tensor]


@dataclass(frozen=True)
class Rollouts:
    """A round's responses on all ranks, one to a row.

    Attributes:
        rewards: NaN for a response that could not be scored.
        groups: the same number for the responses to one prompt. One below 0 is left out.
        mask: (response, token), true on the tokens to train.
        limit: the longest length that is allowed, if there is one.
        truncated: whether each was cut at that length.
        parts: (response, reward function).
        token_rewards: like `mask`, where the reward was paid; None if all of it comes at the end.
    """

    rewards: Array
    groups: Array
    mask: Array
    limit: int | None = None
    truncated: Array | None = None
    parts: Array | None = None
    token_rewards: Array | None = None


class _Part(NamedTuple):
    """Groups of one size. Their `rows` of the round have the shape of the batch's rewards."""

    rows: Array
    batch: Batch
    share: float
    """Of the round's responses that are kept, in each of the batches along the leading axis."""


class Weights(NamedTuple):
    """A micro-batch's part of the update, as weights on each token's log-probability and entropy."""

    tokens: Tensor
    entropies: Tensor | None = None
    clipped: int = 0
    value: Tensor | None = None
    """Its share of a torch loss."""


class Round:
    """The sum of every micro-batch's `loss` has the gradient −ĝ, the estimator's on the whole round.

    An estimator sees each response's trained tokens at the start of its row. So arrays are *compact* here: a
    tool's tokens are moved past the end.

    Attributes:
        shares, advantages: (response, token), as in `Weighed`.
        baselines: what a control takes off each token's weight, for each response.
        norms: Σ_t (1 − π_t)² of each response that this rank has weighed, under a control. It stands in for
            the squared norm of its score.
    """

    def __init__(self, plugin: Plugin, rollouts: Rollouts) -> None:
        self.plugin, self.rollouts = plugin, rollouts
        self.lengths = rollouts.mask.sum(1)
        self.width = max(rollouts.limit or 0, int(self.lengths.max()), 1)
        self.baselines, self.norms = np.zeros((2, len(self.lengths)))
        self._learned = False
        if not plugin.reads:
            self.show({})

    def show(self, scores: Scores) -> None:
        """Work out what the whole round decides, given all its scores if the estimator reads any."""
        estimator, loss, count = self.plugin.estimator, self.plugin.loss, len(self.lengths)
        shown = compact(scores, torch.from_numpy(self.rollouts.mask), self.width) if scores else {}
        self.parts = self._parts({name: _array(each) for name, each in shown.items()})
        self.shares, self.advantages = np.zeros((2, count, self.width), np.float32)
        self._calls: list[BoundCall] = []
        pooled = len(self.parts) > 1 and estimator.spans_batch and not (self._alone or estimator.sees_groups)
        pools = [estimator.pool(part.batch) for part in self.parts] if pooled else []
        for number, (rows, batch, share) in enumerate(self.parts):
            others = pools[:number] + pools[number + 1 :]
            batch = replace(batch, outside=sum(others[1:], others[0])) if others else batch
            if self.plugin.in_pieces:
                batch, shares, advantages = estimator.prepared(batch)
            else:
                weighed = estimator.without_control.weigh(batch)
                shares, advantages = weighed.shares, divide(weighed.tokens, weighed.shares)
            self.shares[rows], self.advantages[rows] = share * shares, advantages
            if loss is not None and not loss.gives_advantages:
                self._calls += loss.calls(rows, batch, advantages, share * self._tokens_factor(batch))
        self._control()

    @property
    def _alone(self) -> bool:
        """Whether each group is a batch of its own, as it is in `compare`."""
        estimator = self.plugin.estimator
        return estimator.groups_per_batch == 1 or (
            isinstance(estimator, Loss) and estimator.span == Span.COUNT
        )

    def _tokens_factor(self, batch: Batch) -> float:
        """A loss that divides by its mean length is given groups of each size apart."""
        if self._alone or getattr(self.plugin.estimator, "span", None) != Span.TOKENS:
            return 1.0
        kept = np.concatenate([part.rows.ravel() for part in self.parts])
        return float(divide(batch.lengths.mean(), self.lengths[kept].mean()))

    def _parts(self, scores: Mapping[str, Array]) -> list[_Part]:
        estimator, given = self.plugin.estimator, self.rollouts
        scored = np.flatnonzero(~np.isnan(given.rewards) & (given.groups >= 0))
        scored = scored[np.argsort(given.groups[scored], kind="stable")]
        _, members, sizes = np.unique(given.groups[scored], return_inverse=True, return_counts=True)
        least = max(estimator.min_group, 2 if self.plugin.loss and sizes.max(initial=0) > 1 else 1)
        arrays = {"mask": np.arange(self.width) < self.lengths[:, None], "rewards": given.rewards, **scores}
        optional = {"truncated": given.truncated, "reward_parts": given.parts, "turns": self._turns()}
        optional["token_rewards"] = self._paid()
        arrays |= {name: each for name, each in optional.items() if each is not None}
        found = []
        for size in np.unique(sizes[sizes >= least]):
            rows = scored[sizes[members] == size].reshape(-1, size)
            if estimator.dynamic:
                rows = rows[np.ptp(given.rewards[rows], axis=1) > 0]
            if rows.size:
                rows = rows[:, None] if self._alone else rows[None]
                found.append((rows, Batch(**{name: each[rows] for name, each in arrays.items()})))
        kept = sum(rows.size for rows, _ in found)
        return [_Part(rows, batch, rows[0].size / kept) for rows, batch in found]

    def _turns(self) -> Array | None:
        """A turn is a run of trained tokens."""
        mask = self.rollouts.mask
        starts = mask & ~np.pad(mask, ((0, 0), (1, 0)))[:, :-1]
        if starts.sum(1).max() <= 1:
            return None
        return self._compact(starts.cumsum(1) - 1, -1)

    def _paid(self) -> Array | None:
        """What was paid on a token that is not trained goes to the last one that is."""
        if self.rollouts.token_rewards is None:
            return None
        paid = self._compact(self.rollouts.token_rewards, 0.0)
        paid[np.arange(len(paid)), np.maximum(self.lengths - 1, 0)] += self.rollouts.rewards - paid.sum(1)
        return paid

    def _compact(self, array: Array, blank: float) -> Array:
        found = np.full((len(array), self.width), blank)
        found[np.arange(self.width) < self.lengths[:, None]] = array[self.rollouts.mask]
        return found

    def _control(self) -> None:
        """A round is weighed with the table as it was before the round."""
        plugin, kept = self.plugin, sum(part.rows.size for part in self.parts)
        for rows, batch, _ in self.parts if plugin.estimator.control and not self._learned else ():
            if (baselines := plugin.baselines(batch)) is not None:
                self.baselines[rows] = baselines / kept

    def learn(self, norms: Array | None = None) -> None:
        """Teach a learned control this round, once, with all ranks' `norms` or else the lengths."""
        learner, kept = self.plugin.learner, sum(part.rows.size for part in self.parts)
        for rows, batch, _ in () if self._learned else self.parts:
            if learner is not None and rows.shape[-1] == learner.size:
                weights = divide(kept * self.on_policy().sum(1), self.lengths)[rows]
                learner.update(batch.rewards, batch.lengths, weights, None if norms is None else norms[rows])
        self._learned = True

    def on_policy(self) -> Array:
        """Each token's weight, without a control, on samples that the current weights drew."""
        if not self._calls:
            return self.shares * self.advantages
        weights = np.zeros(self.shares.shape)
        for call in self._calls:
            weights[call.rows] = _array(call.ascent({}, call.rows[:0]).tokens)
        return np.where(self.shares > 0, weights, 0.0)

    def weights(self, rows: Array, scores: Scores) -> Weights:
        """For these rows of the round, from their compact scores."""
        estimator, like = self.plugin.estimator, scores["logprobs"]
        shares, advantages = (each[rows, : like.shape[1]] for each in (self.shares, self.advantages))
        batch = micro_batch(np.arange(like.shape[1]) < self.lengths[rows, None], scores)
        penalties: Array | float
        factors, penalties, clipped = np.ones(1), 0.0, 0
        with np.errstate(invalid="ignore", over="ignore"):
            if self.plugin.in_pieces:
                signs = np.sign(advantages)[None]
                factors, penalties = estimator.factors(batch, signs), estimator.penalties(batch)
                clipped = int((estimator.clipped(batch, signs) & (shares > 0)).sum())
            terms = penalties if self._calls else advantages * factors + penalties
            weights = np.where(shares > 0, shares * terms, 0.0).reshape(shares.shape)
        if estimator.control is not None:
            self.norms[rows] = (np.expm1(batch.logprobs_of("current")[0]) ** 2).sum(1)
            weights = weights - control_weights(self.baselines[None, rows], batch)[0]
        found = Weights(_like(weights, like), clipped=clipped)
        if estimator.entropy_bonus:
            found = found._replace(entropies=_like(estimator.entropy_bonus * shares, like))
        if not self._calls:
            return found
        own = self._of_the_loss(rows, scores)
        trained = torch.as_tensor(shares > 0, device=like.device)
        tokens = torch.where(trained, own.tokens * _like(factors * np.ones(batch.mask.shape), like)[0], 0.0)
        entropies = found.entropies
        if own.entropies is not None:
            entropies = torch.where(trained, own.entropies, 0.0) + (0.0 if entropies is None else entropies)
        return Weights(found.tokens + tokens, entropies, clipped, own.value)

    def _of_the_loss(self, rows: Array, scores: Scores) -> Weights:
        """A torch loss's weights on these rows, from each of its calls that holds any."""
        like = scores["logprobs"]
        tokens, entropies, value = torch.zeros_like(like), None, like.new_zeros(())
        for call in self._calls:
            _, mine, places = np.intersect1d(rows, call.rows, return_indices=True)
            if not len(mine):
                continue
            ascent = call.ascent({name: each[mine] for name, each in scores.items()}, places)
            tokens[mine] = ascent.tokens[places, : like.shape[1]].to(like)
            if ascent.entropies is not None:
                entropies = torch.zeros_like(like) if entropies is None else entropies
                entropies[mine] = ascent.entropies[places, : like.shape[1]].to(like)
            value = value + ascent.value.to(like) * len(mine) / len(call.rows)
        return Weights(tokens, entropies, value=value)

    def loss(self, rows: Array, scores: Scores) -> tuple[Tensor, int]:
        """A micro-batch's loss, from its scores as the trainer has them, and how many tokens are clipped."""
        like = scores["logprobs"]
        mask = torch.as_tensor(padded(self.rollouts.mask[rows], like.shape[1]), device=like.device)
        scores = compact(scores, mask, min(like.shape[1], self.width))
        found = self.weights(rows, {name: each.detach() for name, each in scores.items()})
        loss = surrogate(found.tokens, scores["logprobs"])
        if found.entropies is not None:
            loss = loss - (found.entropies * scores["entropies"]).sum()
        return loss if found.value is None else loss - loss.detach() + found.value, found.clipped


def surrogate(weights: Tensor, logprobs: Tensor) -> Tensor:
    """A loss with these weights on the log-probabilities. Its value is that of PPO's at a ratio of 1."""
    return -(weights * (1 + logprobs - logprobs.detach())).sum()


def micro_batch(mask: Array, scores: Scores) -> Batch:
    """Some responses as the ratio rules and KL terms see them, which is without their groups."""
    arrays: dict[str, Any] = {
        name: _array(each)[None] for name, each in scores.items() if name.endswith("logprobs")
    }
    return Batch(mask[None], np.zeros((1, len(mask))), **arrays)


def compact(scores: Scores, mask: Tensor, width: int) -> dict[str, Tensor]:
    """Each row's trained tokens first, then 0, or −1 for token ids, up to this width."""
    order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)[:, :width]
    real = mask.gather(1, order)
    found = {}
    for name, each in scores.items():
        blank = -1 if name == "tokens" else 0
        moved = torch.where(real, each.gather(1, order), blank)
        moved = moved if blank or moved.dtype == torch.float64 else moved.float()
        found[name] = torch.nn.functional.pad(moved, (0, width - moved.shape[1]), value=blank)
    return found


def padded(array: Array, width: int) -> Array:
    """Cut or padded on the right."""
    return np.pad(array[:, :width], ((0, 0), (0, max(width - array.shape[1], 0))))


def _array(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def _like(array: Array, like: Tensor) -> Tensor:
    return torch.as_tensor(array).to(like.dtype).to(like.device)
