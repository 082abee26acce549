"""Writes docs/results.md, and the README's table and picture, from the result files in benchmarks/results/."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from common.harness import Benchmark, Results
from common.harness.claims import MIN_SEEDS, VERDICTS, findings
from common.harness.tables import as_text, cells_table, claims_table, metric_tables, table
from common.harness.training import LATE_SHARE
from common.headlines import Headline, draw, headline_table, headlines

SCRIPTS = Path(__file__).resolve().parent
RESULTS = SCRIPTS / "results"
PAGE = SCRIPTS.parent / "docs" / "results.md"
README = SCRIPTS.parent / "README.md"

INTRODUCTION = f"""\
# Results

Our figures beside the papers'. `python benchmarks/report.py` writes this page from the files in
`benchmarks/results/`, so do not edit it. [Benchmarks](benchmarks.md) shows how to run them again.

Every variant of a cell runs with the same seeds. A difference is the mean over those pairs, with Student's 95%
interval, which is not corrected for the number of comparisons. A run has converged when the last fifth of its
validation curve, or else of its training loss, holds at most {LATE_SHARE:.0%} of that curve's gain, and it
ends better than it began. A variant has converged when most of its runs have.

| Verdict | When |
| --- | --- |
| reproduced | The baseline converged, and the interval excludes zero and reaches the paper's effect |
| not reproduced | The baseline and the method converged, and the whole interval falls short of the paper's effect |
| inconclusive | Any other outcome, fewer than {MIN_SEEDS} seeds, or far too little training to refute the claim |
| not run | No published run covers the claim |

A verdict holds for the cell as we ran it. Where its data, model or schedule departs from the paper's, as each section
lists, it says whether the effect carries over to that setting, and absolute scores cannot be compared."""


def declared_benchmarks() -> list[Benchmark]:
    """Those of the scripts beside this one."""
    scripts = [path for path in sorted(SCRIPTS.glob("*.py")) if "\nBENCHMARK = " in path.read_text(encoding="utf-8")]
    return [importlib.import_module(path.stem).BENCHMARK for path in scripts]


def page(benchmarks: Sequence[Benchmark], folder: Path, page_folder: Path) -> str:
    published = {benchmark.name: Results.load_all(benchmark, folder) for benchmark in benchmarks}
    allowed = {f"{name}.{scale}.jsonl" for name in published for scale in ("cpu", "paper")}
    if strays := sorted({path.name for path in folder.glob("*.jsonl")} - allowed):
        raise ValueError(
            f"{folder} holds {', '.join(strays)}. Only SCRIPT.cpu.jsonl and SCRIPT.paper.jsonl belong there."
        )

    parts = [INTRODUCTION, "## Summary", _summary(benchmarks, published)]
    for benchmark in benchmarks:
        parts += _section(benchmark, published[benchmark.name], page_folder)
    return "\n\n".join(parts) + "\n"


def published_headlines() -> list[Headline]:
    found = (results for each in declared_benchmarks() for results in Results.load_all(each, RESULTS))
    return headlines({results.benchmark.name: results for results in found if results.scale == "cpu"})


def readme(lines: Sequence[Headline]) -> str:
    marked = re.compile(r"(<!-- report.py writes this table -->\n\n).*?(?=\n\n)", re.DOTALL)
    text, count = marked.subn(lambda found: found[1] + headline_table(lines), README.read_text(encoding="utf-8"))
    if not count:
        raise ValueError(f"{README} lacks the comment that marks its table. Restore it from git.")
    return text


def _summary(benchmarks: Sequence[Benchmark], published: dict[str, list[Results]]) -> str:
    lines = []
    for benchmark in benchmarks:
        scales = published[benchmark.name]
        counts = Counter(finding.verdict for finding in findings(benchmark, scales))
        ran = ", ".join(results.scale for results in scales) or "none"
        lines.append([benchmark.name, benchmark.title, ran, *(str(counts[verdict]) for verdict in VERDICTS)])
    return table(["Script", "Subject", "Scales run", *(verdict.capitalize() for verdict in VERDICTS)], lines)


def _section(benchmark: Benchmark, scales: Sequence[Results], page_folder: Path) -> Iterator[str]:
    yield f"## {benchmark.name}"
    yield f"{benchmark.title}." + ("" if scales else " No results are published.")
    if benchmark.claims:
        yield claims_table(benchmark, findings(benchmark, scales))
    for results in scales:
        yield f"### {benchmark.name} at the {results.scale} scale"
        yield _provenance(results)
        yield cells_table(results)
        yield from metric_tables(benchmark, results)
        for figure in sorted(results.folder.glob(f"{benchmark.name}.{results.scale}.*png")):
            yield f"![{figure.stem}]({quote(Path(os.path.relpath(figure, page_folder)).as_posix())})"


def _provenance(results: Results) -> str:
    records = results.records
    seeds = sorted({len(row.records) for row in results.rows})
    minutes = sum(record["seconds"] for record in records) / 60
    return "\n".join(
        [
            f"- Command: {_distinct(_commands(results))}",
            f"- Seeds: {seeds[0]}" + (f" to {seeds[-1]}" if len(seeds) > 1 else "") + " for each variant",
            f"- Hardware: {_distinct(as_text(record['hardware']['name']) for record in records)}",
            f"- Time: {minutes:,.0f} minutes of wall time, summed over {len(records)} runs that shared the machine",
            f"- Versions: {_distinct(f'{name} {v}' for record in records for name, v in record['versions'].items())}",
        ]
    )


def _commands(results: Results) -> Iterator[str]:
    """Only some of a scale's cells may have run, and each with flags and seeds of its own."""
    cells: dict[str, list[str]] = {}
    for cell in dict.fromkeys(record["cell"] for record in results.records):
        records = [record for record in results.records if record["cell"] == cell]
        seeds = 1 + max(record["seed"] for record in records)
        for command in {record["command"] for record in records}:
            cells.setdefault(f"{command} --seeds {seeds}", []).append(f"{cell}:")  # the colon ends a cell's name
    return (f"`{command} --only {shlex.join(names)}`" for command, names in cells.items())


def _distinct(texts: Iterable[str]) -> str:
    return ", ".join(sorted(set(texts), key=str.casefold))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="folder of result files and figures")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to write")
    arguments = parser.parse_args()
    try:
        text = page(declared_benchmarks(), arguments.results.resolve(), arguments.page.resolve().parent)
        arguments.page.write_text(text, encoding="utf-8")
        if (arguments.results.resolve(), arguments.page.resolve()) == (RESULTS, PAGE):
            lines = published_headlines()
            README.write_text(readme(lines), encoding="utf-8")
            draw(lines, RESULTS / "headlines.png")
    except (ValueError, OSError) as error:
        raise SystemExit(f"report: {error}") from error
    print(f"Wrote {arguments.page}")
