"""The findings. A check takes a run's curves and yields findings, or raises `CannotCheckError`."""

from rl4llm.diagnose.checks import policy, rewards, updates
from rl4llm.diagnose.checks.base import CannotCheckError, Check, Curves
from rl4llm.diagnose.report.results import Finding, NotChecked

CHECKS: dict[str, Check] = {
    "collapse": rewards.collapse,
    "constant-reward": rewards.constant_reward,
    "no-signal": rewards.no_signal,
    "length-growth": policy.length_growth,
    "truncation": policy.truncation,
    "entropy-collapse": policy.entropy_collapse,
    "kl-growth": policy.kl_growth,
    "gradient-spike": updates.gradient_spike,
    "evaluation-falls": rewards.evaluation_falls,
    "non-finite": updates.non_finite,
}


def run_checks(curves: Curves) -> tuple[list[Finding], list[str], list[NotChecked]]:
    """The findings, the checks that found nothing, and those that these curves cannot answer."""
    findings, checked, not_checked = [], [], []
    for name, check in CHECKS.items():
        try:
            found = [Finding(name, int(each.first), int(each.last), *each[2:]) for each in check(curves)]
        except CannotCheckError as reason:
            not_checked.append(NotChecked(name, str(reason)))
            continue
        findings += found
        if not found:
            checked.append(name)
    return findings, checked, not_checked
