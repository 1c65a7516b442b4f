"""Functions that keep state between calls, such as a running baseline: noticing it, and copying it.

A function is never cloned. A `Snapshot` remembers the contents of all that it can reach, and puts them back
in place. So globals, closures, defaults, attributes, instances and the user's other modules are all alike.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from rl4llm.usercode.holders import (
    ATOMS,
    FUNCTION,
    LEAF,
    LINK,
    SEALED,
    Data,
    Kind,
    assigns,
    edits,
    global_dice,
    reach,
    reseed,
)

_TENDED: ContextVar[bool] = ContextVar("tended", default=False)


class Held(NamedTuple):
    """An object, and what it held when the snapshot was taken."""

    holder: Any
    kind: Kind
    parts: list[Any]
    data: Data
    label: str

    def holds(self, parts: Sequence[Any], data: Data) -> bool:
        return (
            len(parts) == len(self.parts)
            and all(map(_same, parts, self.parts))
            and _same_data(data, self.data)
        )

    @property
    def changed(self) -> bool:
        return not self.holds(self.kind.parts(self.holder), self.kind.data(self.holder))


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, ATOMS) and bool(one == other)


def _same_data(one: Data, other: Data) -> bool:
    if one[1] is None or other[1] is None:
        return one[1] is other[1] and one[0] == other[0]
    return one[0] == other[0] and one[1].tobytes() == other[1].tobytes()


class Snapshot:
    """The state of some functions at one moment, with that of the global random generators.

    Args:
        roots: the functions, or instances that can be called.
        like: an earlier snapshot, whose copies of arrays that have not changed are shared.

    Attributes:
        held: every object that they reach, by its id, in the order of `reach`.
    """

    def __init__(self, *roots: Any, like: "Snapshot | None" = None) -> None:
        self.roots = roots
        self.held: dict[int, Held] = {}
        for holder, kind, parts, label in reach(roots):
            about, array = data = kind.data(holder)
            if array is not None:
                earlier = like.held.get(id(holder)) if like else None
                data = earlier.data if earlier and _same_data(earlier.data, data) else (about, array.copy())
            self.held[id(holder)] = Held(holder, kind, parts, data, label)
        self._mutable = [each for each in self.held.values() if each.kind not in (LINK, LEAF, SEALED)]

    @property
    def changed(self) -> bool:
        """Whether anything differs now: what the functions remember, or a random generator."""
        return any(each.changed for each in self._mutable)

    @property
    def remembered(self) -> str | None:
        """The user's name for something that differs now, random generators aside; None if nothing does."""
        changed = (each for each in self._mutable if not each.kind.is_dice and each.changed)
        if (found := next(changed, None)) is None:
            return None
        parts = zip(
            found.kind.labels(found.holder), found.parts, found.kind.parts(found.holder), strict=False
        )
        return next((label for label, old, new in parts if label and not _same(old, new)), found.label)

    def restore(self) -> None:
        """Put everything back as it was."""
        for each in reversed(self._mutable):
            if each.changed:
                each.kind.write(each.holder, each.parts, each.data)

    def now(self) -> "Snapshot":
        """This snapshot if it is still true, and otherwise a new one."""
        return Snapshot(*self.roots, like=self) if self.changed else self

    def digest(self) -> str:
        """A hash of the code and the values, random generators aside, that is the same in every process."""
        total, places = hashlib.sha256(), {key: place for place, key in enumerate(self.held)}
        for each in self.held.values():
            if each.kind.is_dice:
                continue
            parts = [repr(part) if isinstance(part, ATOMS) else places.get(id(part)) for part in each.parts]
            code = _spelled(each.holder.__code__) if each.kind is FUNCTION else None
            total.update(ascii([each.kind.name, parts, each.data[0], code]).encode())
            total.update(b"" if each.data[1] is None else each.data[1].tobytes())
        return total.hexdigest()[:32]

    def seals(self) -> dict[int, bytes | None]:
        """For each object that cannot be put back, a hash that changes when it does, if there is one."""
        return {key: self._seal(each.holder) for key, each in self.held.items() if each.kind is SEALED}

    def _seal(self, holder: Any) -> bytes | None:
        """The pickle is only hashed. It is neither stored nor loaded."""
        pickler = pickle.Pickler(stream := io.BytesIO())
        pickler.persistent_id = lambda each: 0 if each is not holder and id(each) in self.held else None  # type: ignore[method-assign]
        try:
            if isinstance(holder, io.IOBase):
                return str(holder.tell()).encode() if holder.readable() and not holder.writable() else None
            pickler.dump(holder)
        except Exception:
            return None
        return hashlib.sha256(stream.getvalue()).digest()

    @property
    def may_remember(self) -> bool:
        """Whether the functions have anywhere in memory to keep state. No call is needed to tell."""
        functions = [each.holder for each in self.held.values() if each.kind is FUNCTION]
        always = {*map(id, global_dice()), *(id(vars(function)) for function in functions)}
        others = (each for key, each in self.held.items() if key not in always)
        return any(map(assigns, functions)) or any(each.kind not in (FUNCTION, LINK, LEAF) for each in others)


def _spelled(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, [_spelled(each) for each in value.co_consts]]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


@contextmanager
def untouched(*functions: Any) -> Iterator[Snapshot]:
    """For trial calls: afterwards the functions remember nothing of them, and no generator has moved.

    Inside, the snapshot's `remembered` says whether the calls so far have left any state behind.
    """
    before = Snapshot(*functions)
    try:
        yield before
    finally:
        before.restore()


def is_tended() -> bool:
    """Whether the code now running has a copy of its own, as in training, and so may keep state or draw."""
    return _TENDED.get()


class Copies:
    """One copy of some functions' state for each seed of a run. Between uses they are as the user left them.

    Until a call is seen to change something there is nothing to copy. If their code looks as if it
    changes nothing, one call serves all seeds.

    Args:
        roots: the functions.
        seeds: each copy's global random generators start from its seed.

    Attributes:
        start: the state before the run.
        each: every seed's state; None while the functions have kept none.
    """

    def __init__(self, roots: Sequence[Any], seeds: Sequence[int]) -> None:
        self.seeds = seeds
        self.start = self._outer = Snapshot(*roots)
        self.each: list[Snapshot] | None = None
        functions = (each.holder for each in self.start.held.values() if each.kind is FUNCTION)
        called = (function for function in functions if not function.__name__.endswith("_init__"))
        self._apart = self.start.may_remember and any(assigns(each) or edits(each) for each in called)

    def run(self, work: Callable[[int | None], Any], measuring: int | None = None) -> list[Any]:
        """`work(index)` in each seed's own state, or `[work(None)]` where one call serves all.

        Args:
            work: calls the functions, for all seeds at once or for the seed at this place.
            measuring: the number of a measurement, which the seeds do not remember. Each has random draws of
                its own.
        """
        self._outer, token = self._outer.now(), _TENDED.set(True)
        changed = True
        try:
            if self.each is None and (results := self._if_unchanged(work)) is not None:
                changed = False
                return results
            results, after = [], []
            for index, own in enumerate(self.each or self.fresh()):
                own.restore()
                if measuring is not None:
                    dice = [each.holder for each in own.held.values() if each.kind.is_dice]
                    _reseed(dice, self.seeds[index], 1 + measuring)
                results.append(work(index))
                after.append(Snapshot(*own.roots, like=own) if measuring is None else own)
            self.each = after if measuring is None else self.each
            return results
        finally:
            _TENDED.reset(token)
            if changed:
                self._outer.restore()

    def _if_unchanged(self, work: Callable[[int | None], Any]) -> list[Any] | None:
        """Code that could remember is checked after each seed: by the last, it may be back as it was."""
        results = []
        for index in range(len(self.seeds)) if self._apart else [None]:
            results.append(work(index))
            if self._outer.changed:
                return None
        return results

    def fresh(self) -> list[Snapshot]:
        """Each seed's state before its first call."""
        found = []
        for seed in self.seeds:
            self._outer.restore()
            _reseed([each for each in global_dice() if id(each) in self._outer.held], seed, 0)
            found.append(Snapshot(*self.start.roots, like=self._outer))
        self._outer.restore()
        return found


def _reseed(generators: Sequence[Any], seed: int, use: int) -> None:
    """With numbers that no other generator of the run starts from."""
    numbers = np.random.SeedSequence([seed, 0x5EED, use]).generate_state(len(generators))
    for each, number in zip(generators, numbers.tolist(), strict=True):
        reseed(each, number)
