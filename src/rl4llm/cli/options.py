"""What several commands share: flags, and the way they speak."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from rl4llm import options
from rl4llm.errors import UsageError
from rl4llm.options import Option
from rl4llm.tasks.catalogue import make_task

Command = TypeVar("Command", bound=Callable[..., Any])

GROUPS = {
    name: Group(name, sort_key=place)
    for place, name in enumerate(
        (options.TRAINING, options.TASK, options.MODEL, options.LOSS, options.SAMPLER)
    )
}
OUTPUT = GROUPS[options.OUTPUT] = Group(options.OUTPUT, sort_key=9)
Json = Annotated[bool, Parameter(help="Print only JSON.", group=OUTPUT, show_default=False)]
_SET = Parameter(
    help="name=value for an option of an estimator or of your function. May be repeated.",
    group=GROUPS[options.LOSS],
    json_list=False,
)


def whole_numbers(flag: str, text: str) -> list[int]:
    """A list such as `2,8,64`."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"{flag} takes whole numbers separated by commas, not {text!r}") from None


def announce(paths: Sequence[Path]) -> None:
    """Say what was written, on standard error so that JSON stays alone."""
    sys.stdout.flush()
    print(f"wrote {', '.join(map(str, paths))}", file=sys.stderr)


def users_output_aside() -> AbstractContextManager[Any]:
    """While users' code runs, what it prints goes to standard error and so stays out of the JSON."""
    return redirect_stdout(sys.stderr)


def with_options(name: str, function: Callable[..., Any]) -> Callable[[Command], Command]:
    """Give a command `--set` and a flag for each of its declared options. Those given go to its `**flags`.

    The help shows the defaults of `function`, which does the work. The command's own parameters come first.
    """

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
        hints: dict[str, Any] = {
            option.name: _hint(option, name, make_task if option.group == options.TASK else function)
            for option in options.options_of(name).values()
            if option.name not in command.__annotations__
        }
        hints["set"] = Annotated[list[str] | None, _SET]
        added = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
            for key, hint in hints.items()
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {**command.__annotations__, **hints}
        return command

    return decorate


def _hint(option: Option, command: str, function: Callable[..., Any]) -> Any:
    parameter = inspect.signature(function).parameters.get(option.keyword or option.name)
    default = parameter.default if parameter and option.kind is not bool else None
    flag = Parameter(
        help=option.help(command) + f" [default: {default}]" * (default not in (None, ())),
        group=GROUPS[option.group] if option.group else "Parameters",
        alias=option.alias and f"--{option.alias}",
        allow_leading_hyphen=option.name in ("targets", "parameters", "tokens") or command in option.several,
        show_default=False,
    )
    return Annotated[(str if command in option.several else option.kind) | None, flag]
