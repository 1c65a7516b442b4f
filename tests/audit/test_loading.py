"""Users' files as they really are: heavy imports, log folders and slips."""

import logging
import sys
from pathlib import Path

import pytest

from rl4llm import Rl4llmError
from rl4llm.audit import Description, Feature, Outcome, Target, Traits, audit

LOSS = """
def loss(logprobs, mask, rewards):
    return -(rewards * (logprobs * mask).sum(1)).mean()
"""
HEAVY = """
import absent_cluster
import absent_cluster.util.queue as queues
from absent_kernels.ops import fused, Base, Float

log = absent_cluster.get_logger(__name__)

@absent_cluster.remote(num_gpus=1)
class Worker(Base):
    def step(self, batch: Float["b t"] | None) -> queues.Queue: ...

def calls(logprobs, mask, rewards):
    return fused(logprobs, mask)

@absent_cluster.trace
"""
LOGGING = """
import logging.handlers, os, pathlib

os.makedirs("./output/logs", exist_ok=True)
beside = pathlib.Path(__file__).resolve().parent / "runs" / "today"
beside.mkdir(parents=True)
(beside / "started").touch()
(beside / "pid").write_text("1")
assert (beside / "pid").read_text() == "1"
log = logging.getLogger("their-trainer")
log.addHandler(logging.FileHandler("old.log"))
log.addHandler(logging.handlers.RotatingFileHandler("output/logs/rank0.log", maxBytes=10**6, delay=True))
SIGN = int(open("sign.txt").read())

def loss(logprobs, mask, rewards):
    log.error("a step")
    return SIGN * (rewards * (logprobs * mask).sum(1)).mean()
"""
DIRECTION = "stop-gradient.direction"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_stubs_stand_in_for_imports_and_are_forgotten(checks):
    Path("heavy.py").write_text(HEAVY + LOSS.lstrip())
    with pytest.raises(Rl4llmError, match="--stub absent_cluster if the loss never calls it"):
        checks("heavy.py:loss")
    stub = ["absent_cluster", "absent_kernels"]
    assert checks("heavy.py:loss", DIRECTION, stub=stub)[DIRECTION].status == "pass"
    with pytest.raises(Rl4llmError, match=r"uses absent_kernels.ops.fused, which is only a stub.*line 13"):
        checks("heavy.py:calls", stub=stub)
    assert not [name for name in sys.modules if name.startswith("absent_")]


def test_a_reworded_import_error_still_names_the_module_to_stub(checks):
    Path("a.py").write_text(
        "try:\n    import absent_ao\nexcept ImportError:\n    raise ImportError('get it')"
    )
    with pytest.raises(Rl4llmError, match=r"get it.*--stub absent_ao"):
        checks("a.py:loss")


def test_an_import_may_make_a_log_folder_and_leaves_none(checks, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("their-trainer"), "handlers", [])
    files = {"logs.py": LOGGING, "sign.txt": "-1", "old.log": "last week"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert checks("logs.py:loss", DIRECTION)[DIRECTION].status == "pass"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
    for handler in logging.getLogger("their-trainer").handlers:
        handler.close()


def test_a_crash_shows_the_line_in_their_code(checks):
    Path("metrics.py").write_text("def mean(x, mask):\n    return (x[:, 1:] * mask).sum()\n")
    Path("step.py").write_text(
        "from metrics import mean\ndef loss(logprobs, mask):\n    return mean(logprobs, mask)\n"
    )
    with pytest.raises(Rl4llmError, match=r"\(line 2\) in metrics.py, at `return \(x\[:, 1:\] \* mask\)"):
        checks("step.py:loss")


def test_a_target_of_ones_own_is_audited():
    class Reinforce(Target):
        traits, description = Traits(frozenset({Feature.REWARDS})), Description("mine")

        def run(self, script):
            return Outcome(script.rewards[:, None] * script.mask / script.rows, loss=0.0)

    report = audit(Reinforce())
    assert (report.identity.matches, report.verdict) == (("reinforce",), "clean")
