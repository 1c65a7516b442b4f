import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from rl4llm.trainers.table_model import save_as_reference, table_model, table_tokenizer  # noqa: E402

LOGITS = np.log([[0.7, 0.1, 0.2], [0.1, 0.3, 0.6]])
NEXT_STATE = np.array([[1, 1, -1], [-1, -1, -1]])


def test_logits_follow_the_graph_from_the_prompt_whatever_the_padding():
    tokenizer = table_tokenizer(3, 2, eos=2, pad=2)
    ids = tokenizer(["<p0><t1>", "<p1>"], padding=True, return_tensors="pt")["input_ids"]
    logits = table_model(LOGITS, NEXT_STATE, [0, 1])(ids).logits.detach()
    np.testing.assert_allclose(logits, [LOGITS, [np.zeros(3), LOGITS[1]]], rtol=1e-6)


@pytest.mark.parametrize(
    "option", [{"logits_to_keep": 1}, {"num_logits_to_keep": 1}, {"logits_to_keep": torch.tensor([1])}]
)
def test_only_the_positions_asked_for_are_kept(option):
    logits = table_model(LOGITS, NEXT_STATE, [0])(torch.tensor([[3, 1]]), **option).logits.detach()
    np.testing.assert_allclose(logits, [[LOGITS[1]]], rtol=1e-6)


def test_samples_follow_the_table_at_the_temperature():
    torch.manual_seed(0)
    config = transformers.GenerationConfig(max_new_tokens=5, pad_token_id=2, do_sample=True, temperature=0.5)
    ids = table_model(LOGITS, NEXT_STATE, [0]).generate(torch.full((4000, 1), 3), generation_config=config)
    assert ids.shape == (4000, 3)
    np.testing.assert_allclose(np.bincount(ids[:, 1]) / 4000, np.array([49, 1, 4]) / 54, atol=0.02)


def test_a_saved_reference_loads_as_the_same_model(tmp_path):
    model = table_model(LOGITS, NEXT_STATE, [0, 1])
    save_as_reference(model, str(tmp_path))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model.config._name_or_path)
    ids = torch.tensor([[3, 1], [4, 0]])
    assert torch.equal(loaded(ids).logits, model(ids).logits)
