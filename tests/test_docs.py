import re
import shlex

import pytest

from support import ROOT, code_blocks, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/regularizer.md"])
def test_the_python_blocks_run_in_order_and_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in code_blocks(ROOT / page, "python"):
        exec(block, names)
    assert names["reg"].state_dict()["adam_steps"] > 0


def test_the_readmes_make_commands_resolve():
    lines = [line for block in code_blocks(ROOT / "README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("make ")]
    assert {command[1] for command in commands} >= {"demo", "test", "bench"}
    for command in commands:
        plan = run(*command, "--dry-run", "--always-make")
        assert "-m venv" in plan
        assert all((ROOT / script).is_file() for script in re.findall(r"benchmarks/\S+\.py", plan))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
