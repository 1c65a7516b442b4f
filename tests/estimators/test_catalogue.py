"""Each property that a catalogue entry claims is measured, and so is each one that it does not claim."""

import pickle

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.estimators.catalogue import ALIASES, CATALOGUE, entry_name

EOS = rl4llm.eos_testbed(length=4)
DENSE = rl4llm.make_task("steps-dense", vocab=3, length=3)
TINY_EOS = rl4llm.eos_testbed(vocab=3, length=3, targets=[0, 1])
TINY_DENSE = rl4llm.make_task("steps-dense", vocab=2, length=3, targets=[0, 1])


def _tool(prompt, history):
    """Token 0 answers, 1 calls a tool, and 2 is void. Only the answer is paid, with 0 or 1."""
    if history[-1] == (0,):
        right = 0.9 if (1,) in history[1::2] else 0.3
        return [(right, (), 1.0, True), (1 - right, (), 0.0, True)]
    return (
        [(0.4, (0,), 0.0, False), (0.6, (1,), 0.0, False)] if history[-1] == (1,) else [(1.0, (), 0.0, False)]
    )


TURNS = rl4llm.multi_turn_task(_tool, vocab=3, turn_length=1, turns=2)


def same(left, right, tolerance):
    return np.abs(left - right).max() <= tolerance * np.abs(right).max()


def holds(name, claim):
    """Exactly: an entry that reads the whole group's tokens is measured on smaller tasks and groups."""
    tiny = not rl4llm.estimator(name).simplified(EOS).advantage.structure.separable
    eos, dense, size = (TINY_EOS, TINY_DENSE, 3) if tiny else (EOS, DENSE, 8)
    cases = [(eos, size), (TURNS, 4 - tiny)] + [(dense, size)] * (claim == "unbiased")
    return all(holds_on(task, group_size, name, claim) for task, group_size in cases)


def holds_on(task, size, name, claim):
    def moments(task):
        return rl4llm.moments(task, name, group_size=size, route="exact")

    if claim == "unbiased":
        return same(moments(task).mean, rl4llm.true_gradient(task), 1e-12)
    if claim == "aligned":
        return all(
            (row.cosine or 0) > 1 - 1e-12 for row in rl4llm.compare(name, task, group_size=size).rows[:-1]
        )
    moved, tolerance = (task.shifted(offset=3), 1e-9) if claim == "shift" else (task.shifted(scale=3), 1e-3)
    before, after = moments(task), moments(moved)
    return same(after.mean, before.mean, tolerance) and same(after.variance, before.variance, tolerance)


@pytest.mark.parametrize("claim", ["unbiased", "aligned", "shift", "scale"])
@pytest.mark.parametrize("name", CATALOGUE)
def test_claims(name, claim):
    assert holds(name, claim) == (claim in CATALOGUE[name].claims.split())


def test_a_spelling_and_keywords_give_one_estimator():
    spelled = rl4llm.estimator("GRPO(eps=0, ratio=clip(high=0.28), kl=k3_loss, beta=1e-2)")
    assert spelled == rl4llm.estimator("grpo", eps=0, ratio="clip(high=0.28)", kl="k3-loss", beta=0.01)
    assert spelled != rl4llm.estimator("grpo", eps=0, kl="k3-loss", beta=0.01)


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("grop", "did you mean grpo"),
        ("gae(lamb=0.9)", "did you mean lam"),
        ("gae(lam=2)", "at most 1"),
        ("gae(lam=nan)", "finite number"),
        ("gae(0.9)", "name=value"),
        ("gae(lam=0.9", "unbalanced"),
        ("grpo(ddof=2)", "from 0 to 1"),
        ("rloo(beta=0.1)", "--kl"),
        ("rloo(kl=k4-loss)", "did you mean k"),
        ("rloo(kl=k3-loss, beta=-1)", "at least 0"),
        ("rloo(correction=clip)", "importance weight"),
        ("rloo(aggregation=mean)", "unknown aggregation"),
    ],
)
def test_a_bad_spelling_names_its_cause(spelling, message):
    with pytest.raises(UsageError, match=message):
        rl4llm.estimator(spelling)


TRL = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo", "luspo"]
VERL = [
    "gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax", "rloo", "opo", "grpo_passk",
    "rloo_vectorized", "grpo_vectorized", "optimal_token_baseline", "tir_optimal_token_baseline", "vanilla",
    "dppo_tv", "dppo_kl", "gspo", "geo_mean", "dro",
]  # fmt: skip
OPENRLHF = ["ppo", "reinforce", "reinforce_baseline", "group_norm", "flash_reinforce"]


@pytest.mark.parametrize("name", dict.fromkeys([*TRL, *VERL, *OPENRLHF, *ALIASES]))
def test_a_trainers_name_is_built_on_an_entry(name):
    assert rl4llm.estimator(name).advantage == rl4llm.estimator(entry_name(name)).advantage


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("bnpo", "dapo"),
        ("luspo(eps=0)", "gspo(eps=0, aggregation=token-sum)"),
        ("luspo(aggregation=response-mean)", "gspo"),
        ("grpo(aggregation=token-mean, kl=low_var_kl)", "grpo(aggregation=batch-mean, kl=k3-loss)"),
    ],
)
def test_a_trainers_name_takes_options(theirs, ours):
    assert rl4llm.estimator(theirs) == rl4llm.estimator(ours)


@pytest.mark.parametrize(("name", "cosine"), [("dppo-tv", 0.733), ("dppo-kl", 0.683)])
def test_dppo_has_the_bounds_of_verls_example(name, cosine):
    row = rl4llm.compare(name, staleness=8).rows[-1]
    assert row.cosine == pytest.approx(cosine, abs=5e-4)


def test_rows_split_is_slimes_code():
    row = rl4llm.compare("rows-split", "tool", groups_per_batch=1).rows[-1]
    assert row.cosine == pytest.approx(0.741, abs=5e-4)


@pytest.mark.parametrize("name", CATALOGUE)
def test_an_entry_that_has_been_used_can_be_pickled(name):
    used = rl4llm.estimator(name)
    assert pickle.loads(pickle.dumps((used, used.structure))) == (used, used.structure)


def test_remax_costs_one_more_rollout():
    assert [rl4llm.estimator(name).rollouts(8) for name in ("remax", "rloo")] == [9, 8]


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_entry_gives_its_formula_and_source(name):
    assert all((CATALOGUE[name].formula, CATALOGUE[name].source, CATALOGUE[name].family))


def test_the_list_has_every_name_in_every_format(cli, tmp_path):
    rows = cli("list", "--json", "--out", tmp_path / "names.md").json["rows"]
    by_name = {row["name"]: row for row in rows if row["kind"] == "estimator"}
    assert list(by_name) == list(CATALOGUE)
    assert "bnpo" in by_name["dapo"]["aliases"]
    assert "james-stein" in (tmp_path / "names.md").read_text()
