import pytest

from rl4llm.options import COMMANDS, options_of


@pytest.mark.parametrize("command", COMMANDS)
def test_every_declared_option_is_in_its_commands_help(cli, command):
    words = cli(command, "--help").out.split()
    own = [each.flag for each in options_of(command).values()]
    assert [flag for flag in own if flag not in words] == []


def test_train_says_what_kl_term_it_adds_and_how_to_leave_it_out(cli):
    text = " ".join(cli("train", "--help").out.split())
    assert ("k1-reward with beta 0.5" in text, "--kl none" in text) == (True, True)
