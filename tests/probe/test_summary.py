import re
from dataclasses import replace

import pytest

from rl4llm.probe.log import Measurement, ProbeLog
from rl4llm.probe.summary import describe, pool


def measured(squared_means, variance=12.0):
    return tuple(
        Measurement(step, 8, grad_variance=variance, grad_squared_mean=value)
        for step, value in enumerate(squared_means, 1)
    )


def test_the_ratio_is_of_the_last_ten_means_with_negative_estimates_kept():
    pooled = pool(measured([99.0] + [-1.0, 3.0, 4.0, 4.0, 5.0] * 2))
    assert (pooled.first_step, pooled.last_step) == (2, 11)
    assert pooled.groups_needed == pytest.approx(12 / 3)


@pytest.mark.parametrize(
    ("measurements", "sentence"),
    [
        (measured([1.0, 1.0]), "too few"),
        (measured([1.0, -1.0, 0.5]), "No signal stands out"),
        (measured([0.0] * 3, variance=0.0), "Every group's gradient was zero"),
        (measured([0.009, 0.01, 0.011]), "at about 1,200 groups a step; this run has 8."),
    ],
)
def test_the_verdict(measurements, sentence):
    assert sentence in describe(ProbeLog({}, (), measurements, (), 0))[-1]


@pytest.mark.parametrize(
    ("between", "words"),
    [
        ([8.0, 9.0, 10.0], "75% of the gradient's variance is between .* rollouts about 12%. Add prompts"),
        ([0.0, 1.2, -1.2], "0% of .* about 50%. More rollouts"),
        ([0.0, 6.0, 12.0], "too early"),
        ([None] * 3, "not split"),
    ],
)
def test_prompts_or_rollouts(between, words):
    rows = tuple(
        replace(m, grad_variance_between=b) for m, b in zip(measured([1.0] * 3), between, strict=True)
    )
    assert re.search(words, describe(ProbeLog({}, (), rows, (), 0))[0])
