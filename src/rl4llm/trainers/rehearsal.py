"""One tiny batch before an audit, so that a trainer's objection to its options is a one-line error."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from rl4llm.errors import UsageError
from rl4llm.losses.script import ROLES, Script
from rl4llm.losses.target import Traits
from rl4llm.usercode.loading import describe


def rehearse(name: str, run: Callable[[Script], object], hint: str = "") -> None:
    try:
        run(tiny_script())
    except Exception as error:
        raise objection(name, error, hint) from error


@contextmanager
def silenced() -> Iterator[None]:
    """A logger made before the audit holds the real stderr, and would repeat itself for every batch."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def objection(name: str, error: BaseException, hint: str = "") -> UsageError:
    cause = f"{name} cannot run with this configuration: {describe(error)}"
    return UsageError(f"{cause.rstrip('.')}. {hint}" if hint else cause)


def tiny_script() -> Script:
    vocab, eos = Traits.vocab, Traits.eos_id
    return Script(
        token_ids=np.array([[1, eos], [2, eos]]),
        lengths=np.array([2, 2]),
        mask=np.ones((2, 2), dtype=bool),
        tables=dict.fromkeys(ROLES, np.full((2, 2, vocab), -np.log(vocab))),
        rewards=np.array([1.0, 0.0]),
        advantages=np.zeros(2),
        group_ids=np.zeros(2, dtype=np.int64),
        values=np.zeros((2, 2)),
        eos_id=eos,
        pad_id=Traits.pad_id,
    )
