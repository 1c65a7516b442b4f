"""Whether `plan`'s drifts hold in real training. It takes about ten minutes on one core.

    python scripts/plan_holds.py [FOLDER]

A pool of SmolLM2 gives GRPO's drifts under two sets of reward weights. Under each, the model then takes real
steps of Adam on fresh rollouts, with a loss that is written out here. Each quantity is measured along the way
on further rollouts, which share their random numbers so that changes are known better than levels.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import torch

from rl4llm.files.prompts import read_prompts
from rl4llm.networks.free_text import FreeText
from rl4llm.planning import draw_pool, plan

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL, PARAMETERS = "HuggingFaceTB/SmolLM2-135M-Instruct", r"layers\.2[4-9]\..*[vo]_proj"
SAMPLING = {"max_tokens": 8, "stop": "\n", "parameters": PARAMETERS}
# The steps that are taken under each set of reward weights.
STEPS = {(1.0, 0.5): 16, (1.0, 0.0): 8}
GROUP, PROMPTS_PER_STEP, RATE, MEASURED_AT, MEASURED = 8, 16, 2e-4, (1, 2, 4, 8, 16), 16

QUESTIONS = read_prompts(EXAMPLES / "plan_sums.csv")
REWARDS = [runpy.run_path(str(EXAMPLES / "plan_rewards.py"))[name] for name in ("correct", "brief")]


def rollouts(source: FreeText, prompts, count: int, seed: list[int]):
    """The responses, and their rewards, lengths and truncation as (prompt, rollout, quantity)."""
    places = np.repeat(prompts, count)
    found = source.sample([(source.prompts[x], [*seed, at], None) for at, x in enumerate(places)])
    inputs = {
        "completions": list(map(source.text, found)),
        "completion_ids": found,
        "answer": [QUESTIONS[x].answer for x in places],
    }
    columns = [*(reward(**inputs) for reward in REWARDS), list(map(len, found))]
    columns.append([not source.ended(each) for each in found])
    return found, np.array(columns, dtype=float).T.reshape(len(prompts), count, -1)


def backward(source: FreeText, prompts, responses, advantages) -> None:
    """GRPO's loss on fresh samples: a mean over each response's tokens, then over the responses."""
    rows = zip(np.repeat(prompts, GROUP), responses, advantages.ravel(), strict=True)
    # Equal responses have one gradient, and a tied group has none.
    weights: dict[tuple, float] = {}
    for x, response, advantage in rows:
        if advantage:
            key = (source.prompts[x], response)
            weights[key] = weights.get(key, 0.0) + advantage / len(response) / len(responses)
    for shape in {tuple(map(len, key)) for key in weights}:
        alike = [key for key in weights if tuple(map(len, key)) == shape]
        ids = torch.tensor([prompt + response for prompt, response in alike])
        logits = source.runner.model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=shape[1]).logits
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, -shape[1] :, None]).sum((1, 2))
        (-torch.tensor([weights[key] for key in alike]) * logprobs).sum().backward()


def main(folder: str | None = None) -> None:
    pool = draw_pool(MODEL, EXAMPLES / "plan_sums.csv", REWARDS, rollouts=16, out=folder, **SAMPLING)
    source = FreeText(MODEL, [(each.prompt, each.place) for each in QUESTIONS], **SAMPLING)
    source.runner.model.requires_grad_(False)
    trained, every = list(source.scorer.weights.values()), np.arange(len(QUESTIONS))
    start = [each.requires_grad_().detach().clone() for each in trained]
    before = rollouts(source, every, MEASURED, [1])[1].mean(1)
    for weights, steps in STEPS.items():
        drift = plan("grpo", pool, GROUP, reward_weights=weights).rows[0].drift
        print(f"\n| Weights {weights} | {' | '.join(drift)} |\n|{'---|' * (len(drift) + 1)}")
        shown = ("-" if d is None else f"{d.value:+.3g} [{d.low:.3g}, {d.high:.3g}]" for d in drift.values())
        print(f"| drift | {' | '.join(shown)} |")
        print(f"| level at the start | {' | '.join(f'{each:.3f}' for each in before.mean(0))} |", flush=True)
        for parameter, value in zip(trained, start, strict=True):
            parameter.data.copy_(value)
        adam, rng = torch.optim.Adam(trained, RATE), np.random.default_rng(0)
        for step in range(1, steps + 1):
            prompts = rng.choice(every, PROMPTS_PER_STEP, replace=False)
            responses, found = rollouts(source, prompts, GROUP, [2, step])
            rewards = found[..., :2] @ weights
            centred = rewards - rewards.mean(1, keepdims=True)
            backward(source, prompts, responses, centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4))
            adam.step()
            adam.zero_grad(set_to_none=False)
            if step in MEASURED_AT:
                change = rollouts(source, every, MEASURED, [1])[1].mean(1) - before
                errors = change.std(0, ddof=1) / np.sqrt(len(change))
                cells = (
                    f"{mean:+.3f} ± {error:.3f}" for mean, error in zip(change.mean(0), errors, strict=True)
                )
                print(f"| change after {step} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
