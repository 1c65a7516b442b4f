"""A scripted batch, which goes into a target, and the outcome that comes back.

Every (row, position) has a next-token distribution of its own, so the gradient that reaches it
belongs to one token of one response. Nothing here imports torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Role = Literal["current", "old", "ref", "sampler"]
ROLES: tuple[Role, ...] = ("current", "old", "ref", "sampler")


@dataclass(frozen=True)
class Layout:
    """How one batch of responses is cut up for training.

    The rows are shared equally among `steps` optimiser steps of `micro_batches` pieces each.
    `declared` says that the user trains this way, so that a difference from one piece is a fault
    and not just a risk.
    """

    micro_batches: int = 1
    steps: int = 1
    declared: bool = False
    rule_known: bool = True
    """If false the pieces are averaged here, but the user's loop may well sum them."""
    rounds: int = 1
    """How many rounds of sampling feed each optimiser step."""
    ranks: int = 1
    """How many data-parallel ranks share each step's rows. Each has `micro_batches` pieces."""

    @property
    def pieces(self) -> int:
        """On one rank."""
        return self.micro_batches * self.steps


@dataclass(frozen=True, eq=False)
class Script:
    """Responses, their rewards, and the four policies that score them.

    `tables[role][row, t]` holds log-probabilities at the sampling temperature for the token at
    `token_ids[row, t]`. A row is `lengths[row]` tokens, the last of them `eos_id`, then `pad_id`.
    `mask` marks the tokens to train on: the whole response, unless a check made holes in it.
    A group's rows are adjacent. Two rows of a group with the same tokens are the same in all else,
    so a model may look rows up by their tokens and share a gradient equally among twins.
    """

    token_ids: Ints
    lengths: Ints
    mask: Bools
    tables: Mapping[Role, Floats]
    rewards: Floats
    """Per row. NaN is a missing reward."""
    advantages: Floats
    """Per row, for targets that take advantages ready made."""
    group_ids: Ints
    values: Floats
    """A critic's estimate at each token."""
    eos_id: int
    pad_id: int
    temperature: float = 1.0
    top_k: int | None = None
    """The sampler kept only this many tokens, as `tables["sampler"]` shows."""
    layout: Layout = Layout()
    junk: Mapping[str, Floats] = field(default_factory=dict)
    """Rows x tokens of what masked slots hold, by role, or for "values", "old_values", "returns",
    "entropies", "teacher", "token_rewards" or "token_advantages"."""
    float32: bool = False
    """Asks a target that can compute in either precision for the lower one."""
    half: bool = False
    """Asks a target with `Traits.half` to round as it does in training."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Further arrays, per row or rows x tokens, each passed to a function that names it.
    "teacher", "returns", "old_values" and "trajectory_ids" replace what the methods below derive."""

    @property
    def rows(self) -> int:
        return int(self.mask.shape[0])

    @property
    def width(self) -> int:
        return int(self.mask.shape[1])

    @property
    def vocab(self) -> int:
        return int(self.tables["current"].shape[-1])

    @property
    def group_size(self) -> int:
        """Rows in the first group: in all of them, unless the target takes uneven groups."""
        return int(np.sum(self.group_ids == self.group_ids[0]))

    @property
    def present(self) -> Bools:
        """The slots that are not padding, whether trained or not."""
        return np.arange(self.width) < self.lengths[:, None]

    @property
    def stale(self) -> bool:
        """Whether the weights have moved since the responses were sampled."""
        return not np.array_equal(self.tables["current"], self.tables["old"])

    def logits(self, role: Role = "current") -> Floats:
        """What the model puts out, before anyone divides by the temperature."""
        return self.tables[role] * self.temperature

    def logprobs(self, role: Role = "current") -> Floats:
        picked = np.take_along_axis(self.tables[role], self.token_ids[..., None], axis=-1)
        return self.with_junk(role, picked[..., 0])

    def entropies(self) -> Floats:
        table = self.tables["current"]
        return self.with_junk("entropies", -(np.exp(table) * table).sum(-1))

    def token_rewards(self) -> Floats:
        """Each row's reward on its last trained token."""
        last = self.mask & (np.cumsum(self.mask, axis=1) == self.mask.sum(1, keepdims=True))
        return self.with_junk("token_rewards", np.where(last, self.rewards[:, None], 0.0))

    def token_advantages(self) -> Floats:
        return self.with_junk("token_advantages", self.advantages[:, None] * self.mask)

    def token_values(self) -> Floats:
        return self.with_junk("values", self.values * self.mask)

    def returns(self) -> Floats:
        """What a critic should predict: by default the row's reward."""
        return self.with_junk("returns", self.extras.get("returns", self.rewards[:, None]) * self.mask)

    def old_values(self) -> Floats:
        """The critic's estimates at sampling time. By default it has drifted as far as the policy."""
        plain = self.but(junk={})
        drifted = self.values + plain.logprobs("old") - plain.logprobs()
        return self.with_junk("old_values", self.extras.get("old_values", drifted) * self.mask)

    def teacher(self) -> Floats:
        """A teacher's table. By default one fixed distribution for each sampled token."""
        if "teacher" in self.extras:
            return self.extras["teacher"]
        logits = 1.5 * np.sin(1.7 * np.arange(self.vocab) + 2.3 * self.token_ids[..., None])
        return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))

    def teacher_logprobs(self) -> Floats:
        picked = np.take_along_axis(self.teacher(), self.token_ids[..., None], axis=-1)
        return self.with_junk("teacher", picked[..., 0])

    def trajectory_ids(self) -> Ints:
        """Rows with one id are turns of one trajectory. By default each row is a whole one."""
        return self.extras.get("trajectory_ids", np.arange(self.rows))

    def turns(self) -> Ints:
        """Each token's turn, from 0: a turn is a run of trained tokens."""
        starts = self.mask & ~np.pad(self.mask, ((0, 0), (1, 0)))[:, :-1]
        return np.maximum(np.cumsum(starts, axis=1) - 1, 0)

    def with_junk(self, name: str, array: Floats) -> Floats:
        return np.where(self.mask, array, self.junk[name]) if name in self.junk else array

    def scores(self) -> Floats:
        """The gradient of each token's log-probability in that position's logits."""
        chosen = np.arange(self.vocab) == self.token_ids[..., None]
        return np.asarray((chosen - np.exp(self.tables["current"])) / self.temperature)

    def entropy_gradients(self) -> Floats:
        """The gradient of each position's entropy in its logits."""
        table = self.tables["current"]
        mean = (np.exp(table) * table).sum(-1, keepdims=True)
        return np.asarray(-np.exp(table) * (table - mean) / self.temperature)

    def but(self, **changes: Any) -> Script:
        return replace(self, **changes)

    def take(self, rows: Ints) -> Script:
        """The same script with only these rows."""
        per_row = ("token_ids", "lengths", "mask", "rewards", "advantages", "group_ids", "values")
        return self.but(
            tables={role: table[rows] for role, table in self.tables.items()},
            junk={name: array[rows] for name, array in self.junk.items()},
            extras={name: array[rows] for name, array in self.extras.items()},
            **{name: getattr(self, name)[rows] for name in per_row},
        )


@dataclass(frozen=True, eq=False)
class Outcome:
    """The direction in which a target moves the policy: minus the gradient of its loss.

    Over several optimiser steps it is the mean of their gradients. An advantage function has no
    loss, and its `weights` are the advantages of each token. A critic's `weights` are minus its
    loss's derivative in each value.
    """

    weights: Floats
    """Rows x tokens: minus the loss's derivative in each sampled token's log-probability."""
    loss: float | None = None
    entropy_weights: Floats | None = None
    """Rows x tokens: minus the loss's derivative in each position's entropy."""
    logit_gradient: Floats | None = None
    """Rows x tokens x vocabulary, from a target that starts from logits."""
    outside: float | None = None
    """The norm of the gradient at the prompt's positions, where the target was given a prompt."""
    noise: float = 0.0
    """For a mean over random draws, its standard error as a share of its norm."""

    @classmethod
    def from_logits(
        cls, script: Script, ascent: Floats, loss: float | None, outside: float | None = None
    ) -> Outcome:
        """Read token and entropy weights off minus the loss's gradient in `script.logits()`."""
        basis = np.stack([script.scores(), script.entropy_gradients()], axis=-1)
        with np.errstate(invalid="ignore"):
            parts = (np.linalg.pinv(basis, rcond=1e-6) @ ascent[..., None])[..., 0]
        return cls(parts[..., 0], loss, parts[..., 1], ascent, outside)

    def gradient(self, script: Script) -> Floats:
        """The ascent direction in `script.logits()`, whatever the target started from."""
        if self.logit_gradient is not None:
            return self.logit_gradient
        total = self.weights[..., None] * script.scores()
        if self.entropy_weights is not None:
            total = total + self.entropy_weights[..., None] * script.entropy_gradients()
        return total
