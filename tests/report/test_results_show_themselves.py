"""A result prints its table and sentences, shows in a notebook, and gives its rows and its figure."""

import pytest

import rl4llm
from rl4llm import experiments
from rl4llm.lab import run_lab
from rl4llm.sweep import run_sweep

GRID = {"estimators": ["rloo", "grpo"], "vocab": 3, "length": 2, "targets": [0], "group_size": 3}


def marked(rewards):
    return rewards


marked.__name__ = "<b>\x1b[31mmine"
RESULTS = {
    "training": (lambda _: rl4llm.train(marked, steps=4, seeds=2, records=2, beta=0), "mine", "reward", 30),
    "sweep": (lambda folder: run_sweep(GRID, folder, workers=1), "grpo", "useful_snr", 4),
    "experiment": (lambda _: experiments.run("staleness"), "PPO's clip", "cosine", 55),
    "lab": (lambda _: run_lab(steps=5), "running mean", "exact_variance", 40),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_result(kind, tmp_path):
    make, words, column, rows = RESULTS[kind]
    result = make(tmp_path)
    text, page = str(result), result._repr_html_()
    assert (words in text, text.count("\n") > 4, len(repr(result)) < 2000) == (True, True, True)
    assert words.split()[-1] in page
    assert ("<b>" in page, "\x1b" in text + page) == (False, False)
    assert result.to_pandas()[column].shape == (rows,)
    result.figure().savefig(tmp_path / "figure.pdf")
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
