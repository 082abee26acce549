"""Writes docs/results.md, docs/results/, and the README's table and picture, from benchmarks/results/."""

import argparse
import importlib
import re
from collections.abc import Sequence
from pathlib import Path

from common.harness import Benchmark, Results
from common.harness.pages import page
from common.harness.summary import Answer, answers, summary
from common.harness.tables import as_text
from common.headlines import Headline, draw, headline_table, headlines
from common.speed.page import page as speed_page

SCRIPTS = Path(__file__).resolve().parent
RESULTS = SCRIPTS / "results"
PAGE = SCRIPTS.parent / "docs" / "results.md"
README = SCRIPTS.parent / "README.md"

INTRODUCTION = """\
# Did the papers' results hold?

Each entry answers the question behind one table of [the papers](references.md), from our stored runs. Brackets hold
95% intervals, and [Benchmarks](benchmarks.md#verdicts) explains the verdicts. **A small run is not the paper's
protocol, and cannot refute the paper.** It has a smaller model, less data or fewer steps, so compare the differences
rather than the scores."""
NOTE = """\
This page is generated from the stored runs of `benchmarks/{}.py`. Brackets hold 95% intervals, which one seed does not
give, and ± marks the standard deviation over seeds. [Benchmark methods](../benchmark-methods.md) says how the settings
were chosen, and [Benchmarks](../benchmarks.md#verdicts) how the results are judged."""


def declared_benchmarks() -> list[Benchmark]:
    """Those of the scripts beside this one."""
    scripts = [path for path in sorted(SCRIPTS.glob("*.py")) if "\nBENCHMARK = " in path.read_text(encoding="utf-8")]
    return [importlib.import_module(path.stem).BENCHMARK for path in scripts]


def pages(benchmarks: Sequence[Benchmark], folder: Path, overview: Path) -> dict[Path, str]:
    """The overview, and a page for each script in a folder of the same name."""
    allowed = {f"{benchmark.name}.{scale}.jsonl" for benchmark in benchmarks for scale in ("cpu", "paper")}
    if strays := sorted({path.name for path in folder.glob("*.jsonl")} - allowed):
        raise ValueError(
            f"{folder} holds {', '.join(strays)}. Only SCRIPT.cpu.jsonl and SCRIPT.paper.jsonl belong there."
        )
    texts, others, home = {}, [], overview.with_suffix("")
    papers: dict[str, list[tuple[Answer, str]]] = {}
    for each in benchmarks:
        scales, link = Results.load_all(each, folder), f"{home.name}/{each.name}.md"
        texts[overview.parent / link] = page(each, scales, home, note=NOTE.format(each.name))
        for answer in (found := answers(each, scales)):
            papers.setdefault(each.paper_title, []).append((answer, link))
        others += [] if found else [f"- [{each.title}]({link}). {as_text(summary(each, scales)[0])}"]

    texts[home / "speed.md"] = speed_page(folder)
    others.append(f"- [Speed]({home.name}/speed.md) has the time and memory of each method.")

    parts = [INTRODUCTION]
    for title, rows in sorted(papers.items(), reverse=True):
        parts += [f"## {title}", *(_entry(*row) for row in sorted(rows, key=lambda row: row[0].source))]
    return texts | {overview: "\n\n".join([*parts, "## Beyond the papers", *others]) + "\n"}


def _entry(answer: Answer, link: str) -> str:
    evidence = answer.evidence and f" {answer.evidence} The command is `{answer.command}`."
    return f"### [{answer.source}]({link}): {answer.question}\n\n**{answer.verdict}**{evidence}"


def published_headlines() -> list[Headline]:
    found = (results for each in declared_benchmarks() for results in Results.load_all(each, RESULTS))
    return headlines({results.benchmark.name: results for results in found if results.scale == "cpu"})


def readme(lines: Sequence[Headline]) -> str:
    marked = re.compile(r"(<!-- report.py writes this table -->\n\n).*?(?=\n\n)", re.DOTALL)
    text, count = marked.subn(lambda found: found[1] + headline_table(lines), README.read_text(encoding="utf-8"))
    if not count:
        raise ValueError(f"{README} lacks the comment that marks its table. Restore it from git.")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="folder of result files and figures")
    parser.add_argument("--page", type=Path, default=PAGE, help="the overview, beside a folder of the other pages")
    arguments = parser.parse_args()
    try:
        for path, text in pages(declared_benchmarks(), arguments.results.resolve(), arguments.page.resolve()).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        if (arguments.results.resolve(), arguments.page.resolve()) == (RESULTS, PAGE):
            lines = published_headlines()
            README.write_text(readme(lines), encoding="utf-8")
            draw(lines, RESULTS / "headlines.png")
    except (ValueError, OSError) as error:
        raise SystemExit(f"report: {error}") from error
    print(f"Wrote {arguments.page}")
