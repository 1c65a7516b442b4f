"""An entry of the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rl4llm.estimators.estimator import Estimator
from rl4llm.plumbing.spelling import defaults


@dataclass(frozen=True)
class Entry:
    """A short composition, with its source and the properties it claims. Its options are `build`'s.

    Every claim, and every one that is left out, is measured by one parametrised test. On policy:
      unbiased   E ĝ is the true gradient.
      aligned    on rewards of 0 or 1, E ĝ has the true gradient's direction on each prompt.
      shift      adding a constant to every reward changes nothing.
      scale      multiplying every reward by a constant changes nothing, epsilon aside.
    """

    build: Callable[..., Estimator]
    formula: str
    source: str
    claims: str = ""

    @cached_property
    def options(self) -> dict[str, Any]:
        return defaults(self.build)
