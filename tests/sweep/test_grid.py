import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4llm.errors import TooLargeError, UsageError
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.sweep.grid import AXES, read_grid
from rl4llm.sweep.plan import plan

CLEAN = """# é
estimators = ["rloo", "café.py:f"]
task_seeds = [1, 2, 3]
group_sizes = [2, 8]
kl = "k3-loss"
beta = 0.0001
"""


def read(data):
    Path("grid.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_grid("grid.toml")


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        f"[grid]\n{CLEAN}",
        f"format = 1\n[compare]\n{CLEAN}",
        *(
            CLEAN.replace("0.0001", beta)
            for beta in ("1e-4", "1E-4", '"1e-4"', "' 1E-04 '", '["1e−4", 1e-4]')
        ),
        *(
            CLEAN.replace("[2, 8]", sizes)
            for sizes in ('["2", "8"]', "[2.0, 8e0]", '"2,8"', '"2, 8"', "[2, 8, 2]")
        ),
        *(CLEAN.replace("[1, 2, 3]", seeds) for seeds in ('"1..3"', '["1..2", 3]')),
        *(CLEAN.replace("group_sizes", key) for key in ("group-size", "Group_Sizes", "G", '"--group-size"')),
        CLEAN.replace("estimators", "methods").replace("rloo", " RLOO ").replace("k3-loss", "K3_Loss"),
        CLEAN.replace("kl =", "kl_terms =").replace("beta", "betas"),
    ],
)
def test_as_people_save_and_type_it(data):
    assert read(data) == read(CLEAN)
    assert read(data).axes == {
        "task": ["default"],
        "task_seed": [1, 2, 3],
        "group_size": [2, 8],
        "kl": ["k3-loss"],
        "beta": [1e-4],
        "estimator": ["rloo", "café.py:f"],
    }


@pytest.mark.parametrize(
    ("line", "key", "values"),
    [
        ("seeds = 3", "seed", [0, 1, 2]),
        ('training-seeds = "3"', "seed", [0, 1, 2]),
        ("seed = 3", "seed", [3]),
        ("seeds = [3]", "seed", [3]),
        ('seeds = "3..3"', "seed", [3]),
        ("steps = 1e3", "steps", [1000]),
        ("lr = [0.1, 1]", "learning_rate", [0.1, 1.0]),
        ('expected = ["True", false]', "expected", [True, False]),
        ("targets = [1, 2]", "targets", ["1,2"]),
        ('targets = [[1, 2], "0, 0"]', "targets", ["1,2", "0,0"]),
        ("held_out = 0", "held_out", ["0"]),
        ("held_out = [[], [1]]", "held_out", ["", "1"]),
        ('kl = [false, "k2-loss"]', "kl", ["none", "k2-loss"]),
        ("groups_per_batch = [2, inf]", "groups_per_batch", [2, "inf"]),
        ('set = "lam=0.5"', "set_lam", [0.5]),
        ('[set]\nlam = ["0.5", 1]', "set_lam", [0.5, 1]),
    ],
)
def test_meanings(line, key, values):
    assert read(f'command = "train"\nestimator = "gae"\n{line}').axes[key] == values


def test_a_bare_number_of_task_seeds_says_how_it_was_read():
    grid = read("task_seeds = 20")
    assert (grid.axes["task_seed"], '"1..20"' in grid.notes[0]) == ([20], True)
    assert not read("task_seed = 20").notes


def test_all_is_the_catalogue():
    assert read('estimators = "all"').axes["estimator"] == list(CATALOGUE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('estimaters = ["rloo"]', "unknown key 'estimaters': the nearest is 'estimators'"),
        ("[grid]\ngroupsize = 4", "unknown key 'groupsize': the nearest is 'group_size'"),
        ("workers = 2", "as --workers"),
        ("task = 'eos'\ntasks = 'eos'", "same key"),
        ("# nothing", "empty"),
        ("format = 2", "upgrade"),
        ('beta = "0,5"', "ambiguous"),
        ('group_size = "1,024"', "ambiguous"),
        ('group_size = "2,128"', "one number or several"),
        ("beta = 0,5", "line 1.*with a point"),
        ("beta = .5", "as 0.5"),
        ("task = “eos”", "straight quotes"),
        ("task\xa0= 'eos'", "invisible"),
        ("```toml\nbeta = 1\n```", "Markdown fence"),
        ("task = eos", "text in quotes"),
        (r'estimator = "lib\mine.py:f"', "paths with /"),
        ("beta = -1", "beta must be a finite number, at least 0"),
        ("beta = nan", "finite"),
        (f"beta = 1{'0' * 400}", "finite"),
        ("group_sizes = 2.5", "group_sizes must be a whole number"),
        ("group_sizes = true", "whole number"),
        ("group_sizes = []", "empty list"),
        ('task_seeds = "5..1"', "backwards"),
        ("kl = {kind = 'k3-loss'}", "name in quotes"),
        ("kl = 'k3-los'", "did you mean k3-loss"),
        ("task = 'eso'", "did you mean eos"),
        ("command = 'fixpoint'", "did you mean fixed-point"),
        ("commands = ['train', 'compare']", "a grid for each"),
        ("command = 'train'", "needs estimators"),
        ("steps = 10", 'write command = "train"'),
        ("training_seeds = 3", 'write command = "train"'),
        ("estimator = 'ppo'", 'write command = "train"'),
        ("estimator = 'rlo'", "did you mean rloo"),
        ("estimator = 'gae(lamb=1)'", "did you mean lam"),
        ("estimator = 'gae'\nset.lamb = 1", "did you mean lam"),
        ("estimator = 'absent.py:f'", "no file 'absent.py'"),
        ("estimator = 'mine.py'", "file.py:name"),
        ("estimator = 'mine.py:g'", "unknown name in mine.py"),
        ("task = 'mine.py:g'", "unknown name in mine.py"),
        ("estimator = 'broken.py:f'", "^broken.py failed to load: SyntaxError"),
        ("files = 'grid.toml'", "not beside a .py file"),
        ("at = 'nowhere'", "saved run"),
    ],
)
def test_refusals_name_the_cause(text, message):
    Path("mine.py").write_text("def f(rewards): return rewards")
    Path("broken.py").write_text("def f(")
    with pytest.raises(UsageError, match=message):
        plan(read(text))


@pytest.mark.parametrize(
    "text",
    [
        'task_seeds = "0..999999999999"',
        'task_seeds = "1..1000"\ngroup_sizes = "1..1000"\nlength = "1..1000"',
        'command = "train"\nestimator = "rloo"\nseeds = 4000000000',
        'command = "train"\nestimator = "rloo"\nseeds = 100\nrecords = 1000',
    ],
)
def test_too_large_a_grid_is_refused_before_anything_is_made(cli, text):
    with pytest.raises(TooLargeError, match="limit is 50,000"):
        read(text)
    assert cli("sweep", "grid.toml", "--out", "out").status == 2
    assert not Path("out").exists()


ANYTHING = st.recursive(
    st.one_of(st.booleans(), st.integers(), st.floats(), st.text(max_size=6), st.dates()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("command", ["compare", "train"])
@given(key=st.sampled_from([*AXES, "set", "files", "figure", "format"]), value=ANYTHING)
def test_any_value_is_planned_or_refused_clearly(command, key, value):
    try:
        points = plan(read_grid({"command": command, "estimator": "rloo", key: value}))
    except UsageError as error:
        points = [str(error)]
    assert points
