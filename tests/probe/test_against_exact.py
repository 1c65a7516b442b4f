"""A table model inside the real trainers, where the exact engine knows what the probe should find."""

import numpy as np
import pytest

import rl4llm

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402

from rl4llm.probe import ProbeCallback  # noqa: E402
from rl4llm.trainers.table_model import table_model, table_tokenizer  # noqa: E402

GROUPS, GROUP_SIZE = 1000, 4
VOCAB, LENGTH, TARGETS = 4, 3, [0, 1]
EOS = VOCAB - 1


def reward(completion_ids, target, **_):
    contents = [[token for token in ids if token != EOS] for ids in completion_ids]
    return [float(bool(c) and sum(c) % EOS == t) for c, t in zip(contents, target, strict=True)]


def probe_one_step(task, folder, kind, **settings):
    moves, states = task.language.next_state[0], task.language.n_states
    starts = [prompt * states for prompt in range(task.n_prompts)]
    next_state = np.concatenate([np.where(moves < 0, -1, moves + start) for start in starts])
    rows = [{"prompt": f"<p{prompt}>", "target": target} for prompt, target in enumerate(TARGETS)]
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(folder),
        max_steps=1,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUPS * GROUP_SIZE // 5,
        gradient_accumulation_steps=5,
        max_completion_length=LENGTH,
        beta=0.0,
        bf16=False,
        use_cpu=True,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=table_model(task.ref_logits.reshape(-1, VOCAB), next_state, starts),
        args=config,
        processing_class=table_tokenizer(VOCAB, task.n_prompts, eos=EOS, pad=EOS),
        train_dataset=Dataset.from_list(rows * (GROUPS // len(rows))),
        reward_funcs=reward,
    )
    probe = ProbeCallback(trainer)
    trainer.add_callback(probe)
    trainer.train()
    return probe.measurements[0]


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        pytest.param("grpo", "GRPO", {"loss_type": "grpo"}, marks=pytest.mark.slow),
        pytest.param(
            "dr-grpo", "GRPO", {"loss_type": "dr_grpo", "scale_rewards": "none"}, marks=pytest.mark.slow
        ),
        ("rloo", "RLOO", {}),
        ("dapo", "GRPO", {}),
    ],
)
def test_probe_agrees_with_the_exact_engine(tmp_path, name, kind, settings):
    task = rl4llm.make_task("eos", vocab=VOCAB, length=LENGTH, targets=TARGETS)
    exact = rl4llm.moments(task, rl4llm.estimator(name), group_size=GROUP_SIZE)
    # A group's prompt is drawn too, and the prompts' tables share no entry.
    squared_means = (exact.mean**2).sum((1, 2))
    squared_mean = squared_means.sum() / task.n_prompts**2
    variance = (exact.variance + squared_means).mean() - squared_mean
    m = probe_one_step(task, tmp_path, kind, **settings)
    assert m.groups == GROUPS
    assert abs(m.grad_variance - variance) < 3 * m.grad_variance_stderr < 0.2 * variance
    assert abs(m.grad_squared_mean - squared_mean) < 3 * m.grad_squared_mean_stderr < 0.5 * squared_mean
    within = exact.variance.mean()
    # Dividing by the group's spread ties its halves together, which moves about 20% of ‖μ(x)‖² within.
    slack = 0.25 * squared_means.mean() if name not in ("rloo", "dr-grpo") else 0
    error = 3 * m.grad_variance_within_stderr
    assert -error < m.grad_variance_within - within < error + slack < within
