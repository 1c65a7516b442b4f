from importlib import metadata

import pytest

from rl4llm.errors import UsageError
from rl4llm.trainers import TRAINERS, versions


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("version", ["0.1.0", "0.11.3", "1.18.0", "9.0.0.dev0"])
def test_an_untested_release_is_refused(target, monkeypatch, name, version):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    with pytest.raises(UsageError, match=f"{name} {version} is not supported.*Install {name}=="):
        target(name)


def test_insisting_on_an_untested_release_forbids_a_clean_verdict(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "1.21.0.dev0")
    monkeypatch.setenv(versions.OVERRIDE, "1")
    versions.require("trl")
    assert [key.use for key in versions.version_keys("trl")] == ["not covered"]


@pytest.mark.parametrize("name", TRAINERS)
def test_a_missing_trainer_gets_its_install_command(target, monkeypatch, name):
    def missing(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setattr(metadata, "version", missing)
    with pytest.raises(UsageError, match=f"pip install .*{name}"):
        target(name)


def test_a_release_that_cannot_be_driven_gets_one_line(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.8.0")
    with pytest.raises(UsageError, match=r"verl 0.8.0 cannot be driven \(KeyError.*install verl==0.9.0"):  # noqa: SIM117
        with versions.unless_unsupported("verl"):
            raise KeyError("trainer.use_v1")
