"""The probe in a hand-written loop."""

import gc
import random

import numpy as np
import pytest

from rl4llm.probe.log import read_probe_log

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from rl4llm.probe import Probe  # noqa: E402

REWARDS = [[0, 1], [1, 1], [1, 0], [0.5, float("nan")]]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(3, 1, bias=False)


def linear_losses(model):
    """Group i's gradient is row i."""
    rows = torch.tensor([[1.0, 2, 0], [0, 0, 0], [3, 1, 1], [2, 2, -1]])
    return rows, lambda i: model(rows[i]).sum()


@pytest.mark.parametrize("style", ["whole", "parts", "live graph", "loss scaling"])
def test_figures_are_those_of_the_group_gradients(model, tmp_path, style):
    rows, whole = linear_losses(model)
    group_loss = {
        "parts": lambda i: (share * whole(i) for share in (0.25, 0.75)),
        "live graph": model(rows)[:, 0].__getitem__,
    }.get(style, whole)
    scaler = torch.amp.GradScaler("cpu") if style == "loss scaling" else None
    logged = []
    m = Probe(model, tmp_path, log=logged.append, scaler=scaler).step(group_loss, REWARDS, entropy=2)
    variance = rows.var(0).sum().item()
    squared_mean = rows.mean(0).square().sum().item() - variance / 4
    assert (m.grad_variance, m.grad_squared_mean) == pytest.approx((variance, squared_mean))
    assert m.groups_needed == pytest.approx(variance / squared_mean)
    assert (m.entropy, m.no_signal_share, m.reward) == pytest.approx((2, 0.5, 4.5 / 7))
    assert logged == [m.metrics()]
    assert read_probe_log(tmp_path / "probe.jsonl").measurements == (m,)


def train(when):
    """A loop with all that a stray pass could disturb, probed before or after its backward."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    critic = nn.Linear(3, 1)
    both = nn.ModuleList([policy, critic])
    optimizer = torch.optim.Adam(both.parameters())
    probe = Probe(policy, every=2)
    for _ in range(4):
        inputs = torch.randn(4, 2, 3)

        def group_loss(i, inputs=inputs):
            noise = random.random() + np.random.rand()  # noqa: NPY002
            with torch.autocast("cpu"):
                return noise * (policy(inputs[i]) - critic(inputs[i])).float().square().mean()

        losses = torch.stack([group_loss(i) for i in range(4)])
        if when in ("before", "live graph"):
            probe.step(group_loss if when == "before" else losses.__getitem__, REWARDS)
        losses.mean().backward()
        if when == "after":
            probe.step(group_loss, REWARDS)
        optimizer.step()
        optimizer.zero_grad()
    return both.state_dict(), probe.measurements


@pytest.mark.parametrize("when", ["before", "after", "live graph"])
def test_weights_are_identical_with_and_without(when):
    (without, _), (probed, measurements) = train("never"), train(when)
    assert [m.step for m in measurements if m.grad_variance > 0] == [1, 2, 4]
    assert all(torch.equal(without[name], probed[name]) for name in without)


@pytest.mark.parametrize("groups", [2, 12])
def test_two_gradient_sized_buffers_whatever_the_batch(groups):
    model = nn.Linear(37, 41, bias=False)
    counts = []

    def group_loss(i):
        for _ in range(2):
            yield model(torch.randn(37)).sum()
            if i in (1, groups - 1):
                held = [t for t in gc.get_objects() if type(t) is torch.Tensor]
                held = [t for t in [*held, model.weight.grad] if t.numel() >= 37 * 41]
                counts.append(len({t.data_ptr() for t in held if t.shape[-2:] == (41, 37)}))

    assert Probe(model).step(group_loss, torch.rand(groups, 2)).grad_variance > 0
    assert set(counts) == {2}


@pytest.mark.parametrize(
    ("group_loss", "rewards", "cause"),
    [
        (lambda i: 1 / 0, REWARDS, "ZeroDivisionError"),
        (lambda i: 1.0, REWARDS, "a tensor of one number"),
        (lambda i: torch.ones(2, requires_grad=True), REWARDS, "a tensor of one number"),
        (lambda i: torch.tensor(1.0), REWARDS, "without detach"),
        (None, [0, 1, 1, 0], "shape (groups, responses)"),
    ],
)
def test_a_mistake_is_said_once_and_never_raised(model, notices, group_loss, rewards, cause):
    probe = Probe(model, every=1)
    assert [probe.step(group_loss, rewards) for _ in range(3)] == [None] * 3
    (notice,) = notices()
    assert cause in notice


def test_an_overflow_costs_only_its_own_step(model, notices):
    _, group_loss = linear_losses(model)
    probe = Probe(model, every=1)
    for factor in (torch.inf, torch.nan, 1):
        probe.step(lambda i, factor=factor: group_loss(i) * (factor if i == 0 else 1), REWARDS)
    assert [m.grad_variance is None for m in probe.measurements] == [True, True, False]
    assert len(notices()) == 1


def test_an_unwritable_folder_costs_only_the_file(model, notices, tmp_path):
    (tmp_path / "file").touch()
    probe = Probe(model, tmp_path / "file" / "run", every=1)
    assert all(probe.step(linear_losses(model)[1], REWARDS).grad_variance for _ in range(2))
    (notice,) = notices()
    assert "cannot write" in notice


def test_rows_with_one_id_are_one_group(model):
    _, whole = linear_losses(model)
    halves = torch.tensor(REWARDS).view(8, 1)
    parted = Probe(model).step(lambda i: whole(i // 2) / 2, halves, group_ids=torch.arange(8) // 2)
    assert parted.metrics() == pytest.approx(Probe(model).step(whole, REWARDS).metrics())


@pytest.mark.parametrize("size", [4, 7])
def test_the_split_finds_the_variance_between_prompts(size):
    """Two bandits with their own logits, under RLOO: a prompt's mean gradient is p(1 − p)."""
    torch.manual_seed(0)
    chances, prompts = torch.tensor([0.5, 0.2]), torch.randint(2, (1500,))
    model = nn.Embedding.from_pretrained(chances.logit()[:, None], freeze=False)
    rewards = torch.bernoulli(chances[prompts, None].expand(-1, size))
    advantages = (rewards - rewards.mean(1, keepdim=True)) * size / (size - 1)

    def group_loss(i, advantages):
        logit = model(prompts[i])
        return -(advantages * (rewards[i] * logit - nn.functional.softplus(logit))).mean()

    m = Probe(model).step(group_loss, rewards, advantages=advantages)
    between = ((chances * (1 - chances)) ** 2).sum().item() / 4
    assert abs(m.grad_variance_between - between) < 3 * m.grad_variance_between_stderr < 0.4 * between
    assert m.grad_variance_between + m.grad_variance_within == pytest.approx(m.grad_variance)
    assert Probe(model).step(group_loss, rewards[:9], advantages=rewards[:9]).grad_variance_between is None
