import pytest

from rl4llm.audit import audit
from rl4llm.audit.bench import divergences
from rl4llm.audit.bench.declared import NEVER
from rl4llm.audit.checks import CHECKS
from tests.audit.zoo.load import BUGS, EXAMPLES

GRPO = f"{EXAMPLES}/textbook.py:grpo"


@pytest.fixture(scope="module")
def failed():
    return audit(BUGS["padding"])


def test_textbook_grpo_fits_a_screen_and_its_warnings_can_be_declared_away(cli):
    lines = cli("audit", GRPO).out.splitlines()
    assert lines[0].startswith("Verdict: warn")
    assert len(lines) <= 30
    (flags,) = [line.partition(": ")[2].split() for line in lines if line.startswith("Rule out")]
    declared = cli("audit", GRPO, *flags, "--verbose").out
    assert declared.startswith("Verdict: clean")
    assert all(name in declared for name in CHECKS)


def test_failures_come_before_everything_but_the_verdict(failed, cli):
    text = str(failed)
    assert text.index("Verdict: fail") < text.index("FAIL padding.") < text.index("Identity")
    assert "misaligned.logits" not in text
    printed = cli("audit", f"{EXAMPLES}/bugs.py:padding").out.splitlines()
    assert printed[2:-2] == text.splitlines()[2:]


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


def test_the_manual_names_every_check_and_declaration():
    manual = (EXAMPLES.parents[1] / "docs" / "audit.md").read_text(encoding="utf-8")
    assert not [name for name in (*CHECKS, *NEVER, *divergences.NAMES[:-1]) if f"`{name}`" not in manual]
