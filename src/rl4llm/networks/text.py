"""Prompts and tokens, given as text or as ids."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.usercode.loading import describe

# The marks that open and close a reasoning model's thinking.
_THINKING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
}
# Stands for an answer, to see what a chat template puts around one.
_ANSWER = "0123456789876543210"


class Speller:
    """Turns text into ids. It asks for its tokenizer only if it meets text."""

    def __init__(self, load: Callable[[], Any], template_options: Mapping[str, Any] | None = None) -> None:
        self._load, self.template_options = load, template_options or {}

    @cached_property
    def tokenizer(self) -> Any:
        return self._load()

    def pieces(self, text: str) -> list[int]:
        """The ids of text that follows other text."""
        ids = list(self.tokenizer.encode(text, add_special_tokens=False))
        # SentencePiece puts a mark for "a word starts" before text that stands alone.
        return ids[1:] if len(ids) > 1 and not self.tokenizer.decode(ids[:1]) else ids

    def single(self, text: str) -> int | None:
        """The id of text that is one token."""
        ids = self.pieces(text)
        return ids[0] if len(ids) == 1 and self.spelled(ids) == text.strip() else None

    def spelled(self, ids: Any) -> str:
        """The text, without the space around it."""
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False).strip()

    def token(self, token: Any) -> int:
        if not isinstance(token, str):
            return _id(token, "a token")
        if (found := self.single(token)) is None:
            parts = [self.tokenizer.decode([each]) for each in self.pieces(token)]
            raise UsageError(
                f"{token!r} is not one token of this model, which writes it as {parts}: "
                "list its parts one by one, or choose another"
            )
        return found

    def prompt(self, prompt: Any, chat: bool, answering: bool = False) -> tuple[int, ...]:
        """From text, a list of chat messages, or ids.

        Args:
            prompt: any of those.
            chat: text is the user's one message.
            answering: a chat goes on to where the answer starts, past an empty thinking block.
        """
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        elif not hasattr(prompt, "__len__") or isinstance(prompt, Mapping) or getattr(prompt, "ndim", 1) != 1:
            raise UsageError(f"a prompt is text or a list of ids, not {prompt!r}: give a list of prompts")
        elif is_a_chat(prompt):
            text = self._up_to_answer(list(prompt)) if answering else self._templated(list(prompt), True)
            ids = self.tokenizer.encode(text, add_special_tokens=False)
        else:
            ids = [_id(each, "a prompt's token") for each in prompt]
        if not ids:
            raise UsageError("a prompt is empty, so the model has nothing to go on from: give it a token")
        return tuple(ids)

    def turn_end(self) -> int | None:
        """The token with which the chat template ends an answer, which need not be the EOS."""
        after = self._around_answer([{"role": "user", "content": "?"}])[1]
        ids = [each for each in self.pieces(after) if self.spelled([each])]
        marks = {*self.tokenizer.all_special_ids, *self.tokenizer.get_added_vocab().values()}
        if ids and ids[0] != self.tokenizer.unk_token_id and (ids[0] in marks or len(ids) == 1):
            return ids[0]
        return self.tokenizer.eos_token_id

    def _up_to_answer(self, messages: list[Any]) -> str:
        text = self._templated(messages, True, enable_thinking=False)
        closed = self._templated(messages, False)
        # What opens the answer: all from where the two first differ. The user's own words may hold any mark.
        opening = text[next((at for at, each in enumerate(text) if each != closed[at : at + 1]), len(text)) :]
        for start, end in _THINKING.items():
            if end in opening:
                return text
            if start in opening:
                return f"{text}\n{end}\n\n"
        # Some templates write the empty block, or name the answer's channel, only in a finished turn.
        before = self._around_answer(messages)[0]
        if before.startswith(text) and before[len(text) :].strip():
            return before
        # Others leave the block to the model, and show it only by cutting it from earlier turns.
        if text == self._templated(messages, True, enable_thinking=True):
            for start, end in _THINKING.items():
                if end in str(self.tokenizer.chat_template) and self.single(start) is not None:
                    return f"{text}{start}\n\n{end}\n\n"
        return text

    def _around_answer(self, messages: list[Any]) -> tuple[str, str]:
        """What the template writes before and after the answer to these messages."""
        text = self._templated([*messages, {"role": "assistant", "content": _ANSWER}], False)
        before, found, after = text.rpartition(_ANSWER)
        return (before, after) if found else ("", "")

    def _templated(self, messages: Any, opened: bool, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "this model has no chat template: leave out --chat, and give prompts as plain text"
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opened, **{**options, **self.template_options}
            )
        except Exception as error:
            raise UsageError(
                f"the chat template failed ({describe(error)}): give each message a role and a content"
            ) from error


def is_a_chat(prompt: Any) -> bool:
    return isinstance(prompt, Iterable) and any(isinstance(each, Mapping) for each in prompt)


def _id(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool) and (index := operator.index(value)) >= 0:
            return index
    except TypeError:
        pass
    raise UsageError(f"{what} is text or an id from 0, not {value!r}")
