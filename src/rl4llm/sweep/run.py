"""`run_sweep`: plan, compute what is missing, and gather the table."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from loky import cpu_count

from rl4llm.errors import Rl4llmError, UsageError, whole
from rl4llm.options import known_keywords
from rl4llm.plumbing.disk import output_folder
from rl4llm.plumbing.progress import working
from rl4llm.report.result import destination, names_a_file
from rl4llm.sweep.cluster import check_scheduler, fingerprints_on_cluster, run_on_cluster
from rl4llm.sweep.grid import read_grid
from rl4llm.sweep.local import run_locally
from rl4llm.sweep.plan import plan
from rl4llm.sweep.result import REPORTS, Sweep
from rl4llm.sweep.store import Store
from rl4llm.sweep.summary import Contest, gathered
from rl4llm.usercode.dependencies import fingerprints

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

    A stored cell is reused only if all that it was computed from is unchanged: its options, the user's files
    and the modules that they import, the data files and environment variables that it read, the installed
    packages, Python, and rl4llm's own code. A cell whose code runs another program or uses the network is
    never reused. Compiled libraries such as h5py open files unseen, so such a file counts only if the code
    spells out its whole path, or `files` lists it.

    A grid's keys are the flags of the command, each with one value or a list, singular or plural, with dashes
    or underscores. One that is left out has the command's default.

    - `command` is compare (the default), train or fixed-point. `figure` and `rank` are as below.
    - `estimators` (or `methods`) may be "all", the catalogue. An option in a spelling wins over the grid's.
    - An option under `[set]` goes to the estimators that have it. One that has no use for a key runs once,
      and its result stands under each of the key's values.
    - "1..20" is the whole numbers from 1 to 20. `seeds = 4` is four training seeds, and `seed = 4` the one
      seed 4; without either, seed 0 alone is trained. `task_seeds = 4` is the one task seed 4.
    - `targets = [1, 2]` is one task of two prompts, and `[[1, 2], [0, 0]]` two tasks. So is `held_out`.
    - A key that changes nothing for any estimator is left empty and counted once, such as `seed` with
      `expected`, or `correction` where there is nothing to correct.
    - `files` lists data that the user's code reads from beside itself. It travels with each cell, as does a
      file.py:name with its neighbours and a saved run under `at`, up to 50 MB in all. Paths are looked for
      beside the grid, then in the current folder.

    A cell that raises gets one row, with its error, and is tried again by the next run. One whose worker dies
    or whose stored file is damaged is computed again. Cells of earlier grids stay in `out`/cells.

    A grid may have 50,000 cells, each record of a training counted as one.

    Args:
        grid: a TOML file, or a mapping with the same keys.
        out: the folder for the table and the finished cells. Given a file such as fig.pdf or table.tex, that
            is written too, and the folder is fig-sweep.
        scheduler: the address of a dask.distributed scheduler. Without it the cells run on this machine,
            in child processes that open no port. With the same machines and libraries the rows are the same.
        workers: how many local processes; by default one per core.
        figure: what "best" is judged by, in place of the grid's. For compare: useful_snr (the default),
            useful_snr_per_rollout (the default where rollouts differ), efficiency (the default between group
            sizes), snr, cosine, variance, headroom or scale. For train and fixed-point: kl_to_optimal (the
            default), reward (the default where some cell has no π*) or kl_to_ref; for train also
            gold_reward, entropy, length or variance, and for fixed-point kl_to_nearest.
        rank: the key whose values compete, in place of the grid's; by default the estimator.
        progress: given the number of cells to run, a context that yields what to call after each.
        say: called with anything worth knowing before the end.
        rescue: called with the result if its files cannot be written, before that error is raised.

    Returns:
        A `Sweep`.
    """
    checked = read_grid(grid)
    contest = Contest.of(checked, rank, figure)
    if scheduler is not None:
        check_scheduler(scheduler)
        if workers is not None:
            raise UsageError("--workers counts local processes, and a cluster has its own: leave one out")
    workers = cpu_count() if workers is None else whole("--workers", workers, 1, MAX_WORKERS)
    points, place = plan(checked), destination(out)
    folder = output_folder(place.with_name(f"{place.stem}-sweep")) if names_a_file(place) else place
    store, cells = Store(folder), {point.cell.key: point.cell for point in points}

    def look(keys: Sequence[str]) -> list[dict[str, str | None]]:
        return [fingerprints(keys)] if scheduler is None else fingerprints_on_cluster(keys, scheduler)

    outcomes, causes = store.reusable(cells, look)
    reused, missing = set(outcomes), [cell for key, cell in cells.items() if key not in outcomes]
    if changed := tuple(dict.fromkeys([*store.begin(checked, list(cells.values())), *causes])):
        counted = (
            f"{each} ({causes[each]:,} of {len(cells):,} cells)" if each in causes else each
            for each in changed
        )
        say(f"changed since the last run: {', '.join(counted)}")
        # If this run is killed, the old table must not pass for the new one.
        for path in (folder / name for name in REPORTS):
            if path.is_file():
                path.unlink()

    def finish() -> Sweep:
        sweep = replace(gathered(checked, points, outcomes, reused, contest), changed=changed)
        try:
            return replace(
                sweep, files=(*([] if place == folder else sweep.save(place)), *sweep.save(folder))
            )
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
