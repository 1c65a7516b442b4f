"""Users' functions that keep state: each seed and each measurement has its own copy, saved with the run."""

import sys
from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.files.runs import load_training, save_training
from rl4llm.methods import session, train
from rl4llm.usercode.loading import load_object
from rl4llm.usercode.saving import decoded
from rl4llm.usercode.state import Snapshot

SMALL = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1])
RUNNING = """
baseline = 0.0
def f(rewards):
    global baseline
    advantages = rewards - baseline
    baseline += 0.3 * (rewards.mean() - baseline)
    return advantages
"""
# Each with the spelling that trains on it.
KEEPERS = {
    "global": (RUNNING, "mine.py:f"),
    "neighbour": ("def f(rewards):\n    import near\n    return near.f(rewards)", "mine.py:f"),
    "last group": (
        "def f(rewards, last=[0.0]):\n    before, last[0] = last[0], rewards.mean()\n"
        "    return rewards - before",
        "mine.py:f(beta=0)",
    ),
    "later": (
        "calls = 0\ndef f(rewards):\n    global calls\n    calls += bool(rewards.sum() > 2)\n"
        "    return rewards - calls",
        "mine.py:f(beta=0)",
    ),
    "random": (
        "import numpy as np\nf = lambda rewards: rewards + np.random.randn(len(rewards))",
        "mine.py:f",
    ),
    "ratio rule": (
        "import numpy as np\nseen = []\ndef f(probs, old_probs):\n    seen.append(probs.mean())\n"
        "    return np.minimum(probs / old_probs, 0.5 + np.mean(seen))",
        "rloo(ratio=mine.py:f, epochs=2)",
    ),
    "torch loss": (
        "import torch\nclass Loss(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.register_buffer('mean', torch.zeros((), dtype=torch.float64))\n"
        "    def forward(self, logprobs, rewards, mask):\n"
        "        loss = -((rewards - self.mean) * (logprobs * mask).sum(-1)).mean()\n"
        "        self.mean.lerp_(rewards.mean(), 0.3)\n        return loss\nf = Loss()",
        "mine.py:f",
    ),
}
OPTIONS = {"steps": 8, "records": 2, "group_size": 4}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "SAVE_SECONDS", 0)
    monkeypatch.setattr(session, "SAVE_SHARE", 0)
    Path("near.py").write_text(RUNNING)


def stopped(spec, **options):
    calls = iter(range(4))

    def progress(_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(spec, SMALL, progress=progress, rescue=lambda part: save_training(part, "out"), **options)
    return load_training("out")


@pytest.mark.parametrize("kind", KEEPERS)
def test_measuring_other_seeds_and_resuming_change_nothing(kind):
    source, spec = KEEPERS[kind]
    Path("mine.py").write_text(source)
    whole = train(spec, SMALL, seeds=[3, 5], **OPTIONS)
    alone = train(spec, SMALL, seeds=[5], variance=False, **OPTIONS)[0]
    np.testing.assert_array_equal(alone.params[0], whole[0].params[1])
    assert whole[0].keeps_state
    assert "Each seed had a copy of its own" in str(whole)

    part = stopped(spec, seeds=[3, 5], **OPTIONS)
    assert (part[0].state["counts"][0], "code.json" in part[0].state) == (4, True)
    said, steps = [], []
    resumed = train(spec, SMALL, seeds=[3, 5], resume=part, say=said.append, progress=steps.append, **OPTIONS)
    assert (said, len(steps)) == ([], 4)
    assert resumed.rows(every_step=True) == whole.rows(every_step=True)


@pytest.mark.parametrize("held_out", [[], [1]])
def test_a_running_baseline_is_the_built_in_one_and_is_left_as_it_was(held_out):
    task = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1][: 1 + len(held_out)], held_out=held_out)
    exec(RUNNING, own := {})
    runs = train([own["f"], "running-mean(rate=0.3)"], task, seeds=2, **OPTIONS).runs
    np.testing.assert_allclose(runs[0].params, runs[1].params, atol=1e-9)
    assert own["baseline"] == 0


def test_the_variance_of_a_random_function_counts_its_own_noise():
    Path("mine.py").write_text(KEEPERS["random"][0])
    noisy, plain = train(["mine.py:f", "reinforce"], SMALL, seeds=12, steps=1, beta=0, group_size=4).runs
    exec("def f(rewards): return 1 + 0 * rewards", ones := {})
    scores = rl4llm.moments(SMALL, ones["f"], group_size=4).variance
    found, wanted = noisy.curves["variance"][:, 0], plain.curves["variance"][0, 0] + scores
    assert (np.abs(found.mean(0) - wanted) < 4 * found.std(0) / np.sqrt(12)).all()


@pytest.mark.parametrize(
    ("setup", "value", "message"),
    [
        ("g = (i for i in range(10**9))", "next(g)", "a generator in `g`, which cannot be copied"),
        ("import itertools\nc = itertools.count()", "next(c)", "a count in `c`, which cannot be copied"),
        ("made = []", "len(made.append(lambda: 0) or made)", "a function in `made`, which cannot be saved"),
        (
            "import functools\nonce = functools.cache(lambda: [])\nunused = {}",
            "len(once().append(unused) or once())",
            "a place that cannot be copied",
        ),
    ],
)
def test_what_cannot_be_copied_or_saved_is_refused_before_any_method_starts(setup, value, message):
    Path("mine.py").write_text(f"{setup}\ndef f(rewards): return rewards - {value}")
    with pytest.raises(UsageError, match=f"mine.py:f keeps state in {message}"):
        train(["rloo", "mine.py:f"], SMALL, progress=lambda _: pytest.fail("a step was taken"), **OPTIONS)


def test_state_in_a_file_is_refused():
    Path("mine.py").write_text(
        "def f(rewards):\n    with open('calls', 'a') as log:\n        log.write('x')\n"
        "        return rewards - log.tell()"
    )
    with pytest.raises(UsageError, match="such as a file"):
        train("mine.py:f", SMALL, progress=lambda _: pytest.fail("a step was taken"), **OPTIONS)


def test_constants_locks_and_logs_are_no_state():
    Path("mine.py").write_text(
        "import logging, re, sys, threading, numpy as np\n"
        "W, LOCK, OUT, LOG = {'w': np.ones(1)}, threading.Lock(), sys.stderr, logging.getLogger('x')\n"
        "def f(rewards):\n    with LOCK:\n        LOG.debug('%s', OUT)\n        return W['w'] * rewards"
    )
    own, plain = train(["mine.py:f", "reinforce"], SMALL, seeds=2, beta=0, **OPTIONS).runs
    assert (own.keeps_state, "variance_stderr" in own.curves) == (False, False)
    np.testing.assert_allclose(own.params, plain.params, atol=1e-12)


def test_a_run_starts_again_when_a_module_on_the_path_has_changed(tmp_path, monkeypatch):
    Path("lib").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("lib/far_away.py").write_text("K = 1")
    Path("mine.py").write_text("def f(rewards):\n    from far_away import K\n    return rewards - K")
    part, said = stopped("mine.py:f", seeds=1, variance=False, **OPTIONS), []
    Path("lib/far_away.py").write_text("K = -2")
    del sys.modules["far_away"]
    resumed = train("mine.py:f", SMALL, seeds=1, resume=part, say=said.append, variance=False, **OPTIONS)
    assert resumed.rows() == train("mine.py:f", SMALL, seeds=1, variance=False, **OPTIONS).rows()
    assert said == ["mine.py:f starts again: its code or its data has changed since the run was saved"]
    del sys.modules["far_away"]


def test_a_damaged_state_is_one_line():
    Path("mine.py").write_text(RUNNING)
    part = stopped("mine.py:f", seeds=1, **OPTIONS)
    part[0].state["code.json"] = part[0].state["code.json"][:-9]
    with pytest.raises(UsageError, match="is damaged: leave out --resume"):
        train("mine.py:f", SMALL, seeds=1, resume=part, **OPTIONS)


def test_the_expected_update_of_a_function_with_state_is_refused():
    Path("mine.py").write_text(RUNNING)
    with pytest.raises(UsageError, match="leave out --expected"):
        train("mine.py:f", SMALL, expected=True, beta=0, **OPTIONS)


def test_the_stored_sample_with_a_functions_state_goes_on():
    folder = Path(__file__).parents[1] / "formats" / "run-2-state"
    part, function = load_training(folder), load_object(f"{folder}/running.py:f")
    copies = decoded(
        Snapshot(function), {key[5:]: each for key, each in part[0].state.items() if "code." in key}
    )
    baselines = []
    for each in copies:
        each.restore()
        baselines.append(-function(np.zeros(1))[0])
    assert baselines == pytest.approx([0.343965467, 0.258184496])
    resumed, whole = (
        train(f"{folder}/running.py:f(label=running)", SMALL, seeds=2, resume=each, **OPTIONS)
        for each in (part, None)
    )
    np.testing.assert_allclose(resumed[0].params, whole[0].params, atol=1e-6)
