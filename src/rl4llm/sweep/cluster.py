"""Cells on a dask.distributed cluster. Only a client is started here, and a client listens on nothing."""

import queue
import re
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from importlib.util import find_spec
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.sweep.cell import CRASHED, Cell, Outcome, run_cell
from rl4llm.usercode.dependencies import fingerprints
from rl4llm.usercode.loading import describe

CONNECT_SECONDS = 10
# How often, with no cell finishing, to look at the cluster.
PATIENCE_SECONDS = 2
_ADDRESS = re.compile(r"((tcp|tls)://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>[0-9]{1,5})")


def check_scheduler(address: str) -> None:
    # Given no address, Dask would start a cluster of its own.
    if not (found := _ADDRESS.fullmatch(address)) or not 0 < int(found["port"]) < 2**16:
        raise UsageError(f"--scheduler takes an address such as tcp://127.0.0.1:8786, not {address!r}")
    if find_spec("distributed") is None:
        raise UsageError("--scheduler needs Dask: pip install 'rl4llm[sweep]'")


def _connected(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False, direct_to_workers=False)
    except (OSError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"cannot reach a Dask scheduler at {address} ({describe(error)}): start one, or check the address"
        ) from error


def fingerprints_on_cluster(keys: Sequence[str], address: str) -> list[dict[str, str | None]]:
    """Each worker's, since it is their files and packages that cells use; this machine's if none answers."""
    with _connected(address) as client:
        found = client.run(fingerprints, keys, on_error="ignore")
    return list(found.values()) or [fingerprints(keys)]


def run_on_cluster(
    cells: Sequence[Cell], address: str, say: Callable[[str], object]
) -> Generator[tuple[Cell, Outcome], None, None]:
    """Each cell with its outcome, as they finish. Dask itself runs again what a dead worker held."""
    with _connected(address) as client:
        try:
            # A cell that kills its worker takes its neighbours down too, so each suspect gets a run alone.
            suspects = []
            for cell, outcome in _run(client, cells, say):
                if outcome is CRASHED:
                    suspects.append(cell)
                else:
                    yield cell, outcome
            for cell in suspects:
                yield from _run(client, [cell], say)
        except (CancelledError, OSError) as error:
            raise UsageError(
                f"lost the Dask scheduler at {address}: the finished cells are kept, so run the sweep again"
            ) from error


def _run(client: Any, cells: Sequence[Cell], say: Callable[[str], object]) -> Iterator[tuple[Cell, Outcome]]:
    """Few cells are out at a time, so that a sweep that is killed leaves little work behind."""
    waiting, threads = deque(cells), None
    running: dict[str, Cell] = {}
    done: queue.SimpleQueue[Any] = queue.SimpleQueue()
    finished, run = None, secrets.token_hex(4)
    while waiting or running:
        if finished is None or len(waiting) % 50 == 1:
            threads, before = sum(client.nthreads().values()), threads
            if not threads and before != 0:
                say("the cluster has no worker: waiting for one")
        while waiting and len(running) < max(1, 2 * (threads or 0)):
            cell = waiting.popleft()
            future = client.submit(run_cell, cell, key=f"rl4llm-{run}{cell.key}")
            running[future.key] = cell
            future.add_done_callback(done.put)
        try:
            finished = done.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            finished = None
        else:
            yield running.pop(finished.key), _outcome(finished)


def _outcome(future: Any) -> Outcome:
    from distributed import KilledWorker

    if future.status != "error":
        return future.result()
    if isinstance(error := future.exception(), KilledWorker):
        return CRASHED
    return Outcome(error=f"its worker raised {describe(error)}. Is this rl4llm installed on all the cluster?")
