import io

from rl4llm.cli.display import Display
from rl4llm.plumbing import progress
from rl4llm.plumbing.progress import working


class Terminal(io.StringIO):
    def isatty(self):
        return True


def age(seconds):
    for work in progress.under_way():
        work.started -= seconds


def test_plain_lines_start_after_two_seconds_and_are_sparse():
    display = Display(stream := io.StringIO())
    with working("outer", 4) as advance, working("in\x1bner"):
        display.look()
        assert not stream.getvalue()
        advance()
        age(10)
        display.look()
        display.look()
    assert stream.getvalue() == "outer: 25%, about 30 s left > inner\n"
    assert not progress.under_way()


def test_a_terminal_is_left_clean():
    display = Display(stream := Terminal())
    with working("long", 2) as advance:
        advance(1)
        age(600)
        display.look()
    display.wipe()
    line = "long: 50%, about 10 min left"
    assert stream.getvalue() == f"\r{line}\r\r{' ' * len(line)}\r"
