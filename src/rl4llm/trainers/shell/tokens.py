"""Cutting shell text into words and operators. `shlex` would drop the quotes, which decide what expands."""

from __future__ import annotations

import re
from dataclasses import dataclass

_BLANK = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|>&|<&|>|<)[ \t]*")
_OPERATOR = re.compile(r";;|&&|\|\||\|&|[;&|()\n]")
_ARRAY = re.compile(r"\w+\+?=\(")
_CLOSING = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}


class ShellError(Exception):
    """Text that the shell would not accept either."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass
class Token:
    text: str
    line: int
    kind: str = "word"
    """Or "operator", or "input" for a here-document, whose text is then the document as one word."""


def tokens(text: str, first_line: int = 1) -> list[Token]:
    found: list[Token] = []
    documents: list[Token] = []
    at, line = 0, first_line
    while at < len(text):
        try:
            end = _next(text, at, line, found, documents)
        except IndexError:
            raise ShellError(line, "a quote or bracket that opens here is never closed") from None
        line += text.count("\n", at, end)
        at = end
    return found


def _next(text: str, at: int, line: int, found: list[Token], documents: list[Token]) -> int:
    """Read one token into `found`, and say where it ends."""
    if blank := _BLANK.match(text, at):
        return blank.end()
    if redirection := _REDIRECTION.match(text, at):
        start = redirection.end()
        end = closing(text, start) if text[start : start + 1] == "(" else _word_end(text, start)
        if redirection[1] in ("<<", "<<-"):
            documents.append(Token(text[start:end], line, "input"))
            found.append(documents[-1])
        return end
    if text.startswith("((", at):
        end = closing(text, at)
    elif operator := _OPERATOR.match(text, at):
        found.append(Token(operator[0], line, "operator"))
        end = operator.end()
        while operator[0] == "\n" and documents:
            end = _read_document(text, end, documents.pop(0))
        return end
    elif array := _ARRAY.match(text, at):
        end = _array_end(text, array.end())
    else:
        end = _word_end(text, at)
    found.append(Token(text[at:end], line))
    return end


def _read_document(text: str, at: int, token: Token) -> int:
    name = token.text.strip("'\"\\")
    end = re.compile(rf"^\s*{re.escape(name)}[ \t]*$|\Z", re.M).search(text, at)
    assert end is not None
    body = text[at : end.start()]
    expands = name == token.text
    token.text = '"' + body.replace('"', '\\"') + '"' if expands else "'" + body.replace("'", "'\\''") + "'"
    return end.end()


def _array_end(text: str, at: int) -> int:
    while text[at] != ")":
        blank = _BLANK.match(text, at)
        at = blank.end() if blank else max(_word_end(text, at), at + 1)
    return at + 1


def _word_end(text: str, at: int) -> int:
    while at < len(text) and text[at] not in " \t\n;&|()<>":
        at = piece_end(text, at)
    return at


def piece_end(text: str, at: int, quoted: bool = False) -> int:
    """Past the character, escape, quotation or bracketed substitution that starts at `at`."""
    if text[at] == "\\":
        return at + 2
    if text.startswith(("$(", "${"), at):
        return closing(text, at + 1)
    if text[at] == "`" or (text[at] in "'\"" and not quoted):
        return closing(text, at)
    return at + 1


def closing(text: str, at: int) -> int:
    """Past the match of the quote or bracket at `at`."""
    opening, at = text[at], at + 1
    while text[at] != _CLOSING[opening]:
        if opening == "'":
            at += 1
        elif text[at] == opening:
            at = closing(text, at)
        else:
            at = piece_end(text, at, quoted=opening == '"')
    return at + 1
