"""The benchmarks use private names and take an hour, so a rename would break them unseen."""

import importlib

import pytest

from benchmarks.__main__ import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_every_benchmark_loads(name):
    if name == "polgrad_peer":
        pytest.importorskip("polgrad")
    assert callable(importlib.import_module(f"benchmarks.{name}").run)
