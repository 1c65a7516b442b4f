"""`run_sweep`: plan, compute what is missing, and gather the table."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from loky import cpu_count

from rl4llm.errors import Rl4llmError, UsageError, whole
from rl4llm.options import known_keywords
from rl4llm.plumbing.disk import output_folder
from rl4llm.plumbing.progress import working
from rl4llm.sweep.cluster import check_scheduler, run_on_cluster
from rl4llm.sweep.grid import read_grid
from rl4llm.sweep.local import run_locally
from rl4llm.sweep.plan import plan
from rl4llm.sweep.report import remove_reports, write_reports
from rl4llm.sweep.result import Sweep
from rl4llm.sweep.store import Store
from rl4llm.sweep.summary import Contest, gathered

MAX_WORKERS = 512


@known_keywords()
def run_sweep(
    grid: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    figure: str | None = None,
    rank: str | None = None,
    progress: Callable[[int], AbstractContextManager[Callable[[], object]]] | None = None,
    say: Callable[[str], object] = lambda message: None,
    rescue: Callable[[Sweep], object] = lambda sweep: None,
) -> Sweep:
    """Run the cells of a grid that `out` does not hold yet, and write the table and its summary there.

    Args:
        grid: a TOML file, or a mapping with the same keys.
        scheduler: the address of a dask.distributed scheduler. Without it the cells run on this machine.
        workers: how many local processes; by default one per core.
        figure: what "best" is judged by, in place of the grid's.
        rank: the key whose values compete, in place of the grid's; by default the estimator.
        progress: given the number of cells to run, a context that yields what to call after each.
        say: called with anything worth knowing before the end.
        rescue: called with the result if its files cannot be written, before that error is raised.
    """
    checked = read_grid(grid)
    contest = Contest.of(checked, rank, figure)
    if scheduler is not None:
        check_scheduler(scheduler)
        if workers is not None:
            raise UsageError("--workers counts local processes, and a cluster has its own: leave one out")
    workers = cpu_count() if workers is None else whole("--workers", workers, 1, MAX_WORKERS)
    points, folder = plan(checked), output_folder(out)
    store, cells = Store(folder), {point.cell.key: point.cell for point in points}
    outcomes = {key: found for key in cells if (found := store.load(key)) and not found.error}
    reused, missing = set(outcomes), [cell for key, cell in cells.items() if key not in outcomes]
    if changed := store.begin(checked, list(cells.values())):
        say(f"changed since the last run: {', '.join(changed)}")
        # If this run is killed, the old grid's table must not pass for the new one's.
        remove_reports(folder)

    def finish() -> Sweep:
        sweep = replace(gathered(checked, points, outcomes, reused, contest), changed=changed)
        try:
            return replace(sweep, files=write_reports(sweep, folder))
        except Rl4llmError:
            rescue(sweep)
            raise

    if not missing:
        return finish()
    source = run_locally(missing, workers) if scheduler is None else run_on_cluster(missing, scheduler, say)
    try:
        with closing(source), (progress or _sweeping)(len(missing)) as advance:
            for cell, outcome in source:
                outcomes[cell.key] = outcome
                store.save(cell, outcome)
                advance()
    except (KeyboardInterrupt, Rl4llmError):
        if len(outcomes) > len(reused):
            partial = finish()
            say(f"{partial.computed + partial.reused} of {partial.cells} cells are done and kept in {folder}")
        raise
    return finish()


def _sweeping(cells: int) -> AbstractContextManager[Callable[[], object]]:
    return working("sweeping", cells)
