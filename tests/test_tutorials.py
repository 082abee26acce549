"""The tutorials run, show what they claim, and match their pages."""

import re

import jupytext
import matplotlib
import pytest

from support import ROOT

NAMES = sorted(script.stem for script in (ROOT / "tutorials").glob("*.py"))
SHORT = {
    "few_shot": {"UNLABELLED": 500, "NEW": 450, "STEPS": 25, "TASKS": 50},
    "new_domain": {"STEPS": 300},
    "regularize": {"STEPS": 40, "SEEDS": 2},
    "search_index": {"GALLERY": 400, "QUERIES": 100, "PRETRAINED": False},
}


def few_shot(names):
    assert names["curves"]["trained"][0] > names["curves"]["pixels"][0] + 3


def new_domain(names):
    right, wrong = names["scores"]["all digits"], names["scores"]["only 0 to 2"]
    assert right['class_shares="source"'] > right["old head"] + 10
    assert wrong['class_shares="source"'] < wrong["old head"] - 10


def regularize(names):
    scores = {tuple(by_seed.values()) for by_seed in names["result"].scores.values()}
    assert len(scores) == 5, "each setting changes the training"
    assert min(map(min, scores)) > 25


def search_index(names):
    ours, plain = (names["scores"][name]["map@r"] for name in ("Uniformizer", "unit length"))
    assert ours > plain + (0.1 if names["PRETRAINED"] else 0)


CHECKS = {check.__name__: check for check in (few_shot, new_domain, regularize, search_index)}


def cells_of(name):
    return jupytext.read(ROOT / "tutorials" / f"{name}.py").cells


@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("short", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["short", "whole"])
@pytest.mark.parametrize("name", NAMES)
def test_a_tutorial_runs_and_shows_its_point(name, short, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for cell in cells_of(name):
        if cell.cell_type == "code":
            exec(cell.source, names)
        if short and "parameters" in cell.metadata.get("tags", []):
            assert SHORT[name].keys() <= names.keys()
            names |= SHORT[name]
    CHECKS[name](names)
    names["plt"].close("all")


@pytest.mark.parametrize("name", NAMES)
def test_a_page_holds_its_script_and_its_plots(name):
    page, cells = (ROOT / "docs" / "tutorials" / f"{name}.md").read_text(encoding="utf-8"), cells_of(name)
    missing = [cell.source for cell in cells if cell.source not in page]
    assert not missing, "Run `make tutorials`."
    assert page.count("```python") == sum(cell.cell_type == "code" for cell in cells)
    assert re.findall(r"!\[(.*)\]", page) == [cell.metadata["alt"] for cell in cells if "alt" in cell.metadata] != []
