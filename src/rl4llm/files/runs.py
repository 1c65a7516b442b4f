"""Saved training runs: finding them, reading them, and taking a policy from one.

A run is one file, `run.npz`, of plain arrays and one JSON description. It never holds a pickle.
"""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import Rl4llmError, UsageError
from rl4llm.methods import archive
from rl4llm.methods.results import FIGURES, Run, Training, signature_of
from rl4llm.networks.transformer import Transformer
from rl4llm.plumbing.disk import output_folder

__all__ = ["load_training", "save_training"]

_ALWAYS = {"reward", "entropy", "kl_to_ref", "length"}
_DAMAGE = (
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def save_training(training: Training, folder: str | Path) -> Path:
    """Store a run, so that `load_training`, `compare --at` and `plot` can read it.

    Args:
        training: what `train` returned.
        folder: made if need be. An earlier run there is never replaced.

    Returns:
        The new file: `run.npz` or, if that name is taken, `run-2.npz`, `run-3.npz` and so on.
    """
    return archive.write_new(training, output_folder(folder))


def find_run(path: str | Path) -> Path | None:
    """`path` if it is an .npz file, the newest run in it if it is a folder that holds one, or else None."""
    path = Path(path).expanduser()
    if path.is_dir():
        # An empty file is a name that was claimed by a writer which was then killed.
        runs = {
            number: file
            for number, file in archive.numbered(path).items()
            if file.is_file() and file.stat().st_size
        }
        return runs[max(runs)] if runs else None
    return path if path.suffix == ".npz" and path.is_file() else None


def load_training(path: str | Path) -> Training:
    """A run that `rl4llm train --out` or `save_training` stored, in any release.

    Args:
        path: its file, or a folder, which stands for its newest run.

    Returns:
        The `Training`, as `train` returned it.
    """
    if (file := find_run(path)) is None:
        raise UsageError(
            f"there is no saved run at {path}: give the folder or run.npz of `rl4llm train --out`"
        )
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            return _training(dict(archive), file)
    except Rl4llmError:
        raise
    except PermissionError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except (OSError, *_DAMAGE) as error:
        raise UsageError(f"{file} is damaged, or is not a saved run: restore it, or train again") from error


def _training(arrays: Mapping[str, Array], file: Path) -> Training:
    description = json.loads(arrays["description"].item())
    if description["format"] not in (1, archive.FORMAT):
        raise UsageError(
            f"{file} has format {description['format']!r}, and this version reads up to format "
            f"{archive.FORMAT}: upgrade rl4llm"
        )
    reference, shape = _reference(arrays)
    fields = _typed(
        description, archive.TRAINING_FIELDS | _present(archive.OPTIONAL_TRAINING_FIELDS, description)
    )
    runs = tuple(_run(arrays, index, own, reference) for index, own in enumerate(description["runs"]))
    if description["format"] > 1:
        fields |= _typed(description, archive.TRAINING_FIELDS_2)
        fields["sampler"] = Sampler(**_typed(description["sampler"], archive.SAMPLER_FIELDS))
        if not isinstance(json.loads(fields["request"]), dict):
            raise TypeError("a request that is no mapping")
    if not runs or shape != tuple(fields["signature"][:3]):
        raise ValueError("no run, or a reference of another shape")
    fields["signature"] = tuple(map(float, fields["signature"]))
    return Training(**fields, runs=runs)


def _reference(arrays: Mapping[str, Array]) -> tuple[Policy, tuple[int, ...]]:
    """With the shape of its logits, which for a transformer are left unworked so that no torch is needed."""
    params = arrays["reference.params"]
    if "reference.inputs" not in arrays:
        table = Policy(params, arrays.get("reference.rows"), arrays.get("reference.base"))
        return table, table.logits.shape
    paths, inputs, vocab, seed, fit_kl = (arrays[f"reference.{name}"] for name in archive.TRANSFORMER)
    network = Transformer(
        params, paths=paths, inputs=inputs, vocab=int(vocab), seed=int(seed), fit_kl=float(fit_kl)
    )
    return network, (*inputs.shape[:2], network.vocab)


def _present(kinds: Mapping[str, Any], description: Mapping[str, Any]) -> dict[str, Any]:
    return {name: kind for name, kind in kinds.items() if name in description}


def _typed(description: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    if not all(isinstance(description[name], kind) for name, kind in kinds.items()):
        raise TypeError("a field of the wrong type")
    return {name: description[name] for name in kinds}


def _run(arrays: Mapping[str, Array], index: int, description: Mapping[str, Any], reference: Policy) -> Run:
    fields = _typed(
        description, archive.RUN_FIELDS | (archive.RUN_FIELDS_2 if "origin" in description else {})
    )
    fields |= _typed(description, _present(archive.OPTIONAL_RUN_FIELDS, description))
    if isinstance(batch := fields.get("groups_per_batch"), str):
        fields["groups_per_batch"] = {"inf": math.inf}[batch]
    if not description.get("finished", True):
        own = f"{index}.state."
        fields["state"] = {name.removeprefix(own): arrays[name] for name in arrays if name.startswith(own)}
    seeds, weights = tuple(map(int, fields.pop("seeds"))), arrays["prompt_weights"]
    steps, params = arrays[f"{index}.steps"], arrays[f"{index}.params"]
    curves = {name: arrays[f"{index}.{name}"] for name in FIGURES if f"{index}.{name}" in arrays}
    shape = (len(seeds), *steps.shape, *weights.shape)
    whole = (
        curves.keys() >= _ALWAYS
        and all(curve.shape == shape and curve.size and curve.dtype.kind == "f" for curve in curves.values())
        and params.shape in [(len(seeds), kept, *reference.params.shape) for kept in (1, len(steps))]
        and np.isfinite(params.max(-1)).all()
    )
    if not whole:
        raise ValueError("arrays that do not fit together")
    return Run(
        **fields,
        seeds=seeds,
        steps=steps,
        curves=curves,
        prompt_weights=weights,
        reference=reference,
        params=params,
        control=arrays.get(f"{index}.control"),
    )


def saved_policy(path: str | Path, task: Task) -> Policy:
    """The policy that a saved run of `task` ended with.

    Args:
        path: a run's file or folder, then optionally `:METHOD`, `:METHOD:SEED` or `::SEED`. A run of
            several methods needs one named. The seed is the run's first unless given.
    """
    place, method, seed = split_choice(str(path))
    training = load_training(place)
    ours, theirs = signature_of(task), training.signature
    if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=1e-9, atol=1e-9):
        if training.task != task.name:
            cause, fix = f"{training.task}, not {task.name}", f"--task {training.task}"
        else:
            cause, fix = f"another version of {task.name}", "the task flags it was trained with"
        raise UsageError(f"the run at {place} was trained on {cause}: give {fix}")
    if not method and len(training.runs) > 1:
        names = [run.method for run in training.runs]
        raise UsageError(f"the run at {place} holds {', '.join(names)}: name one, as in {place}:{names[0]}")
    return training[method or 0].policy(seed)


def split_choice(spec: str) -> tuple[str, str, int | None]:
    """PATH:METHOD:SEED in parts. Paths and method names may both hold colons, so the path is the longest
    start that is a run.
    """
    cuts = [len(spec), *(place for place in reversed(range(1, len(spec))) if spec[place] == ":")]
    cut = next((cut for cut in cuts if find_run(spec[:cut])), len(spec))
    chosen = re.fullmatch(r"(.*?)(?::([0-9]+))?", spec[cut + 1 :], flags=re.S)
    assert chosen is not None
    return spec[:cut], chosen[1], None if chosen[2] is None else int(chosen[2])
