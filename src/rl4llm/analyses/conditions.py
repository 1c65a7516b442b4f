"""What a comparison is measured under: the task, the policy, and how the samples were drawn."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl4llm.analyses.staleness import stale_policies
from rl4llm.core.arrays import Array
from rl4llm.core.draws import INDEPENDENT
from rl4llm.core.optimum import optimal_policy
from rl4llm.core.policy import Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.files.prompts import read_prompts
from rl4llm.files.runs import saved_policy
from rl4llm.options import MODEL, arguments, options_of
from rl4llm.tasks.answers import answers_task
from rl4llm.tasks.catalogue import make_task

# The task's options that also mean something for a model.
_SHARED = ("length", "held_out", "reward_offset", "reward_scale")


@dataclass(frozen=True, eq=False)
class Conditions:
    """`compare`'s arguments that do not concern the estimators, as they were given.

    Attributes:
        described: the options of the task or of the model.
        sampler: the sampler's options, as `stale_policies` takes them.
    """

    task: str | Task
    described: Mapping[str, Any]
    at: str | Path | Policy | Array | None
    sampler: Mapping[str, Any]
    draw: str

    def build_task(self) -> Task:
        declared = options_of("compare")
        model = {key: value for key, value in self.described.items() if declared[key].group == MODEL}
        own = {key: value for key, value in self.described.items() if key not in model}
        if not (model := {key: value for key, value in model.items() if value is not False}):
            return make_task(self.task, **arguments(own)[0])
        if "model" not in model:
            raise UsageError(f"{declared[next(iter(model))].flag} is for a language model: add --model NAME")
        if "prompts" not in model:
            raise UsageError(
                "--model needs questions: add --prompts FILE, with the columns prompt and answer"
            )
        if other := [*["task"] * (self.task != "default"), *(key for key in own if key not in _SHARED)]:
            raise UsageError(f"--model and --prompts are the task: leave out {declared[other[0]].flag}")
        return make_task(_model_task(model, own.pop("length", None)), **arguments(own)[0])

    def setting(self, task: Task, staleness: int) -> TaskPolicies:
        old = policy_at(task, self.at)
        return TaskPolicies(
            task, stale_policies(task, old, updates=staleness, draw=self.draw, **self.sampler)
        )

    def phrases(self) -> list[str]:
        """For a heading."""
        at = "the reference policy" if self.at is None or str(self.at) == "reference" else "the given policy"
        if isinstance(self.at, str | Path) and self.at != "reference":
            at = str(self.at)
        sampler = Sampler(*(self.sampler[key] for key in ("temperature", "top_k", "sampler_noise")))
        return [f"at {at}", *sampler.conditions, *[f"{self.draw} groups"] * (self.draw != INDEPENDENT)]


def _model_task(model: dict[str, Any], length: int | None) -> Task:
    """It says which tokens it chose before the long work starts, on standard error."""
    if isinstance(model.get("tokens"), str):
        model["tokens"] = [_unescaped(each) for each in model["tokens"].split(",") if each]
    if "end" in model:
        model["end"] = _unescaped(model["end"])
    questions = read_prompts(Path(model.pop("prompts")))
    task, chosen = answers_task(model.pop("model"), questions, length=length, **model)
    print(chosen, file=sys.stderr)
    return task


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def policy_at(task: Task, at: str | Path | Policy | Array | None) -> Policy:
    """The policy that `--at` names."""
    if not isinstance(at, str | Path):
        return task.policy(at)
    kind, _, beta = str(at).partition(":")
    if at == "reference":
        return task.reference
    if kind == "optimal":
        if not task.expresses_optimum:
            raise UsageError(
                f"the shared parameters of {task.name} cannot express π*: use --at with a saved run"
            )
        try:
            weight = float(beta)
        except ValueError:
            raise UsageError(f"--at {at} needs a number: write it as optimal:0.5") from None
        return optimal_policy(task, weight)
    if not Path(kind).expanduser().exists() and not Path(at).expanduser().exists():
        raise UsageError(
            f"--at takes reference, optimal:BETA or the path of a saved run, and there is no {str(at)!r}"
        )
    return saved_policy(at, task)
