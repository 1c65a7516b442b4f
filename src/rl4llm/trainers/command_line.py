"""A trainer's options as its own command line has them: pasted, or in a launch script."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.plumbing.spelling import parse_value
from rl4llm.trainers.config_values import read_config
from rl4llm.trainers.shell import expansion
from rl4llm.trainers.shell.commands import commands

_PAIR = re.compile(r"(--|[+~]*)([A-Za-z_][\w.@/-]*)=(.*)", re.S)
_FLAG = re.compile(r"--[A-Za-z_][\w.-]*|-c[np]")
_DOTTED = re.compile(r"[+~-]*[a-z_]+(\.\w+)+(=|$)")


@dataclass(frozen=True)
class Unresolved:
    """A value that only running the script would tell."""

    written: str

    def __str__(self) -> str:
        return self.written


def is_script(config: object) -> bool:
    if not isinstance(config, str | Path) or (suffix := Path(config).suffix.lower()) in (
        ".yaml",
        ".yml",
        ".json",
    ):
        return False
    shell = re.compile(r"^#!|^[^#:\n]*\b(python[\d.]*|ray job|deepspeed|torchrun)\s", re.M)
    return suffix in (".sh", ".bash", ".slurm", ".sbatch") or bool(shell.search(read_config(config)))


def launch(path: str | Path, owner: str, program: str) -> tuple[str, list[str]]:
    """The program that a script starts, and its arguments.

    That is the command with a word that matches `program`, or else the one with dotted options.
    """
    found = commands(read_config(path), Path(path).expanduser())
    for command in found:
        first = expansion.shown(command.words[0])
        if first.startswith("--") or ("=" in first and _DOTTED.match(first)):
            raise UsageError(
                f"{path}, line {command.line}: {first} is cut off from its command. End the line above "
                "with a backslash and no space after it, and put no comment or empty line between"
            )
    launches: dict[tuple[str, ...], int] = {}
    for starts in (re.compile(program).search, None):
        for command in found:
            if (at := _program_at(command.words, starts)) is not None:
                launches.setdefault(tuple(command.words[at:]), command.line)
        if launches:
            break
    if not launches:
        raise UsageError(f"{path} does not start {owner}: give the script with the training command")
    if len(launches) > 1:
        lines = " and ".join(map(str, dict.fromkeys(launches.values())))
        raise UsageError(f"{path} may start {owner} in several ways, on line {lines}: keep one")
    name, *arguments = next(iter(launches))
    return expansion.shown(name), arguments


def _program_at(words: list[str], is_program: Any) -> int | None:
    if is_program is not None:
        return next((at for at, word in enumerate(words) if is_program(word)), None)
    dotted = [at for at, word in enumerate(words) if _DOTTED.match(word) and ("=" in word or word[0] == "-")]
    if len(dotted) < 2:
        return None
    named = [
        at for at in range(dotted[0]) if words[at - 1] in ("-m", "--module") or words[at].endswith(".py")
    ]
    return named[-1] if named else dotted[0] - 1


def pasted(overrides: Sequence[str]) -> list[str]:
    """A block pasted in quotes is several words, and a pasted line may keep its backslash."""
    if isinstance(overrides, str):
        overrides = [overrides]
    words = []
    for text in map(str.strip, overrides):
        block = re.search(r"^--\S+\s|\s(\+*[\w.]+\.\w+=|--\w)", text) and not re.match(r"\S+=['\"\[{]", text)
        try:
            words += shlex.split(text.replace("\\\n", " "), comments=True) if block else [text]
        except ValueError as error:
            raise UsageError(f"cannot read the pasted options: {str(error).lower()}") from None
    return [word.strip() for word in words if word.strip() not in ("", "\\")]


def options(words: Sequence[str], arity: Mapping[str, int] | None = None) -> dict[str, Any]:
    """From `name=value` and `--name value ...`; the last of a name wins, as in the trainers.

    `arity` says how many values a flag takes where that is not one. Hydra's + and ~ stay on the name.
    """
    found: dict[str, list[str]] = {}
    flag = None
    for word in words:
        wanted = flag is not None and len(found[flag]) < (arity or {}).get(flag, 1)
        pair = _PAIR.fullmatch(word)
        if _FLAG.fullmatch(word):
            flag = word.lstrip("-")
            found[flag] = []
        elif pair and (pair[1] == "--" or not wanted):
            flag, name = None, pair[1].strip("-") + pair[2]
            found.pop(name, None)
            found[name] = [pair[3]]
        elif flag is not None and (wanted or expansion.resolved(word)):
            found[flag].append(word)
        elif not expansion.resolved(word) or word.startswith("~"):
            flag, found[expansion.shown(word)] = None, [word]
        else:
            raise UsageError(f"cannot read the option {word!r}: write it as name=value or --name value")
    return {name: _value(values) for name, values in found.items()}


def _value(words: list[str]) -> Any:
    if not all(map(expansion.resolved, words)):
        return Unresolved(expansion.shown(" ".join(words)))
    values = [parse_value(word) if word.lower() != "none" else word for word in words]
    return True if not values else values[0] if len(values) == 1 else values
