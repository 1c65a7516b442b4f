"""An answer's numbers and its direction come from the data."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest

from rl4llm.experiments import catalogue, run
from rl4llm.experiments.common.data import Amount, Data
from rl4llm.experiments.common.words import listed, moves, times
from rl4llm.plumbing.spelling import parse_value
from tests.experiments.measured import EVERY, answer, data, swapped

SETTINGS = {"pass_rate", "offset", "critic_error", "lam", "beta", "rate"}


@pytest.mark.parametrize("name", EVERY)
def test_every_sentence_changes_with_the_data(name):
    rng, fixed = np.random.default_rng(0), SETTINGS | ({"scale"} if name == "baselines" else set())

    def shaken(key, value):
        return (
            (value + 0.01) * rng.uniform(0.3, 3) if isinstance(value, float) and key not in fixed else value
        )

    other = Data(tuple({key: shaken(key, value) for key, value in row.items()} for row in data(name).rows))
    ours, theirs = (list(catalogue.find(name).answer(each)) for each in (data(name), other))
    # A sentence that only names a winner may name the same one by chance.
    assert len(set(ours) & set(theirs)) <= (name in ("staleness", "pass-at-k"))
    assert not any(word in " ".join(ours).split() for word in ("nan", "inf", "None"))


@pytest.mark.parametrize(
    ("name", "swap", "said", "otherwise"),
    [
        (
            "baselines",
            ("method", "reinforce", "value-baseline"),
            "lower than with none (2.5)",
            "(2.5) is 352 times higher",
        ),
        (
            "credit",
            ("method", "reinforce", "reward-to-go"),
            "times lower than REINFORCE",
            "times higher than REINFORCE",
        ),
        ("gae", ("critic_error", 0.0, 0.3), "error rises from 0 ", "error falls from 0.95"),
        ("group-size", ("method", "rloo", "value-baseline"), "on prompt 0 rises", "on prompt 0 stays"),
        (
            "prompt-weights",
            ("pass_rate", 0.05, 0.95),
            "at 0.05 is 3.04 times higher",
            "at 0.05 is 1.89 times lower",
        ),
        ("length-bias", ("method", "grpo", "dr-grpo"), ", grpo shortens right", ", grpo does not move right"),
        ("frontier", ("fit", "reverse KL", "forward KL"), "is narrower than", "is broader than"),
        (
            "kl-estimators",
            ("beta", 8, 0.125),
            "k3's standard deviation is 27.8 times lower than k1's. At",
            "k3's standard deviation is 32.7 times higher than k1's. At",
        ),
        ("staleness", ("updates", 0, 16), "gradient falls from 1 to 0.711", "gradient rises from 0.711"),
        ("all-methods", ("method", "grpo", "grpo(kl=k3-loss)"), "higher than with k1", "lower than with k1"),
        (
            "dpo-displacement",
            ("policy", "shared features", "one logit per response"),
            "features, the chosen responses' mean log-probability falls",
            "features, the chosen responses' mean log-probability rises",
        ),
        (
            "calibration",
            ("reward", "Brier", "outcome"),
            "0.267, below the reference's. Trained on the outcome +",
            "above the reference's. Trained on the outcome +",
        ),
        (
            "pass-at-k",
            ("method", "reference", "rloo"),
            "rloo on the shared policy, pass@1 rises",
            "rloo on the shared policy, pass@1 falls",
        ),
        (
            "long-responses",
            ("task", "chain", "steps"),
            "On chain, past 1,024 tokens the variance grows",
            "On chain, past 1,024 tokens the variance shrinks",
        ),
        (
            "distillation",
            ("method", "rloo", "distill-on-policy"),
            "chain from 6 to 256 tokens, the advantage rises",
            "chain from 6 to 256 tokens, the advantage falls",
        ),
    ],
)
@pytest.mark.slow
def test_an_answer_turns_round_when_the_data_do(name, swap, said, otherwise):
    ours, theirs = answer(name), answer(name, swapped(name, *swap))
    assert (said in ours, said in theirs) == (True, False)
    assert (otherwise in ours, otherwise in theirs) == (False, True)


@pytest.mark.parametrize("name", EVERY)
def test_a_row_is_exact_or_one_of_several_seeds(name):
    rows = data(name).rows
    assert all(row["exact"] != ("seed" in row) for row in rows)
    assert len({row["seed"] for row in rows if "seed" in row}) not in (1, 2, 3)


def test_words_of_direction():
    assert moves(Amount(1), Amount(0.5)) == "falls from 1 to 0.5"
    assert moves(Amount(1), Amount(1 + 1e-9)) == "stays at 1"
    assert moves(Amount(1, 0.1), Amount(1.2, 0.1)).startswith("does not clearly change")
    assert moves(Amount(1, 0.01), Amount(1.2, 0.01)) == "rises from 1.00 ± 0.01 to 1.20 ± 0.01"
    assert times(Amount(1), Amount(1234)) == "1,230 times lower than"
    assert times(Amount(1.2), Amount(1)) == "20% higher than"
    assert [listed(each) for each in ("", "a", "abc")] == ["none", "a", "a, b and c"]
    with pytest.raises(ValueError, match="undefined"):
        moves(Amount(1), Amount(math.nan))


def test_a_median_over_seeds_has_the_standard_error_that_it_claims():
    def median(draws):
        return Data.of({"part": "", "seed": seed, "x": x} for seed, x in enumerate(draws)).value("x")

    medians = [median(draws) for draws in np.random.default_rng(0).normal(size=(1000, 25))]
    assert np.mean([each.stderr for each in medians]) == pytest.approx(np.std(medians), rel=0.08)


def test_rows_that_are_not_seeds_are_never_averaged():
    with pytest.raises(LookupError, match="not one per seed"):
        data("staleness").value("cosine", rule="clip")


def test_the_stored_csv_holds_all_that_an_answer_needs():
    with (Path(__file__).parents[1] / "formats" / "experiment-1.csv").open(
        encoding="utf-8", newline=""
    ) as file:
        rows = [
            {k: v if k == "rule" else parse_value(v) for k, v in row.items()} for row in csv.DictReader(file)
        ]
    assert {row["format"] for row in rows} == {1}
    assert answer("staleness", Data(tuple(rows))) == " ".join(run("staleness").answer)
