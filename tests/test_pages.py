"""The gallery and an audit page, opened from disk in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rl4llm.experiments import NAMES, catalogue
from tests.experiments.measured import data

BUGS = Path(__file__).parents[1] / "examples" / "losses" / "bugs.py"
FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--allow-file-access-from-files",
    "--enable-logging=stderr", "--disable-dev-shm-usage", "--dump-dom",
)  # fmt: skip
# The pages allow no script, so this one frames them at a desktop's and a phone's width and looks in.
INSPECTOR = """<!doctype html><meta charset="utf-8">
<iframe src="PAGE" width="1280" height="900"></iframe><iframe src="PAGE" width="390" height="800"></iframe>
<output></output>
<script>
onload = () => {
  const frames = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
  const page = frames[0], all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("output").textContent = JSON.stringify({
    text: page.body.innerText,
    images: all("img, figure svg").map(each => each.naturalWidth !== 0 && each.clientHeight > 100),
    overflows: frames.some(each => each.documentElement.scrollWidth > each.documentElement.clientWidth),
    links: all("a").map(link => link.getAttribute("href")),
    ids: all("[id]").map(element => element.id),
    fetched: all("script, link, [src]:not([src^='data:'])").length,
  });
};
</script>"""


@pytest.fixture
def browse(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium")

    def inspect(page):
        inspector = tmp_path / "inspector.html"
        inspector.write_text(INSPECTOR.replace("PAGE", page.as_uri()), encoding="utf-8")
        as_root = ["--no-sandbox"] * (os.geteuid() == 0)
        command = [browser, *FLAGS, *as_root, f"--user-data-dir={tmp_path / 'profile'}", inspector.as_uri()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True)
        seen = json.loads(html.unescape(re.search("<output>(.*)</output>", done.stdout, re.S)[1]))
        return seen | {"console": [line for line in done.stderr.splitlines() if "CONSOLE" in line]}

    return inspect


def assert_sound(seen):
    assert (seen["console"], seen["fetched"], seen["overflows"]) == ([], 0, False)


@pytest.mark.slow
def test_the_gallery(cli, browse, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "measure", data)
    folder = tmp_path / "gallery"
    done = cli("experiment", "all", "--out", folder, "--json")
    assert done.status == 0, done.err
    # Moved away from its neighbours, the page still has to show everything.
    seen = browse(Path(shutil.copy(folder / "index.html", tmp_path)))
    assert_sound(seen)
    assert seen["images"] == [True] * len(NAMES)
    for entry in done.json["experiments"]:
        for sentence in (entry["question"], *entry["answer"], *(each["what"] for each in entry["quoted"])):
            assert sentence in seen["text"]
        assert [Path(path).is_file() for path in entry["files"]] == [True] * 3
    assert [link[1:] in seen["ids"] for link in seen["links"]] == [True] * len(NAMES)


def test_an_audit_page(cli, browse, tmp_path):
    pytest.importorskip("torch")
    done = cli("audit", f"{BUGS}:padding", "--out", tmp_path / "audit", "--json")
    assert done.status == 1, done.err
    seen = browse(tmp_path / "audit" / "audit.html")
    assert_sound(seen)
    failed = [check for check in done.json["checks"] if check["status"] == "fail"]
    assert failed
    for check in failed:
        assert " ".join(check["summary"].split()) in seen["text"]


def test_a_broken_page_is_caught(browse, tmp_path):
    page = tmp_path / "broken.html"
    page.write_text(
        """<meta http-equiv="Content-Security-Policy" content="img-src 'none'">
        <img src="missing.png"><p style="width: 900px">wide</p>"""
    )
    seen = browse(page)
    assert (seen["images"], seen["fetched"], seen["overflows"]) == ([False], 1, True)
    assert seen["console"]
