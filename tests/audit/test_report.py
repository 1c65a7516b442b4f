import pytest

from rl4llm.audit import audit
from rl4llm.audit.checks import CHECKS
from rl4llm.audit.trials import divergences
from rl4llm.losses.target import INPUTS
from tests.audit.zoo.load import BUGS, EXAMPLES

GRPO = f"{EXAMPLES}/textbook.py:grpo"


@pytest.fixture(scope="module")
def failed():
    return audit(BUGS["padding"])


def test_textbook_grpo_fits_a_screen_and_each_assumption_can_be_declared(cli):
    lines = cli("audit", GRPO).out.splitlines()
    assert lines[2].startswith("Verdict: clean")
    assert len(lines) <= 30
    words = [line.rpartition("--has ")[2].rstrip(")") for line in lines if "(else --has" in line]
    assert words == ["masked-rows", "non-finite", "missing-rewards"]
    declared = cli("audit", GRPO, "--has", words[0], "--never", ",".join(words[1:]), "--verbose")
    assert declared.status == 1
    assert "FAIL masked-rows.finite" in declared.out
    assert "The verdict assumes" not in declared.out
    assert all(name in declared.out for name in CHECKS)


def test_failures_come_before_everything_but_the_verdict(failed, cli):
    text = str(failed)
    assert text.index("Verdict: fail") < text.index("FAIL padding.") < text.index("Identity")
    assert "misaligned.logits" not in text
    printed = cli("audit", f"{EXAMPLES}/bugs.py:padding").out.splitlines()
    assert printed[1:-2] == text.splitlines()[1:]


def test_a_report_shows_itself_in_a_notebook(failed):
    html = failed._repr_html_()
    assert "Verdict: fail" in html
    assert "<html" not in html
    frame = failed.to_pandas()
    assert list(frame["id"]) == list(CHECKS)
    assert frame["status"].value_counts()["fail"] == failed.counts["fail"]
    statuses, weights = failed.figure().axes
    assert sum(bar.get_width() for bar in statuses.patches) == len(CHECKS)
    assert weights.get_title().startswith("padding.")


@pytest.mark.parametrize("suffix", ["md", "tex", "csv", "json", "html", "txt"])
def test_it_is_written_in_every_format(failed, tmp_path, suffix):
    (path,) = failed.save(tmp_path / f"report.{suffix}")
    assert "padding.masked" in path.read_text(encoding="utf-8")


def test_the_docs_name_every_declaration():
    docs = EXAMPLES.parents[1] / "docs"
    text = "".join((docs / part / "audit.md").read_text(encoding="utf-8") for part in ("manual", "evidence"))
    assert not [name for name in (*INPUTS, *divergences.NAMES[:-1]) if f"`{name}`" not in text]
