"""Prompts and tokens, given as text or as ids."""

import operator
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.usercode.loading import describe


class Speller:
    """Turns text into ids. It asks for its tokenizer only if it meets text."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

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

    def prompt(self, prompt: Any, chat: bool) -> tuple[int, ...]:
        """From text, a list of chat messages, or ids. With `chat`, text is the user's one message."""
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        elif not hasattr(prompt, "__len__") or isinstance(prompt, Mapping) or getattr(prompt, "ndim", 1) != 1:
            raise UsageError(f"a prompt is text or a list of ids, not {prompt!r}: give a list of prompts")
        elif len(prompt) and isinstance(prompt[0], Mapping):
            ids = self.tokenizer.encode(self._templated(prompt), add_special_tokens=False)
        else:
            ids = [_id(each, "a prompt's token") for each in prompt]
        if not ids:
            raise UsageError("a prompt is empty, so the model has nothing to go on from: give it a token")
        return tuple(ids)

    def _templated(self, messages: Any) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "this model has no chat template: leave out --chat, and give prompts as plain text"
            )
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:
            raise UsageError(
                f"the chat template failed ({describe(error)}): give each message a role and a content"
            ) from error


def _id(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool) and (index := operator.index(value)) >= 0:
            return index
    except TypeError:
        pass
    raise UsageError(f"{what} is text or an id from 0, not {value!r}")
