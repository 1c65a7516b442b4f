"""The names by which users' functions ask for their inputs, and the marks that they can carry."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from rl4llm.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

RESPONSE_INPUTS = ("rewards", "lengths", "reward_parts")
POLICY_INPUTS = {
    "logprobs": "current",
    "old_logprobs": "old",
    "sampler_logprobs": "sampler",
    "ref_logprobs": "reference",
}
TURN_INPUTS = ("tokens", "token_rewards", "turns", "states", "observations")
# Of a NumPy advantage.
INPUTS = (*RESPONSE_INPUTS, *POLICY_INPUTS, "entropies", "sum_pi_squared", "mask", *TURN_INPUTS)
# Of a torch loss, and not of a NumPy advantage.
LOSS_INPUTS = (
    "advantages", "token_advantages", "values", "group_ids", "group_size", "total_tokens", "total_rows",
    "logits", "token_ids", "temperature", "cu_seqlens", "teacher_logits", "teacher_logprobs", "returns",
    "old_values", "advantage_mask", "trajectory_ids", "world_size",
)  # fmt: skip
RATIO_INPUTS = ("probs", "old_probs", "sampler_probs", "sign")
# What the functions that define a task are given, and what options are called.
OTHER_NAMES = (
    "prompt", "prompts", "history", "prefix", "position", "response", "responses", "ids", "task", "policy",
    "beta", "ratio", "kl",
)  # fmt: skip


def symmetric(function: F) -> F:
    """Declare that reordering a group only reorders the function's result.

    The exact engine can then sum over how many responses there are of each kind rather than over their
    orders, which reaches far larger groups. It tries to refute the claim, but cannot prove it.
    """
    function.symmetric = True  # type: ignore[attr-defined]
    return function


def separable(function: F) -> F:
    """Declare that a response's weights depend on the others only through their rewards and lengths.

    This is for a torch loss, or a NumPy function that reads tokens. The order of the others must not matter.
    GRPO's loss is separable. A loss whose baseline takes in the others' log-probabilities is not.

    The exact engine then weighs each response once for each mix of rewards and lengths around it, rather than
    in every group. It tries to refute the claim, but cannot prove it.
    """
    function.separable = True  # type: ignore[attr-defined]
    return symmetric(function)


def is_marked(function: object, mark: str) -> bool:
    return getattr(function, mark, False) is True


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A function's named parameters, or those of a torch module's `forward`."""
    try:
        found = inspect.signature(function.forward if is_module(function) else function).parameters  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise UsageError(f"{function!r} is not a Python function: give one that takes `rewards`") from None
    return {
        name: each for name, each in found.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def is_module(function: object) -> bool:
    """Whether it is a torch module, found without importing torch."""
    return any(each.__module__ == "torch.nn.modules.module" for each in type(function).__mro__)


def file_of(function: object) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)
