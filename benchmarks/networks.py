"""SmolLM2's exact gradient on one core, and shared positions at 4,096 tokens.

Times are CPU seconds, without the loading of the model. Each job has a process of its own, whose peak memory
includes the model.
"""

import json
import resource
import subprocess
import sys
import time
from typing import Any

import rl4llm
from benchmarks.harness import Result

MODEL, PROMPT, DIGITS = "HuggingFaceTB/SmolLM2-135M-Instruct", "7+8=", list("0123456789")
LINEAR, SUBSET = r"layers\.\d+\..*_proj\.weight", r"layers\.(4|12|20|28)\.self_attn\.v_proj"
ESTIMATORS = ["reinforce", "rloo", "grpo"]
# Useful SNR at G = 8, from a separate implementation.
EXPECTED = {LINEAR: [0.194, 0.139, 0.143], SUBSET: [0.194, 0.122, 0.125]}


def _loaded() -> tuple[Any, Any]:
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


def exact(pattern: str, length: int) -> dict[str, Any]:
    model, tokenizer = _loaded()
    start = time.process_time()
    task = rl4llm.model_task(
        model,
        [PROMPT],
        tokens=DIGITS,
        end="\n",
        length=length,
        reward=lambda _, ids: tokenizer.decode(ids).strip() == "15",
        parameters=pattern,
        tokenizer=tokenizer,
    )
    found = rl4llm.compare(ESTIMATORS, task)
    return {
        "seconds": time.process_time() - start,
        "snr": [found.row(name).useful_snr for name in ESTIMATORS],
    }


def one_by_one(pattern: str, length: int) -> dict[str, Any]:
    """One forward and one backward pass per response, then the products of the gradients."""
    import re

    import torch

    model, tokenizer = _loaded()
    chosen = [
        each
        for name, each in model.named_parameters()
        if each.requires_grad_(bool(re.search(pattern, name))).requires_grad
    ]
    allowed, prompt = tokenizer.encode("".join(DIGITS)) + tokenizer.encode("\n"), tokenizer.encode(PROMPT)
    responses = rl4llm.custom_task(lambda *_: 0.0, vocab=11, length=length, eos=10).responses()
    start, scores = time.process_time(), []
    for row in (row[row >= 0] for row in responses):
        ids = torch.tensor([prompt + [allowed[token] for token in row[:-1]]])
        logits = model(input_ids=ids, logits_to_keep=len(row)).logits[0][:, allowed]
        gradients = torch.autograd.grad(logits.log_softmax(-1)[range(len(row)), row].sum(), chosen)
        scores.append(torch.cat([each.flatten() for each in gradients]))
    stacked = torch.stack(scores)
    _ = stacked @ stacked.T
    return {"seconds": time.process_time() - start}


def _apart(job: str, pattern: str, length: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.networks", job, pattern, str(length)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def _right(found: dict[str, Any], pattern: str) -> bool:
    return all(abs(snr - wanted) < 5e-4 for snr, wanted in zip(found["snr"], EXPECTED[pattern], strict=True))


def _shared_positions() -> Result:
    def work() -> float:
        start = time.process_time()
        rl4llm.compare(ESTIMATORS, rl4llm.make_task("chain-eos", length=4096, share_positions=True))
        return time.process_time() - start

    first, seconds = work(), min(work() for _ in range(3))
    measured = f"{seconds:.2f} s ({first:.1f} s the first time)"
    return Result(
        "shared positions, 3 estimators at 4,096 tokens", measured, target="under 2 s", met=seconds < 2
    )


def run() -> list[Result]:
    whole, subset = _apart("exact", LINEAR, 2), _apart("exact", SUBSET, 2)
    slow, long = _apart("one_by_one", SUBSET, 2), _apart("exact", LINEAR, 3)
    gain = slow["seconds"] / subset["seconds"]
    return [
        Result(
            "SmolLM2, 111 responses, all linear weights",
            f"{whole['seconds']:.1f} s, {whole['gb']:.1f} GB",
            target="under 30 s and 4 GB",
            met=whole["seconds"] < 30 and whole["gb"] < 4 and _right(whole, LINEAR),
        ),
        Result(
            "the same, 4 v_proj",
            f"{subset['seconds']:.1f} s, {gain:.1f} times faster",
            f"{slow['seconds']:.1f} s by a pass per response",
            "5 times faster",
            gain >= 5 and _right(subset, SUBSET),
        ),
        Result(
            "1,111 responses, all linear weights",
            f"{long['seconds']:.0f} s, {long['gb']:.1f} GB",
            target="under 4 GB",
            met=long["gb"] < 4,
        ),
        _shared_positions(),
    ]


if __name__ == "__main__":
    measured = {"exact": exact, "one_by_one": one_by_one}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    print(json.dumps(measured | {"gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))
