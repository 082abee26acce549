"""Results as Markdown tables. A row's name and its main figure come first, so that a phone shows both."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from common.harness.benchmark import Benchmark
from common.harness.claims import Finding
from common.harness.intervals import Estimate
from common.harness.results import Results, Row


def metric_tables(benchmark: Benchmark, results: Results) -> list[str]:
    if benchmark.tables is not None:
        return benchmark.tables(results)
    return [wide_table(results, results.rows, benchmark.metrics, compared=list(benchmark.metrics))]


def wide_table(results: Results, rows: Sequence[Row], columns: Mapping[str, str], *, compared: Sequence[str]) -> str:
    """A table for each cell. `columns` holds each metric's heading. A `compared` metric also gets its difference."""
    cells = ([row for row in rows if row.cell == cell] for cell in dict.fromkeys(row.cell for row in rows))
    return "\n\n".join(_cell_table(results, own, columns, compared) for own in cells)


def _cell_table(results: Results, rows: Sequence[Row], headings: Mapping[str, str], compared: Sequence[str]) -> str:
    columns = [["Variant", *(row.variant for row in rows)]]
    for metric, heading in headings.items():
        columns.append([heading, *(describe_mean(row.estimate(metric)) if row.values(metric) else "" for row in rows)])
        if metric in compared:
            columns.append(["Difference", *(describe_difference(results.difference(row, metric)) for row in rows)])
            columns.append(["Paper", *(_in_the_paper(results, row, metric) for row in rows)])

    caption = f"**{as_text(rows[0].cell)}**"
    if len(seeds := {len(row.records) for row in rows}) == 1:
        caption += ", with one seed" if seeds == {1} else f", with {seeds.pop()} seeds"
    else:
        columns.append(["Seeds", *(str(len(row.records)) for row in rows)])
    if len(baselines := {row.baseline for row in rows if row.baseline}) == 1:
        caption += f'. Differences are from "{as_text(baselines.pop())}"'
    else:
        columns.append(["Compared with", *(row.baseline or "" for row in rows)])
    if any(row.converged_runs < len(row.records) for row in rows):
        columns.append(["Runs converged", *(f"{row.converged_runs} of {len(row.records)}" for row in rows)])
    header, *lines = zip(*columns, strict=True)
    return f"{caption}.\n\n{table(header, lines)}"


def _in_the_paper(results: Results, row: Row, metric: str) -> str:
    score = results.benchmark.paper_figure(row.stands_for, row.variant, metric)
    gain = results.paper_difference(row, metric)
    return _number(score, "g") + ("" if gain is None else f" ({gain:+.2f})")


def claims_tables(benchmark: Benchmark, found: Iterable[Finding]) -> list[str]:
    """A table for each comparison that the paper makes, with a line for each cell in which it makes it."""
    found, grouped = list(found), defaultdict(list)
    several_scales = len({finding.scale for finding in found} - {""}) > 1
    for finding in found:
        claim = finding.claim
        metric = in_a_sentence(benchmark.metrics.get(claim.metric or benchmark.headline, str(claim.metric)))
        relative = "" if claim.relative_gain is None else f" ({claim.relative_gain:+.0%})"
        grouped[as_text(f'{claim.source} compares "{claim.variant}" with "{claim.baseline}" in {metric}')].append(
            [
                finding.cell,
                describe_difference(finding.difference),
                _number(finding.paper_gain, "+.2f") + relative,
                finding.verdict + (f": {finding.reason}" if finding.reason else ""),
                finding.scale * several_scales,
            ]
        )
    header = ["Experiment", "Our difference", "The paper's", "Verdict", "Scale"]
    return titled({title: table(header, lines) for title, lines in grouped.items()})


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Empty columns are left out. After the first two, a column that never changes is said once, under the table."""
    columns = [[as_text(text) for text in column] for column in zip(header, *lines, strict=True) if any(column[1:])]
    padded, constant = [], []
    for index, (title, *texts) in enumerate(columns):
        if index > 1 and len(texts) > 1 and len(set(texts)) == 1:
            constant.append(f"{title} in every row: {texts[0]}.")
        else:
            width = max(3, *map(len, [title, *texts]))
            padded.append([text.ljust(width) for text in [title, "-" * width, *texts]])
    drawn = "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
    return "\n\n".join(filter(None, [drawn, " ".join(constant)]))


def titled(tables: Mapping[str, str]) -> list[str]:
    """Each table that holds anything, under its title."""
    return [f"{title}:\n\n{text}" for title, text in tables.items() if text]


def as_text(text: str) -> str:
    """Names can come from a user's folders, and must not turn into markup."""
    return re.sub(r"[\\|<*`]|(?<=\])\(|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def unbroken(text: str) -> str:
    """A narrow column then wraps before an interval or a deviation, and not within it."""
    return re.sub(r"(?<=\d,) (?=[+-]\d)|(?<=±) (?=\d)", "\N{NO-BREAK SPACE}", text)


def in_a_sentence(label: str) -> str:
    """A metric's label without its percent sign, and in lower case unless it starts with a name such as Recall@1."""
    return re.sub(r"^[A-Z][a-z]+\b(?!@)", lambda word: word[0].lower(), label.removesuffix(" (%)"))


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
    no_spread = estimate.count > 1 and math.isnan(estimate.interval[0])
    return f"{estimate:+.{_places(estimate)}f}" + " (no spread)" * no_spread
