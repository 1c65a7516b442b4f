"""The inner products of a model's scores, against one backward pass per token."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

import rl4llm  # noqa: E402
from rl4llm.networks import kernel, tape  # noqa: E402
from tests.networks.tiny import CONFIGS, PROMPTS, slow_scores, tiny_model, tiny_task  # noqa: E402


def fast_scores(task):
    """As `slow_scores` gives them, in the policy's own coordinates."""
    responses, policy = task.responses(), task.reference
    scores = np.zeros((task.n_prompts, *responses.shape, policy.params.size))
    for x, y, t in np.ndindex(scores.shape[:3]):
        weights = np.eye(responses.shape[1])[[t]]
        dlogits = rl4llm.grad_log_likelihood(task, policy, [x], responses[[y]], weights)
        scores[x, y, t] = policy.pullback(dlogits)[x, 0]
    return scores


def assert_agrees(model, task, chosen=None, tolerance=1e-6):
    logprobs, slow = slow_scores(model, task, chosen)
    assert task.reference.about.parameters == slow.shape[-1]
    found = rl4llm.response_logprobs(task, task.reference)
    np.testing.assert_allclose(found, logprobs.sum(-1), atol=tolerance)
    slow, fast = (each.reshape(-1, each.shape[-1]) for each in (slow, fast_scores(task)))
    expected = slow @ slow.T
    np.testing.assert_allclose(fast @ fast.T, expected, atol=tolerance * expected.max())


@pytest.mark.parametrize("kind", CONFIGS)
def test_all_parameters(kind):
    model = tiny_model(kind)
    assert_agrees(model, tiny_task(model))


@pytest.mark.parametrize("pattern", ["lm_head", "wpe", r"ln_1\.weight", "bias", r"h\.1.*c_fc\.weight"])
def test_some_parameters(pattern):
    import re

    model = tiny_model("gpt2")
    named = model.named_parameters(remove_duplicate=False)
    chosen = list({id(each): each for name, each in named if re.search(pattern, name)}.values())
    assert_agrees(model, tiny_task(model, parameters=pattern), chosen, 1e-10)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
@pytest.mark.slow
def test_in_small_blocks_by_either_formula(monkeypatch, kind, apart):
    monkeypatch.setattr(kernel, "BLOCK", 30_000)
    monkeypatch.setattr(tape, "CHUNK", 600)
    monkeypatch.setattr(tape, "ROWS", 13)
    monkeypatch.setattr(tape, "_cheaper_apart", lambda *_: apart)
    model = tiny_model(kind)
    assert_agrees(model, tiny_task(model))


def test_a_long_prompt_is_summed_over_first(monkeypatch):
    monkeypatch.setattr(tape, "_cheaper_apart", lambda *_: True)
    monkeypatch.setattr(
        "tests.networks.tiny.PROMPTS", prompts := [list(range(1, 14)), list(range(20, 8, -1))]
    )
    model = tiny_model("llama")
    assert_agrees(model, tiny_task(model, prompts=prompts))


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5),
        lambda: peft.LoraConfig(r=2, target_modules=["v_proj", "embed_tokens"], use_dora=True),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "dora", "prompt tuning"],
)
def test_adapters(config):
    model = peft.get_peft_model(tiny_model("llama"), config()).double()
    assert_agrees(model, tiny_task(model))


def test_the_model_is_left_as_it_was():
    model = tiny_model("gpt2").train()
    model.transformer.h[0].eval().requires_grad_(False)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    before, random = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        task = tiny_task(model, parameters="h")
        rl4llm.stale_policies(task, updates=2)
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert torch.equal(now, then)
        assert now.requires_grad == then.requires_grad
        assert now.grad is None or (now is model.lm_head.weight and (now.grad == 1).all())
    assert torch.equal(random, torch.get_rng_state())


def test_a_task_keeps_the_model_of_its_time():
    model = tiny_model("llama")
    task, twin = tiny_task(model), tiny_task(copy.deepcopy(model))
    with torch.no_grad():
        model.lm_head.weight *= 2
    np.testing.assert_allclose(rl4llm.true_gradient(task), rl4llm.true_gradient(twin), atol=1e-12)
    with pytest.raises(rl4llm.Rl4llmError, match="has changed since"):
        rl4llm.stale_policies(task, updates=1)


def test_the_prompt_runs_once():
    model, sizes = tiny_model("llama"), []
    task = tiny_task(model, prompts=[PROMPTS[0] * 5])
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].shape[1]))
    kernel.logits_and_factor(task.reference.decoder, {})
    assert sizes == [15, 1, 1, 2, 2, 2, 2]
