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


def regularizes_a_trained_model(names):
    assert names["reg"].stats()["entropy"] > 0


def uniformizes_a_trained_model(names):
    regularizes_a_trained_model(names)
    loaded = names["SentenceTransformer"]("runs/uniformized", trust_remote_code=True)
    assert isinstance(loaded[-1], names["UniformizerModule"])
    assert loaded.encode(names["questions"]) == pytest.approx(names["model"].encode(names["questions"]), abs=1e-4)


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
    assert min(names["scores"].mean(), names["pipeline"].score(names["X"][300:], names["y"][300:])) > 0.75


# The pages that have literal blocks, and what must hold once those have run in order.
EXECUTED = {
    "episodic_loaders.md": gives_both_shapes,
    "generic.md": trains_the_backbone,
    "lightning.md": defines_a_data_module,
    "metric_learning.md": trains_the_backbone,
    "sentence_transformers.md": uniformizes_a_trained_model,
    "sklearn.md": learns_the_digits,
    "timm.md": trains_the_backbone,
    "torchmeta.md": gives_tasks_of_the_data_sets_sizes,
    "transformers.md": regularizes_a_trained_model,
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


@pytest.mark.parametrize("page", sorted(PAGES.rglob("*.md")), ids=lambda page: page.name)
def test_the_first_block_is_whole_and_an_excerpt_is_called_one(page):
    excerpts = re.findall(r'((?:.+\n)+)\n```python\n--8<-- "[^"]+:\w+"', page.read_text(encoding="utf-8"))
    assert all("excerpt" in introduction for introduction in excerpts)
    include = INCLUDE.fullmatch(code_blocks(page, "python")[0])
    assert not (include and include[2]), "a reader copies the first block, so it must run by itself"


def write_small_bert(folder):
    """A folder of that name takes the place of the download."""
    from transformers import AutoTokenizer, BertConfig, BertModel

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "about", "card", "cash", "fee", "loan", "pin", "refund"]
    config = BertConfig(vocab_size=len(words), hidden_size=24, intermediate_size=24, num_hidden_layers=1)
    BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


@pytest.mark.parametrize("page", EXECUTED)
def test_the_literal_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "torchmeta.md":
        write_torchmeta_folders(tmp_path / "data")
    if page.endswith("transformers.md"):
        write_small_bert(tmp_path / "sentence-transformers" / "all-MiniLM-L6-v2")
    names = {}
    for block in code_blocks(PAGES / page, "python"):
        if not INCLUDE.fullmatch(block):
            exec(block, names)
    EXECUTED[page](names)
