"""A user's NumPy function of the sampled token's probabilities, as a ratio rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.estimators.inputs import RATIO_INPUTS, file_of, parameters_of
from rl4llm.estimators.ratios.base import Ratio, Structure, Tokens
from rl4llm.usercode.chance import Dice
from rl4llm.usercode.loading import describe

_POLICIES = {"probs": "current", "old_probs": "old", "sampler_probs": "sampler"}
_PROBES = 256


@dataclass(frozen=True, eq=False)
class RatioFunction(Ratio):
    """f = function(probs, old_probs, sampler_probs, sign), of whichever it names, entry by entry."""

    function: Callable[..., Any]
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    importance = True
    # The inherited comparison would look at `level` alone.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        parameters = parameters_of(self.function)
        for option in self.settings:
            if option in RATIO_INPUTS or option not in parameters:
                raise unknown(f"option of {self.name},", option, parameters.keys() - set(RATIO_INPUTS))
        for name, parameter in parameters.items():
            if name not in (*RATIO_INPUTS, *self.settings) and parameter.default is parameter.empty:
                hint = f"An option of your own is given as {self.name}({name}=VALUE)."
                raise unknown(f"input of the ratio rule {self.name},", name, RATIO_INPUTS, hint)
        if not self.inputs:
            raise UsageError(
                f"the ratio rule {self.name} takes no input: name any of {', '.join(RATIO_INPUTS)}"
            )

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in parameters_of(self.function) if name in RATIO_INPUTS)

    @property
    def structure(self) -> Structure:
        return self.declare(signed="sign" in self.inputs, neutral=False)

    def factor(self, tokens: Tokens, sign: Array | int) -> Array:
        real = tokens.mask & (tokens.source.logprobs_of("sampler") > IMPOSSIBLE)
        arrays = {
            name: np.broadcast_to(
                np.where(np.less(sign, 0), -1.0, 1.0) if name == "sign" else tokens.probs(_POLICIES[name]),
                real.shape,
            )[real]
            for name in self.inputs
        }
        factors = np.zeros(real.shape)
        if real.any():
            factors[real] = self._checked(arrays, int(real.sum()))
        return factors

    def clipped(self, tokens: Tokens, sign: Array | int) -> Array:
        """The tokens that it drops."""
        return self.factor(tokens, sign) == 0

    def _checked(self, arrays: dict[str, Array], size: int) -> Array:
        dice = Dice(self.function)
        found = self._call(arrays, size)
        if not (finite := np.isfinite(found)).all():
            at = ", ".join(f"{name}={array[finite.argmin()]:.3g}" for name, array in arrays.items())
            raise UsageError(f"the ratio rule {self.name} returned NaN or infinity for {at}: bound it there")
        picked = np.random.default_rng(0).integers(size, size=_PROBES)
        again = self._call({name: array[picked] for name, array in arrays.items()}, _PROBES)
        if dice.rolled or not np.allclose(again, found[picked], 1e-12, 0):
            raise UsageError(
                f"the ratio rule {self.name} is random, or mixes entries as a mean over them does: "
                "make it work entry by entry, or write the whole loss in torch"
            )
        return found

    def _call(self, arrays: dict[str, Array], size: int) -> Array:
        try:
            with np.errstate(all="ignore"):
                result = self.function(
                    **{name: each.copy() for name, each in arrays.items()}, **self.settings
                )
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"the ratio rule {self.name} raised {describe(error, file_of(self.function))}. "
                "It is given NumPy arrays, so choose with np.where rather than `if`"
            ) from error
        array = np.asarray(result)
        if array.dtype.kind not in "fiub" or array.shape not in ((), (size,)):
            raise UsageError(
                f"the ratio rule {self.name} must return one number for each entry of its inputs"
            )
        return np.broadcast_to(array.astype(float), size)
