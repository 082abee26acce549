"""Installs as users do, outside the checkout, and runs the README's loop from there."""

import os
import shutil
import sys
from importlib.metadata import Distribution

import pytest

from support import ROOT, code_blocks, run

CHECK = """
import sys, uniform_prior
assert reg.stats()["loss"] > 0
hosts = {"timm", "torchvision", "lightning", "transformers", "pytorch_metric_learning", "torchmeta", "scipy"}
assert not hosts & set(sys.modules), hosts & set(sys.modules)
print(uniform_prior.__file__)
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


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_readmes_loop_runs_from_an_installed_copy(requirement, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "data", "build", "dist", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    run(*pip, "--target", site, requirement(source), cwd=tmp_path)

    program = code_blocks(ROOT / "README.md", "python")[0] + CHECK
    location = run(sys.executable, "-c", program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert str(site) in location

    (info,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"uniform_prior", info.name}
    assert (site / "uniform_prior" / "py.typed").is_file()
    assert (info / "licenses" / "LICENSE").is_file()
    assert [line[:7] for line in Distribution.at(info).requires if "extra ==" not in line] == ["torch>="]
