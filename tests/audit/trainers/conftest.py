import pytest

from rl4llm.losses.trainers import load_target


@pytest.fixture
def target(tmp_path):
    """Load an installed trainer as a target, with keyword arguments as its options."""

    def load(name, config=None, trainer=None, **settings):
        return load_target(name, settings=settings, config=config, trainer=trainer, workdir=tmp_path)

    return load
