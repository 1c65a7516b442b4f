"""A TRL file is read into the catalogue's terms without TRL, and agrees with what TRL computes."""

import subprocess
import sys
from pathlib import Path

import pytest

from rl4llm.errors import UsageError
from rl4llm.trainers.trl import recipe
from rl4llm.trainers.trl.recipe import read_recipe

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo_recipe.yaml"


@pytest.fixture
def read(tmp_path):
    def write(text):
        (tmp_path / "run.yaml").write_text(text)
        return read_recipe(tmp_path / "run.yaml")

    return write


def test_the_example_is_read_without_torch():
    program = (
        "import sys; from rl4llm.trainers.trl.recipe import read_recipe; found = read_recipe(sys.argv[1]); "
        "print(found.estimator, found.group_size, found.prompts_per_step, found.reward_weights, "
        "found.temperature, found.max_tokens, len(found.left_out), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, EXAMPLE], capture_output=True, text=True)
    assert done.stdout == "dapo 16 4 (1.0, 0.5, 0.25) 0.7 2048 1 False\n", done.stderr


@pytest.mark.parametrize("scale", ["group", "false"])
@pytest.mark.parametrize("loss", ["grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo", "bnpo"])
def test_the_spelling_is_trls_gradient_on_fresh_samples(read, target, loss, scale):
    pytest.importorskip("trl")
    from tests.trainers.plugged import FRESH, LIMIT, expected
    from tests.trainers.tiny_task import distance

    found = target("trl", loss_type=loss, scale_rewards=scale, max_completion_length=LIMIT).run(FRESH)
    spelling = read(f"loss_type: {loss}\nscale_rewards: {scale}").estimator
    assert distance(found.weights, expected(spelling, FRESH)) < 1e-5


def test_the_defaults_without_trl_are_those_of_the_installed_release():
    pytest.importorskip("trl")
    installed = recipe.installed_defaults("GRPO")
    own = {name: default for name, (_, default) in recipe.OPTIONS.items() if name in installed}
    assert own == {name: installed[name] for name in own}
    assert len(own) > 12


def test_an_rloo_file_and_the_samplers_own_options_are_recognised(read):
    found = read("normalize_advantages: true\ngeneration_kwargs: {temperature: 0.5}")
    assert (found.estimator, found.group_size, found.temperature) == ("rloo", 2, 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_generation: 4", "did you mean num_generations"),
        ("loss_type: sigmoid", "loss_type"),
        ("temperature: 0", "above 0"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
