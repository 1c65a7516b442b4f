"""Drawing a pool: which responses are missing, who draws them, and where they go."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.core.draws import INDEPENDENT, points
from rl4llm.errors import TooLargeError, UsageError, flag, number, unknown, whole
from rl4llm.networks import needing_torch
from rl4llm.networks.text import is_a_chat
from rl4llm.options import checked
from rl4llm.planning.dataset import Row, generated_responses, rows_of
from rl4llm.planning.pool import (
    HEADER,
    Entry,
    Origin,
    Pool,
    Response,
    Scales,
    Scores,
    packed,
    pool_folder,
    pool_of,
    same_scales,
    stored_pool,
    write_header,
)
from rl4llm.planning.rewards import RewardError, Rewards
from rl4llm.plumbing import progress

if TYPE_CHECKING:
    from rl4llm.networks.free_text import FreeText
    from rl4llm.networks.runner import Ids

GEOMETRIES = ("adam", "plain")
MAX_ROLLOUTS, MAX_TOKENS = 1024, 131_072
# The bytes of sketches that a pool with no folder may hold.
MAX_IN_MEMORY = 4_000_000_000
# Below this many parameters × tokens the work takes seconds, and a forecast would only add to it.
_QUICK = 1e11


def draw_pool(
    model: Any,
    prompts: Any,
    rewards: Any,
    *,
    rollouts: int,
    max_tokens: int,
    parameters: str | re.Pattern[str] | None = None,
    geometry: str | Path | Pool = "adam",
    seed: int = 0,
    temperature: float = 1.0,
    stop: str | int | Sequence[str | int] = (),
    chat: bool = False,
    system_prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_prompts: int | None = None,
    shorter: int | Sequence[int] = (),
    generated: Any = None,
    draw: str = "independent",
    group_size: int | None = None,
    optimizer: Any = None,
    out: str | Path | None = None,
    rescore: bool = True,
    tokenizer: Any = None,
    lora: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    forecast: Callable[[str], object] | None = None,
) -> Pool:
    """Sample responses from a model, score them, and keep each one's gradient, for `rl4llm.plan`.

    The model is left as it was. Under `accelerate launch` every process must make this call, with the same
    `out`: they share the prompts, and each gets the whole pool.

    Args:
        model: a Hugging Face causal language model, with or without a PEFT adapter: an object, a name or a
            folder.
        prompts: a list of texts, chats or lists of token ids; a dataset, data frame, list of dicts or dict of
            lists with a column "prompt"; or a CSV, JSON Lines or Parquet file of those. They are taken for a
            random sample of the run's data.
        rewards: one or a list of TRL's reward functions, or of "file.py:function"; or a dict of them by name.
            Each gets `prompts`, `completions`, `completion_ids` and the other columns, for one prompt at a
            time, and returns a number or None for each completion. With no tokenizer, a completion's text is
            its ids with spaces between them.
        rollouts: responses to each prompt. `plan` can judge any group size up to this.
        max_tokens: the length at which a response is cut off.
        parameters: a regular expression, searched for in their names. None is all that are trainable.
        geometry: how gradients are multiplied. "plain" is the dot product, as for SGD. "adam" divides each
            coordinate by the root of its second moment, which is estimated from 32 further responses. A pool
            or its folder lends its own, so that the two can be merged.
        seed: of the sampling. A response does not depend on which other prompts are drawn.
        temperature: divides the logits, in sampling and in the gradient, as in TRL. There is no top-p or
            top-k.
        stop: token ids, or texts such as "\\n", that end a response besides the model's own end tokens.
        chat: make each text the user's message in a chat.
        system_prompt: starts each chat that has none. It implies `chat`.
        chat_template_kwargs: for the chat template, such as `{"enable_thinking": False}`.
        max_prompts: use this many of the prompts, chosen at random.
        shorter: length limits at which to score the responses too, so that `plan` need not assume what a
            shorter limit would pay. Each calls the rewards again.
        generated: responses that this model gave elsewhere, at this temperature, in place of sampling. For
            each prompt it is a list of lists of token ids, a list of texts, or vLLM's `RequestOutput`; or it
            names the column that holds those. Ids are safer: a text is tokenised afresh, and counts as ended
            if it is then under `max_tokens`.
        draw: "independent", or "stratified" or "lattice" for groups that are spread over the distribution.
        group_size: of those groups, and then the only one that `plan` can judge; `rollouts` unless given.
        optimizer: gives Adam's second moments: a torch optimiser over the model's parameters, or a dict of
            `exp_avg_sq` by parameter name. They are reduced to the means of rows and columns.
        out: a folder that gets each prompt as it is drawn. If it holds a pool, only what is missing is drawn:
            call again to resume, or with more prompts or rollouts to extend it.
        rescore: call the rewards again on the responses already in `out`, in case they have changed.
        tokenizer: an object, a name or a folder, if the model's own will not do.
        lora: options of `peft.LoraConfig`, for a fresh adapter on a model that is loaded by name.
        dtype: the precision in which a name or a folder is loaded; float32 unless given.
        device: where it is loaded, such as "cpu" or "cuda:1"; a GPU if there is one.
        trust_remote_code: let code from the model's repository run.
        forecast: is given a sentence on the expected time and memory, before the work. Unless it is given,
            the sentence goes to standard error if the work may be long.

    Returns:
        The pool. Each response takes up to 64 KB, on disk if there is an `out`.

    Raises:
        UsageError: if a reward raises, or returns NaN or the wrong count. The message names the prompt, and
            the error's `pool` holds the prompts before it.
    """
    whole("--rollouts", rollouts, 2, MAX_ROLLOUTS)
    whole("--max-tokens", max_tokens, 1, MAX_TOKENS)
    seed, draw = checked("seed", seed), checked("draw", draw)
    temperature = number("--temperature", temperature, 0, above=True)
    limits = [whole("--shorter", each, 1, max_tokens - 1) for each in np.ravel(shorter).tolist()]
    together = _drawn_together(draw, group_size, rollouts, generated)
    lender, folder = _lender(geometry, optimizer), None if out is None else pool_folder(out)
    ranks = _Ranks(folder)
    with Rewards(rewards) as scoring:
        rows = rows_of(prompts, scoring.columns, generated, max_prompts, seed)
        rows = [_in_a_chat(row, flag("chat", chat), system_prompt) for row in rows]
        scoring.check_columns(rows[0].cells)
        source: FreeText = needing_torch("free_text").FreeText(
            model,
            [(row.cells["prompt"], row.place) for row in rows],
            max_tokens=max_tokens,
            temperature=temperature,
            stop=stop,
            parameters=parameters,
            tokenizer=tokenizer,
            template_options=chat_template_kwargs,
            lora=lora,
            dtype=dtype,
            device=device or (ranks.device if isinstance(model, str | os.PathLike) else None),
            trusted=flag("trust_remote_code", trust_remote_code),
        )
        origin = Origin(
            **source.about(),
            geometry=lender.origin.geometry if lender else str(geometry),
            draw=draw,
            group_size=together,
            generated=generated is not None,
        )
        drawing = _Drawing(source, scoring, origin, rollouts, seed, limits, folder)
        prompted = [
            _Prompt(name, row, ids, None if generated is None else _given(source, row, rollouts))
            for name, row, ids in zip(_names(source.prompts), rows, source.prompts, strict=True)
        ]
        return drawing.run(prompted, ranks, lender, optimizer, flag("rescore", rescore), forecast)


def _drawn_together(draw: str, size: int | None, rollouts: int, generated: Any) -> int | None:
    if draw == INDEPENDENT:
        if size is not None:
            raise UsageError("independent rollouts serve any group size: give group_size to plan instead")
        return None
    if generated is not None:
        raise UsageError(f"generated responses are taken for independent ones: leave out --draw {draw}")
    if rollouts % (size := rollouts if size is None else whole("--group-size", size, 2, rollouts)):
        raise UsageError(f"{draw} groups of {size} are drawn whole: make --rollouts a multiple of {size}")
    return size


def _lender(geometry: Any, optimizer: Any) -> Pool | None:
    """The pool whose geometry is to be used, if one is given."""
    if optimizer is not None and geometry != "adam":
        raise UsageError("an optimizer gives Adam's geometry: leave out one of optimizer and geometry")
    if isinstance(geometry, str) and geometry in GEOMETRIES:
        return None
    if isinstance(geometry, str) and not os.path.isdir(os.path.expanduser(geometry)):
        raise unknown("geometry", geometry, GEOMETRIES, "It can also be a pool's folder.")
    return pool_of(geometry)


def _in_a_chat(row: Row, chat: bool, system: str | None) -> Row:
    prompt = row.cells["prompt"]
    if isinstance(prompt, str) and (chat or system):
        prompt = [{"role": "user", "content": prompt}]
    if system and is_a_chat(prompt) and prompt[0].get("role") != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    return row._replace(cells=row.cells | {"prompt": prompt})


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _names(prompts: Sequence[Ids]) -> Iterator[str]:
    """A name that does not depend on a prompt's place. One that is listed twice is drawn twice."""
    seen: Counter[Ids] = Counter()
    for ids in prompts:
        yield f"{_digest(ids)}-{seen[ids]}"
        seen[ids] += 1


def _given(source: FreeText, row: Row, rollouts: int) -> list[Ids]:
    responses = generated_responses(row)
    if len(responses) < rollouts:
        raise UsageError(
            f"{row.place} has {len(responses)} generated responses, and --rollouts is {rollouts}: lower it"
        )
    return [source.response_of(each, row.place) for each in responses[:rollouts]]


class _Ranks:
    """This process among those that accelerate launched. They meet only to wait for each other."""

    def __init__(self, folder: Path | None) -> None:
        self.index, self.count, self.device, self.wait = 0, 1, None, lambda: None
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            if folder is None:
                raise UsageError(
                    "several processes draw into one folder: give out=, or --pool, which all can reach"
                )
            state = needing_torch("free_text").launched(timeout=timedelta(days=1))
            self.index, self.count = state.process_index, state.num_processes
            self.device, self.wait = state.device, state.wait_for_everyone


@dataclass(frozen=True)
class _Prompt:
    """`given` are its responses from elsewhere."""

    name: str
    row: Row
    ids: Ids
    given: list[Ids] | None


@dataclass
class _Drawing:
    source: FreeText
    scoring: Rewards
    origin: Origin
    rollouts: int
    seed: int
    limits: list[int]
    folder: Path | None

    def run(
        self,
        prompts: list[_Prompt],
        ranks: _Ranks,
        lender: Pool | None,
        optimizer: Any,
        rescore: bool,
        forecast: Callable[[str], object] | None,
    ) -> Pool:
        names, own = [each.name for each in prompts], prompts[ranks.index :: ranks.count]
        stored = self._stored(names)
        entries = {each.name: each for each in stored.entries} if stored else {}
        missing = [each for each in own if self._missing(each, entries.get(each.name))]
        self._foresee(missing, entries, ranks, forecast)
        try:
            # Nothing is written until all are scored, so a failure leaves no mix of old rewards and new.
            again = [
                self._rescored(each, entries[each.name], rescore) for each in own if each.name in entries
            ]
        except RewardError as error:
            error.pool = stored
            raise
        ranks.wait()
        if ranks.index == 0:
            pool = Pool(
                self.origin,
                [],
                self._scales(stored, lender, optimizer),
                stored.seeds if stored else [self.seed],
            )
            if self.folder:
                write_header(pool, self.folder, names)
        ranks.wait()
        if self.folder:
            pool = stored_pool(self.folder, [])
        entries |= {each.name: self._kept(each) for each in again}
        self.source.use_geometry(pool.scales)
        try:
            with _shown("drawing the pool", len(missing)) as advance:
                for entry in self._drawn(missing, entries):
                    entries[entry.name] = self._kept(entry)
                    advance()
        except RewardError as error:
            where = f"in {self.folder}" if self.folder else "as this error's .pool"
            so_far = f". The pool so far ({len(entries):,} of {len(names):,} prompts) is kept {where}"
            kept = RewardError(f"{error}{so_far if entries else ''}")
            kept.pool = replace(pool, entries=[entries[name] for name in names if name in entries])
            raise kept from error.__cause__
        ranks.wait()
        if self.folder and ranks.count > 1:
            return stored_pool(self.folder)
        return replace(pool, entries=[entries[name] for name in names])

    def _kept(self, entry: Entry) -> Entry:
        return entry.written(self.folder) if self.folder else entry

    def _stored(self, names: Sequence[str]) -> Pool | None:
        """What the folder already holds of these prompts."""
        if self.folder is None or not (self.folder / HEADER).exists():
            return None
        stored = stored_pool(self.folder, names)
        if differs := stored.origin.difference(self.origin):
            raise UsageError(
                f"the pool in {self.folder} and this one differ in {differs}: use the same settings to go on "
                "with it, or choose a new folder"
            )
        if self.seed not in stored.seeds:
            raise UsageError(
                f"the pool in {self.folder} has the seed {stored.seeds[0]}: use that one, or draw into a new "
                "folder and merge the two"
            )
        return stored

    def _scales(self, stored: Pool | None, lender: Pool | None, optimizer: Any) -> Scales | None:
        if lender and (lender.origin.chosen, lender.origin.parameters) != (
            self.origin.chosen,
            self.origin.parameters,
        ):
            raise UsageError(
                "the pool that gives the geometry has other parameters: use the same --parameters"
            )
        asked = lender.scales if lender else None if optimizer is None else self.source.scales_of(optimizer)
        if stored and asked and not same_scales(stored.scales, asked):
            raise UsageError(
                f"the pool in {self.folder} has another geometry than the one given: choose a new folder"
            )
        if stored:
            return stored.scales
        return asked or (self.source.estimated_scales() if self.origin.geometry == "adam" else None)

    def _missing(self, prompt: _Prompt, entry: Entry | None) -> dict[int, str]:
        """The numbers of the responses that it still needs, and their sources."""
        held = entry.responses if entry else ()
        if prompt.given and any(tuple(a.ids) != b for a, b in zip(held, prompt.given, strict=False)):
            raise UsageError(
                f"{self.folder} holds other responses to {prompt.row.place}: choose a new folder"
            )
        if prompt.given:
            # Equal answers at one place in two batches are two draws. Only an equal batch is the same one.
            return {at: f"{_digest(prompt.given)}-{at}" for at in range(len(held), self.rollouts)}
        known = {each.source for each in held}
        new = [at for at in range(self.rollouts) if f"{self.seed}-{at}" not in known]
        return {at: f"{self.seed}-{at}" for at in new[: max(self.rollouts - len(held), 0)]}

    def _foresee(
        self,
        missing: Sequence[_Prompt],
        entries: Mapping[str, Entry],
        ranks: _Ranks,
        forecast: Callable[[str], object] | None,
    ) -> None:
        count = sum(len(self._missing(each, entries.get(each.name))) for each in missing)
        size = count * self.origin.width * (4 if self.origin.width == self.origin.parameters else 2)
        if self.folder is None and size > MAX_IN_MEMORY:
            raise TooLargeError(
                f"this pool takes {size / 1e9:.0f} GB, and the limit in memory is {MAX_IN_MEMORY / 1e9:.0f}: "
                "give out= a folder, or fewer prompts"
            )
        long = count * self.origin.max_tokens * self.source.size > _QUICK
        if count and ranks.index == 0 and (forecast or long):
            seconds, memory = self.source.cost(count, self.rollouts, sampling=not self.origin.generated)
            sentence = (
                f"Drawing {count:,} rollouts on {self.source.runner.device}"
                f"{f', in each of {ranks.count} processes' * (ranks.count > 1)}. Expect about "
                f"{_duration(seconds)} if all run to {self.origin.max_tokens:,} tokens, plus the rewards' "
                f"own time, and about {memory / 1e9:.1f} GB of memory. The pool takes "
                f"{size * ranks.count / 1e6:,.1f} MB."
            )
            forecast(sentence) if forecast else print(sentence, file=sys.stderr)

    def _scores(self, row: Row, responses: Sequence[Sequence[int]]) -> tuple[Scores, dict[int, Scores]]:
        def at(limit: int | None) -> Scores:
            cut = [each[:limit] for each in responses]
            return self.scoring(row.cells, row.place, cut, [self.source.text(each) for each in cut])

        full, longest = at(None), max(map(len, responses))
        return full, {limit: at(limit) if limit < longest else full for limit in self.limits}

    def _rescored(self, prompt: _Prompt, entry: Entry, rescore: bool) -> Entry:
        if (
            not rescore
            and list(entry.rewards) == list(self.scoring.functions)
            and set(self.limits) <= set(entry.shorter)
        ):
            return entry
        rewards, shorter = self._scores(prompt.row, [each.ids for each in entry.responses])
        return replace(entry, prompt=prompt.row.cells["prompt"], rewards=rewards, shorter=shorter)

    def _requests(
        self, prompt: _Prompt, numbers: Sequence[int]
    ) -> Iterator[tuple[Ids, list[int], float | None]]:
        digest, repeat = prompt.name.split("-")
        stream, size = [self.seed, int(digest, 16), int(repeat)], self.origin.group_size
        for at in numbers:
            point = None
            if size:
                rng = np.random.default_rng([*stream, at // size, 2])
                point = float(points(self.origin.draw, (size,), rng)[at % size])
            yield prompt.ids, [*stream, at, 1], point

    def _drawn(self, prompts: Sequence[_Prompt], entries: Mapping[str, Entry]) -> Iterator[Entry]:
        """Each prompt's entry once it is full. A few prompts are sampled at a time."""
        step = max(self.source.rows_at_once // self.rollouts, 1)
        for some in (prompts[start : start + step] for start in range(0, len(prompts), step)):
            wanted = [self._missing(each, entries.get(each.name)) for each in some]
            pairs = list(zip(some, wanted, strict=True))
            requests = [
                each
                for prompt, own in pairs
                if not prompt.given
                for each in self._requests(prompt, list(own))
            ]
            sampled = iter(self.source.sample(requests))
            scored, failed = [], None
            for prompt, own in pairs:
                responses = [prompt.given[at] if prompt.given else next(sampled) for at in own]
                try:
                    scored.append((prompt, own, responses, self._scores(prompt.row, responses)))
                except RewardError as error:
                    failed = error
                    break
            found = iter(
                self.source.gradients([(prompt.ids, responses) for prompt, _, responses, _ in scored])
            )
            for prompt, own, responses, scores in scored:
                sketches, logprobs = next(found)
                rows, sizes = packed(sketches, self.origin.width == self.origin.parameters)
                held = [
                    Response(
                        list(ids),
                        self.source.text(ids),
                        not self.source.ended(ids),
                        logs.round(6).tolist(),
                        size,
                        name,
                    )
                    for ids, logs, size, name in zip(
                        responses, logprobs, sizes.tolist(), own.values(), strict=True
                    )
                ]
                entry = Entry(prompt.name, prompt.row.cells["prompt"], held, *scores, rows)
                yield entries[prompt.name].joined(entry) if prompt.name in entries else entry
            if failed:
                raise failed


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


@contextmanager
def _shown(description: str, total: int) -> Iterator[Callable[[], object]]:
    """The command line shows `working` blocks itself. A script or a notebook gets a bar from tqdm."""
    with progress.working(description, total) as advance:
        if progress.on_finish:
            yield advance
            return
        from tqdm.auto import tqdm  # It comes with transformers.

        with tqdm(total=total, desc=description, unit="prompt", delay=2, leave=False, mininterval=1) as bar:
            yield bar.update
