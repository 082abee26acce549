"""A table with a line for each variant and a column for each metric."""

from collections.abc import Mapping, Sequence

from common.harness.results import Results, Row
from common.harness.tables import describe_difference, describe_mean, table


def wide_table(results: Results, rows: Sequence[Row], columns: Mapping[str, str], *, compared: Sequence[str]) -> str:
    """`columns` has each metric's heading. The `compared` metrics also get their paired difference."""
    lines = [
        [
            "" if index and row.cell == rows[index - 1].cell else row.cell,
            row.variant,
            str(len(row.records)),
            *(describe_mean(row.estimate(metric)) if row.values(metric) else "" for metric in columns),
            row.baseline or "",
            *(describe_difference(results.difference(row, metric)) for metric in compared),
        ]
        for index, row in enumerate(rows)
    ]
    gains = [f"Difference in {metric} [95%]" for metric in compared]
    return table(["Cell", "Variant", "Seeds", *columns.values(), "Against", *gains], lines)
