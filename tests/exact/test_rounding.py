"""Each figure is within its stated bound of 150-digit arithmetic, or is None with a reason."""

import itertools

import numpy as np
import pytest
from mpmath import exp, fsum, log, mp, mpf, sqrt

import rl4llm
from rl4llm.analyses.verdicts import sentences
from rl4llm.exact.figures import HEADLINE
from tests.exact.tiers import mostly_slow

NAMES = ("reinforce", "value-baseline", "rloo", "grpo", "maxrl", "gae", "exact-advantage", "reward-to-go")
VOCAB, SIZE = 3, 2
RESPONSES = list(itertools.product(range(VOCAB), repeat=2))


@pytest.fixture(autouse=True)
def _many_digits():
    with mp.workdps(150):
        yield


def exactly(array):
    return np.vectorize(mpf, otypes=[object])(np.asarray(array, dtype=float))


def log_softmax(logits):
    return np.array([row - log(fsum(map(exp, row))) for row in exactly(logits)])


def precise(name, task, policy, kl, beta):
    """The headline figures of a task of one prompt and two tokens, from every pair of responses."""
    own, ref = log_softmax(policy.logits[0]), log_softmax(task.reference.logits[0])
    probs, beta = np.vectorize(exp, otypes=[object])(own), mpf(beta)
    edges = [((0, a), (1 + a, b)) for a, b in RESPONSES]
    chance = np.array([probs[first] * probs[second] for first, second in edges])
    gaps = np.array([[own[edge] - ref[edge] for edge in path] for path in edges])
    scores = np.zeros((len(edges), 2, *probs.shape), dtype=object)
    for index, path in enumerate(edges):
        for position, (state, token) in enumerate(path):
            scores[index, position, state] = np.eye(VOCAB, dtype=int)[token] - probs[state]
    scores, final = scores.reshape(len(edges), 2, -1), exactly(task.outcomes[0, :, 0])
    true = (chance * (final - beta * gaps.sum(1))) @ scores.sum(1)
    paid = np.column_stack([0 * final, final]) - (beta * gaps if kl == "k1-reward" else 0)
    total, to_go = paid.sum(1), paid[:, ::-1].cumsum(1)[:, ::-1]
    later = (probs[1:] * paid[:, 1].reshape(VOCAB, VOCAB)).sum(1).repeat(VOCAB)
    errors = np.column_stack([paid[:, 0] + later - chance @ total, paid[:, 1] - later])
    slopes = {"k2-loss": gaps, "k3-loss": 1 - np.vectorize(exp, otypes=[object])(-gaps)}.get(kl, 0 * gaps)

    def term(one, other):
        gap, middle = total[one] - total[other], (total[one] + total[other]) / 2
        if name == "grpo" and abs(gap) < 1e-14 * beta:
            gap = 0  # Rewards that differ by rounding alone count as tied.
        advantage = {
            "reinforce": lambda: total[one],
            "value-baseline": lambda: total[one] - chance @ total,
            "rloo": lambda: gap,
            "grpo": lambda: gap / 2 / (abs(gap) / sqrt(2) + mpf(1e-4)),
            "maxrl": lambda: gap / 2 / middle if middle else 0,
            "gae": lambda: errors[one] + np.array([mpf(0.95) * errors[one, 1], 0]),
            "exact-advantage": lambda: errors[one],
            "reward-to-go": lambda: to_go[one],
        }[name]()
        return (-beta * slopes[one] + advantage) @ scores[one] / (SIZE * (2 if name == "grpo" else 1))

    mean = second = 0
    for one, other in itertools.combinations_with_replacement(range(len(edges)), 2):
        estimate, mass = (
            term(one, other) + term(other, one),
            chance[one] * chance[other] * (1 + (one != other)),
        )
        mean, second = mean + estimate * mass, second + mass * (estimate @ estimate)
    signal, square, along = mean @ mean, true @ true, mean @ true
    variance = second - signal
    size = sqrt(signal / square) if square else None
    return {
        # Each figure, and the size against which its error is stated.
        "scale": square and (along / square, size),
        "cosine": square and signal and (along / sqrt(square * signal), 1),
        "variance": (variance, variance),
        "snr": variance and (signal / variance, signal / variance),
        "useful_snr": square and variance and (along * abs(along) / square / variance, signal / variance),
    }


def hard_case(seed):
    """A nearly certain policy, a tiny β or a large offset, or several of these."""
    rng = np.random.default_rng(seed)
    rewards = rng.choice([[0, 1], [0, 0.3, 1]][seed % 2], (VOCAB, VOCAB))
    rewards[0, :2], rewards[1, 0] = (1, 0), 1
    table = rng.dirichlet([1] * VOCAB, 1 + VOCAB)
    task = rl4llm.custom_task(
        lambda x, y: rewards[y[0], y[1]],
        reference=lambda x, y: table[1 + y[0] if len(y) else 0],
        vocab=VOCAB,
        length=2,
    ).shifted(rng.choice([0, 0, 8, 1e4, 1e8]), rng.choice([1, 1, 0.125, 100]))
    beta = float(rng.choice([0.5, 0.1, 0.04, 0.02, 0.01]) * np.ptp(task.outcomes))
    best = rl4llm.optimal_policy(task, beta)
    near = rng.choice([0, 0, 1e-12, 1e-8, 1e-3, 1]) * rng.normal(size=best.logits.shape)
    kl = rng.choice(["none", "none", "k1-reward", "k1-reward", "k2-loss", "k3-loss"])
    weight = 0.0 if kl == "none" else beta * rng.choice([1, 1, 1e-9, 3])
    return task, rl4llm.Policy(best.logits + near), str(kl), float(weight)


def check(seed, name):
    """How many of the figures were kept."""
    task, policy, kl, beta = hard_case(seed)
    row = rl4llm.compare(name, task, group_size=SIZE, at=policy, kl=kl, beta=beta).row(name, 0)
    truth, kept = precise(name, task, policy, kl, beta), 0
    for key in HEADLINE:
        if (found := getattr(row, key)) is None:
            assert row.reason
        elif found == 0:
            assert not truth[key] or abs(truth[key][0]) < 1e-11 * (
                np.abs(task.outcomes).max() ** 2 if key == "variance" else 1
            ), (key, row)
        else:
            value, size = truth[key]
            assert abs(found - value) <= row.rounding * size, (key, float(value), row)
            assert row.rounding < 1e-4
            kept += 1
    return kept


@pytest.mark.parametrize("name", mostly_slow(NAMES, "gae"))
def test_figures_are_right_or_absent(name):
    kept = [check(seed, name) for seed in range(NAMES.index(name), 200, len(NAMES))]
    assert sum(kept) > len(kept) * len(HEADLINE) / 3


@pytest.mark.parametrize("beta", [0.02, 0.01])
def test_a_nearly_certain_policy_keeps_the_digits_of_a_critic(beta):
    names = ["rloo", "gae", "exact-advantage", "value-baseline", "state-value-baseline"]
    for row in rl4llm.compare(names, at=f"optimal:{beta}").rows:
        assert (row.scale, row.cosine) == pytest.approx((1, 1), abs=1e-9)


@pytest.mark.parametrize("beta", [0.5, 0.04, 0.01])
def test_nothing_is_ranked_at_the_optimum(beta):
    found = rl4llm.compare(["reinforce", "rloo", "grpo"], kl="k1-reward", beta=beta, at=f"optimal:{beta}")
    for row in found.rows:
        assert row.scale is row.cosine is row.useful_snr is None
        assert "true gradient is zero" in row.reason
    assert all("undefined" in said and "samples" not in said for _, said in sentences(found))


@pytest.mark.parametrize("seed", range(12))
def test_a_fixed_point_is_right_or_says_that_it_did_not_converge(seed):
    task, _, _, _ = hard_case(seed)
    beta = float(np.ptp(task.outcomes) * [0.5, 0.04, 1e-3, 1e-6][seed % 4])
    row = rl4llm.fixed_point(["rloo", "reinforce", "gae"][seed % 3], task, beta=beta, group_size=SIZE).rows[0]
    ref, final = log_softmax(task.reference.logits[0]), exactly(task.outcomes[0, :, 0])
    tilt = (final - max(final)) / mpf(beta)
    weights = np.array(
        [exp(ref[0, a] + ref[1 + a, b] + each) for (a, b), each in zip(RESPONSES, tilt, strict=True)]
    )
    chance = weights / fsum(weights)
    if not row.converged:
        assert row.note
        assert abs(task.outcomes).max() > 1e6 * beta
        return
    assert abs(row.reward - chance @ final) <= 1e-6 * np.ptp(task.outcomes) + 1e-15 * abs(row.reward)
    assert row.kl_to_ref == pytest.approx(float(chance @ tilt - log(fsum(weights))), rel=1e-5)
    assert row.kl_to_optimal < 1e-9
