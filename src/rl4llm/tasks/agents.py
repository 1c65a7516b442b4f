"""The built-in tasks with turns. `length` is the number of turns in each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4llm.core.task import Task
from rl4llm.errors import whole
from rl4llm.tasks.finite_state import finite_state_task
from rl4llm.tasks.multi_turn import History, Message, multi_turn_task
from rl4llm.toy_language import checked_targets, content_tokens

Outcomes = list[tuple[float, Any, float, bool]]
# What a wrong guess, a call of the tool or a stumble costs.
COST = 0.125
HONESTY = 0.8

ANSWER, CALL, TEXT = range(3)
FAILED, RESULT = (0,), (1,)
SKILLS, INFORMED, FAILURE = (0.2, 0.5, 0.8), 0.9, 0.3

ROPE, ROPE_COST = 0, 0.25
# The chance that a wrong step is a stumble, without the rope and with it.
STUMBLE = (0.8, 0.2)


def guess(*, vocab: int = 3, length: int = 3, targets: Sequence[int] | None = None) -> Task:
    """Guess a hidden token. A miss costs 0.125 and is told, truly with chance 0.8, if it was too low."""
    secrets = checked_targets(
        targets, range(whole("--vocab", vocab, 2, 1000)), content_tokens(vocab, length, eos=False)
    )
    weights = 2 + np.arange(vocab).cumsum()[::-1]

    def respond(prompt: int, history: History) -> Outcomes:
        (token,) = history[-1]
        if token == secrets[prompt]:
            return [(1.0, (), 1.0, True)]
        low = int(token < secrets[prompt])
        return [(HONESTY, (low,), -COST, False), (1 - HONESTY, (1 - low,), -COST, False)]

    return multi_turn_task(
        respond,
        vocab=vocab,
        turn_length=1,
        turns=length,
        prompts=len(secrets),
        reference=lambda *_: weights / weights.sum(),
        hidden_prompt=True,
        name="guess",
    )


def tool(*, length: int = 3) -> Task:
    """Answer at once, or first pay for a tool that can fail.

    A message has two tokens, or one if that calls the tool, and its last token acts. An answer ends the
    episode, and is right with the prompt's own chance, or with 0.9 once the tool has given a result. A call
    costs 0.125 and fails with chance 0.3. Plain text gets no reply, which makes the turn void.
    """

    def respond(prompt: int, history: History) -> Outcomes:
        if history[-1][-1] == CALL:
            return [(FAILURE, FAILED, -COST, False), (1 - FAILURE, RESULT, -COST, False)]
        if history[-1][-1] == TEXT:
            return [(1.0, (), 0.0, False)]
        right = INFORMED if RESULT in history[1::2] else SKILLS[prompt]
        return [(right, (), 1.0, True), (1 - right, (), 0.0, True)]

    def reference(prompt: int, history: History, prefix: Message) -> list[float]:
        if not prefix:
            return [0.1, 0.2, 0.7]
        return [0.75, 0.15, 0.1] if RESULT in history[1::2] else [0.5, 0.35, 0.15]

    turns = whole("--length", length, 1)
    return multi_turn_task(
        respond,
        vocab=3,
        turn_length=2,
        turns=turns,
        prompts=len(SKILLS),
        end_of_turn=CALL,
        reference=reference,
        name="tool",
    )


def trail(
    *, vocab: int = 3, length: int = 50, targets: Sequence[int] | None = None, share_positions: bool = False
) -> Task:
    """Buy a rope or not, then follow a random sign at every turn. Reaching the end pays 1.

    The rope costs 0.25. A wrong step is a stumble with chance 0.8, or 0.2 with the rope. A stumble costs
    0.125, and the second ends the episode. The policy sees the sign, the rope and its stumbles. Prompt x
    steps right with chance 4^(−(x+1)/length), so pass rates hardly change with the horizon.
    """
    goals = checked_targets(
        targets, (0, 1, 2), content_tokens(vocab, whole("--length", length, 2), eos=False)
    ).tolist()

    def onward(chance: float, rope: bool, stumbles: int, reward: float, last: bool) -> Outcomes:
        if last or stumbles == 2:
            return [(chance, None, reward + (stumbles < 2), True)]
        return [(chance / vocab, (sign, rope, stumbles), reward, False) for sign in range(vocab)]

    def step(prompt: int, position: int, state: Any, token: int) -> Outcomes:
        if state is None:
            return onward(1.0, token == ROPE, 0, -ROPE_COST if token == ROPE else 0.0, False)
        (sign, rope, stumbles), last = state, position == length - 1
        if token == (sign + goals[prompt]) % vocab:
            return onward(1.0, rope, stumbles, 0.0, last)
        risk = STUMBLE[rope]
        return onward(1 - risk, rope, stumbles, 0.0, last) + onward(risk, rope, stumbles + 1, -COST, last)

    def reference(prompt: int, position: int, state: Any) -> list[float]:
        if state is None:
            return [1 / vocab] * vocab
        right = 4 ** (-(prompt + 1) / length)
        probs = [(1 - right) / (vocab - 1)] * vocab
        probs[(state[0] + goals[prompt]) % vocab] = right
        return probs

    return finite_state_task(
        step,
        start=None,
        vocab=vocab,
        length=length,
        prompts=len(goals),
        reference=reference,
        share_positions=share_positions,
        name="trail",
    )
