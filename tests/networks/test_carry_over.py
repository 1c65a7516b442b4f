"""The experiment on what carries over, with a tiny model and a short fit in place of its own."""

import numpy as np
import pytest

pytest.importorskip("torch")

import rl4llm
from rl4llm.experiments import carry_over, catalogue
from rl4llm.experiments.common import claims
from rl4llm.experiments.common.data import Data
from rl4llm.networks import transformer_torch
from rl4llm.tasks import network
from tests.experiments.test_figures import faults

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer_torch, "FIT_STEPS", 2)
        patch.setattr(network, "_fits", {})
        patch.setattr(claims, "LONG", 3)
        for name, value in {"MODEL": str(folder), "SEEDS": (0,), "LENGTHS": (16, 256)}.items():
            patch.setattr(carry_over, name, value)
        yield catalogue.measure("carry-over")


def test_every_claim_holds_in_a_table_and_is_tried_in_a_network(data):
    table = data.where(policy="table", part="claims")
    assert (
        list(table.by("claim")) == list(data.where(policy="transformer").by("claim")) == list(claims.CLAIMS)
    )
    assert (table["ratio"] > 1).all()
    assert table.value("ratio", claim="GRPO beats RLOO on eos") == pytest.approx(2.57, abs=0.01)
    assert np.isfinite(data.where(policy="SmolLM2")["ratio"]).all()


def test_sharing_positions_keeps_the_distribution():
    shared = carry_over._shared("eos").reference
    assert shared.params.shape == (4, 17, 5)
    np.testing.assert_allclose(shared.probs, rl4llm.make_task("eos").reference.probs)


def test_the_verdicts_follow_the_data(data):
    def verdict(ratio):
        rows = [{**row, "ratio": ratio if row["policy"] == "transformer" else 2.0} for row in data.rows]
        return next(iter(carry_over.answer(Data(tuple(rows)))))

    assert "holds in all (table 2;" in verdict(1.5)
    assert "fails in transformer (" in verdict(0.9)
    said = " ".join(carry_over.answer(data))
    assert "table, from 16 to 256 tokens the cosine under 1/length falls" in said
    assert "positions, from 16 to 256 tokens the cosine under 1/length rises" in said


def test_the_figure(data):
    assert list(faults(carry_over.draw(data))) == []
