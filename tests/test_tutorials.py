"""The README and the tutorials run cell by cell in IPython, show what they claim, and match their pages."""

import re

import jupytext
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from support import ROOT, code_blocks

NAMES = sorted(script.stem for script in (ROOT / "tutorials").glob("*.py"))
SHORT = {
    "few_shot": {"BACKBONE": "test_vit", "PRETRAINED": False},
    "new_domain": {"STEPS": 300},
    "regularize": {"STEPS": 150, "SEEDS": 2},
    "search_index": {"GALLERY": 400, "QUERIES": 100, "PRETRAINED": False},
}


CHECKS = {
    "few_shot": """
given = {tuple(map(int, path.stem.split("-"))): name for path, name in zip(photos.paths, names)}
regions = {"sky": product((0, 1, 2), range(9, 13)), "tower": product((3, 5, 7), range(4, 8))}
regions["trees"] = product((7, 9), range(11, 16))
right = [given[tile] == name for name, tiles in regions.items() for tile in tiles]
assert sum(right) / len(right) > (0.9 if PRETRAINED else 0.5)
""",
    "new_domain": """
right, wrong = scores["all digits"], scores["only 0 to 2"]
assert right['class_shares="source"'] > right["old head"] + 10
assert wrong['class_shares="source"'] < wrong["twenty labels"] - 10
assert all(each["twenty labels"] > each["old head"] + 5 for each in scores.values())
""",
    "regularize": """
by_setting = {tuple(by_seed.values()) for by_seed in result.scores.values()}
assert len(by_setting) == len(result.scores), "each setting changes the training"
assert min(result.scores["regularizer"].values()) > max(result.scores["none"].values()) + 5
""",
    "search_index": """
assert scores["Uniformizer"]["map@r"] > scores["unit length"]["map@r"] + 0.1 * PRETRAINED
""",
}


def run_in_a_kernel(sources, folder):
    """What the cells print. None may warn."""
    strict = "import warnings; warnings.filterwarnings('error', category=UserWarning, module='uniform_prior|__main__')"
    seeded = "import torch; torch.manual_seed(0); del torch"  # the short runs' backbones have random weights
    notebook = new_notebook(cells=[new_code_cell(source) for source in (strict, seeded, *sources)])
    NotebookClient(notebook, kernel_name="python3", startup_timeout=300).execute(cwd=folder)
    return "".join(out.text for cell in notebook.cells for out in cell.outputs if out.get("name") == "stdout")


def cells_of(name):
    return jupytext.read(ROOT / "tutorials" / f"{name}.py").cells


@pytest.mark.parametrize("short", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["short", "whole"])
@pytest.mark.parametrize("name", NAMES)
def test_a_tutorial_runs_and_shows_its_point(name, short, tmp_path):
    sources = []
    for cell in cells_of(name):
        if cell.cell_type == "code":
            sources.append(cell.source)
        if short and "parameters" in cell.metadata.get("tags", []):
            sources.append(f"assert set({list(SHORT[name])}) <= set(globals()); globals().update({SHORT[name]})")
    run_in_a_kernel([*sources, CHECKS[name]], tmp_path)


def test_the_readme_prints_the_figures_that_it_shows(tmp_path):
    blocks = [block for block in code_blocks(ROOT / "README.md", "python") if "import timm" not in block]
    printed, shown = (
        re.findall(r"(\d+)%", text) for text in (run_in_a_kernel(blocks, tmp_path), "".join(blocks).replace(":.0%", ""))
    )
    assert len(shown) == 4
    assert list(map(int, printed)) == pytest.approx(list(map(int, shown)), abs=4)


def test_passes_in_separate_statements_and_cells_all_count(tmp_path):
    setup = """
import gc, weakref, torch
from uniform_prior import FeatureL2, UniformityRegularizer
model, views = torch.nn.Linear(4, 4), torch.randn(3, 8, 4)
reg = UniformityRegularizer(model, divergence=FeatureL2(), weight=1)
"""
    passes = ["first = model(views[0])", "second = model(views[1])\nthird = model(views[2])\nterm = reg()"]
    check = "torch.testing.assert_close(term, torch.cat([first, second, third]).square().mean())"
    finished_run = """
def run():
    model = torch.nn.Linear(4, 4)
    reg = UniformityRegularizer(model)
    (model(views[0]).sum() + reg()).backward()
    model(views[1])
    return weakref.ref(model)
gone = run()
gc.collect()
assert gone() is None
"""
    run_in_a_kernel([setup, *passes, check, finished_run], tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_a_page_holds_its_script_and_its_plots(name):
    page, cells = (ROOT / "docs" / "tutorials" / f"{name}.md").read_text(encoding="utf-8"), cells_of(name)
    missing = [cell.source for cell in cells if cell.source not in page]
    assert not missing, "Run `make tutorials`."
    assert page.count("```python") == sum(cell.cell_type == "code" for cell in cells)
    assert re.findall(r"!\[(.*)\]", page) == [cell.metadata["alt"] for cell in cells if "alt" in cell.metadata] != []
