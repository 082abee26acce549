"""A script's results in full, as a Markdown page, and in short, for a terminal."""

import os
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from common.harness.benchmark import Benchmark
from common.harness.claims import findings
from common.harness.results import Results
from common.harness.summary import summary
from common.harness.tables import (
    as_text,
    claims_tables,
    describe_difference,
    describe_mean,
    in_a_sentence,
    metric_tables,
    unbroken,
)

COLUMNS, TABLE_LINES = 100, 19
_MAIN_PLOT = (
    "Two dot plots with a line for each variant of each experiment. The left one shows each seed's {}, and the right "
    "one the difference from the baseline with its 95% interval. Red crosses mark any figures of the paper"
)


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
    title = f"{benchmark.metrics[metric]}, and the difference from the baseline with its 95% interval:"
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
    for results in scales:
        parts += [f"## Results at the `{results.scale}` scale", *metric_tables(benchmark, results)]
        main_plot = _MAIN_PLOT.format(in_a_sentence(benchmark.metrics[results.metric]))
        for figure in sorted(results.folder.glob(f"{benchmark.name}.{results.scale}.*png")):
            caption = benchmark.captions.get("".join(figure.name.split(".")[2:-1]), main_plot)
            parts.append(f"![{caption}]({quote(Path(os.path.relpath(figure, folder)).as_posix())})")
    if benchmark.claims:
        parts += ["## The paper's claims", *claims_tables(benchmark, findings(benchmark, scales))]
    for results in scales:
        parts += [f"## How the `{results.scale}` scale was run", *_provenance(results)]
    return unbroken("\n\n".join(filter(None, parts))) + "\n"


def _provenance(results: Results) -> list[str]:
    records = results.records
    cells = {record["cell"]: record for record in records}
    minutes = sum(record["seconds"] for record in records) / 60
    hardware = _distinct(as_text(record["hardware"]["name"]) for record in records)
    versions = _distinct(f"{name} {version}" for record in records for name, version in record["versions"].items())
    return [
        "\n".join(["```sh", *_commands(results), "```"]),
        f"The {len(records):,} runs took {minutes:,.0f} minutes of wall time on {hardware}. They used {versions}.",
        *_facts("Data and models", {cell: [each["label"] for each in last["data"]] for cell, last in cells.items()}),
        *_facts("Differences from the paper", {cell: last["departures"].split("; ") for cell, last in cells.items()}),
    ]


def _facts(title: str, by_cell: Mapping[str, Sequence[str]]) -> list[str]:
    """What holds for all cells is said once, and cells with the same other facts share a line."""
    shared = [fact for fact in next(iter(by_cell.values())) if all(fact in facts for facts in by_cell.values())]
    lines = {"; ".join(dict.fromkeys(shared)): ["All experiments"]}
    for cell, facts in by_cell.items():
        lines.setdefault("; ".join(dict.fromkeys(fact for fact in facts if fact not in shared)), []).append(cell)
    listed = [f"- **{as_text('; '.join(cells))}:** {as_text(facts)}." for facts, cells in lines.items() if facts]
    return [f"### {title}", "\n".join(listed)] if listed else []


def _commands(results: Results) -> Iterator[str]:
    """Only some of a scale's cells may have run, and each with flags and seeds of its own."""
    cells: dict[str, list[str]] = {}
    for cell in dict.fromkeys(record["cell"] for record in results.records):
        records = [record for record in results.records if record["cell"] == cell]
        seeds = 1 + max(record["seed"] for record in records)
        for command in dict.fromkeys(record["command"] for record in records):
            cells.setdefault(f"{command} --seeds {seeds}", []).append(f"{cell}:")  # the colon ends a cell's name
    return (f"{command} --only {shlex.join(names)}" for command, names in cells.items())


def _distinct(texts: Iterable[str]) -> str:
    return ", ".join(sorted(set(texts), key=str.casefold))
