"""The options of `compare`, `fixed-point` and `train`, each declared once.

The command line makes its flags from this table, a grid its keys, and the Python functions their checks.
A default is that of the function's own parameter.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from rl4llm.errors import unknown
from rl4llm.plumbing import values
from rl4llm.plumbing.values import Reader, integer, real

P = ParamSpec("P")
T = TypeVar("T")

COMMANDS = ("compare", "train", "fixed-point")
TASK, LOSS, SAMPLER, TRAINING, OUTPUT = "Task", "Loss", "Off policy", "Training", "Output"
MAX_GROUP, MAX_STEPS, MAX_EPOCHS, MAX_RECORDS, MAX_LAG = 4096, 10_000_000, 1000, 10_000, 10_000
_COMPARE, _TRAIN, _SAMPLING = ("compare",), ("train",), ("compare", "train")


@dataclass(frozen=True)
class Option:
    """`name` is the grid's key; the flag has dashes in its place.

    Attributes:
        group: its heading in the help. The options of `TASK` go to `make_task`.
        kind: the type of the flag's value.
        read: checks a value as people type it, and gives it in a form that JSON can hold.
        ranges: a grid may write its values as "1..20" or "2,8,64".
        keyword, to_python: the parameter in Python and its value, where they are not the same as here.
    """

    name: str
    group: str | None
    kind: type
    read: Reader
    about: str
    commands: tuple[str, ...] = COMMANDS
    ranges: bool = False
    keyword: str | None = None
    to_python: Callable[[Any], Any] = lambda value: value

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]


# In the order of a sweep's columns. The last changes fastest down its rows.
_TABLE = (
    Option("task", TASK, str, values.spelling, "A name from `rl4llm list`, or file.py:name.", keyword="name"),
    Option("task_seed", TASK, int, integer(0), "The reference policy's seed.", ranges=True, keyword="seed"),
    Option("vocab", TASK, int, integer(2), "The number of tokens.", ranges=True),
    Option("length", TASK, int, integer(1), "The longest response.", ranges=True),
    Option("targets", TASK, str, values.prompts, "One target per prompt, as in 1,2,0,0.", to_python=_numbers),
    Option("concentration", TASK, float, real(0, above=True), "Low values give an opinionated reference."),
    Option(
        "held_out", TASK, str, values.prompts, "Prompts that are measured but not trained on, as in 2,3.",
        to_python=_numbers,
    ),
    Option("reward_offset", TASK, float, real(), "Added to every reward."),
    Option("reward_scale", TASK, float, real(), "Multiplies every reward, before the offset."),
    Option("share_positions", TASK, bool, values.switch, "One softmax per state, whatever the position."),
    Option(
        "network", TASK, str, values.spelling,
        "transformer: the policy is a small network fitted to the reference, in place of a table.",
    ),
    Option("network_seed", TASK, int, integer(0), "The seed of its fit; 0 unless given.", ranges=True),
    Option("group_size", None, int, integer(1, MAX_GROUP), "Responses per prompt.", ranges=True),
    Option(
        "kl", LOSS, str, values.name_or_none,
        "A KL term from `rl4llm list`, such as k1-reward or k3-loss. --kl none leaves it out.",
    ),
    Option("beta", LOSS, float, real(0), "The weight of the KL term; 0.5 unless given."),
    Option("entropy_bonus", LOSS, float, real(), "The weight of each position's entropy."),
    Option(
        "advantage", LOSS, str, values.spelling,
        "The estimator whose advantages a torch loss gets, such as rloo; grpo unless given.",
    ),
    Option(
        "ratio", LOSS, str, values.spelling,
        'A ratio rule in place of the estimator\'s own: from `rl4llm list`, such as "clip(high=0.28)", or '
        "file.py:function.",
    ),
    Option(
        "correction", LOSS, str, values.spelling,
        'A weight between the old policy and the sampler, such as "truncated(cap=2)" or file.py:function.',
    ),
    Option(
        "groups_per_batch", LOSS, str, values.batch_groups,
        "How many groups share a batch's normalisers, or inf for the large-batch limit.",
        ranges=True, to_python=lambda count: math.inf if count == "inf" else count,
    ),
    Option(
        "at", None, str, values.text,
        "The policy: reference, optimal:BETA, or the path of a run saved by `rl4llm train --out`.", _COMPARE,
    ),
    Option(
        "staleness", SAMPLER, int, integer(0),
        "Sample from the --at policy, and take the loss this many updates later.", _COMPARE, ranges=True,
    ),
    Option(
        "lag", SAMPLER, int, integer(0, MAX_LAG), "Samples come from the policy of this many steps ago.",
        _TRAIN, ranges=True,
    ),
    Option(
        "temperature", SAMPLER, float, real(1e-3, 1e3), "The sampler's; the loss scores tokens at 1.",
        _SAMPLING,
    ),
    Option(
        "top_k", SAMPLER, int, integer(1), "The sampler keeps only this many tokens.", _SAMPLING, ranges=True
    ),
    Option(
        "sampler_noise", SAMPLER, float, real(0, 100),
        "The standard deviation of a fixed error in the sampler's logits, as an inference engine has.",
        _SAMPLING,
    ),
    Option("sampler_seed", SAMPLER, int, integer(0), "The seed of that error.", _SAMPLING, ranges=True),
    Option(
        "samples", None, int, integer(1, math.inf), "Also measure by drawing this many groups per prompt.",
        _COMPARE,
    ),
    Option(
        "steps", TRAINING, int, integer(1, MAX_STEPS),
        "How many batches to train on; 1,000 unless there is a --budget.", _TRAIN,
    ),
    Option(
        "budget", TRAINING, int, integer(1, 10**15),
        "Stop each run when it has drawn this many rollouts, over all the prompts that it trains on.", _TRAIN,
    ),
    Option(
        "learning_rate", TRAINING, float, real(0, 1e3, above=True),
        "Adam's, at the first step: 0.05 unless given, and 0.002 for a network.", _TRAIN,
    ),
    Option(
        "decay", TRAINING, str, values.choice("decay", ("linear", "cosine", "none")),
        "How the learning rate falls to 0: linear, cosine or none.", _TRAIN,
    ),
    Option(
        "epochs", TRAINING, int, integer(1, MAX_EPOCHS),
        "Updates on each batch; 1 unless given, and 4 for ppo.", _TRAIN, ranges=True,
    ),
    Option(
        "expected", TRAINING, bool, values.switch, "Follow the exact mean of each update, with no sampling.",
        _TRAIN,
    ),
    Option("records", OUTPUT, int, integer(1, MAX_RECORDS), "At how many steps to measure.", _TRAIN),
    Option(
        "no_variance", OUTPUT, bool, values.switch, "Skip the gradient's variance, the slowest figure.",
        _TRAIN, keyword="variance", to_python=lambda skipped: not skipped,
    ),
    Option(
        "seed", None, int, integer(0, math.inf), "Of anything sampled. In training, that of the first run.",
        _SAMPLING, ranges=True,
    ),
)  # fmt: skip
OPTIONS = {option.name: option for option in _TABLE}


def checked(name: str, value: Any) -> Any:
    """The value of an option that was given in Python. None stays None."""
    return None if value is None else OPTIONS[name].read(OPTIONS[name].flag, value)


def arguments(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Values that `read` gave, as the keywords of `make_task` and those of the command's function."""
    task: dict[str, Any] = {}
    call: dict[str, Any] = {}
    for name, value in given.items():
        option = OPTIONS[name]
        (task if option.group == TASK else call)[option.keyword or name] = option.to_python(value)
    return task, call


def known_keywords(also: Iterable[str] = ()) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a public function: a keyword that is neither its parameter nor in `also` is a `UsageError`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function).parameters.values()
        known = [*(each.name for each in parameters if each.kind is not each.VAR_KEYWORD), *also]

        @functools.wraps(function)
        def checking(*args: P.args, **kwargs: P.kwargs) -> T:
            for name in (name for name in kwargs if name not in known):
                raise unknown(f"option of {function.__name__},", name, known, _belongs(name))
            return function(*args, **kwargs)

        return checking

    return decorate


def _belongs(name: str) -> str:
    if (option := OPTIONS.get(name)) is None:
        return ""
    if option.group == TASK:
        return f"It describes the task: pass rl4llm.make_task(..., {option.keyword or name}=...)."
    return f"In Python it is {option.keyword}." if option.keyword else ""
