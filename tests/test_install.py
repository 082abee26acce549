"""Installs as users do, outside the checkout, and runs the README's examples from there."""

import os
import re
import shutil
import sys
from importlib.metadata import Distribution

import pytest

from support import ROOT, code_blocks, run

START = """
import sys, torch, uniform_prior
hosts = {"timm", "torchvision", "lightning", "transformers", "pytorch_metric_learning", "torchmeta", "scipy"}
assert not hosts & set(sys.modules), hosts & set(sys.modules)
torch.manual_seed(0)
"""
CHECK = """
assert regularized > plain + 0.03
assert 0.55 < before < after - 0.01
print(uniform_prior.__file__, uniform_prior.__version__)
"""


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    (built,) = (source / "dist").glob("*.whl")
    return built


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_the_readmes_examples_run_from_an_installed_copy(requirement, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "data", "build", "dist", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    run(*pip, "--target", site, requirement(source), cwd=tmp_path)

    blocks = [block for block in code_blocks(ROOT / "README.md", "python") if "import timm" not in block]
    program = "\n".join([START, *blocks, CHECK])
    location = run(sys.executable, "-c", program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert str(site) in location

    (info,) = site.glob("*.dist-info")
    version = Distribution.at(info).version
    assert location.split()[-1] == version
    assert re.search(rf'^version: "?{re.escape(version)}"?$', (ROOT / "CITATION.cff").read_text("utf-8"), re.MULTILINE)
    assert {path.name for path in site.iterdir()} == {"uniform_prior", info.name}
    assert (site / "uniform_prior" / "py.typed").is_file()
    assert (info / "licenses" / "LICENSE").is_file()
    required = [line.partition(">=")[0] for line in Distribution.at(info).requires if "extra ==" not in line]
    assert required == ["torch", "filelock", "tqdm"]
