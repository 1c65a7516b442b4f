"""The one spelling of a name with options, such as `grpo(ddof=0, ratio=clip(high=0.28))`."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rl4llm.errors import UsageError, unknown

T = TypeVar("T")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_value(text: str) -> Any:
    """A number, true, false, none or a Python literal if `text` is one; otherwise the text itself."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (int, float, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """`name=value` pairs, as `--set` takes them."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise UsageError(f"cannot read the option {pair.strip()!r}: write it as name=value")
        if name in settings:
            raise UsageError(f"the option {name} is given twice: keep one")
        settings[name] = parse_value(value)
    return settings


def _opening(text: str) -> int:
    """Where the options begin, or -1. A file's path may hold brackets, and an option may name a file."""
    before = text.partition(".py:")[0] if ".py:" in text else ""
    in_an_option = text.endswith(")") and "=" in before and before.count("(") > before.count(")")
    return text.find("(", 0 if in_an_option else len(before))


def name_of(text: str) -> str:
    """A spelling without its options."""
    opening = _opening(text := text.strip())
    return text if opening < 0 or text.endswith(".py") else text[:opening].strip()


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `name(option=value, ...)` into the name and the options. Nested calls stay text."""
    text = text.strip()
    opening = _opening(text)
    if opening < 0:
        return text, {}
    pairs, depth = [""], 0
    for character in text[opening + 1 : -1]:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            pairs.append("")
        else:
            pairs[-1] += character
    if depth or not text.endswith(")"):
        raise UsageError(f"unbalanced brackets in {text!r}: write it as name(option=value)")
    options = parse_settings(pair for pair in pairs if pair.strip())
    return text[:opening].strip(), {name.replace("-", "_"): value for name, value in options.items()}


def canonical(name: str) -> str:
    """Names ignore case, and `_` stands for `-`."""
    return name.lower().replace("_", "-")


def defaults(build: Callable[..., Any]) -> dict[str, Any]:
    """The options that `build` takes, with their default values."""
    return {name: each.default for name, each in inspect.signature(build).parameters.items()}


def call(name: str, build: Callable[..., T], options: Mapping[str, Any], also: Iterable[str] = ()) -> T:
    """`build(**options)`, with a clear error for an option that it does not take."""
    known = defaults(build) if options else {}
    for option in options:
        if option not in known:
            raise unknown(f"option of {name},", option, [*known, *also])
    return build(**options)
