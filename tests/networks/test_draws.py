import itertools

import numpy as np
import pytest

from rl4llm import Rl4llmError

torch = pytest.importorskip("torch")

from rl4llm.networks.draws import GroupSampler  # noqa: E402
from tests.networks.tiny import tiny_model  # noqa: E402

PROMPTS = torch.tensor([[1, 3, 7], [2, 9, 4]])


def generate(model, sampler, size, tokens, prompts=PROMPTS):
    found = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        num_return_sequences=size,
        max_new_tokens=tokens,
        eos_token_id=None,
        pad_token_id=0,
        logits_processor=[sampler],
    )
    return found[:, prompts.shape[1] :].reshape(len(prompts), size, tokens)


@pytest.mark.parametrize(("draw", "slack"), [("lattice", 1), ("stratified", 2)])
def test_generate_gives_each_response_its_share_of_a_group(draw, slack):
    model, size = tiny_model("llama").eval(), 512
    sampler, pairs = (
        GroupSampler(size, draw, temperature=0.7),
        torch.tensor([*itertools.product(range(25), repeat=2)]),
    )
    calls = [generate(model, sampler, size, 2) for _ in range(2)]
    assert not torch.equal(*calls)
    for prompt, *groups in zip(PROMPTS, *calls, strict=True):
        logits = model(torch.cat([prompt.expand(len(pairs), -1), pairs], 1)).logits[:, -3:-1].detach()
        chances = (logits / 0.7).log_softmax(-1).gather(2, pairs[..., None]).sum((1, 2)).exp()
        for group in groups:
            counts = torch.bincount(group[:, 0] * 25 + group[:, 1], minlength=625)
            assert (counts - size * chances).abs().max() < slack + 1e-3


def test_late_tokens_are_still_random_and_a_ruled_out_token_is_never_drawn():
    sampler, ids = GroupSampler(8, seed=0), torch.zeros((256, 1), dtype=torch.long)
    for _ in range(150):
        scores = sampler(ids, torch.tensor([0.0, -np.inf, 0.0]).expand(256, -1))
        ids = torch.cat([ids, scores.argmax(-1, keepdim=True)], 1)
    assert (ids != 1).all()
    assert (ids[:, 80:] == 2).float().mean() == pytest.approx(0.5, abs=0.02)


def test_torchs_seed_fixes_the_draws():
    model, found = tiny_model("gpt2").eval(), []
    for _ in range(2):
        torch.manual_seed(3)
        found.append(generate(model, GroupSampler(4), 4, 5))
    assert torch.equal(*found)


def test_bad_input_names_its_cause():
    with pytest.raises(Rl4llmError, match="num_return_sequences=2"):
        GroupSampler(2)(PROMPTS, torch.zeros(2, 5))
    with pytest.raises(Rl4llmError, match="NaN"):
        GroupSampler(1)(PROMPTS, torch.full((2, 5), np.nan))
    with pytest.raises(Rl4llmError, match="did you mean lattice"):
        GroupSampler(2, "latice")
