"""Tasks by name, as `--task` takes them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl4llm import variants
from rl4llm.core.task import Task
from rl4llm.errors import Rl4llmError, UsageError, flag, unknown
from rl4llm.plumbing.spelling import canonical
from rl4llm.tasks import agents, long
from rl4llm.tasks.network import with_network
from rl4llm.toy_language import default_testbed, eos_testbed
from rl4llm.usercode.calling import FAILURES, failure
from rl4llm.usercode.loading import load_object, names_a_file

_FLAGS = {"seed": "--task-seed"}


@dataclass(frozen=True)
class Recipe:
    """`build` takes the task flags; `vary` then makes a variant of its result."""

    about: str
    build: Callable[..., Task]
    vary: Callable[[Task], Task] | None = None
    ignores: tuple[str, ...] = ()


_UNSEEDED = ("seed", "concentration")
TASKS = {
    "default": Recipe("4 tokens that must sum to the target; one softmax per prefix", default_testbed),
    "eos": Recipe("as default, 1 to 6 tokens with an end token", eos_testbed),
    "chain": Recipe("default's reward at 256 tokens or any length; the last few matter", long.chain),
    "chain-eos": Recipe("eos's reward at up to 256 tokens or any length", long.chain_eos),
    "steps": Recipe("32 tokens or any length, all of which must be right", long.steps, ignores=_UNSEEDED),
    "steps-dense": Recipe("as steps, paying for each right token", long.steps_dense, ignores=_UNSEEDED),
    "guess": Recipe("3 turns to guess a hidden token from noisy hints", agents.guess, ignores=_UNSEEDED),
    "tool": Recipe(
        "3 turns; answer at once, or pay for a tool that can fail", agents.tool, ignores=_UNSEEDED
    ),
    "trail": Recipe("50 turns or any number; an early purchase, then signs", agents.trail, ignores=_UNSEEDED),
    "reward-model": Recipe(
        "default under a learned proxy reward", default_testbed, variants.reward_model_task
    ),
    "loglinear": Recipe("default with one softmax per position", default_testbed, variants.loglinear_task),
    "loglinear-shared": Recipe(
        "loglinear with parameters shared by the prompts",
        default_testbed,
        partial(variants.loglinear_task, share_prompts=True),
    ),
    "calibration": Recipe(
        "answer and confidence c, random outcome Y; pays Y − (c − Y)²", variants.calibration_task
    ),
    "calibration-binary": Recipe("calibration paying Y", partial(variants.calibration_task, "binary")),
    "calibration-brier": Recipe("calibration paying −(c − Y)²", partial(variants.calibration_task, "brier")),
    "shared-policy": Recipe("one distribution for five competing targets", variants.shared_policy_task),
    "two-rewards": Recipe("eos with a second reward for brevity", eos_testbed, variants.two_rewards_task),
}


def make_task(
    name: str | Task = "default",
    *,
    vocab: int | None = None,
    length: int | None = None,
    targets: Sequence[int] | None = None,
    seed: int | None = None,
    concentration: float | None = None,
    share_positions: bool = False,
    network: str | None = None,
    network_seed: int | None = None,
    held_out: Sequence[int] = (),
    reward_offset: float = 0.0,
    reward_scale: float = 1.0,
) -> Task:
    """A built-in task or your own, with the options that the commands' task flags give.

    An option left at None keeps the task's own default. A task may hold 25 million logits (prompts × states ×
    tokens), which allows `default` 9 tokens and `chain` 50,000.

    Args:
        name: a built-in name, a `Task`, or `file.py:name` for a task or a function that returns one. Such a
            function is passed those of the next six options that are given.
        vocab: the number of tokens.
        length: the most tokens in a response, or the turns of a task that has them.
        targets: one whole number for each prompt, which says what is right.
        seed: of the reference policy.
        concentration: of the Dirichlet that the reference's chains are drawn from.
        share_positions: gives `chain`, `chain-eos`, `steps`, `steps-dense` or `trail` one softmax per prompt
            and state, whatever the position.
        network: "transformer" makes the policy a small transformer, fitted to the reference.
        network_seed: of that fit.
        held_out: prompts that are measured but not trained on, from 0.
        reward_offset: added to each reward, at the end of the response.
        reward_scale: multiplies each reward, before the offset.

    Returns:
        The `Task`.
    """
    given = {
        "vocab": vocab,
        "length": length,
        "targets": targets,
        "seed": seed,
        "concentration": concentration,
        "share_positions": flag("share_positions", share_positions) or None,
    }
    options = {key: value for key, value in given.items() if value is not None}
    if isinstance(name, Task):
        task = _build(name.name, lambda: name, options)
    elif names_a_file(name):
        task = _from_file(name, options)
    elif (recipe := TASKS.get(canonical(name))) is None:
        raise unknown("task", name, TASKS, "Your own is given as file.py:name.")
    else:
        task = _build(name, recipe.build, {key: options[key] for key in options if key not in recipe.ignores})
        task = recipe.vary(task) if recipe.vary else task
    if network not in (None, "none"):
        task = with_network(task, network, network_seed or 0)
    elif network_seed is not None:
        raise UsageError("--network-seed is the seed of a network's fit: add --network transformer")
    task = task.holding_out(*held_out) if held_out else task
    return task.shifted(reward_offset, reward_scale)


def _build(name: str, build: Callable[..., Any], options: dict[str, Any]) -> Any:
    takes = inspect.signature(build).parameters
    for key in options:
        if key not in takes and not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
            if key == "share_positions":
                raise UsageError(
                    f"the task {name} cannot share positions: use a finite-state task such as chain, "
                    "or pass share_positions to finite_state_task"
                )
            raise UsageError(f"the task {name} fixes its own {key}: leave out {_FLAGS.get(key, f'--{key}')}")
    return build(**options)


def _from_file(spec: str, options: dict[str, Any]) -> Task:
    found = load_object(spec)
    try:
        task = _build(spec, found if callable(found) else lambda: found, options)
    except Rl4llmError:
        raise
    except FAILURES as error:
        raise UsageError(
            f"{spec} did not return a task: {failure(error, found)}. "
            "A reward function becomes one through rl4llm.custom_task"
        ) from error
    if not isinstance(task, Task):
        raise UsageError(
            f"{spec} gives a {type(task).__name__}, not a task: "
            "build one with rl4llm.custom_task, finite_state_task or multi_turn_task"
        )
    return task
