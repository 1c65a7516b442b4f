"""A result that report/ has never heard of gets every format, and users' text stays text in each."""

import csv
import json
import shutil
import subprocess
from dataclasses import dataclass
from html.parser import HTMLParser

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from rl4llm.errors import UsageError
from rl4llm.report import latex
from rl4llm.report.document import (
    Bullets,
    Chart,
    Code,
    Details,
    Document,
    Heading,
    Paragraph,
    Table,
    printable,
)
from rl4llm.report.html import to_page
from rl4llm.report.markdown import to_markdown
from rl4llm.report.result import Result
from rl4llm.report.style import canvas

HOSTILE = r"=1+1 <script>x</script> | *a* _b_ [c](d) `e` $f$ \input{g} 100% & #1 ~^ \end{verbatim} --out"


def drawing():
    with canvas() as (figure, axes):
        axes.plot([0, 1], [1, 2])
    return figure


def saying(text):
    table = Table([text, "useful\nSNR"], [[text, "0.1±0.01"], ["[x]", "−3"]])
    blocks = [Heading(text), Paragraph(text), Paragraph(text, "bad"), Bullets([text]), Code(text), table]
    return [*blocks, Details(text, [Paragraph("folded")])]


@dataclass(frozen=True, repr=False)
class New(Result):
    stem = "new"
    format_version = 3
    text: str = HOSTILE
    charts: int = 1

    def document(self):
        return Document(self.text, [*saying(self.text), *[Chart(drawing, self.text)] * self.charts])

    def to_dict(self):
        return {"rows": [{"name": self.text, "figure": {"value": 1.5, "low": float("nan")}}]}


class Seen(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_data_files_carry_the_version_and_keep_text(tmp_path):
    New().save(tmp_path / "a.JSON")
    row = {"name": HOSTILE, "figure": {"value": 1.5, "low": None}}
    assert json.loads((tmp_path / "a.JSON").read_text("utf-8")) == {"format": 3, "rows": [row]}
    New().save(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file))[1] == ["3", f"'{HOSTILE}", "1.5", ""]


@pytest.mark.parametrize("charts", [0, 1])
@pytest.mark.parametrize(("suffix", "start"), [(".pdf", b"%PDF"), (".png", b"\x89PNG"), (".svg", b"<?xml")])
def test_a_figure_with_or_without_a_chart(suffix, start, charts, tmp_path):
    (path,) = New(charts=charts).save(tmp_path / "deep" / f"a{suffix}")
    assert path.read_bytes().startswith(start)


def test_any_other_name_is_a_folder(tmp_path):
    names = [path.name for path in New().save(tmp_path / "lr0.1")]
    assert names == ["new.html", "new.png", "new.csv", "new.json"]
    (tmp_path / "old.tex").mkdir()
    assert len(New().save(tmp_path / "old.tex")) == 4
    with pytest.raises(UsageError, match=r"cannot write \.xlsx"):
        New().save(tmp_path / "a.xlsx")
    assert not (tmp_path / "a.xlsx").exists()


def test_the_terminal_leaves_out_details_and_control_characters():
    text = repr(New("a\x1b[31mb"))
    assert ("folded" in text, "\x1b" in text, text.count("a[31mb")) == (False, False, 8)


@settings(max_examples=150)
@given(st.text("ab1 _*[]()<>&#|`~$\\!-+.=:/;", min_size=1, max_size=12).filter(str.strip))
@example(HOSTILE)
@example("1. a")
@example("---")
@example("&amp;")
def test_text_stays_text_in_markdown_and_html(text):
    document = Document(text, saying(text))
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    plain = Document("a", saying("a"))
    for render in (lambda each: parser.render(to_markdown(each, 1)), lambda each: to_page(each, 1)):
        seen, expected = Seen(render(document)), Seen(render(plain))
        assert seen.tags == expected.tags
        assert seen.texts.count(text.strip()) == expected.texts.count("a")


def compiled(path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext")
    command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=batchmode", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True)
    log = path.with_suffix(".log").read_text("latin-1")
    assert done.returncode == 0, log[-1500:]
    return subprocess.check_output(["pdftotext", "-layout", path.with_suffix(".pdf"), "-"], text=True), log


def test_latex_compiles_and_prints_the_text(tmp_path):
    (path,) = New().save(tmp_path / "a.tex")
    assert all(rule in path.read_text("ascii") for rule in (r"\toprule", r"\midrule", r"\bottomrule"))
    text, _ = compiled(path)
    assert text.count(r"\input{g}") >= 8
    assert all(part in text for part in ("100% & #1", "--out", "$f$", "[x]", "0.1±0.01"))


def test_latex_compiles_any_character_and_fits_large_tables(tmp_path):
    every = printable("".join(map(chr, range(0x2400)))) + "数据🙂"
    words = " ".join(every[start : start + 4] for start in range(0, len(every), 4))
    wide = Table(
        [f"prompt {n}" for n in range(30)], [[f"{r}.{n:02}±0.01" for n in range(30)] for r in range(60)]
    )
    wordy = Table(["name", "why", "x"], [["rloo", "a long reason, " * 30, "1"]] * 3, (0, 1))
    (path := tmp_path / "a.tex").write_text(latex.to_latex(Document("", [Paragraph(words), wide, wordy]), 1))
    text, log = compiled(path)
    assert all(part in text for part in ("59.29±0.01", "[U+6570]", "π", "é"))
    assert "Overfull" not in log
