"""The probe on a GPU: `python -m benchmarks.probe_gpu [CASE...]`. It is no part of `make bench`.

The model has SmolLM2-135M's architecture and random weights, so nothing is downloaded.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import tempfile
import time
from typing import Any

from benchmarks.probe_overhead import random_trainer, timed_probe

STEPS = 4
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4}
CASES: dict[str, dict[str, Any]] = {
    "grpo-lora-bf16": {"bf16": True},
    "rloo-lora-bf16": {"bf16": True, "kind": "RLOO"},
    "grpo-full-bf16": {"bf16": True, "lora": False},
    "grpo-lora-fp16": {"bf16": False, "fp16": True},
}


def _train(settings: dict[str, Any], *, probed: bool) -> dict[str, Any]:
    import torch

    def clock() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        common = {"max_completion_length": 64, "logging_steps": 1, "learning_rate": 1e-4}
        trainer = random_trainer(folder, SMOLLM2, max_steps=STEPS, **common, **BATCH, **settings)
        probe = timed_probe(trainer, clock, every=1) if probed else None
        torch.cuda.reset_peak_memory_stats()
        start = clock()
        trainer.train()
    return {
        "seconds": clock() - start,
        "peak": torch.cuda.max_memory_allocated() / 2**20,
        "weights": [p.detach().cpu() for p in trainer.model.parameters()],
        "trainable": sum(p.numel() for p in trainer.model.parameters() if p.requires_grad),
        "norms": [e["grad_norm"] for e in trainer.state.log_history if "grad_norm" in e],
        "measurements": probe and probe.measurements,
        "probe seconds": probe and probe.seconds,
    }


def measure(settings: dict[str, Any]) -> dict[str, Any]:
    """One run without the probe and one with it at every step."""
    without, probed = _train(settings, probed=False), _train(settings, probed=True)
    norms = [(m.grad_squared_mean + m.grad_variance / m.groups) ** 0.5 for m in probed["measurements"]]
    weights = zip(without["weights"], probed["weights"], strict=True)
    spent = probed["probe seconds"]
    return {
        "trainable parameters": probed["trainable"],
        "peak MiB without": round(without["peak"]),
        "peak MiB with": round(probed["peak"]),
        "identical weights": all(a.equal(b) for a, b in weights),
        "gap to grad_norm": max(abs(a / b - 1) for a, b in zip(norms, probed["norms"], strict=True)),
        "one measurement, in steps": spent / (probed["seconds"] - spent),
        "seconds a step": (probed["seconds"] - spent) / STEPS,
    }


def main() -> None:
    """Print one line of JSON per case, after the device's."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import peft  # noqa: F401  (so that its version is recorded)
    import torch
    import trl  # noqa: F401

    from rl4llm.probe.recorder import describe_environment

    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    torch.use_deterministic_algorithms(True)  # Or two runs could differ with no probe at all.
    print(json.dumps(describe_environment(torch.nn.Linear(1, 1, device="cuda"))))
    for name in sys.argv[1:] or CASES:
        print(json.dumps({"case": name} | measure(CASES[name])), flush=True)


if __name__ == "__main__":
    main()
