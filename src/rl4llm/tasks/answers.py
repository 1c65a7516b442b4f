"""Questions with one right answer each as a model's task. Tokens and length follow from the answers."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.networks import needing_torch
from rl4llm.networks.text import Speller, is_a_chat
from rl4llm.tasks.model import model_task

_NUMBER = re.compile(r"-?[0-9]+([./][0-9]+)?")


class Question(NamedTuple):
    """`place` says where it was written, for messages."""

    prompt: Any
    answer: str
    place: str


def answers_task(
    model: str,
    questions: Sequence[Question],
    *,
    tokens: Sequence[str] | None = None,
    end: str | None = None,
    length: int | None = None,
    chat: bool = False,
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> tuple[Task, str]:
    """The task, and its tokens in words. It pays 1 for the answer, with any space around it.

    Args:
        end: a token's text, or "none". By default a newline, or in a chat the token that ends a turn.
        options: the rest of `model_task`'s.
    """
    speller = Speller(lambda: needing_torch("loading").load_tokenizer(tokenizer, model, trust_remote_code))
    chatting = chat or any(is_a_chat(each.prompt) for each in questions)
    # After "Answer:" a model writes " B", with its space.
    spaced = not chatting and all(isinstance(p, str) and not p[-1].isspace() for p, _, _ in questions)
    content = list(map(speller.token, tokens)) if tokens else _tokens(speller, questions, spaced)
    if end is None:
        last = speller.turn_end() if chatting else speller.single("\n")
        last = speller.tokenizer.eos_token_id if last is None else last
    else:
        last = None if end.lower() == "none" else speller.token(end)
    content = [each for each in content if each != last]
    sizes = [_shortest(speller, content, each) for each in questions]
    length = max(sizes) if length is None else length
    for question, size in zip(questions, sizes, strict=True):
        if size > length or (last is None and size < length):
            fix = f"raise --length to {size}" if size > length else "give an --end token, so that it can stop"
            raise UsageError(
                f"{question.place}: the answer {question.answer!r} takes {size} token{'s' * (size > 1)}, "
                f"and the length is {length}: {fix}"
            )

    def reward(prompt: int, ids: tuple[int, ...]) -> float:
        return float(speller.spelled(each for each in ids if each != last) == questions[prompt].answer)

    task = model_task(
        model,
        [each.prompt for each in questions],
        tokens=content,
        end=last,
        length=length,
        reward=reward,
        tokenizer=speller.tokenizer,
        chat=chat,
        trust_remote_code=trust_remote_code,
        **options,
    )
    ending = "no end token" if last is None else f"ended by {_shown(speller, [last])}"
    return task, f"responses use the tokens {_shown(speller, content)}, {ending}, at length {length}"


def _shown(speller: Speller, ids: Sequence[int]) -> str:
    return " ".join([repr(speller.tokenizer.decode([each])) for each in ids[:16]] + ["..."] * (len(ids) > 16))


def _tokens(speller: Speller, questions: Sequence[Question], spaced: bool) -> list[int]:
    """The digits for numbers, the options' letters for letters, or else the answers' own tokens."""
    answers = list(dict.fromkeys(each.answer for each in questions))
    if all(map(_NUMBER.fullmatch, answers)):
        return list(map(speller.token, dict.fromkeys(string.digits + "".join(answers))))
    for alphabet in (string.ascii_uppercase[:10], string.ascii_lowercase[:10]):
        if set(answers) <= set(alphabet):
            count = 1 + max(map(alphabet.index, answers))
            text = "\n".join(_text(each.prompt) for each in questions)
            while count < len(alphabet) and re.search(rf"(?<![^\s(\[]){alphabet[count]}[.):\]]", text):
                count += 1
            answers = list(alphabet[:count])
    if len(answers) == 1:
        raise UsageError(
            f"every answer is {answers[0]!r}, so the other choices are unknown: list all in --tokens, "
            "or sample free text with `rl4llm plan`"
        )
    return list(dict.fromkeys(token for answer in answers for token in speller.pieces(" " * spaced + answer)))


def _text(prompt: Any) -> str:
    if is_a_chat(prompt):
        return "\n".join(str(each.get("content")) for each in prompt if isinstance(each, dict))
    return str(prompt)


def _shortest(speller: Speller, content: Sequence[int], question: Question) -> int:
    """The fewest of these tokens that spell the answer."""
    answer = question.answer
    own = [ids for ids in map(speller.pieces, (answer, f" {answer}")) if set(ids) <= set(content)]
    # The tokenizer's own spelling may cut a character in two, which the search below cannot follow.
    sizes = [len(ids) for ids in own if speller.spelled(ids) == answer]
    found: dict[str, tuple[int, ...]] = {"": ()}
    waiting: list[tuple[int, ...]] = [()]
    for ids in waiting:
        for longer in ((*ids, token) for token in content):
            text = speller.tokenizer.decode(list(longer), clean_up_tokenization_spaces=False).lstrip()
            if text.rstrip() == answer:
                return min([len(longer), *sizes])
            if answer.startswith(text) and text not in found:
                found[text] = longer
                waiting.append(longer)
    if sizes:
        return min(sizes)
    raise UsageError(
        f"{question.place}: the tokens {_shown(speller, content)} cannot spell the "
        f"answer {answer!r}: add what it needs to --tokens"
    )
