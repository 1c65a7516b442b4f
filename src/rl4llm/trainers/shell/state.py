"""What a shell holds on one way through a script, including what it cannot know.

Words are strings. Private-use characters stand around the parts of one that could not be worked out:

- a variable that nothing sets, which a test sees as empty;
- an unknown, such as a command's output, which remembers its line and how it was written.

That is in hexadecimal, so that a word can be split, or read again by `eval`, with its unknowns whole.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rl4llm.trainers.shell.syntax import Node, ShellError

_UNSET, _UNKNOWN = "\ue000", "\ue001"
#: Starts a word that may be any number of words, being an unknown outside quotes.
LOOSE = "\ue002"
#: Starts what the shell would not pass at all, being a variable that nothing sets. It is kept to be reported.
NO_WORD = "\ue003"
_UNSET_PART = re.compile(f"{_UNSET}(\\w*){_UNSET}")
_UNKNOWN_PART = re.compile(f"{_UNKNOWN}(\\d+):(\\d*):(\\w*){_UNKNOWN}")
#: A status that is not 0, and is otherwise not known.
FAILED = -1


def unset(name: str) -> str:
    return f"{_UNSET}{name}{_UNSET}"


def unknown(written: str, line: int, serial: int | str = "") -> str:
    """Two unknowns with one `serial` are the same value, so a test of one settles it for the other."""
    text = " ".join(shown(written).split())[:80]
    return f"{_UNKNOWN}{line}:{serial}:{text.encode(errors='replace').hex()}{_UNKNOWN}"


def resolved(word: str) -> bool:
    return _UNSET not in word and _UNKNOWN not in word


def tested(word: str) -> str | None:
    """The word as the shell has it, or None if that cannot be told."""
    return None if _UNKNOWN in word else _UNSET_PART.sub("", word)


def unset_parts(word: str) -> str:
    return "".join(map(unset, dict.fromkeys(_UNSET_PART.findall(word))))


def shown(word: str) -> str:
    word = _UNKNOWN_PART.sub(lambda found: bytes.fromhex(found[3]).decode(), word)
    return _UNSET_PART.sub(r"$\1", word).replace(LOOSE, "").replace(NO_WORD, "")


def origins(word: str) -> list[tuple[int, str]]:
    """The line and the text of each unknown in a word."""
    return [(int(line), bytes.fromhex(text).decode()) for line, _, text in _UNKNOWN_PART.findall(word)]


def traceable(word: str) -> bool:
    return all(serial for _, serial, _ in _UNKNOWN_PART.findall(word))


def is_one_unknown(word: str) -> bool:
    found = _UNKNOWN_PART.match(word)
    return found is not None and found.end() == len(word)


class Variable(NamedTuple):
    """A plain variable is an array of one, and one that is declared but not set has no items.

    `flags` are letters of `declare`. Neither field is changed in place.
    """

    items: Mapping[int | str, str] = {}
    flags: frozenset[str] = frozenset()

    def values(self) -> list[str]:
        return [self.items[key] for key in (self.items if "A" in self.flags else sorted(self.items))]


class Choice(NamedTuple):
    """How a test that only a run would settle was taken to come out."""

    line: int
    holds: bool
    about: tuple[tuple[int, str], ...]
    """The `origins` of what it tests."""


@dataclass
class State:
    """Two states are equal if the rest of the script would do the same in both.

    Attributes:
        scopes: the global variables, then the locals of each function that is running.
        arguments: `$@`.
        status: of the last command; None if it is not known.
        jump: a pending "break", "continue", "return" or "exit", and how many loops it leaves.
        fog: an unknown that stands for every variable that is not set, after something that may set any.
        facts: what earlier tests of unknowns were taken to show, by the word and the pattern.
        choices: how the script came this way.
    """

    scopes: list[dict[str, Variable]]
    arguments: tuple[str, ...] = ()
    functions: Mapping[str, Node] = field(default_factory=dict)
    exports_all: bool = False
    status: int | None = 0
    jump: tuple[str, int] | None = None
    fog: str = ""
    facts: Mapping[tuple[str, str], bool] = field(default_factory=dict, compare=False)
    choices: frozenset[Choice] = field(default=frozenset(), compare=False)
    unknowns: int = field(default=0, compare=False)
    line: int = field(default=0, compare=False)

    def copy(self) -> State:
        return replace(self, scopes=[dict(scope) for scope in self.scopes])

    def unknown(self, written: str) -> str:
        self.unknowns += 1
        return unknown(written, self.line, self.unknowns)

    def derived(self, written: str, source: str) -> str:
        """An unknown that is worked out from a word with unknowns in it, and so has their line."""
        line, text = next(iter(origins(source)), (self.line, written))
        self.unknowns += 1
        return unknown(text, line, self.unknowns)

    def scope_of(self, name: str) -> dict[str, Variable]:
        return next((scope for scope in reversed(self.scopes) if name in scope), self.scopes[0])

    def get(self, name: str) -> Variable:
        return self.scope_of(name).get(name) or Variable({0: LOOSE + self.fog} if self.fog else {})

    def put(self, name: str, items: Mapping[int | str, str]) -> None:
        flags = self.get(name).flags
        if "r" in flags:
            raise ShellError(self.line, f"{name} is read-only and is set again: keep one of the two")
        self.scope_of(name)[name] = Variable(items, flags | {"x"} if self.exports_all else flags)

    def set(self, name: str, value: str, key: int | str = 0) -> None:
        self.put(name, {**self.get(name).items, key: value})

    def forget(self, written: str) -> None:
        """After something that may have set any variable."""
        self.fog = unknown(written, self.line)
        for scope in self.scopes:
            scope.update({name: old._replace(items={0: LOOSE + self.fog}) for name, old in scope.items()})
            scope.pop("IFS", None)

    def fork(self, about: str = "") -> tuple[State, State]:
        """The two ways on from a test that is not settled: it holds, and it does not."""
        both = self.copy(), self.copy()
        for holds, state in zip((True, False), both, strict=True):
            state.status = 0 if holds else FAILED
            state.choices |= {Choice(self.line, holds, tuple(origins(about)))}
        return both

    def learn(self, word: str, value: str) -> None:
        """On this way, an unknown has turned out to be this value."""
        for scope in self.scopes:
            for name, old in scope.items():
                if word in old.items.values():
                    items = {key: value if item == word else item for key, item in old.items.items()}
                    scope[name] = old._replace(items=items)


def distinct(states: Iterable[State]) -> list[State]:
    found: list[State] = []
    for state in states:
        twin = next((each for each in found if each == state), None)
        if twin is None:
            found.append(state)
        else:
            _pool(twin, state)
    return found


def _pool(state: State, other: State) -> None:
    state.facts = {test: holds for test, holds in state.facts.items() if other.facts.get(test) == holds}
    state.choices &= other.choices
    state.unknowns = max(state.unknowns, other.unknowns)


def joined(states: Sequence[State], line: int) -> State:
    """One state that stands for several: what differs among them becomes unknown."""
    first = states[0].copy()
    for other in states[1:]:
        if other.functions != first.functions or other.exports_all != first.exports_all:
            raise ShellError(line, "too many tests up to here are settled only by a run: paste the options")
        for mine, theirs in zip(first.scopes, other.scopes, strict=True):
            for name in mine.keys() | theirs.keys():
                if mine.get(name) != theirs.get(name):
                    flags = (mine.get(name) or theirs[name]).flags
                    mine[name] = Variable({0: LOOSE + unknown(f"${name}", line)}, flags)
        if other.arguments != first.arguments:
            first.arguments = (LOOSE + unknown("$@", line),)
        first.status = first.status if first.status == other.status else None
        first.fog = first.fog or other.fog
        _pool(first, other)
    return first
