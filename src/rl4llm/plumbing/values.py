"""Values as people type them, in a flag, a grid or a trainer's file: quoted or not, a list or a range."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from rl4llm.errors import UsageError, flag, number, unknown, whole
from rl4llm.plumbing.spelling import canonical, name_of, parse_value

# Takes the key as it was written, and one of its values.
Reader = Callable[[str, Any], Any]
MAX_SEVERAL = 256

_RANGE = re.compile(r"([0-9]{1,18})\s*\.\.\s*([0-9]{1,18})")
_WHOLE_NUMBERS = re.compile(r"(0|[1-9][0-9]*)(\s*,\s*(0|[1-9][0-9]*))+")
_SEPARATED = re.compile(r"[-+−]?[0-9.]+(e[-+]?[0-9]+)?([,'\s]+[-+−]?[0-9.]+(e[-+]?[0-9]+)?)+,?", re.I)
# A file or a module has a dot, a colon or a slash in its name.
_BUILT_IN = re.compile(r"[^.:/\\]*")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def numeric(value: Any) -> int | float | None:
    """The number that a value or its text stands for, if any. NaN and truth values are none."""
    if isinstance(value, str):
        value = parse_value(value.replace("−", "-").replace("∞", "inf"))
    return (
        value if isinstance(value, int | float) and not isinstance(value, bool) and value == value else None
    )


def truth(value: Any) -> bool | None:
    """True or False for true, yes, on and 1 and for their opposites, in any case; otherwise None."""
    return _TRUTHS.get(str(value).strip().lower())


def separated(value: Any) -> bool:
    """Whether it is digits with a comma, an apostrophe or a space among them, as in 0,04 or 2 048."""
    return isinstance(value, str) and bool(_SEPARATED.fullmatch(value.strip()))


def unquoted(key: str, value: Any) -> Any:
    """A number, true or false, if that is what the text says."""
    if not isinstance(value, str):
        return value
    if separated(value):
        raise UsageError(
            f"{key} = {value!r} is ambiguous: write a number with a point and no comma or space, "
            "and several as a list such as [0.1, 0.5]"
        )
    if (found := numeric(value)) is not None:
        return found
    return parsed if isinstance(parsed := parse_value(value), bool) else value.strip()


def integer(low: int, high: float = 2**32 - 1) -> Reader:
    def read(key: str, value: Any) -> int:
        value = unquoted(key, value)
        return whole(key, int(value) if isinstance(value, float) and value.is_integer() else value, low, high)

    return read


def real(low: float = -1e100, high: float = 1e100, *, above: bool = False) -> Reader:
    def read(key: str, value: Any) -> float:
        value = unquoted(key, value)
        too_large = isinstance(value, int) and abs(value) > 1e100
        return number(key, math.inf if too_large else value, low, high, above=above) + 0.0

    return read


def switch(key: str, value: Any) -> bool:
    return flag(key, value if (said := truth(value)) is None else said)


def anything(key: str, value: Any) -> Any:
    """For a value that only its user can check, such as a model."""
    return value


def text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{key} takes a name in quotes, not {value!r}")
    return value.strip()


def spelling(key: str, value: Any) -> str:
    """A built-in name in its one form, with its options as written, or a user's file as it stands."""
    spelled = text(key, value)
    name, bracket, options = spelled.partition("(")
    built_in = _BUILT_IN.fullmatch(name_of(spelled))
    return canonical(name.strip()) + bracket + options if built_in else spelled


def name_or_none(key: str, value: Any) -> str:
    return "none" if value is None or value is False or value == "" else spelling(key, value)


def choice(kind: str, names: Sequence[str]) -> Reader:
    def read(key: str, value: Any) -> str:
        if (name := spelling(key, value)) not in names:
            raise unknown(kind, name, names)
        return name

    return read


def batch_groups(key: str, value: Any) -> int | str:
    """Infinity stays a word, which JSON can hold."""
    return "inf" if unquoted(key, value) == math.inf else integer(1)(key, value)


def prompts(key: str, value: Any) -> str:
    """One whole number per prompt, as the command line has them: 1,2,0,0."""
    if isinstance(value, str):
        value = value.split(",") if value.strip() else []
    return ",".join(str(integer(0)(key, part)) for part in ([] if value is None else listed(value)))


def setting(key: str, value: Any) -> Any:
    value = unquoted(key, value)
    if not isinstance(value, int | float | str) or value != value:
        raise UsageError(f"{key} takes numbers, text, true or false, not {value!r}")
    return value


def listed(value: Any) -> Sequence[Any]:
    """A list, a tuple, a range or an array as its values. Any other value stands for itself."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple | range) else [value]


def several(key: str, value: Any) -> Sequence[Any]:
    """The values of a flag that takes a list: one, a list, or text such as "2,8,64" or "1..8"."""
    if not isinstance(value, str):
        found = listed(value)
    elif _RANGE.fullmatch(value.strip()):
        found = spread(key, value)
    else:
        found = value.strip().strip("[]()").split(",")
    if not 0 < len(found) <= MAX_SEVERAL:
        raise UsageError(f"{key} takes from 1 to {MAX_SEVERAL} values, and was given {len(found):,}")
    return found


def spread(key: str, value: Any) -> Sequence[Any]:
    """The whole numbers that "1..20" or "2,8,64" stands for. Any other value stands for itself."""
    if isinstance(value, str) and (ends := _RANGE.fullmatch(value.strip())):
        if int(ends[1]) > int(ends[2]):
            raise UsageError(f"{key} = {value!r} runs backwards: put the lower number first")
        return range(int(ends[1]), int(ends[2]) + 1)
    if isinstance(value, str) and _WHOLE_NUMBERS.fullmatch(value.strip()):
        if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", value.strip()):
            raise UsageError(
                f"{key} = {value!r} could be one number or several: drop the comma, or write a list"
            )
        return value.split(",")
    return [value]
