"""A torch loss trains as its twin in the catalogue does."""

from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.sweep import run_sweep

pytest.importorskip("torch")

TEXTBOOK = Path(__file__).parents[2] / "examples" / "losses" / "textbook.py"
SMALL = {"vocab": 3, "length": 3, "targets": [0, 1]}
TWINS = {
    "reinforce": "reinforce(kl=none)",
    "grpo": "grpo(kl=k3-loss, beta=0.04)",
    "dapo": "dapo(kl=none)",
    "gspo": "gspo(kl=none)",
}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize(
    "how",
    [{}, {"lag": 2, "epochs": 2, "sampler_noise": 0.3}, {"expected": True, "lag": 1}],
    ids=["on-policy", "off-policy", "expected"],
)
@pytest.mark.slow
def test_the_same_run_as_its_twin(name, how):
    task, options = rl4llm.make_task("eos", **SMALL), {"steps": 5, "seeds": 2, "group_size": 3, "records": 1}
    loss, twin = rl4llm.train([f"{TEXTBOOK}:{name}", TWINS[name]], task, **options, **how).runs
    assert (loss.kl, loss.beta) == (None, 0.5)
    assert np.abs(twin.params - task.reference.params).max() > 0.05
    np.testing.assert_allclose(loss.params, twin.params, atol=1e-6)


@pytest.mark.slow
def test_an_advantage_is_an_axis_of_a_sweep(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(logprobs, mask, advantages, scale=1.0):\n"
        "    return -scale * (advantages * (logprobs * mask).sum(1)).mean()\n"
    )
    grid = SMALL | {"command": "train", "steps": 4, "kl": "none", "no_variance": True, "set": {"scale": 1}}
    grid |= {"estimators": [f"{tmp_path}/mine.py:loss", "rloo"], "advantage": ["rloo", "reinforce"]}
    sweep = run_sweep(grid, tmp_path / "out", workers=1)
    ends = [row["reward"] for row in sweep.rows if row["prompt"] == "all"]
    assert (sweep.failed, ends[0], ends[3]) == (0, pytest.approx(ends[1]), ends[1])
    assert abs(ends[2] - ends[0]) > 1e-4
    with pytest.raises(UsageError, match="advantage has no effect on rloo"):
        run_sweep(grid | {"estimators": "rloo", "set": {}}, tmp_path / "out")
