"""verl's rollout dumps: `<step>.jsonl`, with one response a line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.diagnose.json_lines import read_objects
from rl4llm.diagnose.readers import Head, Reader
from rl4llm.diagnose.responses import Columns, Responses, means_by_step, run_lengths
from rl4llm.diagnose.table import RunLog, as_number, as_step

_ROLLOUT_SUFFIX = re.compile(r"_\d+_\d+$")


def _recognises(head: Head) -> bool:
    """By the keys and not by a whole line, which may be longer than the head."""
    return all(re.search(rf'[{{,]\s*"{key}"\s*:', head.text) for key in ("input", "output", "score"))


def _read(paths: Iterable[Path]) -> Iterator[RunLog]:
    log, columns = RunLog(), Columns()
    for path in paths:
        named_step = as_step(path.stem) or 0
        for row in read_objects(path, log):
            score = as_number(row.get("score"))
            if score is None:
                continue
            step = row.get("step")
            if type(step) is not int or not 0 <= step < 2**53:
                step = as_step(step) or named_step
            prompt, response = str(row.get("input")), str(row.get("output"))
            figures = {"reward": score, "characters": len(response)}
            if "advantage" in row and (advantage := as_number(row["advantage"])) is not None:
                figures["advantage"] = advantage
            columns.add(step, _group(row) or prompt, prompt, response, figures)
    if len(columns):
        _fill(log, columns)
    yield log


def _group(row: dict[str, Any]) -> str | None:
    """The v1 trainer's uid is `<sample>_<rollout>_<output>`. Older dumps have only the prompt."""
    uid = row.get("uid")
    return None if uid is None else _ROLLOUT_SUFFIX.sub("", str(uid))


def _fill(log: RunLog, columns: Columns) -> None:
    """Batch balancing scatters a group, so the responses are sorted."""
    figures = columns.figures()
    log.figures = {name: means_by_step(columns.steps, figures[name]) for name in ("reward", "characters")}
    rewards = figures["reward"]
    log.figures["reward"] |= dict.fromkeys(np.unique(columns.steps[np.isnan(rewards)]).tolist(), np.nan)
    order = np.lexsort((columns.keys, columns.steps))
    steps = columns.steps[order]
    sizes = run_lengths(steps, columns.keys[order])
    # A prompt that a batch holds twice is two groups.
    usual = int(np.bincount(sizes).argmax())
    copies = np.where((sizes % usual == 0) & (usual > 1), sizes // usual, 1)
    sizes = np.repeat(sizes // copies, copies)
    advantages = figures["advantage"][order] if "advantage" in figures else None
    log.responses = Responses(
        steps[np.cumsum(sizes) - 1], sizes, rewards[order], advantages, examples=columns.examples(rewards)
    )


READER = Reader("verl-rollouts", "verl's rollout dumps", 35, _recognises, _read)
