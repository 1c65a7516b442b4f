"""A program written against the first release. It prints, as JSON, all that it learns from the library.

`printed.json` is what it printed under that release, commit 4b93086. Neither file is ever rewritten.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np

import rl4llm
from rl4llm import experiments, kl_penalties, lab, metrics, variants
from rl4llm.audit import audit
from rl4llm.cli.main import run
from rl4llm.files.runs import load_training, save_training
from rl4llm.sweep import run_sweep

MODULES = (
    *("", ".metrics", ".kl_penalties", ".toy_language", ".variants", ".methods", ".files.runs", ".lab"),
    *(".audit", ".audit.testing", ".probe", ".sweep", ".experiments", ".errors"),
)
COMMANDS = ("compare", "list", "fixed-point", "train", "lab", "audit", "plot", "experiment", "sweep")
SMALL = ["--vocab", "3", "--length", "2", "--targets", "0,1"]


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert run(list(arguments)) == 0, arguments
    return out.getvalue()


def parameters(function):
    """Each one's place if it can be given by position, and otherwise None."""
    named = [
        each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD
    ]
    return {each.name: None if each.kind == each.KEYWORD_ONLY else at for at, each in enumerate(named)}


def names():
    modules = {name: importlib.import_module(f"rl4llm{name}") for name in MODULES}
    return {
        f"rl4llm{prefix}.{name}": parameters(each)
        if inspect.isfunction(each := getattr(module, name))
        else {}
        for prefix, module in modules.items()
        for name in module.__all__
    }


def flags():
    return {name: dict.fromkeys(re.findall(r"--[a-z][a-z-]+", command(name, "--help"))) for name in COMMANDS}


@rl4llm.symmetric
def sharpened(rewards, lengths, power=2):
    return (rewards - rewards.mean()) ** power / lengths


def loss(logprobs, mask, advantages, total_tokens):
    return -(advantages[:, None] * logprobs * mask).sum() / total_tokens


def picked(row, *keys):
    return {key: getattr(row, key) for key in keys}


def calls():
    task = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1], seed=2)
    best, own = rl4llm.optimal_policy(task, 1.0), rl4llm.estimator("gae", lam=0.5, kl="k3-loss", beta=0.1)
    compared = rl4llm.compare(
        ["grpo(eps=0)", own, sharpened], task, group_size=4, at=best, settings={"power": 3}
    )
    stale = rl4llm.stale_policies(task, best, updates=3, temperature=0.8, top_k=2)
    moments = rl4llm.moments(task, "cispo", group_size=3, at=stale, route="exact")
    rested = rl4llm.fixed_point("grpo", task, kl="k3-loss", beta=0.5, group_size=4)
    trained = load_training(save_training(rl4llm.train(["rloo", "ppo"], task, steps=20, seeds=2), "run"))
    machine = rl4llm.finite_state_task(lambda x, t, state, token: (token, token == state), vocab=2, length=5)
    custom = rl4llm.custom_task(lambda x, y: sum(y) == 2, vocab=2, length=3).shifted(1, 2)
    swept = run_sweep(
        {"estimators": ["rloo", "grpo"], "vocab": 3, "length": 2, "targets": [0, 1]}, "sweep", workers=1
    )
    report = audit(loss, accumulate="sum")
    return {
        "compare": [
            picked(row, "estimator", "prompt", "scale", "cosine", "useful_snr", "route")
            for row in compared.rows
        ],
        "moments": [
            moments.mean.sum(1).tolist(),
            moments.variance.tolist(),
            moments.exact,
            own.name,
            own.beta,
        ],
        "by_position": rl4llm.by_position(task, "rloo", group_size=2).follow.tolist(),
        "fixed_point": picked(rested.row("grpo"), "reward", "kl_to_ref", "kl_to_optimal", "converged"),
        "train": {each.method: each.final("reward") for each in trained.runs},
        "tasks": [
            metrics.expected_reward(each, None).tolist()
            for each in (machine, custom, variants.loglinear_task(task), variants.shared_policy_task())
        ],
        "metrics": [metrics.kl_to_ref(task, best).tolist(), metrics.pass_at_k(task, best, 4).tolist()],
        "gradients": [
            np.abs(rl4llm.true_gradient(task, best, beta=0.2)).sum(),
            rl4llm.prefix_values(task, best).sum(),
        ],
        "optimum": [
            rl4llm.optimal_logprobs(task, 0.5).log_z.tolist(),
            rl4llm.best_of_n_logprobs(task, 3, best).max(),
        ],
        "penalty": kl_penalties.penalty(task, "k3-loss", best).follows,
        "lab": lab.run_lab([0], steps=20, seed=1).runs[0].final_reward,
        "sweep": [swept.cells, swept.complete, [row["useful_snr"] for row in swept.rows]],
        "experiments": dict.fromkeys(experiments.NAMES),
        "audit": [report.identity.matches[0], report.counts["fail"], dict.fromkeys(report.to_dict())],
        "checks": dict.fromkeys(each["id"] for each in report.to_dict()["checks"]),
    }


def outputs():
    commands = {
        "compare": [
            "rloo",
            "dapo",
            "--staleness",
            "2",
            "--by-position",
            "--groups-per-batch",
            "2",
            "--out",
            "out",
        ],
        "fixed-point": ["rloo", "--kl", "k2-loss", "--beta", "0.3", "--group-size", "2"],
        "train": ["grpo", "dpo", "--steps", "10", "--seeds", "2", "--records", "2"],
    }
    found = {name: json.loads(command(name, *rest, *SMALL, "--json")) for name, rest in commands.items()}
    listed = json.loads(command("list", "--json"))["rows"]
    return found | {
        "list": {f"{row['kind']} {row['name']}": row.get("options") for row in listed},
        "files": dict.fromkeys(path.name for path in Path("out").iterdir()),
    }


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags(), "calls": calls(), "outputs": outputs()}))
