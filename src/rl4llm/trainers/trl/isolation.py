"""Keeping the audit's trainers apart from a real one in the same process.

Building any transformers config resets accelerate's process-wide state. Left so, a script that audits
its config and then trains with it would find itself on the CPU, with other random numbers.
"""

from __future__ import annotations

import os
import random
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import metadata
from typing import Any
from unittest import mock

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from rl4llm.trainers.loop import silenced

#: What a launcher such as torchrun or `accelerate launch` tells its processes.
_LAUNCHER = re.compile(
    r"(ACCELERATE|FSDP|PARALLELISM_CONFIG|PMI|OMPI_COMM|MV2_COMM)_.*|(LOCAL_)?(RANK|WORLD_SIZE)"
)


#: accelerate parses peft's metadata 14 times for each trainer: a quarter of an audit's time.
_package_metadata = cache(metadata.metadata)


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this is a fresh, silent process that sends no telemetry. Afterwards nothing has changed."""
    with (
        _one_process(),
        _random_numbers_kept(),
        silenced(),
        mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
        mock.patch.object(metadata, "metadata", _package_metadata),
    ):
        yield


@contextmanager
def _one_process() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"))
        for name in filter(_LAUNCHER.fullmatch, list(os.environ)):
            del os.environ[name]
        for kind in (PartialState, AcceleratorState, GradientState):
            stack.enter_context(mock.patch.dict(kind._shared_state, clear=True))
        yield


class _PerRank(threading.local):
    """A class attribute that is a dict of its own in each thread."""

    def __get__(self, instance: object, owner: type) -> dict[str, Any]:
        state: dict[str, Any] = self.__dict__.setdefault("state", {})
        return state


@contextmanager
def launched(ranks: int) -> Iterator[None]:
    """As if a launcher had started this many processes, each of which is a thread here."""
    count = str(ranks)
    with ExitStack() as stack:
        variables = {
            "WORLD_SIZE": count,
            "LOCAL_WORLD_SIZE": count,
            "LOCAL_RANK": "0",
            "OMP_NUM_THREADS": "1",
        }
        stack.enter_context(mock.patch.dict(os.environ, variables))
        for kind in (PartialState, AcceleratorState, GradientState):
            stack.enter_context(mock.patch.object(kind, "_shared_state", _PerRank()))
        yield


@contextmanager
def _random_numbers_kept() -> Iterator[None]:
    """Trainers seed every GPU too, even one that is first used later. Here they seed only the CPU."""
    python_random, numpy_random = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with (
            torch.random.fork_rng(devices=[]),
            mock.patch.object(torch, "manual_seed", torch.default_generator.manual_seed),
            mock.patch.object(torch.cuda, "manual_seed_all", return_value=None),
        ):
            yield
    finally:
        random.setstate(python_random)
        np.random.set_state(numpy_random)  # noqa: NPY002
