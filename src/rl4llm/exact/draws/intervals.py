"""Which responses each member of a stratified or lattice group can be, and with what chance.

A response owns an interval of [0, 1) as long as its probability. Floats could not place an interval of 1e-20
next to 0.5, so the ends are whole numbers of any size, and only lengths become floats.
"""

import math
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.exact.response.listed import Listed


class Seats(NamedTuple):
    """The ways to draw one prompt's group, before its members are shuffled.

    The draw first falls in one *cell*, given which the members are independent. A stratified draw has one
    cell. A lattice has one for each stretch of its offset in which no member crosses to another response.

    Attributes:
        cells: the chance of each, (cell,).
        seats: member·cells + cell, in order, with an entry for each case that can fill that seat.
        cases: that case, which is a listed response together with all that the environment did.
        chances: its chance in that seat.
    """

    cells: Array
    seats: Array
    cases: Array
    chances: Array


def runs(first: Array, counts: Array) -> tuple[Array, Array]:
    """Each index repeated `counts` times, and beside it first, first + 1, and so on."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, (first - counts.cumsum() + counts)[owners] + np.arange(len(owners))


def _intervals(responses: Listed, prompt: int) -> tuple[Array, Array, Array, int]:
    """The cases that can occur, and where the interval of each starts and ends, out of a whole."""
    cases, probs = np.flatnonzero(responses.chances[prompt] > 0), responses.policies.sampler.probs[prompt]
    bits = 64 - math.frexp(probs[probs > 0].min())[1]
    mantissas, exponents = np.frexp(probs)
    widths = np.ldexp(mantissas, 53).astype(np.int64).astype(object) << (exponents + bits - 53).astype(object)
    # The likeliest token takes up the rounding, where it matters least.
    widths[np.arange(len(probs)), probs.argmax(-1)] += (1 << bits) - widths.sum(-1)
    lows, every = (widths.cumsum(-1) - widths).ravel(), responses.every[prompt, cases]
    starts, sizes = np.zeros(len(cases), dtype=object), np.ones(len(cases), dtype=object)
    for edges, written in zip(every.edges.T % probs.size, every.mask.T, strict=True):
        starts = (starts << bits) + sizes * np.where(written, lows[edges], 0)
        sizes = np.where(written, sizes * widths.ravel()[edges], sizes << bits)
    return cases, starts, starts + sizes, 1 << bits * responses.task.language.length


def _luck(responses: Listed, prompt: int) -> Array:
    """The chance that the environment does as it does in each case."""
    every, task = responses.every[prompt], responses.task
    outcomes = np.ones(every.endings.shape) if task.chances is None else every.at_end(task.chances)
    return np.asarray(outcomes * np.exp(every.log_chances))


def stratified(responses: Listed, prompt: int, size: int) -> Seats:
    """Member i has the part of each interval that lies between i/G and (i + 1)/G."""
    cases, starts, ends, whole = _intervals(responses, prompt)
    starts, ends = starts * size, ends * size
    first, last = (starts // whole).astype(int), ((ends - 1) // whole).astype(int)
    owners, members = runs(first, last - first + 1)
    floors = members.astype(object) * whole
    overlaps = np.minimum(ends[owners], floors + whole) - np.maximum(starts[owners], floors)
    chances = (overlaps / whole).astype(float) * _luck(responses, prompt)[cases[owners]]
    order = np.argsort(members, kind="stable")
    return Seats(np.ones(1), members[order], cases[owners][order], chances[order])


def lattice(responses: Listed, prompt: int, size: int) -> Seats:
    """Member i is at (i + U)/G, so it crosses an interval's end where U is G times that end, modulo 1."""
    cases, starts, ends, whole = _intervals(responses, prompt)
    edges = np.stack([starts, ends]) * size
    cuts, cell = np.unique((edges % whole).ravel(), return_inverse=True)
    first, after = (edges // whole).astype(int) * len(cuts) + cell.reshape(2, -1)
    owners, seats = runs(first, after - first)
    order, lengths = np.argsort(seats, kind="stable"), np.diff(np.append(cuts, np.array([whole], object)))
    cases = cases[owners][order]
    return Seats((lengths / whole).astype(float), seats[order], cases, _luck(responses, prompt)[cases])


def strata(responses: Listed, size: int) -> Array:
    """The chance of each case in each stratum, (member, prompt, case)."""
    found = np.zeros((size, *responses.chances.shape))
    for prompt in range(responses.task.n_prompts):
        seats = stratified(responses, prompt, size)
        found[seats.seats, prompt, seats.cases] = seats.chances
    return found
