from functools import partial

import pytest


@pytest.fixture
def make_trainer(tmp_path):
    pytest.importorskip("trl")
    from tests.probe.tiny import tiny_trainer

    return partial(tiny_trainer, tmp_path)


@pytest.fixture
def notices(caplog):
    """What the probe has told the user so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "rl4llm.probe"]
