"""A file of prompts as people save it."""

import pytest

from rl4llm import Rl4llmError
from rl4llm.files.prompts import read_dataset, read_prompts

CLEAN = [("7+8=", "15"), ("Say 2, then stop: ", "2")]
ROWS = '7+8=,15\n"Say 2, then stop: ",2\n'
LINES = '{"prompt": "7+8=", "answer": %s}\n{"prompt": "Say 2, then stop: ", "answer": %s}\n'


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [question[:2] for question in read_prompts(tmp_path / name)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"prompt,answer\n{ROWS}"),
        ("a.csv", f"\ufeffPrompt,ANSWER\n{ROWS}".replace("\n", "\r\n")),
        ("a.csv", f"Sums for Monday,\n\nprompt,answer\n,\n{ROWS}\n,\n"),
        ("a.csv", "sep=;\nid;answer;prompt\n1;15.0;7+8=\n2;2.0;Say 2, then stop: \n"),
        ("a.txt", "prompt\tanswer\n7+8=\t15\nSay 2, then stop: \t2".encode("utf-16")),
        ("a.csv", "prompt,answer\n" + ROWS.replace("15", "1.50E+01").replace(",2", ",２")),
        ("a.jsonl", LINES % ('"15"', '"2"')),
        ("a.jsonl", "\ufeff\n" + LINES % ("15", "2.0") + "\n"),
        ("a.txt", LINES.replace("prompt", "Prompt") % ("1.5e1", '" 2"')),
        ("a.json", "[\n" + (LINES % (15, 2)).replace("}\n{", "},\n{") + "]"),
    ],
)
def test_the_clean_files_result(tmp_path, name, text):
    assert read(tmp_path, name, text) == CLEAN


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("−3", "-3"),
        ("–3.0", "-3"),
        ("－３", "-3"),
        ("−1/2", "-1/2"),
        ("1–3", "1–3"),
        ("2²", "2²"),
        ("#1", "#1"),
        ("e\u0301", "é"),
        ("Nan", "Nan"),
    ],
)
def test_a_number_gets_plain_signs_and_other_text_is_kept(tmp_path, typed, meant):
    assert read(tmp_path, "a.csv", f"prompt,answer\nx,{typed}\n") == [("x", meant)]
    assert read_dataset(tmp_path / "a.csv", [])[0][1] == {"prompt": "x", "answer": meant}


def test_a_dataset_keeps_its_columns_and_their_types(tmp_path):
    (tmp_path / "a.csv").write_text(
        'Prompt,SOLUTION,Note\n"[{""role"": ""user"", ""content"": ""x""}]",2.0,#N/A\n'
    )
    chat = [{"role": "user", "content": "x"}]
    assert read_dataset(tmp_path / "a.csv", ["solution"])[0][1] == {
        "prompt": chat,
        "solution": "2",
        "Note": "#N/A",
    }
    rows = [{"prompt": chat, "answer": 2.5}, {"prompt": chat, "answer": None}]
    pytest.importorskip("pandas").DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert [cells for _, cells in read_dataset(tmp_path / "a.parquet", [])] == rows


def test_text_is_kept(tmp_path):
    found = read(tmp_path, "a.csv", 'prompt,answer\n"A) x\n\nB) y",007\n =1+1,0.50\n')
    assert found == [("A) x\n\nB) y", "007"), (" =1+1", "0.50")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", ROWS, "no header with the columns prompt and answer"),
        ("a.csv", "prompt,answer\n", "holds no prompts"),
        ("a.csv", "prompt,answer\n7+8=,15\n1+1=,\n", "line 3 of .* has no answer"),
        ("a.csv", "prompt,answer\nSay 2, then stop,2\n", "line 2 of .* more cells than the header"),
        ("a.csv", 'prompt,answer\n"7+8=,15\n', "check its quotation marks"),
        ("a.csv", "prompt;answer\n3/2=;1,5\n", "decimals or thousands"),
        ("a.csv", "prompt,answer,Answer\n", "two columns named answer"),
        ("a.jsonl", LINES % (15, "two"), "line 2 of .* is not JSON"),
        ("a.jsonl", '{"question": "7+8=", "answer": 15}', 'has no "prompt"'),
        ("a.jsonl", LINES % (15, "[2, 3]"), "line 2 .* not text or a number"),
        ("a.csv", f"prompt,answer\n{ROWS}Total,17\n", "line 4 .* row of totals"),
        *(
            ("a.csv", f"prompt,answer\n7+8=,15\n1/0=,{cell}\n", "line 3 .* could not be computed")
            for cell in ("#DIV/0!", "#N/A", "#NAME?", "#WERT!", "#¡VALOR!", "Err:502", "####", "NaN", " nan")
        ),
        *(
            ("a.csv", f'prompt,answer\n7+8=,15\nx=,"{cell}"\n', "line 3 .* formatted number")
            for cell in ("(3)", "3-", "1 250", "1\u00a0250,5", "1'250.5")
        ),
        ("a.jsonl", LINES % (15, "NaN"), "line 2 .* could not be computed"),
        ("a.jsonl", LINES % (15, '"#REF!"'), "line 2 .* could not be computed"),
        ("a.csv", "prompt,answer\n#REF!,15\n", "the prompt is '#REF!'"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)
def test_a_message_that_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(Rl4llmError, match=message):
        read(tmp_path, name, text)


def test_text_that_only_looks_like_a_formatted_number_stands(tmp_path):
    options = read(tmp_path, "a.csv", "prompt,answer\nWhich?,(3)\nAnd now?,(1)\n")
    assert [answer for _, answer in options] == ["(3)", "(1)"]
    assert read(tmp_path, "a.jsonl", LINES % (15, '"(3)"'))[1][1] == "(3)"
