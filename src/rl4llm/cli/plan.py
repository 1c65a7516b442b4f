"""`rl4llm plan`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from rl4llm.cli.options import OUTPUT, Json, announce, users_output_aside, whole_numbers
from rl4llm.cli.output import Out, deliver
from rl4llm.errors import UsageError
from rl4llm.planning import drawing, judging
from rl4llm.planning.pool import PROMPTS, load_pool
from rl4llm.planning.rewards import Rewards
from rl4llm.planning.trl_config import SAMPLE, TrlRun
from rl4llm.plumbing.disk import output_folder
from rl4llm.plumbing.spelling import parse_settings
from rl4llm.report.result import names_a_file

ROLLOUTS, MAX_TOKENS = 16, 256
_SWITCH = Parameter(show_default=False, negative=())
_AS_TYPED = Parameter(allow_leading_hyphen=True, json_list=False)


@Parameter(name="*", group=Group("Drawing the pool", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Drawing:
    """
    Attributes:
        model: A Hugging Face causal language model or PEFT adapter, by name or folder.
        prompts: CSV, JSON Lines or Parquet with a column prompt. The rewards get its other columns.
        reward: A reward function as TRL takes it, as file.py:function. May be repeated.
        rollouts: Responses to each prompt; 16 unless given, or the group size if that is more.
        max_tokens: The length at which a response is cut off; 256 unless given.
        max_prompts: Use this many of the prompts, chosen at random.
        temperature: Of sampling; 1 unless given.
        stop: Text that ends a response, besides the model's own end tokens. \\n is a newline. May be
            repeated.
        chat: Put each prompt through the model's chat template.
        system_prompt: Starts each chat that has none.
        parameters: A regular expression that picks the parameters by name; all trainable ones unless given.
        geometry: adam unless given, or plain for SGD; or another pool's folder, to merge with it later.
        shorter: Also score the responses cut at these lengths, as in 64,128.
        generated: The column that holds each prompt's responses from elsewhere, as lists of token ids or
            texts.
        draw: independent unless given, or stratified or lattice groups of --group-size.
        keep_rewards: Do not call the rewards again on the responses that --pool already holds.
        tokenizer: By name or folder, if not the model's own.
        dtype: float32 unless given, or float64, bfloat16 or float16.
        device: Such as cpu or cuda:1. A GPU if there is one, unless given.
        trust_remote_code: Let code from the model's repository run.
    """

    model: str | None = None
    prompts: Path | None = None
    reward: Annotated[list[str] | None, _AS_TYPED] = None
    rollouts: int | None = None
    max_tokens: int | None = None
    max_prompts: int | None = None
    temperature: float | None = None
    stop: Annotated[list[str] | None, _AS_TYPED] = None
    chat: Annotated[bool, _SWITCH] = False
    system_prompt: str | None = None
    parameters: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    geometry: str | None = None
    shorter: str | None = None
    generated: str | None = None
    draw: str | None = None
    keep_rewards: Annotated[bool, _SWITCH] = False
    tokenizer: str | None = None
    dtype: str | None = None
    device: str | None = None
    trust_remote_code: Annotated[bool, _SWITCH] = False


def plan(
    *estimators: str,
    config: Path | None = None,
    pool: list[Path] | None = None,
    group_size: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    reward_weights: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    mask_truncated: Annotated[bool, _SWITCH] = False,
    groups_per_batch: str | None = None,
    settings: Annotated[list[str] | None, Parameter(name="--set", json_list=False)] = None,
    seed: int = 0,
    flags: Drawing | None = None,
    wasted: Annotated[Path | None, Parameter(group=OUTPUT)] = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """What a run will learn, on your model, your prompts and your rewards.

    It samples one pool of rollouts, and gives each estimator's signal and noise with 95% intervals.

    Args:
        estimators: Names from `rl4llm list`, file.py:function for your own, or all. The first is the subject
            of the report. Five usual ones by default.
        config: A TRL YAML file. Its loss, group size and reward weights are the first row, and it gives the
            model, rewards, dataset, LoRA and sampling unless flags do.
        pool: The pool's folder. It is filled as rollouts are drawn, and the same command resumes or extends
            it. Without --model it is only read, and several are merged. By default it is pool under --out.
        group_size: Responses per prompt: one size, or several as in 4,8,16. 8 unless given.
        reward_weights: One for each reward, as in 1,0.5.
        mask_truncated: Give responses that were cut off no gradient.
        groups_per_batch: How many groups share a normaliser. The large batch unless given.
        settings: name=value for an option of an estimator or of your function. May be repeated.
        seed: Of the sampling.
        wasted: Write the prompts that are always or never solved to this file, as JSON Lines.
    """
    given = {
        key: value
        for key, value in asdict(flags or Drawing()).items()
        if value is not None and value is not False
    }
    run, folders, specs = TrlRun.read(config) if config else None, pool or [], list(estimators)
    sizes = (
        whole_numbers("--group-size", group_size) if group_size else [run.recipe.group_size] if run else None
    )
    weights = _numbers(reward_weights) if reward_weights else run.recipe.reward_weights if run else None
    if run:
        specs = [run.estimator, *(specs or judging.DEFAULT_ESTIMATORS)]
    if wasted:
        output_folder(wasted.expanduser().parent)
    batch = int(groups_per_batch) if groups_per_batch and groups_per_batch.isdecimal() else groups_per_batch
    pieces = {"mask_truncated": mask_truncated or None, "groups_per_batch": batch}
    options: dict[str, Any] = {
        "reward_weights": weights,
        "settings": parse_settings(settings or []),
        **pieces,
    }
    # A config that leaves nothing for flags to say draws into the folder. Any other only reads it.
    reading = bool(folders) and not given and (len(folders) > 1 or not (run and run.complete))
    with users_output_aside():
        if reading:
            result = judging.plan(specs, load_pool(*folders), sizes, seed=seed, **options)
        else:
            keywords = _keywords(given, run, sizes, folders)
            # What would be refused afterwards is refused before the work.
            with Rewards(keywords["rewards"]) as rewards:
                keywords["rewards"] = rewards.functions
            judging.weights_of(weights, list(rewards.functions))
            known = judging.group_sizes(sizes, keywords["rollouts"], keywords.get("group_size"))
            judging.estimators_of(specs, known, options["settings"], pieces)
            with _folder(folders, out) as folder:
                drawn = drawing.draw_pool(**keywords, seed=seed, out=folder, forecast=_say)
                if int(os.environ.get("RANK", "0")):
                    return
                result = judging.plan(specs, drawn, sizes, seed=seed, **options)
    if run:
        result = replace(result, notes=[*run.notes(result.pool), *result.notes])
    deliver(result, json=json, out=out)
    if wasted:
        announce([result.write_wasted(wasted)])


def _say(sentence: str) -> None:
    print(sentence, file=sys.stderr)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"--reward-weights takes numbers separated by commas, not {text!r}") from None


def _keywords(
    given: dict[str, Any], run: TrlRun | None, sizes: list[int] | None, folders: list[Path]
) -> dict[str, Any]:
    """Those of `draw_pool`. A flag wins over the config."""
    found: dict[str, Any] = (
        {"max_tokens": MAX_TOKENS, "rollouts": max(ROLLOUTS, *sizes or [0])}
        | (run.drawing if run else {})
        | given
    )
    if "reward" in found:
        found["rewards"] = found.pop("reward")
    needs = {"model": "a model: add --model NAME", "rewards": "a reward: add --reward file.py:function"}
    for key, need in needs.items():
        if key not in found:
            raise UsageError(
                f"drawing a pool needs {need}. To read a saved one, give --pool with no flag for drawing"
            )
    if len(folders) > 1:
        raise UsageError(
            "a pool is drawn into one folder: give --pool once, and merge folders without --model"
        )
    if "prompts" not in found:
        if (dataset := run and run.dataset()) is None:
            raise UsageError("drawing a pool needs prompts: add --prompts FILE, with a column named prompt")
        found = {"prompts": dataset, "max_prompts": SAMPLE} | found
    if found.get("draw", "independent") != "independent":
        found["group_size"] = sizes[0] if sizes else min(judging.DEFAULT_GROUP, found["rollouts"])
    found["stop"] = [each.replace("\\n", "\n").replace("\\t", "\t") for each in found.get("stop", ())]
    found["shorter"] = whole_numbers("--shorter", found["shorter"]) if "shorter" in found else ()
    found["rescore"] = not found.pop("keep_rewards", False)
    return found


@contextmanager
def _folder(folders: list[Path], out: Path | None) -> Iterator[Path | None]:
    """Where the pool goes. One that was given no place is kept only if the command fails."""
    if folders or (out and not names_a_file(out)):
        yield folders[0] if folders or out is None else out / "pool"
        return
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("several processes draw into one folder: add --pool DIR")
    folder = Path(tempfile.mkdtemp(prefix="rl4llm-pool-"))
    try:
        yield folder
    except BaseException:
        if any((folder / PROMPTS).glob("*.json")):
            _say(f"To go on from the rollouts so far, add --pool {folder}")
        else:
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    _say("The pool was not kept. With --pool DIR, later questions need no more work on the model.")
