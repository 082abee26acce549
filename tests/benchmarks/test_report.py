import dataclasses
import re
import shutil
from importlib import import_module

import pytest

import report
from common.harness import Results, main
from common.harness.claims import findings
from common.headlines import headline_table
from toy_benchmark import BENCHMARK


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project") / "results"
    main(BENCHMARK, ["--out", str(folder), "--device", "cpu", "--workers", "1", "--steps", "5"])
    return folder


@pytest.fixture(scope="module")
def generated():
    return report.pages(report.declared_benchmarks(), report.RESULTS, report.PAGE)


def test_the_pages_are_what_the_committed_results_generate(generated):
    written = {path: path.read_text(encoding="utf-8") for path in [report.PAGE, *report.PAGE.parent.glob("results/*")]}
    assert written == generated, "run: python benchmarks/report.py, and delete the page of a script that is gone"


def test_the_overview_has_every_table_of_results_and_leads_to_every_script(generated):
    first, second = generated[report.PAGE].split("## Divergent Search")
    assert set(re.findall(r"\[Table (.*?)\]", first)) == {"1", "2.1", "2.2", "3.1", "3.2", "4", "5"}
    assert re.findall(r"\[Table (.*?)\]", second) == ["2", "3", "4"]
    assert all(f"(results/{path.name})" in first + second for path in generated if path != report.PAGE)


def test_the_readmes_table_is_generated_and_agrees_with_the_pages(generated):
    lines = report.published_headlines()
    assert report.README.read_text(encoding="utf-8") == report.readme(lines), "run: python benchmarks/report.py"
    openings = "".join(text.split("\n\n")[1] for text in generated.values())
    for name in ("adapt_head", "FewShotClassifier", "Uniformizer", "train_encoder", "UniformityRegularizer"):
        (row,) = (row for row in headline_table(lines).splitlines() if f"[`{name}`]" in row)
        assert row.split("|")[2].strip() in openings


def test_every_published_picture_of_a_scripts_own_has_a_caption():
    for benchmark in report.declared_benchmarks():
        assert {path.name.split(".")[2] for path in report.RESULTS.glob(f"{benchmark.name}.*.*.png")} <= {
            *benchmark.captions
        }


def test_a_benchmark_has_its_scripts_name():
    assert all(import_module(benchmark.name).BENCHMARK is benchmark for benchmark in report.declared_benchmarks())


def test_committed_results_hold_no_paths_and_come_from_the_current_revision():
    for path in report.RESULTS.glob("*.jsonl"):
        assert not re.search(r'[" ](/\w+/|[A-Z]:\\\\)', path.read_text(encoding="utf-8")), path.name
    for benchmark in report.declared_benchmarks():
        for results in Results.load_all(benchmark, report.RESULTS):
            assert {record["revision"] for record in results.records} == {benchmark.revision}, benchmark.name


def test_a_page_opens_with_the_verdict_and_names_its_method(published):
    page, _, overview = report.pages([BENCHMARK], published, published.parent / "results.md").values()
    assert page.split("\n\n")[1].startswith("Table 1. Does decay matter? ")
    assert re.search(
        r"\*\*.* small runs.*\*\*\s+.*`python benchmarks/toy_benchmark.py --scale cpu --steps 5`", overview
    )
    command = "python benchmarks/toy_benchmark.py --scale cpu --device cpu --steps 5 --seeds 3 --only slow: fast:"
    assert f"\n{command}\n" in page
    assert "**fast**, with 3 seeds." in page
    assert "**All experiments:** a line." in page
    assert re.search(r"\| fast +\|.*\| \+0.25 +\| inconclusive", page)
    assert re.search(r"\| absent .* not run", page)
    assert "](toy_benchmark.cpu.png)" in page


def test_a_script_without_results_says_so(tmp_path):
    page, _, overview = report.pages([BENCHMARK], tmp_path, tmp_path / "results.md").values()
    assert "No results are published." in page
    assert "This has not been run." in overview


def test_smoke_results_and_unknown_files_are_refused(published, tmp_path):
    with pytest.raises(ValueError, match=r"toy_benchmark\.cpu\.jsonl"):
        report.pages([dataclasses.replace(BENCHMARK, name="other")], published, tmp_path)
    shutil.copy(published / "toy_benchmark.cpu.jsonl", tmp_path / "toy_benchmark.smoke.jsonl")
    with pytest.raises(ValueError, match="smoke"):
        report.pages([BENCHMARK], tmp_path, tmp_path)


def test_short_runs_never_refute_the_divergent_search():
    (search,) = (benchmark for benchmark in report.declared_benchmarks() if benchmark.name == "divergent_fewshot")
    scales = [results for results in Results.load_all(search, report.RESULTS) if results.scale == "cpu"]
    lenient = dataclasses.replace(
        search, claims=[dataclasses.replace(c, needs_paper_scale=False) for c in search.claims]
    )
    assert "not reproduced" in {finding.verdict for finding in findings(lenient, scales)}
    assert "not reproduced" not in {finding.verdict for finding in findings(search, scales)}
