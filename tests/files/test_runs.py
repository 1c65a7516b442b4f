import json
from pathlib import Path

import numpy as np
import pytest

from rl4llm import make_task, metrics
from rl4llm.errors import UsageError
from rl4llm.files.runs import find_run, load_training, save_training, saved_policy
from rl4llm.methods import train

SAMPLE = Path(__file__).parents[1] / "formats" / "run-1.npz"
FLAGS = {"vocab": 3, "length": 2, "targets": [0, 1]}
TASK = make_task(**FLAGS)


@pytest.fixture(scope="module")
def training():
    return train(
        ["exact", "dpo(online=true, batch=4)"], TASK, steps=6, seeds=[3, 8], records=2, keep_policies=True
    )


@pytest.fixture
def saved(training, tmp_path):
    return save_training(training, tmp_path / "a:b")


def test_the_stored_sample_still_opens():
    training = load_training(SAMPLE)
    assert [run.method for run in training.runs] == ["exact", "grpo"]
    reward = metrics.expected_reward(TASK, saved_policy(f"{SAMPLE}:grpo:1", TASK))
    np.testing.assert_allclose(reward, training["grpo"].curves["reward"][1, -1])


def test_round_trip(training, saved):
    loaded = load_training(saved.parent)
    assert loaded.rows(every_step=True) == training.rows(every_step=True)
    np.testing.assert_array_equal(loaded[1].policy(8, 3).logits, training[1].policy(8, 3).logits)
    with np.load(saved, allow_pickle=False) as archive:
        assert {array.dtype.kind for array in archive.values()} <= set("fiU")


@pytest.mark.parametrize("name", ["loglinear-shared", "shared-policy"])
def test_shared_parameters_stay_shared(name, tmp_path):
    task = make_task(name)
    training = train("rloo", task, steps=2, seeds=1, variance=False)
    policy = saved_policy(save_training(training, tmp_path), task)
    assert policy.shares_prompts
    np.testing.assert_array_equal(policy.logits, training[0].policy().logits)


def test_a_write_destroys_nothing(training, saved):
    before, notes = saved.read_bytes(), saved.with_name("run-2.csv")
    notes.write_text("mine")
    later = [save_training(training, saved.parent).name for _ in range(9)]
    assert later == [f"run-{number}.npz" for number in range(3, 12)]
    assert find_run(saved.parent).name == "run-11.npz"
    assert (saved.read_bytes(), notes.read_text()) == (before, "mine")


def test_a_failed_write_leaves_no_trace(training, saved, monkeypatch):
    def full(path, **_):
        path.write_bytes(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez_compressed", full)
    with pytest.raises(UsageError, match="No space left"):
        save_training(training, saved.parent)
    assert list(saved.parent.iterdir()) == [saved]


def test_choosing_a_method_and_a_seed(training, saved):
    for choice, run, seed in [
        (":exact", 0, None),
        (":dpo(online=true,batch=4)", 1, 3),
        (f":{training[1].method}:8", 1, 8),
    ]:
        for place in (saved, saved.parent):
            policy = saved_policy(f"{place}{choice}", TASK)
            np.testing.assert_array_equal(policy.params, training[run].policy(seed).params)
    for choice, message in [
        ("", "name one"),
        (":ppo", "unknown method"),
        (f":{training[1].method}:4", "has 3, 8"),
    ]:
        with pytest.raises(UsageError, match=message):
            saved_policy(f"{saved}{choice}", TASK)
    with pytest.raises(UsageError, match="no saved run"):
        saved_policy(saved.with_name("other"), TASK)


@pytest.mark.parametrize("change", [{"name": "eos"}, {"seed": 2}, {"targets": [1, 0]}, {"length": 3}])
def test_another_task_is_refused(saved, change):
    with pytest.raises(UsageError, match="was trained on"):
        saved_policy(f"{saved}:exact", make_task(**FLAGS | change))


@pytest.mark.parametrize("change", [{"reward_offset": 8}, {"held_out": [1]}, {"name": "reward-model"}])
def test_the_same_task_under_another_reward_is_accepted(training, saved, change):
    policy = saved_policy(f"{saved}:exact", make_task(**FLAGS | change))
    np.testing.assert_array_equal(policy.params, training[0].policy().params)


def test_a_file_cut_short_or_with_a_changed_byte_is_refused_or_unharmed(training, saved):
    whole, refused = saved.read_bytes(), 0
    places = np.random.default_rng(0).integers(len(whole), size=150)
    flipped = (whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :] for place in places)
    for data in (b"", b"not a run", whole[:40], whole[:-30], *flipped):
        saved.write_bytes(data)
        try:
            assert load_training(saved).rows() == training.rows()
        except UsageError:
            refused += 1
    assert refused > 50


def described(arrays, **changes):
    return {"description": np.array(json.dumps(json.loads(arrays["description"].item()) | changes))}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda arrays: described(arrays, format=3), "upgrade rl4llm"),
        (lambda arrays: described(arrays, runs=[]), "damaged"),
        (lambda arrays: described(arrays, steps="many"), "damaged"),
        (lambda arrays: {"0.params": arrays["0.params"] * np.nan}, "damaged"),
        (lambda arrays: {"1.reward": arrays["1.reward"][:1]}, "damaged"),
        (lambda arrays: {"0.params": np.array([{}], dtype=object)}, "damaged"),
    ],
)
def test_wrong_contents(saved, edit, message):
    with np.load(saved) as archive:
        arrays = dict(archive)
    np.savez(saved, **arrays | edit(arrays))
    with pytest.raises(UsageError, match=message):
        load_training(saved)
