"""An entry of the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rl4llm.estimators.estimator import Estimator
from rl4llm.plumbing.spelling import defaults


@dataclass(frozen=True)
class Entry:
    """A short composition, with its source and the properties it claims.

    Attributes:
        build: makes the estimator. Its parameters are the entry's options.
        formula: each token's weight on policy. r̄ and σ are the group's mean reward and deviation, len is the
            response's length, L the limit, s a score, and R_t the rewards from token t on.
        source: a paper or a trainer.
        claims: those of these words that hold on policy, in a large batch. One test measures each, and each
            that is left out.

            - `unbiased`: E ĝ is the true gradient.
            - `aligned`: on rewards of 0 or 1, E ĝ has the true gradient's direction on each prompt.
            - `shift`: adding a constant to every reward changes nothing.
            - `scale`: multiplying every reward by a constant changes nothing, epsilon aside.
        notes: the choices that were made where papers and trainers leave room.
        family: the first line of its module's docstring.
    """

    build: Callable[..., Estimator]
    formula: str
    source: str
    claims: str = ""
    notes: str = ""
    family: str = ""

    @cached_property
    def options(self) -> dict[str, Any]:
        return defaults(self.build)
