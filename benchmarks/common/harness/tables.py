"""Results as Markdown tables."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from common.harness.benchmark import Benchmark
from common.harness.claims import Finding
from common.harness.intervals import Estimate
from common.harness.results import Results, Row

_OFTEN_CONSTANT = {"Source", "Claim", "Scale", "Seeds", "Against", "Converged/seeds", "Data"}


def metric_tables(benchmark: Benchmark, results: Results) -> list[str]:
    if benchmark.tables is not None:
        return benchmark.tables(results)
    return titled({label: _metric_table(results, metric) for metric, label in benchmark.metrics.items()})


def _metric_table(results: Results, metric: str) -> str:
    rows = [row for row in results.rows if row.values(metric)]
    lines = [
        [
            *names,
            describe_mean(row.estimate(metric)),
            _number(results.benchmark.paper_figure(row.stands_for, row.variant, metric), "g"),
            (row.baseline or "") if results.difference(row, metric) else "",
            describe_difference(results.difference(row, metric)),
            _number(results.paper_difference(row, metric), "+.2f"),
            f"{row.converged_runs}/{len(row.records)}",
        ]
        for names, row in _named(rows)
    ]
    compared = ["Against", "Difference [95%]", "Paper's"]
    return _folded(["Cell", "Variant", "Ours ± s.d.", "Paper", *compared, "Converged/seeds"], lines)


def wide_table(results: Results, rows: Sequence[Row], columns: Mapping[str, str], *, compared: Sequence[str]) -> str:
    """A column for each metric, with its heading in `columns`. The `compared` ones also get their difference."""
    lines = [
        [
            *names,
            str(len(row.records)),
            *(describe_mean(row.estimate(metric)) if row.values(metric) else "" for metric in columns),
            row.baseline or "",
            *(describe_difference(results.difference(row, metric)) for metric in compared),
        ]
        for names, row in _named(rows)
    ]
    gains = [f"Difference in {metric} [95%]" for metric in compared]
    return _folded(["Cell", "Variant", "Seeds", *columns.values(), "Against", *gains], lines)


def _named(rows: Sequence[Row]) -> Iterator[tuple[tuple[str, str], Row]]:
    """Only a cell's first line names it."""
    for index, row in enumerate(rows):
        yield ("" if index and row.cell == rows[index - 1].cell else row.cell, row.variant), row


def cells_table(results: Results) -> str:
    cells = {record["cell"]: record for record in results.records}
    lines = [
        [cell, "; ".join(dict.fromkeys(data["label"] for data in record["data"])), record["departures"]]
        for cell, record in cells.items()
    ]
    return _folded(["Cell", "Data", "Departures from the paper"], lines)


def claims_table(benchmark: Benchmark, found: Iterable[Finding]) -> str:
    lines = []
    for finding in found:
        claim = finding.claim
        metric = f" ({benchmark.metrics.get(claim.metric, claim.metric)})" if claim.metric else ""
        share = "" if claim.relative_gain is None else f" ({claim.relative_gain:+.0%})"
        lines.append(
            [
                claim.source,
                finding.cell,
                f"{claim.variant} against {claim.baseline}{metric}",
                _number(finding.paper_gain, "+.2f") + share,
                describe_difference(finding.difference),
                finding.scale,
                finding.verdict + (f": {finding.reason}" if finding.reason else ""),
            ]
        )
    return _folded(["Source", "Cell", "Claim", "Paper", "Ours [95%]", "Scale", "Verdict"], lines)


def _folded(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A column that says the same throughout is said once, under the table."""
    distinct = {title: set(texts) - {""} for title, *texts in zip(header, *lines, strict=True)}
    same = [title for title in header if title in _OFTEN_CONSTANT and len(distinct[title]) == 1]
    kept = [["" if title in same else text for title, text in zip(header, line, strict=True)] for line in lines]
    said = "; ".join(f"{title}: {as_text(*distinct[title])}" for title in same)
    return table(header, kept) + (said and f"\n\n{said}.")


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Columns that hold nothing are left out, so a table without lines is empty."""
    columns = [[as_text(text) for text in column] for column in zip(header, *lines, strict=True) if any(column[1:])]
    padded = []
    for title, *texts in columns:
        width = max(3, *map(len, [title, *texts]))
        padded.append([text.ljust(width) for text in [title, "-" * width, *texts]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def titled(tables: Mapping[str, str]) -> list[str]:
    """Each table that holds anything, under its title."""
    return [f"{title}:\n\n{text}" for title, text in tables.items() if text]


def as_text(text: str) -> str:
    """Names can come from a user's folders, and must not turn into markup."""
    return re.sub(r"[\\|<*`]|(?<=\])\(|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _places(estimate: Estimate) -> int:
    return 3 if estimate.deviation < 0.05 and abs(estimate.mean) < 2 else 2


def describe_mean(estimate: Estimate) -> str:
    if not math.isfinite(estimate.mean):
        return "diverged"
    places = _places(estimate)
    return f"{estimate.mean:.{places}f}" + (f" ± {estimate.deviation:.{places}f}" if estimate.count > 1 else "")


def describe_difference(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    if not math.isfinite(estimate.mean):
        return "diverged"
    why_no_interval = " (one seed)" if estimate.count == 1 else " (no spread)"
    return f"{estimate:+.{_places(estimate)}f}" + why_no_interval * math.isnan(estimate.interval[0])
