"""A pool of rollouts, and its folder.

| File | Holds |
|---|---|
| pool.json | `format`, the `Origin`'s fields, `seeds`, and `prompts`: the names of the prompts' files |
| geometry.npz | in Adam's geometry, the factors of each parameter's rows and columns |
| prompts/NAME.json | one prompt: its `responses` with a `Response`'s fields, `rewards` and `shorter` |
| prompts/NAME.npy | their sketched gradients, (response, width), each over its `size` |

Each prompt is written as soon as it is drawn, and by one process alone. No file holds a pickle.
"""

from __future__ import annotations

import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import output_folder, replacing, write_text

FORMAT = 1
HEADER, GEOMETRY, PROMPTS = "pool.json", "geometry.npz", "prompts"
_SIDES = ("rows", "columns")

# Each reward's value for each response, with None where it gave none.
Scores: TypeAlias = Mapping[str, Sequence[float | None]]
# For each parameter, the factors of its rows and of its columns.
Scales: TypeAlias = Mapping[str, tuple[Array, Array]]


@dataclass(frozen=True)
class Origin:
    """What a pool was drawn from. Pools that agree in all but `model` can be merged.

    Attributes:
        model: its name or folder.
        weights: a digest of a sample of its weights.
        chosen: a digest of the names of the parameters that have a gradient.
        parameters: how many numbers those hold.
        precision: that of the model's arithmetic.
        geometry: "adam" or "plain".
        width: the length of a sketched gradient. Where it equals `parameters`, inner products are exact.
        temperature: the sampler's.
        max_tokens: the longest response.
        stop: the token ids and the texts that end a response.
        draw: "independent", "stratified" or "lattice".
        group_size: under the last two, how many responses were drawn together; otherwise null.
        generated: whether the responses were generated elsewhere.
    """

    model: str = field(compare=False)
    weights: str
    chosen: str
    parameters: int
    precision: str
    geometry: str
    width: int
    temperature: float
    max_tokens: int
    stop: list[int | str]
    draw: str
    group_size: int | None
    generated: bool

    def difference(self, other: Origin) -> str | None:
        """The first thing in which they differ, in words."""
        words = {"weights": "the model's weights", "chosen": "the parameters that have a gradient"}
        for each in fields(self):
            own, theirs = getattr(self, each.name), getattr(other, each.name)
            if each.compare and own != theirs:
                return words.get(each.name, f"{each.name} ({own!r} and {theirs!r})")
        return None


@dataclass(frozen=True)
class Response:
    """One rollout.

    Attributes:
        ids: its tokens, with the one that ended it.
        text: as the rewards saw it.
        truncated: whether it was cut off at the length limit.
        logprobs: each token's, at the pool's temperature.
        size: what its row of the sketches was divided by.
        source: names its random numbers. Responses with one source are one draw.
    """

    ids: list[int]
    text: str
    truncated: bool
    logprobs: list[float]
    size: float
    source: str


@dataclass(frozen=True, eq=False)
class Entry:
    """One prompt and its responses.

    Attributes:
        name: a digest of the prompt's tokens, and which of the equal prompts it is.
        prompt: as it was given.
        responses: in the order in which they were drawn.
        rewards: by the reward's name.
        shorter: the rewards of the same responses cut at a shorter limit, by that limit.
        stored: the sketches, or the file that holds them.
    """

    name: str
    prompt: Any
    responses: Sequence[Response]
    rewards: Scores
    shorter: Mapping[int, Scores]
    stored: Array | Path

    def rows(self) -> Array:
        """The sketches as they are stored. A file is mapped, not read."""
        if not isinstance(self.stored, Path):
            return self.stored
        with _reading(self.stored):
            rows = np.load(self.stored, mmap_mode="r", allow_pickle=False)
            if rows.ndim != 2 or rows.dtype.kind != "f" or len(rows) < len(self.responses):
                raise ValueError("it does not hold one row of numbers for each response")
        return np.asarray(rows[: len(self.responses)])

    def joined(self, other: Entry) -> Entry:
        """With those of the other's responses that are new."""
        known = {each.source for each in self.responses}
        new = [index for index, each in enumerate(other.responses) if each.source not in known]

        def both(own: Scores, theirs: Scores) -> Scores:
            return {name: [*own[name], *(theirs[name][index] for index in new)] for name in own}

        return replace(
            self,
            responses=[*self.responses, *(other.responses[index] for index in new)],
            rewards=both(self.rewards, other.rewards),
            shorter={
                at: both(own, other.shorter[at]) for at, own in self.shorter.items() if at in other.shorter
            },
            stored=np.concatenate([self.rows(), other.rows()[new]]) if new else self.stored,
        )

    def written(self, folder: Path) -> Entry:
        """Write it in a pool's folder, and give it back with its sketches left there."""
        path = folder / PROMPTS / f"{self.name}.npy"
        # The JSON goes last, and says how many rows count. So an interruption leaves the old entry whole.
        if not (isinstance(self.stored, Path) and self.stored.resolve() == path.resolve()):
            with replacing(path) as temporary:
                np.save(temporary, self.rows(), allow_pickle=False)
        held = {"prompt": self.prompt, "responses": list(map(vars, self.responses))}
        text = json.dumps(held | {"rewards": self.rewards, "shorter": self.shorter}, default=str)
        write_text(path.with_suffix(".json"), text + "\n")
        return replace(self, stored=path)


def packed(sketches: Array, exact: bool) -> tuple[Array, Array]:
    """Sketches as they are stored, and each one's `size`. Float16 adds far less error than sketching does."""
    sizes = np.sqrt(np.square(sketches, dtype=float).mean(1))
    sizes[sizes == 0] = 1.0
    return (sketches / sizes[:, None]).astype("f4" if exact else "f2"), sizes


@dataclass(frozen=True, eq=False, repr=False)
class Pool:
    """Sampled responses to some prompts, with their rewards and gradients. Get one from `rl4llm.draw_pool`.

    Its arrays have the shape (prompt, rollout). `len(pool)` is the number of prompts.

    Attributes:
        origin: what it was drawn from.
        entries: each prompt and its responses.
        scales: the factors that give Adam's geometry; None for the plain one.
        seeds: those that it was drawn with.
    """

    origin: Origin
    entries: Sequence[Entry]
    scales: Scales | None
    seeds: Sequence[int]

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return (
            f"<Pool of {len(self):,} prompts × {self.rollouts} rollouts of {self.origin.model}, "
            f"scored by {', '.join(self.rewards)}>"
        )

    @property
    def rollouts(self) -> int:
        """The responses to each prompt. Where some prompts have more, the rest are not used."""
        return min((len(each.responses) for each in self.entries), default=0)

    @property
    def prompts(self) -> list[Any]:
        """As they were given."""
        return [each.prompt for each in self.entries]

    @cached_property
    def responses(self) -> list[Sequence[Response]]:
        """For each prompt, those in use."""
        count = self.rollouts
        return [each.responses[:count] for each in self.entries]

    @cached_property
    def rewards(self) -> dict[str, Array]:
        """Each reward's values, by its name, with NaN where it gave None."""
        return self._scores([each.rewards for each in self.entries])

    @cached_property
    def shorter(self) -> dict[int, dict[str, Array]]:
        """The same for responses cut at a shorter limit, by each limit that all prompts were scored at."""
        limits = set.intersection(*(set(each.shorter) for each in self.entries)) if self.entries else ()
        return {
            limit: self._scores([each.shorter[limit] for each in self.entries]) for limit in sorted(limits)
        }

    @cached_property
    def lengths(self) -> Array:
        """In tokens, with the one that ended the response."""
        return np.array([[len(each.ids) for each in group] for group in self.responses])

    @cached_property
    def truncated(self) -> Array:
        """Whether each response was cut off at the length limit."""
        return np.array([[each.truncated for each in group] for group in self.responses])

    @cached_property
    def grams(self) -> Array:
        """The inner products of each prompt's responses' gradients, (prompt, rollout, rollout)."""
        return np.array([each @ each.T for each in map(self.gradients, range(len(self)))], dtype=float)

    def gradients(self, prompt: int, columns: slice = slice(None)) -> Array:
        """Vectors with the inner products of ∇ log π(response | prompt), in the pool's geometry.

        Args:
            prompt: its place in the pool.
            columns: the part of the width to read.

        Returns:
            (rollout, width), in float32.
        """
        sizes, rows = [each.size for each in self.responses[prompt]], self.entries[prompt].rows()
        if rows.shape[1] != self.origin.width:
            raise UsageError(f"{self.entries[prompt].stored} is from another pool: remove it, and draw again")
        return rows[: len(sizes), columns] * np.array(sizes, dtype="f4")[:, None]

    def _scores(self, scores: Sequence[Scores]) -> dict[str, Array]:
        count, names = self.rollouts, scores[0] if scores else ()
        return {name: np.array([each[name][:count] for each in scores], dtype=float) for name in names}

    def merge(self, *others: Pool | str | Path) -> Pool:
        """This pool and others as one, such as those that several machines drew.

        New prompts are added. A prompt that is in both gets the rollouts of both, and a rollout that was
        drawn twice, from one seed, counts once.

        Args:
            others: pools or their folders, from the same model, settings and rewards. In Adam's geometry,
                draw the later ones with `geometry=` the first.

        Returns:
            A new pool. Nothing is written until its `save` is called.
        """
        entries, seeds = {each.name: each for each in self.entries}, list(self.seeds)
        for other in map(pool_of, others):
            if differs := self.origin.difference(other.origin):
                raise UsageError(f"these pools differ in {differs}, so they cannot be merged: draw one again")
            if not same_scales(self.scales, other.scales):
                raise UsageError(
                    "these pools each estimated Adam's geometry for themselves, so their gradients do not "
                    "compare: draw the second with geometry= the first"
                )
            if (
                entries
                and other.entries
                and set(names := next(iter(entries.values())).rewards) != set(other.rewards)
            ):
                raise UsageError(
                    f"these pools have different rewards ({', '.join(names)} and "
                    f"{', '.join(other.rewards)}): draw one again into its own folder, which only scores it "
                    "afresh"
                )
            for each in other.entries:
                entries[each.name] = entries[each.name].joined(each) if each.name in entries else each
            seeds += other.seeds
        return replace(self, entries=list(entries.values()), seeds=sorted(set(seeds)))

    def save(self, folder: str | Path) -> Path:
        """Write the pool, for `rl4llm.load_pool`, `rl4llm plan --pool` or further drawing.

        Args:
            folder: a new or empty one, or one that holds nothing which this pool lacks.

        Returns:
            The folder.
        """
        path = pool_folder(folder)
        if (path / HEADER).exists() and not self._includes(load_pool(path)):
            raise UsageError(f"{path} holds another pool: choose a new folder, or merge the two first")
        write_header(self, path, [each.name for each in self.entries])
        for each in self.entries:
            each.written(path)
        return path

    def _includes(self, other: Pool) -> bool:
        own = {each.name: [response.source for response in each.responses] for each in self.entries}
        return (
            self.origin == other.origin
            and same_scales(self.scales, other.scales)
            and all(
                own.get(each.name, [])[: len(each.responses)] == [one.source for one in each.responses]
                for each in other.entries
            )
        )


def write_header(pool: Pool, folder: Path, names: Sequence[str]) -> None:
    """All but the entries. `names` are those of the prompts that it has, or is about to get."""
    output_folder(folder / PROMPTS)
    if pool.scales is not None:
        arrays = {
            f"{side}:{name}": pair[at] for name, pair in pool.scales.items() for at, side in enumerate(_SIDES)
        }
        with replacing(folder / GEOMETRY) as temporary:
            np.savez(temporary, allow_pickle=False, **arrays)
    header = {"format": FORMAT, **asdict(pool.origin), "seeds": list(pool.seeds), "prompts": list(names)}
    write_text(folder / HEADER, json.dumps(header, indent=1) + "\n")


def same_scales(own: Scales | None, theirs: Scales | None) -> bool:
    """Whether two geometries agree, bar the rounding of another machine."""
    if own is None or theirs is None:
        return own is theirs
    return own.keys() == theirs.keys() and all(
        np.allclose(a, b, rtol=1e-3, atol=0)
        for name in own
        for a, b in zip(own[name], theirs[name], strict=True)
    )


def pool_folder(folder: str | Path) -> Path:
    """Make the folder. One with other files in it is refused, so that none is overwritten."""
    path = Path(folder).expanduser()
    if path.is_dir() and not (path / HEADER).exists() and any((path / PROMPTS).glob("*")):
        raise UsageError(
            f"{path} has a folder {PROMPTS} and no {HEADER}, so it is not a pool: choose a new folder"
        )
    return output_folder(path)


def pool_of(given: Pool | str | Path) -> Pool:
    if isinstance(given, Pool):
        return given
    if not isinstance(given, str | Path):
        raise UsageError(
            f"a {type(given).__name__} is not a pool: give what draw_pool returns, or its folder"
        )
    return load_pool(given)


def load_pool(folder: str | Path, *others: str | Path) -> Pool:
    """Open a saved pool, even one that is still being drawn. Torch is not needed.

    Args:
        folder: the `out` of `rl4llm.draw_pool`, or where `Pool.save` wrote.
        others: further folders, which are merged with it as by `Pool.merge`.

    Returns:
        The pool. Its gradients stay on disk until they are used.
    """
    pool = stored_pool(Path(folder).expanduser())
    if any(set(each.rewards) != set(pool.entries[0].rewards) for each in pool.entries):
        raise UsageError(
            f"the prompts of {folder} were scored by different rewards: draw it again, to rescore"
        )
    return pool.merge(*others) if others else pool


def stored_pool(folder: Path, names: Iterable[str] | None = None) -> Pool:
    """With those of these prompts that have been drawn; by default, of those that were last asked for."""
    folder = folder.parent if folder.name == HEADER else folder
    if not (folder / HEADER).is_file():
        raise UsageError(f"{folder} holds no pool: give the folder that has {HEADER} in it")
    with _reading(folder / HEADER):
        header = json.loads((folder / HEADER).read_bytes())
        if header["format"] > FORMAT:
            raise UsageError(f"{folder} was written by a later rl4llm (format {header['format']}): upgrade")
        origin = Origin(**{each.name: header[each.name] for each in fields(Origin)})
        names, seeds = list(header["prompts"] if names is None else names), list(header["seeds"])
        if not all(re.fullmatch(r"[0-9a-f]+-\d+", name) for name in names):
            raise ValueError("a prompt's name is not a digest")
    scales = None
    if origin.geometry != "plain":
        with _reading(folder / GEOMETRY), np.load(folder / GEOMETRY, allow_pickle=False) as held:
            chosen = [key.partition(":")[2] for key in held if key.startswith("rows:")]
            scales = {name: (held[f"rows:{name}"], held[f"columns:{name}"]) for name in chosen}
    paths = (folder / PROMPTS / f"{name}.json" for name in names)
    return Pool(origin, [_entry(path, origin) for path in paths if path.exists()], scales, seeds)


def _entry(path: Path, origin: Origin) -> Entry:
    with _reading(path):
        held = json.loads(path.read_bytes())
        keys = [each.name for each in fields(Response)]
        responses = [Response(*(each[key] for key in keys)) for each in held["responses"]]
        shorter = {int(limit): scores for limit, scores in held["shorter"].items()}
        columns = [values for scores in (held["rewards"], *shorter.values()) for values in scores.values()]
        if any(np.array(values, dtype=float).shape != (len(responses),) for values in columns) or not all(
            0 < len(each.ids) == len(each.logprobs) <= origin.max_tokens and math.isfinite(each.size)
            for each in responses
        ):
            raise ValueError("its responses and rewards do not match")
        return Entry(path.stem, held["prompt"], responses, held["rewards"], shorter, path.with_suffix(".npy"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        own = path.parent.name == PROMPTS
        fix = (
            f"remove {path.stem}.json beside it and draw again, to replace that prompt"
            if own
            else "draw a new pool"
        )
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:120]
        raise UsageError(f"{path} is damaged ({cause}): {fix}") from error
