from importlib.util import find_spec

import pytest

from rl4llm.trainers import TRAINERS, load_target

WHERE = {
    "verl": "verl installs only below Python 3.13",
    "openrlhf": "OpenRLHF installs only on x86-64 Linux, below Python 3.13",
}


def need(name):
    """Skip, with the reason, where scripts/install-trainers.sh leaves this trainer out."""
    if name in TRAINERS and not find_spec(name):
        why = WHERE.get(name, "run scripts/install-trainers.sh")
        pytest.skip(f"{name} is not installed: {why}", allow_module_level=True)


@pytest.fixture
def target(tmp_path):
    """Load an installed trainer as a target, with keyword arguments as its options."""

    def load(name, config=None, trainer=None, overrides=(), ranks=1, **settings):
        need(name)
        return load_target(
            name,
            settings=settings,
            config=config,
            trainer=trainer,
            overrides=overrides,
            ranks=ranks,
            workdir=tmp_path,
        )

    return load
