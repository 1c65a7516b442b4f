"""The wrappers in examples/losses: each fault that they show is also confirmed without the audit."""

import ast
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.audit import plain_libraries
from tests.audit.zoo.load import EXAMPLES

ROOT = Path(__file__).parents[2]
CORRECTED = {"importance_sampling_level": "sequence", "use_bias_correction_kl": True}
KL = "kl-gradient.expected-gradient"
PROGRAM = """
import json
from rl4llm.audit import audit
from tests.audit.plain_libraries import *

def failed(library, **settings):
    report = audit(f"examples/losses/{{library}}_grpo.py:loss", settings=settings)
    return [check.id for check in report.checks if check.status in ("fail", "error")]

print(json.dumps([{}]))
"""


def apart(*expressions, path=()):
    """Their values, from a process of its own: these imports patch torch, or need another tensordict."""
    paths = os.pathsep.join(filter(None, [*map(str, path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", PROGRAM.format(", ".join(expressions))]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": paths}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("library", ["liger", "torchrl", "unsloth"])
def test_a_wrapper_has_at_most_ten_lines(library):
    text = (EXAMPLES / f"{library}_grpo.py").read_text()
    code = text.splitlines()[ast.parse(text).body[0].end_lineno :]
    assert len([line for line in code if line]) <= 10


@pytest.mark.slow
def test_liger(checks):
    pytest.importorskip("liger_kernel")
    wrapper, padding = f"{EXAMPLES}/liger_grpo.py:loss", "padding.masked-gradient"
    assert not [check.id for check in checks(wrapper).values() if check.status in ("fail", "error")]
    luspo = {"loss_type": "luspo", "importance_sampling_level": "sequence"}
    assert checks(wrapper, padding, settings=luspo)[padding].status == "fail"
    assert checks(wrapper, KL, settings=CORRECTED)[KL].status == "fail"

    token, *pads = plain_libraries.liger_padding("luspo")
    assert pads == pytest.approx([token] * 3)
    assert token > 0 == max(plain_libraries.liger_padding("grpo")[1:])
    shares = [plain_libraries.share_of_reverse_kl("liger", level) for level in ("token", "sequence")]
    assert shares == pytest.approx([1, 1 / 4], abs=1e-4)


@pytest.mark.skipif(find_spec("unsloth_zoo") is None, reason="unsloth-zoo is not installed")
@pytest.mark.slow
def test_unsloth_zoo():
    default, corrected, *shares = apart(
        "failed('unsloth')",
        f"failed('unsloth', **{CORRECTED})",
        *(f"share_of_reverse_kl('unsloth', {level!r})" for level in ("token", "sequence")),
    )
    assert (default, corrected) == ([], [KL])
    assert shares == pytest.approx([1, 1 / 4], abs=1e-4)


@pytest.mark.slow
def test_torchrl():
    subprocess.run([ROOT / "scripts" / "build-trl-envs.sh", sys.executable, "torchrl-0.15.0"], check=True)
    default, cispo, with_kl, inside, capped, unpadded, padded = apart(
        "failed('torchrl')",
        "failed('torchrl', name='CISPOLoss')",
        "failed('torchrl', kl_to_ref_coeff=0.1)",
        *(f"torchrl_gradient('CISPOLoss', {ratio}, advantage=-1.0)" for ratio in (1.1, 1.5)),
        *(f"torchrl_gradient('GRPOLoss', pads={pads}, kl_to_ref_coeff=0.1)" for pads in (0, 3)),
        path=[ROOT / ".envs" / "torchrl-0.15.0"],
    )
    assert (default, with_kl) == ([], ["padding.extra-columns"])
    assert "stop-gradient.capped-tokens" in cispo
    # CISPO's gradient at ratio 1.5 is the cap of 1.2 times the score of 0.2.
    assert (inside, capped) == pytest.approx((1.1 * 0.2, 0))
    assert (unpadded, padded) == pytest.approx((0.1 * (1 - 0.3 / 0.8) * 0.2, unpadded / 4))
