"""What an advantage is, and what it can declare."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.estimators.batch import OPTIONAL_INPUTS, Batch, Group
from rl4llm.estimators.edges import Recursion
from rl4llm.estimators.piece import Piece

# Sums Σ_i r_i^a·len_i^b over a group, each given as (a, b).
Sums: TypeAlias = frozenset[tuple[int, int]]
REWARD_SUMS: Sums = frozenset({(1, 0), (2, 0)})


@dataclass(frozen=True)
class Structure:
    """What an advantage promises. Each default promises nothing.

    Attributes:
        reads: which of a batch's optional inputs it needs.
        group_free: a response's advantage is independent of the rest of its group.
        separable: it depends on the others only through their rewards and lengths, in any order.
        classes: it is one number per response, which `of_group` gives from these alone: some of "rewards",
            "lengths" and "reward_parts". Responses that agree in them form a *class*.
        symmetric: reordering the group only reorders the result.
        counted: `of_group` takes one entry per class, with counts, as `Group.sum` and `Group.mean` do.
        sums: the group matters only through these sums, and the advantage is affine in the response's reward.
        linear: gives (own, other) for a group size, where it is own·r_i − other·Σ_{j≠i} r_j − baseline.
        recursion: gives it as a sum along the response, from the task and the table of `values`.
        at_the_end: a simpler advantage that it equals where all reward comes at the end.
        simpler: gives one that it equals on a task's turns, or None.
        contrasted: itself, if it is a sum of contrasts between the group's turns.
        shift_free: adding a constant to the final reward changes nothing, so the engine may do so.
        source: (function, noise) if `values` is function(task, policy), plus any noise(shape).
        code: users' functions that it calls, once per group. The engine checks them for chance and counts.
        across_groups: it reads the batch's other groups, and must be shown them whole. This one is no promise
            but a need: without it, an advantage is taken to be a function of one group.
        in_the_limit: gives the advantage of one group that it then equals in a large batch, from the task
            (less any KL term in the reward), the policies and the group size; or None.
        alone: a simpler advantage that it equals in a batch of one group.
    """

    reads: frozenset[str] = OPTIONAL_INPUTS
    group_free: bool = False
    separable: bool = False
    classes: tuple[str, ...] = ()
    symmetric: bool = False
    counted: bool = False
    sums: Sums | None = None
    linear: Callable[[int], tuple[float, float]] | None = None
    recursion: Callable[[Task, Array | None], Recursion] | None = None
    at_the_end: "Advantage | None" = None
    simpler: "Callable[[Task], Advantage | None] | None" = None
    contrasted: Any = None
    shift_free: bool = False
    source: tuple[Callable[..., Any], Callable[[tuple[int, ...]], Array] | None] | None = None
    code: tuple[Callable[..., Any], ...] = ()
    across_groups: bool = False
    in_the_limit: "Callable[[Task, Policies, int], Advantage | None] | None" = None
    alone: "Advantage | None" = None


def by_counts(*classes: str, **more: Any) -> Structure:
    """The structure of a formula in the group's rewards, and any other `classes`, written with counts."""
    return Structure(
        frozenset(), separable=True, classes=("rewards", *classes), symmetric=True, counted=True, **more
    )


class Advantage(Piece, ABC):
    """Maps a batch to one number per token, or to one per response with a last axis of 1."""

    @property
    def structure(self) -> Structure:
        return Structure()

    @abstractmethod
    def __call__(self, batch: Batch) -> Array: ...

    def of_group(self, group: Group) -> Array:
        """One number per entry of the group. Only an advantage that declares `classes` needs this."""
        raise NotImplementedError

    @property
    def min_group(self) -> int:
        """The smallest group on which it is defined."""
        return 1

    @property
    def extra_rollouts(self) -> int:
        """The responses that a trainer generates for it besides the group."""
        return 0

    def values(self, task: Task, policy: Policy) -> Array | None:
        """The table that fills `Batch.values`: per state or per edge, (prompt, state[, token])."""
        return None


class GroupAdvantage(Advantage):
    """One number per response, from the group's rewards and lengths."""

    @abstractmethod
    def of_group(self, group: Group) -> Array: ...

    def __call__(self, batch: Batch) -> Array:
        return self.of_group(batch.group)[..., None]
