"""A user's NumPy function of the sampled token's probabilities, as a ratio rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.estimators.inputs import RATIO_INPUTS
from rl4llm.estimators.ratios.base import Ratio, Structure, Tokens
from rl4llm.usercode.calling import UserFunction, as_numbers, bind
from rl4llm.usercode.state import Snapshot, is_tended, untouched

_POLICIES = {"probs": "current", "old_probs": "old", "sampler_probs": "sampler"}
_PROBES = 256


@dataclass(frozen=True, eq=False)
class RatioFunction(Ratio):
    """f = function(probs, old_probs, sampler_probs, sign), of whichever it names, entry by entry.

    The first three are the sampled token's probability under each policy, and `sign` is its advantage's, +1
    or −1. The result multiplies the advantage and is not differentiated. Such a rule is exact at any length,
    and can also be a correction. One that mixes entries or returns NaN is refused. So is one that is random
    or keeps state, except in training.
    """

    user: UserFunction
    importance = True
    # The inherited comparison would look at `level` alone.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, settings: Mapping[str, Any]) -> "RatioFunction":
        def unnamed(parameter: str, place: int) -> str:
            hint = f"An option of your own is given as {name}({parameter}=VALUE)."
            raise unknown(f"input of the ratio rule {name},", parameter, RATIO_INPUTS, hint)

        user = bind(function, name, RATIO_INPUTS, settings, unnamed=unnamed)
        if not user.inputs:
            raise UsageError(f"the ratio rule {name} takes no input: name any of {', '.join(RATIO_INPUTS)}")
        return cls(user)

    @property
    def function(self) -> Callable[..., Any]:
        return self.user.function

    @property
    def name(self) -> str:
        return self.user.name

    @property
    def structure(self) -> Structure:
        return self.declare(signed="sign" in self.user.inputs, neutral=False, code=(self.function,))

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        real = tokens.mask & (tokens.source.logprobs_of("sampler") > IMPOSSIBLE)
        arrays = {
            name: np.broadcast_to(
                np.where(np.less(sign, 0), -1.0, 1.0) if name == "sign" else tokens.probs(_POLICIES[name]),
                real.shape,
            )[real]
            for name in self.user.inputs
        }
        factors = np.zeros(real.shape)
        if real.any():
            factors[real] = self._checked(arrays, int(real.sum()))
        return factors

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        """The tokens that it drops. Asking changes nothing that it remembers."""
        with untouched(self.function):
            return self.factor(tokens, sign) == 0

    def _checked(self, arrays: dict[str, Array], size: int) -> Array:
        before = Snapshot(self.function)
        found = self._call(arrays, size)
        if not (finite := np.isfinite(found)).all():
            at = ", ".join(f"{name}={array[finite.argmin()]:.3g}" for name, array in arrays.items())
            raise UsageError(f"the ratio rule {self.name} returned NaN or infinity for {at}: bound it there")
        if (changed := before.changed) and is_tended():
            return found
        picked = np.random.default_rng(0).integers(size, size=_PROBES)
        again = self._call({name: array[picked] for name, array in arrays.items()}, _PROBES)
        if changed or not np.allclose(again, found[picked], 1e-12, 0):
            raise UsageError(
                f"the ratio rule {self.name} is random, keeps state, or mixes entries as a mean over "
                "them does: "
                "make it work entry by entry, or write the whole loss in torch"
            )
        return found

    def _call(self, arrays: dict[str, Array], size: int) -> Array:
        with np.errstate(all="ignore"):
            result = self.user(
                {name: each.copy() for name, each in arrays.items()},
                lambda: ". A ratio rule is given NumPy arrays, so choose with np.where rather than `if`",
            )
        if (array := as_numbers(result)) is None or array.shape not in ((), (size,)):
            raise UsageError(
                f"the ratio rule {self.name} must return one number for each entry of its inputs"
            )
        return np.broadcast_to(array.astype(float), size)
