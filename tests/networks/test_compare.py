"""`compare` on a model, against sums over every group of gradients that autograd gave one at a time."""

import copy
import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import rl4llm  # noqa: E402
from rl4llm.networks import model_policy  # noqa: E402
from rl4llm.probe import Probe  # noqa: E402
from tests.networks.tiny import END, PROMPTS, TOKENS, reward, slow_scores, tiny_model, tiny_task  # noqa: E402

SIZE = 2


def rewards_of(task):
    allowed = [*TOKENS, END]
    responses = [[allowed[token] for token in row if token >= 0] for row in task.responses()]
    return np.array([[reward(x, ids) for ids in responses] for x in range(len(PROMPTS))])


def brute_force(task, scores, chances, truth, weigh):
    """The figures of each prompt and of all. `weigh(x, group)` gives each member's token weights."""
    means, variances = [], []
    for x in range(len(PROMPTS)):
        groups = list(map(list, itertools.product(range(chances.shape[1]), repeat=SIZE)))
        each = np.array([(weigh(x, g)[..., None] * scores[x, g]).sum((0, 1)) / SIZE for g in groups])
        mass = chances[x, groups].prod(1)
        means.append(mass @ each)
        variances.append(mass @ ((each - means[-1]) ** 2).sum(1))
    share = task.prompt_weights
    overall = share @ np.array(means)
    triples = zip([*means, overall], [*variances, share**2 @ variances], [*truth, share @ truth], strict=True)
    return [
        {
            "scale": mean @ g / (g @ g),
            "cosine": mean @ g / np.linalg.norm(g) / np.linalg.norm(mean),
            "variance": variance,
            "snr": mean @ mean / variance,
            "transfer": overall @ g,
        }
        for mean, variance, g in triples
    ]


def assert_rows(rows, expected):
    for row, figures in zip(rows, expected, strict=True):
        assert row.exact
        assert {name: getattr(row, name) for name in figures} == pytest.approx(figures, rel=1e-6, abs=1e-12)


def by_token(rewards, logprobs):
    return (rewards - rewards.mean())[:, None] * np.exp(logprobs)


def torch_loss(logprobs, mask, rewards):
    return -((rewards - 0.25)[:, None] * logprobs * mask).sum(1).mean()


@pytest.fixture(scope="module", params=["gpt2", "llama", "neox"])
def measured(request):
    model = tiny_model(request.param)
    task = tiny_task(model)
    return model, task, *slow_scores(model, task)


def test_weights_per_response_and_per_token(measured):
    _, task, logprobs, scores = measured
    r, chances, whole = rewards_of(task), np.exp(logprobs.sum(-1)), scores.sum(2)
    truth, lengths = np.einsum("xy,xyp->xp", chances * r, whole), (task.responses() >= 0).sum(1)
    energy = chances * (whole**2).sum(-1)
    best = (energy * r).sum(1) / energy.sum(1)

    def centred(x, g):
        return (r[x, g] - r[x, g].mean())[:, None]

    formulas = {
        "rloo": lambda x, g: 2 * centred(x, g),
        "grpo": lambda x, g: centred(x, g) / (r[x, g].std(ddof=1) + 1e-4) / lengths[g, None],
        "dapo(groups_per_batch=1)": lambda x, g: (
            centred(x, g) / (r[x, g].std(ddof=1) + 1e-4) / lengths[g].mean()
        ),
        "parameter-optimal-baseline": lambda x, g: r[x, g, None] - best[x],
        by_token: lambda x, g: by_token(r[x, g], logprobs[x, g]),
        torch_loss: lambda x, g: r[x, g, None] - 0.25,
    }
    for estimator, weigh in formulas.items():
        rows = rl4llm.compare(estimator, task, group_size=SIZE).rows
        assert_rows(rows, brute_force(task, scores, chances, truth, weigh))


def test_stale_samples_with_a_kl_term_and_a_held_out_prompt(measured):
    model, task, old, _ = measured
    moved, r = copy.deepcopy(model).eval(), rewards_of(task)
    adam = torch.optim.Adam(moved.parameters(), 1e-3, maximize=True)
    for _ in range(2):
        logprobs, scores = slow_scores(moved, task)
        gradient = torch.tensor((np.exp(logprobs[0].sum(-1)) * r[0]) @ scores[0].sum(1))
        for each, part in zip(
            moved.parameters(), gradient.split([p.numel() for p in moved.parameters()]), strict=True
        ):
            each.grad = part.view_as(each)
        adam.step()
    logprobs, scores = slow_scores(moved, task)
    gap = logprobs - old
    truth = np.einsum("xy,xyp->xp", np.exp(logprobs.sum(-1)) * (r - 0.3 * gap.sum(-1)), scores.sum(2))

    def weigh(x, g):
        return r[x, g, None] * np.exp(gap[x, g]) - 0.3 * gap[x, g]

    task = tiny_task(model, learning_rate=1e-3).holding_out(1)
    rows = rl4llm.compare(
        "reinforce(ratio=token)", task, group_size=SIZE, staleness=2, kl="k2-loss", beta=0.3
    ).rows
    for row, figures in zip(rows, brute_force(task, scores, np.exp(old.sum(-1)), truth, weigh), strict=True):
        # Adam divides by the gradient's size, which magnifies the rounding of gradients that should be 0.
        assert {name: getattr(row, name) for name in figures} == pytest.approx(figures, rel=1e-4)


def test_one_token_is_not_taken_for_a_table():
    model = tiny_model("gpt2")
    task = tiny_task(model, length=1)
    logprobs, scores = slow_scores(model, task)
    r, chances = rewards_of(task), np.exp(logprobs.sum(-1))
    truth = np.einsum("xy,xyp->xp", chances * r, scores.sum(2))
    rows = rl4llm.compare("reinforce", task, group_size=SIZE).rows
    assert_rows(rows, brute_force(task, scores, chances, truth, lambda x, g: r[x, g, None]))


@pytest.mark.slow
def test_the_whole_catalogue_runs_the_model_once(monkeypatch):
    calls, work = [], model_policy.logits_and_factor
    monkeypatch.setattr(model_policy, "logits_and_factor", lambda *given: calls.append(1) or work(*given))
    task = tiny_task(tiny_model("llama", torch.float32))
    found = rl4llm.compare("all", task, group_size=[4, 8])
    table = rl4llm.compare("all", rl4llm.custom_task(
        lambda x, tokens: reward(x, [[*TOKENS, END][each] for each in tokens]),
        vocab=3, length=3, prompts=2, eos=2, reference=task.ref_logits,
    ), group_size=[4, 8])  # fmt: skip
    assert calls == [1]
    for row, twin in zip(found.rows, table.rows, strict=True):
        assert (row.exact, row.precision) == (twin.exact, "float32")
        assert row.table["useful_snr"] == pytest.approx(twin.useful_snr, rel=1e-9)


def test_sampling_agrees():
    for row in rl4llm.compare("grpo", tiny_task(tiny_model("gpt2")), samples=4000).rows:
        assert abs(row.sampled["variance"] - row.variance) < 4 * row.sampled["stderr"]["variance"]


def test_the_probe_agrees_within_its_standard_error():
    model, groups, size = tiny_model("gpt2").eval(), 500, 4
    task = tiny_task(model, prompts=PROMPTS[:1])
    exact = rl4llm.compare("rloo", task, group_size=size).row("rloo")
    rows, allowed = torch.tensor(task.responses()), torch.tensor([*TOKENS, END])
    ids = torch.cat([torch.tensor(PROMPTS[0]).expand(len(rows), -1), allowed[rows]], 1)
    logits = model(input_ids=ids).logits[:, -4:-1, allowed]
    logprobs = (logits.log_softmax(-1).gather(-1, rows.clamp(min=0)[..., None])[..., 0] * (rows >= 0)).sum(1)
    drawn = torch.multinomial(logprobs.exp(), groups * size, True, generator=torch.Generator().manual_seed(0))
    drawn = drawn.view(groups, size)
    r = torch.tensor(rewards_of(task)[0])[drawn]
    advantages = (r - r.mean(1, keepdim=True)) * size / (size - 1)
    found = Probe(model).step(lambda i: -(advantages[i] * logprobs[drawn[i]]).mean(), r)
    assert abs(found.grad_variance - exact.variance) < 3 * found.grad_variance_stderr < 0.3 * exact.variance
    assert abs(found.grad_squared_mean - exact.snr * exact.variance) < 3 * found.grad_squared_mean_stderr


@pytest.mark.slow
def test_smollm2():
    task = rl4llm.model_task(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["7+8="],
        tokens=list("0123456789"),
        end="\n",
        length=2,
        reward=lambda _, ids: ids == (33, 37),
        parameters=r"layers\.(4|12|20|28)\.self_attn\.v_proj",
    )
    rows = [row for row in rl4llm.compare(["reinforce", "rloo", "grpo"], task).rows if row.prompt == 0]
    assert rows[0].pass_rate == pytest.approx(0.023674, abs=1e-6)
    assert [row.useful_snr for row in rows] == pytest.approx([0.194, 0.122, 0.125], abs=5e-4)
    assert [row.table["useful_snr"] for row in rows] == pytest.approx([0.194, 0.169, 0.175], abs=5e-4)
