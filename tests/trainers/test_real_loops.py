"""For every row of the trainers' tables, the audit's gradient is the one that a transformer gets.

The batch has stale samples, a sampler and a reference that differ, a tool's tokens and a temperature.
"""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("transformers")

from rl4llm.losses.script import Layout
from tests.trainers import network as net
from tests.trainers.conftest import need
from tests.trainers.tiny_task import distance

PAGE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "trainers_page.py"))
FLOAT32 = 2e-5
#: The first row in the quick tests, and the rest in the slow ones.
some_rows = pytest.mark.parametrize("which", [slice(1), pytest.param(slice(1, None), marks=pytest.mark.slow)])


def rows(name):
    need(name)
    (more,) = (more for _, trainer, _, more in PAGE["SECTIONS"] if trainer == name)
    return PAGE["choices"](name, None, more)


def written(target):
    return {name: target.settings[name] for name in target.settings.given()}


@some_rows
def test_verl(target, tmp_path, which):
    listed = rows("verl")
    from tests.trainers import plain_verl

    folder = plain_verl.save_networks(tmp_path)
    for row in listed[which]:
        loaded = target("verl", **row)
        # The deprecated trainer orders rows by length before it cuts them up.
        pieces = 2 if loaded.settings["trainer.use_v1"] else 1
        real = plain_verl.gradient(folder, written(loaded), 8 // pieces)
        assert distance(net.audited_gradient(loaded, Layout(pieces)), real) < FLOAT32, row


@some_rows
def test_openrlhf(target, which):
    listed = rows("openrlhf")
    from tests.trainers import plain_openrlhf

    for row in listed[which]:
        loaded = target("openrlhf", **row)
        real = plain_openrlhf.gradient(written(loaded), 4)
        assert distance(net.audited_gradient(loaded, Layout(2)), real) < FLOAT32, row
