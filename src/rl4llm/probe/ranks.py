"""How the ranks measure together, so that one that fails leaves none waiting.

A rank may fail between any two collectives, its own or those inside FSDP2, DTensor and the trainer's loss. So
while the probe runs, every collective is preceded by a vote in which each rank says what it is about to do. A
rank that fails votes once more, with its cause. The others meet that vote in place of the one that they
expected, and all give up at the same point.
"""

from __future__ import annotations

import itertools
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from rl4llm.probe.failure import AllStopError, cause_of

T = TypeVar("T")

# How long a rank waits, the first time, to learn whether the others have a probe at all.
ROLL_CALL_SECONDS = 60.0
_COLLECTIVE = re.compile(r"_?(all_?gather|all_?reduce|all_?to_?all|reduce|broadcast|barrier|gather|scatter)")
# DTensor and the functional collectives call these operators, which reach the process group from C++.
_OPERATORS = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_COLLECTIVE_OPERATORS = (
    *(
        "all_reduce",
        "all_reduce_",
        "all_reduce_coalesced",
        "all_reduce_coalesced_",
        "broadcast",
        "broadcast_",
    ),
    *("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    *("all_to_all_single", "shard_dim_alltoall"),
)
_FAILED = "a failure"
_roll_calls = itertools.count()


class Ranks:
    """The processes of the default process group, or this one alone.

    Args:
        schedule: What the ranks' probes must have in common to measure the same steps.
    """

    def __init__(self, schedule: str = "") -> None:
        self._schedule = schedule
        self._met = self._voting = False
        self._failure: str | None = None
        self._device = torch.device("cpu")

    @property
    def size(self) -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.size > 1 else 0

    def gather(self, value: T) -> list[T]:
        """Each rank's value, inside `together`. Tensors must be on the CPU."""
        return self._vote("an exchange", value) if self.size > 1 else [value]

    @contextmanager
    def together(self, model: torch.nn.Module) -> Iterator[None]:
        """A block that every rank enters, and that all finish or all leave with `AllStopError`."""
        if self.size == 1:
            yield
            return
        self._device = next((p.device for p in model.parameters()), self._device)
        self._met = self._met or self._roll_call()
        try:
            with ExitStack() as patches:
                for owner, name in _collectives():
                    patches.enter_context(mock.patch.object(owner, name, self._voted(owner, name)))
                yield
        except Exception as error:
            self._vote(_FAILED, cause_of(error))
        self._vote("the end")

    def _voted(self, owner: Any, name: str) -> Callable[..., Any]:
        collective, ours = getattr(owner, name), threading.current_thread()

        def call(*args: Any, **kwargs: Any) -> Any:
            # Autograd's threads are not Python's. One that is, such as a checkpoint's writer, is not ours.
            thread = threading.current_thread()
            if not self._voting and (thread is ours or thread.name.startswith("Dummy")):
                parts = (part for arg in args for part in (arg if isinstance(arg, list) else [arg]))
                self._vote(f"{name} of {sum(part.numel() for part in parts if torch.is_tensor(part))}")
            return collective(*args, **kwargs)

        # Torch also looks an operator's overloads up by name, as in `all_reduce.default`.
        for overload in getattr(collective, "overloads", tuple)():
            setattr(call, overload, getattr(collective, overload))
        return call

    def _vote(self, action: str, value: Any = None) -> list[Any]:
        if self._failure is None:
            votes: list[Any] = [None] * self.size
            self._voting = True
            try:
                with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                    dist.all_gather_object(votes, (action, value))
            finally:
                self._voting = False
            self._failure = _disagreement(votes)
        if self._failure is not None:
            raise AllStopError(self._failure)
        return [value for _, value in votes]

    def _roll_call(self) -> bool:
        """Through the store, where waiting can end: a collective would hang if a rank had no probe."""
        store = dist.distributed_c10d._get_default_store()
        key = f"rl4llm-probe/{next(_roll_calls)}/{self._schedule}"
        everyone = store.add(f"{key}/present", 1) == self.size
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while not everyone and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.01)
        # The first verdict stands, so a rank that comes late agrees with those that gave up.
        if store.compare_set(key, "", "all" if everyone else "some") != b"all":
            raise AllStopError(
                f"not every rank reached the probe within {ROLL_CALL_SECONDS:g} seconds; "
                "give each rank one, with the same `every`"
            )
        return True


def _collectives() -> list[tuple[Any, str]]:
    """Where each way from Python to a collective can be patched."""
    methods = [(dist.ProcessGroup, name) for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name)]
    spaces = (getattr(torch.ops, space) for space in _OPERATORS)
    return methods + [
        (each, name) for each in spaces for name in _COLLECTIVE_OPERATORS if hasattr(each, name)
    ]


def _disagreement(votes: list[tuple[str, Any]]) -> str | None:
    causes = {rank: cause for rank, (action, cause) in enumerate(votes) if action == _FAILED}
    if causes:
        rank, cause = next(iter(causes.items()))
        return cause if list(causes.values()) == [cause] * len(votes) else f"on rank {rank}, {cause}"
    for rank, (action, _) in enumerate(votes):
        if action != votes[0][0]:
            return (
                f"the ranks' passes differ: rank 0 reaches {votes[0][0]} where rank {rank} reaches {action}"
            )
    return None
