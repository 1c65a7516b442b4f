"""The dotted options of verl and OpenRLHF: gathering them, and accounting for each."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError, unknown, whole
from rl4llm.losses.target import Key
from rl4llm.trainers.command_line import Unresolved
from rl4llm.trainers.config_values import looks_mistyped, read_yaml, same, show


@dataclass(frozen=True)
class Options:
    """Every option by its dotted name, and which of them the user gave."""

    values: Mapping[str, Any]
    keys: tuple[Key, ...]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def given(self, use: str | None = None) -> dict[str, str]:
        return {key.name: key.value for key in self.keys if use in (None, key.use)}

    def changed(self, name: str, defaults: Mapping[str, Any]) -> bool:
        return name in self.given() and not same(self[name], defaults[name])

    def group_size(self, name: str) -> int | None:
        """The user's own, as the defaults of 1 say nothing about how they train."""
        return whole(name, self[name], 1) if name in self.given("scaled down") else None

    def but(self, changes: Mapping[str, Any]) -> Options:
        return replace(self, values={**self.values, **changes})


def flatten(tree: Mapping[Any, Any], prefix: str = "", depth: int = 12) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and depth:
            flat.update(flatten(value, f"{prefix}{name}.", depth - 1))
        elif name != "_target_":
            flat[f"{prefix}{name}"] = value
    return flat


def from_file(owner: str, config: object) -> dict[str, Any]:
    if isinstance(config, str | Path):
        config = read_yaml(config)
    if not isinstance(config, Mapping | None):
        raise UsageError(
            f"config for {owner} must be the path of a YAML file or a launch script, or a mapping, "
            f"not {type(config).__name__}"
        )
    return flatten(config or {})


def gather(
    owner: str,
    known: Collection[str],
    used: Collection[str],
    written: Mapping[str, Any],
    settings: Mapping[str, object],
) -> dict[str, Any]:
    """The user's options under their full names, `settings` last.

    What is `written` for the trainer itself, or has Hydra's `+`, may be an option that we do not know.
    """
    leaves = _leaves(used)

    def full_name(name: str, may_be_new: bool) -> str:
        leaf = name.rpartition(".")[2].lstrip("+")
        new = not _endings(name, known) and (leaf in leaves or not looks_mistyped(leaf, leaves))
        return name.lstrip("+") if new and may_be_new else _full_name(owner, name, known, used)

    given = {full_name(name, True): value for name, value in written.items()}
    return given | {full_name(name, name.startswith("+")): value for name, value in settings.items()}


def _endings(name: str, names: Collection[str]) -> list[str]:
    name = name.lstrip("+-")
    return [name] if name in names else [full for full in names if full.endswith("." + name)]


def _leaves(names: Collection[str]) -> list[str]:
    return [name.rpartition(".")[2] for name in names]


def _full_name(owner: str, name: str, known: Collection[str], used: Collection[str]) -> str:
    """The end of a name is enough. Of several options, it means a used one, and the least nested."""
    found = _endings(name, known)
    if among_used := [full for full in found if full in used]:
        depth = min(full.count(".") for full in among_used)
        found = [full for full in among_used if full.count(".") == depth]
    if len(found) > 1:
        raise UsageError(f"{name!r} could be {' or '.join(found[:4])}: write more of its name")
    if found:
        return found[0]
    tails = {".".join(full.split(".")[-1 - name.count(".") :]) for full in known}
    raise unknown(f"option of {owner},", name, sorted(tails))


@dataclass(frozen=True)
class Accounts:
    """Why options do not reach the step as written. Each table maps patterns of names to a reason.

    An option in none of them is not covered, unless it is at its default.
    """

    not_covered: Mapping[str, str]
    scaled_down: Mapping[str, str]
    irrelevant: Mapping[str, str]
    sizes: Collection[str]
    """Scaled down, but read for the shape of the user's batches."""

    def key(self, name: str, value: Any, defaults: Mapping[str, Any], used: Collection[str]) -> Key:
        shown, unresolved = show(name, value), isinstance(value, Unresolved)
        why_not = _reason(name, self.not_covered)
        matters = name in used or why_not or _reason(name, self.scaled_down)
        if not matters and (note := _reason(name, self.irrelevant)):
            return Key(
                name, shown, "irrelevant", f"unresolved, but it {note}" if unresolved else f"it {note}"
            )
        if unresolved and name not in self.sizes and (note := _reason(name, self.scaled_down)):
            return Key(name, shown, "scaled down", f"unresolved, but {note}")
        if unresolved:
            note = "unresolved, so the audit went without it: set the variable, or give the option with --set"
            return Key(name, shown, "not covered", note)
        if name in used:
            return Key(name, shown, "used")
        if note := _reason(name, self.scaled_down):
            return Key(name, shown, "scaled down", note)
        if name in defaults and same(value, defaults[name]):
            return Key(name, shown, "irrelevant", "at its default, which is what was audited")
        if name not in defaults and not why_not:
            why_not = "not among the installed version's options, so its effect is unknown"
        return Key(name, shown, "not covered", why_not or "it acts in a part of the trainer that did not run")


def _reason(name: str, table: Mapping[str, str]) -> str | None:
    return next((note for pattern, note in table.items() if re.fullmatch(pattern, name)), None)


def noting(options: Options, key: Key) -> Options:
    """With this account of a key, be it the user's or a default."""
    return replace(options, keys=tuple(({old.name: old for old in options.keys} | {key.name: key}).values()))
