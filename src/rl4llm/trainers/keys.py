"""What becomes of each key of a user's configuration. Each trainer's keys.py is a table for this."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rl4llm.errors import UsageError, whole
from rl4llm.losses.target import Key
from rl4llm.trainers.command_line import ABSENT, Unresolved
from rl4llm.trainers.config_values import same, show

Use = Literal["used", "scaled down", "irrelevant", "not covered"]


@dataclass(frozen=True)
class Options:
    """The values that go to the trainer, and an account of those that the user gave."""

    values: Mapping[str, Any]
    keys: tuple[Key, ...]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def given(self, use: Use | None = None) -> dict[str, str]:
        return {key.name: key.value for key in self.keys if use in (None, key.use)}

    def changed(self, name: str, defaults: Mapping[str, Any]) -> bool:
        return name in self.given() and not same(self[name], defaults[name])

    def group_size(self, name: str) -> int | None:
        """The user's own, as the defaults of 1 say nothing about how they train."""
        return whole(name, self[name], 1) if name in self.given("scaled down") else None

    def but(self, changes: Mapping[str, Any]) -> Self:
        return replace(self, values={**self.values, **changes})

    def noting(self, name: str, use: Use, note: str) -> Self:
        """With this account of a key, be it the user's or a default."""
        key = Key(name, self.given().get(name) or show(name, self[name]), use, note)
        return replace(self, keys=tuple(({old.name: old for old in self.keys} | {name: key}).values()))


@dataclass(frozen=True)
class Accounts:
    """Why options do not reach the step as written. Each table maps patterns of names to a reason.

    An option that is in no table and is not used is not covered, unless it is at its default.

    Attributes:
        not_covered: these may change the gradient in a way that the audit cannot show.
        scaled_down: these are replaced by a small size that keeps their structure.
        irrelevant: these do not change the weight that the loss gives a token.
        group_size: the option for it, which is scaled down but is read for the consequences.
        sizes: others that are scaled down, but are read for how the user's batches are cut up.
        of_the_machine: options that are not covered, but only spread the work over devices. Where a script
            sets one on some machines only, it is audited as on the others.
    """

    not_covered: Mapping[str, str]
    scaled_down: Mapping[str, str]
    irrelevant: Mapping[str, str]
    group_size: str = ""
    sizes: Collection[str] = ()
    of_the_machine: str = ""

    def use(self, name: str, *, used: bool, at_default: bool, otherwise: str) -> tuple[Use, str]:
        """`otherwise` is why an option that is in no table is not covered."""
        why_not = reason(name, self.not_covered)
        if used:
            return "used", ""
        if not why_not and (note := reason(name, self.scaled_down)):
            return "scaled down", note
        if not why_not and (note := reason(name, self.irrelevant)):
            return "irrelevant", note
        if at_default:
            return "irrelevant", "at its default, which is what was audited"
        return "not covered", why_not or otherwise

    def lists(self, name: str) -> bool:
        return any(reason(name, table) for table in (self.not_covered, self.scaled_down, self.irrelevant))

    def options(
        self,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        used: Collection[str],
        typed: Callable[[str, Any], Any],
    ) -> Options:
        """Every option of a trainer with dotted names. `typed` checks a value that goes to the trainer."""
        values, keys = dict(defaults), []
        for name, written in given.items():
            value = self._settled(name, written, defaults)
            key = self.key(name, value, defaults, used)
            read = key.use == "used" or name in (self.group_size, *self.sizes)
            if read and not isinstance(value, Unresolved):
                values[name] = typed(name, value)
                key = replace(key, value=show(name, written if name in self.sizes else values[name]))
            keys.append(key)
        return Options(values, tuple(keys))

    def _settled(self, name: str, value: Any, defaults: Mapping[str, Any]) -> Any:
        """The value that stands for those of a script's branches, if they come to the same."""
        if not isinstance(value, Unresolved) or not value.choices:
            return value
        first = next(each for each in value.choices if each is not ABSENT)
        others = [defaults.get(name, each) if each is ABSENT else each for each in value.choices]
        return first if name in self.sizes or all(same(each, first) for each in others) else value

    def key(self, name: str, value: Any, defaults: Mapping[str, Any], used: Collection[str]) -> Key:
        """A value that the reader of scripts could not follow is refused if it may touch the gradient."""
        otherwise = "it acts in a part of the trainer that did not run"
        if name not in defaults:
            otherwise = "not among the installed version's options, so its effect is unknown"
        at_default = name in defaults and same(value, defaults[name])
        use, note = self.use(name, used=name in used, at_default=at_default, otherwise=otherwise)
        shown = show(name, value)
        if not isinstance(value, Unresolved):
            return Key(name, shown, use, note)
        if use in ("irrelevant", "scaled down") and name != self.group_size:
            return Key(name, shown, use, f"unresolved, but {note}")
        plain = any(each is ABSENT or same(each, defaults.get(name)) for each in value.choices)
        if plain and re.fullmatch(self.of_the_machine, name):
            return Key(name, shown, "scaled down", f"audited as on the script's branch without it: {note}")
        if value.cause and not re.fullmatch(r"[\w.@/~-]+", name):
            raise UsageError(f"{value.cause}, and {name} could be any option: write its options out")
        if value.cause and use != "not covered":
            may = f"{name} may be {shown}" if value.choices else f"it reaches {name}"
            raise UsageError(
                f"{value.cause}, and {may}: write one value there, or give it with --set {name}=VALUE"
            )
        if value.choices:
            return Key(name, shown, use, note)
        note = "unresolved, so the audit went without it: set the variable, or give the option with --set"
        return Key(name, shown, "not covered", note)


def reason(name: str, table: Mapping[str, str]) -> str | None:
    return next((note for pattern, note in table.items() if re.fullmatch(pattern, name)), None)
