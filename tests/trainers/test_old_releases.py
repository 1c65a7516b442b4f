"""Three faults that TRL has since fixed, each found by the audit and confirmed without it.

Older releases are overlays under .envs/, built on first use by scripts/build-trl-envs.sh.
"""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.trainers.faults_page import listed

pytest.importorskip("trl")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
AUDIT = ("-m", "rl4llm", "audit", "trl")


def python(version, *arguments):
    environment = dict(os.environ)
    if version != metadata.version("trl"):
        subprocess.run([ROOT / "scripts" / "build-trl-envs.sh", sys.executable, version], check=True)
        paths = str(ROOT / ".envs" / f"trl-{version}"), environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


PROGRAM = """
import json
from rl4llm.audit.checks import run_check
from rl4llm.audit.run import opened
from tests.trainers.plain_trl import gradient
from tests.trainers.tiny_task import distance

with opened("trl", {{}}, overrides={!r}) as subject:
    check = run_check(subject, {!r})
print(json.dumps([subject.target.description.versions["trl"], check.status, bool({})]))
"""
KL = "beta=0.1, rewards=[0.0] * 8"
#: For the check that finds each fault, what holds of a plain run that has it.
SYMPTOMS = {
    "sampler.temperature": "distance(gradient(temperature=0.7), gradient(temperature=1.0)) < 1e-6",
    "batch-split.equal-lengths": "distance(4 * gradient(2, 4, steps_per_generation=4), gradient()) < 1e-5",
    "kl-gradient.expected-gradient": (
        f"distance(gradient({KL}, importance_sampling_level='sequence'), gradient({KL})) > 0.01"
    ),
}


@pytest.mark.parametrize("fault", [fault for fault in listed() if fault.fixed_in], ids=str)
def test_a_fault_is_found_and_real_in_its_release_and_not_in_the_fix(fault):
    program = PROGRAM.format(fault.overrides, fault.check, SYMPTOMS[fault.check])
    for version, expected in ((fault.version, ["fail", True]), (fault.fixed_in, ["pass", False])):
        done = python(version, "-c", program)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) == [version, *expected]


def test_the_command_runs_on_the_oldest_overlay():
    done = python("0.15.2", *AUDIT, "--json", "--set=temperature=0.7")
    assert done.returncode == 1, done.stderr
    (check,) = (each for each in json.loads(done.stdout)["checks"] if each["id"] == "sampler.temperature")
    assert check["figures"]["scale"] == pytest.approx(0.7, abs=0.05)


def test_the_kl_fault_is_real_and_an_assumption_while_beta_is_0():
    program = """if True:
        from rl4llm.audit.checks import run_check
        from rl4llm.audit.run import opened
        from tests.trainers import tiny_task as task

        kls = "forward", "reverse", "sequence"
        settings = dict(importance_sampling_level="sequence", loss_type="dr_grpo", max_completion_length=16)
        with opened("trl", settings) as subject:
            found = task.expected_kl_gradient(subject.target.with_kl()) * 16 / 0.1
            check = run_check(subject, "kl-gradient.expected-gradient")
        print(check.status, min(task.distance(found, task.kl_gradient(kl)) for kl in kls))
    """
    done = python("1.16.0", "-c", program)
    assert done.returncode == 0, done.stderr
    status, distance = done.stdout.split()
    assert status == "assumes"
    assert float(distance) > 0.01


@pytest.mark.parametrize("version", ["1.9.0", "1.16.0"])
def test_a_plugged_in_estimator_is_right_in_an_older_release(version):
    program = """if True:
        import pathlib, tempfile
        from tests.trainers import test_plugin as tests

        for entry in ("reinforce++", "top-entropy", "rloo(kl=k1-reward, beta=0.3)"):
            with tempfile.TemporaryDirectory() as folder:
                tests.check("trl", entry, pathlib.Path(folder))
        with tempfile.TemporaryDirectory() as folder:
            tests.test_a_torch_loss_has_the_gradient_of_one_call_on_the_whole_batch(
                "trl", tests.with_entropy, tests.PLAIN, pathlib.Path(folder)
            )
        tests.test_around_a_transformer_it_is_trls_own_loss_of_that_name(
            "dapo(entropy_bonus=0.1)", {"entropy_coef": 0.1}
        )
    """
    done = python(version, "-c", program)
    assert done.returncode == 0, done.stderr


def test_an_option_that_a_release_lacks_is_refused():
    done = python("0.15.2", *AUDIT, "--set", "epsilon_high=0.28")
    assert done.returncode == 2
    assert "trl 0.15.2" in done.stderr
    assert "Traceback" not in done.stderr


def test_ligers_loss_runs_in_a_release_that_hands_the_loss_to_it():
    program = """if True:
        from unittest import mock
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss as Loss
        from rl4llm.audit.run import opened
        from tests.trainers import tiny_task as task

        def gradient(liger):
            with opened("trl", dict(use_liger_kernel=liger, beta=0.1, loss_type="grpo")) as subject:
                return task.table_gradient(subject.target, [(0, 1), (3, 2)], reference=task.REFERENCE)

        with mock.patch.object(Loss, "forward", autospec=True, side_effect=Loss.forward) as spy:
            own, calls = gradient(False), spy.call_count
            print(calls, task.distance(gradient(True), own) < 1e-5, spy.called)
    """
    done = python("1.9.1", "-c", program)
    assert done.stdout.split() == ["0", "True", "True"], done.stderr
