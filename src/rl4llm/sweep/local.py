"""Cells on this machine's cores, in loky's worker processes. They talk over pipes, so no port is opened.

A pool fails all its jobs when one process dies. So each worker is a pool, and a death is one cell's.
"""

import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from functools import cache
from unittest.mock import patch

from loky import ProcessPoolExecutor

from rl4llm.sweep.cell import CRASHED, ONE_THREAD, Cell, Outcome, run_cell

ATTEMPTS = 3


def run_locally(cells: Sequence[Cell], workers: int) -> Generator[tuple[Cell, Outcome], None, None]:
    """Each cell with its outcome, as they finish."""
    waiting = deque((cell, 1) for cell in cells)
    running: dict[Future[Outcome], tuple[int, Cell, int]] = {}
    with tempfile.TemporaryDirectory(prefix="rl4llm-", ignore_cleanup_errors=True) as scratch:
        pools = [_pool(scratch) for _ in range(min(workers, len(cells)))]
        idle = list(range(len(pools)))
        try:
            finished: list[tuple[Cell, Outcome]] = []
            while waiting or running or finished:
                while waiting and idle:
                    place, (cell, attempt) = idle.pop(), waiting.popleft()
                    running[_submit(pools[place], cell)] = place, cell, attempt
                # Only now, so that no worker waits while an outcome is saved.
                while finished:
                    yield finished.pop()
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    place, cell, attempt = running.pop(future)
                    idle.append(place)
                    if not isinstance(future.exception(), BrokenExecutor):
                        finished.append((cell, future.result()))
                        continue
                    pools[place] = _pool(scratch)
                    if attempt < ATTEMPTS:
                        waiting.appendleft((cell, attempt + 1))
                    else:
                        finished.append((cell, CRASHED))
        finally:
            for pool in pools:
                pool.shutdown(kill_workers=True)


def _pool(scratch: str) -> ProcessPoolExecutor:
    """Ctrl-C is for the sweep to handle, and a user's `random.py` must not stand in for Python's."""
    safe = {"PYTHONSAFEPATH": "1"}
    environment = ONE_THREAD | safe | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1"}
    # The first pool starts loky's own helper, which frees its locks if the sweep is killed.
    with patch.dict(os.environ, safe, PYTHONWARNINGS="ignore"):
        return ProcessPoolExecutor(
            1, env=environment, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
        )


def _submit(pool: ProcessPoolExecutor, cell: Cell) -> Future[Outcome]:
    try:
        return pool.submit(_in_worker, cell, os.getpid())
    except BrokenExecutor as death:
        failed: Future[Outcome] = Future()
        failed.set_exception(death)
        return failed


def _in_worker(cell: Cell, sweep: int) -> Outcome:
    _settle(sweep)
    return run_cell(cell)


@cache
def _settle(sweep: int) -> None:
    """Users' prints go to standard error, and no worker outlives the sweep, even in the middle of a cell."""

    def watch() -> None:
        while os.getppid() == sweep:
            time.sleep(0.2)
        os._exit(0)

    os.dup2(2, 1)
    threading.Thread(target=watch, daemon=True).start()
