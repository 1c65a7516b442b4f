"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.core.task import Task
from rl4llm.methods.cohort import Cohort, Streams, Update
from rl4llm.methods.own_code import OwnCode

# A difference below this share of its terms has under three digits left, and counts as 0.
CANCELLED = 1e-12


@dataclass(frozen=True, eq=False)
class Context:
    """What a method is built for."""

    task: Task
    seeds: Sequence[int]
    group_size: int
    expected: bool = False
    epochs: int | None = None
    draw: str = "independent"


class Method(ABC):
    """A step is one `collect`, a `weigh` and an Adam update per epoch, and one `learn`.

    `measured` gives a step's update with no effect on the run, to measure its noise.

    Attributes:
        beta: that of the π* which the method is meant to reach; 0 if it has no KL term.
        kl: the name of its KL term, if it has an explicit one.
        responses: how many it draws per prompt and step.
        others: how many more, per prompt, only give the statistics of a large batch.
        draw: how the responses of its groups depend on each other.
        groups_per_batch: how many its normalisers span, or `math.inf`; None if it has none.
        rollouts: how many of those it is charged for, if it draws none again; `redraws` says if it may.
        online: whether it draws from its own policy, so that a lag or a sampler matters.
        corrects: whether it weighs the old policy against the sampler.
        memory: the arrays that it changes in place as it learns.
        code: the user's functions that it calls, if there are any.
        origin: what it rests on besides its options and files. A saved run with another starts again.
        notes: what its report must say of it, each as the rest of a sentence that starts with its name.
        needs_routes: whether `check_at` has anything to check.
    """

    samples: ClassVar[bool] = True

    def __init__(self, context: Context, beta: float, epochs: int = 1) -> None:
        self.context, self.task, self.beta = context, context.task, beta
        self.epochs = context.epochs or epochs
        self.kl: str | None = None
        self.responses, self.others, self.draw = context.group_size, 0, "independent"
        self.groups_per_batch: float | None = None
        self.online, self.redraws, self.corrects = False, False, False
        self.memory: dict[str, Array] = {}
        self.code: OwnCode | None = None
        self.notes: list[str] = []
        self.origin, self.needs_routes = "", context.expected

    @property
    def rollouts(self) -> int:
        return self.responses

    def cost(self, collected: Any, step: int) -> Array | float:
        """The rollouts that were drawn for a step, per seed and prompt."""
        return self.rollouts

    def expected_cost(self, at: Policies) -> Array | float:
        return self.rollouts

    @abstractmethod
    def collect(self, cohort: Cohort, streams: Streams, step: int) -> Any:
        """The step's responses, with whatever is known of them before any update."""

    @abstractmethod
    def weigh(self, cohort: Cohort, collected: Any, fresh: bool) -> Update:
        """The update under the policies as they now are; `fresh` if they have not moved since `collect`."""

    def learn(self, collected: Any) -> None:  # noqa: B027
        """Update any baseline or critic."""

    def measured(self, cohort: Cohort, streams: Streams, step: int) -> Update:
        """The first update of a step on fresh responses. The method stays as it is."""
        return self.weigh(cohort, self.collect(cohort, streams, step), True)

    def rehearse(self, cohort: Cohort) -> None:  # noqa: B027
        """Refuse users' code whose state cannot be kept, from a few steps. The method stays as it is."""

    def check_at(self, at: Policies) -> None:
        """Refuse or adapt a method that would fail once training has led to policies like these."""
        if self.context.expected:
            self.expected(at)

    def tables(self, cohort: Cohort) -> Array | None:
        """Each seed's control for the coming step, (seed, entry), if it has one."""
        return None

    @abstractmethod
    def expected(self, at: Policies) -> Array:
        """The exact mean of each prompt's update, (prompt, row, token), for responses from `at.sampler`."""

    def learn_expected(self, at: Policies) -> None:  # noqa: B027
        """The exact mean of what `learn` does."""

    def variance(self, index: int, at: Policies) -> Array | None:
        """The exact variance of one group's gradient on each prompt, or None if it has to be sampled."""
        return None

    def weighted_variance(self, index: int, at: Policies, seed: int) -> tuple[Array, Array] | None:
        """A sampled variance and its standard error, where importance weights need more than plain draws."""
        return None
