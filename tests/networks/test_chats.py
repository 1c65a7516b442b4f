"""Where a chat's answer starts and ends, and the precision and device that a model runs in."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import rl4llm  # noqa: E402
from rl4llm.networks.text import Speller  # noqa: E402
from rl4llm.tasks.answers import Question, answers_task  # noqa: E402
from tests.networks.tiny import tiny_model, tiny_task, tiny_tokenizer  # noqa: E402

TURNS = "{% for m in messages %}{{ '?' if m.role == 'user' else ':' }}{{ CONTENT }}<t>\n\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}:OPENING{% endif %}"


def tokenizer_with(opening="", content="m.content"):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<t>", "<think>", "</think>"])
    tokenizer.chat_template = TURNS.replace("CONTENT", content) + OPENING.replace("OPENING", opening)
    return tokenizer


def test_a_turn_ends_at_the_templates_token_and_not_the_eos(tmp_path):
    tokenizer, model = tokenizer_with(), tiny_model("llama")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for each in (tokenizer, model):
        each.save_pretrained(tmp_path)
    questions = [Question("1+1=", "2", "here")]
    assert "ended by '<t>'" in answers_task(str(tmp_path), questions, chat=True, parameters="v_proj")[1]
    assert Speller(tiny_tokenizer).turn_end() == tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("opening", "content", "added"),
    [
        ("", "m.content", ""),
        ("<think>", "m.content", "<think></think>"),
        ("{% if enable_thinking is false %}<think></think>{% endif %}", "m.content", "<think></think>"),
        ("", "m.content.split('</think>')[-1]", "<think></think>"),
        ("", "('' if m.role == 'user' else 'AB') + m.content", "AB"),
    ],
)
def test_the_answer_comes_after_the_thinking(opening, content, added):
    speller = Speller(lambda: tokenizer_with(opening, content))
    text = speller.tokenizer.decode(speller.prompt("1<think>", chat=True, answering=True))
    assert text.replace("\n", "") == f"?1<think><t>:{added}"


def test_autocast_is_the_stated_precision():
    model = tiny_model("llama", torch.float32)
    plain = rl4llm.compare("rloo", tiny_task(model, length=1)).rows[0]
    with torch.autocast("cpu", torch.bfloat16):
        around = tiny_task(model, length=1)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    for task in (around, tiny_task(model, length=1)):
        row = rl4llm.compare("rloo", task).rows[0]
        assert (plain.precision, row.precision) == ("float32", "bfloat16")
        assert row.variance == pytest.approx(plain.variance, rel=0.1)
        assert row.variance != plain.variance


def test_a_device_is_chosen_by_name(folder):
    assert tiny_task(folder, length=1, device="cpu").reference.decoder.device.type == "cpu"
    with pytest.raises(rl4llm.Rl4llmError, match="cannot use the device 'gpu'"):
        tiny_task(folder, device="gpu")
