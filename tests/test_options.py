"""Python takes what the command takes."""

import inspect
import math
import re

import numpy as np
import pytest

import rl4llm
from rl4llm.options import COMMANDS, options_of

FUNCTIONS = {"compare": rl4llm.compare, "fixed-point": rl4llm.fixed_point, "train": rl4llm.train}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_a_keyword_that_help_describes(cli, command):
    function = FUNCTIONS[command]
    flags = set(re.findall(r"^\W*--([a-z-]+)", cli(command, "--help").out, re.MULTILINE))
    names = {flag.replace("-", "_") for flag in flags} | set(options_of(command))
    parameters = set(inspect.signature(function).parameters)
    # These say what to do with the result.
    assert names - parameters <= {"help", "json", "out", "set", "per_prompt", "no_kl"}
    described = " ".join(re.findall(r"^    (\w[\w, ]*):", function.__doc__, re.MULTILINE))
    assert parameters <= set(re.findall(r"\w+", described))


def test_text_means_in_python_what_it_means_to_the_command(cli):
    given = {
        "task": "EOS",
        "length": "3",
        "task_seed": "2",
        "targets": "1,0",
        "held_out": "1",
        "group_size": "2,4",
        "staleness": "0,1",
        "groups_per_batch": "inf",
        "temperature": "0.9",
        "kl": "K3_loss",
        "beta": "0.1",
        "set": "eps=0.01",
    }
    flags = [part for name, value in given.items() for part in (f"--{name.replace('_', '-')}", value)]
    rows = rl4llm.compare("dapo", **given).to_dict()["rows"]
    assert rows == cli("compare", "dapo", *flags, "--json").json["rows"]
    task = rl4llm.make_task("eos", length=3, seed=2, targets=[1, 0], held_out=[1])
    native = {"group_size": np.array([2, 4]), "staleness": range(2), "groups_per_batch": math.inf}
    native |= {"temperature": 0.9, "kl": "k3-loss", "beta": 0.1, "settings": {"eps": 0.01}}
    assert rows == rl4llm.compare("dapo", task, **native).to_dict()["rows"]


def test_the_tasks_options_reach_every_function():
    task, short = rl4llm.make_task(length=2, targets=[1]), {"length": 2, "targets": 1}
    assert rl4llm.compare("rloo", **short).rows == rl4llm.compare("rloo", task).rows
    assert rl4llm.fixed_point("rloo", **short).rows == rl4llm.fixed_point("rloo", task).rows
    how = {"steps": 2, "expected": True}
    named = rl4llm.train("rloo", **short, **how, lr="0.1", no_variance=True)
    assert named[0].final("reward") == rl4llm.train("rloo", task, **how, learning_rate=0.1)[0].final("reward")


def test_none_keeps_a_default_but_leaves_out_the_kl_term_of_a_fixed_point():
    assert rl4llm.compare("rloo", None, length=2, group_size=None, at=None).rows[0].group_size == 8
    assert rl4llm.fixed_point("rloo", length=1, kl=None).rows[0].kl is None
    assert rl4llm.fixed_point("rloo", length=1).rows[0].kl == "k1-reward"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lenght": 3}, "did you mean length"),
        ({"steps": 3}, "option of: train"),
        ({"out": "a.tex"}, r"\.save\(path\)"),
        ({"group_size": []}, "from 1 to 256 values"),
        ({"group_size": 2.5}, "whole number"),
        ({"temperature": "0,7"}, "ambiguous"),
        ({"set": "eps=0", "settings": {}}, "twice"),
        ({"task": rl4llm.make_task(length=2), "length": 3}, "fixes its own length"),
    ],
)
def test_a_bad_keyword_names_the_fix(keywords, message):
    with pytest.raises(rl4llm.Rl4llmError, match=message):
        rl4llm.compare("grpo", **keywords)
