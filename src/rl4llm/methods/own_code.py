"""The user's code in a training: a copy of its state for each seed, which is saved with the run."""

from collections.abc import Callable, Mapping, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.estimator import Estimator
from rl4llm.usercode.chance import fresh_entropy
from rl4llm.usercode.saving import CannotSave, decoded, encoded
from rl4llm.usercode.state import Copies

_PREFIX = "code."
_PLAIN = "keep it in numbers, lists, dictionaries, arrays, tensors or instances of your own classes"


def code_of(estimator: Estimator) -> list[Any]:
    """The user's functions that it calls, and any of its pieces whose class is the user's."""
    pieces = (estimator.advantage, estimator.aggregation, estimator.ratio, estimator.correction, estimator.kl)
    theirs = (each for each in pieces if each and not type(each).__module__.startswith("rl4llm."))
    return [*estimator.structure.code, *theirs]


class OwnCode:
    """All calls of one method's functions go through `copies`, so the functions end as they began.

    Attributes:
        varies: whether they have been seen to keep state or to draw random numbers.
    """

    def __init__(self, name: str, functions: Sequence[Any], seeds: Sequence[int]) -> None:
        self.name, self.copies = name, Copies(functions, seeds)
        self._seals, self._varied = self.copies.start.seals(), False

    @property
    def varies(self) -> bool:
        return self._varied or self.copies.each is not None

    def rehearse(self, steps: Callable[[], Array]) -> None:
        """Refuse state that cannot be copied or saved, from a few steps that leave no trace.

        Args:
            steps: weighs the same batches each time through `copies`, and gives the weights.
        """
        for each in self.copies.start.held.values():
            if isinstance(each.holder, GeneratorType):
                raise self._refused(f"a generator in `{each.label}`, which cannot be copied")
        kept = self.copies.each
        try:
            first, trial = steps(), self.copies.each
            self.copies.each = kept
            with fresh_entropy() as unseeded:
                again = steps()
        except UsageError:
            return  # The run reports a function that fails, and keeps the other methods' results.
        finally:
            self.copies.each = kept
        self._saved(trial)
        self._varied = bool(unseeded or trial)
        if not unseeded and not np.allclose(first, again, 1e-9, 0, equal_nan=True):
            raise self._refused(
                "a place that cannot be copied, such as a file, a cache or a library: from the same start, "
                "the same batches gave other weights"
            )

    def state(self) -> dict[str, Array]:
        """What `restore` takes; nothing if the functions have kept no state."""
        return self._saved(self.copies.each)

    def restore(self, state: Mapping[str, Array]) -> None:
        saved = {name.removeprefix(_PREFIX): each for name, each in state.items() if name.startswith(_PREFIX)}
        self.copies.each = decoded(self.copies.start, saved) if saved else None

    def _saved(self, each: Sequence[Any] | None) -> dict[str, Array]:
        start = self.copies.start
        for key, seal in start.seals().items():
            if seal != self._seals[key]:
                held = start.held[key]
                raise self._refused(
                    f"a {type(held.holder).__name__} in `{held.label}`, which cannot be copied"
                )
        try:
            return {_PREFIX + name: array for name, array in (encoded(start, each) if each else {}).items()}
        except CannotSave as what:
            raise self._refused(f"{what}, which cannot be saved") from None

    def _refused(self, where: str) -> UsageError:
        return UsageError(f"{self.name} keeps state in {where}. Each seed needs its own, so {_PLAIN}")
