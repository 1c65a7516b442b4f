import functools

import numpy as np
import pytest

from rl4llm.errors import UsageError
from rl4llm.usercode.calling import as_numbers, bind, brief, file_of

INPUTS = {"rewards": "rewards", "mask": "mask", "action_mask": "mask"}


def test_parameters_receive_inputs_by_any_spelling_and_settings_by_name():
    def f(r, /, action_mask, scale, eps=0.5):
        return r, action_mask, scale, eps

    bound = bind(f, "f", INPUTS, {"scale": 2}, unnamed=lambda name, place: None if place else "rewards")
    assert bound.inputs == ("rewards", "mask")
    assert bound({"rewards": 1, "mask": 0, "unused": 9}) == (1, 0, 2, 0.5)
    assert (bound.given("scale"), bound.given("none", "eps"), bound.given("r")) == (2, 0.5, None)


def test_a_setting_takes_the_place_of_an_input_only_where_it_may():
    def f(rewards, mask):
        return mask

    assert bind(f, "f", INPUTS, {"mask": 3}, replaceable=["mask"])({"rewards": 0}) == 3
    with pytest.raises(UsageError, match="unknown option of f, 'mask'"):
        bind(f, "f", INPUTS, {"mask": 3})


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda reward: 0, {}, "unknown parameter of f, 'reward': did you mean rewards"),
        (lambda rewards, eps=0: 0, {"epz": 1}, "unknown option of f, 'epz': did you mean eps"),
        (dict, {}, "f is a class"),
        (3, {}, "f is a int"),
    ],
)
def test_what_cannot_be_bound_is_named(function, settings, message):
    with pytest.raises(UsageError, match=message):
        bind(function, "f", INPUTS, settings)


class Failing:
    def __call__(self, rewards):
        raise SystemExit("no\nmore")


@pytest.mark.parametrize("function", [Failing(), Failing().__call__, functools.partial(Failing())])
def test_a_failure_is_one_line_with_its_place(function):
    assert file_of(function) == __file__
    with pytest.raises(UsageError, match=r"^f raised SystemExit: no more \(line \d+\) for \[0, 1.5\]$"):
        bind(function, "f", INPUTS)({"rewards": 0}, lambda: f" for {brief(np.array([0, 1.5]))}")


def test_only_real_numbers_are_numbers():
    assert as_numbers([True, 2]).tolist() == [1, 2]
    assert [as_numbers(each) for each in (None, "1", [[1], [1, 2]], 1j)] == [None] * 4
