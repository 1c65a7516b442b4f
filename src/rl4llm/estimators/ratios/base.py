"""What a ratio rule is, and what it can declare."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import unknown
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.edges import Edges
from rl4llm.estimators.piece import Piece

LEVELS = ("token", "sequence", "geometric")


@dataclass(frozen=True, eq=False)
class Tokens:
    """The sampled tokens as a rule sees them: arrays whose last axis is the position, with `mask` on padding.

    ρ is the `top` policy's probability over the `bottom` one's. A policy is "current", "old" or "sampler".
    """

    source: Batch | Edges
    top: str
    bottom: str

    @property
    def mask(self) -> Array:
        return self.source.mask

    @cached_property
    def log_ratio(self) -> Array:
        """log ρ of each token, and 0 on padding."""
        return self.source.log_ratio(self.top, self.bottom)

    def probs(self, policy: str) -> Array:
        return np.exp(self.source.logprobs_of(policy))

    def ratio(self, level: str = "token") -> Array:
        """ρ of each token, the product over its response ("sequence"), or their "geometric" mean."""
        logs = self.log_ratio if level == "token" else self.log_ratio.sum(-1, keepdims=True)
        if level == "geometric":
            logs = divide(logs, self.mask.sum(-1, keepdims=True))
        with np.errstate(over="ignore"):
            return np.exp(logs)


@dataclass(frozen=True)
class Structure:
    """What a ratio rule promises. Each default promises nothing.

    Attributes:
        scope: a token's factor depends on that "token" alone, which is exact at any length; on its
            "response", which is exact where responses can be listed; or on its whole "group".
        signed: the factor may depend on the advantage's sign.
        neutral: where its two policies are the same, the factor is 1 and there is no penalty.
        penalises: `penalty` may be other than 0.
        plain: the factor is ρ itself at the rule's level, so the engine may keep it in logs.
        steps: the factor is 1, and every token's penalty is the sum over its response of these, which depend
            on one token each. That too is exact at any length.
        code: users' functions that it calls.
    """

    scope: Literal["token", "response", "group"] = "group"
    signed: bool = True
    neutral: bool = False
    penalises: bool = True
    plain: bool = False
    steps: Callable[[Tokens], Array] | None = None
    code: tuple[Callable[..., Any], ...] = ()


@dataclass(frozen=True)
class Ratio(Piece):
    """A rule is given as its derivative: token t's weight is A_t·factor_t + penalty_t.

    So a stop-gradient or a clipped branch shows as what it does to the gradient. Without overrides the
    factor is 1: the plain log-probability loss.

    `level` says which ratio a token sees: its own, the response's product, or their geometric mean.
    """

    level: str = field(default="token", kw_only=True)
    # An importance weight reaches back to the sampler, and can be a correction. A trust region cannot.
    importance: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.level not in LEVELS:
            raise unknown("level", str(self.level), LEVELS)

    @property
    def structure(self) -> Structure:
        return Structure()

    def declare(self, **promises: Any) -> Structure:
        """The usual structure of a rule at this level: neutral, and with no penalty, unless it says."""
        scope = "token" if self.level == "token" else "response"
        usual: dict[str, Any] = {"scope": scope, "neutral": True, "penalises": False}
        return Structure(**usual | promises)

    def between(self, correction: bool, corrected: bool) -> tuple[str, str]:
        """The policies on top of ρ and under it, as a `correction`, or as a ratio that is `corrected`."""
        if correction:
            return "old", "sampler"
        return "current", "sampler" if self.importance and not corrected else "old"

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        """What multiplies an advantage of this sign."""
        return np.ones(1)

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        """Where a bound of the rule is in force."""
        return np.zeros(1, dtype=bool)

    def penalty(self, tokens: Tokens) -> Array | float:
        """Minus the derivative in log π of any term that the rule adds to the token's loss."""
        return 0.0


@dataclass(frozen=True)
class Levelless(Ratio):
    """A rule whose formula says which ratio it takes, so that `level` is no option of it."""

    level: str = field(default="token", init=False, repr=False)


class NoRatio(Ratio):
    """No ratio at all."""

    structure = Structure("token", signed=False, neutral=True, penalises=False)


NO_RATIO = NoRatio()


class Rule(NamedTuple):
    """An entry of a module's `RULES`. Its options are `build`'s."""

    build: Callable[..., Ratio]
    formula: str
