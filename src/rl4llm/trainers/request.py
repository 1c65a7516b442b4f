"""What a user asks of a trainer, and the options that it comes to under their full dotted names."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError, unknown
from rl4llm.losses.target import Key
from rl4llm.trainers import command_line
from rl4llm.trainers.config_values import looks_mistyped, read_yaml


@dataclass(frozen=True)
class Request:
    """`settings` override `overrides`, which override `config`."""

    settings: Mapping[str, object] = field(default_factory=dict)
    config: object = None
    """A YAML file, a launch script, a mapping or a config object."""
    overrides: Sequence[str] = ()
    """Words from the trainer's own command line."""
    trainer: str | type | None = None
    """Which of TRL's trainers."""

    def pasted(self, arity: Mapping[str, int] | None = None) -> dict[str, Any]:
        return command_line.options(command_line.pasted(self.overrides), arity)

    def written(
        self, owner: str, module: str, arity: Mapping[str, int] | None = None
    ) -> tuple[dict[str, Any], list[Key]]:
        """The options of `config` and `overrides`, and a key if a script starts another program.

        Args:
            owner: the trainer's name, for messages.
            module: the one that its launch scripts start.
            arity: how many values a flag takes, where that is not one.
        """
        if not command_line.is_script(self.config):
            return from_file(owner, self.config) | self.pasted(arity), []
        pattern = f"^{re.escape(module)}$|{module.replace('.', '/')}\\.py$"
        program, written = command_line.script_options(str(self.config), owner, pattern, arity)
        other = Key("program", program, "not covered", f"{module} was audited instead")
        return written | self.pasted(arity), [] if re.search(pattern, program) else [other]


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
