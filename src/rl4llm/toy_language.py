"""The two enumerable testbeds, with one softmax per prefix.

Their design is that of the book *rl-for-llms* (github.com/ioannisantoniadis/rl-for-llms).
"""

from collections.abc import Sequence

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.language import Language, list_responses, prefix_tree
from rl4llm.core.optimum import best_of_n_logprobs, optimal_logprobs
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import grad_log_likelihood, trace
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, number, whole
from rl4llm.metrics import prefix_values, true_gradient

__all__ = [
    "best_of_n_logprobs",
    "default_testbed",
    "eos_testbed",
    "grad_log_likelihood",
    "optimal_logprobs",
    "prefix_values",
    "true_gradient",
]

CORPUS_SIZE = 4000
SMOOTHING = 0.5
MAX_VOCAB = 1000
MAX_PROMPTS = 1000
DEFAULT_TARGETS = (1, 2, 0, 0)
EOS_TARGETS = (0, 1, 2, 3)


def default_testbed(
    *,
    vocab: int = 5,
    length: int = 4,
    targets: Sequence[int] | None = None,
    seed: int = 1,
    concentration: float = 0.3,
) -> Task:
    """Responses of fixed length, right when their tokens sum to the prompt's target modulo `vocab`.

    For its reference, each prompt draws a Markov chain from a Dirichlet and 4,000 responses from that chain.
    The logits are log(count + 0.5) for each prefix.

    Args:
        vocab: the number of tokens.
        length: the tokens in a response.
        targets: one for each prompt; by default 1, 2, 0, 0.
        seed: of the reference's chains and responses.
        concentration: of the Dirichlet that the chains are drawn from. A lower one makes the reference surer.

    Returns:
        A `Task` with one softmax per prefix. It may hold 25 million logits, which at the defaults is 9
        tokens.
    """
    goals = checked_targets(targets, DEFAULT_TARGETS, content_tokens(vocab, length, eos=False))
    language = prefix_tree(vocab, length, None, len(goals), "use the chain task for long responses")
    right = list_responses(vocab, length, None).sum(-1) % vocab == goals[:, None]
    return _pretrained("default", language, right, seed, concentration)


def eos_testbed(
    *,
    vocab: int = 5,
    length: int = 6,
    targets: Sequence[int] | None = None,
    seed: int = 4,
    concentration: float = 0.6,
) -> Task:
    """The last token ends the response, which is right when it has content that sums to the target.

    The sum is modulo `vocab` − 1. The end token counts in the length, and a response that is cut at `length`
    tokens can still score. The reference is made as `default_testbed`'s is.

    Args:
        vocab: the number of tokens, the end token included.
        length: the most tokens in a response.
        targets: one for each prompt; by default 0, 1, 2, 3.
        seed: of the reference's chains and responses.
        concentration: of the Dirichlet that the chains are drawn from. A lower one makes the reference surer.

    Returns:
        A `Task` with one softmax per prefix.
    """
    eos = content_tokens(vocab, length, eos=True)
    goals = checked_targets(targets, EOS_TARGETS, eos)
    language = prefix_tree(vocab, length, eos, len(goals), "use the chain-eos task for long responses")
    responses = list_responses(vocab, length, eos)
    # The end token is 0 modulo itself, so only padding has to be left out of the sum.
    right = (responses.clip(0).sum(-1) % eos == goals[:, None]) & (responses[:, 0] != eos)
    return _pretrained("eos", language, right, seed, concentration)


def content_tokens(vocab: int, length: int, *, eos: bool) -> int:
    """How many tokens do not end a response, once the sizes are checked."""
    whole("--length", length, 1)
    return whole("--vocab", vocab, 2, MAX_VOCAB) - eos


def checked_targets(targets: Sequence[int] | None, default: Sequence[int], modulus: int) -> Array:
    """One target per prompt. The defaults wrap round in a small vocabulary; given ones must fit."""
    if targets is None:
        return np.array(default) % modulus
    if not 1 <= len(targets) <= MAX_PROMPTS:
        raise UsageError(f"--targets takes one target per prompt, from 1 to {MAX_PROMPTS:,} of them")
    return np.array([whole("each of --targets", target, 0, modulus - 1) for target in targets])


def markov_chain(rng: np.random.Generator, tokens: int, concentration: float) -> tuple[Array, Array]:
    """The first token's distribution and a transition matrix, drawn from a Dirichlet."""
    alpha = [number("--concentration", concentration, 0, above=True)] * tokens
    return rng.dirichlet(alpha), rng.dirichlet(alpha, size=tokens)


def _pretrained(name: str, language: Language, right: Array, seed: int, concentration: float) -> Task:
    """The task whose reference counts a corpus drawn from one Markov chain per prompt."""
    rng = np.random.default_rng(whole("--task-seed", seed, 0))
    outcomes = right[..., None].astype(float)
    single = Task(name, language, Policy(np.zeros(0)), outcomes[:1])
    counts = [trace(single, 0, _corpus(rng, language, concentration)).scatter(np.ones(1)) for _ in right]
    return Task(name, language, Policy(np.log(np.concatenate(counts) + SMOOTHING)), outcomes)


def _corpus(rng: np.random.Generator, language: Language, concentration: float) -> Array:
    first, transitions = markov_chain(rng, language.vocab, concentration)
    columns = [rng.choice(language.vocab, size=CORPUS_SIZE, p=first)]
    cumulative = transitions.cumsum(-1)
    for _ in range(language.length - 1):
        below = cumulative[columns[-1]] < rng.random(CORPUS_SIZE)[:, None]
        columns.append(np.minimum(below.sum(-1), language.vocab - 1))
    return np.stack(columns, axis=-1)
