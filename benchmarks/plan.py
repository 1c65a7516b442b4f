"""A pool of SmolLM2, its gradients beside two baselines, a plan from it, and how a pool scales.

Each job has a process of its own, on all cores, so its peak memory includes the model. bergson is timed where
it can be imported. It is no dependency, and its own would replace torch, so install it apart:

    pip install --no-deps --target .envs/bergson bergson jaxtyping wadler_lindig ml_dtypes natsort \\
        petname simple-parsing torchopt optree graphviz
    PYTHONPATH=.envs/bergson python -m benchmarks plan
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import rl4llm
from benchmarks.harness import Result, best_time, command_time
from rl4llm.sweep.local import ONE_THREAD

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL, PARAMETERS = "HuggingFaceTB/SmolLM2-135M-Instruct", r"layers\.2[4-9]\..*[vo]_proj"
REWARDS = [f"{EXAMPLES / 'plan_rewards.py'}:{name}" for name in ("correct", "brief")]
TEN = ["grpo", "dr-grpo", "dapo", "rloo", "reinforce", "maxrl", "opo", "gspo", "reinforce++", "pass@k"]
# The prompts whose gradients are timed, and the responses in one of bergson's batches.
TIMED, PEER_BATCH = 4, 32


def pool(folder: str) -> dict[str, Any]:
    """The whole of it: imports, loading, Adam's geometry, sampling, rewards, gradients and writing."""
    start, prompts = time.perf_counter(), EXAMPLES / "plan_sums.csv"
    rl4llm.draw_pool(
        MODEL, prompts, REWARDS, rollouts=16, max_tokens=8, stop="\n", parameters=PARAMETERS, out=folder
    )
    return {"seconds": time.perf_counter() - start}


def gradients(folder: str, adapter: str) -> dict[str, Any]:
    """The seconds that each way takes for the same responses, in the same parameters."""
    import torch

    from rl4llm.networks.free_text import FreeText

    saved = rl4llm.load_pool(folder)
    chosen: dict[str, Any] = (
        {"lora": {"r": 8, "target_modules": "all-linear"}} if adapter else {"parameters": PARAMETERS}
    )
    source = FreeText(MODEL, [(each, "") for each in saved.prompts[:TIMED]], max_tokens=8, **chosen)
    groups = [
        (ids, [tuple(each.ids) for each in own])
        for ids, own in zip(source.prompts, saved.responses, strict=False)
    ]
    rollouts = [(prompt, response) for prompt, responses in groups for response in responses]
    model = source.runner.model.eval().requires_grad_(False)
    weights = [each.requires_grad_() for each in source.scorer.weights.values()]

    def one_by_one() -> None:
        for prompt, response in rollouts:
            ids, size = torch.tensor([prompt + response]), len(response)
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=size).logits[0]
            torch.autograd.grad(logits.log_softmax(-1)[range(size), ids[0, -size:]].sum(), weights)

    ways = {"ours": lambda: list(source.gradients(groups)), "one by one": one_by_one}
    if find_spec("bergson"):
        ways["bergson"] = _bergson(model, list(source.scorer.weights), rollouts, folder)
    # Each after a run of its own, since a pool pays for fresh memory only in its first batch.
    return {name: best_time(work, 1) for name, work in ways.items()}


def _bergson(model: Any, names: list[str], rollouts: list[Any], folder: str) -> Any:
    """Its usual projection to 16 × 16 for each layer, with responses of like length batched together."""
    import bergson
    import datasets

    rows = sorted(
        ({"input_ids": [*p, *r], "labels": [-100] * len(p) + [*r]} for p, r in rollouts),
        key=lambda row: len(row["labels"]),
    )
    data, config = datasets.Dataset.from_list(rows), bergson.IndexConfig(run_path=f"{folder}/bergson")
    Path(config.partial_run_path).mkdir(parents=True, exist_ok=True)
    modules = {
        name: module
        for name, module in model.base_model.named_modules()
        if any(each.endswith(f"{name}.weight") for each in names) and name
    }

    def work() -> None:
        processor = bergson.GradientProcessor(projection_dim=16)
        collector = bergson.InMemoryCollector(
            model=model.base_model, data=data, cfg=config, processor=processor, target_modules=set(modules)
        )
        batches = [
            list(range(start, min(start + PEER_BATCH, len(rows))))
            for start in range(0, len(rows), PEER_BATCH)
        ]
        bergson.CollectorComputer(
            model, data, collector=collector, batches=batches, cfg=config
        ).run_with_collector_hooks()
        assert len(collector.gradients) == len(names)
        assert any(each.any() for each in collector.gradients.values())

    return work


def scaled(folder: str, prompts: str) -> dict[str, Any]:
    """A random model that is small enough to draw 640 prompts from, and large enough to be sketched."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    model, ids = (
        transformers.LlamaForCausalLM(config),
        np.random.default_rng(0).integers(512, size=(int(prompts), 12)),
    )

    def even(completion_ids: list[list[int]]) -> list[float]:
        return [float(each[0] % 2) for each in completion_ids]

    start = time.perf_counter()
    rl4llm.draw_pool(
        model, ids, even, rollouts=16, max_tokens=8, parameters="v_proj|o_proj", out=f"{folder}/{prompts}"
    )
    return {"seconds": time.perf_counter() - start}


def _apart(job: str, *arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.plan", job, *arguments]
    all_cores = {name: value for name, value in os.environ.items() if name not in ONE_THREAD}
    return json.loads(subprocess.check_output(command, env=all_cores).splitlines()[-1])


def _beside(name: str, found: dict[str, Any]) -> list[Result]:
    gain, ours = found["one by one"] / found["ours"], f"{found['ours']:.1f} s"
    peer = Result("  beside bergson", "not measured: it is not installed", target="no slower")
    if "bergson" in found:
        peer = Result(
            peer.name, ours, f"{found['bergson']:.1f} s", peer.target, found["ours"] <= found["bergson"]
        )
    baseline = f"{found['one by one']:.1f} s by a pass per response"
    return [
        Result(
            f"{16 * TIMED} gradients in {name}",
            f"{ours}, {gain:.1f} times faster",
            baseline,
            "4 times faster",
            gain >= 4,
        ),
        peer,
    ]


def run() -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        drawn = _apart("pool", folder)
        planned = min(command_time("-m", "rl4llm", "plan", *TEN, "--pool", folder) for _ in range(2))
        subset, adapter = (_apart("gradients", folder, each) for each in ("", "lora"))
        small, large = (_apart("scaled", folder, count) for count in ("64", "640"))
    times = large["seconds"] / small["seconds"]
    return [
        Result(
            "SmolLM2, 64 prompts × 16 rollouts × 8 tokens, 2.7M parameters",
            f"{drawn['seconds']:.0f} s, {drawn['gb']:.1f} GB",
            target="under 120 s and 4 GB",
            met=drawn["seconds"] < 120 and drawn["gb"] < 4,
        ),
        Result(
            "`rl4llm plan` of ten estimators from it", f"{planned:.1f} s", target="under 5 s", met=planned < 5
        ),
        *_beside("those parameters", subset),
        *_beside("LoRA on every linear layer", adapter),
        Result(
            "ten times the prompts, on a small model",
            f"{times:.1f} times as long, {large['gb']:.2f} GB",
            f"{small['seconds']:.1f} s, {small['gb']:.2f} GB",
            "under 12 times, and 10% more memory",
            times < 12 and large["gb"] < 1.1 * small["gb"],
        ),
    ]


if __name__ == "__main__":
    jobs: dict[str, Any] = {"pool": pool, "gradients": gradients, "scaled": scaled}
    measured = jobs[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(measured | {"gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))
