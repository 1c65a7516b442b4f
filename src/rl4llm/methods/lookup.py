"""From a spelling such as `dpo(online=true)`, `grpo(epochs=4)` or `file.py:function` to a method."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rl4llm.errors import unknown, whole
from rl4llm.estimators import resolver
from rl4llm.methods.catalogue import METHODS, Entry
from rl4llm.methods.method import Context, Method
from rl4llm.methods.policy_gradient import PolicyGradient
from rl4llm.options import MAX_EPOCHS
from rl4llm.plumbing.spelling import canonical, parse_call
from rl4llm.usercode.calling import parameters_of


@dataclass(frozen=True)
class Recipe:
    """A method before it meets a task: an entry or an estimator's recipe, and its spelled options."""

    name: str
    source: Entry | resolver.Recipe
    spelled: Mapping[str, Any]

    @property
    def own_options(self) -> set[str]:
        if isinstance(self.source, Entry):
            return set(parameters_of(self.source.build)) - {"context"}
        return set(self.source.own_options)

    @property
    def pieces(self) -> tuple[str, ...]:
        if isinstance(self.source, Entry):
            return resolver.COMPOSITION if inspect.getfullargspec(self.source.build).varkw else ()
        return self.source.pieces

    @property
    def options(self) -> set[str]:
        return {*self.own_options, "epochs", *self.pieces}

    @property
    def open_ended(self) -> bool:
        return not isinstance(self.source, Entry) and self.source.open_ended

    def takes(self, option: str) -> bool:
        return option in self.options or (self.open_ended and option not in resolver.PIECES)

    def build(self, context: Context, settings: Mapping[str, Any], pieces: Mapping[str, Any]) -> Method:
        """Settings and pieces that the method does not take are meant for others, and left out."""
        chosen = {key: value for key, value in settings.items() if self.takes(key)} | dict(self.spelled)
        if "epochs" in chosen and "epochs" not in self.own_options:
            context = replace(context, epochs=whole("epochs", chosen.pop("epochs"), 1, MAX_EPOCHS))
        if not isinstance(self.source, Entry):
            source = replace(self.source, name=self.name, spelled=chosen)
            return PolicyGradient(context, source.build({}, pieces, with_kl=True))
        for option in chosen.keys() - self.options:
            raise unknown(f"option of {self.name},", option, sorted(self.options))
        usual = {"kl": resolver.DEFAULT_KL} if self.pieces else {}
        pieces = {key: value for key, value in pieces.items() if key in self.options}
        return self.source.build(context, **usual | pieces | chosen)


def recipe(spec: resolver.EstimatorLike, settings: Mapping[str, Any] | None = None) -> Recipe:
    if isinstance(spec, str):
        name, spelled = parse_call(spec)
        if canonical(name) in METHODS:
            return Recipe(str(spelled.pop("label", spec)), METHODS[canonical(name)], spelled)
    found = resolver.resolve(spec, settings, METHODS)
    return Recipe(found.name, found, found.spelled)
