"""Parsing shell text into commands. Words keep their quotes, which decide what expands."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECTION = re.compile(r"(?:\d*|&)(<<<|<<-?|>>|>&|<&|<>|>\||>|<)(?!\()[ \t]*")
_OPERATOR = re.compile(r";;&?|;&|&&|\|\||\|&|[;&|()\n]")
_RESERVED = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\])(?=[\s;&|()<>]|\\\n|\Z)")
_ARRAY = re.compile(r"\w+\+?=\(")
_FUNCTION = re.compile(r"function[ \t]+([^\s(){};]+)(?:[ \t]*\([ \t]*\))?|([\w.:-]+)[ \t]*\([ \t]*\)")
_CLOSING = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}
_CASE_ENDS = (";;", ";&", ";;&")


class ShellError(Exception):
    """Text that the shell would not accept, or that is not followed."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(eq=False)
class Node:
    """A command, of one of these kinds.

    | kind | words | parts |
    |---|---|---|
    | simple, `[[`, `((` | its own | |
    | list, pipeline, `&&`, `||`, `!`, subshell | | the commands |
    | if | | test, then, else |
    | while | | test, body, and what runs between rounds |
    | for | the variable, then the items | body |
    | case | the subject | one node for each branch, whose kind is its ending and whose words are patterns |
    | function | its name | body |

    `stdin` is a here-document or here-string, as one word, or `ELSEWHERE` for a file.
    """

    kind: str
    line: int
    words: list[str] = field(default_factory=list)
    parts: list[Node] = field(default_factory=list)
    stdin: str | None = None


ELSEWHERE = "$(< a file)"


def parse(text: str, first_line: int = 1) -> Node:
    parser = _Parser(text, 0, first_line)
    script = parser.commands()
    if parser.at < len(text):
        raise parser.unexpected()
    return script


def words_in(text: str) -> list[str]:
    """The words between an array's brackets."""
    parser, found = _Parser(text, 0, 1), []
    while parser.skip_lines() < len(text):
        found.append(parser.word())
    return found


class _Parser:
    def __init__(self, text: str, at: int, first_line: int) -> None:
        self.text, self.at = text, at
        self._counted, self._line = at, first_line
        self._documents: list[tuple[Node, str, bool]] = []
        """Here-documents that start at the next line: the command, the ending, and whether tabs go."""

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def peek(self) -> str:
        """The operator or reserved word that comes next, or "" for anything else."""
        self.at = _BLANK.match(self.text, self.at).end()  # type: ignore[union-attr]
        if _REDIRECTION.match(self.text, self.at):
            return ""
        found = _OPERATOR.match(self.text, self.at) or _RESERVED.match(self.text, self.at)
        return found[0] if found else ""

    def take(self, *texts: str) -> str:
        found = self.peek()
        if found not in texts:
            return ""
        self.at += len(found)
        while found == "\n" and self._documents:
            self._read_document(*self._documents.pop(0))
        return found

    def expect(self, text: str, opened: int) -> None:
        if not self.take(text):
            raise ShellError(opened, f"what opens here has no {text}")

    def unexpected(self) -> ShellError:
        what = self.peek().strip() or self.text[self.at : self.at + 20].partition("\n")[0] or "end of line"
        return ShellError(self.line, f"unexpected {what}: quote it")

    def skip_lines(self) -> int:
        while self.take("\n"):
            pass
        return self.at

    def commands(self, *until: str) -> Node:
        block = Node("list", self.line)
        while self.skip_lines() < len(self.text) and self.peek() not in (*until, ")"):
            command = self._and_or()
            if self.take(";", "&") == "&":
                command = Node("list", command.line, parts=[_around("subshell", command), _nothing(command)])
            block.parts.append(command)
        return block

    def _and_or(self) -> Node:
        command = self._pipeline()
        while joint := self.take("&&", "||"):
            self.skip_lines()
            command = Node(joint, command.line, parts=[command, self._pipeline()])
        return command

    def _pipeline(self) -> Node:
        if self.take("!"):
            return _around("!", self._pipeline())
        self.take("time")
        parts = [self._command()]
        while self.take("|", "|&"):
            self.skip_lines()
            parts.append(self._command())
        return parts[0] if len(parts) == 1 else Node("pipeline", parts[0].line, parts=parts)

    def _command(self) -> Node:
        opening, line = self.peek(), self.line
        if (end := arithmetic_end(self.text, self.at)) is not None:
            command, self.at = Node("((", line, [self.text[self.at + 2 : end - 2]]), end
        elif function := _FUNCTION.match(self.text, self.at):
            self.at = function.end()
            self.skip_lines()
            return Node("function", line, [function[1] or function[2]], [self._command()])
        elif self.take("(", "{", "if", "while", "until", "for", "case", "[["):
            command = self._compound(opening, line)
        elif opening in ("select", "coproc"):
            raise ShellError(line, f"{opening} is not followed: paste the options after the trainer's name")
        elif opening in ("then", "else", "elif", "fi", "do", "done", "esac", "}"):
            raise self.unexpected()
        else:
            return self._simple(line)
        while self._redirection(command):
            pass
        return command

    def _compound(self, opening: str, line: int) -> Node:
        match opening:
            case "(":
                return _around("subshell", self._closed_by(")", line))
            case "{":
                return self._closed_by("}", line)
            case "if":
                return self._if(line)
            case "while" | "until":
                test = self.commands("do")
                test = test if opening == "while" else _around("!", test)
                return Node("while", line, parts=[test, self._body(line), _nothing(test)])
            case "for":
                return self._for(line)
            case "case":
                return self._case(line)
        test = self._condition(0)
        self.expect("]]", line)
        return test

    def _closed_by(self, ending: str, line: int) -> Node:
        block = self.commands(ending)
        self.expect(ending, line)
        return block

    def _body(self, line: int) -> Node:
        self.take(";")
        self.skip_lines()
        self.expect("do", line)
        return self._closed_by("done", line)

    def _if(self, line: int) -> Node:
        test, then = self._closed_by("then", line), self.commands("elif", "else", "fi")
        if self.take("elif"):
            return Node("if", line, parts=[test, then, self._if(self.line)])
        self.take("else")
        return Node("if", line, parts=[test, then, self._closed_by("fi", line)])

    def _for(self, line: int) -> Node:
        self.peek()
        if (end := arithmetic_end(self.text, self.at)) is not None:
            clauses, self.at = self.text[self.at + 2 : end - 2].split(";"), end
            if len(clauses) != 3:
                raise ShellError(line, "for (( )) takes three expressions")
            start, test, step = (Node("((", line, [clause.strip() or "1"]) for clause in clauses)
            return Node(
                "list", line, parts=[start, Node("while", line, parts=[test, self._body(line), step])]
            )
        words = [self.word()]
        self.skip_lines()
        words += self._words() if self.take("in") else ['"$@"']
        return Node("for", line, words, [self._body(line)])

    def _case(self, line: int) -> Node:
        command = Node("case", line, [self.word()])
        self.skip_lines()
        self.expect("in", line)
        while self.skip_lines() < len(self.text) and self.peek() != "esac":
            self.take("(")
            patterns = [self.word()]
            while self.take("|"):
                patterns.append(self.word())
            self.expect(")", line)
            body = self.commands(*_CASE_ENDS, "esac")
            command.parts.append(Node(self.take(*_CASE_ENDS) or ";;", line, patterns, [body]))
        self.expect("esac", line)
        return command

    def _condition(self, level: int) -> Node:
        """The inside of `[[ ]]`, as single tests joined as commands are."""
        self.skip_lines()
        if level < 2:
            joint, test = ("||", "&&")[level], self._condition(level + 1)
            while self.skip_lines() and self.take(joint):
                test = Node(joint, test.line, parts=[test, self._condition(level + 1)])
            return test
        if self.take("!"):
            return _around("!", self._condition(level))
        if self.take("("):
            test = self._condition(0)
            self.expect(")", test.line)
            return test
        test = Node("[[", self.line)
        while self.peek() not in ("]]", "&&", "||", ")", "\n"):
            if self.text.startswith(("<", ">"), self.at):
                test.words.append(self.text[self.at])
                self.at += 1
            else:
                test.words.append(self.word(ends=" \t\n" if test.words[-1:] == ["=~"] else " \t\n;&|()<>"))
        return test

    def _simple(self, line: int) -> Node:
        command, start = Node("simple", line), self.at
        while True:
            command.words += self._words()
            if not self._redirection(command):
                break
        if self.at == start:
            raise self.unexpected()
        return command

    def _words(self) -> list[str]:
        found = []
        while not _OPERATOR.match(self.peek()) and self.at < len(self.text):
            if _REDIRECTION.match(self.text, self.at):
                break
            found.append(self.word())
        return found

    def word(self, ends: str = " \t\n;&|()<>") -> str:
        self.peek()
        text, start, line = self.text, self.at, self.line
        if array := _ARRAY.match(text, start):
            self.at = array.end()
            while self.skip_lines() < len(text) and self.peek() != ")":
                self.word()
            self.expect(")", line)
            return text[start : self.at]
        try:
            while self.at < len(text):
                if text[self.at] in "<>?*+@!" and text.startswith("(", self.at + 1):
                    self.at = _closing(text, self.at + 1)
                elif text[self.at] in ends:
                    break
                else:
                    self.at = piece_end(text, self.at)
        except (IndexError, ShellError):
            raise ShellError(line, "a quote or bracket that opens here is never closed") from None
        if self.at == start:
            raise self.unexpected()
        return text[start : self.at].removesuffix("\\\n")

    def _redirection(self, command: Node) -> bool:
        self.peek()
        if not (found := _REDIRECTION.match(self.text, self.at)):
            return False
        self.at = found.end()
        target = self.word()
        if found[1] in ("<<", "<<-"):
            self._documents.append((command, target, found[1] == "<<-"))
        elif found[1].startswith("<"):
            command.stdin = target + "'\n'" if found[1] == "<<<" else ELSEWHERE
        return True

    def _read_document(self, command: Node, ending: str, strips_tabs: bool) -> None:
        name = re.sub(r"['\"\\]", "", ending)
        end = re.compile(rf"^\s*{re.escape(name)}[ \t]*$\n?|\Z", re.M).search(self.text, self.at)
        assert end is not None
        body, self.at = self.text[self.at : end.start()], end.end()
        body = re.sub(r"(?m)^\t+", "", body) if strips_tabs else body
        if name == ending:
            command.stdin = '"' + re.sub(r'\\.|"', _escaped, body, flags=re.S) + '"'
        else:
            command.stdin = "'" + body.replace("'", "'\\''") + "'"


def _escaped(found: re.Match[str]) -> str:
    """A here-document's quote, or backslash and quote, as it is written between double quotes."""
    return {'"': '\\"', '\\"': '\\\\\\"'}.get(found[0], found[0])


def _around(kind: str, command: Node) -> Node:
    return Node(kind, command.line, parts=[command])


def _nothing(beside: Node) -> Node:
    return Node("list", beside.line)


def arithmetic_end(text: str, at: int) -> int | None:
    """Past the `((...))` at `at`. None if there is none, as in `((a); b)`."""
    if not text.startswith("((", at):
        return None
    try:
        inner = _closing(text, at + 1)
    except IndexError:
        return None
    return inner + 1 if text.startswith(")", inner) else None


def piece_end(text: str, at: int, quoted: bool = False) -> int:
    """Past the character, escape, quotation or bracketed substitution that starts at `at`."""
    if text[at] == "\\":
        return min(at + 2, len(text))
    if text.startswith("$(", at):
        if (end := arithmetic_end(text, at + 1)) is not None:
            return end
        inner = _Parser(text, at + 2, 1)
        inner._closed_by(")", 1)
        return inner.at
    if text.startswith("${", at):
        return _closing(text, at + 1)
    if text.startswith("$'", at) and not quoted:
        return _closing(text, at + 1, escapes=True)
    if text[at] == "`" or (text[at] in "'\"" and not quoted):
        return _closing(text, at, escapes=text[at] == "`")
    return at + 1


def _closing(text: str, at: int, escapes: bool = False) -> int:
    """Past the match of the quote or bracket at `at`."""
    opening, at = text[at], at + 1
    while text[at] != _CLOSING[opening]:
        if opening in "'`":
            at += 2 if escapes and text[at] == "\\" else 1
        elif text[at] == opening == "(":
            at = _closing(text, at)
        else:
            at = piece_end(text, at, quoted=opening == '"')
    return at + 1
