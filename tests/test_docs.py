"""Every python and bash block of the README and docs runs, and every link leads somewhere.

A comment on the line before a block changes that: `<!-- not run: why -->`, `<!-- exit: 1 -->`, or
`<!-- output -->` before a text block whose lines the previous block must have printed.
"""

import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rl4llm.estimators.catalogue import CATALOGUE

ROOT = Path(__file__).parents[1]
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "reference.py")))
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
SLOW = ("audit", "trainers", "models", "sweeps", "tasks", "training", "choosing", "probe", "tutorial")
BETWEEN = "--- next block ---"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def run(command, folder, status=0):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == status, f"{command[-1]}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
    return done.stdout


def run_page(text, folder):
    """Bash blocks one by one, then the python blocks as one program."""
    blocks = [block for block in BLOCK.findall(text) if not block[0].startswith("not run:")]
    printed, python = {}, {}
    for index, (mark, language, code) in enumerate(blocks):
        assert language, f"name the language of this block:\n{code}"
        if language == "bash":
            status = int(mark.removeprefix("exit:")) if mark.startswith("exit:") else 0
            printed[index] = run(["bash", "-euo", "pipefail", "-c", code], folder, status)
        elif language == "python":
            python[index] = code
    if python:
        (folder / "page.py").write_text(f"print({BETWEEN!r})\n".join(python.values()), encoding="utf-8")
        printed |= zip(python, run([sys.executable, "page.py"], folder).split(BETWEEN), strict=True)
    for index, (mark, _, shown) in enumerate(blocks):
        for line in shown.splitlines() * (mark == "output"):
            assert " ".join(line.split()) in " ".join(printed[index - 1].split()), f"not printed: {line}"


def tier(page):
    """`make test` runs the pages that a new user starts from."""
    quick = page.parent.name != "evidence" and page.stem not in SLOW
    return pytest.param(page, marks=[pytest.mark.slow] * (not quick), id=str(page.relative_to(ROOT)))


@pytest.mark.parametrize("page", [tier(page) for page in PAGES])
def test_code_blocks_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run_page(page.read_text(encoding="utf-8"), tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "```bash\nfalse\ntrue\n```",
        "```python\n1 / 0\n```",
        "```bash\necho 1\n```\n<!-- output -->\n```text\n2\n```",
    ],
)
def test_a_broken_page_fails(text, tmp_path):
    with pytest.raises(AssertionError):
        run_page(text, tmp_path)


@each_page
def test_links(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page for page in PAGES[3:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_what_the_code_gives(name):
    pytest.importorskip("trl")
    assert (reference.FOLDER / name).read_text(encoding="utf-8") == reference.text_of(name), "run make docs"


def undescribed(function):
    entries = re.findall(r"^\s+(\*{0,2}\w[\w, *]*):", (function.__doc__ or "").partition("Args:")[2], re.M)
    return set(inspect.signature(function).parameters) - set(re.findall(r"\w+", " ".join(entries)))


def test_every_public_function_describes_each_argument():
    pytest.importorskip("trl")
    functions = {name: thing for _, name, thing in reference.public_objects() if inspect.isfunction(thing)}
    assert len(functions) > 40
    assert {name: missing for name, each in functions.items() if (missing := undescribed(each))} == {}
    assert undescribed(run) == {"command", "folder", "status"}


def test_every_estimator_has_a_formula_and_a_source():
    assert [name for name, entry in CATALOGUE.items() if not (entry.formula and entry.source)] == []
