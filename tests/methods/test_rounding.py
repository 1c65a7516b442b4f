"""A run's recorded figures against the same policies' in 400 digits."""

import itertools
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rl4llm
from rl4llm.methods import train

RESPONSES = list(itertools.product(range(2), repeat=2))


def chances(logits):
    """Of the four responses. State 0 is the start, and state 1 + token follows a first token."""
    weights = [[Decimal(float(x)).exp() for x in row] for row in logits]
    tokens = [[w / sum(row) for w in row] for row in weights]
    return [tokens[0][a] * tokens[1 + a][b] for a, b in RESPONSES]


def precisely(task, policy, beta):
    p, reference = chances(policy.logits[0]), chances(task.reference.logits[0])
    rewards = [Decimal(float(r)) for r in task.outcomes[0, :, 0]]
    tilts = [(r - max(rewards)) / Decimal(beta) for r in rewards]
    log_z = sum(q * t.exp() for q, t in zip(reference, tilts, strict=True)).ln()
    optimal = [q.ln() + t - log_z for q, t in zip(reference, tilts, strict=True)]

    def mean(values):
        return float(sum(chance * value for chance, value in zip(p, values, strict=True)))

    # The variance of 8 responses' mean of (penalised reward − its mean)·score.
    paid = [r - Decimal(beta) * (a / b).ln() for r, a, b in zip(rewards, p, reference, strict=True)]
    value = sum(chance * each for chance, each in zip(p, paid, strict=True))
    first, second = (
        [p[0] + p[1], p[2] + p[3]],
        [[p[i] / (p[i] + p[i + 1]), p[i + 1] / (p[i] + p[i + 1])] for i in (0, 2)],
    )
    gradients = np.zeros((4, 3, 2), dtype=object)
    for row, (a, b), each in zip(gradients, RESPONSES, paid, strict=True):
        row[0] = [(each - value) * ((token == a) - first[token]) for token in range(2)]
        row[1 + a] = [(each - value) * ((token == b) - second[a][token]) for token in range(2)]
    centred = gradients - sum(chance * row for chance, row in zip(p, gradients, strict=True))
    return {
        "variance": mean((centred**2).sum((1, 2))) / 8,
        "reward": mean(rewards),
        "entropy": mean(-chance.ln() for chance in p),
        "kl_to_ref": mean((a / b).ln() for a, b in zip(p, reference, strict=True)),
        "kl_to_optimal": mean(a.ln() - b for a, b in zip(p, optimal, strict=True)),
    }


@pytest.mark.slow
@settings(max_examples=25)
@given(
    method=st.sampled_from(["exact", "rloo", "value-baseline", "distill-off-policy"]),
    beta=st.sampled_from([1e-9, 1e-4, 0.04, 0.5, 1e6]),
    offset=st.sampled_from([0, -1, -0.5, 1e9]),
    rate=st.sampled_from([1e-12, 1e-7, 0.05, 3]),
    seed=st.integers(0, 3),
)
@example(method="value-baseline", beta=0.5, offset=1e9, rate=0.2, seed=0)
@example(method="value-baseline", beta=1e-9, offset=0, rate=3, seed=0)
@example(method="exact", beta=0.5, offset=0, rate=0.2, seed=0)
@example(method="exact", beta=0.02, offset=1e9, rate=3, seed=0)
def test_each_figure_has_three_true_digits_or_is_zero_below_rounding(method, beta, offset, rate, seed):
    task = rl4llm.make_task(vocab=2, length=2, targets=[1], seed=seed, reward_offset=offset)
    options = {"steps": 400, "records": [3, 30], "seeds": 1, "keep_policies": True}
    options["variance"] = method == "value-baseline"
    run = train(method, task, beta=beta, learning_rate=rate, **options)[0]
    for record, step in enumerate(run.steps.tolist()):
        with localcontext(prec=400):
            true = precisely(task, run.policy(step=step), beta)
        if not options["variance"] or (
            "variance_stderr" in run.curves and run.curves["variance_stderr"][0, record, 0]
        ):
            del true["variance"]
        for name, value in true.items():
            found, tiny = run.curves[name][0, record, 0], 1e-18 if name == "variance" else 1e-22
            assert found == pytest.approx(value, rel=1e-3, abs=0 if found else tiny), (name, step)


@pytest.mark.slow
def test_a_nearly_certain_policys_figures_have_three_true_digits():
    check = test_each_figure_has_three_true_digits_or_is_zero_below_rounding.hypothesis.inner_test
    check(method="value-baseline", beta=1e-9, offset=0, rate=3, seed=0)


def test_rewards_that_cancel_give_zero():
    task = rl4llm.make_task(vocab=3, length=2, targets=[1])
    task = task.shifted(-rl4llm.metrics.expected_reward(task)[0] * 7, 7)
    assert train("exact", task, steps=1)[0].curves["reward"][0, 0, 0] == 0


def test_a_sampled_variance_whose_draws_all_agree_does_not_pass_for_exact():
    task = rl4llm.make_task(vocab=2, length=2, targets=[1])
    training = train("dpo(online=true)", task, steps=60, seeds=1, records=[59], learning_rate=30, beta=1e-3)
    assert (training[0].final("variance"), training[0].final("variance_stderr")) == (0, None)
    assert training.rows()[-1]["variance_stderr"] is training.to_dict()["rows"][-1]["variance_stderr"] is None
    assert "0±?" in str(training)
