"""The manual's examples run, and its links and list of names are whole."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import robowin
from robowin.cli.demo import SIMULATED_EPISODES
from robowin.cli.simulation import simulate

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
GUIDE = ROOT / "docs/guide.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Installing and testing are what .ci/run itself does, and the benchmarks take hours.
LEFT_TO_OTHERS = re.compile(r"^(pip|python3? -m pip|python benchmarks|python -m benchmarks)\b.*\n", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)")


def examples(page):
    """The `(language, code)` of each example."""
    found = EXAMPLE.findall(page.read_text(encoding="utf-8"))
    kept = [(language, LEFT_TO_OTHERS.sub("", code)) for language, code in found]
    return [(language, code) for language, code in kept if code]


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def as_case(page):
    marks = [pytest.mark.slow] if any(language == "sh" for language, _ in examples(page)) else []
    return pytest.param(page, id=page.name, marks=[*marks, pytest.mark.install] if page == README else marks)


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    """A folder with the dataset that `robowin demo` leaves."""
    folder = tmp_path_factory.mktemp("docs")
    simulate(folder / "robowin-demo/dataset", SIMULATED_EPISODES)
    return folder


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if examples(page)])
def test_examples_run_as_typed(page, after_the_demo, tmp_path, monkeypatch):
    """The README and the guide start with no data, and the other pages with the dataset of `robowin demo`."""
    if page.name in ("guide.md", "training.md"):
        pytest.importorskip("lerobot")
    if page.name == "lightning.md":
        pytest.importorskip("lightning")
        pytest.importorskip("accelerate")
    if page.name == "formats.md":
        pytest.importorskip("zarr", minversion="3")
    if page == GUIDE:
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
        monkeypatch.setattr(sys, "path", sys.path.copy())  # The guide adds to it.
    elif page != README:
        shutil.copytree(after_the_demo, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    namespace = {"__name__": "example"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            subprocess.run(["bash", "-ec", code], check=True, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in LINK.findall(read_prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = README.read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in robowin.__all__ if not re.search(rf"`{name}\b", reference)] == []
    assert all(getattr(robowin, name).__doc__ for name in robowin.__all__)
