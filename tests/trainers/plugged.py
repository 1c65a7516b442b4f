"""Estimators plugged into a trainer, as audit targets, and what their gradients should be."""

import numpy as np

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.trainers import load_target
from rl4llm.trainers.plugin import register_verl, trl_trainer
from tests.trainers import network as net

LIMIT = 16
#: The test network's batch, with no tool's tokens, and with a sampler that is the old policy.
PLAIN = net.SCRIPT.but(
    mask=net.SCRIPT.present, tables={**net.SCRIPT.tables, "sampler": net.SCRIPT.tables["old"]}
)
FRESH = PLAIN.but(tables={**PLAIN.tables, **dict.fromkeys(("old", "sampler"), PLAIN.tables["current"])})


def plugged(name, estimator, folder, **settings):
    if name == "trl":
        settings = {"max_completion_length": LIMIT, **settings}
        return load_target(name, settings=settings, trainer=trl_trainer(estimator), workdir=folder)
    overrides = [*register_verl(estimator, name="tested"), f"data.max_response_length={LIMIT}"]
    return load_target(name, settings=settings, overrides=overrides, workdir=folder)


def supported(name):
    found = []
    for entry in CATALOGUE:
        try:
            trl_trainer(entry) if name == "trl" else register_verl(entry, name="tested")
        except UsageError:
            continue
        found.append(entry)
    return found


def batch_of(script, size=net.SIZE):
    """The script as `compare` would show it to an estimator: trained tokens first, up to the length limit."""
    lengths = script.mask.sum(1)
    mask = np.arange(LIMIT) < lengths[:, None]

    def moved(array, blank=0.0):
        found = np.full(mask.shape, blank)
        found[mask] = array[script.mask]
        return found.reshape(-1, size, LIMIT)

    return Batch(
        mask.reshape(-1, size, LIMIT),
        script.rewards.reshape(-1, size),
        logprobs=moved(script.logprobs()),
        old_logprobs=moved(script.logprobs("old")),
        sampler_logprobs=moved(script.logprobs("sampler")),
        ref_logprobs=moved(script.logprobs("ref")),
        entropies=moved(script.entropies()),
        turns=moved(script.turns(), -1),
    )


def expected(estimator, script):
    """The estimator's weight on each of the script's tokens, from one call on the whole batch."""
    batch, weights = batch_of(script), np.zeros(script.mask.shape)
    weights[script.mask] = rl4llm.estimator(estimator).weigh(batch).tokens[batch.mask]
    return weights
