"""Following a script to the commands that it would run, on every way that it could take."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rl4llm.errors import UsageError
from rl4llm.trainers.config_values import read_config
from rl4llm.trainers.shell import builtins, expansion
from rl4llm.trainers.shell.builtins import ASSIGNMENT, BUILTINS, DECLARATIONS
from rl4llm.trainers.shell.state import (
    LOOSE,
    NO_WORD,
    Choice,
    State,
    Variable,
    distinct,
    joined,
    shown,
    tested,
)
from rl4llm.trainers.shell.syntax import Node, ShellError, parse

_MOST_STEPS = 30_000
#: Past this many ways through a script, they are taken together, and what differs among them is unknown.
_MOST_WAYS = 32
#: Files that set up an environment, and commands that print one. They are taken to set no option.
_ENVIRONMENT = re.compile(
    r"\bactivate\b|conda|mamba|\.bashrc|\.(bash_)?profile|/etc/profile|set_env\.sh|modules?(cmd|\.sh|/init)|lmod"
    r"|pyenv|ssh-agent|\.cargo/env|\.local/bin/env"
)


@dataclass(frozen=True)
class Command:
    """A program that the script may start, and the tests by which it comes to."""

    words: tuple[str, ...]
    line: int
    choices: frozenset[Choice]


def commands(path: Path, past_errors: bool = False) -> list[Command]:
    """Every command that may run, as if the script were started here with no arguments.

    Args:
        path: the script.
        past_errors: go on after `exit 1` and the like, with which a script asks for its arguments.
    """
    variables = {
        name: Variable({0: text}, frozenset("x")) for name, text in os.environ.items() if name != "IFS"
    }
    reader = _Reader(path.parent, past_errors)
    try:
        reader.run(parse(read_config(path)), [State([variables | {"BASH_SOURCE": Variable({0: str(path)})}])])
    except ShellError as error:
        raise UsageError(f"{path}, {error}") from None
    except (RecursionError, IndexError):
        raise UsageError(
            f"{path}, line {reader.line}: too tangled to read: paste its options after the trainer's name"
        ) from None
    return reader.commands


def _split(states: Iterable[State]) -> tuple[list[State], list[State], list[State]]:
    """Those in which the last command succeeded, those in which it failed, and those that are leaving."""
    sure = [each for state in states for each in (state.fork() if _open(state) else [state])]
    going = [each for each in sure if each.jump is None]
    return (
        [each for each in going if each.status == 0],
        [each for each in going if each.status != 0],
        [each for each in sure if each.jump is not None],
    )


def _open(state: State) -> bool:
    return state.status is None and state.jump is None


def _with_status(states: list[State], status: int | None) -> list[State]:
    for state in states:
        state.status = status
    return states


class _Reader:
    def __init__(self, folder: Path, past_errors: bool) -> None:
        self.folder, self.past_errors = folder, past_errors
        self.commands: list[Command] = []
        self.steps, self.line, self.loops = 0, 1, 0

    def run(self, node: Node, states: list[State]) -> list[State]:
        """The states after a command. They are changed in place."""
        found = [state for state in states if state.jump is not None]
        going = [state for state in states if state.jump is None]
        if node.kind == "list":
            for part in node.parts:
                going = self.run(part, going)
            return found + (going if node.parts else _with_status(going, 0))
        for state in going:
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise RecursionError
            self.line = state.line = node.line
            found += self._one(node, state)
        return self._few(found, node.line)

    def _few(self, states: list[State], line: int) -> list[State]:
        states = distinct(states)
        if len(states) <= _MOST_WAYS:
            return states
        jumps = dict.fromkeys(state.jump for state in states)
        return [joined([each for each in states if each.jump == jump], line) for jump in jumps]

    def _one(self, node: Node, state: State) -> list[State]:
        parts = node.parts
        match node.kind:
            case "simple":
                return self._simple(node, state)
            case "[[":
                return builtins.double_test(node.words, state)
            case "((":
                number = expansion.calculated(node.words[0], state)
                state.status = builtins.status_of(number)
                return [state] if state.status is not None else list(state.fork(number))
            case "!":
                return builtins.negated(self.run(parts[0], [state]))
            case "&&" | "||":
                held, failed, left = _split(self.run(parts[0], [state]))
                on, off = (held, failed) if node.kind == "&&" else (failed, held)
                return self.run(parts[1], on) + off + left
            case "if":
                held, failed, left = _split(self.run(parts[0], [state]))
                return self.run(parts[1], held) + self.run(parts[2], failed) + left
            case "subshell" | "pipeline":
                statuses = {self._apart(part, state.copy()) for part in parts}
                # Whether an earlier part's failure counts depends on `pipefail`.
                return _with_status([state], statuses.pop() if len(statuses) == 1 else None)
            case "function":
                state.functions = {**state.functions, node.words[0]: parts[0]}
                return _with_status([state], 0)
            case "case":
                return self._case(node, state)
            case "for":
                return self._for(node, state)
        return self._while(node.line, *(partial(self.run, part) for part in parts), state=state)

    def _apart(self, node: Node, state: State) -> int | None:
        """Run a command in a shell of its own, and give its status."""
        loops, self.loops = self.loops, 0
        statuses = {each.status for each in self.run(node, [state])}
        self.loops = loops
        return statuses.pop() if len(statuses) == 1 else None

    def _case(self, node: Node, state: State) -> list[State]:
        subject = expansion.value(node.words[0], state)
        open_, falling, done = _with_status([state], 0), [], []
        for branch in node.parts:
            for raw in branch.words:
                for each in open_:
                    each.line = node.line
                tried = [
                    x for each in open_ for x in builtins.matches(subject, expansion.pattern(raw, each), each)
                ]
                held, open_, _ = _split(tried)
                falling += held
            after, falling = self.run(branch.parts[0], falling), []
            done += [each for each in after if each.jump is not None or branch.kind == ";;"]
            going = [each for each in after if each.jump is None]
            if branch.kind != ";;":
                (falling if branch.kind == ";&" else open_).extend(going)
        return done + falling + _with_status(open_, 0)

    def _for(self, node: Node, state: State) -> list[State]:
        name, body, items = node.words[0], partial(self.run, node.parts[0]), []
        for raw in node.words[1:]:
            files = re.search(r"[*?]", re.sub(r"\$\{.*?\}|\$[*?]|\".*?\"|'.*?'|\\.", "", raw))
            items += [LOOSE + state.unknown(raw)] if files else expansion.words(raw, state)
        states, done = _with_status([state], 0), []
        for item in items:
            if LOOSE not in item:
                for each in states:
                    each.set(name, item)
                states, left = self._round(body, states)
                done += left
                continue

            def another(states: list[State], item: str = item) -> list[State]:
                both = [each for state in states for each in state.fork(item)]
                for each in both[::2]:
                    each.set(name, each.derived(name, item))
                return both

            # Leaving this item's rounds early cannot be told from finishing them, so both are kept.
            states = [x for each in states for x in self._while(node.line, another, body, list, state=each)]
            done += [each.copy() for each in states if item is not items[-1]]
        return states + done

    def _round(
        self, body: Callable[[list[State]], list[State]], states: list[State]
    ) -> tuple[list[State], list[State]]:
        """One round of a loop: the states that go on to the next, and those that leave it."""
        self.loops += 1
        going: list[State] = []
        left: list[State] = []
        for state in body(states):
            kind, depth = state.jump or ("continue", 1)
            if kind in ("break", "continue"):
                state.jump = (kind, depth - 1) if depth > 1 else None
            (going if (kind, depth) == ("continue", 1) else left).append(state)
        self.loops -= 1
        return going, left

    def _while(
        self,
        line: int,
        test: Callable[[list[State]], list[State]],
        body: Callable[[list[State]], list[State]],
        between: Callable[[list[State]], list[State]],
        *,
        state: State,
    ) -> list[State]:
        """Where only a run would tell how many rounds there are, what the rounds change becomes unknown."""
        states, done, unsettled = [state], [], 0
        status: int | None = 0
        while states:
            head = joined(states, line) if unsettled > 2 else None
            held, failed, left = _split(test(states if head is None else [head.copy()]))
            states, broke = self._round(body, held)
            done += _with_status(failed, status) + left + broke
            statuses = {each.status for each in states}
            status = statuses.pop() if len(statuses) == 1 else None
            unsettled += bool(failed or broke or unsettled)
            states = between(states)
            if head is not None and states:
                states = [joined([head, *states], line)]
                if states[0] == head:
                    break
        return done

    def _simple(self, node: Node, state: State) -> list[State]:
        count = next(
            (at for at, word in enumerate(node.words) if not ASSIGNMENT.fullmatch(word)), len(node.words)
        )
        before, raw = node.words[:count], node.words[count:]
        while raw[:1] in (["builtin"], ["command"]) and len(raw) > 1 and not raw[1].startswith("-"):
            raw = raw[1:]
        if raw and raw[0] in DECLARATIONS:
            builtins.declare(raw[0], raw[1:], state)
            return [state]
        kept = [field for each in raw for field in expansion.fields(each, state)]
        words = [field for field in kept if not field.startswith(NO_WORD)]
        if not words:
            for each in before:
                builtins.assignment(each, state)()
            runs = re.search(r"\$\((?!\()|`", "".join(node.words))
            return _with_status([state], None if runs else 0)
        stdin = None if node.stdin is None else expansion.value(node.stdin, state)
        # What is set before a command holds for that command alone. Its flag t says so.
        if before:
            state.scopes.append({})
        for each in before:
            name, set_it = re.split(r"\W", each)[0], builtins.assignment(each, state)
            state.scopes[-1][name] = Variable(state.get(name).items, frozenset("xt"))
            set_it()
        states = self._call(words, kept, stdin, state)
        for after in states if before else ():
            after.scopes.pop()
        return states

    def _call(self, words: list[str], kept: list[str], stdin: str | None, state: State) -> list[State]:
        name, *arguments = words
        if name in state.functions:
            return self._function(state.functions[name], arguments, state)
        if name in DECLARATIONS:
            raise builtins.not_followed(state, f"{name} from a variable")
        if name in ("[", "test"):
            return builtins.test(arguments if name == "test" else arguments[:-1], state)
        if name in BUILTINS:
            return _with_status([state], BUILTINS[name](arguments, stdin, state))
        if name in ("break", "continue", "return", "exit"):
            return [self._jump(name, tested(arguments[0]) if arguments else "", state)]
        if name in ("source", ".") and arguments:
            return self._source(arguments, state)
        if name == "eval":
            return self._eval(" ".join(arguments), state)
        if not self._script(words, stdin, state):
            self.commands.append(Command(tuple(kept), state.line, state.choices))
        if name == "exec" and arguments:
            state.jump = ("exit", 0)
        return _with_status([state], None)

    def _function(self, body: Node, arguments: list[str], state: State) -> list[State]:
        outer, state.arguments = state.arguments, tuple(arguments)
        loops, self.loops = self.loops, 0
        state.scopes.append({})
        states, self.loops = self.run(body, [state]), loops
        for each in states:
            each.scopes.pop()
            each.arguments, each.jump = outer, None if each.jump == ("return", 0) else each.jump
        return states

    def _jump(self, name: str, number: str | None, state: State) -> State:
        if name in ("break", "continue"):
            if number is None or not re.fullmatch(r"[1-9]\d*|", number):
                raise builtins.not_followed(state, f"{name} with this count")
            state.status, state.jump = 0, (name, min(int(number or 1), self.loops)) if self.loops else None
            return state
        if number != "":
            state.status = int(number) % 256 if number and number.isdecimal() else None
        # An exit that only some ways come to is a real test of the machine, and no plea for arguments.
        if not (name == "exit" and self.past_errors and state.status != 0 and not state.choices):
            state.jump = (name, 0)
        return state

    def _eval(self, text: str, state: State) -> list[State]:
        if tested(text) is not None:
            return self._elsewhere(text, "eval", state)
        if _ENVIRONMENT.search(shown(text)):
            return _with_status([state], None)
        if re.match(r"\s*(\w+=\S*\s+)*[\w./-]+\s", text) and not re.match(r"\s*(export|declare)\s", text):
            return self._elsewhere(text, "eval", state)
        state.forget(f"eval {text}")
        return _with_status([state], None)

    def _source(self, arguments: list[str], state: State) -> list[State]:
        name, *rest = arguments
        if _ENVIRONMENT.search(shown(name)):
            return _with_status([state], 0)
        if (file := self._file(name)) is None:
            state.forget(f"source {name}")
            return _with_status([state], None)
        outer, state.arguments = state.arguments, tuple(rest) or state.arguments
        states = self._elsewhere(read_config(file), file.name, state)
        for each in states:
            each.arguments = outer if rest else each.arguments
            each.jump = None if each.jump == ("return", 0) else each.jump
        return states

    def _file(self, word: str) -> Path | None:
        """A folder that is not known, such as `$(dirname "$0")`, is taken to be the script's own."""
        name = tested(word)
        if name is None:
            tail = re.search(r"(/[\w.+-]+)+$", word)
            places = [self.folder / tail[0][1:]] if tail else []
        else:
            places = [Path(os.path.expanduser(name)), self.folder / name, self.folder / Path(name).name]
        return next(filter(os.path.isfile, places), None)

    def _elsewhere(self, text: str, where: str, state: State) -> list[State]:
        """Run text that is not the script's own, all as of the line that asks for it."""
        try:
            node = parse(text)
        except ShellError as error:
            raise ShellError(state.line, f"in {where}, {error}") from None
        waiting = [node]
        while waiting:
            waiting[-1].line = state.line
            waiting += waiting.pop().parts
        return self.run(node, [state])

    def _script(self, words: list[str], stdin: str | None, state: State) -> bool:
        """Follow a command that starts another shell, which sees only the variables that are exported."""
        shell = next((at for at, word in enumerate(words) if Path(word).name in ("bash", "sh")), None)
        rest = words if shell is None else words[shell + 1 :]
        flags = ""
        while shell is not None and rest and re.fullmatch(r"-+\w+", rest[0]):
            flags, rest = flags + rest[0] * (rest[0][1] != "-"), rest[1:]
        if "c" in flags and rest:
            text, where, arguments = rest[0], "bash -c", rest[2:]
        elif rest and shown(rest[0]).endswith(".sh") and (file := self._file(rest[0])):
            text, where, arguments = read_config(file), file.name, rest[1:]
        elif shell is not None and not rest and stdin is not None:
            text, where, arguments = stdin, "the here-document", []
        else:
            return False
        visible = {name: variable for scope in state.scopes for name, variable in scope.items()}
        exported = {
            name: each for name, each in visible.items() if "x" in each.flags or name == "BASH_SOURCE"
        }
        for found in filter(None, map(ASSIGNMENT.fullmatch, words[: shell or 0])):  # as after `env`
            exported[found[1]] = Variable({0: found[4]}, frozenset("x"))
        inner = state.copy()
        inner.scopes, inner.arguments, inner.exports_all = [exported], tuple(arguments), False
        loops, self.loops = self.loops, 0
        self._elsewhere(text, where, inner)
        self.loops = loops
        return True
