"""Following a script's assignments, branches and functions to the commands that it would run."""

from __future__ import annotations

import operator
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import read_text
from rl4llm.trainers.shell import expansion
from rl4llm.trainers.shell.tokens import ShellError, Token, tokens

Runs = bool | None
"""Whether a part of the script runs, or succeeds. None if only running it would tell."""

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.S)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_MOST_STEPS = 100_000


@dataclass(frozen=True)
class Command:
    words: list[str]
    line: int


def commands(text: str, path: Path) -> list[Command]:
    """Every command that may run, expanded as if the script were started here with no arguments."""
    variables = {name: [value] for name, value in os.environ.items()}
    script = _Script(variables | {"@": []}, path.parent)
    try:
        script.read(tokens(text), True)
    except ShellError as error:
        raise UsageError(f"{path}, {error}") from None
    except (RecursionError, IndexError):
        raise UsageError(
            f"{path} is too tangled to read: paste its options after the trainer's name"
        ) from None
    return script.commands


def _both(first: Runs, second: Runs) -> Runs:
    return False if False in (first, second) else first and second


def _opposite(runs: Runs) -> Runs:
    return None if runs is None else not runs


class _Script:
    def __init__(self, variables: expansion.Variables, folder: Path) -> None:
        self.variables, self.folder = variables, folder
        self.commands: list[Command] = []
        self.functions: dict[str, list[Token]] = {}
        self.ahead: list[Token] = []
        """The tokens still to read, last first."""
        self.steps, self.exited = 0, False

    def read(self, body: list[Token], runs: Runs) -> None:
        outer, self.ahead = self.ahead, body[::-1]
        self._block(runs)
        self.ahead = outer

    def _take(self, *texts: str) -> bool:
        found = bool(self.ahead) and self.ahead[-1].text in texts
        if found:
            self.ahead.pop()
        return found

    def _skip_breaks(self) -> None:
        while self._take("\n", ";", "&"):
            pass

    def _block(self, runs: Runs, *until: str) -> Runs:
        """Read up to one of these words, and say whether the last command succeeds."""
        status: Runs = True
        self._skip_breaks()
        while self.ahead and self.ahead[-1].text not in until:
            status = self._statement(runs)
            while self.ahead and (joint := self.ahead[-1].text) in ("&&", "||", "|", "|&"):
                self.ahead.pop()
                self._skip_breaks()
                if joint == "||":
                    failed = _opposite(status)
                    status = _opposite(_both(failed, _opposite(self._statement(_both(runs, failed)))))
                else:
                    status = _both(status, self._statement(_both(runs, status) if joint == "&&" else runs))
            self._skip_breaks()
        return status

    def _statement(self, runs: Runs) -> Runs:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise RecursionError
        if self._take("!"):
            return _opposite(self._statement(runs))
        if self._take("if"):
            self._if(runs)
        elif self._take("case"):
            self._case(runs)
        elif self._take("for", "while", "until"):
            self._loop(runs)
        elif self._take("{", "("):
            self._block(runs, "}", ")")
            self._take("}", ")")
        elif self._take("function") or [token.text for token in self.ahead[-3:-1]] == [")", "("]:
            self._function()
        else:
            return self._simple(self._words(), False if self.exited else runs)
        self._words()  # a here-document may follow
        return None

    def _words(self) -> list[Token]:
        found: list[Token] = []
        in_test = False
        while self.ahead and (in_test or self.ahead[-1].kind != "operator"):
            found.append(self.ahead.pop())
            in_test = found[0].text == "[[" and found[-1].text != "]]"
        return found

    def _if(self, runs: Runs) -> None:
        holds = self._block(runs, "then")
        self._take("then")
        self._block(_both(runs, holds), "elif", "else", "fi")
        otherwise = _both(runs, _opposite(holds))
        if self._take("elif"):
            return self._if(otherwise)
        if self._take("else"):
            self._block(otherwise, "fi")
        self._take("fi")

    def _case(self, runs: Runs) -> None:
        subject = expansion.tested(expansion.value(self.ahead.pop().text, self.variables))
        self._take("in")
        self._skip_breaks()
        while not self._take("esac"):
            patterns = []
            while not self._take(")"):
                patterns.append(expansion.value(self.ahead.pop().text, self.variables))
            holds = None if subject is None else any(fnmatchcase(subject, each) for each in patterns)
            self._block(_both(runs, holds), ";;", "esac")
            runs = _both(runs, _opposite(holds))
            self._take(";;")
            self._skip_breaks()

    def _loop(self, runs: Runs) -> None:
        """The body is read once. A variable that takes several values is unknown."""
        head = [token.text for token in self.ahead[:-3:-1]]
        if head[1] == "in":
            items = [
                word for token in self._words()[2:] for word in expansion.words(token.text, self.variables)
            ]
            self._assign(head[0], items, _both(runs, True if len(items) == 1 else None))
            runs = runs if len(items) == 1 else _both(runs, None)
        else:
            runs = _both(runs, None)
        self._block(False, "do")
        self._take("do")
        self._block(runs, "done")
        self._take("done")

    def _function(self) -> None:
        name = self.ahead.pop().text
        while self._take("(", ")", "\n"):
            pass
        rest = self.ahead[::-1]
        self._statement(False)
        self.functions[name] = rest[: len(rest) - len(self.ahead)]

    def _simple(self, written: list[Token], runs: Runs) -> Runs:
        if not written and self.ahead and self.ahead[-1].text in (")", ";;"):
            raise ShellError(self.ahead[-1].line, f"unexpected {self.ahead[-1].text}: quote it")
        if runs is False or not written:
            return None
        raw = [token.text for token in written if token.kind == "word"]
        if raw and (raw[0] in _DECLARATIONS or all(map(_ASSIGNMENT.fullmatch, raw))):
            for assignment in filter(None, map(_ASSIGNMENT.fullmatch, raw)):
                self._assignment(*assignment.groups(), runs=runs)
            return True
        words = [word for text in raw for word in expansion.words(text, self.variables)]
        if raw[:1] == ["[["]:  # where nothing is split
            words = [expansion.value(token.text, self.variables) for token in written]
        documents = [
            expansion.value(token.text, self.variables) for token in written if token.kind == "input"
        ]
        return self._run(words, documents, written[0].line, runs) if words else None

    def _run(self, words: list[str], documents: list[str], line: int, runs: Runs) -> Runs:
        name, *arguments = words
        if name in ("[", "[[", "test"):
            return _test(arguments if name == "test" else arguments[:-1])
        shell = next((at for at, word in enumerate(words) if Path(word).name in ("bash", "sh")), len(words))
        if name == "read" and arguments:
            self._assign(arguments[-1], documents[:1], runs if documents and "-d" in arguments else None)
        elif name == "unset":
            for variable in arguments:
                self._assign(variable, [], runs)
        elif name == "exit":
            self.exited = self.exited or bool(runs and arguments in ([], ["0"]))
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], runs)
        elif name == "eval":
            self.read(tokens(" ".join(arguments), line), runs)
        elif re.fullmatch(r"-\w*c", "".join(words[shell + 1 : shell + 2])):
            self.read(tokens("".join(words[shell + 2 : shell + 3]), line), runs)
        elif name in self.functions:
            outer, self.variables["@"] = self.variables["@"], arguments
            self.read(self.functions[name], runs)
            self.variables["@"] = outer
        elif name not in ("echo", "printf"):
            self.commands.append(Command(words, line))
        return {"true": True, ":": True, "false": False}.get(name, True if name in ("cd", "set") else None)

    def _source(self, name: str, runs: Runs) -> None:
        for file in (Path(name), self.folder / Path(name).name):
            if os.path.isfile(file):
                return self.read(tokens(read_text(file)), runs)

    def _assignment(self, name: str, adds: str, raw: str, *, runs: Runs) -> None:
        before = self.variables.get(name, []) if adds else []
        if not raw.startswith("("):
            return self._assign(name, ["".join(before[:1]) + expansion.value(raw, self.variables)], runs)
        written = [token.text for token in tokens(raw[1:-1]) if token.kind == "word"]
        items = [word for text in written for word in expansion.words(text, self.variables)]
        if adds and runs is None:
            items, runs = [expansion.unknown(item) for item in items], True
        self._assign(name, before + items, runs)

    def _assign(self, name: str, items: list[str], runs: Runs) -> None:
        if len(items) > _MOST_STEPS:
            raise RecursionError
        if runs:
            self.variables[name] = items
        elif runs is None and (not items or self.variables.get(name) != items):
            self.variables[name] = [expansion.unknown(f"${name}")]


def _test(arguments: list[str]) -> Runs:
    """`[ ... ]`, where it compares words or whole numbers."""
    for joints, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        if at := next((at for at, word in enumerate(arguments) if word in joints), None):
            sides = _test(arguments[:at]), _test(arguments[at + 1 :])
            return None if None in sides else combine(sides)
    match [expansion.tested(word) for word in arguments]:
        case ["!", *_]:
            return _opposite(_test(arguments[1:]))
        case ["-n", str(word)] | [str(word)]:
            return bool(word)
        case ["-z", str(word)]:
            return not word
        case [str(left), "=" | "==" | "!=" as sign, str(right)]:
            return fnmatchcase(left, right) == (sign != "!=")
        case [str(left), "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as sign, str(right)] if (
            left.isdecimal() and right.isdecimal()
        ):
            return bool(getattr(operator, sign[1:])(int(left), int(right)))
    return None
