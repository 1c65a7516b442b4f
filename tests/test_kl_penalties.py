import numpy as np
import pytest

import rl4llm
from rl4llm import kl_penalties, metrics
from rl4llm.core import passes
from rl4llm.estimators.kl import KINDS

TASK = rl4llm.eos_testbed(vocab=3, length=3, targets=[1])
LOGITS = TASK.ref_logits + np.random.default_rng(0).normal(0, 0.5, TASK.ref_logits.shape)


def per_token(logits, reverse):
    """Σ P(state)·KL(state), with P(state) held at LOGITS."""
    visits = passes.forward(TASK.language, TASK.policy(LOGITS).probs)[0, : TASK.language.n_states]
    left, right = [TASK.policy(logits).logprobs[0], TASK.reference.logprobs[0]][:: 1 if reverse else -1]
    return visits @ (np.exp(left) * (left - right)).sum(-1)


OBJECTIVES = {
    "KL(π‖ref)": lambda x: metrics.kl(TASK, x, None)[0],
    "KL(ref‖π)": lambda x: metrics.kl(TASK, None, x)[0],
    "per-token KL(π‖ref)": lambda x: per_token(x, True),
    "per-token KL(ref‖π)": lambda x: per_token(x, False),
    "KL(π‖ref) − per-token KL(ref‖π)": lambda x: metrics.kl(TASK, x, None)[0] - per_token(x, False),
    "nothing": lambda x: 0.0,
}


@pytest.mark.parametrize("kind", kl_penalties.KL_TERMS)
def test_each_term_follows_what_it_is_named_for(kind):
    found = kl_penalties.penalty(TASK, kind, LOGITS)
    assert found.follows == KINDS[kind].follows
    objective, steps = OBJECTIVES[found.follows], 1e-5 * np.eye(LOGITS.size).reshape(-1, *LOGITS.shape)
    slopes = [(objective(LOGITS + step) - objective(LOGITS - step)) / 2e-5 for step in steps]
    np.testing.assert_allclose(found.gradient.ravel(), slopes, atol=1e-8)
    assert found.variance[0] > 0


def test_k1_as_a_loss_has_a_gradient_once_it_is_divided_by_length():
    found = kl_penalties.penalty(TASK, "k1-loss", LOGITS, estimator="reinforce(aggregation=response-mean)")
    assert np.abs(found.gradient).max() > 0.01
    assert found.follows is None


def test_the_full_vocabulary_is_the_quiet_form_of_k2():
    full, sampled = (
        kl_penalties.penalty(TASK, kind, LOGITS).variance[0] for kind in ("full-loss", "k2-loss")
    )
    assert full < sampled


def test_a_variance_beyond_float64_is_none_with_a_reason():
    found = kl_penalties.penalty(TASK, "k3-loss", rl4llm.optimal_policy(TASK, 1e-4))
    assert found.variance == (None,)
    assert "float64" in found.reason
    assert np.isfinite(found.gradient).all()
