import numpy as np
import pytest

import rl4llm
from rl4llm import metrics
from rl4llm.core.rollouts import grad_log_likelihood
from rl4llm.errors import TooLargeError, UsageError
from rl4llm.methods import train
from rl4llm.methods.catalogue import METHODS
from rl4llm.tasks.catalogue import TASKS
from tests.offline import offline_pairs

SMALL = rl4llm.make_task("eos", length=3, targets=[0, 1, 2])


def never(_):
    pytest.fail("a step was taken")


QUICK = {"steps": 4, "seeds": 2, "records": 1}


@pytest.mark.parametrize(
    "method",
    [
        "rloo", "grpo(epochs=2)", "dapo-dynamic(beta=0)", "reinforce++(groups_per_batch=3)", "gae(noise=0.2)",
        "rloo(entropy_bonus=0.1)", "running-mean", "ppo", "dpo(pairs=300)", "ipo(online=true)",
        "rejection-sampling", "distill-on-policy", "optimal-baseline", "remax",
    ],
)  # fmt: skip
def test_a_seed_gives_the_same_bits_alone_or_in_company(method):
    alone = train(method, SMALL, steps=40, seeds=[7], records=1)[0]
    company = train(["exact", method], SMALL, steps=40, seeds=[9, 2, 7], records=1)[1]
    np.testing.assert_array_equal(alone.policy().params, company.policy(7).params)
    for name in alone.curves:
        np.testing.assert_array_equal(alone.curves[name][0], company.curves[name][2])
    assert not np.array_equal(company.policy(7).params, company.policy(9).params)


def test_measuring_does_not_change_a_run():
    rarely = train(["ppo", "dpo"], SMALL, steps=12, seeds=1, records=1, variance=False)
    often = train(["ppo", "dpo"], SMALL, steps=12, seeds=1, records=4)
    for one, other in zip(rarely.runs, often.runs, strict=True):
        np.testing.assert_array_equal(one.params, other.params)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("reward-model", "tool"))) for name in TASKS],
)
def test_every_method_trains_on_every_task(name):
    task = rl4llm.make_task(
        name, **{"length": 4} if name.startswith(("chain", "steps", "eos", "two")) else {}
    )
    for run in train([*METHODS, "grpo"], task, steps=3, seeds=1, records=1, variance=False).runs:
        assert all(np.isfinite(curve).all() for curve in run.curves.values())
        assert run.final("kl_to_ref") > 0
        assert ("gold_reward" in run.curves) == (task.gold is not None)


def test_curves_are_the_exact_figures_of_the_policies_along_the_way():
    task = rl4llm.make_task("reward-model")
    run = train("rloo", task, steps=9, seeds=[5, 6], records=[3], beta=0.2, keep_policies=True)[0]
    assert run.steps.tolist() == [0, 3, 9]
    policy = run.policy(6, step=3)
    (row,) = (
        r
        for r in rl4llm.compare(["rloo"], task, at=policy, kl="k1-reward", beta=0.2).rows
        if r.prompt == "all"
    )
    assert run.curve("variance")[1, 1] == pytest.approx(row.variance)
    for name, value in {
        "reward": metrics.expected_reward(task, policy),
        "gold_reward": metrics.expected_reward(task.gold, policy),
        "entropy": metrics.entropy(task, policy),
        "kl_to_ref": metrics.kl_to_ref(task, policy),
        "kl_to_optimal": metrics.kl_to_optimal(task, policy, 0.2),
    }.items():
        np.testing.assert_allclose(run.curves[name][1, 1], value)


@pytest.mark.parametrize(("task", "moves"), [("loglinear", False), ("loglinear-shared", True)])
def test_a_held_out_prompt_moves_only_through_shared_parameters(task, moves):
    run = train("rloo", rl4llm.make_task(task, held_out=[2]), **QUICK)[0]
    assert (run.final("kl_to_ref", prompt=2) > 0) == moves
    np.testing.assert_allclose(run.curve("reward"), run.curves["reward"][..., [0, 1, 3]].mean(-1))


@pytest.mark.parametrize(("decay", "total"), [("none", 4), ("linear", 2.5), ("cosine", 2.5)])
def test_the_learning_rate_decays(decay, total):
    run = train("exact", SMALL, learning_rate=1e-6, decay=decay, **QUICK)[0]
    assert np.abs(run.policy().params - SMALL.reference.params).max() == pytest.approx(total * 1e-6, rel=1e-3)


@pytest.mark.parametrize(
    ("method", "options", "kl", "beta", "epochs"),
    [
        ("rloo", {}, "k1-reward", 0.5, 1),
        ("rloo", {"beta": 0.1}, "k1-reward", 0.1, 1),
        ("RLOO(beta=0.2)", {"beta": 0.1, "kl": "k3-loss"}, "k3-loss", 0.2, 1),
        ("rloo", {"kl": "none"}, None, 0.5, 1),
        ("rloo", {"beta": 0}, None, 0, 1),
        ("exact", {"kl": "none"}, None, 0.5, 1),
        (rl4llm.estimator("grpo", kl="k2-loss", beta=0.3), {}, "k2-loss", 0.3, 1),
        ("ppo", {}, "k1-reward", 0.5, 4),
        ("ppo(epochs=2)", {"epochs": 3}, "k1-reward", 0.5, 2),
        ("dpo", {"beta": 0.1, "settings": {"epochs": 3}}, None, 0.1, 3),
    ],
)
def test_options(method, options, kl, beta, epochs):
    run = train(method, SMALL, variance=False, **QUICK, **options)[0]
    assert (run.kl, run.beta, run.epochs) == (kl, beta, epochs)


def test_a_users_function_trains_like_the_estimator_it_spells_out():
    def mine(rewards, share=0.0):
        return rewards - share * rewards.mean()

    training = train([mine, "group-mean"], SMALL, beta=0, settings={"share": 1.0}, **QUICK)
    np.testing.assert_allclose(training["mine"].params, training["group-mean"].params, atol=1e-8)


def test_offline_pairs_are_those_trained_on():
    pairs = offline_pairs("dpo(pairs=5)", SMALL, seed=3)
    assert pairs.rewards.shape == (3, 5, 2)
    gradient = grad_log_likelihood(SMALL, SMALL.reference, pairs.prompts, pairs, np.tile([1, -1], (3, 5, 1)))
    moved = train("dpo(pairs=5)", SMALL, steps=1, seeds=[3])[0].policy().params - SMALL.reference.params
    np.testing.assert_allclose(moved, 0.05 * np.sign(gradient.round(12)), atol=1e-4)
    rewards = offline_pairs("ipo(pairs=4001)", SMALL).rewards
    gaps = rewards[..., 0] - rewards[..., 1]
    assert gaps.shape == (3, 4001)
    assert (gaps[gaps != 0] > 0).mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.03)


def test_an_interruption_hands_over_what_was_recorded():
    calls, rescued = iter(range(25)), []

    def progress(_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    options = {"steps": 20, "seeds": 2, "records": 5, "keep_policies": True}
    with pytest.raises(KeyboardInterrupt):
        train(["rloo", "ppo", "dpo"], SMALL, progress=progress, rescue=rescued.append, **options)
    (partial,) = rescued
    assert not partial.complete
    assert [(run.method, run.steps[-1]) for run in partial.runs] == [("rloo", 20), ("ppo", 6)]
    whole = train("ppo", SMALL, **options | {"records": [6]})[0]
    np.testing.assert_array_equal(partial["ppo"].policy(1).params, whole.policy(1, step=6).params)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("rloo", {"beta": -0.1}, "--beta must be a finite number, at least 0"),
        ("exact(beta=-1)", {}, "at least 0"),
        ("rejection-sampling(beta=-1)", {}, "at least 0"),
        ("distill-on-policy(beta=abc)", {}, "finite number"),
        ("dpo", {"beta": 0}, "above 0"),
        ("pop", {}, "did you mean"),
        ([], {}, "at least one method"),
        (["rloo", "rloo"], {}, "given twice"),
        ("dpo(onlin=true)", {}, "did you mean online"),
        ("dpo(online=true, pairs=10)", {}, "offline data set"),
        ("dpo(pairs=10)", {"expected": True}, "leave out pairs"),
        ("dpo", {"kl": "k3-loss"}, "--kl has no effect on dpo"),
        ("rloo", {"correction": "truncated"}, "--correction has no effect"),
        ("rejection-sampling(groups=0)", {}, "groups must be"),
        ("exact", {"kl": "k4"}, "unknown KL term"),
        ("rloo", {"settings": {"lam": 1}}, "unknown option for --set"),
        ("rloo", {"step": 3}, "unknown option of train"),
        ("rloo", {"group_size": 1}, "--group-size 2"),
        ("rloo", {"seeds": [1, 1]}, "all different"),
        ("rloo", {"steps": 0}, "--steps"),
        ("rloo", {"decay": "exp"}, "unknown decay"),
        ("rloo", {"learning_rate": float("nan")}, "--learning-rate"),
        ("rloo(control=[1, 2])", {}, "a group of 8 needs 8"),
        ("rloo(control=learned)", {"top_k": 2}, "leave out --top-k or the control"),
        ("dapo-dynamic(beta=0)", {"draw": "lattice", "expected": True}, "needs independent draws"),
        ("rloo", {"seeds": [1, 2], "seed": 3}, "give seeds as a count"),
        ("grpo", {"expected": True}, "cannot be summed exactly"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(method, options, message):
    with pytest.raises(UsageError, match=message):
        train(method, progress=never, **options)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("rloo", {"task": "eos", "seeds": 4000}),
        ("rloo", {"seeds": 4000, "group_size": 4000}),
        ("rloo", {"seeds": 64, "records": 1000, "keep_policies": True}),
        ("dpo", {"task": "eos", "expected": True}),
    ],
)
def test_limits(method, options):
    with pytest.raises(TooLargeError):
        train(method, progress=never, **options)
