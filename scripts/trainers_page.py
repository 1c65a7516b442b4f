"""Audit every loss of the installed trainers and rewrite the tables of docs/evidence/trainers.md.

Given a regular expression, it audits only the rows that match it as they stand, and those that are new.
"""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from rl4llm.audit import AuditReport, audit
from rl4llm.audit.report import AuditRow
from rl4llm.audit.sentences import all_table, findings
from rl4llm.plumbing.disk import write_text
from rl4llm.trainers import all_settings
from rl4llm.trainers.config_values import show

PAGE = Path(__file__).parents[1] / "docs" / "evidence" / "trainers.md"
MARK = "<!-- Everything below is written by scripts/trainers_page.py. -->"

#: A heading, the trainer, its class, and the options worth a row besides those that `--all` lists.
SECTIONS = [
    (
        "TRL GRPOTrainer",
        "trl",
        "GRPOTrainer",
        [
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
            {"scale_rewards": "batch"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            {"beta": 0.1},
            {"beta": 0.1, "use_bias_correction_kl": False},
            {"entropy_coef": 0.1},
            {"use_vllm": True},
        ],
    ),
    ("TRL RLOOTrainer", "trl", "RLOOTrainer", [{"beta": 0}, {"beta": 0, "normalize_advantages": True}]),
    ("TRL DPOTrainer", "trl", "DPOTrainer", []),
    (
        "verl",
        "verl",
        None,
        [
            {"adv_estimator": "grpo", "norm_adv_by_std_in_grpo": False},
            {"adv_estimator": "gae", "lam": 0.95},
            {"adv_estimator": "rloo", "use_kl_in_reward": True},
            {"adv_estimator": "grpo", "rollout_is": "token"},
            {"adv_estimator": "grpo", "rollout_rs": "token_k1", "rollout_rs_threshold": "0.8_1.25"},
            {"adv_estimator": "grpo", "loss_agg_mode": "seq-mean-token-sum-norm"},
            {"adv_estimator": "grpo", "bypass_mode": True, "loss_mode": "gspo"},
            {
                "adv_estimator": "grpo",
                "bypass_mode": True,
                "loss_type": "reinforce",
                "rollout_is": "sequence",
            },
        ],
    ),
    (
        "OpenRLHF",
        "openrlhf",
        None,
        [
            {"algo.advantage.lambd": 0.95, "algo.kl.init_coef": 0},
            {"algo.advantage.gamma": 0.9, "algo.kl.init_coef": 0},
            {"algo.advantage.estimator": "rloo", "algo.kl.init_coef": 0, "is_correction_level": "token"},
            {"algo.advantage.estimator": "rloo", "algo.kl.use_loss": True, "algo.kl.unbiased_gradient": True},
        ],
    ),
]


def choices(name: str, trainer: str | None, more: list[dict]) -> list[dict]:
    return [*all_settings(name, settings={}, trainer=trainer), *more]


def label(settings: dict) -> str:
    return " ".join(f"`{name}={show(name, value)}`" for name, value in settings.items()) or "defaults"


def row(settings: dict, report: AuditReport) -> str:
    _, computes, kl, *_ = all_table([AuditRow(settings, report).to_dict()]).rows[0]
    if report.identity.matches:
        computes = computes.replace(report.identity.matches[0], f"`{report.identity.matches[0]}`", 1)
    else:
        computes += "".join(re.findall(r" away( in .*)", report.identity.summary))
    cosines = [f"{bias.cosine:.3f}" for bias in report.consequences.bias if bias.exact and bias.cosine]
    found = [c["id"] if c["status"] == "warn" else f"**{c['id']}**" for c in findings(report.to_dict())]
    found += ["not wholly covered"] * bool(report.not_covered)
    computes = computes.replace("|", "\\|")
    cells = label(settings), computes, kl, ", ".join(cosines) if len(cosines) == 2 else "", ", ".join(found)
    return f"| {' | '.join(cells)} |"


def written(text: str, heading: str, name: str) -> dict[str, str]:
    """The page's rows for the installed release, by their labels."""
    table = text.partition(f"### {heading} {metadata.version(name)}\n")[2].partition("###")[0]
    return {line.split(" | ")[0].removeprefix("| "): line for line in table.strip().splitlines()[2:]}


def section(text: str, again: str, heading: str, name: str, trainer: str | None, more: list) -> Iterator[str]:
    yield f"\n### {heading} {metadata.version(name)}\n"
    yield "| Options | Computes | KL followed | Cosine | Findings |\n|---|---|---|---|---|"
    before = written(text, heading, name)
    for settings in choices(name, trainer, more):
        line = before.get(label(settings))
        if line is None or re.search(again, f"{heading} {line}"):
            line = row(settings, audit(name, settings=settings, trainer=trainer))
            print(heading, line, flush=True)
        yield line


def main(again: str = "") -> None:
    text = PAGE.read_text(encoding="utf-8")
    lines = [line for arguments in SECTIONS for line in section(text, again, *arguments)]
    write_text(PAGE, "\n".join([text.partition(MARK)[0] + MARK, *lines, ""]))


if __name__ == "__main__":
    main(*sys.argv[1:])
