"""From a path to a run: find its files, give each to its reader, and join what they say."""

from __future__ import annotations

import math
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

from rl4llm.diagnose.keys import EVALUATION
from rl4llm.diagnose.readers import Reader, head_of, readers
from rl4llm.diagnose.table import RunLog
from rl4llm.errors import TooLargeError, UsageError
from rl4llm.plumbing.progress import working

STANDARD_INPUT = "-"
_DEEPEST = 5
_MOST_FILES = 500_000
# In a folder these are weights, tokenizers and code.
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
    *("tokenizer.json", "vocab.json", "merges.txt", "diagnose.json"),
)
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation)(?![a-z])", re.I)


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


def read_runs(given: str | os.PathLike[str]) -> list[Read]:
    """The run at a path. Only a CSV with columns of several runs gives more than one."""
    name = "standard input" if os.fspath(given) == STANDARD_INPUT else os.fspath(given)
    problems: list[str] = []
    try:
        with _on_disk(os.fspath(given)) as path:
            pieces = list(_pieces(path, problems))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    labelled: dict[str, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        if piece.log:
            labelled[piece.log.label].append(piece)
    if not labelled:
        raise _nothing_read(name, problems + [note for piece in pieces for note in piece.log.notes])
    if len(labelled.keys() - {""}) < 2:
        labelled = {"": [piece for piece in pieces if piece.log]}
    runs = [_joined(f"{name}: {label}" if label else name, own, path) for label, own in labelled.items()]
    for run in runs:
        run.log.notes += [f"Left out: {problem}." for problem in dict.fromkeys(problems)]
        for empty in (piece.log for piece in pieces if not piece.log):
            run.log.configuration = run.log.configuration or empty.configuration
            run.log.notes += [note for note in empty.notes if "is cut off" in note]
    return runs


def _nothing_read(name: str, causes: list[str]) -> UsageError:
    formats = "; ".join(reader.description for reader in readers())
    if causes:
        return UsageError(
            f"{name} holds no run that can be read: {causes[0].rstrip('.')}. Formats read: {formats}"
        )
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


def _pieces(path: Path, problems: list[str]) -> Iterator[_Piece]:
    sorted_out: dict[tuple[Reader, Path], list[Path]] = defaultdict(list)
    for file in _files(path) if path.is_dir() else [path]:
        try:
            head = head_of(file)
        except OSError as error:
            problems.append(f"cannot read {file.name}: {error.strerror}")
            continue
        if reader := next((reader for reader in readers() if reader.recognises(head)), None):
            sorted_out[reader, file.parent].append(file)
    sizes = {file: file.stat().st_size for files in sorted_out.values() for file in files}
    with working(f"reading {path.name}", sum(sizes.values())) as advance:

        def counted(files: list[Path]) -> Iterator[Path]:
            for file in files:
                yield file
                advance(sizes[file])

        for (reader, folder), files in sorted_out.items():
            try:
                yield from [_Piece(reader, folder, log) for log in reader.read(counted(files))]
            except UsageError as error:
                if not path.is_dir():
                    raise
                problems.append(str(error))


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
            for figure, values in log.figures.items():
                if not from_responses or not run.figures.get(figure):
                    run.figures[figure] = values | run.figures.get(figure, {})
            run.responses = run.responses or log.responses
            run.configuration = run.configuration or log.configuration
            run.notes += [note for note in log.notes if note not in run.notes]
    return Read(name, tuple(dict.fromkeys(formats)), run)


def _set_validation_apart(pieces: list[_Piece]) -> None:
    """verl dumps its validation responses in the same form as its rollouts, into a folder of their own."""
    dumps = [piece for piece in pieces if piece.log.responses is not None]
    for piece in dumps:
        if len(dumps) > 1 and _VALIDATION.search(piece.folder.name):
            piece.log = RunLog(figures={EVALUATION + piece.folder.name: piece.log.figures["reward"]})


def _resumed(pieces: list[_Piece], root: Path) -> RunLog:
    """One log, in which a stretch that takes another path replaces the steps from its start on."""
    first, *rest = sorted(pieces, key=lambda piece: piece.log.first_step)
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
            run.figures = {
                name: {step: value for step, value in values.items() if step < start}
                for name, values in run.figures.items()
            }
        for name, values in log.figures.items():
            run.figures.setdefault(name, {}).update(values)
        run.responses = log.responses or run.responses
        run.configuration = log.configuration or run.configuration
        run.notes += log.notes
    return run


def _disagree(one: RunLog, other: RunLog) -> bool:
    """Whether a quarter of the steps that both hold differ in reward, by more than a console's rounding."""
    first, second = one.figures.get("reward", {}), other.figures.get("reward", {})
    shared = first.keys() & second.keys()
    differing = sum(not math.isclose(first[s], second[s], rel_tol=1e-3, abs_tol=1e-3) for s in shared)
    return differing > len(shared) / 4


def _place(piece: _Piece, root: Path) -> str:
    return f"{piece.reader.description} in {piece.folder if piece.folder != root else 'the folder itself'}"
