"""`rl4llm plan` on a tiny model in a folder, and its stored files."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("peft")

import rl4llm
from rl4llm.planning import load_plan, load_pool

FORMATS = Path(__file__).parents[1] / "formats"
REWARDS = """
def correct(completions, answer, **kwargs):
    print("noise")
    return [float(right in str(text)) for text, right in zip(completions, answer)]

def brief(completion_ids, **kwargs):
    return [float(len(ids) < 3) for ids in completion_ids]

def broken(prompts, **kwargs):
    return [1 / (prompts[0] != "3+0=")] * len(prompts)
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    Path("sums.csv").write_text("prompt,answer\n" + "".join(f"{n}+0=,{n}\n" for n in range(8)))
    return tmp_path


@pytest.fixture
def plan(cli, folder, here):
    def call(*flags, prompts="sums.csv", reward="rewards.py:correct"):
        given = (
            "--model",
            folder,
            "--prompts",
            prompts,
            "--reward",
            reward,
            "--max-tokens",
            3,
            "--rollouts",
            8,
        )
        return cli("plan", *flags, *given)

    return call


def test_the_command_gives_pythons_result_and_keeps_its_pool(plan, cli, folder):
    done = plan("rloo", "grpo", "--reward", "rewards.py:brief", "--stop", "\\n", "--json", "--out", "report")
    assert re.search(r"Drawing 64 rollouts on cpu. Expect about \d+ seconds.* GB of memory", done.err), (
        done.err
    )
    rewards = ["rewards.py:brief", "rewards.py:correct"]
    pool = rl4llm.draw_pool(folder, "sums.csv", rewards, rollouts=8, max_tokens=3, stop="\n")
    assert done.json["rows"] == rl4llm.plan(["rloo", "grpo"], pool).to_dict()["rows"]
    assert list(done.json["rows"][0]["drift"]) == ["brief", "correct", "length", "truncated"]
    assert cli("plan", "rloo", "grpo", "--pool", "report/pool", "--json").json == done.json
    assert load_plan("report").to_json() == done.out.strip()
    listed = [json.loads(line) for line in Path("report/wasted-prompts.jsonl").read_text().splitlines()]
    never = [
        prompt for prompt, own in zip(pool.prompts, pool.rewards["correct"], strict=True) if not own.any()
    ]
    assert never
    assert listed == [{"prompt": prompt, "solved": "never"} for prompt in never]


def test_a_file_as_a_spreadsheet_saves_it(plan):
    rows = "".join(f"{n}.0;{n}+0=\r\n" for n in range(8))
    Path("saved.csv").write_text(f"\ufeffSums;\r\n;\r\nAnswer;PROMPT\r\n{rows};\r\n")
    assert plan("rloo", "--json", prompts="saved.csv").json == plan("rloo", "--json").json


def test_a_trl_config_is_the_first_row(cli, folder, here):
    Path("run.yaml").write_text(
        f"model_name_or_path: {folder}\ndataset_name: sums.csv\nreward_funcs: [rewards.correct, "
        "rewards.brief]\nreward_weights: [1.0, 0.25]\nloss_type: dr_grpo\nscale_rewards: "
        "none\nnum_generations: 4\nmax_completion_length: 3\ntemperature: 0.8\ntop_p: "
        "0.9\nmask_truncated_completions: true\nuse_peft: true\nlora_r: 2\nlora_target_modules: [v_proj]\n"
    )
    found = cli("plan", "rloo", "--config", "run.yaml", "--pool", "pool", "--json").json
    assert [(row["estimator"], row["group_size"]) for row in found["rows"]] == [
        ("dr-grpo(mask_truncated=true)", 4),
        ("rloo", 4),
    ]
    assert [each["weight"] for each in found["rewards"]] == [1, 0.25]
    assert "top_p" in found["notes"][0]
    assert (found["pool"]["temperature"], found["pool"]["parameters"]) == (0.8, 2 * 2 * (8 + 4))
    again = cli("plan", "rloo", "--config", "run.yaml", "--pool", "pool", "--json")
    assert again.json == found
    assert "Drawing" not in again.err


def test_a_failure_keeps_the_pool_even_without_a_folder(plan):
    done = plan(reward="rewards.py:broken")
    assert done.status == 2
    assert "ZeroDivisionError" in done.err
    assert "line 5 of sums.csv, '3+0='" in done.err
    kept = re.search(r"add --pool (\S+)", done.err)[1]
    assert len(load_pool(kept)) == 3
    assert "Drawing 40 rollouts" in plan("--pool", kept).err
    shutil.rmtree(kept)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("gae",), "gae needs a critic"),
        (("--group-size", 16), "--rollouts 16 or more"),
        (("--reward-weights", "1,2"), "give one for each"),
        (("--max-prompts", 0), "--max-prompts must be"),
        (("--device", "nowhere"), "cannot use the device"),
        (("--pool", "a", "--pool", "b"), "give --pool once"),
    ],
)
def test_refusals_come_before_the_work(plan, flags, message):
    done = plan(*flags)
    assert done.status == 2
    assert message in done.err
    assert "Drawing" not in done.err


def test_a_repositorys_code_does_not_run_unasked(cli, folder, here):
    shutil.copytree(folder, "theirs")
    Path("theirs/own.py").write_text("open('ran', 'w')")
    auto = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    Path("theirs/config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto}))
    Path("run.yaml").write_text("model_name_or_path: theirs\ntrust_remote_code: true\n")
    done = cli("plan", "--config", "run.yaml", "--prompts", "sums.csv", "--reward", "rewards.py:correct")
    assert done.status == 2
    assert "--trust-remote-code" in done.err
    assert not Path("ran").exists()


def test_the_first_format_opens_without_torch():
    code = (
        "import sys; sys.modules['torch'] = None; import rl4llm;"
        f"print(rl4llm.plan(['grpo', 'rloo'], {str(FORMATS / 'pool-1')!r}, group_size=4).to_json())"
    )
    found = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    stored = load_plan(FORMATS / "plan-1.json")
    for row, old in zip(found["rows"], stored.rows, strict=True):
        assert row["variance"]["value"] == pytest.approx(old.variance.value, rel=1e-4)
        assert row["drift"]["length"]["value"] == pytest.approx(old.drift["length"].value, rel=1e-4)
    assert "Is there a signal?" in str(stored)


def test_completions_stay_text_in_a_page(tmp_path):
    stored, attack = load_plan(FORMATS / "plan-1.json"), "<script>alert(1)</script>"
    examples = [replace(stored.examples[0], prompt=attack, completion=attack)]
    page = replace(stored, examples=examples).save(tmp_path / "plan.html")[0].read_text()
    assert attack not in page
    assert page.count("&lt;script&gt;") == 2
