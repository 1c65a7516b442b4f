"""Per-response gradients from one batched pass, and free sampling, against plain passes."""

from collections import Counter

import numpy as np
import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

from rl4llm.networks import scores, sketch  # noqa: E402
from rl4llm.networks.generation import Request, Sampler  # noqa: E402
from rl4llm.networks.loading import chosen_parameters  # noqa: E402
from rl4llm.networks.runner import Runner  # noqa: E402
from rl4llm.networks.scores import Rollout, Scorer  # noqa: E402
from tests.networks.tiny import CONFIGS, tiny_model  # noqa: E402
from tests.planning.listed import slow_score  # noqa: E402

ROLLOUTS = [
    Rollout(prompt, response)
    for prompt in ((1, 3, 7), (2,))
    for response in ((4,), (4, 0), (4, 5, 1), (6, 5, 1), (4,))
]
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, use_dora=True),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def scorer_of(model, temperature=1.0):
    return Scorer(Runner(model), chosen_parameters(model, None), temperature, (1, 3, 7))


def slow(model, temperature=1.0):
    logprobs, gradients = zip(
        *(slow_score(model.eval(), *each, temperature) for each in ROLLOUTS), strict=True
    )
    return np.array(logprobs), np.array(gradients)


@pytest.mark.parametrize("kind", [*CONFIGS, *ADAPTERS])
def test_inner_products_are_autograds(kind, monkeypatch):
    monkeypatch.setattr(scores, "_SMALL", 20)
    monkeypatch.setattr(sketch, "_CHUNK", {True: 40})
    model = (
        tiny_model(kind) if kind in CONFIGS else peft.get_peft_model(tiny_model("llama"), ADAPTERS[kind]())
    )
    scorer = scorer_of(model, 0.7)
    found, logprobs = scorer.sketches(ROLLOUTS, sketch.Sketcher(scorer.weights))
    assert scorer.batched == (kind not in ("mixtral", "mamba", "dora", "prompt"))
    assert model.training
    assert all(each.grad is None for each in model.parameters())
    wanted, gradients = slow(model, 0.7)
    assert [each.sum() for each in logprobs] == pytest.approx(wanted, rel=1e-5)
    assert found @ found.T == pytest.approx(gradients @ gradients.T, abs=1e-5 * (gradients**2).sum(1).max())


def test_bfloat16_keeps_two_digits():
    scorer = scorer_of(model := tiny_model("llama", torch.bfloat16))
    found, gradients = scorer.sketches(ROLLOUTS, sketch.Sketcher(scorer.weights))[0], slow(model.double())[1]
    assert scorer.batched
    assert (found**2).sum(1) == pytest.approx((gradients**2).sum(1), rel=0.1)


def test_a_folded_sketch_has_the_stated_error(monkeypatch):
    monkeypatch.setattr(sketch, "WIDTH", 251)
    scorer = scorer_of(model := tiny_model("gpt2"))
    found, gradients = scorer.sketches(ROLLOUTS, sketch.Sketcher(scorer.weights))[0], slow(model)[1]
    norms = np.linalg.norm(gradients, axis=1)
    errors = (found @ found.T - gradients @ gradients.T) / np.outer(norms, norms)
    assert found.shape[1] == 251
    assert 0.2 < np.sqrt(251 * np.mean(errors**2)) < 2


def test_adams_geometry_divides_by_the_root_of_the_factored_second_moment(monkeypatch):
    monkeypatch.setattr(sketch, "_FLOOR", 1e-12)
    scorer = scorer_of(model := tiny_model("llama"))
    moments = sketch.Moments(scorer.weights)
    scorer.run(ROLLOUTS, moments)
    found = scorer.sketches(ROLLOUTS, sketch.Sketcher(scorer.weights, moments.scales(len(ROLLOUTS))))[0]
    gradients, wanted = slow(model)[1], 0
    ends = np.cumsum([each.numel() for each in model.parameters()])
    for weight, own in zip(model.parameters(), np.split(gradients, ends[:-1], 1), strict=True):
        v = (own**2).mean(0).reshape(len(weight), -1)
        factored = np.outer(v.mean(1), v.mean(0)).ravel() / v.mean()
        wanted = wanted + own / np.sqrt(factored + 1e-300) @ own.T
    assert found @ found.T == pytest.approx(wanted, abs=1e-4 * wanted.max())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba"])
def test_responses_follow_the_model_whatever_they_are_batched_with(kind):
    model = tiny_model(kind, torch.float32).eval()
    sampler = Sampler(Runner(model), 0.3, 3, lambda ids: ids[-1] % 2 == 0, (1, 3, 7))
    requests = [Request(prompt, [at]) for at in range(500) for prompt in ((1, 3, 7), (2,))]
    found = sampler.sample(requests)
    assert all((ids[-1] % 2 == 0 or len(ids) == 3) and all(each % 2 for each in ids[:-1]) for ids in found)
    assert sampler.sample(requests[1:20:2]) == found[1:20:2]
    for (prompt, ids), count in Counter(
        zip((each.prompt for each in requests), found, strict=True)
    ).most_common(8):
        expected = 500 * np.exp(slow_score(model, prompt, ids, 0.3)[0])
        assert abs(count - expected) < 4 * expected**0.5
