"""A script's results in full, as a Markdown page, and in short, for a terminal."""

import os
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from common.harness.benchmark import Benchmark
from common.harness.claims import findings
from common.harness.results import Results
from common.harness.summary import summary
from common.harness.tables import as_text, cells_table, claims_table, describe_difference, describe_mean, metric_tables

COLUMNS, TABLE_LINES = 100, 19
_MAIN_PLOT = "A plot of each variant's difference from its baseline in each case, as in the tables above"


def for_terminal(benchmark: Benchmark, results: Results) -> str:
    """The summary, and the first lines of one table."""
    metric = results.metric
    rows = [row for row in results.rows if row.values(metric)]
    lines: list[str] = []
    for index, row in enumerate(rows):
        heading = [] if index and row.cell == rows[index - 1].cell else [_cut(row.cell, COLUMNS)]
        if len(lines) + len(heading) >= TABLE_LINES:
            lines.append(f"... and {len(rows) - index} more")
            break
        change = describe_difference(results.difference(row, metric))
        figures = f"{describe_mean(row.estimate(metric)):>15}  {change}"
        lines += [*heading, f"  {_cut(row.variant, 55):55} {figures}".rstrip()]
    title = f"{benchmark.metrics[metric]}, with the difference from the baseline [95%]:"
    return "\n\n".join(map(wrapped, [*summary(benchmark, [results]), title])) + "\n" + "\n".join(lines)


def wrapped(text: str) -> str:
    """Paths and addresses stay whole."""
    lines = text.splitlines()
    return "\n".join(textwrap.fill(line, COLUMNS, break_long_words=False, break_on_hyphens=False) for line in lines)


def _cut(name: str, width: int) -> str:
    return name if len(name) <= width else f"{name[: width // 2 - 1]}…{name[-(width // 2) :]}"


def page(benchmark: Benchmark, scales: Sequence[Results], folder: Path, *, note: str = "") -> str:
    """For a file in `folder`. The `note` follows the summary."""
    parts = [f"# {benchmark.title}", *map(as_text, summary(benchmark, scales)), note]
    if benchmark.claims:
        parts += ["## The paper's claims", claims_table(benchmark, findings(benchmark, scales))]
    for results in scales:
        parts += [f"## At the {results.scale} scale", *metric_tables(benchmark, results)]
        for figure in sorted(results.folder.glob(f"{benchmark.name}.{results.scale}.*png")):
            caption = benchmark.captions.get("".join(figure.name.split(".")[2:-1]), _MAIN_PLOT)
            parts.append(f"![{caption}]({quote(Path(os.path.relpath(figure, folder)).as_posix())})")
        parts += ["### How it was run", _provenance(results), cells_table(results)]
    return "\n\n".join(filter(None, parts)) + "\n"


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
