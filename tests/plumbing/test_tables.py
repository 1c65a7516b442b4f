"""Tables as people save them give the clean file's rows, or the cause."""

import pytest

from rl4llm.errors import UsageError
from rl4llm.plumbing.tables import Numbers, find_sheet, read_rows

CLEAN = [{"prompt": "café, ½?", "Level": "1"}, {"prompt": " a\nb", "Level": ""}]
CSV = 'prompt,Level\n"café, ½?",1\n" a\nb",\n'


def cells(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [row.cells for row in read_rows(tmp_path / name, ["prompt"])]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("a.csv", CSV.replace("\n", "\r\n").encode(e)) for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        ("a.csv", 'sep=;\nMy prompts\n\nPROMPT;Level;\ncafé, ½?;1\n;;\nPrompt;Level;\n" a\nb"'),
        ("a.txt", 'Level\tprompt\n1\tcafé, ½?\n\t" a\nb"\n'),
        ("a.txt", '{"Prompt": "café, ½?", "Level": "1"}\n\n{"prompt": " a\\nb", "Level": ""}'),
        ("a.json", '[{"prompt": "café, ½?", "Level": "1"},\n{"prompt": " a\\nb", "Level": ""}]'),
    ],
)
def test_the_clean_files_rows(tmp_path, name, text):
    assert cells(tmp_path, name, text) == CLEAN


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "question\n1\n", "no header with the column prompt"),
        ("a.csv", "prompt\n1\na,b\n", "line 3 of .* more cells than the header"),
        ("a.csv", 'prompt\n"a\n', "line 2 of .* quotation marks"),
        ("a.csv", "prompt,Prompt\n", "two columns named prompt"),
        ("a.csv", "prompt,n\na,1\nTotal,1\n", "line 3 .* row of totals"),
        ("a.csv", b"prompt\0\0", "save it as UTF-8"),
        ("a.jsonl", '{"prompt": 1}\n\n{"q": 2}', 'line 3 of .* has no "prompt" .it has q'),
        ("a.jsonl", '{"prompt": 1}\n{"prompt"', "line 2 of .* is not JSON"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)
def test_the_cause(tmp_path, name, text, cause):
    with pytest.raises(UsageError, match=cause):
        cells(tmp_path, name, text)


@pytest.mark.parametrize(
    "row",
    ["0.5;1,200;−3;50%;N/A", "0,5;1.200;(3);50 %;", "5e-1;1 200;-3.0;.5;-"],
    ids=["point", "comma", "spaces"],
)
def test_numbers_follow_the_files_decimal_mark(row):
    sheet = find_sheet(f"a;b;c;d;e\n{row}\n", "a.csv", lambda titles: "a" in titles)
    ((line, texts),) = sheet.rows()
    numbers = Numbers(sheet, [(line, text) for text in texts])
    assert [numbers.read(text) for text in texts] == [0.5, 1200, -3, 0.5, None]
