"""From a spelling such as `dpo(online=true)`, `grpo(epochs=4)` or `file.py:function` to a method."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rl4llm.core.options import MAX_EPOCHS
from rl4llm.core.spelling import canonical, parse_call
from rl4llm.core.usercode import load_object, names_a_file
from rl4llm.errors import UsageError, unknown, whole
from rl4llm.estimators.catalogue import ALIASES, CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.functions import INPUTS, parameters_of
from rl4llm.estimators.lookup import PIECES, EstimatorLike, estimators
from rl4llm.methods.catalogue import DEFAULT_KL, METHODS, Entry
from rl4llm.methods.method import Context, Method
from rl4llm.methods.policy_gradient import PolicyGradient


@dataclass(frozen=True)
class Recipe:
    """A method before it meets a task: an entry, or whatever makes an estimator, and its spelled options."""

    name: str
    source: Entry | EstimatorLike
    spelled: Mapping[str, Any]

    @property
    def own_options(self) -> set[str]:
        source = self.source
        if isinstance(source, Estimator):
            return set()
        if isinstance(source, Entry):
            return set(parameters_of(source.build)) - {"context"}
        return set(parameters_of(CATALOGUE[source].build if isinstance(source, str) else source)) - set(
            INPUTS
        )

    @property
    def takes_pieces(self) -> bool:
        return not isinstance(self.source, Entry) or bool(inspect.getfullargspec(self.source.build).varkw)

    @property
    def options(self) -> set[str]:
        return self.own_options | {"epochs", *(PIECES if self.takes_pieces else ())}

    def build(self, context: Context, settings: Mapping[str, Any], pieces: Mapping[str, Any]) -> Method:
        """Settings and pieces that the method does not take are meant for others, and left out."""
        for option in self.spelled:
            if option not in self.options:
                raise unknown(f"option of {self.name},", option, sorted(self.options))
        chosen = {key: value for key, value in settings.items() if key in self.options} | dict(self.spelled)
        if "epochs" in chosen and "epochs" not in self.own_options:
            context = replace(context, epochs=whole("epochs", chosen.pop("epochs"), 1, MAX_EPOCHS))
        pieces = {key: value for key, value in pieces.items() if key in self.options}
        if self.takes_pieces and not (isinstance(self.source, Estimator) and self.source.kl):
            pieces = {"kl": DEFAULT_KL} | pieces
        if isinstance(self.source, Entry):
            return self.source.build(context, **pieces | chosen)
        (built,) = estimators([self.source], chosen, **pieces)
        return PolicyGradient(context, replace(built, name=self.name))


def recipe(spec: EstimatorLike) -> Recipe:
    if isinstance(spec, Estimator):
        return Recipe(spec.name, spec, {})
    if not isinstance(spec, str):
        return Recipe(getattr(spec, "__name__", repr(spec)), spec, {})
    name, spelled = parse_call(spec)
    if names_a_file(name):
        found = load_object(name)
        if not callable(found) and not isinstance(found, Estimator):
            raise UsageError(f"{name} is a {type(found).__name__}: name a function that takes `rewards`")
        return Recipe(spec, found, spelled)
    key = ALIASES.get(canonical(name), canonical(name))
    if key not in METHODS and key not in CATALOGUE:
        hint = "`rl4llm list` shows all; your own is given as file.py:function."
        raise unknown("method", name, [*METHODS, *CATALOGUE], hint)
    return Recipe(spec, METHODS.get(key, key), spelled)


def check_options(recipes: list[Recipe], settings: Mapping[str, Any], pieces: Mapping[str, Any]) -> None:
    """Refuse an option that none of the methods would use, and a method given twice."""
    known = {option for each in recipes for option in each.options}
    for option in settings:
        if option not in known:
            raise unknown("option for --set,", option, sorted(known))
    names = [each.name for each in recipes]
    for option in pieces:
        if option not in PIECES:
            raise unknown("option of train,", option, PIECES)
        if option not in known:
            raise UsageError(
                f"--{option.replace('_', '-')} has no effect on {' or '.join(names)}: leave it out"
            )
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{name} is given twice: keep one, or give each its own name or options")
