"""`draw_pool` on tiny models: what rewards get, what is kept, and what is refused."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import rl4llm  # noqa: E402
from rl4llm import draw_pool  # noqa: E402
from rl4llm.networks.free_text import FreeText  # noqa: E402
from rl4llm.planning import load_pool  # noqa: E402
from tests.networks.tiny import tiny_model, tiny_tokenizer  # noqa: E402
from tests.planning import listed  # noqa: E402
from tests.planning.listed import PROMPTS, correct, ended  # noqa: E402

MODEL = listed.model()


def draw(prompts=PROMPTS[:4], rewards=(correct, ended), model=MODEL, **options):
    return draw_pool(model, prompts, rewards, **{"rollouts": 4, "max_tokens": 3} | options)


def ids_of(pool):
    return [[each.ids for each in group] for group in pool.responses]


def assert_same(pool, other):
    assert ids_of(pool) == ids_of(other)
    assert pool.grams == pytest.approx(other.grams, rel=1e-4, abs=1e-4)
    np.testing.assert_equal(pool.rewards, other.rewards)


def test_a_drawn_pool_gives_the_truth():
    prompts = [PROMPTS[at] for at in np.random.default_rng(0).integers(len(PROMPTS), size=160)]
    pool = draw(prompts, rollouts=8, geometry="plain")
    row = rl4llm.plan("grpo", pool, group_size=4).rows[0]
    for key, exact in listed.truth("grpo", (correct, ended), 4).items():
        found = listed.intervals(row)[key]
        assert 2 * found.low - found.value <= exact <= 2 * found.high - found.value
    scores = listed.listing()[1][PROMPTS.index(prompts[0])]
    own = scores[[listed.RESPONSES.index(tuple(each)) for each in ids_of(pool)[0]]]
    assert pool.grams[0] == pytest.approx(own @ own.T, rel=1e-4, abs=1e-5)


def test_rewards_get_what_trl_gives_them():
    seen = {}

    def spy(prompts, completions, **rest):
        seen.update(prompts=prompts, completions=completions, **rest)
        rest["log_metric"]("name", 1.0)
        return [None, *torch.ones(3)]

    async def length(completion_ids):
        await asyncio.sleep(0)
        return np.array(list(map(len, completion_ids)))

    tokenizer, rows = tiny_tokenizer(), [{"prompt": "1+1=", "answer": 2, "completion": "withheld"}]
    pool = draw(
        rows, [spy, length], tiny_model("llama"), tokenizer=tokenizer, system_prompt="A", stop=["1", "23"]
    )
    assert seen["prompts"][0] == [{"role": "system", "content": "A"}, {"role": "user", "content": "1+1="}]
    texts = tokenizer.batch_decode(seen["completion_ids"], skip_special_tokens=True)
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in texts]
    assert seen["answer"] == [2] * 4
    assert "completion" not in seen
    assert seen["trainer_state"].global_step == 0
    np.testing.assert_equal(pool.rewards, {"spy": [[np.nan, 1, 1, 1]], "length reward": pool.lengths})


def test_stop_texts_end_a_response():
    source = FreeText(
        tiny_model("llama"), [("1", "")], max_tokens=9, stop=["23", 7], tokenizer=tiny_tokenizer()
    )
    spelled = source.speller.pieces
    assert [source.ended(spelled(text)) for text in ("423", "432", "6", "4<e>")] == [True, False, True, True]
    assert source.response_of("42345", "") == tuple(spelled("423"))
    assert source.response_of("45", "") == (*spelled("45"), 0)


def test_every_shape_of_dataset_gives_one_pool():
    import datasets
    import pandas

    def reward(completion_ids, target):
        return [float(want in ids) for ids, want in zip(completion_ids, target, strict=True)]

    columns = {"prompt": PROMPTS[:3], "target": [1, 2, 3]}
    table = datasets.Dataset.from_dict(columns)
    first = draw(columns, reward, geometry="plain")
    for shape in (table, table.to_list(), iter(table), pandas.DataFrame(columns)):
        assert_same(draw(shape, reward, geometry="plain"), first)
    assert ids_of(draw(torch.tensor(PROMPTS[:3]), ended, geometry="plain")) == ids_of(first)


def test_a_pool_is_resumed_and_extended(tmp_path, monkeypatch):
    whole = draw(PROMPTS[:6], rollouts=6, geometry=(first := draw(out=tmp_path)))
    assert_same(load_pool(tmp_path), first)
    sampled, sample = [], FreeText.sample
    monkeypatch.setattr(FreeText, "sample", lambda self, asked: sampled.extend(asked) or sample(self, asked))
    assert_same(draw(PROMPTS[:6], rollouts=6, out=tmp_path), whole)
    assert len(sampled) == 6 * 6 - 4 * 4
    changed = draw(PROMPTS[:5], {"correct": ended}, rollouts=6, out=tmp_path)
    assert len(sampled) == 20
    assert len(load_pool(tmp_path)) == 5
    np.testing.assert_equal(changed.rewards["correct"], whole.rewards["ended"][:5])
    for options, message in (
        ({"temperature": 0.5}, "differ in temperature"),
        ({"seed": 1}, "has the seed 0"),
    ):
        with pytest.raises(rl4llm.Rl4llmError, match=message):
            draw(out=tmp_path, **options)
    with pytest.raises(rl4llm.Rl4llmError, match="differ in the model's weights"):
        draw(model=listed.model(1), out=tmp_path)


def test_pools_merge(tmp_path):
    first = draw()
    assert_same(first.merge(draw(PROMPTS[2:6], geometry=first)), draw(PROMPTS[:6], geometry=first))
    first.merge(first, draw(seed=1)).save(tmp_path)
    assert (len(load_pool(tmp_path)), load_pool(tmp_path).rollouts) == (4, 8)
    for other, message in (
        (draw(PROMPTS[4:8]), "geometry= the first"),
        (draw(max_tokens=2), "differ in max_tokens"),
        (draw(rewards=correct), "different rewards"),
    ):
        with pytest.raises(rl4llm.Rl4llmError, match=message):
            first.merge(other)
    with pytest.raises(rl4llm.Rl4llmError, match="holds another pool"):
        first.save(tmp_path)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: [0, float("nan"), 0, 0], "returned NaN for the completion"),
        (lambda: [0, 1], "returned 2 values for 4 completions"),
        (lambda: 1.0, "returned 1.0 for 4 completions"),
        (lambda: ["yes"] * 4, "returned 'yes'"),
    ],
)
def test_a_failing_reward_names_its_prompt_and_the_pool_is_kept(tmp_path, bad, message):
    def reward(prompts, **rest):
        return bad() if prompts[0] == PROMPTS[2] else correct(prompts, **rest)

    with pytest.raises(
        rl4llm.Rl4llmError, match=rf"reward {message}.* on prompt 3, \[1, 3\].*2 of 4"
    ) as caught:
        draw(rewards=reward, out=tmp_path, geometry="plain")
    assert_same(caught.value.pool, load_pool(tmp_path))
    assert_same(
        draw(rewards=correct, out=tmp_path, geometry="plain"), draw(rewards=correct, geometry="plain")
    )


def test_rollouts_from_elsewhere():
    own = draw()
    outputs = [
        SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids) for ids in group]) for group in ids_of(own)
    ]
    assert_same(draw(generated=outputs), own)
    assert_same(draw({"prompt": PROMPTS[:4], "ids": ids_of(own)}, generated="ids"), own)
    foreign = draw(PROMPTS * 2, generated=[[[1, 1, 0], [1, 0], [1, 1, 1], [1, 2, 1]]] * 24, geometry="plain")
    assert "do not look like this model's own" in str(rl4llm.plan("rloo", foreign))
    with pytest.raises(rl4llm.Rl4llmError, match="neither ended nor reached"):
        draw(generated=[[[1]] * 4] * 4)


def test_a_lattice_spreads_a_group_over_the_distribution():
    pool, chances = draw(PROMPTS[:1], rollouts=80, group_size=40, draw="lattice"), listed.listing()[0][0]
    places = np.array([listed.RESPONSES.index(tuple(each)) for each in ids_of(pool)[0]])
    for group in places.reshape(2, 40):
        assert np.abs(np.bincount(group, minlength=len(chances)) - 40 * chances).max() < 1


def test_an_optimizers_state_gives_the_geometry():
    model = listed.model()
    adam = torch.optim.Adam(model.parameters(), lr=0.0, betas=(0.9, 0.0))
    for each in model.parameters():
        each.grad = torch.full_like(each, 4.0)
    adam.step()
    model.get_input_embeddings().weight.requires_grad_(False)
    found, plain = draw(model=model, optimizer=adam), draw(model=model, geometry="plain")
    assert found.grams == pytest.approx(plain.grams / 4, rel=3e-3, abs=1e-5)


def test_shorter_limits_are_scored_only_on_request():
    pool = draw(shorter=1)
    np.testing.assert_equal(pool.shorter[1]["ended"], 0.5 * (pool.lengths == 1))
    assert not draw().shorter


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rollouts": 1}, "--rollouts must be"),
        ({"geometry": "adamw"}, "did you mean adam"),
        ({"prompts": "What is 7 + 8?"}, "there is no file"),
        ({"prompts": {"train": []}}, "give one split"),
        ({"prompts": [{"question": [1]}]}, 'prompt 1 has no "prompt"'),
        ({"prompts": [[1], []]}, "prompt 2: a prompt is empty"),
        ({"prompts": [[9]]}, "no token 9"),
        ({"prompts": ["text"]}, "pass tokenizer="),
        ({"rewards": lambda completions, answer: []}, "takes 'answer', and the prompts have no other column"),
        ({"rewards": MODEL}, "is a model"),
        ({"rewards": []}, "no reward"),
        ({"draw": "lattice", "group_size": 3}, "a multiple of 3"),
        ({"model": tiny_model("gpt2"), "max_tokens": 2000}, "context of 1,024"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(rl4llm.Rl4llmError, match=message):
        draw(**options)


def test_a_damaged_pool_is_named(tmp_path):
    draw(out=tmp_path)
    sketches = next((tmp_path / "prompts").glob("*.npy"))
    np.save(sketches, np.array([{}] * 4), allow_pickle=True)
    with pytest.raises(rl4llm.Rl4llmError, match=f"{sketches.name} is damaged"):
        rl4llm.plan("rloo", tmp_path)
    header = json.loads((tmp_path / "pool.json").read_text())
    for change, message in (({"format": 2}, "later rl4llm"), ({"prompts": ["../x"]}, "damaged")):
        (tmp_path / "pool.json").write_text(json.dumps(header | change))
        with pytest.raises(rl4llm.Rl4llmError, match=message):
            load_pool(tmp_path)


@pytest.mark.slow
def test_two_processes_draw_the_pool_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = f"from {__name__} import *; assert len(draw(PROMPTS[:5], out={str(tmp_path)!r})) == 5"
    # What `accelerate launch` sets. The ranks meet through a store of their own, which stays on loopback.
    meet = (
        "import os, socket, torch.distributed as d; r = int(os.environ['RANK']);"
        f"s = None if r else socket.create_server(('127.0.0.1', {port})).detach();"
        f"d.init_process_group('gloo', store=d.TCPStore('127.0.0.1', {port}, 2, not r, master_listen_fd=s),"
        "rank=r, world_size=2);"
    )
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", meet + code], env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}
        )
        for r in "01"
    ]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    assert_same(load_pool(tmp_path), draw(PROMPTS[:5]))
