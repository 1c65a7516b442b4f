"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.core.task import Task
from rl4llm.methods.cohort import Cohort, Streams, Update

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


class Method(ABC):
    """A step is one `collect`, a `weigh` and an Adam update per epoch, and one `learn`.

    Only `learn` may change the method, so the other two can also be called just to measure their noise.

    Attributes:
        beta: that of the π* which the method is meant to reach; 0 if it has no KL term.
        kl: the name of its KL term, if it has an explicit one.
        responses: how many it draws per prompt and step.
        rollouts: how many of those it is charged for, if it draws none again; `redraws` says if it may.
        online: whether it draws from its own policy, so that a lag or a sampler matters.
        corrects: whether it weighs the old policy against the sampler.
        memory: the arrays that it changes in place as it learns.
    """

    samples: ClassVar[bool] = True

    def __init__(self, context: Context, beta: float, epochs: int = 1) -> None:
        self.context, self.task, self.beta = context, context.task, beta
        self.epochs = context.epochs or epochs
        self.kl: str | None = None
        self.responses = context.group_size
        self.online, self.redraws, self.corrects = False, False, False
        self.memory: dict[str, Array] = {}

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

    @abstractmethod
    def expected(self, at: Policies) -> Array:
        """The exact mean of each prompt's update, (prompt, row, token), for responses from `at.sampler`."""

    def learn_expected(self, at: Policies) -> None:  # noqa: B027
        """The exact mean of what `learn` does."""

    def variance(self, index: int, at: Policies) -> Array | None:
        """The exact variance of one group's gradient on each prompt, or None if it has to be sampled."""
        return None
