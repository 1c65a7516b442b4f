"""`compare --model --prompts` on a tiny model in a folder, and what `model_task` refuses."""

import json
import sys

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

import rl4llm  # noqa: E402
from tests.networks.tiny import tiny_model, tiny_task, tiny_tokenizer  # noqa: E402

SUMS = "prompt,answer\n7+8=,15\n2+2=,4\n"
CHOICES = 'prompt,answer\n"1+1? A) 2 B) 3 C) 4:\n",A\n"1+2? A) 2 B) 3 C) 4:\n",B\n'


@pytest.fixture
def compare(cli, folder, tmp_path):
    def call(text, *flags, model=folder):
        (tmp_path / "prompts.csv").write_text(text)
        return cli("compare", "rloo", "--model", model, "--prompts", tmp_path / "prompts.csv", *flags)

    return call


def rows_in_python(model, prompts, answers, tokens, end, length, **options):
    tokenizer = tiny_tokenizer()

    def reward(prompt, ids):
        return tokenizer.decode(ids).removesuffix(end) == answers[prompt]

    task = rl4llm.model_task(
        model,
        prompts,
        tokens=list(tokens),
        end=end,
        length=length,
        reward=reward,
        tokenizer=tokenizer,
        **options,
    )
    return rl4llm.compare("rloo", task).rows


def assert_same(done, rows):
    assert done.status == 0, done.err
    for found, row in zip(done.json["rows"], rows, strict=True):
        assert (found["pass_rate"], found["variance"]) == pytest.approx(
            (row.pass_rate, row.variance), rel=1e-5
        )


def test_arithmetic(compare, folder):
    rows = rows_in_python(folder, ["7+8=", "2+2="], ["15", "4"], "0123456789", "\n", 2, parameters="v_proj")
    assert_same(compare(SUMS, "--json", "--parameters", "v_proj"), rows)


def test_multiple_choice_in_a_chat_has_the_option_that_is_never_right(compare, folder):
    prompts = [f"?1+{n}? A) 2 B) 3 C) 4:\n:" for n in (1, 2)]
    assert_same(compare(CHOICES, "--json", "--chat"), rows_in_python(folder, prompts, "AB", "ABC", "<e>", 1))


def test_the_output_states_the_precision_and_shows_the_table(compare, tmp_path):
    done = compare(
        CHOICES, "--dtype", "float64", "--held-out", 1, "--tokens", "A,B", "--end", "none", "--out", tmp_path
    )
    assert "tokens 'A' 'B', no end token, at length 1" in done.err
    for text in (done.out, (tmp_path / "compare.html").read_text()):
        for phrase in ("in float64", "as a table", "transfer to", "held out"):
            assert phrase in " ".join(text.split())
    assert "table_useful_snr" in (tmp_path / "compare.csv").read_text()


def test_an_adapters_folder_gives_its_own_parameters(compare, folder, tmp_path):
    base = type(tiny_model("llama")).from_pretrained(folder)
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    done = compare(CHOICES, "--json", model=tmp_path / "adapter")
    prompts = [f"1+{n}? A) 2 B) 3 C) 4:\n" for n in (1, 2)]
    assert_same(done, rows_in_python(adapted, prompts, "AB", "ABC", "\n", 1))
    assert done.json["rows"][0]["parameters"] == 2 * 2 * (8 + 4)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("prompt,answer\n99*99=,9801\n", (), "more than 8,000 responses, the limit"),
        ("prompt,answer\n" + "7+8=,15\n" * 80, (), "the limit is 72 prompts"),
        (SUMS, ("--tokens", "1,4"), "cannot spell the answer '15'"),
        (SUMS, ("--length", 1), "raise --length to 2"),
        (SUMS, ("--end", "none"), "give an --end token"),
        (SUMS, ("--tokens", "15,4"), "'15' is not one token"),
        (SUMS, ("--parameters", "lora"), "matches no parameter"),
        (SUMS, ("--parameters", "("), "not a regular expression"),
        (SUMS, ("--task", "eos"), "leave out --task"),
        (CHOICES, ("--at", "optimal:0.5"), "cannot express"),
    ],
)
def test_one_line_with_the_cause(compare, text, flags, message):
    done = compare(text, *flags)
    assert done.status == 2
    assert message in done.err.splitlines()[-1]


def test_a_missing_model(compare, tmp_path, cli):
    assert "no such folder" in compare(SUMS, model=tmp_path / "nothing" / "here").err
    assert "save_pretrained" in compare(SUMS, model=tmp_path).err
    assert "add --prompts" in cli("compare", "--model", tmp_path).err
    assert "add --model" in cli("compare", "--chat").err


def test_a_repositorys_code_runs_only_on_request(compare, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    own, mark = tmp_path / "own", tmp_path / "ran"
    tiny_tokenizer().save_pretrained(own)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (own / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (own / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    assert "--trust-remote-code" in compare(SUMS, model=own).err
    assert not mark.exists()
    compare(SUMS, "--trust-remote-code", model=own)
    assert mark.exists()


def test_a_missing_extra_gets_the_install_command(compare, monkeypatch):
    monkeypatch.delitem(sys.modules, "rl4llm.networks.loading", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[models]"' in compare(SUMS).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "7+8="}, "prompts must be a list"),
        ({"prompts": [1, 2]}, "a prompt is text or a list of ids"),
        ({"prompts": [[]]}, "a prompt is empty"),
        ({"prompts": ["7+8="]}, "pass tokenizer="),
        ({"tokens": [3, 99]}, "no token 99"),
        ({"tokens": [5]}, "at least two different tokens"),
        ({"length": 0}, "whole number"),
        ({"reward": lambda x, ids: None}, "reward"),
        ({"dtype": "float64"}, "loaded by name"),
    ],
)
def test_model_task_refuses(options, message):
    with pytest.raises(rl4llm.Rl4llmError, match=message):
        tiny_task(tiny_model("gpt2"), **options)


def test_a_model_is_not_trained():
    task = tiny_task(tiny_model("gpt2"))
    with pytest.raises(rl4llm.Rl4llmError, match="compared but not trained"):
        rl4llm.train("rloo", task)
    with pytest.raises(rl4llm.Rl4llmError, match="cannot be solved for in a network"):
        rl4llm.fixed_point("rloo", task)
