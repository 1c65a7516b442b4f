"""Whole audits of the installed TRL and of subclasses of its trainers."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

trl = pytest.importorskip("trl")

from rl4llm.audit import audit  # noqa: E402
from rl4llm.audit.checks import run_check  # noqa: E402
from rl4llm.audit.run import opened  # noqa: E402
from rl4llm.errors import UsageError  # noqa: E402
from rl4llm.trainers.trl.config import ON_CPU  # noqa: E402
from tests.trainers import tiny_task as task  # noqa: E402

SUBCLASSES = Path(__file__).with_name("subclasses.py")
RECIPE = Path(__file__).parents[2] / "examples" / "grpo_recipe.yaml"
GROUPS = [(0, 1), (3, 2)]


def status(check, trainer=None, **settings):
    with opened("trl", settings, trainer=trainer and f"{SUBCLASSES}:{trainer}") as subject:
        return run_check(subject, check).status


@pytest.mark.slow
def test_a_recipe_goes_through_and_leaves_nothing_behind(tmp_path):
    """In a process of its own, with an empty home, and with nothing to switch telemetry off for it."""
    home = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME")}
    kept = {name: value for name, value in os.environ.items() if name != "CI" and not name.startswith("HF_")}
    program = """if True:
        import sys
        from trl import GRPOTrainer  # so that its loggers hold the real stderr
        from rl4llm.audit import audit

        attempts = []
        sys.addaudithook(
            lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and attempts.append(event)
        )
        report = audit("trl", config=sys.argv[1])
        constants = report.identity.constants
        print(report.verdict, constants["kl"], constants["beta"], constants["correction"], attempts)
    """
    done = subprocess.run(
        [sys.executable, "-c", program, RECIPE], cwd=tmp_path, env=kept | home, capture_output=True, text=True
    )
    assert done.stdout.startswith("clean k3-ratio-loss 0.04 masked(level=sequence, cap=3"), done.stderr
    assert done.stdout.endswith(" []\n")
    assert "[transformers]" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_key_that_is_not_covered_forbids_a_clean_verdict():
    report = audit("trl", trainer="DPOTrainer", settings={"beta": 0.3, "sync_ref_model": True})
    assert report.identity.constants["beta"] == pytest.approx(0.3)
    assert (report.verdict, report.not_covered) == ("incomplete", ["sync_ref_model"])


@pytest.mark.parametrize(
    ("check", "trainer", "settings"),
    [
        ("kl-gradient.expected-gradient", "ForgetsBeta", {"beta": 0.1}),
        ("option-dropped.toggle", "ForgetsBeta", {"beta": 0.1}),
        ("option-dropped.toggle", "ClipsSymmetrically", {"epsilon_high": 0.28}),
        ("misaligned.logits", "ReadsTheNextPosition", {}),
    ],
)
def test_a_subclass_with_a_bug_fails_where_trls_own_class_passes(check, trainer, settings):
    assert (status(check, trainer, **settings), status(check, **settings)) == ("fail", "pass")


@pytest.mark.parametrize(
    ("trainer", "settings", "expected"),
    [
        ("Reinforce", {}, "warn"),
        ("Reinforce", {"loss_type": "dr_grpo"}, "fail"),
        ("KeepsALog", {"note": 3}, "warn"),
        ("Scaled", {"boost": 2, "loss_scale": 3}, "pass"),
        (None, {"loss_type": "sapo", "epsilon": 0.1}, "warn"),
        (None, {"loss_type": "sapo", "epsilon": 0.2}, "skipped"),
    ],
)
@pytest.mark.slow
def test_a_dead_option_fails_only_if_it_was_set_and_must_matter(trainer, settings, expected):
    assert status("option-dropped.toggle", trainer, **settings) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"top_entropy_quantile": 0.2, "gradient_accumulation_steps": 2},
        {"loss_type": "aot", "gradient_accumulation_steps": 4},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 4},
    ],
)
def test_a_statistic_of_each_piece_or_round_does_not_fail(settings):
    assert status("batch-split.unequal-lengths", **settings) == (
        "warn" if "steps_per_generation" in settings else "assumes"
    )


def test_a_subclass_that_always_leaves_out_eos_warns():
    check = "wrong-tokens.sampled-tokens"
    assert (status(check, "SkipsEos"), status(check)) == ("warn", "pass")


def test_a_pair_loss_that_is_not_monotone_only_warns():
    """DiscoPOP's slope at margin 0 is 5(1 - ln 2) - 3/4 > 0: by design it starts the wrong way."""
    assert status("stop-gradient.direction", loss_type="discopop") == "warn"
    assert status("stop-gradient.direction", "NegatedDpo") == "fail"


def test_a_response_cut_off_before_its_eos_is_played():
    assert (
        status("wrong-tokens.no-eos")
        == status("wrong-tokens.no-eos", mask_truncated_completions=True)
        == "pass"
    )


def test_a_temperature_that_only_the_sampler_gets_is_a_fault():
    assert status("sampler.temperature", generation_kwargs={"temperature": 0.7}) == "fail"


def test_bnpo_fails_only_for_a_user_who_accumulates():
    check = "batch-split.unequal-lengths"
    assert status(check, loss_type="bnpo", gradient_accumulation_steps=4) == "fail"
    assert status(check, loss_type="bnpo") == "assumes"


def test_a_subclass_with_its_own_loss_is_held_to_micro_batches():
    check = "batch-split.unequal-lengths"
    assert status(check, "PortedTokenMean") == "fail"
    assert status(check, "PortedTokenMean", gradient_accumulation_steps=1) == "assumes"


def test_all_that_changes_the_objective_is_said(target):
    loaded = target("trl", RECIPE, mask_truncated_completions=True)
    said = " ".join(loaded.description.objective)
    assert "1 accuracy, 0.5 format, 0.25 tag_count" in said
    assert "mask_truncated_completions" in said
    assert loaded.traits.masks_truncated
    assert set(loaded.traits.occurs) == {"micro-batches", "masked-rows"}
    assert not target("trl").description.objective


@pytest.mark.slow
def test_a_config_object_is_audited():
    report = audit("trl", config=trl.DPOConfig(output_dir="run", beta=0.3, bf16=False))
    assert (report.identity.summary, report.verdict) == ("dpo(beta=0.3)", "clean")


def test_a_subclass_gets_its_own_options(target):
    scaled = target("trl", trainer=f"{SUBCLASSES}:Scaled", loss_scale="2", boost=1.5)
    plain = task.table_gradient(target("trl"), GROUPS)
    assert task.distance(task.table_gradient(scaled, GROUPS), 3 * plain) < 1e-6
    assert [key.use for key in scaled.description.keys] == ["used", "used"]


def test_a_dpo_subclass_is_run_on_pairs(target):
    halved, plain = (target("trl", trainer=name) for name in (f"{SUBCLASSES}:HalvedDpo", "DPOTrainer"))
    assert task.distance(task.table_gradient(halved, GROUPS), task.table_gradient(plain, GROUPS) / 2) < 1e-6


@pytest.mark.parametrize(
    ("trainer", "message"),
    [("SamplesElsewhere", "responses do not come from"), ("NeedsAColumn", "KeyError: 'difficulty'.*columns")],
)
def test_a_subclass_that_leaves_the_script_gets_no_verdict(target, trainer, message):
    with pytest.raises(UsageError, match=message):
        target("trl", trainer=f"{SUBCLASSES}:{trainer}")


def test_the_callers_own_training_is_left_undisturbed(target, monkeypatch):
    from accelerate.state import PartialState

    config = trl.GRPOConfig(**ON_CPU, beta=0.1)
    monkeypatch.setitem(PartialState._shared_state, "num_processes", 8)
    monkeypatch.setenv("WORLD_SIZE", "8")
    before = dict(PartialState._shared_state), random.getstate(), dict(os.environ), config.to_dict()
    assert task.table_gradient(target("trl", config), GROUPS).any()
    assert before == (PartialState._shared_state, random.getstate(), dict(os.environ), config.to_dict())
