import sys
from importlib import import_module

import pytest

from rl4llm.trainers.stand_ins import stand_ins

SOURCE = """
import gpu_only.cluster
import queue_server
from gpu_only.models import Base

@gpu_only.cluster.remote(gpus=1)
class Worker(Base):
    engine: Base | None

def loss(x):
    return 2 * x

def launch():
    return gpu_only.cluster.start()
"""


def test_stand_ins_serve_the_import_and_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "some_trainer.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    with stand_ins("some_trainer", ["gpu_only"], {"queue_server": 7}):
        module = import_module("some_trainer")
        with pytest.raises(ImportError):
            import gpu_only  # noqa: F401
    assert (module.loss(3), module.queue_server) == (6, 7)
    with pytest.raises(RuntimeError, match=r"gpu_only\.cluster"):
        module.launch()
    assert not {"some_trainer", "gpu_only"} & set(sys.modules)
