"""The flags with which `rl4llm compare` takes a Hugging Face model and a file of prompts."""

import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from rl4llm import options
from rl4llm.cli.options import keywords, users_output_aside
from rl4llm.errors import UsageError
from rl4llm.options import OPTIONS, checked
from rl4llm.tasks.catalogue import make_task

_SWITCH = Parameter(show_default=False, negative=())
# The task's flags that also mean something for a model.
_SHARED = ("length", "held_out", "reward_offset", "reward_scale")


@Parameter(name="*", group=Group("Model", sort_key=1.5))
@dataclass(frozen=True, kw_only=True)
class Model:
    """
    Attributes:
        model: A Hugging Face causal language model or PEFT adapter, by name or folder, in place of --task.
        prompts: Its questions: JSON Lines or CSV with the columns prompt and answer.
        parameters: A regular expression that picks the parameters by name; all trainable ones unless given.
        chat: Put each prompt through the model's chat template.
        tokens: Those a response may use, as in A,B,C,D; from the answers unless given. \\n is a newline.
        end: The token that ends a response, or none. A newline unless given, and in a chat the model's own.
        dtype: float32 unless given, or float64, bfloat16 or float16.
        tokenizer: By name or folder, if not the model's own.
        learning_rate: Adam's, in the updates of --staleness; found from the model unless given.
        trust_remote_code: Let code from the model's repository run.
    """

    model: str | None = None
    prompts: Path | None = None
    parameters: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    chat: Annotated[bool, _SWITCH] = False
    tokens: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    end: str | None = None
    dtype: str | None = None
    tokenizer: str | None = None
    learning_rate: float | None = None
    trust_remote_code: Annotated[bool, _SWITCH] = False


def model_keywords(model: Model | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords`, with the model's task if there is one. It says which tokens it chose."""
    given = {name: value for name, value in asdict(model or Model()).items() if value not in (None, False)}
    if not given:
        with users_output_aside():
            return keywords(flags)
    if "model" not in given:
        raise UsageError(f"--{next(iter(given)).replace('_', '-')} is for a language model: add --model NAME")
    if "prompts" not in given:
        raise UsageError("--model needs questions: add --prompts FILE, with the columns prompt and answer")
    own = {
        name: checked(name, value)
        for name, value in flags.items()
        if value is not None and name in OPTIONS and OPTIONS[name].group == options.TASK
    }
    if other := [name for name in own if name not in _SHARED]:
        raise UsageError(f"--model and --prompts are the task: leave out {OPTIONS[other[0]].flag}")
    from rl4llm.files.prompts import read_prompts
    from rl4llm.tasks.answers import answers_task

    call = keywords({name: value for name, value in flags.items() if name not in own})
    if "tokens" in given:
        given["tokens"] = [_unescaped(each) for each in given["tokens"].split(",") if each]
    if "end" in given:
        given["end"] = _unescaped(given["end"])
    with users_output_aside():
        questions = read_prompts(given.pop("prompts"))
        task, chosen = answers_task(given.pop("model"), questions, length=own.pop("length", None), **given)
    print(chosen, file=sys.stderr)
    return call | {"task": make_task(task, **options.arguments(own)[0])}


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")
