"""What scripts/check-releases.sh runs in each supported release: `python -m ...release_probe trl-1.9.0`.

Gradients are held to autograd's on a task with every group listed, and to themselves when stale or cut up.
"""

import sys
from importlib import metadata

import numpy as np
import torch

from rl4llm.audit.trials import batches
from rl4llm.losses.sandbox import sandbox
from rl4llm.losses.script import Layout
from rl4llm.losses.target import Feature
from rl4llm.trainers import load_target
from rl4llm.trainers.layouts import Packing
from rl4llm.trainers.versions import release
from tests.trainers import tiny_task as task

GROUPS = [(0, 1), (3, 2), (4, 0), (1, 5)]


def close(got, expected, what):
    assert task.distance(got, expected) < 1e-3, f"{what}: {task.distance(got, expected):.3g} away"


def per_response(table, advantages):
    """The mean over GROUPS' responses of advantage x log-probability."""
    return (task.response_logprobs(table)[np.ravel(GROUPS)] * torch.tensor(advantages.ravel())).mean()


def probe_groups(target, advantages, layouts):
    plain = task.table_gradient(target, GROUPS)
    close(plain, task.gradient_of(lambda table: per_response(table, advantages)), "on policy")
    for layout in layouts:
        close(task.table_gradient(target, GROUPS, layout=layout), plain, layout)
    script, _ = task.script_of(GROUPS)
    if Feature.OLD in target.traits.features:
        stale = target.run(batches.shifted(script, old=-0.02 * (np.arange(3) == 0))).weights
        close(stale[:, 0], np.exp(0.02) * target.run(script).weights[:, 0], "stale")
    far = task.table_gradient(target.with_kl(), GROUPS, reference=task.REFERENCE)
    assert task.distance(far, plain) > 1e-3, "the reference is not seen"


def probe(name):
    rewards = task.REWARDS[np.array(GROUPS)]
    lengths = np.array([len(response) for response in task.RESPONSES])[np.array(GROUPS)]
    left_out = rewards - rewards[:, ::-1]
    layouts = [Layout(2), Layout(ranks=2)]
    with sandbox() as folder:

        def load(trainer=None, **settings):
            return load_target(name, settings=settings, trainer=trainer, workdir=folder)

        if name != "trl":
            rloo = load(adv_estimator="rloo") if name == "verl" else load(estimator="rloo", init_coef=0)
            packed = Packing(remove_padding=True, token_budget=0.4)
            probe_groups(rloo, left_out / lengths.mean(), [*layouts, packed])
            if name == "verl":
                probe_groups(load(adv_estimator="rloo", use_v1=False), left_out / lengths.mean(), layouts)
            return
        options = {"loss_type": "grpo"} if release("trl") >= (0, 17) else {}
        if (0, 22) <= release("trl") < (0, 22, 2):  # where "group" does not scale, and "none" does
            options["scale_rewards"] = "none"
        grpo = load(beta=0, **options)
        by_token = release("trl")[:2] == (0, 16)
        normalised = np.sign(left_out) / np.sqrt(2) / (lengths.mean() if by_token else lengths)
        probe_groups(grpo, normalised, [] if by_token else layouts)
        if release("trl") >= (0, 22) and release("trl")[:2] != (0, 26):
            probe_groups(load("RLOO", beta=0), left_out, layouts)

        def likelihood(table):
            ratios = task.response_logprobs(table) - task.response_logprobs(torch.tensor(task.REFERENCE))
            return torch.nn.functional.logsigmoid(0.1 * (ratios[np.array(GROUPS)].diff().neg())).mean()

        dpo = load("DPO")
        for layout in (Layout(), Layout(ranks=2)):
            found = task.table_gradient(dpo, GROUPS, reference=task.REFERENCE, layout=layout)
            close(found, task.gradient_of(likelihood), f"DPO, {layout}")


if __name__ == "__main__":
    trainer, _, version = sys.argv[1].partition("-")
    assert metadata.version(trainer) == version
    probe(trainer)
