"""`rl4llm diagnose` on 200,000 steps and on 1 GB of rollouts, each beside a quarter of that size."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import Result
from benchmarks.made_up_runs import made_up_run

_COMMAND = "from rl4llm.cli.main import main; main()"
_GROUPS, _GROUP_SIZE = 128, 8
# Characters in a response: short ones make many rows of a gigabyte.
_CHARACTERS = 1000


def _rows(steps: int) -> list[dict[str, float]]:
    curves = made_up_run(np.random.default_rng(0), steps, evaluations=steps // 10)
    rows = (zip(curves, row, strict=True) for row in zip(*curves.values(), strict=True))
    return [{key: float(value) for key, value in row if value is not None} for row in rows]


def trainer_state(folder: Path, steps: int) -> None:
    rows = [row | {"step": step} for step, row in enumerate(_rows(steps), 1)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows}, indent=2))


def console(folder: Path, steps: int) -> None:
    with (folder / "train.log").open("w") as file:
        for step, row in enumerate(_rows(steps), 1):
            file.write(f"\r{100 * step // steps:3d}%|##   | {step}/{steps} [01:00<09:00]\r{row}\n")


def tensorboard(folder: Path, steps: int) -> None:
    from tensorboard.compat.proto.event_pb2 import Event

    with (folder / "events.out.tfevents.1").open("wb") as file:
        for step, row in enumerate(_rows(steps), 1):
            for key, value in row.items():
                event = Event(step=step, summary={"value": [{"tag": f"train/{key}", "simple_value": value}]})
                data = event.SerializeToString()
                file.write(len(data).to_bytes(12, "little") + data + bytes(4))


def wandb_csv(folder: Path, steps: int) -> None:
    rows = _rows(steps)
    keys = list(rows[9])
    lines = (
        ",".join(map(str, [step, *(row.get(key, "") for key in keys)])) for step, row in enumerate(rows, 1)
    )
    (folder / "export.csv").write_text("\n".join([",".join(["step", *keys]), *lines]))


def json_lines(folder: Path, steps: int) -> None:
    rows = (json.dumps({"iteration": step, **row}) for step, row in enumerate(_rows(steps), 1))
    (folder / "metrics.jsonl").write_text("\n".join(rows))


def key_value_lines(folder: Path, steps: int) -> None:
    with (folder / "train.log").open("w") as file:
        for step, row in enumerate(_rows(steps), 1):
            pairs = " ".join(f"{key}={value:.5g}" for key, value in row.items())
            file.write(f"2026-03-01 10:00:00 INFO step={step} {pairs}\n")


def _batch(step: int) -> dict[str, list]:
    rng = np.random.default_rng(step)
    rewards = 1.0 * (rng.random((_GROUPS, _GROUP_SIZE)) < rng.beta(0.6, 0.9, (_GROUPS, 1)))
    return {
        "prompt": [f"question {step}.{row // _GROUP_SIZE}" for row in range(rewards.size)],
        "completion": [rng.bytes(_CHARACTERS // 2).hex() for _ in range(rewards.size)],
        "score": rewards.ravel().tolist(),
        "advantage": (rewards - rewards.mean(1, keepdims=True)).ravel().tolist(),
    }


def verl_rollouts(folder: Path, megabytes: int) -> None:
    for step in range(1, megabytes + 1):
        rows = zip(*_batch(step).values(), strict=True)
        lines = (json.dumps({"input": p, "output": c, "score": s, "step": step}) for p, c, s, _ in rows)
        (folder / f"{step}.jsonl").write_text("\n".join(lines))


def trl_completions(folder: Path, megabytes: int) -> None:
    import pyarrow.parquet

    for step in range(1, megabytes + 1):
        pyarrow.parquet.write_table(pyarrow.table(_batch(step)), folder / f"completions_{step:05d}.parquet")


def _measure(write: Callable[[Path, int], None], size: int) -> tuple[float, float, float]:
    """Megabytes on disk, and the CPU seconds and peak megabytes of the whole command, its page included."""
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory starts from its parent's, so the files are written by another.
        code = f"import pathlib, {__name__} as b; b.{write.__name__}(pathlib.Path({folder!r}), {size})"
        subprocess.run([sys.executable, "-c", code], check=True)
        megabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
        command = [sys.executable, "-c", _COMMAND, "diagnose", folder, "--out", f"{folder}/out"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            raise RuntimeError(f"diagnose failed on {write.__name__}")
    return (
        megabytes,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    )


def run() -> list[Result]:
    logs = (trainer_state, console, tensorboard, wandb_csv, json_lines, key_value_lines)
    cases = [(write, 200_000, "200,000 steps", 20, 400) for write in logs]
    cases += [(write, 1000, "1,024,000 responses", 40, 1000) for write in (verl_rollouts, trl_completions)]
    results = []
    for write, size, words, most_seconds, most_megabytes in cases:
        (_, quarter, _), (megabytes, seconds, peak) = _measure(write, size // 4), _measure(write, size)
        results.append(
            Result(
                f"{write.__name__.replace('_', ' ')}, {words}, {megabytes:,.0f} MB",
                f"{seconds:.1f} CPU s, {peak:.0f} MB",
                f"a quarter: {quarter:.1f} CPU s",
                f"at most 4.4 times that, {most_seconds} s and {most_megabytes:,} MB",
                seconds <= min(4.4 * quarter, most_seconds) and peak < most_megabytes,
            )
        )
    return results
