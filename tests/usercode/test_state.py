"""Wherever a function keeps state, it is noticed, copied for each seed, and saved without a pickle."""

import io
import json
import random
import sys

import numpy as np
import pytest

from rl4llm.usercode.chance import Dice
from rl4llm.usercode.loading import load_object
from rl4llm.usercode.saving import CannotSave, decoded, encoded
from rl4llm.usercode.state import Copies, Snapshot, is_tended, untouched

NEIGHBOUR = "total = 0.0\ndef add(x):\n    global total\n    total += x\n    return total\n"
KEEPERS = {
    "global": "t = 0.0\ndef f(x):\n    global t\n    t += x\n    return t",
    "unbound global": "def f(x):\n    global t\n    t = globals().get('t', 0) + x\n    return t",
    "globals()": "def f(x):\n    globals()['t'] = globals().get('t', 0) + x\n    return globals()['t']",
    "helper": "t = [0]\ndef g(x):\n    t[0] += x\n    return t[0]\ndef f(x):\n    return g(x)",
    "closure": "def make():\n    t = 0\n    def f(x):\n        nonlocal t\n        t += x\n        return t\n"
    "    return f\nf = make()",
    "default": "def f(x, seen=[]):\n    seen.append(x)\n    return sum(seen)",
    "keyword default": "def f(x, *, s={}):\n    s['t'] = s.get('t', 0) + x\n    return s['t']",
    "attribute": "def f(x):\n    f.t = getattr(f, 't', 0) + x\n    return f.t",
    "instance": "class B:\n    t = 0\n    def __call__(self, x):\n        self.t += x\n"
    "        return self.t\nf = B()",
    "method": "class B:\n    __slots__ = ('t',)\n    def go(self, x):\n"
    "        self.t = getattr(self, 't', 0) + x\n        return self.t\nf = B().go",
    "base class": "class A:\n    t = 0\nclass B(A):\n    @classmethod\n    def go(cls, x):\n"
    "        cls.__base__.t += x\n        return cls.t\nf = B.go",
    "partial": "import functools\ndef g(x, s):\n    s.add(x + len(s))\n    return sum(s)\n"
    "f = functools.partial(g, s=set())",
    "array": "import numpy as np\nt = np.zeros(3)\nview = t[1:]\n"
    "def f(x):\n    view[0] += x\n    return t.sum()",
    "deque": "from collections import deque\nd = deque(maxlen=2)\nadd = d.append\n"
    "def f(x):\n    add(x)\n    return sum(d)",
    "made later": "import collections as c, dataclasses, types, numpy as np\n"
    "P = c.namedtuple('P', 'a b')\n@dataclasses.dataclass\nclass S:\n    n: int\nm = None\n"
    "def f(x):\n    global m\n"
    "    m = m or types.SimpleNamespace(d=c.defaultdict(list), s=S(0), k=c.Counter(), q=c.deque(maxlen=2),\n"
    "        o=c.OrderedDict(), r=np.random.default_rng(1), p=P(np.float32(0), 1j))\n"
    "    m.d[1, 'a'].append(np.array([x])); m.s.n += 1; m.k[x] += 1; m.q.append(x); m.o[x] = b'1'\n"
    "    m.p = P(m.p.a + 1, m.p.b)\n"
    "    return sum(m.d[1, 'a'])[0] + m.s.n + m.k[x] + sum(m.q) + len(m.o) + m.r.random() + m.p.a",
    "neighbour": "import near\ndef f(x):\n    return near.add(x)",
    "from neighbour": "from near import add\ndef f(x):\n    return add(x)",
    "import inside": "def f(x):\n    import near\n    near.total += x\n    return near.total",
    "on the path": "def f(x):\n    from far import add\n    return add(x)",
    "import_module": "import importlib\ndef f(x):\n    return importlib.import_module('far').add(x)",
    "cached helper": "import functools\nt = [0]\n@functools.lru_cache(0)\ndef g(x):\n    t[0] += x\n"
    "    return t[0]\ndef f(x):\n    return g(x)",
    "own generator": "import numpy as np\nr = np.random.default_rng(3)\ndef f(x):\n    return x + r.random()",
    "global generators": "import random, numpy as np\n"
    "def f(x):\n    return random.gauss(0, 1) + np.random.randn()",
    "torch module": "import torch\nclass B(torch.nn.Module):\n"
    "    def __init__(self):\n        super().__init__()\n"
    "        self.register_buffer('t', torch.zeros((), dtype=torch.bfloat16))\n"
    "        self.w = torch.nn.Parameter(torch.ones(2))\n        self.opt = torch.optim.Adam([self.w], 0.1)\n"
    "    def forward(self, x):\n        self.t += x\n        (self.w * x).square().sum().backward()\n"
    "        self.opt.step()\n        return float(self.t + self.w.detach().sum() + torch.rand(()))\nf = B()",
}
RANDOM = ("made later", "own generator", "global generators", "torch module")


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "own").mkdir()
    (tmp_path / "lib" / "far.py").write_text(NEIGHBOUR)
    (tmp_path / "own" / "near.py").write_text(NEIGHBOUR)
    monkeypatch.syspath_prepend(tmp_path / "lib")

    def load(source):
        sys.modules.pop("far", None)
        (tmp_path / "own" / "mine.py").write_text(source + "\n")
        return load_object(f"{tmp_path}/own/mine.py:f")

    yield load
    sys.modules.pop("far", None)


def through_a_file(arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    stream.seek(0)
    return dict(np.load(stream, allow_pickle=False))


def steps(copies, f, count, **options):
    return [copies.run(lambda i: f(float(1 + copies.seeds[i or 0])), **options) for _ in range(count)]


@pytest.mark.parametrize("kind", KEEPERS)
def test_each_seed_has_its_own_state_which_a_file_can_hold(load, kind):
    f = load(KEEPERS[kind])
    alone = [steps(Copies([f], [seed]), f, 5) for seed in (0, 1)]
    whole = [[one[0], other[0]] for one, other in zip(*alone, strict=True)]
    assert whole[0] != whole[1]

    copies = Copies([f], [0, 1])
    assert steps(copies, f, 2) == whole[:2]
    measured = steps(copies, f, 2, measuring=0)
    assert measured[0] == measured[1]
    if kind in RANDOM:
        assert measured[0] not in (whole[2], *steps(copies, f, 1, measuring=1))
    else:
        assert measured[0] == whole[2]
    assert not copies.start.changed
    saved = through_a_file(encoded(copies.start, copies.each))
    assert steps(copies, f, 3) == whole[2:]

    again = Copies([f := load(KEEPERS[kind])], [0, 1])
    assert again.start.digest() == copies.start.digest()
    again.each = decoded(again.start, saved)
    assert steps(again, f, 3) == whole[2:]


@pytest.mark.parametrize(
    "kind", [kind for kind in KEEPERS if "torch" not in kind and "global gen" not in kind]
)
def test_a_copy_computes_what_the_function_alone_would(load, kind):
    f = load(KEEPERS[kind])
    assert [each[0] for each in steps(Copies([f], [0]), f, 4)] == [f(1.0) for _ in range(4)]


def test_a_function_with_no_state_gets_no_copies(load):
    f = load(
        "import logging, re, numpy as np\nT, L = np.ones(3), logging.getLogger()\n"
        "f = lambda x: L.debug('') or T[0]"
    )
    copies = Copies([f], [0, 1, 2])
    assert steps(copies, f, 2) == [[1.0]] * 2
    assert copies.each is None
    assert Copies([load("import numpy\nf = lambda x: numpy.mean(x)")], [0, 1]).run(
        lambda i: (i, is_tended())
    ) == [(None, True)]
    assert not is_tended()


def test_state_that_ends_as_it_began_is_still_not_shared(load):
    f = load("last = 0\ndef f(x):\n    global last\n    before, last = last, x\n    return before")
    assert Copies([f], [0, 1]).run(lambda i: f(7), None) == [0, 0]
    assert Copies([f], [0, 1]).run(lambda i: [f(7), f(0)] if i is None else f([7, 0][i])) == [0, 0]


def test_trial_calls_leave_no_trace(load):
    f, dice = load(KEEPERS["neighbour"]), Dice(random.random)
    with untouched(f) as before:
        assert before.remembered is None
        f(np.random.rand())  # noqa: NPY002
        assert before.remembered == "total"
        assert dice.rolled
    assert not dice.rolled
    assert f(1) == 1


@pytest.mark.parametrize(
    ("source", "watched"),
    [
        ("f = lambda: 0", False),
        ("import random\nf = lambda: random.random()", True),
        ("from random import choice\nf = lambda: choice([0])", True),
        ("def f():\n    from random import gauss", True),
    ],
)
def test_another_threads_use_of_random_is_not_held_against_code_that_never_imports_it(load, source, watched):
    dice = Dice(load(source))
    random.random()
    assert dice.rolled == watched


def test_the_digest_changes_with_the_code_and_its_constants(load):
    sources = (
        "c = [1]\nf = lambda x: x + c[0]",
        "c = [2]\nf = lambda x: x + c[0]",
        "c = [1]\nf = lambda x: x - c[0]",
    )
    assert len({Snapshot(load(source)).digest() for source in sources}) == 3


def test_a_function_made_during_the_run_cannot_be_saved(load):
    f = load("later = None\ndef f(x):\n    global later\n    later = lambda: x\n    return x")
    steps(copies := Copies([f], [0]), f, 1)
    with pytest.raises(CannotSave, match="a function in `later`"):
        encoded(copies.start, copies.each)


@pytest.mark.parametrize("named", [["class", "os", "system"], ["class", "pathlib", "Path"], ["eval", "1"]])
def test_a_saved_state_can_name_no_function_and_no_other_class(load, named):
    f = load(KEEPERS["global"])
    steps(copies := Copies([f], [0]), f, 1)
    saved = encoded(copies.start, copies.each)
    described = json.loads(saved["json"].tobytes())
    described["copies"][0]["0"][1][0] = named
    with pytest.raises(ValueError, match="no known kind"):
        decoded(copies.start, saved | {"json": np.frombuffer(json.dumps(described).encode(), np.uint8)})
