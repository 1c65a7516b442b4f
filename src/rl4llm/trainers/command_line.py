"""A trainer's options as its own command line has them: pasted, or in a launch script."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.plumbing.spelling import parse_value
from rl4llm.trainers.config_values import read_config, show
from rl4llm.trainers.shell.commands import Command, commands
from rl4llm.trainers.shell.state import LOOSE, origins, resolved, shown

_PAIR = re.compile(r"(--|[+~]*)([A-Za-z_][\w.@/-]*)=(.*)", re.S)
_FLAG = re.compile(r"--[A-Za-z_][\w.-]*|-c[np]")
_DOTTED = re.compile(r"[+~-]*[a-z_]+(\.\w+)+(=|$)")


@dataclass(frozen=True)
class Unresolved:
    """A value that only running the script would tell.

    Attributes:
        written: as the script has it.
        cause: the file, the line and what could not be followed. Empty for a variable that nothing sets.
        choices: its value on each way through the script, if all are known. `ABSENT` where it is not given.
    """

    written: str
    cause: str = ""
    choices: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.written


ABSENT = Unresolved("not given")


def is_script(config: object) -> bool:
    if not isinstance(config, str | Path) or (suffix := Path(config).suffix.lower()) in (
        ".yaml",
        ".yml",
        ".json",
    ):
        return False
    shell = re.compile(r"^#!|^[^#:\n]*\b(python[\d.]*|ray job|deepspeed|torchrun)\s", re.M)
    return suffix in (".sh", ".bash", ".slurm", ".sbatch") or bool(shell.search(read_config(config)))


def launches(path: str | Path, owner: str, program: str) -> list[Command]:
    """Each way in which a script may start the trainer, from the program's name on.

    That is a command with a word that matches `program`, or else one with dotted options.
    """
    for past_errors in (False, True):
        found = commands(Path(path).expanduser(), past_errors)
        for command in found:
            first = shown(command.words[0])
            if first.startswith("--") or ("=" in first and _DOTTED.match(first)):
                raise UsageError(
                    f"{path}, line {command.line}: {first} is cut off from its command. End the line above "
                    "with a backslash and no space after it, and put no comment or empty line between"
                )
        for starts in (re.compile(program).search, None):
            places = [(command, _program_at(command.words, starts)) for command in found]
            if ways := [replace(each, words=each.words[at:]) for each, at in places if at is not None]:
                return ways
    raise UsageError(f"{path} does not start {owner}: give the script with the training command")


def script_options(
    path: str | Path, owner: str, program: str, arity: Mapping[str, int] | None = None
) -> tuple[str, dict[str, Any]]:
    """The program that a script starts, and its options. One that differs among the ways is `Unresolved`."""
    ways = launches(path, owner, program)
    programs = list(dict.fromkeys(shown(way.words[0]) for way in ways))
    name = next((each for each in programs if not re.search(program, each)), programs[0])
    each_ways = [options(way.words[1:], arity, str(path)) for way in ways]
    found: dict[str, Any] = {}
    for option in dict.fromkeys(option for given in each_ways for option in given):
        values = [given.get(option, ABSENT) for given in each_ways]
        different = list({repr(value): value for value in values}.values())
        unknown = [value for value in different if isinstance(value, Unresolved) and value is not ABSENT]
        if len(different) == 1:
            found[option] = different[0]
            continue
        written = " or ".join(dict.fromkeys(show(option, value) for value in different))
        cause = next((each.cause for each in unknown if each.cause), f"{path}{_parting(ways, values)}")
        found[option] = Unresolved(written, cause, () if unknown else tuple(different))
    return name, found


def _parting(ways: Sequence[Command], values: Sequence[Any]) -> str:
    """Where the two most alike ways that give different values part."""
    pairs = [
        (first, second)
        for (first, one), (second, other) in combinations(zip(ways[:200], values, strict=False), 2)
        if repr(one) != repr(other)
    ] or [(ways[0], ways[-1])]
    first, second = min(pairs, key=lambda pair: len(pair[0].choices ^ pair[1].choices))
    opposed = [each for each in first.choices if each._replace(holds=not each.holds) in second.choices]
    if not opposed or first.choices == second.choices:
        lines = " and ".join(map(str, dict.fromkeys((first.line, second.line))))
        return f" starts the trainer in several ways, on line {lines}"
    tests = sorted(set(first.choices ^ second.choices))
    lines = " and line ".join(map(str, dict.fromkeys(test.line for test in tests)))
    about = "".join(f" of {text}, from line {line}," for line, text in min(opposed).about[:1])
    return f", line {lines}: only a run would tell how the test{about} comes out"


def _program_at(words: Sequence[str], is_program: Any) -> int | None:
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
    words = [word.strip() for text in overrides for word in _block(text.strip())]
    return [word for word in words if word not in ("", "\\")]


def _block(text: str) -> list[str]:
    """The words of a pasted block. A single option whose value holds a space is none."""
    if not re.search(r"^--[\w.-]+\s|\s([+~]*[\w.]+\.\w+=|--\w)", text):
        return [text]
    try:
        words = shlex.split(text.replace("\\\n", " "), comments=True)
    except ValueError as error:
        if _PAIR.match(text) and "\n" not in text:
            return [text]
        raise UsageError(f"cannot read the pasted options: {str(error).lower()}") from None
    # After `name=value` comes another option, or else it is more of that value.
    goes_on = any(
        _PAIR.fullmatch(first)
        and not (_PAIR.fullmatch(second) or _FLAG.fullmatch(second) or second[:1] == "~")
        for first, second in pairwise(words)
    )
    return [text] if (goes_on or len(words) == 1) and _PAIR.match(text) and "\n" not in text else words


def options(words: Sequence[str], arity: Mapping[str, int] | None = None, path: str = "") -> dict[str, Any]:
    """From `name=value` and `--name value ...`; the last of a name wins, as in the trainers.

    `arity` says how many values a flag takes where that is not one. Hydra's + and ~ stay on the name.
    """
    found: dict[str, list[str]] = {}
    flag = None
    for word in words:
        wanted = flag is not None and len(found[flag]) < (arity or {}).get(flag, 1)
        pair = _PAIR.fullmatch(word.removeprefix(LOOSE))
        if _FLAG.fullmatch(word):
            flag = word.lstrip("-")
            found[flag] = []
        elif pair and (pair[1] == "--" or not wanted):
            flag, name = None, pair[1].strip("-") + pair[2]
            found.pop(name, None)
            found[name] = [pair[3]]
        elif flag is not None and (wanted or resolved(word)):
            found[flag].append(word)
        elif not resolved(word) or word.startswith("~"):
            flag, found[shown(word)] = None, [word]
        else:
            raise UsageError(f"cannot read the option {word!r}: write it as name=value or --name value")
    return {name: _value(values, path) for name, values in found.items()}


def _value(words: list[str], path: str) -> Any:
    if not all(map(resolved, words)):
        causes = [f"{path}, line {line}: {text} is not followed" for line, text in origins("".join(words))]
        return Unresolved(shown(" ".join(words)), next(iter(causes), ""))
    values = [parse_value(word) if word.lower() != "none" else word for word in words]
    return True if not values else values[0] if len(values) == 1 else values
