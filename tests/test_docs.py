import pkgutil
import re
from importlib import import_module

import pytest

import uniform_prior
from support import ROOT, code_blocks, public_modules, run_page

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_page_on_the_regularizer_runs_and_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page("docs/regularizer.md")["reg"].state_dict()["steps"] > 0


def test_the_page_on_new_classes_runs_and_gains(tmp_path, monkeypatch):
    pytest.importorskip("mlxtend")
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/new-classes.md")
    assert names["after"] > names["before"] + 0.01


def test_the_page_on_extending_runs_in_few_lines_and_its_divergence_works():
    names = {}
    for block in code_blocks(ROOT / "docs/extending.md", "python"):
        assert len(block.splitlines()) < 30
        exec(block, names)
    assert names["reg"].stats()["feature_std"] == pytest.approx(0.58, abs=0.06)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_sections(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        generated = target.parent.name == "reference"  # `make docs` checks its anchors
        assert not section or generated or section in sections_of(target)


def sections_of(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_navigation_lists_every_page_once():
    """Zensical checks links, but not this."""
    listed = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(page.relative_to(ROOT).as_posix() for page in PAGES)


def test_the_site_gives_linked_source_files_a_page_and_leaves_code_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    site = import_module("assemble_site")
    monkeypatch.setattr(site, "ROOT", tmp_path)
    monkeypatch.setattr(site, "PAGES", pages := tmp_path / "pages")
    (tmp_path / "docs").mkdir()
    for name in ("run.py", "plot.png", "README.md", "docs/site.css"):
        (tmp_path / name).write_text(name)
    (tmp_path / "docs/a.md").write_text("[a](../run.py) ![b](../plot.png) [c](../README.md) `layers[0](x)`")
    site.main()
    assert (pages / "docs/a.md").read_text() == "[a](../run.py.md) ![b](../plot.png) [c](../README.md) `layers[0](x)`"
    assert '--8<-- "run.py"' in (pages / "run.py.md").read_text()
    assert (pages / "plot.png").read_text() == "plot.png"


def test_the_reference_covers_every_public_module_and_the_index_every_top_level_name():
    reference = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    assert set(public_modules()) <= set(re.findall(r"^::: (.*)", reference, re.MULTILINE))
    index = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"#uniform_prior\.(\w+)\)", index)) == sorted(uniform_prior.__all__)


@pytest.mark.parametrize(
    ("name", "constant"),
    [
        ("UniformityRegularizer", "regularizer.state:FORMAT_VERSION"),
        ("Uniformizer", "transfer.uniformizer:Uniformizer.FORMAT_VERSION"),
        ("FewShotClassifier", "transfer.few_shot:FewShotClassifier.FORMAT_VERSION"),
        ("NearestMean", "transfer.nearest_mean:NearestMean.FORMAT_VERSION"),
        ("AdaptedHead", "transfer.adapted_head:AdaptedHead.FORMAT_VERSION"),
        ("ConvEncoder", "tasks.encoder.network:FORMAT_VERSION"),
        ("train_encoder", "tasks.encoder.checkpoint:VERSION"),
        ("DivergentTaskSampler", "tasks.sampler:FORMAT_VERSION"),
        ("Reptile", "tasks.reptile:FORMAT_VERSION"),
        ("Adda", "adapters.adda:_FORMAT"),
        ("compare", "comparison.storage:VERSION"),
    ],
)
def test_the_list_of_stored_formats_gives_the_versions_in_the_code(name, constant):
    (listed,) = re.findall(rf"^\| `{name}`.*\| (\d+) \|$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert int(listed) == pkgutil.resolve_name(f"uniform_prior.{constant}")


def test_the_citation_names_this_version():
    assert f"version {uniform_prior.__version__}}}" in (ROOT / "docs/references.md").read_text(encoding="utf-8")


def test_the_manual_stays_short_enough_to_read():
    generated = ("results", "results.md", "reference")
    written = [page for page in PAGES if not any(page.is_relative_to(ROOT / "docs" / name) for name in generated)]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in written) <= 22_000


def test_the_gains_under_what_to_use_when_are_those_of_the_results():
    section = (ROOT / "README.md").read_text(encoding="utf-8").split("## What to use when")[1].split("\n## ")[0]
    gains = re.findall(r"\+\d+\.\d", re.sub(r"\[.*?\]", "", section))  # a linked figure has a page of its own
    results = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert len(gains) > 5
    assert [gain for gain in gains if f"{gain} [" not in results] == []
