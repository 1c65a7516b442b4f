"""Expanding a written word into arguments: braces, quotes, variables and arithmetic. No command runs."""

from __future__ import annotations

import codecs
import fnmatch
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from rl4llm.trainers.shell import arithmetic
from rl4llm.trainers.shell.state import FAILED, LOOSE, NO_WORD, State, Variable, tested, unset, unset_parts
from rl4llm.trainers.shell.syntax import arithmetic_end, piece_end

_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])")
_PARAMETER = re.compile(r"([#!](?=[\w@*]))?(\w+|[@*#?$!-])(?:\[((?:[^\[\]]|\[[^\[\]]*\])+)\])?(.*)", re.S)
_ACTION = re.compile(r"(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|)(.*)", re.S)
_RANGE = re.compile(r"(-?[1-9]\d*|0)\.\.(-?[1-9]\d*|0)(?:\.\.-?([1-9]\d*))?")
#: Variables that the shell itself sets as it runs.
_OF_THE_RUN = re.compile(
    r"[$!_-]|S?RANDOM|SECONDS|LINENO|EPOCH(SECONDS|REALTIME)|BASH(?!_SOURCE)\w*|PIPESTATUS|FUNCNAME"
    r"|HOSTNAME|(OS|HOST|MACH)TYPE|E?UID|PPID"
)
_BLANKS = " \t\n"
_LONGEST, _MOST_WORDS = 1_000_000, 10_000


class _Piece(NamedTuple):
    """`kind` is "written", "quoted", "expanded" if it may be split, or "break" between items."""

    text: str
    kind: str


_BREAK = _Piece("", "break")


def words(raw: str, state: State) -> list[str]:
    """The arguments that one written word becomes."""
    return [field for field in fields(raw, state) if not field.startswith(NO_WORD)]


def fields(raw: str, state: State) -> Iterator[str]:
    """Those, and each variable that nothing sets, after `NO_WORD`."""
    for alternative in _braces(raw):
        found: list[list[_Piece]] = [[]]
        for piece in _pieces(alternative, state, quoted=False):
            for part in _split(piece, state) if piece.kind == "expanded" else [piece]:
                if part.kind == "break":
                    found.append([])
                else:
                    found[-1].append(part)
        for field in found:
            text, kinds = "".join(each.text for each in field), {each.kind for each in field}
            if LOOSE in text or (tested(text) is None and kinds == {"expanded"}):
                text = LOOSE + text.replace(LOOSE, "")
            if text or "quoted" in kinds:
                yield text if "quoted" in kinds or tested(text) != "" else NO_WORD + text


def value(raw: str, state: State, quoted: bool = False) -> str:
    """The word as the right side of an assignment, which is never split."""
    pieces = _pieces(raw, state, quoted)
    text = "".join(" " if each.kind == "break" else each.text for each in pieces).replace(LOOSE, "")
    return text if len(text) < _LONGEST else state.unknown(raw)


def pattern(raw: str, state: State) -> str | None:
    """The word as a pattern for `fnmatch`, or None if it is unknown or in a form that `fnmatch` lacks."""
    parts = []
    for piece in _pieces(raw, state, quoted=False):
        text = tested(piece.text)
        if text is None or (piece.kind != "quoted" and re.search(r"[(\\]", text)):
            return None
        parts.append(re.sub(r"([*?\[])", r"[\1]", text) if piece.kind == "quoted" else text)
    return None if "[:" in "".join(parts) else "".join(parts).replace("[^", "[!")


def separators(state: State) -> str | None:
    return tested(state.scope_of("IFS").get("IFS", Variable()).items.get(0, _BLANKS))


def _split(piece: _Piece, state: State) -> Iterator[_Piece]:
    ifs, text = separators(state), tested(piece.text)
    if text == "" or ifs == "":
        yield piece
        return
    hard = re.escape((ifs or "").strip(_BLANKS))
    # A separator other than a blank can make empty words, which are not followed.
    if ifs is None or (hard and (text is None or re.search(f"(^|[{hard}])\\s*[{hard}]", text))):
        yield piece._replace(text=LOOSE + state.derived(piece.text, piece.text))
        return
    for number, part in enumerate(re.split(f"[{re.escape(ifs)}]+", piece.text)):
        yield from [_BREAK] * (number > 0) + [piece._replace(text=part)]


def _braces(raw: str) -> list[str]:
    """`a{b,c}` and `{1..3}`."""
    opened: list[list[int]] = []
    at = 0
    while "{" in raw and at < len(raw):
        if raw[at] == "{":
            opened.append([at])
        elif raw[at] == "," and opened:
            opened[-1].append(at)
        elif raw[at] == "}" and opened:
            cuts = [*opened.pop(), at]
            items = [raw[start + 1 : end] for start, end in pairwise(cuts)]
            if len(items) == 1 and ".." in items[0]:
                items = _counted(items[0])
            elif len(items) == 1:
                items = []
            if items and not any(len(outer) > 1 for outer in opened):
                found = [each for item in items for each in _braces(raw[: cuts[0]] + item + raw[at + 1 :])]
                if len(found) > _MOST_WORDS:
                    raise RecursionError
                return found
        at = piece_end(raw, at)
    return [raw]


def _counted(inside: str) -> list[str]:
    if not (span := _RANGE.fullmatch(inside)):
        return [f"$({inside})"] if re.fullmatch(r"(-?\d+|\w)\.\.(-?\d+|\w)(\.\.-?\d+)?", inside) else []
    first, last, step = int(span[1]), int(span[2]), int(span[3] or 1)
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    return [str(number) for number in numbers[: _MOST_WORDS + 1]]


def _pieces(raw: str, state: State, quoted: bool) -> Iterator[_Piece]:
    at, plain = 0, "quoted" if quoted else "written"
    while at < len(raw):
        name = _NAME.match(raw, at)
        # Quotes are met in a quoted text only inside `${...}`, where they nest.
        end = name.end() if name else piece_end(raw, at, quoted and raw[at] != '"')
        piece, at = raw[at:end], end
        if piece == "$" and not quoted and raw.startswith('"', at):
            continue
        if piece == "$" and raw.startswith("[", at):  # an old spelling of arithmetic
            yield _Piece(state.unknown("$[...]"), plain)
        elif len(piece) == 1:
            yield _Piece(piece, plain)
        elif piece[0] == "\\":
            if piece[1] != "\n":
                yield _Piece(piece if quoted and piece[1] not in '$`"\\}' else piece[1], "quoted")
        elif piece[0] == "'":
            yield _Piece(piece[1:-1], "quoted")
        elif piece.startswith("$'"):
            escaped = piece[2:-1].encode("latin-1", "backslashreplace")
            yield _Piece(
                codecs.decode(re.sub(rb"\\e", rb"\\033", escaped), "unicode_escape", "replace"), "quoted"
            )
        elif piece[0] == '"':
            inner = list(_pieces(piece[1:-1], state, quoted=True))
            yield from inner or ([] if "@" in piece else [_Piece("", "quoted")])
        elif piece[0] == "$" and arithmetic_end(piece, 1):
            yield _Piece(calculated(piece[3:-2], state), "quoted" if quoted else "expanded")
        elif piece.startswith(("$(", "`")):
            if not re.match(r"`\s*#", piece):  # a comment inside a continued line
                yield _Piece(state.unknown(piece), "quoted" if quoted else "expanded")
        else:
            yield from _parameter(piece, state, quoted)


def calculated(raw: str, state: State) -> str:
    return arithmetic.evaluate(value(raw, state, quoted=True), state)


def key(name: str, index: str, state: State) -> int | str | None:
    """An array's subscript, or None if it cannot be told."""
    variable = state.get(name)
    if "A" in variable.flags:
        return tested(value(index, state))
    if (number := tested(calculated(index, state))) is None:
        return None
    return int(number) + (int(number) < 0) * (int(max(variable.items, default=-1)) + 1)


def _parameter(piece: str, state: State, quoted: bool) -> Iterator[_Piece]:
    """`$name`, and `${name}` with all that may be done to it."""
    kind = "quoted" if quoted else "expanded"
    found = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
    # Between double quotes, bash takes `${a+$b"c"}` for `${a+$bc}`.
    if found is None or (quoted and re.search(r'\$\w+"+\w', piece)):
        yield _Piece(state.unknown(piece), kind)
        return
    prefix, name, index, rest = found.groups()
    action, operand = _ACTION.fullmatch(rest).groups()  # type: ignore[union-attr]
    if prefix == "!" and index not in ("@", "*"):
        target = "".join(_items(name, index, state))
        if rest not in ("@", "*") and re.fullmatch(r"\w+(\[.+\])?", target):
            yield from _parameter(f"${{{target}{rest}}}", state, quoted)
        else:
            yield _Piece(state.derived(piece, target), kind)
        return
    several = next((each for each in (index, name) if each in ("@", "*")), "")
    items = _items(name, index, state)
    text = tested(" ".join(items))
    if action.lstrip(":") in ("-", "=", "+") and text is not None:
        missing = not items or (action[0] == ":" and not text)
        if missing != action.endswith("+"):
            if action.endswith("="):
                state.set(name, operand := value(operand, state, quoted), key(name, index or "0", state) or 0)
                yield _Piece(operand, kind)
                return
            yield from [_Piece("", kind)] * quoted
            for each in _pieces(operand, state, quoted):
                yield each._replace(kind=kind) if each.kind == "written" else each
            return
        items = ([] if several else [""]) if missing else items
    elif prefix or (rest and not action.endswith("?")):
        changed = _changed(prefix, name, several, items, action, operand, state)
        items = [LOOSE * bool(several) + state.derived(piece, "".join(items))] if changed is None else changed
    if not several:
        items = [items[0].replace(LOOSE, "") if items else unset(name)]
    elif several == "*" and quoted:
        ifs = separators(state)
        items = [state.unknown(piece) if ifs is None else ifs[:1].join(items).replace(LOOSE, "")]
    for number, item in enumerate(items):
        yield from [_BREAK] * (number > 0) + [_Piece(item, kind)]


def _items(name: str, index: str | None, state: State) -> list[str]:
    """What a parameter holds: nothing if it is not set."""
    if name in ("@", "*"):
        return list(state.arguments)
    if name == "#":
        loose = [each for each in state.arguments if LOOSE in each]
        return [state.derived("$#", loose[0]) if loose else str(len(state.arguments))]
    if name == "?":
        return [state.unknown("$?") if state.status in (None, FAILED) else str(state.status)]
    if _OF_THE_RUN.fullmatch(name) and name not in state.scope_of(name):
        return [state.unknown(f"${name}")]
    if name.isdigit() and int(name):
        held, place = dict(enumerate(state.arguments, 1)), int(name)
    else:
        variable = state.get("BASH_SOURCE" if name.isdigit() else name)
        if index in ("@", "*"):
            in_no_order = "A" in variable.flags and len(variable.items) > 1
            return [LOOSE + state.unknown(f"${{{name}[@]}}")] if in_no_order else variable.values()
        held, place = variable.items, key(name, index, state) if index else 0  # type: ignore[assignment]
    if place is None:
        return [state.unknown(f"${{{name}[{index}]}}")]
    # After a word that may be several, no item's place is known.
    for at, item in held.items():
        if LOOSE in item and at != place and (isinstance(place, str) or int(at) < place):
            return [state.derived(f"${name}", item)]
    return [held[place]] if place in held else []


def _changed(
    prefix: str | None, name: str, several: str, items: list[str], action: str, operand: str, state: State
) -> list[str] | None:
    """The items after `${#name}`, `${name:1:2}`, `${name%.*}` and the like. None if that cannot be told."""
    if several and any(LOOSE in item for item in items):
        return None
    if several and prefix:
        held = state.get(name)
        keys = None if "A" in held.flags else [str(each) for each in sorted(held.items)]
        return [str(len(items))] if prefix == "#" else keys
    if several and action == ":":
        if name in ("@", "*"):
            items = [*_items("0", None, state), *items]
        elif list(state.get(name).items) != list(range(len(items))):
            return None
        span = _span(operand, len(items), state)
        return None if span is None else items[span]
    found = []
    for item in items or ([] if several else [unset(name)]):
        if (text := tested(item)) is None:
            return None
        if (text := str(len(text)) if prefix else _edited(text, action, operand, state)) is None:
            return None
        found.append(unset_parts(item) + text)
    return found


def _span(operand: str, size: int, state: State) -> slice | None:
    bounds = [tested(calculated(each, state)) for each in operand.split(":", 1)]
    if None in bounds:
        return None
    start, *count = (int(str(each)) for each in bounds)
    start += size * (start < 0)
    end = size if not count else start + count[0] if count[0] >= 0 else size + count[0]
    return slice(0) if start < 0 else None if count and end < start else slice(start, end)


def _edited(text: str, action: str, operand: str, state: State) -> str | None:
    if action == ":":
        span = _span(operand, len(text), state)
        return None if span is None else text[span]
    if action in ("^", "^^", ",", ",,") and not operand:
        cut = len(text) if len(action) == 2 else 1
        return (text[:cut].upper() if "^" in action else text[:cut].lower()) + text[cut:]
    if action[:1] not in ("#", "%", "/") or len(text) > 500:
        return None
    at = 0
    while at < len(operand) and (action[0] != "/" or operand[at] != "/"):
        at = piece_end(operand, at)
    wanted, new = pattern(operand[:at], state), tested(value(operand[at + 1 :], state))
    if wanted is None or new is None or "&" in new:
        return None
    fits, ends = re.compile(fnmatch.translate(wanted)).match, range(len(text) + 1)
    if action in ("#", "##", "/#"):
        cuts = [end for end in ends if fits(text[:end])]
        return new + text[cuts[0 if action == "#" else -1] :] if cuts else text
    if action in ("%", "%%", "/%"):
        cuts = [start for start in ends if fits(text[start:])]
        return text[: cuts[-1 if action == "%" else 0]] + new if cuts else text
    done, start = "", 0
    while start < len(text):
        end = next((end for end in reversed(ends[start + 1 :]) if fits(text[start:end])), None)
        if end is not None and action == "/":
            return done + new + text[end:]
        done, start = done + (text[start] if end is None else new), end or start + 1
    return done
