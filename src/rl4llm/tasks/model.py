"""A Hugging Face model under constrained decoding as a task."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.language import PAD, prefix_tree
from rl4llm.core.network import paths_of
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, flag, number, whole
from rl4llm.networks import needing_torch
from rl4llm.networks.text import Speller
from rl4llm.tasks.custom import scored_task
from rl4llm.toy_language import MAX_PROMPTS

# Prompts × (responses − 1): the side of the square of inner products.
MAX_DIRECTIONS = 8000
MAX_LENGTH = 32
_SAMPLED = "For responses that cannot be listed, `rl4llm plan` samples them"


def model_task(
    model: Any,
    prompts: Iterable[Any],
    *,
    tokens: Iterable[str | int],
    end: str | int | None,
    length: int,
    reward: Callable[[int, tuple[int, ...]], ArrayLike],
    parameters: str | re.Pattern[str] | None = None,
    tokenizer: Any = None,
    chat: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    learning_rate: float | None = None,
) -> Task:
    """A task whose policy is a causal language model's softmax over `tokens` and `end` alone.

    Scores are gradients in the model's own parameters, which all prompts share. The model is left as it was.

    Args:
        model: a Hugging Face causal language model, with or without a PEFT adapter: an object, a name or a
            folder.
        prompts: each is text, a list of token ids, or a list of chat messages.
        tokens: those that a response may use, each as its text or its id.
        end: the token that ends a response and counts in its length, or None for responses of one length.
        length: the longest response. One of this many of `tokens` is cut there.
        reward: `reward(prompt, ids)` gets the prompt's index and the response's ids, `end` included.
        parameters: a regular expression, searched for in their names. None is all that are trainable.
        tokenizer: an object, a name or a folder, if the model's own will not do. Ids alone need none.
        chat: put each text through the chat template, as the user's message. A reasoning model is given
            an empty thinking block, so that the response is its answer.
        dtype: the precision in which a name or a folder is loaded; float32 unless given.
        device: where a name or a folder is loaded, such as "cpu" or "cuda:1"; a GPU if there is one.
        trust_remote_code: let code from the model's repository run.
        learning_rate: Adam's, in the updates that make samples stale. None finds the rate whose first step
            moves the logits about as far as a table's.

    Returns:
        The task. It keeps the model as it is now, so make one for each checkpoint. Prompts × (responses − 1)
        may be at most 8,000: 72 prompts with two digits, 7 with three, or 1,000 of multiple choice. For free
        text there is `rl4llm.plan`.
    """
    prompts, tokens = _listed("prompts", prompts), _listed("tokens", tokens)
    if whole("--length", length, 1) > MAX_LENGTH:
        raise TooLargeError(f"--length must be from 1 to {MAX_LENGTH}, not {length}. {_SAMPLED}")
    check_size(len(prompts), len(set(map(repr, tokens)) - {repr(end)}), end is not None, length)
    rate = None if learning_rate is None else number("learning_rate", learning_rate, 0, above=True)
    if not callable(reward):
        raise UsageError(f"reward must be a function of (prompt, ids), not {type(reward).__name__}")
    loading, trusted = needing_torch("loading"), flag("trust_remote_code", trust_remote_code)
    speller = Speller(lambda: loading.load_tokenizer(tokenizer, model, trusted))
    last = [] if end is None else [speller.token(end)]
    content = [each for each in dict.fromkeys(map(speller.token, tokens)) if each not in last]
    allowed = (*content, *last)
    if len(allowed) < 2:
        raise UsageError("a response needs a choice: give at least two different tokens, the end included")
    encoded = [speller.prompt(prompt, flag("chat", chat), answering=True) for prompt in prompts]
    language = prefix_tree(
        len(allowed), length, len(content) if last else None, len(prompts), "lower the length"
    )
    responses = [tuple(allowed[t] for t in row if t != PAD) for row in language.responses().tolist()]
    task = scored_task(loading.name_of(model), language, reward, responses, len(prompts))

    network = loading.model_of(model, dtype, device, trusted)
    loading.check_model(network, [*allowed, *map(max, encoded)])
    prefixes = [each for size in range(length) for each in itertools.product(content, repeat=size)]
    chosen = loading.chosen_parameters(network, parameters)
    decoder = needing_torch("decoder").Decoder(network, encoded, prefixes, allowed, chosen)
    origin = np.zeros((1, 1, len(prompts) * len(prefixes) * (len(allowed) - 1)))
    policy = needing_torch("model_policy").ModelPolicy(
        origin, paths=paths_of(language), decoder=decoder, name=task.name, rate=rate
    )
    if network is model:
        # Its owner may go on to train it, so the work cannot wait until it is needed.
        _ = policy.factor
    return replace(task, reference=policy)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        example = '["7+8="]' if name == "prompts" else 'list("0123456789")'
        raise UsageError(f"{name} must be a list, as in {example}, not a {type(values).__name__}")
    if not (listed := list(values)):
        raise UsageError(f"{name} is empty: give at least one")
    return listed


def check_size(prompts: int, tokens: int, ends: bool, length: int) -> None:
    """Refuse a task past the limit before a model is loaded."""
    responses = tokens**length + (sum(tokens**size for size in range(length)) if ends else 0)
    most = min(MAX_DIRECTIONS // max(responses - 1, 1), MAX_PROMPTS)
    if not most:
        raise TooLargeError(
            f"{tokens:,} tokens at length {length} give more than {MAX_DIRECTIONS:,} responses, the limit: "
            f"use fewer tokens or a shorter length. {_SAMPLED}"
        )
    if prompts > most:
        raise TooLargeError(
            f"with {responses:,} responses to each, the limit is {most:,} prompt{'s' * (most > 1)}, "
            f"and there are {prompts:,}: use fewer prompts, fewer tokens or a shorter length. {_SAMPLED}"
        )
