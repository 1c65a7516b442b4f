"""The names by which users' functions ask for their inputs, and the marks that they can carry."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# What a NumPy advantage may name, with its shape for a group of G responses and a length limit of L.
INPUTS_ABOUT = {
    "rewards": ("G", "the total reward, less any KL term in the reward"),
    "lengths": ("G", "whole numbers; the end token counts"),
    "reward_parts": ("G × parts", "the task's separate rewards, or its only one"),
    "logprobs": ("G × L", "of each token under the current policy; 0 on padding"),
    "old_logprobs": ("G × L", "the same under the old policy"),
    "sampler_logprobs": ("G × L", "the same under the sampler"),
    "ref_logprobs": ("G × L", "the same under the reference"),
    "entropies": ("G × L", "of the current policy at each position"),
    "sum_pi_squared": ("G × L", "the sum of its squared probabilities at each position"),
    "mask": ("G × L", "true on the policy's own tokens"),
    "tokens": ("G × L", "the tokens; −1 on padding"),
    "token_rewards": ("G × L", "what was paid at each token"),
    "turns": ("G × L", "the turn of each token, from 0; −1 on padding"),
    "states": ("G × L", "a number for the state in which each token was written; −1 on padding"),
    "observations": ("G × L", "a number for what the policy saw last; −1 on padding"),
}
INPUTS = tuple(INPUTS_ABOUT)
RESPONSE_INPUTS = ("rewards", "lengths", "reward_parts")
POLICY_INPUTS = {
    "logprobs": "current",
    "old_logprobs": "old",
    "sampler_logprobs": "sampler",
    "ref_logprobs": "reference",
}
# Of a torch loss, and not of a NumPy advantage.
LOSS_INPUTS = (
    "advantages", "token_advantages", "values", "group_ids", "group_size", "total_tokens", "total_rows",
    "logits", "token_ids", "temperature", "cu_seqlens", "teacher_logits", "teacher_logprobs", "returns",
    "old_values", "advantage_mask", "trajectory_ids", "world_size", "old_logits", "ref_logits", "labels",
    "attention_mask", "prompt_length", "optimizer", "device",
)  # fmt: skip
RATIO_INPUTS = ("probs", "old_probs", "sampler_probs", "sign")
# What the functions that define a task are given, and what options are called.
OTHER_NAMES = (
    "prompt", "prompts", "history", "prefix", "position", "response", "responses", "ids", "task", "policy",
    "beta", "ratio", "kl",
)  # fmt: skip


def symmetric(function: F) -> F:
    """Declare that reordering a group only reorders the function's result.

    Without the mark, a function of rewards is called on every ordered group, which is exact up to G = 18 for
    two reward values. With it, the engine sums over how many responses there are of each kind, which reaches
    far larger groups. It tries to refute the claim, on groups chosen alike and on groups drawn as the sampler
    draws them, but cannot prove it.

    Args:
        function: a NumPy advantage.

    Returns:
        The same function, marked.
    """
    function.symmetric = True  # type: ignore[attr-defined]
    return function


def separable(function: F) -> F:
    """Declare that a response's weights depend on the others only through their rewards and lengths.

    The order of the others must not matter. That is true of GRPO, DAPO, GSPO and most losses. It is false
    where a baseline takes in the others' log-probabilities, as with a KL term in the reward, and where a
    threshold is a quantile over tokens. The option `separable=true` says the same of a loss or a trainer.

    The exact engine then weighs each response once for each mix of rewards and lengths around it, rather than
    in every group. It weighs most of them again in other places, beside copies of themselves, and in groups
    drawn as the sampler draws them. A difference is an error. That can refute the claim, but cannot prove it.

    Args:
        function: a torch loss, or a NumPy advantage that reads tokens.

    Returns:
        The same function, marked.
    """
    function.separable = True  # type: ignore[attr-defined]
    return symmetric(function)


def is_marked(function: object, mark: str) -> bool:
    return getattr(function, mark, False) is True
