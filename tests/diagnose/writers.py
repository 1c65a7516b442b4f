"""A writer for each format, the trainer's own where it has one. Each writes the same rewards by step."""

import contextlib
import csv
import json
import os
from functools import cache
from unittest import mock

import numpy as np
import pytest

from rl4llm.probe.log import append_record
from rl4llm.usercode.stubs import stubbed_for


def verl_module(name):
    return pytest.importorskip(f"verl.{name}")


def trainer_state(folder, rows):
    transformers = pytest.importorskip("transformers")
    history = [{"loss": 0.0, **row, "epoch": 0.1, "step": step} for step, row in rows.items()]
    transformers.TrainerState(log_history=history).save_to_json(folder / "any name.json")
    return folder / "any name.json"


def _as_verl(row):
    names = {"reward": "critic/score/mean", "entropy": "actor/entropy"}
    return {names.get(key, key): np.float64(value) for key, value in row.items()} | {"perf/throughput": 9.5}


def _verl_logs(logger, rows):
    for step, row in rows.items():
        logger.log(_as_verl(row), step)


def tensorboard(folder, rows):
    pytest.importorskip("tensorboard")
    with mock.patch.dict(os.environ, TENSORBOARD_DIR=str(folder)), contextlib.redirect_stdout(None):
        logger = verl_module("utils.tracking")._TensorboardAdapter("project", "run")
    _verl_logs(logger, rows)
    logger.finish()
    return max(folder.glob("events.*"))


def metric_lines(folder, rows):
    with (
        mock.patch.dict(os.environ, VERL_FILE_LOGGER_PATH=str(folder / "run.jsonl")),
        contextlib.redirect_stdout(None),
    ):
        logger = verl_module("utils.tracking").FileLogger("project", "run")
    _verl_logs(logger, rows)
    logger.finish()
    return folder / "run.jsonl"


def console(folder, rows):
    line = verl_module("utils.logger.aggregate_logger").concat_dict_to_str
    lines = [f"\x1b[36m(TaskRunner pid=7)\x1b[0m {line(_as_verl(row), step)}\n" for step, row in rows.items()]
    (folder / "train.log").write_text("".join(lines))
    return folder / "train.log"


def probe(folder, rows):
    for step, row in rows.items():
        append_record(folder, "progress", {"step": step, **row})
    return folder / "probe.jsonl"


def json_table(folder, rows):
    (folder / "metrics.json").write_text(
        json.dumps({"train/reward": {s: row["reward"] for s, row in rows.items()}})
    )
    return folder / "metrics.json"


def wandb_csv(folder, rows):
    """A chart's export, which has a least and a greatest column beside each figure."""
    with (folder / "export.csv").open("w", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        ends = ("", "__MIN", "__MAX")
        writer.writerow(
            ["train/global_step", *(f"run-1 - {k}{e}" for k in ("_step", "train/reward") for e in ends)]
        )
        writer.writerows([step, *[3 * step] * 3, row["reward"], -1, 9] for step, row in rows.items())
    return folder / "export.csv"


@cache
def _verl_dumper():
    """The trainer's module imports a data loader and servers that its writer never calls."""
    verl_module("utils.tracking")
    with stubbed_for("verl", ("torchdata", "cachetools", "uvicorn", "fastapi")):
        return verl_module("trainer.ppo.ray_trainer").RayPPOTrainer._write_generations


def dump(folder, step, prompts, scores, outputs=None, **extras):
    outputs = outputs or [f"answer {at}" for at in range(len(prompts))]
    with contextlib.redirect_stdout(None):
        _verl_dumper()(
            prompts, outputs, [None] * len(prompts), list(map(float, scores)), extras, folder, step
        )


def verl_rollouts(folder, rows):
    for step, row in rows.items():
        dump(folder, step, ["a", "b", "b", "a"], row["reward"] + np.array([0.5, 0, 0, -0.5]))
    return folder / f"{max(rows)}.jsonl"


def completions(folder, step, prompts, **columns):
    """TRL's own write is one call inside its trainer; test_real_runs.py reads what that wrote."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    texts = {"prompt": prompts, "completion": [f"answer {step}.{at}" for at in range(len(prompts))]}
    path = folder / f"completions_{step:05d}.parquet"
    parquet.write_table(arrow.table({"step": [step] * len(prompts), **texts, **columns}), path)
    return path


def trl_completions(folder, rows):
    return [
        completions(folder, step, ["a", "a", "b", "b"], score=row["reward"] + np.array([0.5, -0.5, 0, 0]))
        for step, row in rows.items()
    ][-1]


def wandb_table(folder, rows):
    for at, (step, row) in enumerate(rows.items()):
        offsets = zip("aabb", [0.5, -0.5, 0, 0], strict=True)
        data = [[str(step), prompt, f"answer {step}", row["reward"] + offset] for prompt, offset in offsets]
        path = folder / f"completions_{at}_5e1f.table.json"
        path.write_text(json.dumps({"columns": ["step", "prompt", "completion", "reward"], "data": data}))
    return path


def events(folder, rows, settings=None, time=None):
    """TensorBoard's own writer, with the configuration where transformers puts it."""
    pytest.importorskip("tensorboard")
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter(str(folder)) as writer:
        if settings:
            writer.add_text("args", json.dumps(settings), walltime=time)
        for step, row in rows.items():
            for tag, value in row.items():
                writer.add_scalar(tag, value, step, walltime=time)
