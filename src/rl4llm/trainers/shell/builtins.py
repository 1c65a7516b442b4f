"""Assignments, tests, and the shell's own commands that change its variables."""

from __future__ import annotations

import fnmatch
import operator
import re
from collections.abc import Callable
from functools import partial
from itertools import zip_longest

from rl4llm.trainers.shell import arithmetic, expansion
from rl4llm.trainers.shell.state import (
    LOOSE,
    State,
    Variable,
    is_one_unknown,
    shown,
    tested,
    traceable,
    unset_parts,
)
from rl4llm.trainers.shell.syntax import ShellError, words_in

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[(.+?)\])?(\+?)=(.*)", re.S)
DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_ITEM = re.compile(r"\[(.+?)\]=(.*)", re.S)
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")


def not_followed(state: State, what: str) -> ShellError:
    return ShellError(
        state.line,
        f"{what} is not followed, and could change an option: remove it, or paste the options instead",
    )


def assignment(raw: str, state: State) -> Callable[[], None]:
    """Expand `name=value` now, and return what then sets it. `local a=1 b=$a` expands both first."""
    name, index, adds, right = ASSIGNMENT.fullmatch(raw).groups()  # type: ignore[union-attr]
    if right.startswith("("):
        listed: list[tuple[str | None, str]] = []
        for word in words_in(right[1:-1]):
            if item := _ITEM.fullmatch(word):
                listed.append((item[1], expansion.value(item[2], state)))
            else:
                listed += [(None, each) for each in expansion.words(word, state)]
        return lambda: _fill(name, listed, bool(adds), state)
    text = expansion.value(right, state)
    return lambda: _set(name, index, text, bool(adds), state)


def _set(name: str, index: str | None, text: str, adds: bool, state: State) -> None:
    variable, key = state.get(name), expansion.key(name, index, state) if index else 0
    if key is None:
        return state.put(name, {0: LOOSE + state.unknown(f"{name}[{index}]")})
    before = variable.items.get(key, "").replace(LOOSE, "") if adds else ""
    if "i" in variable.flags:
        before, text = "", arithmetic.evaluate(f"{before or 0}+({text or 0})", state)
    if index and any(LOOSE in item for item in variable.values()):  # its place among the rest is unknown
        return state.put(name, {0: LOOSE + state.derived(name, "".join(variable.values()))})
    state.set(name, before + text, key)


def _fill(name: str, listed: list[tuple[str | None, str]], adds: bool, state: State) -> None:
    variable = state.get(name)
    items = dict(variable.items) if adds else {}
    key: int | str | None = max((each for each in items if isinstance(each, int)), default=-1)
    for index, text in listed:
        if index is not None:
            key = expansion.key(name, index, state)
        else:
            key = key + 1 if isinstance(key, int) and not variable.flags & {"A", "i"} else None
        if key is None or len(items) > 10_000:
            return state.put(name, {0: LOOSE + state.unknown(f"{name}=(...)")})
        items[key] = text
    state.put(name, items)


def declare(command: str, raw: list[str], state: State) -> None:
    """`export`, `local`, `declare`, `readonly` and `typeset`, with their words as written."""
    on, off = {"export": "x", "readonly": "r"}.get(command, ""), ""
    pending: list[tuple[str, Callable[[], None] | None]] = []
    for word in raw:
        if found := ASSIGNMENT.fullmatch(word):
            pending.append((found[1], assignment(word, state)))
            continue
        for text in expansion.words(word, state):
            if found := ASSIGNMENT.fullmatch(text):
                name, index, adds, right = found.groups()
                pending.append((name, partial(_set, name, index, right, bool(adds), state)))
            elif tested(text) is None:
                state.forget(f"{command} {word}")
            elif text.startswith("+") or (command, text) == ("export", "-n"):
                off += "x" if text == "-n" else text[1:]
            elif text.startswith("-"):
                on += text[1:]
            else:
                pending.append((text, None))
    if others := set(on) - set("aAgirxfFp-"):
        raise not_followed(state, f"{command} -{min(others)}")
    local = command not in ("export", "readonly") and "g" not in on
    for name, set_it in () if set(on) & set("fFp") else pending:
        scope = state.scopes[-1] if local else state.scopes[0] if "g" in on else state.scope_of(name)
        if scope is not state.scope_of(name) and "g" in on:
            raise not_followed(state, f"{command} -g of a local variable")
        inherited = state.get(name)
        if "t" in inherited.flags and not (local and set_it):
            raise not_followed(state, f"{command} {name}, where the function's call sets {name} too,")
        old = scope.get(
            name, inherited if scope is state.scopes[0] else Variable({}, inherited.flags & {"x"})
        )
        scope[name] = old._replace(flags=(old.flags | set(on) & set("Aix")) - set(off))
        if set_it is not None:
            set_it()
        scope[name] = scope[name]._replace(flags=scope[name].flags | set(on) & {"r"})
    state.status = 0


def _unset(arguments: list[str], stdin: str | None, state: State) -> int | None:
    for word in arguments:
        found = re.fullmatch(r"(\w+)(?:\[(.+)\])?", word)
        if tested(word) is None:
            state.forget(f"unset {word}")
        elif "-f" in arguments:
            state.functions = {name: body for name, body in state.functions.items() if name != word}
        elif found and found[2]:
            key, items = expansion.key(found[1], found[2], state), state.get(found[1]).items
            kept = {at: item for at, item in items.items() if at != key}
            state.put(found[1], {0: LOOSE + state.unknown(word)} if key is None else kept)
        elif found and "r" not in state.get(word).flags:
            scope = state.scope_of(word)
            scope.pop(word, None)
            if (scope is state.scopes[-1] and len(state.scopes) > 1) or state.fog:
                scope[word] = Variable()
    return 0


def _shift(arguments: list[str], stdin: str | None, state: State) -> int | None:
    count = tested(arguments[0]) if arguments else "1"
    if count is None or not count.isdecimal() or LOOSE in "".join(state.arguments[: int(count)]):
        state.arguments = (LOOSE + state.derived("shift", "".join([*arguments, *state.arguments])),)
        return None
    if int(count) > len(state.arguments):
        return 1
    state.arguments = state.arguments[int(count) :]
    return 0


def _set_options(arguments: list[str], stdin: str | None, state: State) -> int | None:
    rest = list(arguments)
    while rest and rest[0] != "--" and re.fullmatch(r"[-+]\w+", rest[0]):
        flags = rest.pop(0)
        long = rest.pop(0) if "o" in flags and rest else ""
        if "a" in flags or long == "allexport":
            state.exports_all = flags[0] == "-"
        if "k" in flags or "B" in flags or long in ("keyword", "braceexpand", "posix"):
            raise not_followed(state, f"set {flags} {long}".strip())
    if rest:
        state.arguments = tuple(rest[rest[0] == "--" :])
    return 0


def _read(arguments: list[str], stdin: str | None, state: State) -> int | None:
    """From a here-document or a here-string. Anything else that it reads is unknown."""
    flags, names = _read_flags(arguments)
    if tested("".join(names)) is None:
        state.forget("read")
        return None
    ifs, text = expansion.separators(state), stdin or ""
    text = text if "r" in flags else text.replace("\\\n", "")
    # One variable that takes all of a document can hold unknowns as they are.
    whole = len(names) == 1 and "a" not in flags and flags.get("d") == "" and not (ifs or "").strip()
    known = text if whole else tested(text)
    if (
        stdin is None
        or ifs is None
        or known is None
        or flags.keys() - set("adr")
        or ("\\" in text and "r" not in flags)
    ):
        for name in names:
            state.put(name, {0: LOOSE * ("a" in flags) + state.unknown(f"read {name}")})
        return None
    line, ended, _ = known.partition(flags.get("d", "\n")[:1] or "\0")
    fields = _fields(line, ifs, None if "a" in flags else len(names))
    fields = [("" if whole else unset_parts(text)) + field for field in fields]
    if "a" in flags:
        state.put(names[0], dict(enumerate(fields)))
    for name, field in () if "a" in flags else zip_longest(names, fields, fillvalue=unset_parts(text)):
        _set(name, None, field, False, state)
    return int(not ended)


def _read_flags(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    flags: dict[str, str] = {}
    names = list(arguments)
    while names and names[0].startswith("-"):
        letters = names.pop(0)[1:]
        while letters:
            letter, letters = letters[0], letters[1:]
            flags[letter] = ""
            if letter in "adinNptu":
                flags[letter], letters = letters or (names.pop(0) if names else ""), ""
    return flags, [flags["a"]] if "a" in flags else names or ["REPLY"]


def _fields(line: str, ifs: str, most: int | None) -> list[str]:
    """A line as `read` cuts it up. The last of `most` fields takes the rest."""
    blanks, hard = "".join(set(ifs) & set(" \t\n")), re.escape("".join(set(ifs) - set(" \t\n")))
    blank, line = f"[{blanks}]" if blanks else "(?:(?!))", line.strip(blanks)
    between = f"{blank}*[{hard}]{blank}*|{blank}+" if hard else f"{blank}+"
    fields = re.split(between, line)
    fields = fields if fields[-1] else fields[:-1]
    if most is None or len(fields) <= most:
        return fields
    return re.split(between, line, maxsplit=most - 1) if most > 1 else [line]


def _getopts(arguments: list[str], stdin: str | None, state: State) -> int | None:
    if not (state.arguments or arguments[2:]):
        state.set("OPTIND", "1")
        return 1
    for name in (*arguments[1:2], "OPTARG", "OPTIND"):
        state.set(name, state.unknown("getopts"))
    return None


def _mapfile(arguments: list[str], stdin: str | None, state: State) -> int | None:
    name = arguments[-1] if arguments and arguments[-1].isidentifier() else "MAPFILE"
    state.put(name, {0: LOOSE + state.unknown(f"mapfile {name}")})
    return None


def _printf(arguments: list[str], stdin: str | None, state: State) -> int | None:
    if arguments[:1] == ["-v"] and len(arguments) > 1:
        name = arguments[1].partition("[")[0]
        if tested(name) is None:
            state.forget("printf -v")
        state.put(name, {0: LOOSE + state.unknown(f"printf -v {name}")})
    return 0


def _let(arguments: list[str], stdin: str | None, state: State) -> int | None:
    results = [arithmetic.evaluate(each, state) for each in arguments]
    return status_of(results[-1]) if results else 1


def status_of(number: str) -> int | None:
    """Arithmetic succeeds if it is not 0."""
    return None if (known := tested(number)) is None else int(known == "0")


def _shopt(arguments: list[str], stdin: str | None, state: State) -> int | None:
    for name in ("lastpipe", "nocasematch", "expand_aliases", "localvar_inherit"):
        if name in arguments and "-s" in arguments:
            raise not_followed(state, f"shopt -s {name}")
    return 0


def _trap(arguments: list[str], stdin: str | None, state: State) -> int | None:
    """These three run between the script's own commands."""
    between = set(arguments[1:]) & {"DEBUG", "RETURN", "ERR"}
    if between and re.search(r"(^|[;&|])\s*(\w+\+?=|\(\()", shown(arguments[0])):
        raise not_followed(state, "a trap that sets a variable")
    return 0


#: Each takes its expanded arguments, any here-document and the state, and gives a status.
BUILTINS: dict[str, Callable[[list[str], str | None, State], int | None]] = {
    **dict.fromkeys(("true", ":", "echo", "cd", "ulimit"), lambda *_: 0),
    **dict.fromkeys(("mapfile", "readarray"), _mapfile),
    "false": lambda *_: 1,
    "unset": _unset,
    "shift": _shift,
    "set": _set_options,
    "read": _read,
    "getopts": _getopts,
    "printf": _printf,
    "let": _let,
    "shopt": _shopt,
    "trap": _trap,
}


def matches(word: str, pattern: str | None, state: State) -> list[State]:
    """The states after testing a word against a pattern: one if that is settled, and otherwise both."""
    text, word = tested(word), word.replace(LOOSE, "")
    if pattern == "*":
        return _settled(True, state)
    if pattern is None:
        return list(state.fork(word))
    if text is not None:
        return _settled(fnmatch.fnmatchcase(text, pattern), state)
    if (word, pattern) in state.facts:
        return _settled(state.facts[word, pattern], state)
    both = state.fork(word)
    if traceable(word):
        for holds, each in zip((True, False), both, strict=True):
            each.facts = {**each.facts, (word, pattern): holds}
        if is_one_unknown(word) and not re.search(r"[*?\[]", pattern):
            both[0].learn(word, pattern)
    return list(both)


def _settled(holds: bool, state: State) -> list[State]:
    state.status = int(not holds)
    return [state]


def negated(states: list[State]) -> list[State]:
    for state in states:
        if state.status is not None and state.jump is None:
            state.status = int(state.status == 0)
    return states


def double_test(raw: list[str], state: State) -> list[State]:
    """One test of `[[ ]]`, with its words as written."""
    if len(raw) == 3 and raw[1] in ("=", "==", "!="):
        states = matches(expansion.value(raw[0], state), expansion.pattern(raw[2], state), state)
        return negated(states) if raw[1] == "!=" else states
    words = [expansion.value(each, state) for each in raw]
    if len(raw) == 3 and raw[1] in _COMPARISONS:
        words[::2] = [arithmetic.evaluate(each, state) for each in words[::2]]
    return _one_test(words, state)


def test(words: list[str], state: State) -> list[State]:
    """`[ ]`, with its words expanded."""
    binary = len(words) == 3 and words[1] not in ("-a", "-o")
    for joint in ("-o", "-a"):
        if joint in words[1:-1] and not binary and "(" not in words:
            at = words.index(joint, 1)
            return [
                after
                for each in test(words[:at], state)
                for after in (
                    [each] if (each.status == 0) == (joint == "-o") else test(words[at + 1 :], each)
                )
            ]
    if words[:1] == ["!"] and len(words) > 1 and not (binary and words[1] in ("=", "==", "!=")):
        inner = test(words[1:], state)
        return inner if [each.status for each in inner] == [2] else negated(inner)
    return _one_test(words, state)


def _one_test(words: list[str], state: State) -> list[State]:
    known = [tested(word) for word in words]
    match known:
        case []:
            return _settled(False, state)
        case [_] | ["-n", _]:
            return negated(matches(words[-1], "", state))
        case ["-z", _]:
            return matches(words[1], "", state)
        case ["-v", str(name)] if name.isidentifier() and LOOSE not in "".join(state.get(name).values()):
            return _settled(0 in state.get(name).items, state)
        case [left, "=" | "==" | "!=" as sign, right]:
            word, other = (words[2], left) if right is None else (words[0], right)
            states = matches(word, None if other is None else re.sub(r"([*?\[])", r"[\1]", other), state)
            return negated(states) if sign == "!=" else states
        case [str(left), str(sign), str(right)] if sign in _COMPARISONS:
            if all(re.fullmatch(r"\s*[-+]?\d+\s*", each) for each in (left, right)):
                return _settled(getattr(operator, sign[1:])(int(left), int(right)), state)
        case [str(left), str(right)] if (
            not left.startswith("-") or left in _COMPARISONS or right in _COMPARISONS
        ):
            pass
        case _:
            return list(state.fork("".join(words)))
    state.status = 2  # a malformed test, as when an empty variable was not quoted
    return [state]
