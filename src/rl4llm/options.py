"""The options of `compare`, `fixed-point` and `train`, each declared once.

From this one table the command line makes its flags, a grid its keys, and the Python functions their
keywords, with the same help for all three. A default is that of the function's own parameter.
"""

import functools
import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from rl4llm.errors import UsageError, unknown
from rl4llm.plumbing import values
from rl4llm.plumbing.spelling import parse_settings
from rl4llm.plumbing.values import Reader, integer, real

P = ParamSpec("P")
T = TypeVar("T")

COMMANDS = ("compare", "train", "fixed-point")
TASK, MODEL, LOSS, SAMPLER, TRAINING, OUTPUT = "Task", "Model", "Loss", "Sampling", "Training", "Output"
DRAWS = ("independent", "stratified", "lattice")
MAX_GROUP, MAX_STEPS, MAX_EPOCHS, MAX_RECORDS, MAX_LAG = 4096, 10_000_000, 1000, 10_000, 10_000
_COMPARE, _TRAIN, _SAMPLING = ("compare",), ("train",), ("compare", "train")
# Flags that say what to do with a result, and what Python does in their place.
_ON_THE_RESULT = {"json": "call .to_dict() on the result", "out": "call .save(path) on the result"}


@dataclass(frozen=True)
class Option:
    """One option. `name` is the Python keyword and the grid's key; the flag has dashes in its place.

    Attributes:
        group: its heading in the help. Those of `TASK` and `MODEL` describe the task.
        kind: the type of the flag's value.
        read: checks a value as people type it, and gives it in a form that JSON can hold.
        about: its help.
        commands: those that take it.
        ranges: a grid may write its values as "1..20" or "2,8,64".
        several: the commands that take a list of values, and give rows for each.
        alias: a shorter name.
        keyword, to_python: the parameter that receives it and its value there, where these differ.
    """

    name: str
    group: str | None
    kind: type
    read: Reader
    about: str
    commands: tuple[str, ...] = COMMANDS
    ranges: bool = False
    several: tuple[str, ...] = ()
    alias: str | None = None
    keyword: str | None = None
    to_python: Callable[[Any], Any] = lambda value: value

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def help(self, command: str) -> str:
        """What this command's help says of it."""
        return self.about + " Several, as in 2,8,32, give rows for each." * (command in self.several)

    def value(self, given: Any, command: str) -> Any:
        """What a flag's text or a Python value means to this command's function."""
        if command in self.several:
            return list(
                dict.fromkeys(self.read(self.flag, each) for each in values.several(self.flag, given))
            )
        return self.to_python(self.read(self.flag, given))


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]


# In the order of a sweep's columns. The last changes fastest down its rows.
_TABLE = (
    Option("task", TASK, str, values.spelling, "A name from `rl4llm list`, or file.py:name.", keyword="name"),
    Option("task_seed", TASK, int, integer(0), "The reference policy's seed.", ranges=True, keyword="seed"),
    Option("vocab", TASK, int, integer(2), "The number of tokens.", ranges=True),
    Option("length", TASK, int, integer(1), "The longest response, in tokens.", ranges=True),
    Option("targets", TASK, str, values.prompts, "One target per prompt, as in 1,2,0,0.", to_python=_numbers),
    Option("concentration", TASK, float, real(0, above=True), "Low values give a peaked reference policy."),
    Option(
        "held_out", TASK, str, values.prompts, "Prompts that are measured but not trained on, as in 2,3.",
        to_python=_numbers,
    ),
    Option("reward_offset", TASK, float, real(), "Added to every reward."),
    Option("reward_scale", TASK, float, real(), "Multiplies every reward, before the offset."),
    Option("share_positions", TASK, bool, values.switch, "One softmax per state, whatever the position."),
    Option(
        "network", TASK, str, values.spelling,
        "With transformer, the policy is a small network fitted to the reference, in place of a table.",
    ),
    Option("network_seed", TASK, int, integer(0), "The seed of its fit; 0 unless given.", ranges=True),
    Option(
        "group_size", None, int, integer(1, MAX_GROUP), "Responses per prompt.", ranges=True, several=_COMPARE
    ),
    Option(
        "draw", SAMPLER, str, values.choice("draw", DRAWS),
        "How a group is drawn: independent, or stratified or lattice, which spread its responses evenly over "
        "the policy's distribution.", _SAMPLING,
    ),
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
        "aggregation", LOSS, str, values.spelling,
        "How the tokens' losses are averaged, in place of the estimator's own way: from `rl4llm list`.",
    ),
    Option("dynamic", LOSS, bool, values.switch, "Drop each group whose rewards tie, and draw it again."),
    Option(
        "mask_truncated", LOSS, bool, values.switch,
        "Give no weight to responses that reach the length limit, as TRL's mask_truncated_completions does.",
    ),
    Option(
        "control", LOSS, str, values.spelling,
        "Subtract a baseline that is read from the group's other responses, which changes no mean: best, "
        "learned, or a table such as [0.1,0.2].",
    ),
    Option(
        "groups_per_batch", LOSS, str, values.batch_groups,
        "How many groups share a batch's normalisers. Unless given, inf: the limit of a large batch.",
        ranges=True, to_python=lambda count: math.inf if count == "inf" else count,
    ),
    Option(
        "at", None, str, values.text,
        "The policy to measure at: reference, optimal:BETA, or a run saved by `rl4llm train --out`.",
        _COMPARE,
    ),
    Option(
        "staleness", SAMPLER, int, integer(0),
        "Sample from the --at policy, and take the loss this many updates later.", _COMPARE, ranges=True,
        several=_COMPARE,
    ),
    Option(
        "lag", SAMPLER, int, integer(0, MAX_LAG), "Samples come from the policy of this many steps ago.",
        _TRAIN, ranges=True,
    ),
    Option(
        "temperature", SAMPLER, float, real(1e-3, 1e3),
        "The sampler's temperature. The loss scores tokens at 1.", _SAMPLING,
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
        "Adam's, at the first step: 0.05 unless given, and 0.002 for a network.", _TRAIN, alias="lr",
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
        "seed", None, int, integer(0, math.inf),
        "The seed of anything sampled. In training, that of the first run.", _SAMPLING, ranges=True,
    ),
)  # fmt: skip
OPTIONS = {option.name: option for option in _TABLE}


def _of_a_model(name: str, kind: type, about: str, read: Reader = values.anything) -> Option:
    return Option(name, MODEL, kind, values.switch if kind is bool else read, about, _COMPARE)


# With these `compare` measures a language model in place of a task. A grid does not take them.
_MODEL = (
    _of_a_model("model", str, "A Hugging Face causal language model or PEFT adapter, by name or folder."),
    _of_a_model("prompts", str, "Its questions: JSON Lines or CSV with the columns prompt and answer."),
    _of_a_model("parameters", str, "A regular expression for their names; all trainable ones unless given."),
    _of_a_model("chat", bool, "Put each prompt through the model's chat template."),
    _of_a_model(
        "tokens", str, "Those a response may use, as in A,B,C,D; from the answers unless given. \\n is a "
        "newline."
    ),
    _of_a_model(
        "end", str, "The token that ends a response, or none. A newline unless given; in a chat, the "
        "turn's end."
    ),
    _of_a_model("dtype", str, "float32 unless given, or float64, bfloat16 or float16."),
    _of_a_model("device", str, "Where the model runs, such as cpu or cuda:1."),
    _of_a_model("tokenizer", str, "By name or folder, if not the model's own."),
    _of_a_model(
        "learning_rate", float, "Adam's, in the updates of --staleness; found from the model unless given.",
        OPTIONS["learning_rate"].read,
    ),
    _of_a_model("trust_remote_code", bool, "Let code from the model's repository run."),
)  # fmt: skip


def options_of(command: str) -> dict[str, Option]:
    """Every option that one of `COMMANDS` takes, by name."""
    return {each.name: each for each in (*_TABLE, *_MODEL) if command in each.commands}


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


def takes_options(
    command: str, make_task: Callable[..., Any] | None, also: Iterable[str] = ()
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make the Python function behind a command take every option of that command, as the command does.

    The function gets its `task` already built, with the task's options such as `length` applied. Text and
    numbers are read as a flag's are, so "inf" and "2,8" work; any other value, such as a policy or a ratio
    rule, is handed on as it is. Its signature lists every option, and its docstring's `Args:` gains those
    that it leaves out.

    Args:
        command: one of `COMMANDS`.
        make_task: builds the task from the `task` argument and the task's options. With None the function
            builds it, and its `**` parameter also gets those options, as `Option.read` gives them.
        also: further keywords for the function's `**` parameter.
    """
    own = {name: each for name, each in options_of(command).items() if name != "task"}
    aliases = {each.alias: name for name, each in own.items() if each.alias} | {"set": "settings"}

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        named = {
            name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD
        }
        known = [*dict.fromkeys([*named, *own, *also])]

        @functools.wraps(function)
        def reading(*args: P.args, **kwargs: P.kwargs) -> T:
            given = signature.bind_partial(*args).arguments
            for written, value in kwargs.items():
                if (name := aliases.get(written, written)) not in known:
                    raise unknown(f"option of {function.__name__},", name, known, _belongs(name))
                if name in given:
                    raise UsageError(f"{function.__name__} was given {name} twice: keep one")
                given[name] = value
            task, call = _sorted(given, own, command)
            call["task"] = named["task"].default if call.get("task") is None else call["task"]
            if make_task is None:
                return function(**call, **task)  # type: ignore[call-arg]
            call["task"] = make_task(call["task"], **arguments(task)[0])
            return function(**call)  # type: ignore[call-arg]

        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in known
            if name not in named
        ]
        reading.__signature__ = signature.replace(parameters=[*named.values(), *added])  # type: ignore[attr-defined]
        reading.__doc__ = _with_help(inspect.getdoc(function) or "", own, command)
        return reading

    return decorate


def _sorted(
    given: Mapping[str, Any], options: Mapping[str, Option], command: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Python's arguments, as the task's options and the function's own. None keeps a default."""
    task: dict[str, Any] = {}
    call: dict[str, Any] = {}
    for name, value in given.items():
        if name == "settings" and not isinstance(value, Mapping | None):
            call[name] = parse_settings(map(str, values.listed(value)))
        elif (option := options.get(name)) is None:
            call[name] = value
        elif value is None:
            # In `fixed_point`, no KL term is not the same as the default one.
            call |= {name: None} if name == "kl" else {}
        elif option.group in (TASK, MODEL):
            task[name] = option.read(option.flag, value)
        elif option.read is values.spelling and not isinstance(value, str):
            call[name] = value  # A function, a table or the like, which the resolver checks.
        elif isinstance(value, str | int | float) or option.keyword or command in option.several:
            call[option.keyword or name] = option.value(value, command)
        else:
            call[name] = value
    return task, call


def _with_help(docstring: str, options: Mapping[str, Option], command: str) -> str:
    """With an entry at the end of `Args:` for each option that has none, and none for a `**` parameter."""
    found = re.search(r"^Args:\n((?: .*\n?)+)", docstring, re.MULTILINE)
    assert found, "the docstring needs an Args section"
    entries = re.sub(r"^    \*\*.*\n(?:     .*\n)*", "", found[1].rstrip("\n") + "\n", flags=re.MULTILINE)
    described = re.findall(r"\w+", " ".join(re.findall(r"^    (\w[\w, ]*):", entries, re.MULTILINE)))
    for name, option in options.items():
        if name not in described:
            entry = f"{name}: {option.help(command)}"
            entries += textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) + "\n"
    return docstring[: found.start(1)] + entries + docstring[found.end(1) :]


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
    """Where a keyword that this function does not take belongs, if anywhere."""
    if name in _ON_THE_RESULT:
        return f"In Python, {_ON_THE_RESULT[name]}."
    return f"It is an option of: {', '.join(OPTIONS[name].commands)}." if name in OPTIONS else ""
