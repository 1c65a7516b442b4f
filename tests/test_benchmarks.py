"""The benchmarks use private names and take an hour, so a rename would break them unseen."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.__main__ import _NOT_RUN

NAMES = [each.name for each in pkgutil.iter_modules(benchmarks.__path__) if each.name not in _NOT_RUN]


@pytest.mark.parametrize("name", NAMES)
def test_every_benchmark_loads(name):
    if name == "polgrad_peer":
        pytest.importorskip("polgrad")
    assert callable(importlib.import_module(f"benchmarks.{name}").run)
