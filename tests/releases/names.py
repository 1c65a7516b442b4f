"""Prints, as JSON, every public name with its parameters, and every command's flags.

`names.json` is what it printed under the second release, commit 360e764, and is never rewritten.
"""

import contextlib
import importlib
import inspect
import io
import json
import re

from rl4llm.cli.main import run

MODULES = (
    *("", ".metrics", ".kl_penalties", ".toy_language", ".variants", ".methods", ".files.runs", ".lab"),
    *(".audit", ".audit.testing", ".diagnose", ".probe", ".sweep", ".experiments", ".errors"),
)
COMMANDS = (
    "compare",
    "list",
    "fixed-point",
    "train",
    "lab",
    "audit",
    "plot",
    "experiment",
    "sweep",
    "diagnose",
)


def parameters(function):
    """Each one's place if it can be given by position, and otherwise None."""
    named = [
        each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD
    ]
    return {each.name: None if each.kind == each.KEYWORD_ONLY else at for at, each in enumerate(named)}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run([command, "--help"])
    return dict.fromkeys(re.findall(r"--[a-z][a-z-]+", out.getvalue()))


def names():
    modules = {name: importlib.import_module(f"rl4llm{name}") for name in MODULES}
    return {
        f"rl4llm{prefix}.{name}": parameters(each)
        if inspect.isfunction(each := getattr(module, name))
        else {}
        for prefix, module in modules.items()
        for name in module.__all__
    }


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": {command: flags(command) for command in COMMANDS}}))
