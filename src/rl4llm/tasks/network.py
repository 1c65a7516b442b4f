"""A task whose table is replaced by a small transformer, fitted to it."""

import hashlib
from dataclasses import replace

import numpy as np

from rl4llm import metrics
from rl4llm.core import passes
from rl4llm.core.arrays import Array
from rl4llm.core.language import UNUSED, Language
from rl4llm.core.network import paths_of
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, unknown, whole
from rl4llm.networks.transformer import Transformer, arithmetic
from rl4llm.plumbing.spelling import canonical

# Of (prompt, prefix, token).
MAX_LOGITS = 120_000
_REMEMBERED = 16
# A sweep builds its task again for every cell.
_fits: dict[bytes, Array] = {}


def with_network(task: Task, network: str, seed: int = 0) -> Task:
    """The same language and rewards, with the network as the reference."""
    if canonical(str(network)) != "transformer":
        raise unknown("network", str(network), ["transformer"], "A Hugging Face model is given with --model.")
    if task.reference.about is not None:
        raise UsageError(f"the policy of {task.name} is a network already: leave out --network")
    tree = _as_tree(task)
    paths, inputs = paths_of(tree.language), _inputs(tree)
    flows = passes.flows(tree.language, tree.reference, passes.forward(tree.language, tree.reference.probs))
    params = _fitted(inputs, paths, flows, whole("--network-seed", seed, 0))
    policy = Transformer(params[None, None], paths=paths, inputs=inputs, vocab=task.language.vocab, seed=seed)
    policy = replace(policy, fit_kl=float(metrics.kl(tree, tree.reference, policy).mean()))
    return _with_reference(tree, policy)


def _fitted(inputs: Array, paths: Array, flows: Array, seed: int) -> Array:
    described = repr((seed, flows.shape)).encode()
    key = hashlib.sha256(b"".join([described, inputs.tobytes(), paths.tobytes(), flows.tobytes()])).digest()
    if key not in _fits:
        if len(_fits) == _REMEMBERED:
            del _fits[next(iter(_fits))]
        _fits[key] = arithmetic().fitted(inputs, paths, flows, seed)
    return _fits[key].copy()


def _with_reference(task: Task, policy: Policy) -> Task:
    gold, unshifted = (each and _with_reference(each, policy) for each in (task.gold, task.unshifted))
    return replace(task, reference=policy, gold=gold, unshifted=unshifted)


def _inputs(task: Task) -> Array:
    """The last token, or the prompt before the first; the position; and with turns, what was seen last."""
    language = task.language
    places = np.nonzero(language.next_state >= 0)
    tokens = np.zeros((task.n_prompts, language.n_states), dtype=int)
    tokens[:, language.next_state[places]] = places[2] // language.branches
    tokens[:, 0] = language.vocab + (0 if task.hidden_prompt else np.arange(task.n_prompts))
    columns = [tokens, tokens.max() + 1 + language.positions]
    if language.turns is not None and language.episodic:
        seen = language.turns.observations.astype(int).clip(min=0)
        columns.append(columns[1].max() + 1 + (seen.max(0) if task.hidden_prompt else seen))
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


def _check_size(task: Task, states: int) -> None:
    if task.n_prompts * states * task.language.vocab > MAX_LOGITS:
        raise TooLargeError(
            f"a network reads every prefix, and {task.name} would need more than {MAX_LOGITS:,} logits, the "
            "limit: lower --length, or try --share-positions, which takes any length"
        )


def _as_tree(task: Task) -> Task:
    """The task with one state for each prefix, since a network can tell all of them apart."""
    language = task.language
    _check_size(task, language.n_states)
    places = np.nonzero(language.next_state >= 0)
    links = np.unique([language.next_state[places], places[1], places[2] // language.branches], axis=1)
    if links.shape[1] == len(np.unique(links[0])):
        return task
    graphs = np.broadcast_to(language.next_state, (task.n_prompts, *language.next_state.shape[1:]))
    prompts = np.arange(task.n_prompts)[:, None]
    # A layer's originals, (prompt, state), with −1 where a prompt cannot be.
    origins, layers, offsets = np.zeros_like(prompts), [], [0]
    while origins.size:
        offsets.append(offsets[-1] + origins.shape[1])
        _check_size(task, offsets[-1])
        links = np.where(origins[..., None] < 0, UNUSED, graphs[prompts, origins])
        onward = (links >= 0).any(0)
        children = offsets[-1] + onward.cumsum().reshape(onward.shape) - 1
        layers.append((origins, np.where(links >= 0, children, links)))
        origins = links[:, onward].clip(min=-1)
    origins, links = (np.concatenate(each, axis=1) for each in zip(*layers, strict=True))
    tree = replace(
        language, next_state=links if language.episodic else links[:1], layer_offsets=np.array(offsets)
    )
    return _moved(task, tree, np.where(origins < 0, origins.max(0), origins))


def _moved(task: Task, tree: Language, origins: Array) -> Task:
    """The task on a tree of moves, each of whose states has an original for each prompt."""
    language, prompts = task.language, np.arange(task.n_prompts)[:, None]

    def take(table: Array | None, index: Array = origins) -> Array:
        return None if table is None else table[prompts % len(table), index]  # type: ignore[return-value]

    gold, unshifted = (each and _moved(each, tree, origins) for each in (task.gold, task.unshifted))
    if (turns := language.turns) is not None:
        turns = replace(
            turns,
            numbers=turns.numbers[origins[0]],
            opens=turns.opens[origins[0]],
            observations=take(turns.observations),
            void=take(turns.void),
        )
    tree = replace(tree, chances=take(language.chances), turns=turns)
    states, moves = tree.ending_moves
    endings = language.successors[prompts % len(language.successors), origins[:, states], moves]
    endings = (endings - language.n_states).clip(min=0)
    return replace(
        task,
        language=tree,
        reference=Policy(take(task.reference.logits)),
        outcomes=take(task.outcomes, endings),
        chances=take(task.chances, endings),
        parts=take(task.parts, endings),
        edge_rewards=take(task.edge_rewards),
        gold=gold,
        unshifted=unshifted,
    )
