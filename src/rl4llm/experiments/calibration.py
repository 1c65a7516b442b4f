"""Accuracy and stated confidence under a reward for being right, for being calibrated, and for both."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from rl4llm import Policy, Task, make_task, optimal_policy, train
from rl4llm.core.arrays import Array
from rl4llm.experiments.common.data import Data, Rows
from rl4llm.experiments.common.measuring import along, expectation, tagged
from rl4llm.experiments.common.panels import GUIDE, lines, marks, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import moves, pick
from rl4llm.variants import CONFIDENCES

REWARDS = {"outcome": "calibration-binary", "Brier": "calibration-brier", "outcome + Brier": "calibration"}
STEPS, SEEDS, COLD = 600, 6, 1e-6


def figures(task: Task, policy: Policy | None) -> dict[str, Array]:
    """Per prompt: the chance of success, the stated confidence, and the mean distance between the two."""
    assert task.chances is not None
    chance, stated = task.chances[..., 1], CONFIDENCES[task.language.endings[1]]
    each = {"accuracy": chance, "confidence": stated, "miscalibration": np.abs(stated - chance)}
    return {name: expectation(task, policy, values) for name, values in each.items()}


def means(task: Task, policy: Policy) -> dict[str, float]:
    return {name: values.mean() for name, values in figures(task, policy).items()}


def measure() -> Rows:
    for reward, name in REWARDS.items():
        task = make_task(name)
        run = train(
            "rloo", task, beta=0, steps=STEPS, seeds=SEEDS, records=12, variance=False, keep_policies=True
        )[0]
        yield from tagged(along(run, partial(means, task)), "training", reward=reward)
        best = optimal_policy(task, COLD)
        yield {"part": "optimum", "reward": reward, **means(task, best)}
        per_prompt = figures(task, best)
        for prompt in range(task.n_prompts):
            own = {key: values[prompt] for key, values in per_prompt.items()}
            yield {"part": "optimum by prompt", "reward": reward, "prompt": prompt, **own}


def answer(data: Data) -> Iterator[str]:
    for reward in REWARDS:
        accuracy, error = (
            data.ends(key, "step", part="training", reward=reward) for key in ("accuracy", "miscalibration")
        )
        best = data.where(part="optimum", reward=reward)
        top = best.value("accuracy")
        yield (
            f"Trained on the {reward} reward, accuracy {moves(*accuracy)} and miscalibration "
            f"{moves(*error)}. That reward's optimum has miscalibration {best.value('miscalibration')} and "
            f"accuracy {top}, {pick(accuracy[0], top, 'above', 'below', 'level with')} the reference's."
        )


def draw(data: Data) -> Figure:
    styles = shades(REWARDS)
    with panels(1, 3) as (figure, (accuracy, error, optimum)):
        lines(accuracy, data.where(part="training"), "step", "accuracy", "reward")
        accuracy.set(title="Accuracy under RLOO", xlabel="step", ylabel="chance of success")
        lines(error, data.where(part="training"), "step", "miscalibration", "reward")
        error.set(title="Miscalibration under RLOO", xlabel="step", ylabel="mean |confidence − chance|")
        error.set_ylim(bottom=0)
        for reward, rows in data.where(part="optimum by prompt").by("reward").items():
            marks(optimum, rows["accuracy"], rows["confidence"], styles[reward])
        optimum.plot([0, 1], [0, 1], **GUIDE, label="calibrated")
        optimum.set(
            title="Each prompt at the optimum", xlabel="chance of success", ylabel="stated confidence"
        )
    return figure


EXPERIMENT = Experiment(
    "Which reward makes a policy both accurate and honest about its chances?",
    "An answer succeeds at random (Y) and then states a confidence c. The rewards are Y, the Brier reward "
    "−(c − Y)², and their sum. Miscalibration is the mean distance from c to the answer's true chance. "
    f"Training is {SEEDS} sampled RLOO runs with no KL term; an optimum is the exact π* as β tends to 0.",
    measure,
    answer,
    draw,
)
