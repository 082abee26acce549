"""Every Python block under docs/hosts runs: in a program that tests/integrations runs, or here."""

import re

import pytest

from support import ROOT, code_blocks
from torchmeta_support import write_torchmeta_folders

PAGES = ROOT / "docs" / "integrations"
INCLUDE = re.compile(r'--8<-- "(integrations/\w+\.py)(?::(\w+))?"\n')


def trains_the_backbone(names):
    assert names["reg"].stats()["entropy"] > 0
    assert next(names["model"].parameters()).grad.any()


def counts_both_views(names):
    both = names["torch"].cat([names["first"], names["second"]])
    assert names["criterion"].regularizer.stats()["feature_mean"] == pytest.approx(both.mean().item(), abs=1e-6)


def gives_both_shapes(names):
    assert (names["support_images"].shape, names["data"].shape) == ((10, 1, 12, 12), (20, 1, 12, 12))


def defines_a_data_module(names):
    """adapters/test_lightning_tasks.py trains and resumes with it."""
    assert issubclass(names["Episodes"], names["lightning"].LightningDataModule)


def gives_tasks_of_the_data_sets_sizes(names):
    batch = next(iter(names["loader"]))
    assert (batch["train"][0].shape, batch["test"][0].shape) == ((4, 5, 1, 28, 28), (4, 25, 1, 28, 28))
    assert "value" in batch


def learns_the_digits(names):
    assert min(names["scores"].mean(), names["search"].best_score_) > 0.75


# The pages that have literal blocks, and what must hold once those have run in order.
EXECUTED = {
    "episodic_loaders.md": gives_both_shapes,
    "generic.md": trains_the_backbone,
    "lightning.md": defines_a_data_module,
    "metric_learning.md": counts_both_views,
    "sklearn.md": learns_the_digits,
    "torchmeta.md": gives_tasks_of_the_data_sets_sizes,
    "../devices-and-versions.md": trains_the_backbone,
}


@pytest.mark.parametrize("page", sorted(PAGES.rglob("*.md")), ids=lambda page: page.name)
def test_each_python_block_is_included_from_a_program_or_executed(page):
    text, blocks = page.read_text(encoding="utf-8"), code_blocks(page, "python")
    fences = re.findall(r"^[ >]*(?:```|~~~).*", text, re.MULTILINE)
    assert set(fences[::2]) <= {"```python", "```sh", "```text"}, "other fences would hide Python from this test"
    for block in blocks:
        if not (include := INCLUDE.fullmatch(block)):
            assert "8<" not in block, "an include is one line, alone in its block"
            assert page.relative_to(PAGES).as_posix() in EXECUTED, f"nothing runs this block:\n{block}"
            continue
        program, section = include.groups()
        source = (ROOT / program).read_text(encoding="utf-8")
        assert not section or re.findall(rf"# --8<-- \[(\w+):{section}\]$", source, re.MULTILINE) == ["start", "end"]
        assert f"](../../{program})" in text, "GitHub does not expand includes, so link the program"


@pytest.mark.parametrize("page", EXECUTED)
def test_the_literal_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "torchmeta.md":
        write_torchmeta_folders(tmp_path / "data")
    names = {}
    for block in code_blocks(PAGES / page, "python"):
        if not INCLUDE.fullmatch(block):
            exec(block, names)
    EXECUTED[page](names)
