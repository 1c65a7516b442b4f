"""OpenRLHF's options, read with their defaults and choices from the installed version."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rl4llm.errors import UsageError, number
from rl4llm.losses.target import Key
from rl4llm.trainers import command_line
from rl4llm.trainers.config_values import check_choice, coerce, show
from rl4llm.trainers.dotted import Options, from_file, gather
from rl4llm.trainers.openrlhf import keys
from rl4llm.trainers.openrlhf.code import PARSER
from rl4llm.trainers.request import Request

ACTIONS = {action.dest: action for action in reversed(PARSER._actions) if action.dest != "help"}
DEFAULTS = {name: action.default for name, action in ACTIONS.items()}
_USED = {name for name in ACTIONS if re.fullmatch(keys.USED, name)}
_ARITY = {name: action.nargs for name, action in ACTIONS.items() if isinstance(action.nargs, int)}
_PROGRAM = r"^openrlhf\.cli\.train_ppo_ray$|openrlhf/cli/train_ppo_ray\.py$"


def resolve(request: Request) -> Options:
    config, accounted = request.config, []
    if command_line.is_script(config):
        program, words = command_line.launch(str(config), "OpenRLHF", _PROGRAM)
        written = command_line.options(words, _ARITY)
        if not re.search(_PROGRAM, program):
            note = "openrlhf.cli.train_ppo_ray was audited instead"
            accounted.append(Key("program", program, "not covered", note))
    else:
        written = from_file("OpenRLHF", config)
    written |= command_line.options(command_line.pasted(request.overrides), _ARITY)
    read = _USED | {keys.GROUP_SIZE}
    values = dict(DEFAULTS)
    for name, value in gather(
        "OpenRLHF", DEFAULTS, read, _renamed(written), _renamed(request.settings)
    ).items():
        key = keys.ACCOUNTS.key(name, value, DEFAULTS, _USED)
        if name in read and key.use != "not covered":
            values[name] = _typed(ACTIONS[name], value)
            key = replace(key, value=show(name, values[name]))
        accounted.append(key)
    number(keys.TEMPERATURE, values[keys.TEMPERATURE], 0, above=True)
    return Options(values, tuple(accounted))


def _renamed(given: Mapping[str, Any]) -> dict[str, Any]:
    return {keys.ALIASES.get(name.lstrip("-"), name): value for name, value in given.items()}


def _typed(action: argparse.Action, value: Any) -> Any:
    name = action.dest
    kind: Any = bool if action.nargs == 0 else action.type
    if action.choices:
        value = "off" if value is False else value  # YAML reads a bare off as false
        check_choice(name, value, list(action.choices))
        return value
    if action.nargs:
        kind = list[kind]
    value = coerce(name, value, kind | None if action.default is None else kind)
    if isinstance(value, list) and len(value) not in ((1, 2) if action.nargs == "+" else (action.nargs,)):
        raise UsageError(f"{name} takes a low and a high value, such as [0.2,0.28], not {value}")
    return value
