"""The shell's arithmetic: C's expressions, on 64-bit whole numbers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from rl4llm.trainers.shell.state import LOOSE, State, tested, unset, unset_parts

_TOKEN = re.compile(r"\d[\w#]*|[A-Za-z_]\w*|\*\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_NAME = re.compile(r"[A-Za-z_]\w*")
_ASSIGNS = re.compile(r"(<<|>>|[-+*/%&|^])?=")
_ASSIGNED = re.compile(r"(\w+)(?:\[.*?\])?\s*(?:(?:<<|>>|[-+*/%&|^])?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")


def _quotient(top: int, bottom: int) -> int:
    return abs(top) // abs(bottom) * (1 if (top < 0) == (bottom < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if not 0 <= exponent < 64:
        raise ValueError
    return int(base**exponent)


#: From the loosest binding to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": _power},
]
_BINARY = {sign: apply for level in _LEVELS for sign, apply in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


class _Unknown(Exception):
    """Holds the word that could not be told."""


def evaluate(text: str, state: State) -> str:
    """An expanded expression's value, as a word. If that is unknown, so is all that it assigns to."""
    run = _Evaluation(state)
    try:
        return run.word(run.whole(text))
    except (_Unknown, ValueError, ArithmeticError, IndexError) as error:
        source = error.args[0] if isinstance(error, _Unknown) else ""
    for names in _ASSIGNED.findall(text):
        if _NAME.fullmatch(name := "".join(names)):
            state.put(name, {0: LOOSE + state.derived(f"(({text}))", source)})
    return state.derived(f"(({text}))", source)


class _Evaluation:
    def __init__(self, state: State) -> None:
        self.state = state
        self.ahead: list[str] = []
        """The tokens still to read, last first."""
        self.unset = ""
        """The variables that nothing sets, which counted as 0."""
        self.live = True
        """False on the side of `&&`, `||` or `?:` that is skipped."""

    def word(self, number: int) -> str:
        return f"{self.unset}{number}"

    def whole(self, text: str) -> int:
        if (known := tested(text)) is None:
            raise _Unknown(text)
        self.unset = self.unset or unset_parts(text)
        outer, self.ahead = self.ahead, _TOKEN.findall(known)[::-1]
        number = self._sequence() if self.ahead else 0
        if self.ahead:
            raise ValueError
        self.ahead = outer
        return number

    def _take(self, *signs: str) -> str:
        return self.ahead.pop() if self.ahead and self.ahead[-1] in signs else ""

    def _closed(self, closing: str) -> int:
        number = self._sequence()
        if not self._take(closing):
            raise ValueError
        return number

    def _sequence(self) -> int:
        number = self._assignment()
        while self._take(","):
            number = self._assignment()
        return number

    def _assignment(self) -> int:
        if len(self.ahead) > 1 and _NAME.fullmatch(self.ahead[-1]) and _ASSIGNS.fullmatch(self.ahead[-2]):
            name, sign = self.ahead.pop(), self.ahead.pop()[:-1]
            before, number = self._read(name, counts=True) if sign else 0, self._assignment()
            return self._write(name, self._apply(sign, before, number) if sign else number)
        number = self._binary(0)
        if not self._take("?"):
            return number
        first = self._only_if(bool(number), lambda: self._closed(":"))
        second = self._only_if(not number, self._assignment)
        return first if number else second

    def _only_if(self, live: bool, read: Callable[[], int]) -> int:
        outer, self.live = self.live, self.live and live
        number, self.live = read(), outer
        return number

    def _binary(self, level: int) -> int:
        if level == len(_LEVELS):
            return self._unary()
        number = self._binary(level + 1)
        while sign := self._take(*_LEVELS[level]):
            live = {"&&": bool(number), "||": not number}.get(sign, True)
            tighter = level + (sign != "**")
            number = self._apply(sign, number, self._only_if(live, lambda at=tighter: self._binary(at)))  # type: ignore[misc]
        return number

    def _apply(self, sign: str, left: int, right: int) -> int:
        return (_BINARY[sign](left, right) + 2**63) % 2**64 - 2**63 if self.live else 0

    def _unary(self) -> int:
        token = self.ahead.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._unary()))
        if token in ("++", "--") and _NAME.fullmatch(self.ahead[-1]):
            name = self.ahead.pop()
            return self._write(name, self._read(name, counts=True) + int(token[0] + "1"))
        if token == "(":
            return self._closed(")")
        if not _NAME.fullmatch(token):
            return _number(token)
        if self._take("["):
            return self._read(token, self._closed("]"))
        if step := self._take("++", "--"):
            number = self._read(token, counts=True)
            self._write(token, number + int(step[0] + "1"))
            return number
        return self._read(token)

    def _read(self, name: str, index: int = 0, counts: bool = False) -> int:
        """A variable that `counts` starts from 0 by design. Any other that is not set is noted."""
        if not self.live:
            return 0
        variable = self.state.get(name)
        if "A" in variable.flags or index < 0 or any(LOOSE in item for item in variable.values()):
            raise _Unknown("".join(variable.values()))
        return self.whole(variable.items.get(index, "" if counts else unset(name)))

    def _write(self, name: str, number: int) -> int:
        if self.live:
            self.state.set(name, self.word(number))
        return number


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    if "_" in token:
        raise ValueError
    return int(
        digits, int(base) if base else 16 if token[:2] in ("0x", "0X") else 8 if token[0] == "0" else 10
    )
