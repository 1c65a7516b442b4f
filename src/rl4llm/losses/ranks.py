"""Data-parallel ranks inside this process, for code that calls `torch.distributed`.

Each rank is a thread with its own process group and random numbers. The ranks take turns: one runs
until it reaches a collective, then the next. So a run is repeatable, no socket is opened, and a
collective that some rank never joins is an error at once rather than a hang.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg as threaded

T = TypeVar("T")
_BACKEND = "rl4llm"


class _Group(threaded.ProcessLocalGroup):
    _device_types = (torch.device("cpu"),)


dist.Backend.register_backend(_BACKEND, lambda store, rank, size, _: _Group(rank, size), devices=["cpu"])


def on_ranks(count: int, work: Callable[[int], T]) -> list[T]:
    """`work(rank)` on each of `count` ranks, with the default process group set up.

    The first exception of any rank is raised here. However this ends, no rank is left running.
    Every rank starts from the caller's state of torch's random numbers, which is then restored.
    """
    turns, store = _Turns(count), dist.HashStore()
    results: dict[int, T] = {}

    def rank_main(rank: int) -> None:
        dist.init_process_group(_BACKEND, rank=rank, world_size=count, store=store)
        try:
            results[rank] = work(rank)
        finally:
            torch._C._distributed_c10d._unregister_all_process_groups()

    threads = [
        threading.Thread(target=turns.play, args=(rank, rank_main), name=f"rl4llm-rank-{rank}", daemon=True)
        for rank in range(count)
    ]
    with _threaded_world(turns):
        try:
            for thread in threads:
                thread.start()
            turns.over.wait()
        finally:
            turns.stop(threads)
    if turns.error is not None:
        raise turns.error
    return [results[rank] for rank in range(count)]


@contextmanager
def _threaded_world(turns: _Turns) -> Iterator[None]:
    """Hides the caller's own process group, if there is one."""
    with (
        torch.random.fork_rng(devices=[]),
        mock.patch.object(dist.distributed_c10d, "_world", threaded.ThreadLocalWorld()),
        mock.patch.object(threaded.ProcessLocalGroup, "_start_coll", turns.collective),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # each process group wraps it
    ):
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
        try:
            yield
        finally:
            torch._C._distributed_c10d._set_thread_isolation_mode(False)


class _Stopped(BaseException):
    """Unwinds a rank whose run has been abandoned."""


@dataclass
class _Collective:
    turns: _Turns
    operation: Any
    size: int
    data: dict[int, Any] = field(default_factory=dict)

    @property
    def done(self) -> bool:
        return len(self.data) == self.size

    def join(self, rank: int, data: Any) -> Any:
        self.data[rank] = data
        if self.done:
            self.operation.work([self.data[member] for member in range(self.size)])
        else:
            self.turns.wait_for(self)
        return threaded.ret_work(data)


class _Turns:
    """Lets one rank run at a time."""

    def __init__(self, count: int) -> None:
        self.error: BaseException | None = None
        self.over = threading.Event()
        self._current = 0
        self._go = [threading.Semaphore(int(rank == 0)) for rank in range(count)]
        self._random = [torch.get_rng_state()] * count
        self._unfinished: dict[int, _Collective | None] = dict.fromkeys(range(count))
        """What each rank is waiting for."""
        self._open: dict[tuple[Any, ...], _Collective] = {}

    def play(self, rank: int, rank_main: Callable[[int], None]) -> None:
        try:
            self._resume(rank)
            rank_main(rank)
            del self._unfinished[rank]
            self._pass_on()
        except _Stopped:
            pass
        except BaseException as error:
            self.error = self.error or error
            self.over.set()

    def collective(self, operation: Any, group: Any) -> _Collective:
        key = (group.pg_name, *dist.get_process_group_ranks(group))
        if key not in self._open or self._open[key].done:
            self._open[key] = _Collective(self, operation, group.size())
        first, mine = (type(each).__name__ for each in (self._open[key].operation, operation))
        if first != mine:
            raise RuntimeError(f"one rank calls {first} where another calls {mine}")
        return self._open[key]

    def wait_for(self, collective: _Collective) -> None:
        rank = self._current
        self._unfinished[rank], self._random[rank] = collective, torch.get_rng_state()
        self._pass_on()
        self._resume(rank)

    def stop(self, threads: list[threading.Thread]) -> None:
        """Unwind the ranks one by one, first the one that Ctrl-C found running."""
        interrupted, running = not self.over.is_set(), threads[self._current]
        self.over.set()
        if interrupted and running.ident is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(running.ident), ctypes.py_object(_Stopped)
            )
        for thread in sorted(threads, key=lambda thread: thread is not running):
            self._go[threads.index(thread)].release()
            if thread.ident is not None:
                thread.join()

    def _pass_on(self) -> None:
        if self.over.is_set():
            raise _Stopped
        ready = [rank for rank, awaited in self._unfinished.items() if awaited is None or awaited.done]
        if ready:
            self._current = ready[0]
            self._go[ready[0]].release()
        elif self._unfinished:
            rank, awaited = next(iter(self._unfinished.items()))
            name = type(awaited.operation).__name__ if awaited else "a collective"
            raise RuntimeError(
                f"the ranks would hang: rank {rank} waits in {name}, which another never joins"
            )
        else:
            self.over.set()

    def _resume(self, rank: int) -> None:
        self._go[rank].acquire()
        if self.over.is_set():
            raise _Stopped
        torch.set_rng_state(self._random[rank])
