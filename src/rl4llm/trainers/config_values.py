"""Reading a trainer's options as people write them: YAML files, loose types, slips of the finger."""

from __future__ import annotations

import difflib
import math
import re
import types
import typing
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from rl4llm.errors import UsageError, unknown
from rl4llm.plumbing.disk import read_text
from rl4llm.plumbing.spelling import parse_value
from rl4llm.plumbing.values import numeric, separated, truth

MAX_CONFIG_CHARACTERS = 1_000_000
_NULLS = ("none", "null", "~", "")
_SECRET = re.compile(r"((hub|hf)_token|api_key|wandb\.key|use_wandb|password|secret|^env)$|env_vars", re.I)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}
_FIXES = {
    r"'\t'": "indent with spaces, not tabs",
    "'`'": "remove the ``` lines around the options",
    "mapping values": "here or just above, check the indent and the space after the colon",
    "expected ':'": "write `key: value`, with a space after the colon",
}


class _Loader(yaml.SafeLoader):
    """Refuses a key given two values, where YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            first = seen.setdefault(key.value, value)
            if yaml.serialize(first) != yaml.serialize(value):
                problem = f"{key.value} was given another value on line {first.start_mark.line + 1}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_config(path: str | Path) -> str:
    # YAML and the shell take a no-break space, as copied from a web page, for part of a word.
    text = read_text(Path(path).expanduser()).replace("\N{NO-BREAK SPACE}", " ")
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise UsageError(f"{path} is over a million characters long: is it a configuration file?")
    return text


def read_yaml(path: str | Path) -> dict[str, Any]:
    text = read_config(path)
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(f"; {fix}" for sign, fix in _FIXES.items() if sign in str(error.problem))
        raise UsageError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{path} holds no options: write one `key: value` on each line")
    return {str(key).strip(): value for key, value in content.items()}


def looks_mistyped(name: str, known: Iterable[str]) -> bool:
    """Whether a file's unknown key is a slip, rather than something that the user's script reads."""
    return bool(difflib.get_close_matches(name.lower().replace("-", "_"), list(known), 1, 0.85))


def same(value: Any, default: Any) -> bool:
    """Whether a value as someone wrote it is this one."""
    try:
        return float(value) == float(default)
    except (TypeError, ValueError):
        return str(value).lower().replace("null", "none") == str(default).lower()


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise unknown(name, str(value), choices)


def show(name: str, value: object) -> str:
    """A value as a report prints it. Reports get shared, so credentials stay out."""
    if _SECRET.search(name):
        return "(hidden)"
    plain = _plain(value)
    text = plain if isinstance(plain, str) else yaml.safe_dump(plain, default_flow_style=True)
    text = " ".join(text.removesuffix("...\n").split())
    return text if len(text) <= 80 else text[:77] + "..."


def _plain(value: object, depth: int = 2) -> object:
    if isinstance(value, dict):
        return {str(k): _inner(str(k), v, depth) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_inner("", item, depth) for item in value]
    return value if value is None or type(value) in (bool, int, float) else str(value)


def _inner(name: str, value: object, depth: int) -> object:
    if _SECRET.search(name) or name == "token":
        return "(hidden)"
    return _plain(value, depth - 1) if depth else "..."


def coerce(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. YAML reads 1e-4 as text, and people quote numbers."""
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if union else (annotation,)
    word = value.strip().lower() if isinstance(value, str) else None
    if type(None) in kinds and (value is None or word in _NULLS):
        return None
    if any(dict in (kind, typing.get_origin(kind)) for kind in kinds):
        return _mapping(name, value)
    sequence = next((kind for kind in kinds if typing.get_origin(kind) in (list, tuple)), None)
    if sequence is not None and not (str in kinds and isinstance(value, str) and "," not in value):
        item = typing.get_args(sequence)[0]
        return [coerce(name, part, item) for part in _items(value)]
    scalars = [kind for kind in _WANTED if kind in kinds]
    return _scalar(name, value, scalars) if scalars else value


def _mapping(name: str, value: Any) -> dict[str, Any]:
    try:
        found = yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        found = None
    if not isinstance(found, dict):
        raise UsageError(f"{name} must be a mapping such as {{key: value}}, not {show(name, value)!r}")
    return {key: parse_value(item) if isinstance(item, str) else item for key, item in found.items()}


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [part.strip("'\"") for part in re.findall(r"[^\s,\[\]()]+", value)]
    return list(value) if isinstance(value, list | tuple) else [value]


def _scalar(name: str, value: Any, kinds: list[type]) -> Any:
    word = str(value).strip().lower()
    if bool in kinds and (said := truth(value)) is not None:
        return said
    if (number := numeric(value)) is not None:
        number = float(number)
        if int in kinds and math.isfinite(number) and number.is_integer():
            return int(number)
        if float in kinds:
            return number
    if str in kinds and not isinstance(value, list | dict):
        # Some options that take a name also take a boolean, as TRL's scale_rewards does.
        return {"true": True, "false": False, "none": "none"}.get(word, str(value).strip())
    hint = " (write decimals with a point, and no thousands separator)" if separated(value) else ""
    wanted = " or ".join(_WANTED[kind] for kind in kinds)
    raise UsageError(f"{name} must be {wanted}, not {show(name, value)!r}{hint}")
