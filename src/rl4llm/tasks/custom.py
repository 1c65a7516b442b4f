"""A user's reward of the tokens as a task, with one softmax per prefix."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.arrays import Array
from rl4llm.core.language import MAX_RESPONSES, PAD, Language, prefix_tree
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.ties import settled
from rl4llm.errors import UsageError, whole
from rl4llm.tasks.calls import Checked, Reference, numbers
from rl4llm.toy_language import MAX_PROMPTS, content_tokens

Tokens = tuple[int, ...]


def custom_task(
    reward: Callable[[int, Tokens], ArrayLike],
    *,
    vocab: int = 5,
    length: int = 4,
    prompts: int = 1,
    eos: int | None = None,
    reference: Callable[[int, Tokens], ArrayLike] | Policy | Array | None = None,
    name: str = "custom",
) -> Task:
    """A task with any reward of the tokens, and one softmax per prefix.

    A function that draws random numbers is refused, since an exact sum would freeze one draw. Each call is
    made again while Python's, NumPy's and torch's generators are watched, so a draw that changes nothing is
    caught too. One that seeds a generator from its arguments passes. Rewards that differ by less than 1e-13
    of their size are made equal, so that 0.1 + 0.2 ties with 0.3.

    Args:
        reward: `reward(prompt, tokens)` returns a number, or several that are summed and that an estimator
            may see as `reward_parts`. The tokens are a tuple, with any end token.
        vocab: the number of tokens.
        length: the most tokens in a response. There may be up to 400,000 responses.
        prompts: how many there are. Functions get their number, from 0.
        eos: the token that ends a response, if any.
        reference: `reference(prompt, prefix)` returns the next token's probabilities, (vocab,). It may
            instead be a policy or logits of shape (prompt, state, token). None is uniform.
        name: what tables call it.

    Returns:
        The `Task`.
    """
    check_sizes(vocab, length, prompts, eos)
    language = prefix_tree(vocab, length, eos, prompts, "use finite_state_task for long responses")
    responses = [tuple(t for t in row if t != PAD) for row in language.responses(MAX_RESPONSES).tolist()]
    task = scored_task(name, language, reward, responses, prompts)
    if callable(reference):
        prefixes: list[Tokens] = [()]
        for parent in range(language.layer_offsets[-2]):
            prefixes += [(*prefixes[parent], token) for token in range(vocab) if token != eos]
        given = Reference(reference, vocab)
        reference = given.logits([[given(x, prefix) for prefix in prefixes] for x in range(prompts)])
    return replace(task, reference=task.policy(reference))


def scored_task(
    name: str,
    language: Language,
    reward: Callable[[int, Tokens], ArrayLike],
    responses: list[Tokens],
    prompts: int,
) -> Task:
    """The task with a uniform reference. `responses` are the language's, as `reward` takes them."""
    checked = Checked("reward", reward, numbers)
    scores = [checked(x, tokens) for x in range(prompts) for tokens in responses]
    checked.confirm()
    if len(set(map(len, scores))) > 1:
        raise UsageError("reward must return one number, or the same count of numbers for every response")
    parts = settled(np.reshape(scores, (prompts, len(responses), 1, -1)))
    uniform = Policy(np.zeros((prompts, language.n_states, language.vocab)))
    return Task(name, language, uniform, settled(parts.sum(-1)), parts=parts if parts.shape[-1] > 1 else None)


def check_sizes(vocab: int, length: int, prompts: int, eos: int | None) -> None:
    content_tokens(vocab, length, eos=eos is not None)
    whole("prompts", prompts, 1, MAX_PROMPTS)
    if eos is not None:
        whole("eos", eos, 0, vocab - 1)
