import pytest

from rl4llm.errors import UsageError
from rl4llm.trainers import trainer_names

ADAPTER = """
from rl4llm.losses.script import Outcome
from rl4llm.losses.target import Description, Feature, Target, Traits

class Reinforce(Target):
    def __init__(self, settings):
        self.scale = settings.get("scale", 1)
        self.traits, self.description = Traits(frozenset({Feature.REWARDS})), Description("mine")

    def run(self, script):
        return Outcome(self.scale * script.rewards[:, None] * script.mask / script.rows)

def no_target():
    return 3
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "my_adapter.py").write_text(ADAPTER)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(
        "[rl4llm.trainers]\nmine = my_adapter:Reinforce\nodd = my_adapter:no_target\nlost = not_there:load\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_a_registered_adapter_gets_its_options(target):
    assert trainer_names() == ("trl", "verl", "openrlhf", "lost", "mine", "odd")
    assert target("mine", overrides=["scale=2"]).scale == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mine", {"ranks": 2}, "takes no ranks"),
        ("odd", {}, "must return a Target, not int"),
        ("lost", {}, "not_there:load for lost failed: ModuleNotFoundError"),
        ("mien", {}, "did you mean mine"),
    ],
)
def test_an_adapter_that_cannot_serve_gets_one_line(target, name, options, message):
    with pytest.raises(UsageError, match=message):
        target(name, **options)
