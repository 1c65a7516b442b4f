"""Whether a saved training is the one that is being asked for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from rl4llm.errors import UsageError
from rl4llm.methods.method import Context
from rl4llm.methods.results import Run, Training, signature_of
from rl4llm.methods.trainer import Plan, Trainer


def request_of(methods: Sequence[str], context: Context, plan: Plan, others: Mapping[str, Any]) -> str:
    """All that a training's result depends on, users' files aside, as JSON."""
    task = context.task
    paid = (
        task.outcomes,
        task.prompt_weights,
        np.zeros(1) if task.edge_rewards is None else task.edge_rewards,
    )
    numbers = (*signature_of(task), *(np.ravel(each) @ np.cos(np.arange(each.size)) for each in paid))
    request = {
        "methods": methods,
        "task": [task.name, task.reference.params.shape, *(f"{each:.10g}" for each in numbers)],
        "seeds": list(context.seeds),
        **{name: getattr(context, name) for name in ("group_size", "expected", "epochs")},
        **asdict(plan),
        **others,
    }
    return json.dumps(request, sort_keys=True, default=lambda value: getattr(value, "__name__", repr(value)))


def resumable(saved: Training | None, asked: Training, trainers: Sequence[Trainer]) -> dict[str, Run]:
    """The saved runs that an unbroken training would repeat. One whose file was edited starts again."""
    if saved is None or (saved.complete and saved.request != asked.request):
        return {}
    was, now = json.loads(saved.request), json.loads(asked.request)
    if not was:
        raise UsageError("this run was saved without what it takes to go on: leave out --resume")
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            detail = "" if name == "task" else f" ({_shown(was.get(name))}, not {_shown(now.get(name))})"
            raise UsageError(
                f"the unfinished run differs in {name.replace('_', '-')}{detail}: repeat its command with "
                "--resume, or leave out --resume"
            )
    origins = {each.recorder.name: each.origin for each in trainers}
    return {run.method: run for run in saved.runs if run.origin == origins.get(run.method)}


def _shown(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) < 120 else f"{text[:117]}..."
