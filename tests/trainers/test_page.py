"""docs/evidence/trainers.md must describe the installed trainers. If not, run scripts/trainers_page.py."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("trl")

from rl4llm.audit import audit
from tests.trainers.conftest import need

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "trainers_page.py"))
TEXT = SCRIPT["PAGE"].read_text(encoding="utf-8")


@pytest.mark.parametrize(("heading", "name", "trainer", "more"), SCRIPT["SECTIONS"])
def test_the_page_has_a_row_for_every_loss_of_the_installed_release(heading, name, trainer, more):
    need(name)
    labels = list(SCRIPT["written"](TEXT, heading, name))
    assert labels == [SCRIPT["label"](settings) for settings in SCRIPT["choices"](name, trainer, more)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "match"),
    [
        ("verl", {"adv_estimator": "rloo"}, "rloo(aggregation=batch-mean, ratio=dual-clip)"),
        (
            "openrlhf",
            {"algo.advantage.estimator": "rloo", "algo.kl.init_coef": 0},
            "rloo(aggregation=batch-mean, ratio=clip)",
        ),
    ],
)
def test_a_row_is_what_an_audit_finds_today(name, settings, match):
    need(name)
    report = audit(name, settings=settings)
    assert match in report.identity.matches
    assert "own step ran" in report.target.limits[0]
    assert SCRIPT["row"](settings, report) in TEXT
