"""verl's rollout dumps, from `trainer.rollout_data_dir`: `<step>.jsonl`, with one response a line.

Rows that only pad the batch are left out. An episode of several rows is one member of its group, with the
reward of its last row, as in verl's advantages. Extra numbers that the score is made of, such as `acc`, are
its components. A second folder named like `val` is read as evaluation.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.diagnose.advantages import split_total
from rl4llm.diagnose.columns import PART
from rl4llm.diagnose.readers import Head, Known, Reader, read_objects
from rl4llm.diagnose.responses import CHARACTERS, REST, Collected, Responses, run_lengths
from rl4llm.diagnose.results import Curve
from rl4llm.diagnose.table import RunLog, as_number, as_step, means_by_step

# The v1 trainer's uid is `<sample>_<rollout>_<output>`.
_UID = re.compile(r"(.*)_(\d{1,9})_(\d{1,9})", re.S)
_PADDING = re.compile(r"pad[0-9a-f]{32}_")
_NOT_REWARDS = {"step", "gts", "uid", "request_id", "pred", "input", "output"}


def _recognises(head: Head) -> bool:
    """By the keys and not by a whole line, which may be longer than the head."""
    return all(re.search(rf'[{{,]\s*"{key}"\s*:', head.text) for key in ("input", "output", "score"))


def _read(paths: Iterable[Path], known: Known) -> Iterator[RunLog]:
    log, collected = RunLog(), Collected()
    for path in paths:
        named_step = as_step(path.stem) or 0
        for group, row in _episodes(read_objects(path, log), log):
            step = row.get("step")
            if type(step) is not int or not 0 <= step < 2**53:
                step = as_step(step) or named_step
            numbers = ((name, _number(value)) for name, value in row.items() if name not in _NOT_REWARDS)
            figures = {name: number for name, number in numbers if number is not None}
            prompt = str(row.get("input"))
            collected.add(step, group or prompt, prompt, str(row.get("output")), figures)
    if len(collected):
        _fill(log, collected, known)
    yield log


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, bool) else as_number(value)


def _episodes(rows: Iterable[dict[str, Any]], log: RunLog) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """One row for each episode, and its group if the dump names it. Older dumps have only the prompt."""
    episodes: dict[tuple[str, str, str], dict[int, dict[str, Any]]] = {}
    for row in rows:
        uid, row["score"] = row.get("uid"), as_number(row.get("score"))
        if _PADDING.match(str(uid)) or row.get("input") == row.get("output") == "":
            log.note("Rows that only pad verl's batch are left out.")
        elif row["score"] is not None and (parts := _UID.fullmatch(str(uid))):
            episodes.setdefault((str(row.get("step")), parts[1], parts[2]), {})[int(parts[3])] = row
        elif row["score"] is not None:
            yield None if uid is None else str(uid), row
    for (_, group, _), turns in episodes.items():
        first, last = turns[min(turns)], turns[max(turns)]
        if len(turns) > 1:
            log.note("An episode of several rows counts once, with the reward of its last row.")
            last |= {
                "input": first.get("input"),
                "output": "".join(str(turns[at].get("output")) for at in sorted(turns)),
            }
        yield group, last


def _fill(log: RunLog, collected: Collected, known: Known) -> None:
    """Batch balancing scatters a group, so the responses are sorted."""
    order = np.lexsort((collected.keys, collected.steps))
    steps, figures = collected.steps[order], {name: each[order] for name, each in collected.figures().items()}
    rewards, advantages = figures.pop("score"), figures.pop("advantage", None)
    log.curves["characters"] = means_by_step(steps, figures.pop(CHARACTERS))
    unscored = steps[np.isnan(rewards)]
    log.curves["reward"] = means_by_step(steps, rewards).overwritten_by(Curve.of(unscored, unscored * np.nan))
    log.columns |= {"step": "step", "reward": "score"}
    main = known.names.main(figures)
    weights, rest = split_total(rewards, figures, main)
    parts = {name: figures[name] for name in weights}
    log.curves |= {PART + name: means_by_step(steps, part) for name, part in parts.items()}
    if rest is not None:
        parts, weights = parts | {REST: rest}, weights | {REST: 1.0}
    sizes = run_lengths(steps, collected.keys[order])
    # A prompt that a batch holds twice is two groups.
    usual = int(np.bincount(sizes).argmax())
    copies = np.where((sizes % usual == 0) & (usual > 1), sizes // usual, 1)
    sizes = np.repeat(sizes // copies, copies)
    starts = np.cumsum(sizes) - sizes
    log.responses = Responses(
        steps[starts],
        sizes,
        rewards,
        advantages,
        parts,
        weights,
        main,
        prompts=collected.prompts,
        prompt_of=collected.prompt_of[order][starts],
        examples=collected.examples(rewards[np.argsort(order)]),
    )


READER = Reader("verl-rollouts", "verl's rollout dumps", 35, _recognises, _read)
