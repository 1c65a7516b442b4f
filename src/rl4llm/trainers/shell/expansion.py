"""Expanding a shell word's variables and arithmetic, where that takes no command."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from rl4llm.trainers.shell.tokens import piece_end

Variables = dict[str, list[str]]
"""A plain variable is an array of one."""

#: Private-use characters stand around what could not be expanded: a variable that nothing sets, which
#: a test sees as empty, and a value that only running the script would tell.
_UNSET, _UNKNOWN, _SPACE = "\ue000", "\ue001", "\ue002"
_BREAK, _QUOTED = "\ue003", "\ue004"
_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])")
_PARAMETER = re.compile(r"(\w+|[@*#?$!])(?:\[([@*]|\d+)\])?(?:(:?)([-=+?])(.*))?", re.S)
_LONGEST = 1_000_000
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
}


def unknown(source: str) -> str:
    """A word whose value cannot be told, which remembers how it was written."""
    return _UNKNOWN + re.sub(r"\s+", _SPACE, shown(source)) + _UNKNOWN


def resolved(word: str) -> bool:
    return _UNSET not in word and _UNKNOWN not in word


def tested(word: str) -> str | None:
    """The word as a test sees it, or None if that cannot be told."""
    return None if _UNKNOWN in word else re.sub(f"{_UNSET}.*?{_UNSET}", "", word)


def shown(word: str) -> str:
    return word.replace(_UNSET, "").replace(_UNKNOWN, "").replace(_SPACE, " ")


def words(raw: str, variables: Variables) -> list[str]:
    """The arguments that one written word becomes."""
    fields = "".join(_pieces(raw, variables, quoted=False, splits=True)).split(_BREAK)
    return [field.replace(_QUOTED, "") for field in fields if field]


def value(raw: str, variables: Variables) -> str:
    """The word as the right side of an assignment, which is never split."""
    text = "".join(_pieces(raw, variables, quoted=False, splits=False))
    return text.replace(_QUOTED, "").replace(_BREAK, " ") if len(text) < _LONGEST else unknown(raw)


def _pieces(raw: str, variables: Variables, quoted: bool, splits: bool) -> Iterator[str]:
    at = 0
    while at < len(raw):
        name = _NAME.match(raw, at)
        end = name.end() if name else piece_end(raw, at, quoted)
        piece, at = raw[at:end], end
        if piece == "$" and not quoted and raw[at : at + 1] in ("'", '"'):
            continue
        if len(piece) == 1:
            yield piece
        elif piece[0] == "\\":
            kept = quoted and piece[1] not in '$`"\\'
            yield "" if piece[1] == "\n" else piece if kept else piece[1]
        elif piece[0] == "'":
            yield _QUOTED + piece[1:-1]
        elif piece[0] == '"':
            inner = "".join(_pieces(piece[1:-1], variables, quoted=True, splits=False))
            yield inner if "@" in piece and not inner else _QUOTED + inner
        else:
            text = _BREAK.join(_substitution(piece, variables))
            yield re.sub(r"\s+", _BREAK, text) if splits else text


def _substitution(piece: str, variables: Variables) -> list[str]:
    if piece.startswith("$(("):
        return [_arithmetic(piece, variables)]
    parameter = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
    if piece.startswith(("$(", "`")) or not parameter or parameter[1] in "#?$!":
        return [unknown(piece)]
    name, index, colon, action, other = parameter.groups()
    items = variables.get("@" if name.isdigit() or name == "*" else name)
    if items is not None and name not in "@*" and index not in ("@", "*"):
        place = int(name) - 1 if name.isdigit() else int(index or 0)
        items = items[place : place + 1] or None
    if action and items and tested(" ".join(items)) is None:
        return [unknown(piece)]
    missing = not items or not resolved(items[0]) or bool(colon and not "".join(items))
    if action == "+":
        return [] if missing else words(other, variables)
    if missing and action in ("-", "="):
        items = [value(other, variables)]
        if action == "=":
            variables[name] = items
    return [_UNSET + f"${name}" + _UNSET] if items is None else items


def _arithmetic(piece: str, variables: Variables) -> str:
    def evaluate(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](evaluate(node.left), evaluate(node.right))
        if isinstance(node, ast.Name):
            return int(variables[node.id][0])
        return int(ast.unparse(node))

    try:
        return str(evaluate(ast.parse(value(piece[3:-2], variables).strip(), mode="eval").body))
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        return unknown(piece)
