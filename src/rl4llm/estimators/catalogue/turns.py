"""Credit for an agent's turns.

Episode i has K_i turns, which pay R_i in all, and Y_k is the return from turn k on. Z is (x − mean)/(std +
eps) over a set, and 0 where the set's values are all equal. The entries sum over tokens unless their formula
has a mean, and all but turn-reward-to-go and turn-gae have PPO's clip. With one turn, each is a method for
single responses and is exact wherever that one is.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import listing
from rl4llm.core.task import Task
from rl4llm.errors import unknown
from rl4llm.estimators.advantages.contrasts import Contrast, Norm
from rl4llm.estimators.advantages.turns import (
    Gigpo,
    MtGrpo,
    Outcome,
    RowAgainst,
    TurnGae,
    TurnSample,
    VoidFiltered,
)
from rl4llm.estimators.aggregations import EPISODE_VOTE, RESPONSE_MEAN, ROW_MEAN, TOKEN_SUM, Aggregation
from rl4llm.estimators.batch import Batch, Pool
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.estimator import BATCH_AXES, Estimator, Structure
from rl4llm.estimators.ratios.trust_regions import Clip

# The most tokens that are listed for the statistics of a large batch.
_MAX_LISTED = 2_000_000


@dataclass(frozen=True)
class AcrossTheBatch(Estimator):
    """slime's normalisation. It knows a row's prompt only while each episode is one row; otherwise the set of
    an `Outcome` is the whole batch's rows.
    """

    advantage: Outcome

    @cached_property
    def structure(self) -> Structure:
        own, why = super().structure, "it normalises over the rows of the whole batch"
        return own if self.groups_per_batch == 1 else replace(own, opaque=why, entangled=why)

    @cached_property
    def spans_batch(self) -> bool:
        return True

    def simplified(self, task: Task) -> Estimator:
        return self if task.n_turns > 1 else self._plain().simplified(task)

    def on_task(self, task: Task, policies: Policies, size: int) -> Estimator:
        """In a large batch the rows' mean and deviation are constants, which a list of the episodes gives."""
        language = task.language
        cases = language.n_responses * task.outcomes.shape[-1]
        if task.n_turns == 1 or self.groups_per_batch != math.inf or self.dynamic or self.whiten:
            return self
        if task.n_prompts * cases * language.length > _MAX_LISTED:
            return self
        every = listing(task, cases, outcomes=True)
        chances = task.prompt_weights[:, None] * every.probs(policies.sampler)
        pools = self.pool(BoundEstimator(self, task, policies).batch(every[:, :, None, None]))
        rows = replace(pools.map(np.nan_to_num).total(chances[..., None, None, None], (0, 1)), limit=True)
        if np.isclose(rows.count, rows.responses, 1e-12):
            return self._plain(advantage=self.advantage.norm.of_totals)
        return self._plain(
            advantage=RowAgainst(rows.mean.item(), self.advantage.norm(rows.mean + 1, rows).item())
        )

    def _plain(self, **pieces: Any) -> Estimator:
        held = {each.name: getattr(self, each.name) for each in fields(self)}
        return replace(Estimator(**held), settled_batch=True, **pieces)

    def _contrast(self, batch: Batch) -> Contrast:
        return self.advantage.contrasts(batch)[0]

    def _pool(self, kept: Array, batch: Batch, advantages: Array) -> Pool:
        values, counted, *_ = self._contrast(batch)
        return Pool.of(kept, kept * self._sizes(batch), values, kept * counted, BATCH_AXES)

    def prepared(self, batch: Batch) -> tuple[Batch, Array, Array]:
        pool = self.pool(batch) + batch.outside
        batch, shares, by_prompt = super().prepared(batch)
        across = self.advantage.norm(self._contrast(batch).values, pool)
        return batch, shares, np.where(np.isclose(pool.count, pool.responses, 1e-12), by_prompt, across)


def outcome(aggregation: Aggregation, per_row: bool = False) -> Callable[..., Estimator]:
    return lambda ddof=1, eps=1e-4: Estimator(
        Outcome(per_row, norm=Norm(True, ddof, eps)), aggregation, Clip()
    )


def gigpo(per_row: bool) -> Callable[..., Estimator]:
    def build(gamma: float = 0.95, weight: float = 1.0, norm: str = "mean", eps: float = 1e-6) -> Estimator:
        if norm not in ("mean", "std"):
            raise unknown("norm", str(norm), ("mean", "std"))
        return Estimator(Gigpo(gamma, weight, per_row, norm=Norm(norm == "std", 1, eps)), ratio=Clip())

    return build


ENTRIES = {
    "turn-outcome": Entry(outcome(TOKEN_SUM), "Z(R) on all turns", "arXiv:2402.03300", "aligned shift scale"),
    "turn-reward-to-go": Entry(
        lambda gamma=1.0: Estimator(TurnGae(False, gamma)),
        "Y_k, the rewards from turn k on, discounted by γ a turn",
        "Williams 1992",
        "unbiased aligned",
    ),
    "turn-gae": Entry(
        lambda gamma=1.0, lam=0.95, noise=0.0, seed=0: Estimator(TurnGae(True, gamma, lam, noise, seed)),
        "Σ_j (γλ)^j·δ_(k+j) over turns, critic V + noise",
        "arXiv:1506.02438",
        "unbiased aligned shift",
        notes="V is the exact value of the state in which a turn opens, discounted by γ a turn. A token's "
        "return leaves out what earlier tokens of its turn were paid, which matters only under a KL "
        "term in the reward.",
    ),
    "turn-sample": Entry(
        lambda gamma=0.4, ddof=1, eps=1e-4: Estimator(
            TurnSample(gamma, norm=Norm(True, ddof, eps)), ratio=Clip()
        ),
        "Z(Y_k) among all of the group's turns",
        "arXiv:2507.11948",
        "scale",
    ),
    "mt-grpo": Entry(
        lambda weight=1.0, ddof=1, eps=1e-4: Estimator(
            MtGrpo(weight, norm=Norm(True, ddof, eps)), ratio=Clip()
        ),
        "Z(outcome), plus weight·Z(turn rewards) up to the first tool result",
        "arXiv:2505.11821",
        "aligned shift scale",
        notes="The outcome is what the last turn pays, and the turn rewards are what the others do. A tool "
        "result is a reply that is not empty and that the policy goes on from. An episode without one "
        "gets Z(R).",
    ),
    "gigpo": Entry(
        gigpo(per_row=False),
        "R − R̄ + weight·(Y_k − its mean after the same observation)",
        "arXiv:2505.10978",
        notes="An observation is the last reply, and in the first turn the prompt. norm is mean or std.",
    ),
    "gigpo-code": Entry(gigpo(per_row=True), "gigpo, with R̄ a mean over turns", "arXiv:2505.10978"),
    "rows-copy": Entry(outcome(ROW_MEAN), "Z(R) on each turn's row; a mean over rows", "verl", "shift scale"),
    "rows-stats": Entry(
        outcome(ROW_MEAN, per_row=True),
        "rows-copy, with Z taken over the rows",
        "arXiv:2508.03680",
        "shift scale",
    ),
    "rows-vote": Entry(
        outcome(EPISODE_VOTE), "Z(R)/len/(batch's mean number of turns)", "agent-lightning", "shift scale"
    ),
    "rows-split": Entry(
        lambda ddof=1, eps=1e-4: AcrossTheBatch(
            Outcome(True, True, norm=Norm(True, ddof, eps)), RESPONSE_MEAN, Clip()
        ),
        "Z(R/turns) over the batch's rows/len",
        "slime",
        "scale",
        notes="Each row gets R/turns, as slime's documentation suggests. As in slime's code, Z is over a "
        "prompt's group only if every episode of the batch is one row, and each episode's tokens "
        "share one mean.",
    ),
    "void-filter": Entry(
        lambda ddof=1, eps=1e-4: Estimator(VoidFiltered(norm=Norm(True, ddof, eps)), ratio=Clip()),
        "Z(R), and 0 for an episode with a void turn",
        "arXiv:2509.02479",
        "shift scale",
        notes="A turn is void if it gets neither a reply nor done. A filtered episode still counts in the "
        "mean and the deviation.",
    ),
}
