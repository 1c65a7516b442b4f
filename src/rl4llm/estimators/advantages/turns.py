"""Credit by turn. Episode i has K_i turns, which pay r_ik and in all R_i; Y_ik = Σ_{j≥k} γ^(j−k)·r_ij."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerState, row_sums
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import number, whole
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.advantages.contrasts import Contrast, Contrasted, Multiplied
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.advantages.stepwise import errors_on_moves, summed_errors
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.edges import Recursion


@dataclass(frozen=True)
class TurnGae(Advantage):
    """A_k = Σ_j (γλ)^j·δ_{k+j}, with δ_k = r_k + γ·v(turn k + 1) − v(turn k) (GAE, arXiv:1506.02438).

    v is the exact value of the state in which a turn opens, discounted by γ a turn, plus frozen `noise`.
    Without a `critic` it is 0, and A_k = Y_k at λ = 1. A token leaves out what earlier tokens of its turn
    were paid, which only a KL term or a dense reward makes other than 0.
    """

    critic: bool = True
    gamma: float = 1.0
    lam: float = 1.0
    noise: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        number("gamma", self.gamma, 0, 1)
        number("lam", self.lam, 0, 1)
        number("noise", self.noise, 0)
        whole("seed", self.seed, 0)

    @property
    def structure(self) -> Structure:
        return Structure(
            reads=frozenset(),
            group_free=True,
            separable=True,
            recursion=self.recursion,
            at_the_end=Reward() if not self.critic and self.gamma == self.lam == 1 else None,
            shift_free=self.critic and self.gamma == 1,
        )

    def values(self, task: Task, policy: Policy) -> PerState | None:
        if not self.critic:
            return None
        language, along = task.language, task.mean_edge_rewards
        discounts = _per_turn(task, self.gamma)
        paid = np.zeros(policy.probs.shape[:2]) if along is None else row_sums(policy.probs * along)
        # What each node is worth to the token before it, which is γ·v where a turn opens.
        worth = passes.backward(
            language, discounts[:, None] * policy.probs, task.over_outcomes(task.outcomes), discounts * paid
        )
        values = paid + row_sums(policy.probs * passes.on_edges(language, worth))
        if self.noise:
            values += np.random.default_rng(self.seed).normal(0, self.noise, values.shape)
        return np.take_along_axis(values, language.openers, -1)

    def __call__(self, batch: Batch) -> Array:
        opens = batch.rows.opens
        return summed_errors(batch, np.where(opens, self.gamma, 1.0), np.where(opens, self.lam, 1.0))

    def recursion(self, task: Task, values: Array | None) -> Recursion:
        errors = errors_on_moves(task, values, _per_turn(task, self.gamma))
        decays = _per_turn(task, self.gamma * self.lam)
        # The first state is never entered, so its decay does not matter.
        even = (decays[1:] == decays[-1]).all()
        return Recursion(errors, float(decays[-1]) if even else decays[:, None], luck=True)


def _per_turn(task: Task, factor: float) -> Array:
    """For each state: the factor if it opens a turn, and otherwise 1."""
    turns = task.language.turns
    return np.ones(task.language.n_states) if turns is None else np.where(turns.opens, factor, 1.0)


def _returns(batch: Batch, gamma: float) -> Array:
    """Y_ik."""
    returns = batch.rows.sums(batch.paid)
    sizes = np.abs(returns)
    for k in range(returns.shape[-1] - 2, -1, -1):
        returns[..., k] += gamma * returns[..., k + 1]
        sizes[..., k] += gamma * sizes[..., k + 1]
    return _without_dust(returns, sizes)


def _without_dust(sums: Array, sizes: Array) -> Array:
    """0 for a sum such as 0.1 + 0.2 − 0.3."""
    return sums * (np.abs(sums) > 1e-15 * sizes)


def _once(batch: Batch) -> Array:
    """Counts each episode once."""
    return np.arange(batch.rows.width) == 0


@dataclass(frozen=True)
class Outcome(Contrasted):
    """A = N_S(R_i) on all turns. S holds each R_j once or, `per_row`, K_j times (arXiv:2508.03680).

    With `split` each row has R_i/K_i in place of R_i, as slime's documentation suggests.
    """

    per_row: bool = False
    split: bool = False

    structure = Contrasted.declared

    def simpler(self, task: Task) -> Advantage | None:
        return self.norm.of_totals if task.n_turns == 1 or not (self.per_row or self.split) else None

    def contrasts(self, batch: Batch) -> list[Contrast]:
        values = batch.rewards[..., None] / (batch.rows.counts if self.split else 1)
        return [Contrast(values, batch.rows.taken if self.per_row else _once(batch))]


@dataclass(frozen=True)
class RowAgainst(Advantage):
    """A = slope·(R_i/K_i − level): a split `Outcome` that is normalised over a large batch's rows."""

    level: float
    slope: float

    structure = Structure(frozenset(), group_free=True, separable=True)

    def __call__(self, batch: Batch) -> Array:
        return self.slope * (batch.rewards[..., None] / batch.rows.counts - self.level)


@dataclass(frozen=True)
class VoidFiltered(Contrasted):
    """A = N(R_i), but 0 for an episode with a void turn, which still counts in N (arXiv:2509.02479)."""

    structure = Contrasted.declared

    def simpler(self, task: Task) -> Advantage | None:
        turns = task.language.turns
        return self.norm.of_totals if turns is None or not turns.void.any() else None

    def contrasts(self, batch: Batch) -> list[Contrast]:
        return [Contrast(batch.rewards[..., None], _once(batch), ~batch.void_turns.any(-1, keepdims=True))]


@dataclass(frozen=True)
class TurnSample(Contrasted):
    """A_ik = N_S(Y_ik), with S all turns of all the group's episodes (Kevin, arXiv:2507.11948)."""

    gamma: float = 0.4

    structure = Contrasted.declared

    def __post_init__(self) -> None:
        number("gamma", self.gamma, 0, 1)

    def contrasts(self, batch: Batch) -> list[Contrast]:
        return [Contrast(_returns(batch, self.gamma), batch.rows.taken)]


@dataclass(frozen=True)
class MtGrpo(Contrasted):
    """A = N(O_i) + weight·N(T_i) up to the first tool result, and N(O_i) after it (arXiv:2505.11821).

    The outcome O_i is what the last turn pays, and T_i is what the others do. A result is a reply that the
    policy goes on from. An episode without one gets N(R_i).
    """

    weight: float = 1.0

    structure = Contrasted.declared

    def __post_init__(self) -> None:
        number("weight", self.weight, 0)

    def contrasts(self, batch: Batch) -> list[Contrast]:
        rows, once = batch.rows, _once(batch)
        paid, early = rows.sums(batch.paid), np.arange(rows.width) < rows.counts - 1
        results = early & ~batch.void_turns
        used, before = results.any(-1, keepdims=True), results.cumsum(-1) - results == 0
        along = _without_dust(*((each * early).sum(-1, keepdims=True) for each in (paid, np.abs(paid))))
        return [
            Contrast(np.take_along_axis(paid, rows.counts - 1, -1), once, used),
            Contrast(along, once, self.weight * (used & before)),
            Contrast(batch.rewards[..., None], once, ~used),
        ]


@dataclass(frozen=True)
class Gigpo(Contrasted):
    """A_ik = N_E(R_i) + weight·N_S(Y_ik), with S the group's turns that had the same observation.

    In the paper (arXiv:2505.10978) E holds each R_j once. In its code it does so `per_row`, K_j times.
    """

    gamma: float = 0.95
    weight: float = 1.0
    per_row: bool = False

    structure = Contrasted.declared

    def __post_init__(self) -> None:
        number("gamma", self.gamma, 0, 1)
        number("weight", self.weight, 0)

    def simpler(self, task: Task) -> Advantage | None:
        return Multiplied(self.norm.of_totals, 1 + self.weight) if task.n_turns == 1 else None

    def contrasts(self, batch: Batch) -> list[Contrast]:
        rows = batch.rows
        seen = rows.sums(batch.input("observations") * rows.opens).astype(np.intp)
        return [
            Contrast(batch.rewards[..., None], rows.taken if self.per_row else _once(batch)),
            Contrast(_returns(batch, self.gamma), rows.taken, self.weight, seen),
        ]
