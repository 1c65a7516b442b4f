"""A torch loss is an estimator, with its catalogue twin's figures and those of autograd over every group."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import POLICIES
from rl4llm.exact.figures import HEADLINE
from rl4llm.usercode.loading import load_object
from tests import oracle

torch = pytest.importorskip("torch")

TEXTBOOK = Path(__file__).parents[2] / "examples" / "losses" / "textbook.py"
# A loss with its options, its twin, and the β of the yardstick.
TWINS = [
    ("reinforce", "reinforce", 0),
    ("rloo", "rloo(kl=k1-reward)", 0.05),
    ("grpo", "grpo(kl=k3-loss)", 0.04),
    ("dr_grpo(max_length=3)", "dr-grpo", 0),
    ("dapo", "dapo", 0),
    ("gspo", "gspo", 0),
    ("cispo", "cispo", 0),
    ("ppo(bonus=0)", "dapo(ratio=clip)", 0),
]
TINY = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1])
PAIR = rl4llm.make_task("default", vocab=2, length=2, targets=[0, 1])


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


def agree(first, second, rel=1e-9):
    for one, other in zip(first, second, strict=True):
        assert one.exact
        assert other.exact
        for key in HEADLINE:
            theirs = getattr(other, key)
            assert getattr(one, key) == (theirs and pytest.approx(theirs, rel=rel)), (key, one.prompt)


@pytest.mark.parametrize("conditions", [{}, {"at": "optimal:1", "staleness": 4, "temperature": 1.3}])
@pytest.mark.parametrize(("loss", "twin", "beta"), TWINS)
def test_each_textbook_loss_has_its_twins_figures(loss, twin, beta, conditions):
    rows = rl4llm.compare([f"{TEXTBOOK}:{loss}", twin], TINY, group_size=3, beta=beta, **conditions).rows
    agree(rows[:3], rows[3:])


def test_a_declared_loss_is_exact_on_the_default_task():
    rows = rl4llm.compare([f"{TEXTBOOK}:grpo", "grpo(kl=k3-loss)"], beta=0.04, staleness=8).rows
    assert rows[0].route == "mixes"
    agree(rows[:5], rows[5:])


def test_an_entropy_bonus_inside_the_loss_counts():
    twin = rl4llm.estimator("dapo(ratio=clip)", entropy_bonus=0.3)
    own, theirs = (rl4llm.moments(TINY, each, group_size=3) for each in (f"{TEXTBOOK}:ppo(bonus=0.3)", twin))
    np.testing.assert_allclose(own.mean, theirs.mean, atol=1e-14)
    np.testing.assert_allclose(own.variance, theirs.variance, rtol=1e-10)


@pytest.mark.parametrize("options", [{"groups_per_batch": 2}, {"kl": "k1-reward"}, {"dynamic": True}])
def test_pieces_around_a_loss(options):
    task = rl4llm.make_task("eos", vocab=3, length=2, targets=[0, 1])
    rows = rl4llm.compare([f"{TEXTBOOK}:dapo", "dapo"], task, group_size=2, at="optimal:1", **options).rows
    agree(rows[:3], rows[3:])


def takes_advantages(logprobs, mask, advantages):
    return -(advantages * (logprobs * mask).sum(1)).mean()


def test_advantages_are_grpos_unless_others_are_chosen():
    for advantage, twin in ((None, "grpo(aggregation=token-sum)"), ("rloo", "rloo")):
        rows = rl4llm.compare([takes_advantages, twin], PAIR, group_size=3, advantage=advantage).rows
        agree(rows[:3], rows[3:])
    with pytest.raises(UsageError, match="one per token"):
        rl4llm.compare(takes_advantages, PAIR, advantage="gae")


def by_pad(logprobs, token_ids, rewards, pad_id):
    real = token_ids != pad_id
    return -(rewards * (logprobs * real).sum(1) / real.sum(1)).mean()


def by_pad_on_logits(logits, token_ids, rewards, pad_id):
    return by_pad(logits.log_softmax(-1).gather(-1, token_ids[..., None])[..., 0], token_ids, rewards, pad_id)


def by_eos_a_step_ahead(logits, token_ids, rewards, eos_id):
    own, ends = (
        logits[:, :-1].log_softmax(-1).gather(-1, token_ids[:, 1:, None])[..., 0],
        token_ids[:, 1:] == eos_id,
    )
    real = ends.cumsum(1) - ends.long() == 0
    return -(rewards * (own * real).sum(1) / real.sum(1)).mean()


@pytest.mark.parametrize("task", [TINY, PAIR])
@pytest.mark.parametrize("loss", [by_pad, by_pad_on_logits, by_eos_a_step_ahead])
def test_a_loss_may_find_its_own_mask(loss, task):
    rows = rl4llm.compare([loss, "reinforce(aggregation=response-mean)"], task, group_size=2).rows
    agree(rows[:3], rows[3:])


def trajectory_balance(logprobs, ref_logprobs, mask, rewards, beta=0.5):
    gap = beta * ((logprobs - ref_logprobs) * mask).sum(1) - rewards
    return ((gap - gap.mean().detach()) ** 2).mean()


def top_entropy(logprobs, old_logprobs, entropies, mask, rewards):
    keep = entropies >= torch.quantile(entropies[mask > 0].detach(), 0.6)
    objective = (logprobs - old_logprobs).exp() * (rewards - rewards.mean())[:, None] + 0.1 * entropies
    return -(objective * keep * mask).sum() / mask.sum()


def on_logits(logits, token_ids, sampler_logprobs, mask, rewards):
    every = logits.log_softmax(-1)
    own = every.gather(-1, token_ids[..., None])[..., 0]
    weight = (own - sampler_logprobs).exp().detach() * rewards[:, None]
    return -((weight * own + 0.2 * every.mean(-1)) * mask).sum(1).mean(), {"note": "metrics ride along"}


def by_order(logprobs, mask, rewards):
    return -((rewards - rewards.roll(1) * rewards[0]) * (logprobs * mask).sum(1)).mean()


class Packed(torch.nn.Module):
    def forward(self, logprobs, cu_seqlens, rewards):
        lengths = cu_seqlens.diff().long()
        return -(logprobs * (rewards / lengths).repeat_interleave(lengths)).mean()


def unpacked(logprobs, mask, rewards):
    return -(logprobs * mask * (rewards / mask.sum(1))[:, None]).sum() / mask.sum()


def by_autograd(task, loss, policies, size):
    """The mean and variance on prompt 0, from a backward pass through a table for each ordered group."""
    cases = oracle.cases_of(task)
    tables = {name: torch.tensor(getattr(policies, name).logprobs) for name in POLICIES}
    chances, mean, second = cases.chance(tables["sampler"]), 0.0, 0.0
    for group in itertools.product(torch.nonzero(cases.prompts == 0).ravel().tolist(), repeat=size):
        rows, table = list(group), tables["current"].clone().requires_grad_()
        every = table.log_softmax(-1)
        inputs = {
            "logprobs": cases.at(every),
            "old_logprobs": cases.at(tables["old"]),
            "sampler_logprobs": cases.at(tables["sampler"]),
            "ref_logprobs": cases.at(tables["reference"]),
            "entropies": -(every.exp() * every).sum(-1)[0, cases.states] * cases.mask,
            "logits": table[0, cases.states],
            "token_ids": cases.tokens,
            "mask": cases.mask,
            "rewards": cases.paid.sum(-1),
        }
        value = loss(
            **{name: each[rows] for name, each in inputs.items() if name in loss.__code__.co_varnames}
        )
        (gradient,) = torch.autograd.grad(value[0] if isinstance(value, tuple) else value, table)
        chance = chances[rows].prod()
        mean, second = mean - chance * gradient[0], second + chance * (gradient**2).sum()
    return mean.numpy(), float(second - (mean**2).sum())


@pytest.mark.parametrize("kind", ["eos", *slow("dense")])
@pytest.mark.parametrize("loss", [trajectory_balance, top_entropy, on_logits, by_order, Packed()])
def test_other_losses_agree_with_autograd_over_every_group(loss, kind):
    task = oracle.random_task(kind, 3)
    policies = oracle.random_policies(task, 3, stale=True, tempered=True)
    found = rl4llm.moments(task, rl4llm.estimator(loss, groups_per_batch=1), group_size=2, at=policies)
    mean, variance = by_autograd(task, unpacked if isinstance(loss, Packed) else loss, policies, 2)
    assert found.route == "all groups"
    np.testing.assert_allclose(found.mean[0], mean, atol=1e-13)
    assert found.variance[0] == pytest.approx(variance, rel=1e-10)


@pytest.mark.parametrize("kind", ["tied", *slow("eos", "levels", "random", "shared")])
def test_mixes_agree_with_every_group(kind, monkeypatch):
    monkeypatch.setattr("rl4llm.exact.engine._FEW_GROUPS", 0)
    task = oracle.random_task(kind, 5)
    options = {"group_size": 4 if kind == "tied" else 5, "at": oracle.random_policies(task, 5, stale=True)}

    @rl4llm.separable
    def tokenwise(rewards, lengths, logprobs, old_logprobs, tokens):
        centred = (rewards - np.average(rewards, weights=lengths))[:, None]
        return centred * np.exp(logprobs - old_logprobs) + 0.1 * tokens * rewards.max()

    for each in (rl4llm.estimator(on_logits, separable=True), tokenwise)[: 1 + (kind == "eos")]:
        mixes, every = (
            rl4llm.moments(task, each, route=route, **options) for route in ("exact", "all-groups")
        )
        assert mixes.route == "mixes"
        np.testing.assert_allclose(mixes.mean, every.mean, atol=1e-13)
        np.testing.assert_allclose(mixes.variance, every.variance, rtol=1e-10)


def rarely_tied(logprobs, mask, rewards, token_ids):
    twins = (token_ids[:, None] == token_ids).all(-1).sum(-1)
    return -(rewards / twins * (logprobs * mask).sum(1)).mean()


@pytest.mark.parametrize("loss", [trajectory_balance, top_entropy, by_order, rarely_tied])
def test_a_false_declaration_is_refuted(loss):
    with pytest.raises(UsageError, match="marked separable, but"):
        rl4llm.compare(rl4llm.estimator(loss, separable=True, groups_per_batch=1), staleness=2)


def test_an_undeclared_loss_is_sampled_around_the_exact_figures():
    row, exact = (rl4llm.compare(each, samples=2000).rows[-1] for each in (unpacked, "reinforce"))
    assert not row.exact
    assert "@rl4llm.separable" in row.why_sampled
    assert row.useful_snr == pytest.approx(exact.useful_snr, abs=4 * row.stderr["useful_snr"])


def noisy(logprobs, mask, rewards):
    noise = torch.randn_like(rewards) if bool(rewards.all()) else 0
    return -((rewards + noise) * (logprobs * mask).sum(1)).mean()


class Running:
    level = 0.0

    def __call__(self, logprobs, mask, rewards):
        self.level = 0.9 * self.level + 0.1 * rewards.mean()
        return -((rewards - self.level) * (logprobs * mask).sum(1)).mean()


@pytest.mark.parametrize("loss", [noisy, Running()])
def test_a_loss_with_dice_or_memory_is_not_called_exact(loss):
    row = rl4llm.compare(loss, PAIR, group_size=3, samples=64).rows[0]
    assert not row.exact
    assert "random numbers or keeps state" in row.why_sampled


def test_a_cast_to_float32_is_stated():
    def cast(logprobs, mask, rewards):
        return -((rewards.float() - 0.1)[:, None] * logprobs * mask.float()).sum(1).mean()

    assert rl4llm.compare(cast, PAIR, group_size=2).rows[0].precision == "float32"
    assert rl4llm.compare(unpacked, PAIR, group_size=2).rows[0].precision is None


def test_a_loss_that_learns_only_from_failed_groups_has_a_gradient():
    def unlikelihood(logprobs, mask, rewards):
        return (rewards.max() == 0) * (logprobs * mask).sum(1).mean()

    assert rl4llm.compare(unlikelihood, PAIR, group_size=2, groups_per_batch=1).rows[0].scale > 0


def test_trajectory_balance_rests_at_the_optimum():
    for row in rl4llm.fixed_point(trajectory_balance, TINY, group_size=2).rows:
        assert row.converged
        assert (row.kl, row.beta) == (None, 0.5)
        assert row.kl_to_optimal < 1e-12


@pytest.mark.parametrize(
    ("loss", "twin"),
    [
        ("grpo(beta=0.1)", "grpo(kl=k3-loss, beta=0.1)"),
        pytest.param("ppo(bonus=0.3)", "dapo(kl=none, entropy_bonus=0.3)", marks=pytest.mark.slow),
    ],
)
def test_a_loss_rests_where_its_twin_does(loss, twin):
    found = rl4llm.fixed_point([f"{TEXTBOOK}:{loss}", twin], PAIR, group_size=2)
    assert all(row.converged for row in found.rows)
    np.testing.assert_allclose(*(policy.probs for policy in found.policies.values()), atol=1e-8)


def test_a_loss_with_no_restraint_runs_to_the_boundary():
    assert rl4llm.fixed_point(unpacked, PAIR, group_size=2).rows[-1].boundary


def test_a_numpy_function_of_tokens_has_a_fixed_point():
    def to_go(token_rewards, logprobs, ref_logprobs):
        return (token_rewards - 0.5 * (logprobs - ref_logprobs))[:, ::-1].cumsum(1)[:, ::-1]

    found = rl4llm.fixed_point(to_go, PAIR, group_size=2, kl="none").policies["to_go"]
    np.testing.assert_allclose(found.probs, rl4llm.optimal_policy(PAIR, 0.5).probs, atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"epochs": 2, "lag": 1}, {"expected": True}])
def test_training_on_a_loss_is_training_on_its_twin(options):
    methods = [f"{TEXTBOOK}:ppo(bonus=0.1)", "dapo(ratio=clip, kl=none, entropy_bonus=0.1)"]
    runs = rl4llm.train(methods, PAIR, steps=8, seeds=2, group_size=3, **options).runs
    np.testing.assert_allclose(*(run.curve("reward") for run in runs), atol=1e-6)


BAD = {
    "nan": ("return (logprobs * mask).sum() / (rewards.sum() * 0)", "NaN or infinity"),
    "nan_on_ties": ("return ((rewards / rewards.std())[:, None] * logprobs).sum()", "NaN or infinity"),
    "detached": ("return (logprobs.detach() * rewards[:, None]).sum()", "has no gradient"),
    "per_token": ("return -logprobs * torch.exp(rewards)[:, None]", "reduce the loss to a scalar"),
    "broken": ("return torch.dot(logprobs, rewards)", "raised RuntimeError"),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("command", ["compare", *slow("fixed-point", "train")])
@pytest.mark.parametrize("name", [*BAD, "unknown"])
def test_a_bad_loss_gets_one_line(name, command, tmp_path, cli):
    body, message = BAD.get(name, ("return logprobs.sum()", "did you mean old_logprobs"))
    extra = ", old_lgprobs" if name == "unknown" else ""
    (tmp_path / "loss.py").write_text(
        f"import torch\n\ndef loss(logprobs, mask, rewards{extra}):\n    {body}\n"
    )
    arguments = [
        command,
        f"{tmp_path / 'loss.py'}:loss",
        "--vocab",
        "2",
        "--length",
        "2",
        "--group-size",
        "2",
    ]
    outcome = cli(*arguments, "--targets", "0,1")
    assert outcome.status == 2
    (line,) = outcome.err.splitlines()
    assert message in line


@pytest.mark.parametrize("source", ["import torch\n", ""])
def test_without_torch_the_install_command_is_given(source, tmp_path, monkeypatch):
    (tmp_path / "loss.py").write_text(source + "def loss(logprobs, advantages):\n    return logprobs.sum()\n")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="pip install torch"):
        rl4llm.estimator(f"{tmp_path / 'loss.py'}:loss")


class Clipped(torch.nn.Module):
    def __init__(self, clip=0.2):
        super().__init__()
        self.clip = clip

    def forward(self, log_probs, old_log_probs, advantages, action_mask):
        ratio = (log_probs - old_log_probs).exp()
        objective = torch.min(ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages)
        return -(objective * action_mask).sum() / action_mask.sum()


def in_a_dict(batch):
    (-(batch["advantages"][:, None] * batch["logps"] * batch["completion_mask"]).sum(1).mean()).backward()


@pytest.mark.parametrize(
    ("loss", "options", "twin"),
    [
        (Clipped, {"clip": 0.05}, "dapo(ratio=clip(low=0.05, high=0.05))"),
        (in_a_dict, {"advantage": "rloo"}, "rloo"),
    ],
)
def test_a_loss_may_have_any_shape_that_the_audit_takes(loss, options, twin):
    task = rl4llm.make_task("eos", vocab=3, length=2, targets=[1])
    rows = rl4llm.compare([rl4llm.estimator(loss, **options), twin], task, group_size=2, staleness=4).rows
    agree(rows[:2], rows[2:])


def test_options_that_a_loss_owns_are_refused():
    with pytest.raises(UsageError, match="--ratio has no effect"):
        rl4llm.compare(unpacked, ratio="clip")
    with pytest.raises(UsageError, match="--advantage has no effect"):
        rl4llm.compare(["rloo", unpacked], advantage="rloo")


def test_the_command_gives_pythons_rows(cli):
    shown = cli("compare", f"{TEXTBOOK}:gspo", "--staleness", "2", "--group-size", "2", "--json").json
    row = rl4llm.compare(load_object(f"{TEXTBOOK}:gspo"), staleness=2, group_size=2).rows[-1]
    assert shown["rows"][-1]["useful_snr"] == row.useful_snr


@pytest.mark.parametrize(
    ("trainer", "twin"),
    [
        (
            "trl(loss_type=dapo, mask_truncated_completions=true, groups_per_batch=1)",
            "dapo(ratio=clip, mask_truncated=true, groups_per_batch=1)",
        ),
        ("trl(loss_type=dapo)", "dapo(ratio=clip)"),
        pytest.param("trl(loss_type=grpo)", "grpo", marks=pytest.mark.slow),
        pytest.param(
            "verl(adv_estimator=grpo, loss_agg_mode=seq-mean-token-mean)",
            "grpo(eps=1e-6, ratio=dual-clip)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_trainer_is_an_estimator(trainer, twin):
    pytest.importorskip(trainer.partition("(")[0])
    task = rl4llm.make_task("eos", vocab=3, length=2, targets=[1])
    rows = rl4llm.compare([trainer, twin], task, group_size=2, staleness=6).rows
    assert rows[0].precision == "float32"
    agree(rows[:2], rows[2:], rel=1e-4)
