"""Users' files load as Python would run them, and never through one another's neighbours."""

import statistics
import sys
from pathlib import Path

import pytest

from rl4llm.errors import UsageError
from rl4llm.plumbing.spelling import parse_call
from rl4llm.usercode.loading import load_object, names_a_file


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = list(sys.path)
    yield
    assert sys.path == before
    assert not list(tmp_path.rglob("__pycache__"))


def write(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


HERE = "import os, sys; here = os.path.dirname(os.path.abspath(__file__))\n"


@pytest.mark.parametrize(
    "source",
    [
        "import utils\nf = lambda: utils.K",
        "from utils import K\nf = lambda: K",
        "def f():\n    import utils\n    return utils.K",
        "import middle\nf = middle.late",
        "import lib.deep\nf = lambda: lib.deep.K",
        "import importlib\nK = importlib.import_module('utils').K\nf = lambda: K",
        "from . import utils\nf = lambda: utils.K",
        "import statistics\nf = lambda: statistics.K",
        HERE + "sys.path.insert(0, here)\nimport middle\nf = middle.late",
        HERE + "sys.path.append(here + '/lib')\nfrom deep import K\nf = lambda: K",
        HERE + "sys.path.append(here + '/lib')\ndef f():\n    import deep\n    return deep.K",
        "import pickle\nK = pickle.loads(b'cutils\\nK\\n.')\nf = lambda: K",
    ],
)
def test_each_file_gets_its_own_neighbours(source):
    for folder, value in (("a", 1), ("b", 2)):
        own = dict.fromkeys(("utils.py", "lib/deep.py", "statistics.py"), f"K = {value}")
        own |= {"adv.py": source, "middle.py": "def late():\n    from utils import K\n    return K"}
        write({f"{folder}/{name}": text for name, text in own.items()})
    first, second = load_object("a/adv.py:f"), load_object("b/adv.py:f")
    assert (first(), second()) == (1, 2)
    assert (sys.modules["statistics"], "utils" in sys.modules) == (statistics, False)


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(
    "line",
    [
        "from ..core import x",
        "from pkg.core import x",
        "from pkg import core; x = core.x",
        "from .near import x",
    ],
)
def test_a_file_inside_a_package(marked, line, monkeypatch):
    write({"src/pkg/core.py": "x = 3", "src/pkg/sub/near.py": "x = 3", "src/pkg/sub/json.py": "1 / 0"})
    write({"src/pkg/sub/loss.py": f"{line}\n{'import json' if marked else ''}\nf = lambda: x"})
    write(dict.fromkeys(["src/pkg/__init__.py", "src/pkg/sub/__init__.py"] if marked else [], ""))
    assert load_object("src/pkg/sub/loss.py:f")() == 3
    monkeypatch.chdir("src")
    assert load_object("pkg.sub.loss:f")() == 3


def test_an_installed_package_is_not_run_twice(tmp_path, monkeypatch):
    write({"site/once_pkg/__init__.py": "MARK = object()", "site/once_pkg/m.py": "from . import MARK"})
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "site")
        assert load_object("site/once_pkg/m.py:MARK") is load_object("once_pkg.m:MARK")
    del sys.modules["once_pkg"], sys.modules["once_pkg.m"]


def test_a_folder_or_the_file_itself_hides_no_library():
    write({"numpy/notes.txt": "", "json.py": "import json, numpy\nf = json.dumps(int(numpy.int8(2)))"})
    assert load_object("json.py:f") == "2"


def test_an_edit_to_a_neighbour_is_read():
    for value in (1, 2):
        write({"adv.py": "from utils import K", "utils.py": f"K = {value}"})
        assert load_object("adv.py:K") == value


def test_its_own_argparse_sees_no_arguments(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rl4llm", "compare", "--beta", "9"])
    parse = "import argparse\np = argparse.ArgumentParser()\np.add_argument({})\nbeta = p.parse_args().beta"
    write({"a.py": parse.format("'--beta', default=1"), "b.py": parse.format("'beta'")})
    assert (load_object("a.py:beta"), sys.argv[-1]) == (1, "9")
    with pytest.raises(UsageError, match=r"required: beta.*__main__"):
        load_object("b.py:beta")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.module:f", "no module absent.module"),
        ("json.decoder:JSONDecode", "nearest are JSONDecoder"),
        ("a.py:f", r"cannot import name 'g' from 'utils'.*line 1"),
    ],
)
def test_refusals(spec, message):
    write({"a.py": "from utils import g", "utils.py": ""})
    with pytest.raises(UsageError, match=message):
        load_object(spec)


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [
        ("grpo(ratio=a.py:f)", "grpo", {"ratio": "a.py:f"}),
        ("grpo(ratio=x (1)/a.py:f(cap=2))", "grpo", {"ratio": "x (1)/a.py:f(cap=2)"}),
        ("x (lr=1)/a.py:f(ratio=pkg.m:g)", "x (lr=1)/a.py:f", {"ratio": "pkg.m:g"}),
        ("pkg.m:f(ratio=a.py:g)", "pkg.m:f", {"ratio": "a.py:g"}),
    ],
)
def test_a_file_inside_a_spelling(text, name, options):
    assert (parse_call(text), names_a_file(text)) == ((name, options), name != "grpo")
