import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rl4llm.audit.checks import CHECKS
from tests.audit.zoo.load import EXAMPLES

SAMPLE = Path(__file__).parents[1] / "formats" / "audit-1.json"
ODD = """
import time

class Loss: ...

def unknown_input(logprbs, mask, advantages): ...

def crashes(logprobs):
    raise RuntimeError("no luck")

def unreduced(logprobs, mask):
    return logprobs * mask

def returns_nothing(logprobs): ...

def noisy(logprobs, mask):
    return (logprobs * mask).sum() * (time.time_ns() % 997)

def exits(logprobs):
    raise SystemExit(0)

def labelled(logprobs, mask, rewards, name=""):
    print("chatter")
    return -(rewards * (logprobs * mask).sum(1)).mean()
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "textbook.py", tmp_path)
    shutil.copy(EXAMPLES / "bugs.py", tmp_path)
    (tmp_path / "odd.py").write_text(ODD)


def test_a_failure_shows_its_size_cause_and_batch(cli):
    result = cli("audit", "bugs.py:batch_split", "--accumulate", "sum")
    assert result.status == 1
    for words in (
        "FAIL batch-split.unequal-lengths",
        "changes by",
        "Likely cause",
        "token weights",
        "Verdict: fail",
    ):
        assert words in result.out
    assert cli("audit", "bugs.py:batch_split").status == 0


def test_json_is_alone_and_lists_every_check(cli):
    result = cli("audit", "odd.py:labelled", "--json")
    assert (result.status, result.err, result.json["format"]) == (0, "", 1)
    assert [check["id"] for check in result.json["checks"]] == list(CHECKS)
    assert {check["status"] for check in result.json["checks"]} == {"pass", "assumes", "skipped"}
    assert result.json["identity"]["matches"] == ["reinforce"]


def test_the_page_keeps_the_users_text_as_text(cli, tmp_path):
    result = cli("audit", "odd.py:labelled", "--set", "name=<script>x</script>", "--out", "out", "--json")
    assert json.loads((tmp_path / "out" / "audit.json").read_text()) == result.json
    page = (tmp_path / "out" / "audit.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")
    assert all(name in page for name in CHECKS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name what to audit"),
        ("trll", "did you mean trl"),
        ("absent.py:loss", "cannot read absent.py"),
        ("textbook.py", "file.py:name"),
        ("textbook.py:grp", "did you mean grpo"),
        ("textbook.py:grpo --set betta=1", "did you mean beta"),
        ("textbook.py:grpo --set beta", "name=value"),
        ("textbook.py:grpo --set beta=high", "TypeError"),
        ("textbook.py:grpo --set mask=1", "supplies mask itself"),
        ("textbook.py:grpo --set group_size=0", "group_size must be a whole number"),
        ("textbook.py:grpo --accumulate add", "sum"),
        ("textbook.py:grpo --logits next", "takes no `logits`"),
        ("textbook.py:grpo --all", "--all is for a trainer"),
        ("textbook.py:grpo --config recipe.yaml", "are for a trainer"),
        ("textbook.py:grpo --out odd.py", "it is a file"),
        ("trl --accumulate sum", "describe a function"),
        ("odd.py:Loss", "is a class"),
        ("textbook.py:grpo --accept clipping", "needs a reason"),
        ("textbook.py:grpo --accept cliping=meant", "did you mean clipping"),
        ("textbook.py:grpo --has masked_row", "did you mean masked-rows"),
        ("textbook.py:grpo --has near-ties --never near-ties", "contradicts"),
        ("odd.py:crashes", "RuntimeError: no luck (line 9)"),
        ("odd.py:unreduced", "reduce the loss to a scalar"),
        ("odd.py:returns_nothing", "not a tensor"),
        ("odd.py:noisy", "two results on one batch"),
        ("odd.py:exits", "SystemExit"),
        ("--diff odd.py odd.py", "not a saved audit"),
        ("--diff a.json b.json", "cannot read a.json"),
        ("trl --diff a.json b.json", "only reads two saved reports"),
    ],
)
def test_an_audit_that_cannot_run_says_why_in_one_line(cli, arguments, message):
    result = cli("audit", *arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_an_unknown_name_gets_a_wrapper_that_runs_once_edited(cli, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "def loss(batch, scale):\n"
        "    return -scale * (batch['gain'] * batch['log_probs'] * batch['mask']).sum()"
    )
    result = cli("audit", "theirs.py:loss", "--set", "scale=2")
    assert result.status == 2
    assert "'gain'" in result.err.splitlines()[0]
    wrapper = result.err.partition("\n\n")[2].replace("(logprobs,", "(token_advantages, logprobs,")
    (tmp_path / "wrapper.py").write_text(wrapper.replace("gain=...", "gain=token_advantages"))
    assert cli("audit", "wrapper.py:wrapped", "--json").json["verdict"] == "clean"
    assert "did you mean logprobs" in cli("audit", "odd.py:unknown_input").err


def test_an_accepted_finding_shows_its_reason_and_an_unused_acceptance_is_reported(cli):
    accept = ["--accept", "option-dropped=kept for old configs, x=1", "--accept", "gae.credit=long gone"]
    result = cli("audit", "bugs.py:option_dropped", *accept)
    assert result.status == 0
    for words in ("Verdict: clean", "Your reason: kept for old configs, x=1", "gae.credit no longer matches"):
        assert words in result.out


def test_diff_says_what_changed(cli):
    cli("audit", "bugs.py:option_dropped", "--out", "a")
    cli("audit", "bugs.py:option_dropped_fixed", "--out", "b")
    result = cli("audit", "--diff", "a/audit.json", "b/audit.json", "--json")
    changes = {change["what"]: (change["before"], change["after"]) for change in result.json["changes"]}
    assert changes["constant clip_range"] == ("[0.8, 1.2]", "[0.8, 1.28]")
    assert [text[:4] for text in changes["check option-dropped.toggle"]] == ["fail", "pass"]
    assert "check padding.extra-columns" not in changes
    assert "[0.8, 1.28]" in cli("audit", "--diff", "a/audit.json", "b/audit.json").out
    assert cli("audit", "--diff", "a/audit.json", "a/audit.json").out.endswith("\nNothing changed.\n")


def test_the_stored_sample_opens_however_it_was_saved(cli, tmp_path):
    text = SAMPLE.read_text(encoding="utf-8")
    (tmp_path / "redirected.json").write_text(text, encoding="utf-16", newline="\r\n")
    assert cli("audit", "--diff", SAMPLE, "redirected.json").out.endswith("\nNothing changed.\n")
    (tmp_path / "later.json").write_text(text.replace('"format": 1', '"format": 2'), encoding="utf-8")
    assert "upgrade" in cli("audit", "--diff", SAMPLE, "later.json").err


def test_the_stored_samples_keys_and_check_ids_are_kept(cli):
    stored = json.loads(SAMPLE.read_text(encoding="utf-8"))
    fresh = cli("audit", "bugs.py:option_dropped", "--json").json
    for part in ("target", "identity", "consequences", "counts"):
        assert stored[part].keys() <= fresh[part].keys()
    assert stored["checks"][0].keys() <= fresh["checks"][0].keys()
    statuses = {check["id"]: check["status"] for check in fresh["checks"]}
    # What was a warning on an input that one may never have is now an assumption, or a design.
    since = {(check["status"], statuses[check["id"]]) for check in stored["checks"]}
    assert {pair for pair in since if pair[0] != pair[1]} <= {("warn", "assumes"), ("warn", "pass")}


def test_without_torch_it_prints_the_install_command_and_the_rest_works():
    program = """
import sys
sys.modules["torch"] = None
from rl4llm.cli.main import run
audits = (["audit", "bugs.py:ties"], ["audit", "trl"], ["audit", "--diff", *sys.argv[1:]])
print([run(command) for command in (*audits, ["compare", "rloo"])])
"""
    result = subprocess.run([sys.executable, "-c", program, SAMPLE, SAMPLE], capture_output=True, text=True)
    assert result.stdout.endswith("[2, 2, 0, 0]\n")
    assert result.stderr.count("pip install torch") == 2


@pytest.mark.slow
def test_a_fresh_process_writes_only_into_out(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    before = set(tmp_path.rglob("*"))
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(home))
    command = [sys.executable, "-m", "rl4llm", "audit", "textbook.py:rloo", "--out", "out"]
    subprocess.run(command, env={**os.environ, **places}, check=True, capture_output=True)
    made = {str(path.relative_to(tmp_path)) for path in set(tmp_path.rglob("*")) - before}
    assert made == {"out", "out/audit.json", "out/audit.html"}
