"""Writing a training as `run.npz`: plain arrays beside one JSON description, and never a pickle.

`rl4llm.files.runs` reads it back.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import replacing

if TYPE_CHECKING:
    from rl4llm.methods.results import Training

FORMAT = 2
_NAME = re.compile(r"run(?:-(\d+))?\.npz")
TRAINING_FIELDS = {
    "task": str, "signature": list, "steps": int, "group_size": int, "learning_rate": float, "decay": str,
    "expected": bool, "complete": bool,
}  # fmt: skip
RUN_FIELDS = {
    "method": str, "kl": (str, type(None)), "beta": float, "epochs": int, "responses": int, "sampled": bool,
    "seeds": list,
}  # fmt: skip
# Format 2 adds these, the curve `rollouts`, and the state of an unfinished run.
TRAINING_FIELDS_2 = {"budget": (int, type(None)), "lag": int, "request": str}
RUN_FIELDS_2 = {"old": (str, type(None)), "origin": str}
SAMPLER_FIELDS = {"temperature": float, "top_k": (int, type(None)), "noise": float, "seed": int}
POLICY, TRANSFORMER = ("params", "rows", "base"), ("paths", "inputs", "vocab", "seed", "fit_kl")
# Keys that a file of either format may lack. The large batch is written as "inf".
OPTIONAL_TRAINING_FIELDS = {"draw": str}
OPTIONAL_RUN_FIELDS = {
    "groups_per_batch": (int, str, type(None)),
    "keeps_state": bool,
    "draw": str,
    "notes": list,
}


def write_new(training: Training, folder: Path) -> Path:
    """As `run.npz` or, if that name is taken, `run-2.npz`, `run-3.npz` and so on."""
    path = _claim(folder)
    try:
        return write_over(training, path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def write_over(training: Training, path: Path) -> Path:
    """Replace a saved run by a later state of it, all at once or not at all."""
    description = {
        "format": FORMAT,
        **{
            name: getattr(training, name)
            for name in TRAINING_FIELDS | TRAINING_FIELDS_2 | OPTIONAL_TRAINING_FIELDS
        },
        "sampler": asdict(training.sampler),
        "runs": [
            {name: getattr(run, name) for name in RUN_FIELDS | RUN_FIELDS_2 | OPTIONAL_RUN_FIELDS}
            | ({"groups_per_batch": "inf"} if run.groups_per_batch == math.inf else {})
            | {"finished": run.state is None}
            for run in training.runs
        ],
    }
    first = training.runs[0]
    arrays: dict[str, Any] = {
        "description": np.array(json.dumps(description)),
        "prompt_weights": first.prompt_weights,
        **{f"reference.{name}": getattr(first.reference, name, None) for name in POLICY + TRANSFORMER},
    }
    for index, run in enumerate(training.runs):
        own = {"steps": run.steps, "params": run.params, "control": run.control, **run.curves}
        own |= {f"state.{name}": array for name, array in (run.state or {}).items()}
        arrays |= {f"{index}.{name}": array for name, array in own.items()}
    with replacing(path) as temporary:
        np.savez_compressed(temporary, **{key: a for key, a in arrays.items() if a is not None})
    return path


def _claim(folder: Path) -> Path:
    """Create an empty file under the next name that no file uses, so that two writers cannot share it."""
    for number in itertools.count(max(numbered(folder), default=0) + 1):
        path = folder / ("run.npz" if number == 1 else f"run-{number}.npz")
        if any(folder.glob(f"{path.stem}.*")):
            continue
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        break
    return path


def numbered(folder: Path) -> dict[int, Path]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("run*.npz"))
    return {int(match[1] or 1): path for match, path in matches if match}
