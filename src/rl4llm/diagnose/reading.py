"""From a path to a run: find its files, give each to its reader, and join what they say."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.columns import EVALUATION, Names, held_out
from rl4llm.diagnose.readers import Known, Reader, head_of, readers
from rl4llm.diagnose.table import NoFiguresError, RunLog
from rl4llm.errors import TooLargeError, UsageError
from rl4llm.plumbing.progress import working

STANDARD_INPUT = "-"
_DEEPEST = 5
_MOST_FILES = 500_000
# In a folder these are weights, tokenizers, code, settings, summaries and what rl4llm itself wrote.
_PASSED_OVER = (
    *(
        ".safetensors",
        ".bin",
        ".pt",
        ".pth",
        ".pkl",
        ".distcp",
        ".gguf",
        ".model",
        ".npz",
        ".arrow",
        ".wandb",
    ),
    *(".png", ".svg", ".pdf", ".html", ".md", ".py", ".sh", ".yaml", ".jinja"),
    *("tokenizer.json", "vocab.json", "merges.txt", "config.json", "index.json", "requirements.txt"),
    *("wandb-summary.json", "wandb-metadata.json", "debug.log", "debug-internal.log", "debug-core.log"),
    *("diagnose.json", "diagnose.csv", "wasted-prompts.jsonl"),
)
# A run that is resumed keeps the id at the end.
_WANDB_RUN = re.compile(r"(?:offline-)?run-\d{8}_\d{6}-(.+)")


@dataclass(frozen=True)
class Read:
    """One run, and the formats that it was read from."""

    name: str
    formats: tuple[str, ...]
    log: RunLog


@dataclass
class _Piece:
    reader: Reader
    folder: Path
    log: RunLog


def read_runs(given: str | os.PathLike[str], names: Names) -> list[Read]:
    """The run at a path, or the runs of a table that holds several or of a `wandb` folder."""
    name = "standard input" if os.fspath(given) == STANDARD_INPUT else os.fspath(given)
    problems: list[UsageError] = []
    try:
        with _on_disk(os.fspath(given)) as path:
            pieces = list(_pieces(path, names, problems))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    found = [piece for piece in pieces if piece.log]
    # Beside a log with steps, loose lines with the word "reward" in them are no part of the run.
    found = [piece for piece in found if "step" in piece.log.columns or not piece.log.columns] or found
    faults = [error for error in problems if not isinstance(error, NoFiguresError)]
    if not found:
        if faults and not path.is_dir():
            raise faults[0]
        notes = [note for piece in pieces for note in piece.log.notes]
        raise _nothing_read(name, [*map(str, faults), *notes, *map(str, problems)])
    labelled = _by_run(found)
    runs = [_joined(f"{name}: {label}" if label else name, own, path) for label, own in labelled.items()]
    for run in runs:
        run.log.notes += [f"Left out: {problem}." for problem in dict.fromkeys(map(str, faults))]
        for empty in (piece.log for piece in pieces if not piece.log):
            run.log.configuration = run.log.configuration or empty.configuration
            run.log.notes += [note for note in empty.notes if "is cut off" in note or "wrote over" in note]
    return runs


def _by_run(pieces: list[_Piece]) -> dict[str, list[_Piece]]:
    """Files that name no run go with the last whose rewards are theirs."""
    labelled: dict[str, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        folders = (_WANDB_RUN.fullmatch(folder) for folder in piece.folder.parts)
        labelled[piece.log.label or next((run[1] for run in folders if run), "")].append(piece)
    if len(labelled.keys() - {""}) < 2:
        return {"": pieces}
    for piece in labelled.pop("", []):
        same = (
            label for label, own in reversed(labelled.items()) if any(_agree(p.log, piece.log) for p in own)
        )
        labelled[next(same, "")].append(piece)
    return labelled


def _nothing_read(name: str, causes: list[str]) -> UsageError:
    formats = "; ".join(reader.description for reader in readers())
    if causes:
        listed = "" if "--column" in causes[0] else f". Formats read: {formats}"
        return UsageError(f"{name} holds no run that can be read: {causes[0].rstrip('.')}{listed}")
    return UsageError(
        f"{name} holds no run with a finished step. Give one of these, or its folder: {formats}"
    )


@contextmanager
def _on_disk(given: str) -> Iterator[Path]:
    """Readers look at a file more than once, so a pipe is saved first."""
    path = Path(given).expanduser()
    if given != STANDARD_INPUT and not path.exists():
        raise UsageError(f"{path} does not exist: give a run's folder or one of its files")
    if given != STANDARD_INPUT and not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "the input")
        with (
            nullcontext(sys.stdin) if given == STANDARD_INPUT else path.open() as source,
            saved.open("wb") as copy,
        ):
            if hasattr(source, "buffer"):
                shutil.copyfileobj(source.buffer, copy)
            else:
                copy.write(source.read().encode(errors="replace"))
        yield saved


def _pieces(path: Path, names: Names, problems: list[UsageError]) -> Iterator[_Piece]:
    sorted_out: dict[tuple[Reader, Path], list[Path]] = defaultdict(list)
    for file in _files(path) if path.is_dir() else [path]:
        try:
            head = head_of(file, names)
        except OSError as error:
            problems.append(UsageError(f"cannot read {file.name}: {error.strerror}"))
            continue
        if reader := next((reader for reader in readers() if reader.recognises(head)), None):
            sorted_out[reader, file.parent].append(file)
        if file == path and not head.text.strip():
            problems.append(NoFiguresError("it is empty"))
        elif file == path and not reader and "\0" in head.text:
            problems.append(NoFiguresError("it has zero bytes in it, so it is not text"))
    sizes = {file: file.stat().st_size for files in sorted_out.values() for file in files}
    known = Known(names)
    with working(f"reading {path.name}", sum(sizes.values())) as advance:

        def counted(files: list[Path]) -> Iterator[Path]:
            for file in files:
                yield file
                advance(sizes[file])

        for (reader, folder), files in sorted(sorted_out.items(), key=lambda item: item[0][0].late):
            try:
                for log in reader.read(counted(files), known):
                    known.evaluated.update(_evaluated(log))
                    yield _Piece(reader, folder, log)
            except* UsageError as errors:
                problems += [error for error in errors.exceptions if isinstance(error, UsageError)]


def _evaluated(log: RunLog) -> list[int]:
    """The steps of TRL's own evaluations. One that a callback logs writes no completions."""
    own = (name for name, column in log.columns.items() if re.match(r"(train/)?eval[_/]reward", column))
    return [step for name in own for step in log.curves[name].steps.tolist()]


def _files(root: Path) -> list[Path]:
    """In the order of their numbers. A checkpoint holds the history before it, so the last two will do."""
    found: list[Path] = []
    for folder, folders, names in os.walk(root):
        checkpoints = sorted(
            (name for name in folders if re.fullmatch(r"checkpoint-\d+", name)), key=_natural
        )
        deep = len(Path(folder).relative_to(root).parts) >= _DEEPEST
        kept = set(folders) - set(checkpoints[:-2])
        folders[:] = [name for name in kept if not deep and not name.startswith((".", "__"))]
        files = (
            Path(folder, name)
            for name in names
            if not name.startswith(".") and not name.endswith(_PASSED_OVER)
        )
        found += filter(Path.is_file, files)
        if len(found) > _MOST_FILES:
            raise TooLargeError(f"{root} holds over {_MOST_FILES:,} files: give the folder of one run")
    return sorted(found, key=lambda file: _natural(str(file)))


def _natural(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def _joined(name: str, pieces: list[_Piece], root: Path) -> Read:
    """Stretches of one format follow each other. A later format only fills in what the earlier ones lack."""
    _set_validation_apart(pieces)
    run, formats = RunLog(), []
    # Means over logged responses cover less than the trainer's own, so they come last.
    for from_responses in (False, True):
        for reader in readers():
            own = [
                p for p in pieces if p.reader is reader and (p.log.responses is not None) == from_responses
            ]
            if not own:
                continue
            log = _resumed(own, root)
            if not from_responses and _disagree(run, log):
                run.note(f"Left out: {_place(own[-1], root)}, whose rewards are another run's.")
                continue
            formats.append(reader.name)
            if from_responses:
                log.curves = {
                    figure: curve for figure, curve in log.curves.items() if figure not in run.curves
                }
                log.columns = {
                    figure: key
                    for figure, key in log.columns.items()
                    if figure in log.curves or figure == "step"
                }
            run.take_in(log, prefer=False)
    return Read(name, tuple(dict.fromkeys(formats)), run)


def _set_validation_apart(pieces: list[_Piece]) -> None:
    """verl dumps its validation responses in the same form as its rollouts, into a folder of their own."""
    dumps = [piece for piece in pieces if piece.log.responses is not None]
    for piece in dumps:
        if len(dumps) > 1 and held_out(piece.folder.name):
            piece.log = RunLog(curves={EVALUATION + piece.folder.name: piece.log.curves["reward"]})


def _resumed(pieces: list[_Piece], root: Path) -> RunLog:
    """One log, in which a stretch that takes another path replaces the steps from its start on.

    Stretches are in the order written if their files say when that was, and otherwise in order of step.
    """
    timed = all(piece.log.started for piece in pieces)
    first, *rest = sorted(pieces, key=lambda piece: (timed and piece.log.started) or piece.log.first_step)
    run = first.log
    for piece in rest:
        log = piece.log
        if _disagree(run, log) or (run.responses and log.responses):
            start = log.first_step
            if start <= run.first_step:
                again = (
                    f"Left out: {_place(first, root)}, since a later run starts over. Give each its own path."
                )
                run, first = RunLog(notes=[*(n for n in run.notes if "starts over" in n), again]), piece
            run.curves = {name: curve.where(curve.steps < start) for name, curve in run.curves.items()}
        run.take_in(log, prefer=True)
    return run


def _differing(one: RunLog, other: RunLog) -> Array:
    """For each step at which both have a reward, whether the two differ by more than a console's rounding."""
    if "reward" not in one.curves or "reward" not in other.curves:
        return np.zeros(0, bool)
    first, second = one.curves["reward"], other.curves["reward"]
    _, here, there = np.intersect1d(first.steps, second.steps, return_indices=True)
    return ~np.isclose(first.values[here], second.values[there], 1e-3, 1e-3, equal_nan=True)


def _disagree(one: RunLog, other: RunLog) -> bool:
    differing = _differing(one, other)
    return bool(differing.sum() > len(differing) / 4)


def _agree(one: RunLog, other: RunLog) -> bool:
    return bool(len(_differing(one, other))) and not _disagree(one, other)


def _place(piece: _Piece, root: Path) -> str:
    return f"{piece.reader.description} in {piece.folder if piece.folder != root else 'the folder itself'}"
