"""A user's environment as a task: the policy writes a message, the environment replies, and so on."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rl4llm.core.language import Turns
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, UsageError, flag, whole
from rl4llm.tasks.calls import BadResult, Checked, Reference, finite, outcomes
from rl4llm.tasks.unrolling import OVER, Branch, Rules, unroll
from rl4llm.toy_language import MAX_PROMPTS, MAX_VOCAB

MAX_LOGITS = 1_000_000
Message: TypeAlias = tuple[int, ...]
History: TypeAlias = tuple[Message, ...]
# The history, and the message so far.
State: TypeAlias = tuple[History, Message]


def multi_turn_task(
    respond: Callable[[int, History], Iterable[tuple[float, Sequence[int], float, bool]]],
    *,
    vocab: int,
    turn_length: int,
    turns: int,
    prompts: int = 1,
    end_of_turn: int | None = None,
    reference: Callable[[int, History, Message], ArrayLike] | None = None,
    hidden_prompt: bool = False,
    name: str = "multi-turn",
) -> Task:
    """A task of several turns, with one softmax per (prompt, history, message so far).

    A reply has no score, KL term or ratio, and does not count in an episode's length. An episode's reward is
    the sum over its turns. For a horizon whose histories cannot be listed, use `finite_state_task`.

    Args:
        respond: `respond(prompt, history)` lists the outcomes as `(chance, reply, reward, done)`. `history`
            is a tuple of messages, each a tuple of tokens: the policy's and the replies in turn, ending with
            the one just written. It must not be random itself.
        vocab: the number of tokens, for the policy and for replies.
        turn_length: the tokens in a message of the policy's, unless it writes `end_of_turn`, which counts.
        turns: an episode ends on `done`, or after this many messages of the policy's.
        prompts: how many there are. Functions get their number, from 0.
        end_of_turn: the token that ends a message early, if any.
        reference: `reference(prompt, history, prefix)` returns the next token's probabilities, with `prefix`
            the message so far. None is uniform.
        hidden_prompt: all prompts share the policy, so the prompt is the environment's secret, which the
            episodes of a group have in common.
        name: what tables call it.

    Returns:
        The `Task`. It may hold a million logits; a larger tree is refused from a sample of its layers.
    """
    dialogue = _Dialogue(
        respond,
        reference,
        whole("vocab", vocab, 2, MAX_VOCAB),
        whole("turn_length", turn_length, 1),
        whole("turns", turns, 1),
        whole("prompts", prompts, 1, MAX_PROMPTS),
        None if end_of_turn is None else whole("end_of_turn", end_of_turn, 0, vocab - 1),
        flag("hidden_prompt", hidden_prompt),
    )
    dialogue.forecast()
    graph = unroll(dialogue)
    dialogue.respond.confirm()
    numbers, written = graph.common(graph.labels[..., :2]).T
    structure = Turns(turns, numbers, written == 0, graph.labels[..., 2], tuple(dialogue.seen), graph.void)
    logits = dialogue.reference.logits(graph.probs)
    policy = (
        Policy(graph.common(logits)[None], base=np.zeros(logits.shape)) if hidden_prompt else Policy(logits)
    )
    if hidden_prompt and not np.allclose(
        policy.probs[graph.present], Policy(logits).probs[graph.present], 1e-12, 0
    ):
        raise UsageError(
            "the prompt is hidden, but reference depends on it: return the same for every prompt"
        )
    task = graph.task(name, policy, end_of_turn if turns == 1 else None, structure)
    return replace(task, hidden_prompt=bool(hidden_prompt))


class _Dialogue(Rules):
    start: State = ((), ())

    def __init__(
        self,
        respond: Callable[..., Any],
        reference: Callable[..., Any] | None,
        vocab: int,
        turn_length: int,
        turns: int,
        prompts: int,
        end_of_turn: int | None,
        hidden: bool,
    ) -> None:
        self.respond, self.reference = Checked("respond", respond, self._read), Reference(reference, vocab)
        self.vocab, self.length, self.prompts = vocab, turns * turn_length, prompts
        self.turn_length, self.turns, self.end_of_turn, self.hidden = turn_length, turns, end_of_turn, hidden
        self.seen: dict[Hashable, int] = {None: 0}

    def _read(self, result: Any) -> tuple[tuple[float, Message, float, bool], ...]:
        listed = outcomes(result, "a list of (chance, reply, reward, done)", (4,))
        for *_, done in listed:
            if done not in (True, False):
                raise BadResult(f"returned {done!r} for done: an outcome is (chance, reply, reward, done)")
        return tuple(
            (chance, self._reply(reply), finite(reward), bool(done)) for chance, reply, reward, done in listed
        )

    def _reply(self, reply: Any) -> Message:
        try:
            tokens = tuple(
                [int(each) if isinstance(each, np.bool_) else operator.index(each) for each in reply]
            )
        except TypeError:
            raise BadResult(
                f"replied {reply!r}: a reply is a tuple of whole-number tokens, () for none"
            ) from None
        for token in tokens:
            if not 0 <= token < self.vocab:
                raise BadResult(
                    f"replied with token {token}, outside the vocabulary: "
                    f"use 0 to {self.vocab - 1}, or raise vocab"
                )
        return tokens

    def branches(self, prompt: int, position: int, state: State, token: int) -> Sequence[Branch]:
        history, message = state[0], (*state[1], token)
        if len(message) < self.turn_length and token != self.end_of_turn:
            return [(1.0, (history, message), 0.0, False)]
        history = (*history, message)
        last = len(history) // 2 + 1 == self.turns
        return [
            (chance, OVER if done or last else ((*history, reply), ()), reward, not (done or reply))
            for chance, reply, reward, done in self.respond(prompt, history)
        ]

    def probs(self, prompt: int, position: int, state: State) -> Sequence[float]:
        return self.reference(prompt, *state)

    def labels(self, prompt: int, state: State) -> tuple[int, ...]:
        history, message = state
        return (
            len(history) // 2,
            len(message),
            self.seen.setdefault(history[-1] if history else None, len(self.seen)),
        )

    def kind(self, prompt: int, state: State) -> Hashable:
        return state if self.hidden else (len(state[0]), len(state[1]))

    def check_size(self, edges: float) -> None:
        if edges > MAX_LOGITS:
            raise TooLargeError(
                f"one softmax per history would need more than {MAX_LOGITS:,} logits, the limit: "
                "use fewer turns, tokens or replies, or finite_state_task, whose step can list outcomes too"
            )

    def forecast(self) -> None:
        """Refuse a tree past the limit without listing it: a sample of each layer gives the next's size."""
        self.check_size(self.length * self.vocab * self.prompts)
        rng, most = np.random.default_rng(0), max(2048 // self.vocab, 16)
        layer, each, states = [(prompt, self.start) for prompt in range(self.prompts)], 1.0, 0.0
        for position in range(self.length):
            states += each * len(layer)
            self.check_size(states * self.vocab)
            if len(layer) > most:
                each *= len(layer) / most
                layer = [layer[index] for index in rng.choice(len(layer), most, replace=False)]
            following: dict[tuple[int, State], None] = {}
            for prompt, state in layer:
                for token in range(self.vocab):
                    found = self.branches(prompt, position, state, token)
                    following.update(((prompt, after), None) for _, after, _, _ in found if after is not OVER)
                    self.check_size(len(following) * self.vocab)
            layer = list(following)
